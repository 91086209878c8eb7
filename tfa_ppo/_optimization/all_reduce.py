"""All-reduce of an update's values across devices, worker processes, or both."""

from collections.abc import Callable
from typing import Protocol

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._optimization.replicas import Replicas

# Given `compute`, a minibatch and a seed, returns the sum of `compute(shard, seed)` over the shards
# of all devices.
type ShardReducer = Callable[[Callable[..., tf.Tensor], Nest, tf.Tensor], tf.Tensor]


class Workers(Protocol):
    """A group of processes, each with its own training data."""

    rank: int
    size: int

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        """Returns the elementwise sum of all workers' `vector`."""


class AllReduceReplicas(Replicas):
    """Reduces by summation. All workers apply the same gradients, so their weights stay equal.

    Each call costs one all-reduce of one flat tensor.

    Args:
        workers: The process group, or None in a single process.
        sum_over_shards: Shards a minibatch across the devices and sums their results.
    """

    distributed = True

    def __init__(self, workers: Workers | None, sum_over_shards: ShardReducer) -> None:
        self._workers = workers
        self._sum_over_shards = sum_over_shards

    def reduce_sum[Values](self, nest: Values) -> Values:
        if self._workers is None:
            return nest
        return _unpack_nest(self._workers.sum(_pack_nest(nest, tf.float64)), nest)

    def reduce_max(self, value: tf.Tensor) -> tf.Tensor:
        if self._workers is None:
            return value
        rank_mask = tf.one_hot(self._workers.rank, self._workers.size, dtype=value.dtype)
        return tf.reduce_max(self.reduce_sum(rank_mask * value))

    def compute_gradients(
        self, compute: Callable[..., Nest], batch: ValueNest, seed: tf.Tensor
    ) -> Nest:
        means: list[Nest] = []  # Kept for their shapes and dtypes.

        def compute_weighted_sums(batch: ValueNest, seed: tf.Tensor) -> tf.Tensor:
            *means[:], row_count = compute(batch, seed)
            has_float64 = any(leaf.dtype == tf.float64 for leaf in tf.nest.flatten(means))
            flat = _pack_nest([means, 1.0], tf.float64 if has_float64 else tf.float32)
            return flat * tf.cast(row_count, flat.dtype)

        flat = self._sum_over_shards(compute_weighted_sums, batch, seed)
        row_count = flat[-1]
        return *_unpack_nest(flat[:-1] / tf.maximum(row_count, 1), means), tf.cast(
            row_count, tf.float32
        )


def get_batch_shard(
    batch: Nest, seed: tf.Tensor, shard_index: int, shard_count: int
) -> tuple[ValueNest, tf.Tensor]:
    """Returns one device's shard of a minibatch, and a seed for that shard.

    Args:
        batch: The minibatch, a named tuple with a `weights` field.
        seed: The minibatch's int32[2] seed.
        shard_index: The index of the shard's first row or sequence.
        shard_count: The number of shards, and so the stride. Rows of weight 0 pad all shards to one
            length.
    """
    size = batch.weights.shape[0] or tf.shape(batch.weights)[0]
    indices = tf.range(-(-size // shard_count)) * shard_count + shard_index
    shard = tf.nest.map_structure(lambda x: tf.gather(x, tf.minimum(indices, size - 1)), batch)
    valid_mask = tf.reshape(indices < size, [-1] + [1] * (batch.weights.shape.rank - 1))
    weights = tf.where(valid_mask, shard.weights, 0.0)
    return shard._replace(weights=weights), seed + tf.constant([0, shard_index << 24])


def _pack_nest(nest: ValueNest, dtype: tf.DType) -> tf.Tensor:
    """Concatenates the flattened leaves of `nest` into one vector of `dtype`."""
    return tf.concat([tf.reshape(tf.cast(leaf, dtype), [-1]) for leaf in tf.nest.flatten(nest)], 0)


def _unpack_nest[Values](flat: tf.Tensor, template: Values) -> Values:
    """Splits the vector `flat` into the structure, shapes and dtypes of `template`."""
    leaves = tf.nest.flatten(template)
    chunks = tf.split(flat, [leaf.shape.num_elements() for leaf in leaves])
    pairs = zip(chunks, leaves, strict=True)
    return tf.nest.pack_sequence_as(
        template, [tf.cast(tf.reshape(chunk, leaf.shape), leaf.dtype) for chunk, leaf in pairs]
    )
