"""Fills an output directory with a complete set of files, or leaves it unchanged.

An existing directory is never renamed or removed, because it may be a mount point or a working
directory. Its new files are staged inside it, and therefore on its file system.
"""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from tfa_ppo._storage import atomic_files, checkpoint_files
from tfa_ppo._storage.migrations import staging_directories

# What a shell, a scheduler, a file manager or a writer may put in an otherwise empty directory.
_IGNORED_PATTERNS = (".DS_Store", "lost+found", "*.log", "*.out", "*.err", ".*.partial")
_PREFIX = ".tfa_ppo."
_STAGING_NAME = re.compile(rf"{re.escape(_PREFIX)}\w{{8}}{re.escape(atomic_files.PARTIAL_SUFFIX)}")
# The entries of a staging directory. `_NEW` is renamed to `_COMMITTED` before its files move.
_LOCK, _NEW, _COMMITTED = "lock", "new", "committed"
_LOCK_GRACE_SECONDS = 60


def list_foreign_names(directory: Path, allowed_patterns: Iterable[str] = ()) -> list[str]:
    """Returns the sorted names in `directory` that match no ignored or allowed pattern."""
    patterns = (*_IGNORED_PATTERNS, *allowed_patterns)
    return sorted(path.name for path in directory.iterdir() if not any(map(path.match, patterns)))


def create_directory(path: Path) -> list[Path]:
    """Creates `path`, or the target of a link there. Returns the new directories, deepest first."""
    path = Path(os.path.realpath(path))
    new_directories = list_missing_directories(path)
    path.mkdir(parents=True, exist_ok=True)
    return new_directories


def list_missing_directories(path: Path) -> list[Path]:
    """Returns those of `path` and its ancestors that do not exist, deepest first."""
    return [directory for directory in (path, *path.parents) if not os.path.exists(directory)]


def remove_empty_directories(directories: Iterable[Path]) -> None:
    """Removes each empty directory, except symbolic links, mount points and the working one."""
    for directory in directories:
        with contextlib.suppress(OSError):
            if not directory.is_symlink() and not directory.samefile(os.curdir):
                directory.rmdir()


@contextlib.contextmanager
def fill_directory(
    target: Path, remove_previous: Callable[[Path], None] | None = None
) -> Iterator[Path]:
    """Yields an empty directory whose files move to `target` if the `with` body succeeds.

    A new `target` appears in one rename. Into an existing one the files move one by one, those in
    subdirectories first and otherwise by name. If the process is killed during the move, the next
    call of this function or of `recover_directory` finishes it.

    Args:
        target: The output directory. A symbolic link is followed.
        remove_previous: Removes the previous output from `target` just before the move. If it is
            None, a file that would be replaced raises `FileExistsError`.
    """
    target = Path(os.path.realpath(target))
    recover_directory(target)
    with create_staging_directory(target if target.exists() else target.parent) as staged:
        yield staged
        for path in _list_files(staged):
            with open(staged / path, "rb+") as file:
                os.fsync(file.fileno())
        if not target.exists():
            try:
                staged.rename(target)
                return
            except OSError:
                if not target.is_dir():  # Otherwise a concurrent writer has just created it.
                    raise
        with checkpoint_files.lock_directory(target):
            _check_conflicts(staged, target, allow_replace=remove_previous is not None)
            committed = staged.rename(staged.with_name(_COMMITTED))
            try:
                if remove_previous:
                    remove_previous(target)
                _move_files(committed, target)
            except KeyboardInterrupt, SystemExit:
                _move_files(committed, target)
                raise


@contextlib.contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yields an empty temporary directory under `parent`, after removing stale ones there.

    It is locked while it is in use. A `parent` that this function creates is removed if it ends
    up empty.
    """
    new_directories = create_directory(parent)
    try:
        _remove_stale_directories(parent, finish_moves=False)
        staging = Path(tempfile.mkdtemp(atomic_files.PARTIAL_SUFFIX, _PREFIX, parent))
        try:
            with filelock.FileLock(staging / _LOCK):
                (staging / _NEW).mkdir()
                yield staging / _NEW
        finally:
            if not (staging / _COMMITTED).exists():  # Otherwise it has the only copy of some files.
                shutil.rmtree(staging, ignore_errors=True)
    finally:
        remove_empty_directories(new_directories)


def recover_directory(target: Path) -> None:
    """Finishes an interrupted move into `target`, and removes what its dead writers staged."""
    target = Path(os.path.realpath(target))
    staging_directories.recover_previous_output(target)
    _remove_stale_directories(target.parent, finish_moves=False)
    _remove_stale_directories(target, finish_moves=True)


def _remove_stale_directories(parent: Path, *, finish_moves: bool) -> None:
    """Removes the staging directories in `parent` whose writers have terminated.

    One with committed files is kept, unless `finish_moves` is set, which first moves them to
    `parent`.
    """
    for staging in _list_directories(parent, _STAGING_NAME):
        committed = staging / _COMMITTED
        # `filelock.Timeout`, which means that the writer is alive, is an `OSError` too.
        with contextlib.suppress(OSError):
            is_recent = time.time() - staging.stat().st_mtime < _LOCK_GRACE_SECONDS
            if is_recent and set(os.listdir(staging)) <= {_LOCK}:
                continue  # Its writer may be about to lock it.
            with filelock.FileLock(staging / _LOCK, blocking=False):
                if committed.is_dir() and not committed.is_symlink():
                    if not finish_moves:
                        continue
                    with checkpoint_files.lock_directory(parent):
                        _move_files(committed, parent)
            shutil.rmtree(staging)


def _list_directories(parent: Path, name_pattern: re.Pattern[str]) -> list[Path]:
    """Returns the subdirectories of `parent` that match `name_pattern`, excluding links."""
    try:
        paths = [parent / name for name in os.listdir(parent) if name_pattern.fullmatch(name)]
    except OSError:
        return []
    return [path for path in paths if path.is_dir() and not path.is_symlink()]


def _list_files(root: Path) -> list[Path]:
    """Returns the relative paths of the files under `root`, deepest first and then by name."""
    paths = [
        (directory / name).relative_to(root)
        for directory, _, names in root.walk()
        for name in names
    ]
    return sorted(paths, key=lambda path: (-len(path.parts), path))


def _check_conflicts(source: Path, target: Path, *, allow_replace: bool) -> None:
    """Raises `FileExistsError` if an entry of `target` prevents the move of one of `source`."""
    for path in source.iterdir():
        existing = target / path.name
        if not os.path.lexists(existing) or (allow_replace and existing.is_symlink()):
            continue
        if path.is_dir() and existing.is_dir() and not existing.is_symlink():
            _check_conflicts(path, existing, allow_replace=allow_replace)
        elif path.is_dir() or existing.is_dir() or not allow_replace:
            raise FileExistsError(errno.EEXIST, f"{existing} already exists")


def _move_files(source: Path, target: Path) -> None:
    """Merges `source` into `target` and removes it. A link is replaced, never written through."""
    for directory, names, _ in source.walk():
        for name in names:
            destination = target / directory.relative_to(source) / name
            if destination.is_symlink():
                destination.unlink()
            destination.mkdir(exist_ok=True)
    for path in _list_files(source):
        (source / path).replace(target / path)
    shutil.rmtree(source, ignore_errors=True)
