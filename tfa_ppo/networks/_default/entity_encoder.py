"""Encodes a set of entities with shared weights, whatever their order and amount of padding.

No weight's shape depends on a row count, so trained weights also load for larger sets.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfa_ppo._core.entities import EntityField, FieldPath
from tfa_ppo.utils import _padding

_HIDDEN_LAYER_COUNT = 2
# Edges outnumber nodes, so their layers dominate the time unless they are few and narrow.
_MESSAGE_PASSING_ROUNDS = 1
_MESSAGE_SIZE_DIVISOR = 4
_MAX_ATTENTION_HEADS = 2
_MASKED_SCORE = -1e9

type InitializerFactory = Callable[[], keras.initializers.Initializer]


class EntityFeatures(NamedTuple):
    """The encoded rows of one entity field."""

    embeddings: tf.Tensor  # float32 [B, N, entity_size]; 0 at padding.
    presence: tf.Tensor  # bool [B, N]; False at padding.


class EntityEncoder(tf.Module):
    """Maps one entity field to an embedding for each row, and to features of the whole set.

    Args:
        field: The paths of the field's leaves.
        size: The width of each layer and of the embeddings.
        use_attention: Whether each entity attends to all others.
        initializer: Makes the kernel initializer of each layer.
    """

    def __init__(
        self, field: EntityField, size: int, use_attention: bool, initializer: InitializerFactory
    ) -> None:
        super().__init__()
        self.field, self._size = field, size
        round_count = _MESSAGE_PASSING_ROUNDS if field.space_type == "graph" else 0
        layer_count = max(_HIDDEN_LAYER_COUNT - round_count, 1)  # Each round has a layer too.
        self.hidden = [_create_dense(size, "relu", initializer) for _ in range(layer_count)]
        self.message_passing = [_MessagePassing(size, initializer) for _ in range(round_count)]
        self.attention = _SelfAttention(size, initializer) if use_attention else None

    def __call__(self, leaves: Mapping[FieldPath, tf.Tensor]) -> tuple[tf.Tensor, EntityFeatures]:
        """Returns the set's `[B, 2 * size + 1]` features, and its encoded rows.

        Args:
            leaves: The leaves of a batch of observations, by path.
        """
        rows, presence = _flatten_rows(leaves[self.field.path])
        row_count = presence.shape[1]
        weights = tf.cast(presence, tf.float32)
        for layer in self.hidden:
            rows = layer(rows)
        if self.field.edges_path is not None and self.field.edge_links_path is not None:
            edges = _flatten_edges(
                leaves[self.field.edges_path], leaves[self.field.edge_links_path], row_count
            )
            for layer in self.message_passing:
                rows = layer(rows, edges)
        if self.attention is not None:
            rows = self.attention(rows, weights)
        embeddings = tf.reshape(rows, [-1, row_count, self._size]) * tf.expand_dims(weights, 2)
        return _pool_embeddings(embeddings, weights), EntityFeatures(embeddings, presence)


def _create_dense(
    size: int, activation: str | None, initializer: InitializerFactory, use_bias: bool = True
) -> keras.layers.Dense:
    return keras.layers.Dense(
        size, activation, use_bias, kernel_initializer=initializer(), dtype="float32"
    )


def _flatten_rows(leaf: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the float32 `[B * N, features]` rows of `leaf`, and their `[B, N]` presence.

    Args:
        leaf: `[B, N, F]`, or the frame stack `[B, K, N, F]`. A row then has the features of all its
            frames, and the presence of the newest.
    """
    is_stacked = leaf.shape.rank == 4
    presence = _padding.compute_presence(leaf[:, -1] if is_stacked else leaf)
    rows = tf.cast(leaf, tf.float32)
    if not leaf.dtype.is_floating:  # The normalizer has not standardized these integers.
        rows = tf.sign(rows) * tf.math.log(1 + tf.abs(rows))
    if is_stacked:
        rows = tf.transpose(rows, [0, 2, 1, 3])
    return tf.reshape(rows, [-1, rows.shape[2:].num_elements()]), presence


