"""A `tf.train.CheckpointManager` whose directory holds a complete checkpoint at every instant.

The layout is TensorFlow's: the files `ckpt-N.*`, and the state file `checkpoint`, which lists the
prefixes. Replacing the state file commits a save, and the files of a listed prefix are never
written. So before `ckpt-N` is saved again, its entry is moved to a copy, `backup-ckpt-N`.
"""

import os
import re
import time
from typing import SupportsInt

import tensorflow as tf
from google.protobuf import text_format

from tfa_ppo._storage import checkpoint_files
from tfa_ppo.errors import UserError
from tfa_ppo.utils import _checkpoint_validation

_STATE_FILE = "checkpoint"
_BACKUP = "backup-"
# An empty file that marks the prefix's files as removable unless the state file lists the prefix.
_MARKER = re.compile(r"\.((?:backup-)?ckpt--?\d+)\.uncommitted")
_FILE_SUFFIX = rf"\.index|\.data-\d+-of-\d+|{re.escape(_checkpoint_validation.LAYERS_SUFFIX)}"
# The temporary files and directories of TensorFlow and of this module.
_TEMPORARY = re.compile(r"ckpt--?\d+_temp|checkpoint\.tmp[0-9a-f]*")


class AtomicCheckpointManager(tf.train.CheckpointManager):
    """Reads the state file at each use, so several managers can share a directory."""

    def __init__(
        self, checkpoint: tf.train.Checkpoint, directory: str, max_to_keep: int | None
    ) -> None:
        if max_to_keep is not None and max_to_keep <= 0:
            raise UserError(f"max_to_keep is {max_to_keep}; pass a positive integer or None.")
        self._state_path = os.path.join(directory, _STATE_FILE)
        self._max_checkpoint_count = max_to_keep
        _read_state(directory)
        super().__init__(checkpoint, directory, max_to_keep)

    @property
    def latest_checkpoint(self) -> str | None:
        return _read_state(self.directory)[0]

    @property
    def checkpoints(self) -> list[str]:
        return list(_read_state(self.directory)[1])

    def restore_latest(self) -> tuple[str | None, object]:
        """Validates and restores the latest checkpoint. Returns its prefix and the load status."""
        with checkpoint_files.lock_directory(self.directory):
            prefix = self.latest_checkpoint
            if prefix is None:
                return None, self.checkpoint.restore(None).expect_partial()
            return prefix, _checkpoint_validation.restore_validated(self.checkpoint, prefix)

    def restore_or_initialize(self) -> str | None:
        """Validates and restores the latest checkpoint. Returns its prefix, or None if none."""
        return self.restore_latest()[0]

    def save(
        self,
        checkpoint_number: SupportsInt | None = None,
        check_interval: bool = True,
        options: tf.train.CheckpointOptions | None = None,
    ) -> str:
        """Writes a checkpoint atomically, deletes the expired ones, and returns its prefix.

        Args:
            checkpoint_number: The N of `ckpt-N`. Defaults to the incremented save counter.
            check_interval: Ignored.
            options: Passed to `tf.train.Checkpoint.write`.
        """
        with checkpoint_files.lock_directory(self.directory):
            save_count = self.checkpoint.save_counter.assign_add(1)
            number = save_count if checkpoint_number is None else checkpoint_number
            name = f"ckpt-{int(tf.convert_to_tensor(number) if tf.is_tensor(number) else number)}"
            prefix, backup = (os.path.join(self.directory, x) for x in (name, _BACKUP + name))
            tf.io.gfile.makedirs(self.directory)
            self._remove_uncommitted_files()
            try:
                self._move_entry_to_backup(prefix, backup)
                self._mark_uncommitted(prefix)
                self.checkpoint.write(prefix, options)
                self.checkpoint.sync()
                _checkpoint_validation.write_layer_descriptions(self.checkpoint, prefix)
                self._commit(prefix, backup)
            finally:
                self._remove_uncommitted_files()
        return prefix

    def _move_entry_to_backup(self, prefix: str, backup: str) -> None:
        """If the state file lists `prefix`, makes it list a copy of those files instead."""
        latest, timestamps = _read_state(self.directory)
        if latest is None or (prefix != latest and prefix not in timestamps):
            return
        self._mark_uncommitted(backup)
        for path in _list_files(prefix):
            tf.io.gfile.copy(path, backup + path.removeprefix(prefix), overwrite=True)
        checkpoint_files.sync_paths(*_list_files(backup))
        timestamps = {backup if path == prefix else path: t for path, t in timestamps.items()}
        self._write_state(backup if latest == prefix else latest, timestamps)

    def _commit(self, prefix: str, backup: str) -> None:
        """Syncs the files of `prefix`, and lists it as the latest in the state file.

        Unlists `backup` and the checkpoints beyond `max_to_keep`, and marks them for removal.
        """
        checkpoint_files.sync_paths(*_list_files(prefix), self.directory)
        timestamps = _read_state(self.directory)[1]
        expired = [backup] if timestamps.pop(backup, None) is not None else []
        timestamps[prefix] = time.time()
        if self._max_checkpoint_count is not None:
            expired += list(timestamps)[: -self._max_checkpoint_count]
        for path in expired:
            timestamps.pop(path, None)
            if os.path.dirname(path) == os.path.dirname(prefix):
                self._mark_uncommitted(path)
        self._write_state(prefix, timestamps)

    def _mark_uncommitted(self, prefix: str) -> None:
        """Creates the marker that allows removing the files of `prefix` while it is unlisted."""
        path = os.path.join(self.directory, f".{os.path.basename(prefix)}.uncommitted")
        if _MARKER.fullmatch(os.path.basename(path)):
            with tf.io.gfile.GFile(path, "w") as file:
                file.write("")

    def _remove_uncommitted_files(self) -> None:
        """Removes expired checkpoints, and the files of saves that failed or were killed."""
        latest, timestamps = _read_state(self.directory)
        for entry in tf.io.gfile.listdir(self.directory):
            name = entry.rstrip("/")
            path = os.path.join(self.directory, name)
            if marker := _MARKER.fullmatch(name):
                prefix = os.path.join(self.directory, marker[1])
                if prefix != latest and prefix not in timestamps:
                    for file_path in _list_files(prefix):
                        tf.io.gfile.remove(file_path)
                tf.io.gfile.remove(path)
            elif _TEMPORARY.fullmatch(name):
                is_directory = tf.io.gfile.isdir(path) and not os.path.islink(path)
                (tf.io.gfile.rmtree if is_directory else tf.io.gfile.remove)(path)

    def _write_state(self, latest: str, timestamps: dict[str, float]) -> None:
        """Atomically replaces the state file with one that lists `latest` and `timestamps`."""

        def format_path(path: str) -> str:
            """Returns an escaped path, relative if possible so that the directory can be moved."""
            return text_format.text_encoding.CEscape(
                path.removeprefix(os.path.join(self.directory, "")), as_utf8=True
            )

        lines = [f'model_checkpoint_path: "{format_path(latest)}"']
        lines += [f'all_model_checkpoint_paths: "{format_path(path)}"' for path in timestamps]
        lines += [f"all_model_checkpoint_timestamps: {value!r}" for value in timestamps.values()]
        temporary_path = f"{self._state_path}.tmp"
        with tf.io.gfile.GFile(temporary_path, "w") as file:
            file.write("\n".join(lines) + "\n")
        checkpoint_files.sync_paths(temporary_path)
        tf.io.gfile.rename(temporary_path, self._state_path, overwrite=True)
        checkpoint_files.sync_paths(self.directory)


