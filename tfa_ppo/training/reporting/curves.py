"""Learning curves: a metric against steps or time, averaged over seeds."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tfa_ppo._core.intervals import compute_mean_interval


@dataclasses.dataclass(frozen=True)
class Curve:
    """A metric's mean over one or more runs.

    Attributes:
        x: The steps or wall times.
        mean: The mean at each `x`.
        ci95: The half-width of the 95% confidence interval at each `x`; None for one run.
        seeds: The number of runs.
    """

    x: np.ndarray
    mean: np.ndarray
    ci95: np.ndarray | None
    seeds: int


def compute_curve(
    histories: Sequence[Sequence[Mapping[str, object]]], metric: str, x: str, points: int
) -> Curve | None:
    """Averages `metric` over runs, on the range of `x` that all of them cover.

    Args:
        histories: The metrics rows of each run.
        metric: The key of the y values.
        x: The key of the x values.
        points: The number of equal-width bins in which each run's rows are averaged.

    Returns:
        The curve, or None if no run has `metric`.
    """
    series = [
        np.array([(row[x], row[metric]) for row in rows if row.get(metric) is not None], float)
        for rows in histories
    ]
    series = [_average_bins(pairs, points) for pairs in series if len(pairs)]
    if not series:
        return None
    if len(series) == 1:
        return Curve(series[0][:, 0], series[0][:, 1], None, 1)
    end = min(pairs[-1, 0] for pairs in series)
    start = min(end, max(pairs[0, 0] for pairs in series))
    grid = np.unique(np.linspace(start, end, points))
    y_values = np.array([np.interp(grid, *pairs.T) for pairs in series])
    mean, ci95 = np.array([compute_mean_interval(column) for column in y_values.T]).T
    return Curve(grid, mean, ci95, len(series))


def _average_bins(pairs: np.ndarray, points: int) -> np.ndarray:
    """Returns the mean (x, y) of each nonempty bin; `pairs` is `[N, 2]`, sorted by x."""
    if len(pairs) <= points:
        return pairs
    edges = np.linspace(pairs[0, 0], pairs[-1, 0], points + 1)[1:-1]
    bins = np.split(pairs, np.searchsorted(pairs[:, 0], edges))
    return np.array([rows.mean(axis=0) for rows in bins if len(rows)])
