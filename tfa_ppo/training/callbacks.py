"""User code in the training loop: `Callback`, and the `Controls` that its hooks receive."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfa_ppo._core.nests import Nest
from tfa_ppo._storage import state_file
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training.config import PPOConfig

if TYPE_CHECKING:
    from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
    from tfa_ppo.training.components.trainer_protocol import Trainable

__all__ = ["Callback", "Controls"]


class Callback:
    """Override any of these methods, and list the class or an instance in `callbacks`."""

    def on_start(self, trainer: "Controls") -> None:
        """Before the first iteration; on a resume too, after `set_state`."""

    def on_evaluation(self, trainer: "Controls", result: dict[str, Any]) -> None:
        """After a periodic evaluation, with what `Run.evaluate` returns."""

    def on_iteration(self, trainer: "Controls", row: dict[str, Any]) -> None:
        """After each update and its evaluation, if any. Numbers put in `row` are logged."""

    def on_end(self, trainer: "Controls") -> None:
        """After the run has finished or stopped, and has been saved and exported."""

    def get_state(self) -> Nest:
        """Returns the state to checkpoint: arrays, numbers and strings, in dicts or lists."""
        return None

    def set_state(self, state: Nest) -> None:
        """Restores `state`, a result of `get_state`."""
        raise NotImplementedError(f"{type(self).__name__} has get_state but no set_state")


class Controls:
    """The running trainer, as a callback sees it.

    Attributes:
        resumed: Whether training continues from a checkpoint.
        stop_reason: The argument of `stop`, or None while the run continues.
    """

    def __init__(self, trainer: "Trainable", begin: Callable[[], None]) -> None:
        self._trainer, self._begin = trainer, begin
        self._save_requested = self._envs_failed = False  # The supervisor reads these.
        self.resumed = False
        self.stop_reason: str | None = None

    @property
    def config(self) -> PPOConfig:
        """The run's settings, with the defaults filled in."""
        return self._trainer.config

    @property
    def agents(self) -> dict[str, "PPOAgent"]:
        """The agent of each group. A single one is called "policy"."""
        return self._trainer.agents

    @property
    def step(self) -> int:
        """Environment steps so far."""
        return int(self._trainer.step)

    @property
    def folder(self) -> Path | None:
        """The run directory, in which you may write your own files; None without a `root_dir`."""
        if self.config.root_dir is None:
            return None
        self._begin()  # Otherwise a user's file would make it a non-empty, non-run directory.
        return Path(self.config.root_dir)

    def stop(self, reason: str = "a callback asked for it") -> None:
        """Ends the run after this iteration. It is saved and exported, and can be continued."""
        self.stop_reason = self.stop_reason or str(reason) or "a callback asked for it"

    def save(self) -> None:
        """Requests a checkpoint, which is written once every callback's current hook has run."""
        if self.config.root_dir is None:
            raise UserError("trainer.save() has no directory to write to; give the run a root_dir.")
        self._save_requested = True

    def call_envs(
        self, method: str, /, *args: object, remember: bool = True, **kwargs: object
    ) -> list[Any]:
        """Calls a method of every training environment, in any process, and lists the results.

        Checkpoints hold the calls, and a resume repeats each at its original step. Pass
        `remember=False` for one that changes nothing in the environment, or must not be repeated.
        """
        if not isinstance(method, str) or method.startswith("_"):
            raise UserError(f"call_envs takes the name of a public method, not {method!r}.")
        if remember or self.config.workers > 1:
            try:
                state_file.check_serializable((args, kwargs))
            except TypeError as error:
                raise UserError(f"The arguments of call_envs({method!r}): {error}") from None
        try:
            return self._trainer.call_envs((method, args, kwargs), remember)
        except TrainingError:
            self._envs_failed = True
            raise
