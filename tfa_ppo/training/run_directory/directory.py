"""Where a run is stored: in a run directory, or only in memory."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfa_ppo._core import messages
from tfa_ppo._storage import atomic_files, output_directories
from tfa_ppo._storage.checkpoint_schema import Checkpoint
from tfa_ppo._storage.storage_errors import StorageError
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import PPOConfig, compatibility, fingerprints, flagfile
from tfa_ppo.training.run_directory import metadata, model_files
from tfa_ppo.training.run_directory.checkpoints import Checkpoints
from tfa_ppo.training.run_directory.lock import LOCK_FILE_NAME, DirectoryLock
from tfa_ppo.training.run_directory.metrics_log import MetricsLog, MetricsRow

SAVED_MODEL = "saved_model"
_EXPORT = "export"
# The temporary files that a killed process can leave in a run directory.
_TEMPORARY_NAME = re.compile(
    rf"\.(run\.json|flags\.txt|step-\d+\.ckpt)\.\d+{re.escape(atomic_files.PARTIAL_SUFFIX)}"
)
_LOG = logging.getLogger(__name__)


class OverwriteOptions(NamedTuple):
    """What one command may do to an existing run in its directory. It is never stored.

    Attributes:
        overwrite: Replace the run with a new one.
        allow_changes: Resume it with changed settings, such as the learning rate.
    """

    overwrite: bool = False
    allow_changes: bool = False


DEFAULT_OVERWRITE_OPTIONS = OverwriteOptions()


def reject_foreign_files(directory: Path, allowed_patterns: tuple[str, ...] = ()) -> None:
    """Raises a `UserError` if `directory` is a file or has entries that are not a run's.

    Args:
        directory: The value of `root_dir`, which need not exist.
        allowed_patterns: Glob patterns of further entries to accept.
    """
    if not os.path.exists(directory):
        return
    if not directory.is_dir():
        raise UserError(f"--root_dir={directory} is a file. Name a new or empty directory.")
    if foreign_names := output_directories.list_foreign_names(
        directory, (LOCK_FILE_NAME, *allowed_patterns)
    ):
        listed = ", ".join(foreign_names[:3]) + (", ..." if len(foreign_names) > 3 else "")
        raise UserError(
            f"--root_dir={directory} holds something other than this run ({listed}). "
            "Name a new or empty directory."
        )


def reject_foreign_json(path: Path, keys: Collection[str]) -> None:
    """Raises a `UserError` unless `path` is absent, or is a JSON object with all of `keys`."""
    if not os.path.exists(path):
        return
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if json.loads(path.read_bytes()).keys() >= set(keys):
            return
    raise UserError(f"{path} was not written by tfa_ppo; move it, or choose another --root_dir.")


def format_change(change: Mapping[str, object]) -> str:
    """Returns an entry of `changes` as one line, for the terminal and for `flags.txt`."""
    text = "At step {step:,}, {setting} changed from {old} to {new}.".format(**change)
    return messages.escape_controls(" ".join(text.split()))


class RunStorage:
    """Receives all that training writes. This base class keeps only the metrics, in memory.

    Attributes:
        rows: The logged metrics, unless they are written to a file.
        changes: The `step`, `setting`, `old` and `new` text of each change since the run began.
        changed_settings: The settings that have changed since the checkpoint that `open` returned.
        exported_step: The step of the exported SavedModel, if there is one.
    """

    exported_step: int | None = None

    def __init__(self) -> None:
        self.rows: list[MetricsRow] = []
        self.changes: list[dict[str, Any]] = []
        self.changed_settings: list[str] = []

    def open(self, config: PPOConfig) -> tuple[PPOConfig, Checkpoint | None]:
        """Locks the storage. Returns `config` merged with a stored run's, and its checkpoint."""
        return config, None

    def initialize(self, config: PPOConfig, description: dict[str, object]) -> None:
        """Writes `config` and `description`. Nothing is modified before this call."""

    def log(self, row: MetricsRow) -> None:
        """Stores the metrics `row` of one iteration."""
        self.rows.append(dict(row))

    def save(self, state: Checkpoint) -> None:
        """Stores the checkpoint `state`."""

    def export(self, write: Callable[[Path], None], step: int) -> None:
        """Calls `write(directory)`, which must export the SavedModel of `step`."""

    def close(self) -> None:
        """Unlocks the storage, and removes a directory that `open` created if it has no run."""


