"""Converts between a field's dtype and that of the variable that stores it."""

import tensorflow as tf


def reinterpret_bits(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns the bits of `tensor` as `dtype`, which has the same size."""
    return tensor if tensor.dtype == dtype else tf.bitcast(tensor, dtype)
