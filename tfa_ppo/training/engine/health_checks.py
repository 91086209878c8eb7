"""Warns of common training failures, once for each group of agents.

Some symptoms also occur in a healthy run: a solved task has a deterministic policy and constant
returns. Those symptoms are reported only together with a poor trend in the return.
"""

import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping
from statistics import fmean, median, stdev
from typing import Any

import tree

from tfa_ppo.training.callbacks import Callback, Controls
from tfa_ppo.training.config import PPOConfig

_LOG = logging.getLogger(__name__)
_WINDOW_SIZE = 10  # Iterations.
_BASELINE_ITERATIONS = 3  # The mean return of these first iterations is the baseline.
_GRACE_FRACTION = 0.25  # Of a run, allowed for finding a reward and fitting the critic.
_EXPLODED_KL = 1.0
_COLLAPSED_ENTROPY = 0.01  # Nats.
_COLLAPSED_STD_RATIO = 0.1  # Relative to the first `action_std`.
_MIN_EXPLAINED_VARIANCE = 0.05
_LONG_EPISODE_STEPS = 10  # In shorter episodes, noise may dominate the return.
_RETURN_TOLERANCE = 1e-9  # The returns of a zero-sum game add up to about this.


@dataclasses.dataclass
class _HealthStatistics:
    """Statistics of one group's metrics. The field names are checkpoint keys.

    `returns`, `kls` and `explained` cover the last `_WINDOW_SIZE` iterations.
    """

    iterations: int = 0
    first_deviation: float | None = None
    first_returns: list[float] = dataclasses.field(default_factory=list)
    returns: list[float] = dataclasses.field(default_factory=list)
    kls: list[float] = dataclasses.field(default_factory=list)
    explained: list[float] = dataclasses.field(default_factory=list)
    best_return: float = -math.inf  # The mean of `returns`, at its highest.
    has_explained: bool = False
    has_had_reward: bool = False
    returns_differ: bool = False
    warned: list[str] = dataclasses.field(default_factory=list)

    def add(self, row: Mapping[str, Any]) -> None:
        """Updates the statistics with the group's metrics `row` of one iteration."""
        if not self.iterations:
            self.first_deviation = row.get("action_std")
        self.iterations += 1
        _append_to_window(self.kls, math.inf if row["approx_kl"] is None else row["approx_kl"])
        _append_to_window(self.explained, row["explained_variance"] or 0.0)
        if len(self.explained) == _WINDOW_SIZE and median(self.explained) > _MIN_EXPLAINED_VARIANCE:
            self.has_explained = True
        self.has_had_reward |= bool(row["rewarded_fraction"])
        if (value := row.get("episode_return")) is not None:
            is_early = len(self.first_returns) < _BASELINE_ITERATIONS
            _append_to_window(self.first_returns if is_early else self.returns, value)
            self.returns_differ |= value != self.first_returns[0]
            if len(self.returns) >= _WINDOW_SIZE // 2:
                self.best_return = max(self.best_return, fmean(self.returns))

    @property
    def has_regressed(self) -> bool:
        """Whether the return is clearly below where it began, or has lost half of its gain."""
        if len(self.returns) < _WINDOW_SIZE // 2:
            return False
        first = fmean(self.first_returns)
        threshold = max(first, (first + self.best_return) / 2)
        return fmean(self.returns) + 2 * stdev(self.returns) < threshold - _RETURN_TOLERANCE


class HealthMonitor(Callback):
    """Logs the warnings. It only reads the metrics, so it does not affect training."""

    def __init__(self) -> None:
        self._statistics: dict[str, _HealthStatistics] = {}

    def on_iteration(self, trainer: Controls, row: dict[str, Any]) -> None:
        """Adds `row` to each group's statistics, and logs a warning for each new problem type."""
        is_multi_group = len(trainer.agents) > 1
        for group, agent in trainer.agents.items():
            prefix = f"{group}/" if is_multi_group else ""
            if prefix + "rewarded_fraction" not in row:  # The group had no turn.
                continue
            group_row = {k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix)}
            statistics = self._statistics.setdefault(group, _HealthStatistics())
            statistics.add(group_row)
            is_discrete = all(spec.dtype.is_integer for spec in tree.flatten(agent.action_spec))
            is_late = statistics.iterations >= 2 * _WINDOW_SIZE and (
                row["step"] >= _GRACE_FRACTION * trainer.config.total_steps
            )
            for problem_type, text in _detect_problems(
                statistics, group_row, trainer.config, is_discrete, is_late
            ):
                if problem_type not in statistics.warned:
                    statistics.warned.append(problem_type)
                    location = f" in group {group}" if is_multi_group else ""
                    _LOG.warning("At step %s%s, %s", f"{row['step']:,}", location, text)

    def get_state(self) -> dict[str, object] | None:
        return {
            group: dataclasses.asdict(statistics) for group, statistics in self._statistics.items()
        } or None

    def set_state(self, state: dict[str, Any]) -> None:
        self._statistics = {
            group: _HealthStatistics(**statistics) for group, statistics in state.items()
        }


