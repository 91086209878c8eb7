"""Applies a layer that expects one batch dimension to inputs with any number of them."""

from typing import Any

import tensorflow as tf

from tfa_ppo.errors import UserError
from tfa_ppo.keras_layers._wrapper import Wrapper
from tfa_ppo.utils._batch_squash import BatchSquash

__all__ = ["SquashedOuterWrapper"]


@tf.keras.utils.register_keras_serializable("tfa_ppo")
class SquashedOuterWrapper(Wrapper):
    """Calls `wrapped` with all but the last `inner_rank` dimensions merged into one."""

    _wrapped_argument_name = "wrapped"

    def __init__(self, wrapped: tf.keras.layers.Layer, inner_rank: int, **kwargs: object) -> None:
        if hasattr(wrapped, "get_initial_state"):
            raise UserError(
                f"wrapped={wrapped.name} is recurrent and needs its time axis; use it without "
                "SquashedOuterWrapper."
            )
        super().__init__(wrapped, **kwargs)
        self._inner_rank = inner_rank

    @property
    def wrapped(self) -> tf.keras.layers.Layer:
        return self.inner

    @property
    def inner_rank(self) -> int:
        return self._inner_rank

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if inputs.shape.rank is None:
            raise UserError(f"The input of {self.name} must have known rank; set its shape.")
        squash = BatchSquash(inputs.shape.rank - self.inner_rank)
        return squash.unflatten(self.wrapped(squash.flatten(inputs), training=training))

    def compute_output_shape(self, input_shape: tf.TensorShape) -> tf.TensorShape:
        shape, outer_rank = tuple(input_shape), len(input_shape) - self.inner_rank
        squashed = self.wrapped.compute_output_shape((None, *shape[outer_rank:]))
        return tf.TensorShape([*shape[:outer_rank], *squashed[1:]])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "inner_rank": self.inner_rank}
