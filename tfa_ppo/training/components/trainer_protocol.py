"""What the training loop needs of a trainer."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tfa_ppo._storage.checkpoint_schema import TrainerState
from tfa_ppo.training.config import PPOConfig

if TYPE_CHECKING:
    from tfa_ppo._env_runtime.state.episode_restore import EnvCall
    from tfa_ppo.agents.ppo.ppo_agent import PPOAgent


class Trainable(Protocol):
    """A `trainer.Trainer`, or the chief of several workers that each have one.

    The members are described there.
    """

    config: PPOConfig
    agents: dict[str, "PPOAgent"]

    @property
    def step(self) -> int: ...

    @property
    def snapshots(self) -> Sequence[Mapping[str, object]]: ...

    def train_one_step(self) -> dict[str, Any]: ...

    def call_envs(self, call: "EnvCall", remember: bool) -> list[object]: ...

    def get_state(self) -> TrainerState: ...

    def set_state(self, state: TrainerState) -> list[str]: ...

    def describe(self) -> dict[str, object]: ...

    def close(self) -> None: ...
