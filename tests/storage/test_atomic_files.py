import os
import stat
import subprocess
import sys

import pytest

from tfa_ppo._storage import atomic_files
from tfa_ppo._storage.atomic_files import write_atomically

WRITER = """
import runpy, sys
with runpy.run_path(sys.argv[1])["write_atomically"](sys.argv[2]) as file:
    print(flush=True)
    sys.stdin.read()
"""


def write_bytes(path, content):
    with write_atomically(path) as file:
        file.write(content)


def test_overlapping_writes_do_not_mix(tmp_path):
    path = tmp_path / "file"
    with write_atomically(path) as file:
        file.write(b"outer")
        file.flush()
        write_bytes(path, b"inner write")
        assert path.read_bytes() == b"inner write"
    assert path.read_bytes() == b"outer"
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("name", ["run[1]*?", "é" * 127], ids=["glob", "long"])
def test_write_removes_temporary_file_only_after_its_writer_terminates(tmp_path, name):
    user_file = tmp_path / ".notes.1.partial"
    user_file.touch()
    command = [sys.executable, "-c", WRITER, atomic_files.__file__, tmp_path / name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_bytes(tmp_path / name, b"a")
        assert len(os.listdir(tmp_path)) == 3
        writer.kill()
    write_bytes(tmp_path / "other", b"b")
    assert set(os.listdir(tmp_path)) == {user_file.name, name, "other"}


def test_write_retries_if_temporary_file_is_removed_before_lock(tmp_path, monkeypatch):
    flock = atomic_files.fcntl.flock

    def write_then_lock(file, operation):
        monkeypatch.undo()
        write_bytes(tmp_path / "file", b"first")
        flock(file, operation)

    monkeypatch.setattr(atomic_files.fcntl, "flock", write_then_lock)
    write_bytes(tmp_path / "file", b"second")
    assert (tmp_path / "file").read_bytes() == b"second"


def test_write_preserves_symbolic_link_and_permissions(tmp_path):
    link, target = tmp_path / "link", tmp_path / "target"
    link.symlink_to("target")
    write_bytes(link, b"old")
    target.chmod(0o640)
    write_bytes(link, b"new")
    assert link.is_symlink()
    assert target.read_bytes() == b"new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_write_does_not_replace_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_bytes(tmp_path / "pipe", b"content")
        assert reader.read() == b"content"
