"""Stop conditions of the host loop: totals over the batch, or an episode quota per environment."""

import collections
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfa_ppo._core import memory_limit
from tfa_ppo._core.step_types import LAST
from tfa_ppo._env_runtime.adapters.env_adapter import derive_seed
from tfa_ppo._env_runtime.episode_plan import EpisodePlan
from tfa_ppo._rollout.episode_length_monitor import check_episode_length
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory

_SHORT_RUN_STEPS = 4
_BYTES_PER_EPISODE = 256  # Its seed, return and length, as Python objects and in arrays.


class Limits(NamedTuple):
    """Upper bounds of a driver's run, which ends when any bound that is not None is reached.

    In a graph, the bounds may be tensors.
    """

    steps: float | None = None  # Rows that are not boundary rows, summed over the batch.
    episodes: float | None = None  # Summed over the batch.
    batch_steps: float | None = None  # Calls of the environment's `step`.
    # Whether an episode counts at its boundary row, or already at its last step.
    count_at_boundary: bool = True

    @classmethod
    def from_driver_arguments(cls, max_steps: float | None, max_episodes: float | None) -> "Limits":
        """Returns the limits of `PyDriver` or `TFDriver`, for which 0 and None mean no limit."""
        if not (max_steps or 0) >= 1 and not (max_episodes or 0) >= 1:
            raise UserError(
                f"max_steps is {max_steps} and max_episodes is {max_episodes}; set at least one "
                "of them to 1 or more."
            )
        steps, episodes = (n if n and n != math.inf else None for n in (max_steps, max_episodes))
        return cls(steps, episodes)

    @property
    def has_fixed_length(self) -> bool:
        """Whether the number of batch steps is known before the run."""
        return self.steps is None and self.episodes is None

    def is_short(self, batch_size: int) -> bool:
        """Returns whether the run has only a few batch steps, as between off-policy updates."""
        bounds = ((self.batch_steps, _SHORT_RUN_STEPS), (self.steps, _SHORT_RUN_STEPS * batch_size))
        return any(
            isinstance(limit, int | float) and limit <= threshold for limit, threshold in bounds
        )


class RemainingLimits:
    """Tracks the steps and episodes that remain of `limits` during one run.

    Attributes:
        worker_step_count: The batch steps that workers took before the host loop started.
    """

    def __init__(self, limits: Limits) -> None:
        self._steps = math.inf if limits.steps is None else limits.steps
        self._episodes = math.inf if limits.episodes is None else limits.episodes
        self._batch_steps = math.inf if limits.batch_steps is None else limits.batch_steps
        self._count_at_boundary = limits.count_at_boundary
        self.worker_step_count = 0

    def should_stop(self, batch_steps: int) -> bool:
        """Returns whether a limit is reached after `batch_steps` calls of `env.step`."""
        return batch_steps >= self._batch_steps or self._steps <= 0 or self._episodes <= 0

    def get_min_remaining_steps(self, batch_size: int) -> int:
        """Returns a lower bound on the remaining batch steps.

        One batch step adds at most `batch_size` steps and `batch_size` episodes.
        """
        min_steps = min(self._steps, self._episodes) / batch_size
        return math.ceil(min(self._batch_steps - self.worker_step_count, min_steps, sys.maxsize))

    def count_step(self, time_step: TimeStep, _: PolicyStep, next_time_step: TimeStep) -> None:
        """Subtracts the steps and episodes of one batch step from the remaining limits."""
        self._subtract_rows(time_step.step_type, next_time_step.step_type)

    def count_block(self, rows: Trajectory) -> None:
        """Subtracts the workers' `[B, T]` `rows` from the limits; adds T to `worker_step_count`."""
        self._subtract_rows(rows.step_type, rows.next_step_type)
        self.worker_step_count += rows.step_type.shape[1]

    def _subtract_rows(self, step_type: np.ndarray, next_step_type: np.ndarray) -> None:
        """Decrements the steps by the non-boundary rows, and the episodes by those that end."""
        boundary_count = int(np.count_nonzero(step_type == LAST))
        self._steps -= np.size(step_type) - boundary_count
        if self._count_at_boundary:
            self._episodes -= boundary_count
        else:
            self._episodes -= int(np.count_nonzero(next_step_type == LAST))


class EpisodeQuotas:
    """Assigns a fixed episode quota to each environment, to avoid a bias toward short episodes.

    Args:
        episodes: The total number of episodes.
        env_count: The batch size.
        has_time_limit: Whether episodes are known to end, and may therefore have any length.

    Attributes:
        is_active: A mask of the environments that have not completed their quota.
        active_count: The number of those environments.
    """

    def __init__(self, episodes: int, env_count: int, has_time_limit: bool) -> None:
        self._remaining_episodes = np.array(split_evenly(episodes, env_count))
        self.is_active = self._remaining_episodes > 0
        self.active_count = np.count_nonzero(self.is_active)
        # The batch step at which each unfinished episode started, and the minimum of those.
        self._start_steps = np.zeros(env_count, np.int64)
        self._step_count = self._earliest_start = 0
        self._has_time_limit = has_time_limit

    def should_stop(self, _: int) -> bool:
        """Returns whether every environment has completed its quota."""
        return not self.active_count

    def record_step(self, is_episode_end: np.ndarray) -> None:
        """Records one batch step; `is_episode_end` masks the environments whose episode ended.

        Raises:
            EpisodeLengthError: If an episode without a time limit exceeds the maximum length.
        """
        self._step_count += 1
        if np.count_nonzero(is_episode_end):
            self._remaining_episodes -= is_episode_end
            self.is_active = self._remaining_episodes > 0
            self.active_count = np.count_nonzero(self.is_active)
            self._start_steps[is_episode_end] = self._step_count
            self._earliest_start = int(
                self._start_steps.min(where=self.is_active, initial=self._step_count)
            )
        check_episode_length(self._step_count - self._earliest_start, self._has_time_limit)


def check_episode_count(episodes: int) -> None:
    """Raises a `UserError` unless `episodes` is positive and their results fit in memory."""
    if episodes < 1:
        raise UserError(f"episodes must be at least 1, not {episodes}.")
    memory_limit.check_memory(episodes * _BYTES_PER_EPISODE, f"episodes={episodes}", "use fewer.")


def plan_episode_seeds(episodes: int, env_count: int, seed: int | None) -> list[EpisodePlan]:
    """Assigns episodes to environments round-robin, and returns each environment's episode seeds.

    Args:
        episodes: The total number of episodes.
        env_count: The batch size.
        seed: An episode's seed depends only on this and its index. If None, all seeds are None.
    """
    seeds = [None if seed is None else derive_seed(seed, n, 0) for n in range(episodes)]
    return [seeds[index::env_count] for index in range(env_count)]


def argsort_by_episode_index(env_indices: Sequence[int]) -> np.ndarray:
    """Returns the permutation from completion order to round-robin episode order.

    Args:
        env_indices: The environment of each episode, in completion order.
    """
    episode_counts: collections.Counter[int] = collections.Counter()
    local_indices = []
    for index in env_indices:
        local_indices.append(episode_counts[index])
        episode_counts[index] += 1
    return np.lexsort((env_indices, local_indices))


def split_evenly(total: int, shard_count: int) -> list[int]:
    """Splits `total` into `shard_count` sizes that differ by at most 1, largest first."""
    return [total // shard_count + (index < total % shard_count) for index in range(shard_count)]