def _pool_embeddings(embeddings: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns the mean, the maximum and the logarithm of the count; all are 0 for an empty set.

    The mean and the count determine the sum, and unlike it stay in range for larger sets.

    Args:
        embeddings: `[B, N, D]`, non-negative and 0 at padding, which therefore is never the only
            maximum.
        weights: `[B, N]`, 1 for an entity and 0 for padding.
    """
    count = tf.reduce_sum(weights, 1, keepdims=True)
    mean = tf.reduce_sum(embeddings, 1) / tf.maximum(count, 1.0)
    return tf.concat([mean, tf.reduce_max(embeddings, 1), tf.math.log(1 + count)], 1)


class _SelfAttention(tf.Module):
    """One residual block of multi-head self-attention."""

    def __init__(self, size: int, initializer: InitializerFactory) -> None:
        super().__init__()
        self._size, self._head_count = size, math.gcd(size, _MAX_ATTENTION_HEADS)
        self.query, self.key, self.value = (
            _create_dense(size, None, initializer) for _ in range(3)
        )
        self.update = _create_dense(size, "relu", initializer)

    def __call__(self, rows: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Returns the updated `[B * N, D]` `rows`; `weights` is `[B, N]`, and 0 at padding."""
        row_count, head_size = weights.shape[1], self._size // self._head_count

        def split_heads(projection: tf.Tensor, axes: list[int]) -> tf.Tensor:
            shape = [-1, row_count, self._head_count, head_size]
            return tf.transpose(tf.reshape(projection, shape), axes)

        queries = split_heads(self.query(rows) * head_size**-0.5, [0, 2, 1, 3])
        scores = tf.matmul(queries, split_heads(self.key(rows), [0, 2, 3, 1]))
        scores += tf.reshape((1 - weights) * _MASKED_SCORE, [-1, 1, 1, row_count])
        attended = tf.matmul(tf.nn.softmax(scores), split_heads(self.value(rows), [0, 2, 1, 3]))
        attended = tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [-1, self._size])
        return rows + self.update(tf.concat([rows, attended], 1))


class _Edges(NamedTuple):
    """The edges of a batch of graphs, as those of one graph with `B * N` nodes."""

    features: tf.Tensor  # [B * E, G]
    weights: tf.Tensor  # [B * E, 1]: 1 for an edge and 0 for padding.
    sources: tf.Tensor  # int32 [B * E]
    targets: tf.Tensor  # int32 [B * E]


def _flatten_edges(edges: tf.Tensor, edge_links: tf.Tensor, node_count: int) -> _Edges:
    """Merges `[B, E, G]` `edges` and their `[B, E, 2]` links, in graphs of `node_count` rows."""
    features, presence = _flatten_rows(edges)
    # ONNX pads every segment of a sum to the longest, so padding edges are spread over the nodes.
    padding_links = (np.arange(presence.shape[1], dtype=np.int32) % node_count)[:, None]
    is_edge = tf.cast(tf.expand_dims(presence, 2), tf.int32)
    links = is_edge * tf.cast(edge_links, tf.int32) + (1 - is_edge) * padding_links
    offsets = tf.reshape(tf.range(tf.shape(links)[0]) * node_count, [-1, 1, 1])
    links = tf.reshape(links + offsets, [-1, 2])
    weights = tf.reshape(tf.cast(presence, tf.float32), [-1, 1])
    return _Edges(features, weights, links[:, 0], links[:, 1])


class _MessagePassing(tf.Module):
    """One residual round of messages along the edges, and against them."""

    def __init__(self, size: int, initializer: InitializerFactory) -> None:
        super().__init__()
        message_size = math.ceil(size / _MESSAGE_SIZE_DIVISOR)
        self.incoming, self.outgoing = (_Aggregation(message_size, initializer) for _ in range(2))
        self.update = _create_dense(size, "relu", initializer)

    def __call__(self, nodes: tf.Tensor, edges: _Edges) -> tf.Tensor:
        """Returns `nodes` plus an update from their incoming and outgoing messages."""
        reversed_edges = edges._replace(sources=edges.targets, targets=edges.sources)
        inputs = [nodes, *self.incoming(nodes, edges), *self.outgoing(nodes, reversed_edges)]
        return nodes + self.update(tf.concat(inputs, 1))


class _Aggregation(tf.Module):
    """Averages the messages into each node. One is a layer over its source and its edge."""

    def __init__(self, size: int, initializer: InitializerFactory) -> None:
        super().__init__()
        self.source = _create_dense(size, None, initializer)
        self.edge = _create_dense(size, None, initializer, use_bias=False)

    def __call__(self, nodes: tf.Tensor, edges: _Edges) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each node's mean message and the logarithm of its degree, both 0 for no edge."""
        messages = tf.nn.relu(
            tf.gather(self.source(nodes), edges.sources) + self.edge(edges.features)
        )
        sums, degrees = (
            tf.math.unsorted_segment_sum(terms, edges.targets, tf.shape(nodes)[0])
            for terms in (messages * edges.weights, edges.weights)
        )
        return sums / tf.maximum(degrees, 1.0), tf.math.log(1 + degrees)
