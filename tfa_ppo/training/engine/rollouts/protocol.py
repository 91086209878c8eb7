"""The interface between a `Trainer` and its environments. A single agent is one group."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime.pools.pool import Pool
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo._storage.checkpoint_schema import Snapshot
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.training.config import PPOConfig, ResolvedConfig
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory


class WorkerGroup(NamedTuple):
    """One worker's view of a distributed run. Every call is a collective operation."""

    rank: int
    replicas: Replicas | None
    sum: Callable[[list[float]], list[float]]  # Sums each count over the workers.

    def reduce_max(self, count: int) -> int:
        """Returns the largest `count` of any worker."""
        return int(self.replicas.reduce_max(tf.constant(count))) if self.replicas else count


SINGLE_WORKER = WorkerGroup(0, None, list)


class GroupSpec(NamedTuple):
    """The arguments for one group's `PPOAgent`, and the sizes for its memory estimate."""

    config: ResolvedConfig  # With the group's own settings and seed.
    time_step_spec: TimeStep
    action_spec: SpecNest
    rows: int  # The maximum in one rollout.
    frozen_copies: int = 0  # Of its weights, kept as opponents.
    critic_observation_key: str | None = None
    store_dist_params: bool = False


class Rollout(NamedTuple):
    """One group's experience, `[B, T, ...]`, as `PPOAgent.train` takes it."""

    experience: Trajectory
    weights: np.ndarray | None  # 0 marks padding.
    final_time_step: TimeStep


# Takes the completed fraction of the run, and trains each group on its rollout.
UpdateFn = Callable[[np.float32 | tf.Tensor, Mapping[str, Rollout]], None]


class RolloutSummary(NamedTuple):
    """The episode statistics of one iteration."""

    episodes: int
    return_sum: float
    length_sum: float
    metrics: dict[str, float | None]  # Further episode metrics.
    info: Mapping[str, float]  # Means of the numbers in the environments' `info`.
    agent_steps: dict[str, int]  # By group, where they can differ from the environment steps.


class Rollouts(Protocol):
    """Environments, and the state that persists from one rollout to the next."""

    config: PPOConfig  # With the defaults that all groups share filled in.
    groups: dict[str, GroupSpec]
    worker_group: WorkerGroup
    pool: Pool | None  # The environments, unless they run in the graph.
    in_graph: bool  # Whether collecting and updating run as one TensorFlow function.
    rollout_copy_count: int  # How many are in memory during an update.

    @property
    def step(self) -> int:
        """Environment steps so far. The reset between two episodes is not one."""

    @property
    def snapshots(self) -> Sequence[Snapshot]:
        """The past policies that are kept as opponents."""

    def start(self, agents: Mapping[str, PPOAgent], update: UpdateFn) -> dict[str, object]:
        """Binds the `agents` built from `groups` and `update`. Returns the run's description."""

    def collect_and_update(self, progress: np.float32) -> Collection[str]:
        """Collects, calls `update` once with `progress`, and returns the groups it trained."""

    def summarize(self) -> RolloutSummary:
        """Returns the iteration's statistics. Call it once after each `collect_and_update`."""

    def get_state(self) -> dict[str, object]:
        """Returns the state that an exact resume needs, except that of the agents."""

    def set_state(self, state: Mapping[str, Any]) -> list[str]:
        """Restores `state`, and returns a warning for each component that was not restored."""

    def close(self) -> None:
        """Closes the environments."""
