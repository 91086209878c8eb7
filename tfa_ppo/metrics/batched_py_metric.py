"""Applies an unbatched metric to each environment of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tfa_ppo._core.nests import Nest
from tfa_ppo.errors import UserError
from tfa_ppo.metrics.py_metric import PyMetric, PyStepMetric
from tfa_ppo.trajectories.trajectory import Trajectory
from tfa_ppo.utils import nest_utils

__all__ = ["BatchedPyMetric"]


class BatchedPyMetric(PyStepMetric):
    """Keeps a `metric_class(**metric_args)` for each environment, and aggregates their results.

    Args:
        metric_class: A metric that observes unbatched rows.
        metric_args: The keyword arguments of `metric_class`.
        name: The metric's name. Defaults to that of `metric_class`.
        batch_size: The number of environments. If None, it is read from the first row.
        dtype: The dtype of the zero result before the first row.
        prefix: The prefix of summary tags.
    """

    def __init__(
        self,
        metric_class: type[PyMetric],
        metric_args: Mapping[str, Any] | None = None,
        name: str | None = None,
        batch_size: int | None = None,
        dtype: npt.DTypeLike = np.float32,
        prefix: str = "Metrics",
    ) -> None:
        self._metric_class, self._metric_args = metric_class, dict(metric_args or {})
        self._dtype = dtype
        self._metrics: list[PyMetric] = []
        super().__init__(name or metric_class(**self._metric_args).name, prefix)
        self.build(batch_size or 0)

    def build(self, batch_size: int) -> None:
        """Replaces the per-environment metrics with `batch_size` new ones."""
        self._metrics = [self._metric_class(**self._metric_args) for _ in range(batch_size)]
        self.reset()

    def call(self, batched_trajectory: Trajectory) -> None:  # type: ignore[override]
        """Passes each row of `batched_trajectory` to the metric of its environment."""
        rows = nest_utils.unstack_nested_arrays(batched_trajectory)
        if not self._metrics:
            self.build(len(rows))
        if len(rows) != len(self._metrics):
            raise UserError(
                f"{self.name} has batch_size={len(self._metrics)} but got {len(rows)} rows; "
                "use one metric for each batch size."
            )
        for metric, row in zip(self._metrics, rows, strict=True):
            metric(row)

    def reset(self) -> None:
        for metric in self._metrics:
            metric.reset()

    def result(self) -> Nest:
        if not self._metrics:
            return np.array(0, self._dtype)
        return self._metric_class.aggregate(self._metrics)

    @staticmethod
    def aggregate(metrics: Sequence[PyMetric]) -> Nest:
        raise NotImplementedError("Batched metrics cannot be aggregated; use one larger batch.")

    def get_state(self) -> dict[str, Any]:
        return {"metrics": [metric.get_state() for metric in self._metrics]}

    def set_state(self, state: dict[str, Any]) -> None:
        self.build(len(state["metrics"]))
        for metric, metric_state in zip(self._metrics, state["metrics"], strict=True):
            metric.set_state(metric_state)
