"""Returns an update's metrics and numeric error from the graph, in one variable."""

from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from tfa_ppo._core import model_variables
from tfa_ppo._optimization import numeric_checks
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.trajectory import Trajectory

# Metrics are packed into a vector of fixed size: loops and variables need their shapes before the
# loss is traced, and only that trace determines the metrics.
CAPACITY = 112
_ERROR_SIZE = len(numeric_checks.NumericError._fields)


def pack_metrics(metrics: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Returns the scalars `metrics` as a float32 vector, padded to `CAPACITY`."""
    if len(metrics) > CAPACITY:
        raise UserError(f"The update has {len(metrics)} metrics; return at most {CAPACITY}.")
    values = tf.stack([tf.cast(value, tf.float32) for value in metrics.values()])
    return tf.pad(values, [[0, CAPACITY - len(metrics)]])


def unpack_metrics(names: Iterable[str], vector: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns the leading elements of `vector` by `names`; the inverse of `pack_metrics`."""
    names = list(names)
    return dict(zip(names, tf.unstack(vector[: len(names)]), strict=True))


class UpdateReport:
    """Holds the metrics and the numeric error of the last update. It is not checkpointed.

    Args:
        spec: The spec of the rows, which names the fields in error messages.
        names: The metrics that read as 0 before the first update.
    """

    def __init__(self, spec: Trajectory, names: Iterable[str]) -> None:
        self._spec = spec
        self.names = list(names)
        self._vector = tf.Variable(
            tf.zeros([_ERROR_SIZE + CAPACITY]), trainable=False, name="report"
        )

    def write(
        self, metrics: Mapping[str, tf.Tensor], error: numeric_checks.NumericError
    ) -> tf.Tensor:
        """Stores `metrics` and `error` from inside the update, and returns them as one vector."""
        self.names = list(metrics)
        vector = tf.concat([tf.cast(tf.stack(error), tf.float32), pack_metrics(metrics)], 0)
        self._vector.assign(vector)
        return vector

    def read(self) -> dict[str, float]:
        """Returns the last update's metrics, or raises its error."""
        vector = model_variables.read_variable(self._vector)
        self._raise_if_error(vector)
        return dict(zip(self.names, vector[_ERROR_SIZE:].tolist(), strict=False))

    def get_metrics(self, vector: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns the metrics in a `vector` that `write` returned."""
        return unpack_metrics(self.names, vector[_ERROR_SIZE:])

    def raise_on_error(self, vector: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
        """Returns `result`, or raises the error in a `vector` that `write` returned.

        In a graph, the returned tensor depends on an assertion, so evaluating it raises.
        """
        if tf.executing_eagerly():
            self._raise_if_error(vector.numpy())
            return result
        code, environment, column = tf.unstack(tf.cast(vector[:_ERROR_SIZE], tf.int32))
        message = tf.gather(numeric_checks.get_error_messages(self._spec), code)
        location = ["at environment and column:", environment, column]
        with tf.control_dependencies(
            [tf.Assert(tf.equal(code, numeric_checks.NONE), [message, *location])]
        ):
            return tf.identity(result)

    def _raise_if_error(self, vector: np.ndarray) -> None:
        """Raises `TrainingError` if the report `vector` starts with a code other than `NONE`."""
        if vector[0] != numeric_checks.NONE:
            raise numeric_checks.create_exception(self._spec, *map(int, vector[:_ERROR_SIZE]))
