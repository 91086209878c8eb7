"""Base classes of metrics that are kept in NumPy."""

import abc
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import Nest
from tfa_ppo.errors import UserError
from tfa_ppo.metrics._step_metric import Metric, log_metrics
from tfa_ppo.trajectories.trajectory import Trajectory

__all__ = ["MetricType", "PyMetric", "PyMetricType", "PyStepMetric"]

_FORMAT_VERSION = 1


class PyMetric(Metric, tf.train.experimental.PythonState):
    """A metric on the host. A `tf.train.Checkpoint` stores whatever `get_state` returns."""

    def __init__(self, name: str, prefix: str = "Metrics") -> None:
        self.name = name
        self._prefix = prefix

    def __call__(self, *args: object) -> None:
        self.call(*args)

    def call(self, *args: Nest) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define call().")

    @abc.abstractmethod
    def reset(self) -> None:
        """Clears the metric's state."""

    @abc.abstractmethod
    def result(self) -> Nest:
        """Returns the metric's current value."""

    def log(self) -> None:
        """Logs the metric's name and result through absl."""
        log_metrics([self])

    @staticmethod
    def aggregate(metrics: Sequence["PyMetric"]) -> Nest:
        """Returns the mean result of several metrics of this class."""
        return np.mean([metric.result() for metric in metrics])

    def get_state(self) -> dict[str, Any]:
        """Returns arrays and JSON values. `set_state` may receive the arrays as lists."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores the result of `get_state`."""

    def serialize(self) -> str:
        """Returns `get_state()` and the format version as JSON."""
        stored = {"version": _FORMAT_VERSION, "state": self.get_state()}
        return json.dumps(stored, default=lambda array: array.tolist())

    def deserialize(self, string_value: str | bytes) -> None:
        stored = json.loads(string_value)
        if stored["version"] > _FORMAT_VERSION:
            raise UserError(f"Metric {self.name} was saved by a newer tfa_ppo; upgrade to load it.")
        self.set_state(stored["state"])


class PyStepMetric(PyMetric):
    """A metric that a driver calls with each trajectory row."""

    @abc.abstractmethod
    def call(self, trajectory: Trajectory) -> None:  # type: ignore[override]
        """Observes one row, batched or not."""


PyMetricType = PyMetric
MetricType = Metric
