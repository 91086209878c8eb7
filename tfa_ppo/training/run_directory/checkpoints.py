"""The numbered checkpoint files of a run directory."""

import logging
import re
from pathlib import Path

from tfa_ppo._storage import migrations, state_file
from tfa_ppo._storage.checkpoint_schema import Checkpoint
from tfa_ppo.errors import UserError

_LOG = logging.getLogger(__name__)


class Checkpoints:
    """Saves, rotates and loads `checkpoints/step-N.ckpt` under `root_dir`."""

    def __init__(self, root_dir: Path) -> None:
        self.directory = root_dir / "checkpoints"

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint file, in ascending order."""
        matches = (re.fullmatch(r"step-(\d{12,})\.ckpt", p.name) for p in self.directory.glob("*"))
        return sorted(int(match[1]) for match in matches if match)

    def path(self, step: int) -> Path:
        """Returns the path of the checkpoint of `step`, which need not exist."""
        return self.directory / f"step-{step:012d}.ckpt"

    def save(self, step: int, state: Checkpoint, keep_count: int) -> None:
        """Writes the checkpoint of `step`, and then deletes all but the newest `keep_count`."""
        state_file.save(self.path(step), state, migrations.CHECKPOINT)
        for old_step in self.steps()[:-keep_count]:
            self.path(old_step).unlink()

    def load(self, step: int) -> Checkpoint:
        """Returns the checkpoint of `step`, or raises a `UserError` if there is none."""
        if step not in self.steps():
            available_steps = ", ".join(map(str, self.steps())) or "none"
            raise UserError(
                f"{self.directory} has no checkpoint at step {step}; it has: {available_steps}."
            )
        return state_file.load(self.path(step), migrations.CHECKPOINT)

    def load_newest(self) -> Checkpoint | None:
        """Returns the newest checkpoint that is not corrupt, or None if there are no files."""
        corrupt_names: list[str] = []
        for step in reversed(self.steps()):
            try:
                state = self.load(step)
            except state_file.CorruptFileError:
                corrupt_names.append(self.path(step).name)
                continue
            except UserError:
                if self.path(step).exists():
                    raise
                return self.load_newest()  # A running trainer has just deleted the file.
            for name in corrupt_names:
                _LOG.warning("The checkpoint %s is damaged; using step %d instead.", name, step)
            return state
        if corrupt_names:
            raise UserError(
                f"Every checkpoint in {self.directory} is damaged ({', '.join(corrupt_names)}). "
                "Restore one from a backup, or start again in another --root_dir."
            )
        return None

    def remove_all(self) -> None:
        """Deletes every checkpoint, including those renamed as corrupt."""
        for step in self.steps():
            self.path(step).unlink()
        for path in self.directory.glob("*"):
            if re.fullmatch(r"step-\d{12,}\.damaged", path.name):
                path.unlink()

    def rename_corrupt_after(self, step: int) -> None:
        """Renames the files newer than `step`, which are corrupt, so that rotation ignores them."""
        for newer_step in self.steps():
            if newer_step > step:
                self.path(newer_step).replace(self.path(newer_step).with_suffix(".damaged"))