def _read_state(directory: str) -> tuple[str | None, dict[str, float]]:
    """Returns the latest prefix, and the timestamp of each managed prefix, oldest first."""
    state_path = os.path.join(directory, _STATE_FILE)
    if not tf.io.gfile.exists(state_path):
        return None, {}
    try:
        state = tf.train.get_checkpoint_state(directory)
    except ValueError:
        state = None
    if state is None:  # TensorFlow would start from scratch, and overwrite the checkpoints.
        raise UserError(
            f"Cannot read {state_path}; it may be damaged. Replace its contents with the line "
            'model_checkpoint_path: "ckpt-N", where N is the step to restore.'
        )

    def normalize_path(path: str) -> str:
        """Returns the canonical form of a prefix in `directory`, however it was written."""
        parent, name = os.path.split(path)
        is_inside = os.path.realpath(parent) == os.path.realpath(directory)
        return os.path.join(directory, name) if is_inside else path

    paths, timestamps = state.all_model_checkpoint_paths, state.all_model_checkpoint_timestamps
    # As in TensorFlow, entries up to last_preserved_timestamp are never deleted.
    return normalize_path(state.model_checkpoint_path), {
        normalize_path(path): timestamp
        for path, timestamp in zip(paths, timestamps, strict=False)
        if timestamp > state.last_preserved_timestamp
    }


def _list_files(prefix: str) -> list[str]:
    """Returns the paths of the index, data and layer files of the checkpoint `prefix`."""
    directory, name = os.path.split(prefix)
    pattern = re.compile(rf"{re.escape(name)}({_FILE_SUFFIX})(\.tempstate\d+)?")
    matches = filter(None, map(pattern.fullmatch, tf.io.gfile.listdir(directory)))
    return [prefix + match.string.removeprefix(name) for match in matches]
