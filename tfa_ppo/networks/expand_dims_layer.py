"""A layer that adds an axis."""

from typing import Any

import tensorflow as tf

__all__ = ["ExpandDims"]


@tf.keras.utils.register_keras_serializable("tfa_ppo")
class ExpandDims(tf.keras.layers.Layer):
    """Inserts an axis of size 1. An `axis` of 0 or more is counted after the batch dimension."""

    def __init__(self, axis: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.expand_dims(inputs, self._get_insertion_index(len(inputs.shape)))

    def compute_output_shape(self, input_shape: tf.TensorShape) -> tf.TensorShape:
        shape = list(input_shape)
        shape.insert(self._get_insertion_index(len(shape)), 1)
        return tf.TensorShape(shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "axis": self.axis}

    def _get_insertion_index(self, rank: int) -> int:
        """Returns the non-negative index of the new axis, for an input of `rank` dimensions."""
        return self.axis + 1 + (rank if self.axis < 0 else 0)
