"""Reduces per-element terms to one scalar per batch row."""

import functools
import operator
from collections.abc import Iterable

import tensorflow as tf


def sum_per_row(terms: Iterable[tf.Tensor], outer_rank: int) -> tf.Tensor:
    """Returns the float32 sum of `terms` over their inner axes.

    Args:
        terms: Tensors that share their leading dimensions.
        outer_rank: The number of leading dimensions, which the result keeps.
    """

    def sum_inner_axes(term: tf.Tensor) -> tf.Tensor:
        inner_axes = list(range(outer_rank, term.shape.rank))
        return tf.reduce_sum(term, inner_axes) if inner_axes else term

    return functools.reduce(
        operator.add, (tf.cast(sum_inner_axes(term), tf.float32) for term in terms)
    )
