"""File operations for TensorFlow's checkpoints and SavedModels, each of which is several files."""

import atexit
import contextlib
import contextvars
import functools
import glob
import hashlib
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from tfa_ppo.errors import TrainingError, UserError

if sys.platform != "win32":
    import fcntl

_thread_locks = weakref.WeakValueDictionary[str, threading.Lock]()
_thread_locks_guard = threading.Lock()
_held_locks = contextvars.ContextVar[tuple[str, ...]]("held_locks", default=())


def is_remote(path: str) -> bool:
    """Whether `path` is a URL of one of TensorFlow's file systems, such as `gs://`."""
    return "://" in path


@contextlib.contextmanager
def lock_directory(directory: str | Path) -> Iterator[None]:
    """Excludes other threads and processes that lock `directory`. The lock is not reentrant.

    On Windows and on a file system without locks, only threads are excluded.
    """
    key = os.path.realpath(directory)
    if key in _held_locks.get():
        raise TrainingError(
            f"This thread is already saving or restoring {directory}. In a signal handler or a "
            "write callback, set a flag and save later."
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(_held_locks.set((*_held_locks.get(), key)))
        with _thread_locks_guard:
            thread_lock = _thread_locks.setdefault(key, threading.Lock())
        stack.enter_context(thread_lock)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing is not enough if a forked child has inherited the descriptor.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def sync_paths(*paths: str | Path) -> None:
    """Flushes local files and directories to the disk."""
    for path in paths:
        is_directory = os.path.isdir(path)
        if is_remote(str(path)) or (is_directory and sys.platform == "win32"):
            continue
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            # Some file systems cannot sync a directory.
            with contextlib.suppress(OSError) if is_directory else contextlib.nullcontext():
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def get_readable_path(path: str) -> str:
    """Returns `path`, or an alias if TensorFlow's readers would misread it as a glob pattern.

    They match the path as a pattern and then open it literally, so escaping does not work. The
    alias is a symbolic link that lasts until the process exits, since a restore can be deferred.
    """
    parts = Path(path).parts
    indices = [
        index
        for index, part in enumerate(parts)
        if (glob.has_magic(part) or "\\" in part) and part != Path(path).anchor
    ]
    if is_remote(path) or not indices:
        return path
    target = os.path.realpath(Path(*parts[: indices[-1] + 1]))
    if not os.path.isdir(_get_link_directory()):  # A cleaner of temporary files has removed it.
        _get_link_directory.cache_clear()
    link = Path(_get_link_directory(), hashlib.sha256(os.fsencode(target)).hexdigest()[:16])
    try:
        with contextlib.suppress(FileExistsError):
            link.symlink_to(target, target_is_directory=True)
    except OSError as error:
        raise UserError(
            f"TensorFlow reads {path} as a glob pattern, and creating a symbolic link to it failed "
            f"({error}); use a path without *, ? and [."
        ) from error
    return str(link.joinpath(*parts[indices[-1] + 1 :]))


@functools.cache
def _get_link_directory() -> str:
    """Creates, once, the temporary directory for aliases, which is removed at exit."""
    directory = tempfile.mkdtemp(prefix="tfa_ppo_links_")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
