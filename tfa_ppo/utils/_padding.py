"""Finds the padding of entity fields, in which an all-zero row is no entity."""

import tensorflow as tf

# Negligible in standard deviations, and a normal number even in float16.
_ZERO_REPLACEMENT = 1e-4


def compute_presence(rows: tf.Tensor) -> tf.Tensor:
    """Returns bool `[...]`: whether each of the `[..., F]` `rows` has a nonzero feature."""
    if not rows.dtype.is_floating:  # ONNX and LiteRT compare only some integer dtypes.
        rows = tf.cast(rows, tf.float32)
    return tf.reduce_any(tf.not_equal(rows, 0), -1)


def restore_padding(rows: tf.Tensor, presence: tf.Tensor) -> tf.Tensor:
    """Returns the transformed `rows` with zeros at the padding, and nowhere else.

    Args:
        rows: Float `[..., F]`.
        presence: The result of `compute_presence` before the transformation.
    """
    replacement, zero = (tf.constant(value, rows.dtype) for value in (_ZERO_REPLACEMENT, 0))
    nonzero_rows = tf.where(tf.equal(rows, zero), replacement, rows)
    return tf.where(tf.expand_dims(presence, -1), nonzero_rows, zero)