class RunDirectory(RunStorage):
    """Stores a run in the directory `path`, which one process locks at a time."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        overwrite_options: OverwriteOptions = DEFAULT_OVERWRITE_OPTIONS,
    ) -> None:
        super().__init__()
        self.path, self._overwrite_options = Path(path), overwrite_options
        self.replaces_run = False  # Whether `initialize` will remove an earlier run.
        self._checkpoints = Checkpoints(self.path)
        self._lock = DirectoryLock(
            self.path, "another training process. Stop that one, or choose another --root_dir."
        )
        self._log: MetricsLog | None = None
        self._saved_step = 0
        self._log_sizes: dict[str, int] = {}
        self._fingerprints: fingerprints.Fingerprints = {}

    def open(self, config: PPOConfig) -> tuple[PPOConfig, Checkpoint | None]:
        """Locks the directory; returns `config` reconciled with its run, and the newest checkpoint.

        For a new or overwritten run, or one without checkpoints, it returns `(config, None)`.
        """
        self._lock.acquire(self._validate_contents)
        self._fingerprints = fingerprints.compute_fingerprints(config)
        if not metadata.is_run(self.path):
            return config, None
        saved_model = self.path / SAVED_MODEL
        output_directories.recover_directory(saved_model)
        if self._overwrite_options.overwrite:
            model_files.check_replaceable(saved_model, include_nested=False)
            self.replaces_run = True
            return config, None
        stored = metadata.read(self.path)
        if not self._checkpoints.steps():
            # `saved_model` may hold only the user's files, or link to an overwritten run's model.
            was_exported = stored.get("exported_step") is not None and saved_model.exists()
            if was_exported or (
                not saved_model.is_symlink() and model_files.find_models(saved_model)
            ):
                raise UserError(
                    f"{self.path} has a trained model but no checkpoint to continue from. "
                    "Start again in another --root_dir."
                )
            _LOG.warning("%s has no checkpoint yet, so the run starts again.", self.path)
            return config, None
        config, changed = compatibility.reconcile_for_resume(
            config, stored, self._overwrite_options.allow_changes
        )
        for name in stored["fingerprints"].keys() - {name for name, _, _ in changed}:
            self._fingerprints[name] = stored["fingerprints"][name]
        checkpoint = self._checkpoints.load_newest()
        assert checkpoint is not None
        self._saved_step, self._log_sizes = checkpoint["step"], checkpoint["log_sizes"]
        if saved_model.exists():
            self.exported_step = stored.get("exported_step")
        # A change that a killed process recorded but never checkpointed is applied like a new one.
        applied_count = checkpoint["changes_held"]
        self.changes = stored["changes"][:applied_count]
        pending_changes = [
            (change["setting"], change["old"], change["new"])
            for change in stored["changes"][applied_count:]
        ]
        for change in pending_changes + changed:
            self.record_change(*change)
        self.changed_settings = [change["setting"] for change in self.changes[applied_count:]]
        return config, checkpoint

    def record_change(self, setting: str, old: str, new: str) -> None:
        """Adds a change of `setting` at the newest checkpoint's step, for `initialize` to write."""
        self.changes.append({"step": self._saved_step, "setting": setting, "old": old, "new": new})

    def initialize(self, config: PPOConfig, description: dict[str, object]) -> None:
        """Removes a run that is overwritten, writes `run.json` and `flags.txt`, and opens the logs.

        It also deletes temporary files, and discards the logs after the resumed checkpoint.
        """
        self._config, self._description = config, description
        with self._wrap_write_errors("the run's settings"):
            if self.replaces_run:
                self._remove_run()
            self._write_metadata()
            with atomic_files.write_atomically(self.path / metadata.FLAGFILE_NAME) as file:
                flags = {name: text for name, text in config.to_flags().items() if text}
                comments = "".join(f"# {format_change(change)}\n" for change in self.changes)
                file.write((comments + flagfile.render(flags)).encode())
            for directory in (self.path, self._checkpoints.directory):
                for path in directory.glob(".*"):
                    if _TEMPORARY_NAME.fullmatch(path.name):
                        path.unlink()
            self._checkpoints.rename_corrupt_after(self._saved_step)
            self._log = MetricsLog(self.path, self._saved_step, self._log_sizes, config)
            if self.replaces_run:
                (self.path / metadata.OVERWRITE_MARKER).unlink(missing_ok=True)

    def log(self, row: MetricsRow) -> None:
        assert self._log is not None
        with self._wrap_write_errors("the metrics"):
            self._log.append(row)

    def _sync_logs(self) -> dict[str, int]:
        assert self._log is not None
        with self._wrap_write_errors("the metrics"):
            return self._log.sync()

    def save(self, state: Checkpoint) -> None:
        """Syncs the logs, writes `state` with their sizes, and deletes the oldest checkpoints."""
        state = {**state, "log_sizes": self._sync_logs(), "changes_held": len(self.changes)}
        with self._wrap_write_errors("a checkpoint"):
            self._checkpoints.save(state["step"], state, self._config.keep_checkpoints)
        self._saved_step = state["step"]

    def export(self, write: Callable[[Path], None], step: int) -> None:
        """Calls `write` with the SavedModel's directory, and records `step` in `run.json`."""
        with self._wrap_write_errors("the SavedModel"):
            write(self.path / SAVED_MODEL)
            self.exported_step = step
            self._write_metadata()

    def close(self) -> None:
        """Closes the logs, updates the stored fingerprints and unlocks the directory.

        If it has no run, the directories that `open` created are removed.
        """
        if self._log is not None:
            with contextlib.suppress(OSError):  # Only a write that already failed is pending.
                self._log.close()
        if not self._lock.is_locked:
            return
        if self._log is not None and self._fingerprints:  # Closing an environment mutates it.
            with contextlib.suppress(OSError):
                self._write_metadata()
        self._lock.release(remove_created=not metadata.is_run(self.path))

    def _validate_contents(self) -> None:
        """Raises a `UserError` unless the directory is absent, empty or a readable run."""
        if metadata.is_run(self.path):
            metadata.read(self.path)
        else:
            reject_foreign_files(self.path)

    def _remove_run(self) -> None:
        """Removes the models and checkpoints; `initialize` replaces the rest. Other files stay."""
        model_files.remove_models(self.path / SAVED_MODEL)
        model_files.remove_exports(self.path / _EXPORT)
        self._checkpoints.remove_all()
        for path in (self.path / metadata.FLAGFILE_NAME, self.path / "run.json"):
            if path.is_symlink():  # Writing through it could overwrite another run's file.
                path.unlink()

    def _write_metadata(self) -> None:
        """Writes `run.json`, without the fingerprint entries that training has mutated."""
        flags = self._config.to_flags()
        self._fingerprints = fingerprints.remove_mutated_entries(self._fingerprints, self._config)
        metadata.write(
            self.path,
            flags,
            self._description,
            self.exported_step,
            self.changes,
            self._fingerprints,
            self._config._options,
        )

    @contextlib.contextmanager
    def _wrap_write_errors(self, subject: str) -> Iterator[None]:
        """Converts an `OSError` in the `with` body to a `StorageError` about `subject`."""
        try:
            yield
        except OSError as error:
            step = self._saved_step
            hint = f" The checkpoint at step {step} is whole." if step else ""
            raise StorageError(
                f"Cannot write {subject} to {self.path}: {error.strerror or error}.{hint} "
                "Fix the cause, then run the same command to continue."
            ) from None
