"""A tanh whose inverse stays finite."""

import tensorflow as tf
import tensorflow_probability as tfp

__all__ = ["Tanh"]

_MAX_OUTPUT = 0.99999997  # The last float32 below 1.


class Tanh(tfp.bijectors.Tanh):
    """TFP's `Tanh`, but an output that rounded to 1 or -1 inverts to a large finite number."""

    def __init__(self, validate_args: bool = False, name: str = "tanh") -> None:
        super().__init__(validate_args, name)

    def _inverse(self, y: tf.Tensor) -> tf.Tensor:
        return tf.atanh(tf.where(tf.abs(y) <= 1, tf.clip_by_value(y, -_MAX_OUTPUT, _MAX_OUTPUT), y))
