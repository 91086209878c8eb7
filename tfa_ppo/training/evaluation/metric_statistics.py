"""The means, confidence intervals and feasibility of the metrics in evaluation results."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfa_ppo._core import messages
from tfa_ppo._core.intervals import compute_combined_half_width
from tfa_ppo._env_runtime import step_info
from tfa_ppo._env_runtime.step_info import ScalarTotals
from tfa_ppo.errors import UserError
from tfa_ppo.training import ranking
from tfa_ppo.training.config.constraints import Constraint

type Result = Mapping[str, Any]
type Estimate = tuple[float, float | None]  # A mean, and the half-width of its 95% interval.

_EPISODE_KEYS = {"mean_return": "returns", "mean_length": "lengths"}
_LOG = logging.getLogger(__name__)


def summarize_info(
    episode_totals: Sequence[ScalarTotals],
    agent_counts: Sequence[int],
    constraints: Sequence[Constraint],
) -> dict[str, object]:
    """Returns the result keys of the scalars in `info`: means, intervals and values by episode.

    Args:
        episode_totals: The totals of each episode.
        agent_counts: The number of agents in each episode, over which a sum is averaged.
        constraints: Those on `info/sum/KEY` add that metric.
    """
    means, values, counts = {}, {}, {}
    for key, mean in step_info.compute_means(episode_totals).items():
        name, entries = f"info/{key}", [totals.get(key, (0.0, 0)) for totals in episode_totals]
        means[name] = mean
        values[name] = [total / count if count else None for total, count in entries]
        if len({count for _, count in entries} - {0}) > 1:
            counts[name] = [int(count) for _, count in entries]
    for constraint in constraints:
        if constraint.aggregation == "sum":
            sums = _sum_per_episode(episode_totals, str(constraint.info_key)) / agent_counts
            if np.isfinite(sums).all():
                means[constraint.metric] = math.fsum(sums) / len(sums)
                values[constraint.metric] = sums.tolist()
    if not means:
        return {}
    result = means | {"episode_info": values, "episode_info_counts": counts}
    return result | {"info_ci95": {name: estimate_mean([result], name)[1] for name in means}}


def _sum_per_episode(episode_totals: Sequence[ScalarTotals], key: str) -> np.ndarray:
    """Returns the sum of `key` in each episode. A cost need not be reported where it is 0."""
    if not any(key in totals for totals in episode_totals):
        hint = messages.format_suggestion(key, {name for t in episode_totals for name in t})
        _LOG.warning("No evaluation step has info[%r], so info/sum/%s is 0.%s", key, key, hint)
    return np.array([totals.get(key, (0.0, 0))[0] for totals in episode_totals])


def check_constraints(
    result: Result, constraints: Sequence[Constraint], half_widths: Mapping[str, float | None]
) -> dict[str, object]:
    """Returns the result keys `feasible`, `violation` and `constraints`; {} if there are none.

    Args:
        result: Has the mean of each metric.
        constraints: The constraints to check.
        half_widths: The half-width of each constrained metric's interval.
    """
    if not constraints:
        return {}
    violation = ranking.compute_total_violation(constraints, result)
    entries = [
        {
            "constraint": str(constraint),
            "value": result[constraint.metric],
            "ci95": half_widths[constraint.metric],
            "satisfied": not ranking.compute_total_violation([constraint], result),
        }
        for constraint in constraints
    ]
    return {"feasible": not violation, "violation": violation, "constraints": entries}


def add_feasibility(result: Result, constraints: Sequence[Constraint]) -> dict[str, object]:
    """Returns one evaluation's `result` with the keys of `check_constraints`.

    Raises:
        UserError: If `result` lacks a constrained metric.
    """
    half_widths = {}
    for constraint in constraints:
        if constraint.metric not in result:
            names = [*_EPISODE_KEYS, *result.get("episode_info", ())]
            hint = messages.format_suggestion(constraint.metric, names)
            raise UserError(
                f"The constraint {constraint} needs {constraint.metric}, for which evaluation has "
                f"no finite value.{hint or f' It reports {", ".join(names)}.'}"
            )
        half_widths[constraint.metric] = estimate_mean([result], constraint.metric)[1]
    return {**result, **check_constraints(result, constraints, half_widths)}


def estimate_mean(results: Sequence[Result], metric: str) -> Estimate:
    """Estimates `metric` from `results`, one for each training seed, on the same episodes."""
    return estimate_difference(results, (), metric)


def estimate_difference(
    results: Sequence[Result], baseline_results: Sequence[Result], metric: str
) -> Estimate:
    """Estimates the paired difference of `metric` between two policies.

    A mean over steps is a ratio of two sums over episodes, so its interval uses the delta method.
    With equal counts, that is the Student-t interval of the episodes' values.

    Args:
        results: One policy's result for each training seed. Each has `metric`.
        baseline_results: Those of the other policy, on the same episodes. If empty, its mean is 0.
        metric: `mean_return`, `mean_length` or a key of `episode_info`.
    """
    samples = [_get_episode_samples(result, metric) for result in (*results, *baseline_results)]
    values, counts = map(np.array, zip(*samples, strict=True))
    is_reported = counts.any(0)
    values, counts = values[:, is_reported], counts[:, is_reported]
    weights = counts / counts.mean(1, keepdims=True)
    means = (weights * values).mean(1, keepdims=True)
    linearized = weights * values + (1 - weights) * means
    baseline = linearized[len(results) :] if baseline_results else np.zeros_like(values[:1])
    difference, half_width = compute_paired_difference(linearized[: len(results)], baseline)
    return difference, half_width if np.count_nonzero(counts, axis=1).min() > 1 else None


def _get_episode_samples(result: Result, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns each episode's value of `metric`, and its weight, which is 0 if it has no value."""
    key = _EPISODE_KEYS.get(metric)
    values = np.array(result[key] if key else result["episode_info"][metric], np.float64)
    counts = result.get("episode_info_counts", {}).get(metric, ~np.isnan(values))
    return np.nan_to_num(values), np.array(counts, np.float64)


def compute_paired_difference(values: np.ndarray, baseline: np.ndarray) -> Estimate:
    """Returns the difference of two means, and the half-width of its 95% interval.

    `values` and `baseline` are `[seeds, episodes]`, on the same episodes. With one seed each, this
    is the paired Student-t interval. Each side with several seeds adds the error of their mean.
    """
    by_episode = values.mean(0) - baseline.mean(0)
    by_seed = [side.mean(1) for side in (values, baseline) if len(side) > 1]
    half_width = compute_combined_half_width([by_episode, *by_seed])
    return float(by_episode.mean()), half_width if math.isfinite(half_width) else None
