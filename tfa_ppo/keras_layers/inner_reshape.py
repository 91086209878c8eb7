"""A layer that reshapes the inner dimensions of `[B, ...]` and `[B, T, ...]` inputs."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfa_ppo.errors import UserError
from tfa_ppo.utils._batch_squash import get_dimensions

__all__ = ["InnerReshape"]


@tf.keras.utils.register_keras_serializable("tfa_ppo")
class InnerReshape(tf.keras.layers.Layer):
    """Reshapes the last dimensions of its input from `current_shape` to `new_shape`.

    Args:
      current_shape: The expected inner shape, in which None matches any size.
      new_shape: The inner shape of the output, in which one size may be -1 to be inferred.
      **kwargs: Passed to `Layer`.
    """

    def __init__(
        self, current_shape: Sequence[int | None], new_shape: Sequence[int], **kwargs: object
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        if tf.TensorShape(current_shape).rank is None:
            raise UserError("current_shape must have known rank; use None for each unknown size.")
        self.current_shape = tuple(tf.TensorShape(current_shape))
        self.new_shape = tuple(-1 if size is None else int(size) for size in new_shape)
        is_fully_defined = None not in self.current_shape and -1 not in self.new_shape
        if is_fully_defined and math.prod(self.current_shape) != math.prod(self.new_shape):
            raise UserError(
                f"Mismatched number of elements in {self.current_shape} and {self.new_shape}; "
                "correct one of the shapes."
            )

    def compute_output_shape(self, input_shape: tf.TensorShape) -> tf.TensorShape:
        shape = tf.TensorShape(input_shape)
        if shape.rank is None:
            raise UserError(f"The input of {self.name} must have known rank; set its shape.")
        outer_rank = max(shape.rank - len(self.current_shape), 0)
        inner_shape = shape[outer_rank:]
        if not inner_shape.is_compatible_with(self.current_shape):
            raise UserError(
                f"Shapes {shape} and {self.current_shape} are incompatible: the input of "
                f"{self.name} must end in its current_shape."
            )
        known_size = tf.TensorShape([size for size in self.new_shape if size >= 0]).num_elements()
        inferred_size = (
            inner_shape.num_elements() // known_size if inner_shape.is_fully_defined() else None
        )
        return shape[:outer_rank] + [
            size if size >= 0 else inferred_size for size in self.new_shape
        ]

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        shape = self.compute_output_shape(inputs.shape)
        outer_shape = get_dimensions(inputs)[: shape.rank - len(self.new_shape)]
        return tf.ensure_shape(tf.reshape(inputs, [*outer_shape, *self.new_shape]), shape)

    def get_config(self) -> dict[str, Any]:
        shapes = {"current_shape": self.current_shape, "new_shape": self.new_shape}
        return {**super().get_config(), **shapes}
