"""Writes and reads a SavedModel or its variables, so that a kill leaves the old or the new one."""

import contextlib
import ctypes
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from tfa_ppo._storage import checkpoint_files, output_directories
from tfa_ppo.errors import UserError

_GRAPH_FILE = "saved_model.pb"
_FINGERPRINT_FILE = "fingerprint.pb"
# TensorFlow verifies the checksums of variables, but has none for these files.
_CHECKSUMMED_FILES = (_GRAPH_FILE, "policy_specs.pbtxt", _FINGERPRINT_FILE)
_CHECKSUMS_FILE = "assets.extra/checksums.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # From Linux's headers.


@contextlib.contextmanager
def write_model(directory: str) -> Iterator[str]:
    """Yields an empty directory, whose files replace those of `directory` if the body succeeds."""
    if checkpoint_files.is_remote(directory):  # Object stores cannot rename a directory.
        yield directory
        return

    def replace_variables(target: Path) -> None:
        with contextlib.suppress(OSError, AttributeError):  # It needs glibc's `renameat2`.
            _exchange_directories(links, target / "variables")

    with output_directories.fill_directory(Path(directory), replace_variables) as staged:
        links = staged.with_name("links")  # Removed with the staging directory.
        yield str(staged)
        if (staged / _GRAPH_FILE).exists():
            (staged / _CHECKSUMS_FILE).parent.mkdir(exist_ok=True)
            (staged / _CHECKSUMS_FILE).write_text(json.dumps(_compute_checksums(staged)))
        # `fill_directory` moves the index and the data separately, and only `read_model` completes
        # an interrupted move. For TensorFlow's own loader, hard links replace both at once first.
        with contextlib.suppress(OSError):
            shutil.copytree(staged / "variables", links, copy_function=os.link)


@contextlib.contextmanager
def read_model(directory: str) -> Iterator[str]:
    """Yields a path from which TensorFlow can read `directory`, and meanwhile blocks writers."""
    if not checkpoint_files.is_remote(directory):
        output_directories.recover_directory(Path(directory))
    with checkpoint_files.lock_directory(directory):
        yield checkpoint_files.get_readable_path(directory)


def verify_checksums(directory: str) -> None:
    """Raises if the graph or the specs differ from those that `write_model` wrote."""
    path = Path(directory, _CHECKSUMS_FILE)
    if not path.is_file():
        return
    try:
        expected = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}; it may be damaged, so delete it.") from error
    actual = _compute_checksums(Path(directory))
    if actual.get(_FINGERPRINT_FILE) != expected.get(_FINGERPRINT_FILE):
        return  # Another writer, such as TF-Agents, has replaced the model.
    for name, checksum in actual.items():
        if expected.get(name, checksum) != checksum:
            raise UserError(
                f"{Path(directory, name)} differs from the file that was saved; it may be damaged. "
                f"If it was edited on purpose, delete {path}."
            )


def _compute_checksums(directory: Path) -> dict[str, str]:
    paths = filter(Path.is_file, map(directory.joinpath, _CHECKSUMMED_FILES))
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def _exchange_directories(source: Path, target: Path) -> None:
    """On Linux, swaps two directories atomically if their entries have the same names."""
    has_same_names = set(os.listdir(source)) == set(os.listdir(target))
    if sys.platform == "linux" and has_same_names and not target.is_symlink():
        paths = _AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target)
        ctypes.CDLL(None).renameat2(*paths, _RENAME_EXCHANGE)
