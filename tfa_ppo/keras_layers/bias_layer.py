"""A layer that only adds a bias."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

__all__ = ["BiasLayer"]


@tf.keras.utils.register_keras_serializable("tfa_ppo")
class BiasLayer(tf.keras.layers.Layer):
    """Adds a trainable bias per feature of the last axis, or a single bias to `[B]` inputs."""

    def __init__(
        self, bias_initializer: str | Callable[..., tf.Tensor] = "zeros", **kwargs: object
    ) -> None:
        if "input_dim" in kwargs:
            kwargs.setdefault("input_shape", (kwargs.pop("input_dim"),))
        super().__init__(**kwargs)
        self.bias_initializer = tf.keras.initializers.get(bias_initializer)
        self.supports_masking = True

    def build(self, input_shape: tf.TensorShape) -> None:
        size = input_shape[-1] if len(input_shape) > 1 else 1
        self.bias = self.add_weight(name="bias", shape=(size,), initializer=self.bias_initializer)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs + self.bias

    def compute_output_shape(self, input_shape: tf.TensorShape) -> tf.TensorShape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        initializer = tf.keras.initializers.serialize(self.bias_initializer)
        return {**super().get_config(), "bias_initializer": initializer}
