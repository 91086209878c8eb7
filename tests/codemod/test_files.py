"""Tests which files `tfa-ppo migrate` modifies, and how it writes them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tfa_ppo._codemod import migration

OLD, NEW = "import tf_agents\n", "import tfa_ppo\n"


def write_file(path, text=OLD):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def test_dry_run_prints_diff_and_writes_nothing(migrate):
    file = write_file("a.py", f"x = 1\n{OLD}")
    cell = {"cell_type": "code", "source": [OLD], "outputs": ["PICTURE"]}
    write_file("b.ipynb", json.dumps({"cells": [cell]}))
    result = migrate(".")
    assert result.status == 0 and file.read_text() == f"x = 1\n{OLD}"
    assert f"--- a.py\n+++ a.py\n@@ -1,2 +1,2 @@\n x = 1\n-{OLD}+{NEW}" in result.out
    assert "+++ b.ipynb:cell 1\n" in result.out and "PICTURE" not in result.out


def test_directory_search_skips_installed_packages(migrate):
    project_files = [
        write_file(path) for path in ("p/a.py", "p/env/b.py", "p/lib/tf_agents/c é.gin")
    ]
    skipped_files = ["p/v/bin/a.py", "p/.git/a.py", "p/x/site-packages/a.py", "p/c/a.py", "p/a.md"]
    skipped_files = [
        write_file(path) for path in (*skipped_files, "p/v/pyvenv.cfg", "p/c/conda-meta/history")
    ]
    os.mkfifo("p/pipe.py")
    result = migrate("--write", "p", "p/a.py")
    assert "Changed 3 of 3" in result.out and "p/v: warning: skipped" in result.out
    assert {file.read_text() for file in project_files} == {NEW}
    assert {file.read_text() for file in skipped_files} == {OLD}


def test_symlinks_are_preserved_and_followed_only_when_passed(migrate):
    outside, inside = write_file("outside/a.py"), write_file("p/a.py")
    for link, target in {
        "b.py": "../outside/a.py",
        "c.py": "a.py",
        "d.py": "gone",
        "e": ".",
    }.items():
        Path("p", link).symlink_to(target)
    assert "p/b.py: warning: skipped" in migrate("p", "--write").out
    assert (outside.read_text(), inside.read_text()) == (OLD, NEW)
    migrate("p/b.py", "--write")
    assert outside.read_text() == NEW and Path("p/b.py").is_symlink()


def test_write_preserves_mode_and_rejects_read_only_file(migrate):
    script, read_only, migrated = write_file("a.py"), write_file("b.py"), write_file("c.py", NEW)
    script.chmod(0o750)
    read_only.chmod(0o444)
    inode = migrated.stat().st_ino
    result = migrate(".", "--write")
    assert result.status == 1 and "b.py: error: left unchanged: it is read-only" in result.out
    assert (script.read_text(), script.stat().st_mode & 0o777) == (NEW, 0o750)
    assert read_only.read_text() == OLD and migrated.stat().st_ino == inode


def test_write_keeps_every_original_with_its_mode(migrate):
    unrelated_file = write_file("a.py.orig", f"{OLD}# From a merge.")
    versions = [OLD, f"{OLD}x = 1\n"]
    for text in (*versions, OLD):
        write_file("a.py", text).chmod(0o640)
        output = migrate(".", "--write").out
    assert "a.py.orig.1" in output and "Changed 1 of 1" in output
    assert sorted(os.listdir()) == ["a.py", "a.py.orig", "a.py.orig.1", "a.py.orig.2"]
    assert [Path(f"a.py.orig.{index}").read_text() for index in (1, 2)] == versions
    assert Path("a.py.orig.1").stat().st_mode & 0o777 == 0o640
    assert unrelated_file.read_text() == f"{OLD}# From a merge."


def test_write_preserves_concurrent_edit(migrate, monkeypatch):
    def plan_and_edit(path):
        result = original_plan(path)
        path.write_text("edited")
        return result

    file, original_plan = write_file("a.py"), migration.plan_migration
    monkeypatch.setattr(migration, "plan_migration", plan_and_edit)
    assert migrate("a.py", "--write").status == 1
    assert file.read_text() == "edited"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["requirements.txt", "dev-Requirements.txt", "requirements/a.txt"])
def test_requirements_are_read_in_unicode_encodings(migrate, name, encoding):
    write_file(name).write_bytes("TF-Agents==0.19.0\r\nnumpy\r\ndm_reverb\r\n".encode(encoding))
    output = migrate(".").out
    assert f"{name}:1: warning: this installs" in output and f"{name}:3: warning" in output


@pytest.mark.parametrize("name", ["a.py", "a.gin", "a.ipynb"])
def test_utf16_program_is_rejected_with_its_encoding(migrate, name):
    Path(name).write_bytes(OLD.encode("utf-16"))
    result = migrate(name, "--write")
    assert result.status == 1 and "UTF-16; save it as UTF-8" in result.out


def test_failed_write_preserves_file_and_leaves_no_temporary_file(migrate, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    file = write_file("a.py")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    result = migrate("a.py", "--write")
    assert result.status == 1 and "No space left" in result.out
    assert file.read_text() == OLD and os.listdir() == ["a.py"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.py", b"import tf_agents\nprint 'two'"),
        ("a.py", OLD.encode("utf-16")),
        ("a.py", b"import tf_agents\nx = '\xe9'"),
        ("a.py", b"# coding: unknown\nimport tf_agents"),
        ("a.py", b"import tf_agents\nx = " + b"-" * 100_000 + b"1"),
        ("a.gin", b"import tf_agents\nf.x = [1,"),
        ("a.ipynb", b'{"cells": [{"source": "x\\nimport tf_agents'),
        ("a.ipynb", b'["import tf_agents"]'),
        ("a.ipynb", b'{"cells": [{"cell_type": "code", "source": "import tf_agents; ("}]}'),
        ("a.ipynb", b'{"cells": [{"cell_type": "code", "source": "import \\u0074f_agents"}]}'),
    ],
    ids=range(10),
)
def test_unparsable_file_is_reported_and_others_are_migrated(migrate, name, content):
    Path(name).write_bytes(content)
    other = write_file("b.py")
    result = migrate(".", "--write")
    assert result.status == 1 and ": error: " in result.out and "tfaByte" not in result.out
    assert Path(name).read_bytes() == content and other.read_text() == NEW


def test_unparsable_file_without_tf_agents_is_warning(migrate):
    write_file("a.py", "print 'two'")
    result = migrate(".")
    assert result.status == 0 and "a.py:1: warning: cannot be parsed" in result.out


def test_local_reverb_module_import_is_unchanged(migrate):
    write_file("reverb.py", "")
    file = write_file("a.py", "import reverb")
    assert "its own reverb" in migrate(".", "--write").out
    assert file.read_text() == "import reverb"


@pytest.mark.parametrize("paths", [[], ["a.py", "absent"], ["a.py", "a.md"], ["empty"], [""]])
def test_invalid_path_fails_before_any_write(migrate, paths):
    file = write_file("a.py")
    write_file("a.md")
    os.mkdir("empty")
    result = migrate(*paths, "--write")
    assert result.status == 2 and result.err.count("\n") == 1 and file.read_text() == OLD


@pytest.mark.slow
def test_file_that_shadows_library_is_not_executed(tmp_path):
    for name in ("a", "tree", "gin", "keras", "gymnasium"):
        write_file(
            tmp_path / f"{name}.py", "open('ran', 'w')\nimport a, keras\nimport tf_agents.specs"
        )
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "tfa_ppo", "migrate", "."]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert not (tmp_path / "ran").exists()
