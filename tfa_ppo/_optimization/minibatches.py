"""Splits the rows of a rollout into shuffled minibatches, inside the graph.

Sorting random keys is slow under XLA, so the shuffle is a keyed permutation (a Feistel network) of
a grid with one row per minibatch. Each minibatch can be computed independently, each data row
appears exactly once per epoch, and the padding slots are spread over all minibatches with weight 0.
"""

from collections.abc import Callable
from typing import Protocol, Self

import tensorflow as tf

from tfa_ppo._core.nests import ValueNest

_FEISTEL_ROUNDS = 3


class RowBatch(Protocol):
    """A named tuple of the loss function's inputs, as nests with a common outer shape."""

    @property
    def weights(self) -> tf.Tensor:
        """Factors on the rows' losses. A row of weight 0 is excluded."""

    @property
    def state(self) -> ValueNest:
        """The policy's state before each row; in a minibatch, before each sequence."""

    def _replace(self, *, weights: tf.Tensor = ..., state: ValueNest = ...) -> Self: ...


type _Size = int | tf.Tensor


class Minibatches[Batch: RowBatch]:
    """The minibatches of `epochs` passes over a `[B, T]` batch.

    Args:
        batch: The training data. Its rows of weight 0 are excluded.
        size: The number of rows in a minibatch, or None for a single minibatch.
        sequence_length: For recurrent policies, the length of the sequences that are shuffled.
        recurrent: Whether minibatches are `[sequences, time]` and not `[rows]`.
        epochs: The number of passes.
        seed: An int32[2] tensor.
        synchronize_count: Maps this worker's minibatch count to the count that all workers use.
    """

    def __init__(
        self,
        batch: Batch,
        size: int | None,
        sequence_length: int | None,
        recurrent: bool,
        epochs: int,
        seed: tf.Tensor,
        synchronize_count: Callable[[tf.Tensor], tf.Tensor] = lambda count: count,
    ) -> None:
        if size is not None and not recurrent:
            batch = tf.nest.map_structure(lambda leaf: _reshape_outer(leaf, []), batch)
        elif recurrent and sequence_length is not None:
            batch = _split_into_sequences(batch, sequence_length)
        self._batch = batch._replace(state=tf.nest.map_structure(lambda s: s[:, 0], batch.state))
        self._size: _Size | None = size
        self.epochs = epochs
        self.count: _Size = 1
        if size is None:
            return
        valid_mask = tf.not_equal(batch.weights, 0)
        if recurrent:
            valid_mask = tf.reduce_any(valid_mask, 1)
            size = _clip_to_positive(size // _get_axis_size(batch.weights, 1))
        unit_count = _get_axis_size(valid_mask, 0)
        self._size = _get_min_size(size, unit_count)
        ranks = tf.cumsum(tf.cast(valid_mask, tf.int32))
        self._valid_count = ranks[-1]
        # The indices of the valid rows or sequences, in order. The others go to an extra last slot.
        targets = tf.where(valid_mask, ranks - 1, unit_count)[:, None]
        self._valid_indices = tf.scatter_nd(targets, tf.range(unit_count), [unit_count + 1])
        self.count = synchronize_count(tf.maximum(-(-self._valid_count // self._size), 1))
        self._keys = tf.random.stateless_uniform(
            [epochs, 2 * _FEISTEL_ROUNDS], seed, None, None, tf.int32
        )

    def get_minibatch(self, epoch: tf.Tensor, index: tf.Tensor) -> Batch:
        """Returns the minibatch number `index`, from 0 to `count - 1`, of `epoch`."""
        if self._size is None:
            return self._batch
        keys = tf.unstack(tf.gather(self._keys, epoch))
        column = tf.range(self._size)
        row = tf.zeros_like(column) + index
        for row_key, column_key in zip(keys[::2], keys[1::2], strict=True):
            row = tf.truncatemod(row + _hash_int32(column, row_key), self.count)
            column = tf.truncatemod(column + _hash_int32(row, column_key), self._size)
        slots = row * self._size + column
        is_filled = slots < self._valid_count
        # Unfilled slots repeat distinct rows, so that no row dominates batch statistics.
        indices = tf.gather(
            self._valid_indices, tf.truncatemod(slots, tf.maximum(self._valid_count, 1))
        )
        batch = tf.nest.map_structure(lambda leaf: tf.gather(leaf, indices), self._batch)
        is_filled = is_filled if batch.weights.shape.rank == 1 else is_filled[:, None]
        return batch._replace(weights=tf.where(is_filled, batch.weights, 0.0))


def _hash_int32(value: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Returns a 30-bit hash of each int32 in `value` under `key`."""
    value += key
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        value *= multiplier
        value = tf.bitwise.bitwise_xor(value, tf.bitwise.right_shift(value, 15))
    return tf.bitwise.bitwise_and(value, 0x3FFFFFFF)


def _get_min_size(a: _Size, b: _Size) -> _Size:
    """Returns the minimum, as an int if possible so that minibatches have a static shape."""
    return tf.minimum(a, b) if tf.is_tensor(a) or tf.is_tensor(b) else min(a, b)


def _clip_to_positive(count: _Size) -> _Size:
    """Returns `max(count, 1)`, as an int unless `count` is a tensor."""
    return tf.maximum(count, 1) if tf.is_tensor(count) else max(count, 1)


def _get_axis_size(tensor: tf.Tensor, axis: int) -> _Size:
    """Returns the static size of `axis` if it is known, and otherwise the dynamic one."""
    return tensor.shape[axis] or tf.shape(tensor)[axis]


def _reshape_outer(leaf: tf.Tensor, inner_shape: list[int]) -> tf.Tensor:
    """Replaces the leading `[B, T]` dimensions by `[-1, *inner_shape]`."""
    return tf.reshape(leaf, [-1, *inner_shape, *leaf.shape[2:]])


def _split_into_sequences[Batch: RowBatch](batch: Batch, length: int) -> Batch:
    """Splits the time axis into sequences of `length`; rows of weight 0 pad the last one."""
    step_count = _get_axis_size(batch.weights, 1)
    if isinstance(step_count, int):
        length = min(length, step_count)
    columns = tf.range(-(-step_count // length) * length)
    batch = tf.nest.map_structure(
        lambda leaf: tf.gather(leaf, tf.minimum(columns, step_count - 1), axis=1), batch
    )
    batch = batch._replace(weights=tf.where(columns < step_count, batch.weights, 0.0))
    return tf.nest.map_structure(lambda leaf: _reshape_outer(leaf, [length]), batch)
