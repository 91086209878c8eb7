"""Shape operations for both dense and sparse tensors."""

from collections.abc import Sequence

import tensorflow as tf

__all__ = ["expand_dims", "reshape", "shape", "slice_from", "slice_to", "squeeze"]

type _Tensor = tf.Tensor | tf.SparseTensor


def shape(tensor: _Tensor) -> tf.Tensor:
    """Returns the dynamic shape of a dense or sparse `tensor` as an int64 vector."""
    is_sparse = isinstance(tensor, tf.SparseTensor)
    return tensor.dense_shape if is_sparse else tf.shape(tensor, tf.int64)


def reshape(t: _Tensor, shape: Sequence[int] | tf.Tensor) -> _Tensor:
    return (tf.sparse.reshape if isinstance(t, tf.SparseTensor) else tf.reshape)(t, shape)


def squeeze(t: _Tensor, axis: int) -> _Tensor:
    if not isinstance(t, tf.SparseTensor):
        return tf.squeeze(t, axis)
    remaining_axes = [index for index in range(t.shape.rank) if index != axis % t.shape.rank]
    return tf.sparse.reshape(t, tf.gather(t.dense_shape, remaining_axes))


def expand_dims(t: _Tensor, axis: int) -> _Tensor:
    return (tf.sparse.expand_dims if isinstance(t, tf.SparseTensor) else tf.expand_dims)(t, axis)


def slice_from(tensor: _Tensor, axis: int, start: int | tf.Tensor) -> _Tensor:
    """Returns the slice `start:` of `tensor` along `axis`."""
    return _slice(tensor, axis, start, None)


def slice_to(tensor: _Tensor, axis: int, end: int | tf.Tensor) -> _Tensor:
    """Returns the slice `:end` of `tensor` along `axis`."""
    return _slice(tensor, axis, 0, end)


def _slice(
    tensor: _Tensor, axis: int, start: int | tf.Tensor, end: int | tf.Tensor | None
) -> _Tensor:
    """Returns the slice `start:end` of a dense or sparse `tensor` along `axis`."""
    rank = len(tensor.shape)
    if not isinstance(tensor, tf.SparseTensor):
        return tensor[(slice(None),) * (axis % rank) + (slice(start, end),)]
    length = tensor.dense_shape[axis]
    bounds = tf.stack([tf.cast(start, tf.int64), length if end is None else tf.cast(end, tf.int64)])
    first, last = tf.unstack(tf.where(bounds < 0, bounds + length, bounds))
    axis_one_hot = tf.one_hot(axis % rank, rank, dtype=tf.int64)
    size = tensor.dense_shape + axis_one_hot * (last - first - length)
    return tf.sparse.slice(tensor, axis_one_hot * first, size)
