"""Storage for int32 state that an XLA program on a GPU can access."""

import numpy as np
import tensorflow as tf

from tfa_ppo._core.private_api.checkpoints import CheckpointGroup, CheckpointTensor

_VALUE_NAME = "value"


class Int32Variable(CheckpointTensor):
    """Reads, writes and checkpoints int32 values, and stores them in an int64 variable.

    TensorFlow places every int32 variable in host memory, and an XLA program can access only the
    variables on its own device.
    """

    def __init__(self, initial_value: tf.Tensor) -> None:
        self._storage = tf.Variable(tf.cast(initial_value, tf.int64), trainable=False)
        group = CheckpointGroup(
            snapshot=lambda: {_VALUE_NAME: self.value()},
            restore=lambda values, _: self.assign(values[_VALUE_NAME]),
            device=self._storage.device,
        )
        super().__init__(group, _VALUE_NAME, tf.TensorSpec(initial_value.shape, tf.int32))
        group._values[_VALUE_NAME] = self

    def value(self) -> tf.Tensor:
        return tf.cast(self._storage, tf.int32)

    def numpy(self) -> np.ndarray:
        return self.value().numpy()

    def assign(self, value: tf.Tensor | np.ndarray, read_value: bool = False) -> None:
        """Stores `value`. `read_value` is ignored; it exists for `tf.Variable` compatibility."""
        self._storage.assign(tf.cast(value, tf.int64), read_value=False)
