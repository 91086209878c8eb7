"""The exclusive lock of a `root_dir`, which holds a run or a search."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import filelock

from tfa_ppo._storage import output_directories
from tfa_ppo.errors import UserError

LOCK_FILE_NAME = ".lock"


class DirectoryLock:
    """Creates and locks a directory. The operating system releases the lock if the process dies.

    Args:
        path: The directory.
        busy_message: Follows "`path` is in use by" in the error for a directory that is locked.
    """

    def __init__(self, path: Path, busy_message: str) -> None:
        self._path, self._busy_message = path, busy_message
        self._lock = filelock.FileLock(path / LOCK_FILE_NAME)
        self._created_directories: list[Path] = []

    @property
    def is_locked(self) -> bool:
        """Whether this object holds the lock."""
        return self._lock.is_locked

    def acquire(self, validate_contents: Callable[[], object]) -> None:
        """Takes the lock without blocking, or raises a `UserError`.

        Args:
            validate_contents: Runs before anything is written, and raises if the directory has
                files of another program.
        """
        try:
            validate_contents()
            self._created_directories = output_directories.create_directory(self._path)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"{self._path} is in use by {self._busy_message}") from None
        except OSError as error:
            raise UserError(f"Cannot write to --root_dir={self._path}: {error.strerror}.") from None

    def release(self, *, remove_created: bool) -> None:
        """Releases the lock.

        Args:
            remove_created: Whether to remove the lock file, and the empty directories that
                `acquire` created.
        """
        self._lock.release()
        if remove_created:
            with contextlib.suppress(OSError):
                (self._path / LOCK_FILE_NAME).unlink(missing_ok=True)
            output_directories.remove_empty_directories(self._created_directories)


def remove_unused_directory(path: Path) -> None:
    """Removes `path` if it has at most a lock file, and no process holds that lock."""
    with contextlib.suppress(OSError):  # `filelock.Timeout` is one too.
        if all(entry.name == LOCK_FILE_NAME for entry in path.iterdir()):
            with filelock.FileLock(path / LOCK_FILE_NAME, blocking=False):
                pass
            (path / LOCK_FILE_NAME).unlink(missing_ok=True)
            path.rmdir()
