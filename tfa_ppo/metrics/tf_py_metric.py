"""Runs a Python metric where a TensorFlow one is expected."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfa_ppo.metrics.py_metric import PyMetric
from tfa_ppo.metrics.tf_metric import TFStepMetric
from tfa_ppo.trajectories.trajectory import Trajectory

__all__ = ["TFPyMetric"]


class TFPyMetric(TFStepMetric):
    """Calls `py_metric` on the host, from a graph too. Its result is cast to `dtype`."""

    def __init__(
        self, py_metric: PyMetric, name: str | None = None, dtype: tf.DType = tf.float32
    ) -> None:
        super().__init__(name or py_metric.name, py_metric.prefix)
        self._py_metric = py_metric
        self._dtype = dtype

    def call(self, trajectory: Trajectory) -> Trajectory:
        def update_metric(*leaves: np.ndarray) -> None:
            self._py_metric(tf.nest.pack_sequence_as(trajectory, leaves))

        _call_on_host(update_metric, tf.nest.flatten(trajectory))
        return trajectory

    def result(self) -> tf.Tensor:
        def read_result() -> np.ndarray:
            return np.array(self._py_metric.result(), self._dtype.as_numpy_dtype)

        return tf.numpy_function(read_result, [], self._dtype)

    def reset(self) -> None:
        _call_on_host(self._py_metric.reset, [])


def _call_on_host(function: Callable[..., None], tensors: list[tf.Tensor]) -> None:
    """Calls `function` on `tensors` as NumPy arrays, eagerly or when the graph runs."""
    if tf.executing_eagerly():
        function(*map(np.asarray, tensors))
    else:
        tf.numpy_function(function, tensors, [])
