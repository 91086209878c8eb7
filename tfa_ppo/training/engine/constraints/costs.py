"""Converts a rollout into each constraint's per-step costs and per-episode violations."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfa_ppo._core.step_types import LAST
from tfa_ppo._env_runtime import info_recorder
from tfa_ppo._env_runtime.pools.pool import Pool
from tfa_ppo._rollout.episode_tracker import EpisodeTracker
from tfa_ppo.errors import TrainingError
from tfa_ppo.training.config.constraints import Constraint
from tfa_ppo.trajectories.trajectory import Trajectory


class RecordedInfo(NamedTuple):
    """The `info` values of one rollout."""

    values: dict[str, np.ndarray]  # By key, `[B, T]` float64. NaN where a step lacks the key.
    seen_keys: set[str]  # Of all scalars in `info`, recorded or not.


def start_recording(pool: Pool, keys: Sequence[str]) -> None:
    """Makes the environments of `pool` record the `info` values of `keys`."""
    pool.run("a call", [functools.partial(info_recorder.start_recording, keys)] * pool.size)


def read_recorded_info(pool: Pool, keys: Sequence[str], step_type: np.ndarray) -> RecordedInfo:
    """Returns the values since `start_recording`, aligned with the `[B, T]` rows of `step_type`.

    Raises:
        TrainingError: If a value is NaN or infinite.
    """
    recorders = pool.run("a call", [info_recorder.stop_recording] * pool.size)
    values = {key: np.full(step_type.shape, np.nan) for key in keys}
    for adapter_index, recorder in enumerate(recorders):
        for index_in_adapter, steps in recorder.steps.items():
            env_index = adapter_index + index_in_adapter  # One of the two is always 0.
            columns = np.flatnonzero(step_type[env_index] != LAST).tolist()
            for column, step in zip(columns, steps, strict=True):
                for key, value in step.items():
                    if not math.isfinite(value):
                        raise TrainingError(
                            f"info[{key!r}] of environment {pool.first_index + env_index} is "
                            f"{value}, but a constraint needs finite values; omit the key where "
                            "it is undefined"
                        )
                    values[key][env_index, column] = value
    return RecordedInfo(values, set().union(*(recorder.seen_keys for recorder in recorders)))


class RolloutCosts(NamedTuple):
    """One constraint's measurements in a rollout. A sample is usually a finished episode."""

    costs: np.ndarray  # `[B, T]`. Lowering their sum moves the metric towards the feasible side.
    is_reported: np.ndarray  # `[B, T]`, whether the step contributed a value.
    violations: np.ndarray  # One for each sample. Their mean is positive if the bound is violated.
    value_sum: float  # The metric's mean is `value_sum / value_count`.
    value_count: float


class CostTracker:
    """Measures `constraint` in consecutive rollouts, across which episodes may continue."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self._episode_sums = EpisodeTracker()

    def measure_rollout(self, rows: Trajectory, info: Mapping[str, np.ndarray]) -> RolloutCosts:
        """Returns the measurements of `[B, T]` `rows`, whose `RecordedInfo.values` is `info`."""
        aggregation, bound = self._constraint.aggregation, self._constraint.bound
        sign = 1.0 if self._constraint.operator == "<=" else -1.0
        if (key := self._constraint.info_key) is not None:
            values = info[key]
        else:
            values = np.where(aggregation == "return", rows.reward, 1.0).astype(np.float64)
        is_reported = (rows.step_type != LAST) & ~np.isnan(values)
        if aggregation == "final":
            is_reported &= rows.next_step_type == LAST
        values = np.where(is_reported, values, 0.0)

        if aggregation not in ("final", "mean"):
            self._episode_sums.add_rows(rows.step_type, rows.next_step_type, values)
            sums, _ = self._episode_sums.pop()
            return RolloutCosts(
                sign * values, is_reported, sign * (sums - bound), sums.sum(), len(sums)
            )
        costs = sign * (values - bound * is_reported)
        # A mean over steps needs no episode to end: each environment's rollout is a sample.
        violations = costs[is_reported] if aggregation == "final" else costs.sum(1)
        return RolloutCosts(costs, is_reported, violations, values.sum(), is_reported.sum())

    def get_state(self) -> dict[str, np.ndarray]:
        return self._episode_sums.get_state()

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._episode_sums.set_state(state)
