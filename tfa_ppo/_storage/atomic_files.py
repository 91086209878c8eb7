"""Writing a file so that a crash leaves either the old one or the new one.

Each writer has its own temporary file and holds a lock on it. The kernel releases the lock when
the writer terminates, so an unlocked temporary file is stale, whichever PID namespace created it.
"""

import contextlib
import os
import re
import secrets
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

PARTIAL_SUFFIX = ".partial"
_TOKEN_LENGTH = 20
_MAX_NAME_LENGTH = 48  # In characters of up to 4 bytes. A file name is limited to 255 bytes.
_TEMPORARY_NAME = re.compile(rf"\.(?P<name>.*)\.(?P<token>\d+){re.escape(PARTIAL_SUFFIX)}", re.S)
# A larger directory is listed on only some writes, so that filling it takes linear time.
_ENTRIES_LISTED_PER_WRITE = 2000
_writes_until_listing: dict[Path, int] = {}


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a binary file that replaces `path` once it is complete and on the disk.

    Threads and processes may write one `path` concurrently; the last to finish wins. A symbolic
    link is written through, and an existing file keeps its permissions and, where allowed, its
    owner. Stale temporary files in the same directory are removed first.
    """
    try:
        status = os.stat(path)
    except FileNotFoundError:
        status = None
    if status and not stat.S_ISREG(status.st_mode):  # A rename would delete a device or a pipe.
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    _remove_stale_files(target)
    file = _create_temporary_file(target, 0o600 if status else 0o666)
    try:
        with file:
            if status:
                _copy_permissions(status, file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # Windows cannot rename an open file.
                file.close()
            os.replace(file.name, target)
    finally:
        Path(file.name).unlink(missing_ok=True)
    # The rename is durable only once the directory is synced. Windows cannot open a directory.
    with contextlib.suppress(OSError):
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _create_temporary_file(target: Path, mode: int) -> BinaryIO:
    """Returns a new, locked file in the directory of `target`."""
    while True:
        token = f"{secrets.randbits(64):0{_TOKEN_LENGTH}}"
        path = target.with_name(f".{target.name[:_MAX_NAME_LENGTH]}.{token}{PARTIAL_SUFFIX}")
        file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        if sys.platform != "win32":
            # On a file system without locks, `_remove_if_unlocked` fails too and removes nothing.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
        if path.exists():  # Another writer may have removed it before it was locked.
            return file
        file.close()


def _copy_permissions(status: os.stat_result, file: BinaryIO) -> None:
    """Applies the group, owner and mode in `status`, as far as the file system allows."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.fchown(file.fileno(), -1, status.st_gid)
            os.fchown(file.fileno(), status.st_uid, -1)
        with contextlib.suppress(OSError):
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))


def _remove_stale_files(target: Path) -> None:
    """Removes the temporary files of terminated writers from the directory of `target`."""
    directory = target.parent
    if write_count := _writes_until_listing.pop(directory, 0):
        _writes_until_listing[directory] = write_count - 1
        return
    try:
        names = os.listdir(directory)
    except OSError:  # A directory can be writable without being readable.
        return
    if write_count := len(names) // _ENTRIES_LISTED_PER_WRITE:
        _writes_until_listing[directory] = write_count
    for match in filter(None, map(_TEMPORARY_NAME.fullmatch, names)):
        # A shorter token is a PID, which other programs use too, so the name must also match.
        if len(match["token"]) == _TOKEN_LENGTH or match["name"] == target.name:
            with contextlib.suppress(OSError):
                _remove_if_unlocked(directory / match.string)


def _remove_if_unlocked(path: Path) -> None:
    """Removes a temporary file, or raises an `OSError` if its writer is alive."""
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        return
    if sys.platform == "win32":
        # An open file cannot be removed, but its writer closes it just before the rename.
        if time.time() - status.st_mtime > 60:
            path.unlink()
    else:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
