import errno
import multiprocessing
import os
import threading
from pathlib import Path

import pytest

from tfa_ppo._storage import output_directories

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs fork and symbolic links"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
NAMES = ("data/part", "header", "index")


def read_tree(root):
    paths = (path for path in Path(root).rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_text() for path in paths}


def remove_output(directory):
    for name in reversed(NAMES):
        (directory / name).unlink(missing_ok=True)


def write_output(target, text, remove_previous=remove_output, on_staged=lambda: None):
    with output_directories.fill_directory(Path(target), remove_previous) as staged:
        (staged / "data").mkdir()
        for name in NAMES:
            (staged / name).write_text(text)
        on_staged()


def run_in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("target", [".", "../link", "../out[1]*"])
def test_fill_keeps_inode_of_existing_directory(tmp_path, monkeypatch, target):
    directory = tmp_path / "out[1]*"
    directory.mkdir()
    (tmp_path / "link").symlink_to(directory)
    (directory / "notes").write_text("user")
    monkeypatch.chdir(directory)
    write_output(target, "old")
    write_output(target, "new")
    assert directory.samefile(".") and (tmp_path / "link").is_symlink()
    assert read_tree(directory) == dict.fromkeys(NAMES, "new") | {"notes": "user"}
    assert sorted(os.listdir(tmp_path)) == ["link", "out[1]*"]


def test_fill_creates_target_of_broken_link(tmp_path):
    (tmp_path / "link").symlink_to("a/b")
    write_output(tmp_path / "link", "new")
    assert read_tree(tmp_path / "a/b") == dict.fromkeys(NAMES, "new")


def test_fill_replaces_linked_subdirectory_without_writing_through_it(tmp_path):
    write_output(tmp_path / "other", "other")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/data").symlink_to(tmp_path / "other/data")
    write_output(tmp_path / "out", "new", remove_previous=lambda _: None)
    assert read_tree(tmp_path / "other") == dict.fromkeys(NAMES, "other")
    assert read_tree(tmp_path / "out") == dict.fromkeys(NAMES, "new")


def test_fill_without_remove_previous_replaces_nothing(tmp_path):
    with pytest.raises(FileExistsError, match="index"):
        write_output(tmp_path, "new", None, lambda: (tmp_path / "index").write_text("user"))
    assert read_tree(tmp_path) == {"index": "user"}


@pytest.mark.parametrize("target", ["out", "new/nested"])
def test_failed_fill_changes_nothing(tmp_path, target):
    def raise_enospc():
        raise OSError(errno.ENOSPC, "No space left on device")

    write_output(tmp_path / "out", "old")
    before = sorted(tmp_path.rglob("*")), read_tree(tmp_path)
    with pytest.raises(OSError, match="No space"):
        write_output(tmp_path / target, "new", on_staged=raise_enospc)
    assert (sorted(tmp_path.rglob("*")), read_tree(tmp_path)) == before


@pytest.mark.parametrize("move_count", range(len(NAMES)))
def test_recover_finishes_move_of_killed_writer(tmp_path, move_count):
    def write_until_killed():
        moves = iter([Path.replace] * move_count + [lambda *_: os._exit(9)])
        Path.replace = lambda *arguments: next(moves)(*arguments)
        write_output(tmp_path, "new")

    write_output(tmp_path, "old")
    assert run_in_child(write_until_killed) == 9
    assert not (tmp_path / NAMES[-1]).exists()
    output_directories.recover_directory(tmp_path)
    assert read_tree(tmp_path) == dict.fromkeys(NAMES, "new")


def test_fill_removes_staging_of_dead_writers_only(tmp_path):
    exit_code = run_in_child(lambda: write_output(tmp_path / "a", "", None, lambda: os._exit(9)))
    assert exit_code == 9 and os.listdir(tmp_path)
    write_output(tmp_path / "b", "outer", on_staged=lambda: write_output(tmp_path / "c", "inner"))
    assert sorted(os.listdir(tmp_path)) == ["b", "c"]
    assert read_tree(tmp_path / "b") == dict.fromkeys(NAMES, "outer")


def test_recover_restores_output_that_release_1_1_0_moved_aside(tmp_path):
    write_output(tmp_path / ".out.partial-abcd1234/old", "old")
    write_output(tmp_path / ".out.4242.partial", "incomplete")
    output_directories.recover_directory(tmp_path / "out")
    assert read_tree(tmp_path) == {f"out/{name}": "old" for name in NAMES}


def test_concurrent_fills_leave_one_complete_output(tmp_path):
    barrier = threading.Barrier(4, timeout=60)
    threads = [
        threading.Thread(
            target=write_output, args=(tmp_path / "out", str(index), remove_output, barrier.wait)
        )
        for index in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    files = read_tree(tmp_path)
    assert sorted(files) == [f"out/{name}" for name in NAMES] and len(set(files.values())) == 1
