"""Checkpointers, which save a server's tables and restore them when it starts."""

import abc
import contextlib
import os
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

from tfa_ppo._core.interrupts import InterruptSafeLock
from tfa_ppo._storage import migrations, state_file
from tfa_ppo.errors import UserError
from tfa_ppo.reverb import _snapshots
from tfa_ppo.reverb._storage import StoreRegistry
from tfa_ppo.reverb._table_state import TableState

_SUFFIX = ".tables"
_lock = InterruptSafeLock()  # Shared, since several checkpointers may use one directory.


class CheckpointerBase(abc.ABC):
    """The base of the checkpointers. Its methods are for `Server` and `Client`."""

    @abc.abstractmethod
    def save(self, tables: Mapping[str, TableState]) -> str:
        """Writes a new checkpoint, and returns its path."""

    @abc.abstractmethod
    def restore(self, tables: Mapping[str, TableState], stores: StoreRegistry) -> None:
        """Fills the tables of a server that is starting, if there is a checkpoint."""


class DefaultCheckpointer(CheckpointerBase):
    """Writes each checkpoint as a numbered file in `path`, and then deletes the previous ones.

    Args:
        path: The directory. A server starts from the newest checkpoint in it.
        group: Must be empty, as in Reverb.
        fallback_checkpoint_path: The checkpoint to start from while `path` has none.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        group: str = "",
        fallback_checkpoint_path: str | None = None,
    ) -> None:
        if group:
            raise UserError(
                f"group={group!r} is not supported; change the directory's group with chgrp"
            )
        if "://" in str(path):
            raise UserError(f"path must be a local directory, got {path!r}")
        self.path, self.group = path, group
        self.fallback_checkpoint_path = fallback_checkpoint_path
        self._directory = Path(path).absolute()  # Unaffected by a later `os.chdir`.
        # The checkpoints that the next one supersedes. Those that another running server writes
        # are in neither list.
        self._written_paths: list[Path] = []
        self._inherited_paths: list[Path] = []

    def save(self, tables: Mapping[str, TableState]) -> str:
        """Writes the next checkpoint, deletes those it supersedes, and returns its path."""
        with _lock:
            known_paths = self._list_checkpoints() + self._written_paths + self._inherited_paths
            number = max((int(path.stem) for path in known_paths), default=0) + 1
            path = self._directory / _get_file_name(number)
            state_file.save(path, _snapshots.take_snapshot(tables), migrations.REVERB_CHECKPOINT)
            self._written_paths.append(path)
            inherited_paths = filter(self._is_deletable, self._inherited_paths)
            for old_path in (*self._written_paths[:-1], *inherited_paths):
                with contextlib.suppress(OSError):  # The new checkpoint is valid regardless.
                    old_path.unlink()
            self._written_paths, self._inherited_paths = [path], []
        return str(path)

    def restore(self, tables: Mapping[str, TableState], stores: StoreRegistry) -> None:
        """Fills `tables` from the newest checkpoint, or else from `fallback_checkpoint_path`."""
        with _lock:
            paths = self._list_checkpoints()
            if not paths and any(self._directory.glob("*/tables.tfrecord")):
                raise UserError(
                    f"{self.path} holds checkpoints in dm-reverb's format, which tfa_ppo cannot "
                    "read; move them away, or give another directory"
                )
            if path := paths[-1] if paths else self.fallback_checkpoint_path:
                state = state_file.load(path, migrations.REVERB_CHECKPOINT)
                _snapshots.restore_snapshot(state, tables, stores, str(path))
            self._inherited_paths = paths

    def _list_checkpoints(self) -> list[Path]:
        """Returns the numbered files of the directory, oldest first."""
        paths = [path for path in self._directory.glob(f"*{_SUFFIX}") if path.stem.isdecimal()]
        return sorted(paths, key=lambda path: int(path.stem))

    def _is_deletable(self, path: Path) -> bool:
        """Returns whether `save` wrote `path`, and it is not `fallback_checkpoint_path`."""
        fallback_path = self.fallback_checkpoint_path
        if path.is_symlink() or path.name != _get_file_name(int(path.stem)):
            return False
        if fallback_path and Path(fallback_path).resolve() == path.resolve():
            return False
        try:
            with state_file.open_lazily(path, migrations.REVERB_CHECKPOINT):
                return True
        except UserError:
            return False


class TempDirCheckpointer(DefaultCheckpointer):
    """Uses a new temporary directory that only its owner can read, created at the first save."""

    def __init__(self) -> None:
        super().__init__(os.path.join(tempfile.gettempdir(), f"reverb-{uuid.uuid4().hex}"))

    def save(self, tables: Mapping[str, TableState]) -> str:
        self._directory.mkdir(mode=0o700, exist_ok=True)
        path = super().save(tables)
        with contextlib.suppress(FileNotFoundError):  # A concurrent save has superseded it.
            os.chmod(path, 0o600)
        return path


def _get_file_name(number: int) -> str:
    return f"{number:06d}{_SUFFIX}"
