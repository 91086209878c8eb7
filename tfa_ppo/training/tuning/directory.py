"""The directory of a search, which one process locks at a time."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path

from tfa_ppo._storage import atomic_files, migrations, versioned_json
from tfa_ppo._storage.storage_errors import StorageError
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import PPOConfig, flagfile, setting_types
from tfa_ppo.training.run_directory import directory as run_directory
from tfa_ppo.training.run_directory.lock import DirectoryLock
from tfa_ppo.training.tuning import space as spaces

BEST_FLAGFILE_NAME = "best.flags"
_METADATA_FILE_NAME = "tuning.json"


class TuningDirectory:
    """The paths and the lock of a search's directory.

    Attributes:
        id: Identifies the trials of this directory, in a study that machines share.
    """

    def __init__(self, path: Path, shared: bool) -> None:
        self.path, self._shared = path, shared
        self.journal = path / "study.log"
        self.id = uuid.uuid4().hex

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Locks the directory; removes it on exit if it is new and `initialize` was not called."""
        lock = DirectoryLock(
            self.path,
            "another search. To share one, give each process its own --root_dir and the same "
            "--storage.",
        )
        lock.acquire(self._validate_contents)
        try:
            if self._is_initialized:
                self._read_metadata()
            yield
        finally:
            lock.release(remove_created=not self._is_initialized)

    def initialize(self) -> None:
        """Writes the metadata file, which marks the directory as a search's."""
        header = versioned_json.create_header(migrations.TUNING_DIRECTORY)
        metadata = {**header, "id": self.id, "shared": self._shared}
        self._write(_METADATA_FILE_NAME, json.dumps(metadata, indent=1))

    def get_trial_directory(self, number: int) -> Path:
        return self.path / "trials" / f"trial_{number}"

    def list_trial_numbers(self) -> set[int]:
        """Returns the numbers of the trials that have a run directory."""
        names = (path.name.removeprefix("trial_") for path in self.path.glob("trials/trial_*"))
        return {int(name) for name in names if name.isdecimal()}

    def get_confirmation_directory(self, name: str, seed: int) -> Path:
        return self.path / "confirm" / name / f"seed_{seed}"

    def write_best(self, config: PPOConfig) -> None:
        """Writes the settings that differ from their defaults, as a flagfile."""
        changed_names = spaces.get_changed_settings(config)
        flags = {name: text for name, text in config.to_flags().items() if name in changed_names}
        object_names = [
            name for name, text in flags.items() if setting_types.OBJECT_PLACEHOLDER in text
        ]
        comments = "".join(f"# --{name} was a Python object; add it.\n" for name in object_names)
        serializable_flags = {
            name: text for name, text in flags.items() if name not in object_names
        }
        self._write(BEST_FLAGFILE_NAME, comments + flagfile.render(serializable_flags))

    @property
    def _is_initialized(self) -> bool:
        return (self.path / _METADATA_FILE_NAME).is_file()

    def _validate_contents(self) -> None:
        """Raises a `UserError` unless the directory is absent, empty or a search's."""
        if self._is_initialized:
            return
        run_directory.reject_foreign_files(self.path)
        if self.journal.exists() and not self._shared:
            raise UserError(
                f"{self.journal} exists, but {_METADATA_FILE_NAME} does not; move it, or choose "
                "another --root_dir."
            )

    def _read_metadata(self) -> None:
        """Loads `id`; raises a `UserError` if the file is invalid or its `shared` differs."""
        path = self.path / _METADATA_FILE_NAME
        metadata = versioned_json.read(path, migrations.TUNING_DIRECTORY) or {}
        if not {"id", "shared"} <= metadata.keys():
            raise UserError(f"{path} is damaged, or not from tfa_ppo. Choose another --root_dir.")
        self.id, shared = metadata["id"], metadata["shared"]
        if shared != self._shared:
            raise UserError(
                f"The search in {self.path} began {'with' if shared else 'without'} --storage. "
                "Continue it in the same way, or choose another --root_dir."
            )

    def _write(self, name: str, text: str) -> None:
        try:
            with atomic_files.write_atomically(self.path / name) as file:
                file.write(text.encode())
        except OSError as error:
            raise StorageError(f"Cannot write {self.path / name}: {error.strerror}.") from None