def _detect_problems(
    statistics: _HealthStatistics,
    row: Mapping[str, Any],
    config: PPOConfig,
    is_discrete: bool,
    is_late: bool,
) -> Iterator[tuple[str, str]]:
    """Yields the type and the message of each problem that is present.

    Args:
        statistics: The group's statistics, including `row`.
        row: The group's metrics of the last iteration.
        config: The run's settings.
        is_discrete: Whether all of the group's actions are discrete.
        is_late: Whether the grace period for finding a reward and fitting the critic is over.
    """
    exploded = [kl for kl in statistics.kls if kl > _EXPLODED_KL]
    if len(exploded) >= 2:
        yield "kl", (
            f"the KL is exploding: approx_kl has reached {max(exploded):.3g}, where about 0.01 is "
            "usual. Lower --learning_rate or --epochs, or set --target_kl=0.03."
        )  # fmt: skip
    has_regressed = statistics.has_regressed and not config.constraints  # A bound can cost return.
    if has_regressed and (evidence := _describe_collapse(statistics, row, is_discrete)):
        yield "entropy", (
            f"the entropy has collapsed ({evidence}) and the return has fallen, so the "
            "policy no longer explores. Raise --entropy_coef, or lower --learning_rate."
        )  # fmt: skip
    if not is_late:
        return
    hint = "Check the reward, add one for progress, or clone a policy with --pretrain_from."
    # A policy that starts out trained may never miss the best return.
    is_from_scratch = config.init_from is None and config.pretrain_from is None
    latest = statistics.returns[-1] if statistics.returns else 0.0
    has_return = abs(latest) > _RETURN_TOLERANCE
    if not statistics.has_had_reward:
        yield "reward", f"no step has had a reward, so there is nothing to learn from. {hint}"
    elif is_from_scratch and has_return and not statistics.returns_differ:
        yield "reward", (
            f"the return has never been other than {latest:.6g}, so no reward tells good actions "
            f"from bad ones. {hint}"
        )  # fmt: skip
    elif not statistics.has_explained and not statistics.warned:  # Others cause this too.
        is_long = (row.get("episode_length") or 0) >= _LONG_EPISODE_STEPS
        if has_regressed or (is_from_scratch and has_return and is_long):
            explained_variance = median(statistics.explained)
            yield "critic", (
                f"the critic explains nothing (explained_variance {explained_variance:.2g}). "
                + _get_critic_hint(config)
            )  # fmt: skip


def _get_critic_hint(config: PPOConfig) -> str:
    if not config.value_coef:
        return "Raise --value_coef, which at 0 leaves it untrained."
    if not config.normalize_rewards:
        return "Turn --normalize_rewards on, or bring the returns near 1."
    return (
        "Check that the observation holds what the reward depends on (else try --frame_stack or "
        "--memory=lstm), or lower --gamma."
    )


def _describe_collapse(
    statistics: _HealthStatistics, row: Mapping[str, Any], is_discrete: bool
) -> str | None:
    """Returns the metric that shows an entropy collapse, as text, or None if there is none."""
    deviation, first = row.get("action_std"), statistics.first_deviation
    if deviation is not None and first and deviation < _COLLAPSED_STD_RATIO * first:
        return f"action_std {deviation:.2g}, from {first:.2g}"
    if is_discrete and row["entropy"] is not None and row["entropy"] < _COLLAPSED_ENTROPY:
        return f"{row['entropy']:.2g} nats"
    return None


def _append_to_window(latest: list[float], value: float) -> None:
    """Appends `value` to `latest` in place, and keeps only the last `_WINDOW_SIZE` items."""
    latest.append(value)
    del latest[:-_WINDOW_SIZE]
