"""Searches a directory tree, following symbolic links."""

import collections
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path

from tfa_ppo._core import messages

_LOG = logging.getLogger(__name__)


def find_directories(
    root: Path, *, max_depth: float = math.inf, is_leaf: Callable[[Path], bool] = lambda _: False
) -> list[Path]:
    """Returns `root` and the directories below it, except hidden ones.

    A directory with several paths is returned once, by a path with the fewest symbolic links. A
    link to one of its own ancestors, or to an ancestor of `root`, is not followed. Broken links and
    unreadable directories are logged as warnings.

    Args:
        root: Where the search starts, at depth 0.
        max_depth: The depth of the deepest directories that are returned.
        is_leaf: Whether a directory's subdirectories are left out.
    """
    real_root = Path(os.path.realpath(root))
    paths: dict[Path, Path] = {}  # Both are keyed by the real path.
    depths: dict[Path, int] = {}
    pending = collections.deque([(root, 0)])
    while pending:
        directory, depth = pending.popleft()
        real_path = Path(os.path.realpath(directory))
        # A shorter path to a visited directory can reach subdirectories that `max_depth` cut off.
        if real_path in depths and (depth >= depths[real_path] or max_depth == math.inf):
            continue
        paths.setdefault(real_path, directory)
        depths[real_path] = depth
        if depth >= max_depth or is_leaf(directory):
            continue
        for child in _list_subdirectories(directory):
            if not child.is_symlink():
                pending.appendleft((child, depth + 1))
            elif child.resolve() not in (*real_path.parents, *real_root.parents):
                pending.append((child, depth + 1))
    return list(paths.values())


def _list_subdirectories(directory: Path) -> list[Path]:
    """Returns the sorted, non-hidden subdirectories; warns of broken links and read errors."""
    try:
        names = sorted(os.listdir(directory))
    except FileNotFoundError, NotADirectoryError:
        return []
    except OSError as error:
        _warn_skipped(directory, str(error.strerror))
        return []
    children = [directory / name for name in names if name[0] != "." and name != "lost+found"]
    for child in children:
        if child.is_symlink() and not child.exists():
            _warn_skipped(child, "it is a broken symbolic link")
    return [child for child in children if child.is_dir()]


def _warn_skipped(path: Path, reason: str) -> None:
    _LOG.warning("%s is skipped: %s.", messages.escape_line(str(path)), reason)
