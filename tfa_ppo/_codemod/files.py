"""Finds the files to migrate, and replaces them."""

import itertools
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tfa_ppo._codemod.program import Finding
from tfa_ppo._storage import atomic_files
from tfa_ppo.errors import UserError

_SKIPPED_DIRECTORIES = ("__pycache__", "dist-packages", "node_modules", "site-packages")
_REQUIREMENTS_PATTERNS = ("*requirements*.txt", "requirements/*.txt")
# Maps a path that identifies a directory of third-party code to a description of that directory.
_THIRD_PARTY_MARKERS = {
    "pyvenv.cfg": "a virtual environment",
    "conda-meta": "a conda environment",
    "replay_buffers/tf_uniform_replay_buffer.py": "a copy of TF-Agents or of this package",
}

Report = Callable[[Path, Finding], None]


def find_files(paths: Sequence[str], report: Report) -> list[Path]:
    """Returns the supported files in `paths`, searched recursively and without duplicates.

    Args:
        paths: Files and directories, as given on the command line.
        report: Called with each path that is skipped or unreadable, and a finding about it.

    Raises:
        UserError: If a path is missing or has an unsupported type, or if no file is found.
    """
    roots = [Path(os.path.expanduser(path)) for path in paths]
    for argument, root in zip(paths, roots, strict=True):
        if not argument or not os.path.exists(root):
            raise UserError(f"The path {argument!r} does not exist.")
        if not root.is_dir() and not (root.is_file() and _is_supported_file(root)):
            raise UserError(f"{argument!r} is not a .py, .ipynb or .gin file, nor a directory.")
    files_by_real_path: dict[Path, Path] = {}
    resolved_roots = {root.resolve() for root in roots}
    for root in dict.fromkeys(roots):
        for file in _walk_directory(root, resolved_roots, report) if root.is_dir() else [root]:
            files_by_real_path.setdefault(file.resolve(), file)
    if not files_by_real_path:
        raise UserError(f"There is no .py, .ipynb or .gin file in {', '.join(map(repr, paths))}.")
    return list(files_by_real_path.values())


def _is_supported_file(path: Path) -> bool:
    """Whether `path` names a Python, notebook, gin or requirements file."""
    return path.suffix.lower() in (".py", ".ipynb", ".gin") or any(
        path.match(pattern, case_sensitive=False) for pattern in _REQUIREMENTS_PATTERNS
    )


def _walk_directory(directory: Path, roots: set[Path], report: Report) -> Iterator[Path]:
    """Yields the supported files under `directory`; `roots` are all the resolved search paths."""

    def report_skipped(path: Path, reason: str) -> None:
        report(path, Finding(0, 0, "warning", f"skipped: {reason}. Pass its path to migrate it."))

    try:
        entries = sorted(directory.iterdir())
    except OSError as error:
        report(directory, Finding(0, 0, "error", f"cannot be read: {error.strerror}."))
        return
    for entry in entries:
        is_directory = os.path.isdir(entry)
        if entry.name.startswith(".") or entry.name in _SKIPPED_DIRECTORIES:
            continue
        if not is_directory and not (_is_supported_file(entry) and os.path.isfile(entry)):
            continue
        if entry.is_symlink():  # A target inside `roots` is visited under its own name.
            if roots.isdisjoint((entry.resolve(), *entry.resolve().parents)):
                report_skipped(entry, "a symbolic link to outside the given paths")
        elif not is_directory:
            yield entry
        elif descriptions := [
            description
            for marker, description in _THIRD_PARTY_MARKERS.items()
            if os.path.exists(entry / marker)
        ]:
            report_skipped(entry, descriptions[0])
        else:
            yield from _walk_directory(entry, roots, report)


def replace_file(path: Path, old: bytes, new: bytes) -> Path:
    """Backs up the content `old` of a file, then replaces it atomically. Returns the backup's path.

    The file keeps its mode and owner, and a symbolic link is written through.
    """
    target = path.resolve() if path.is_symlink() else path
    mode = stat.S_IMODE(target.stat().st_mode)
    if not (mode & stat.S_IWUSR and os.access(target, os.W_OK)):
        raise PermissionError(0, "it is read-only")
    if target.read_bytes() != old:
        raise OSError(0, "another program modified it during the migration")
    backup_path = _choose_backup_path(target, old)
    if not backup_path.exists():
        with atomic_files.write_atomically(backup_path) as file:
            shutil.copymode(target, file.name)  # Before the write, so a private file stays private.
            file.write(old)
    with atomic_files.write_atomically(target) as file:
        file.write(new)
    return backup_path


def _choose_backup_path(path: Path, content: bytes) -> Path:
    """Returns the first of `NAME.orig`, `NAME.orig.1`, ... that is unused or holds `content`."""
    for index in itertools.count():
        candidate = path.with_name(f"{path.name}.orig{f'.{index}' if index else ''}")
        if not os.path.lexists(candidate):
            break
        if candidate.is_file() and not candidate.is_symlink() and candidate.read_bytes() == content:
            break
    return candidate
