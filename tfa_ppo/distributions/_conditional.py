"""Action heads whose distribution depends on the choices of other heads, called their parents.

A conditional head holds its parameters for every choice of its parents. Sampling and
log-probabilities select one set of them; entropies and divergences are exact expectations over all.
A head is identified by its index in `tf.nest.flatten` of the action spec.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability.python.distributions import Categorical, Distribution

from tfa_ppo.distributions import _categorical, _gaussian
from tfa_ppo.errors import UserError

type Parents = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Conditional:
    """One head's distributions, for each choice of its parents.

    It is meaningful only in the nest of all heads, which the functions of `ops` take.

    Attributes:
        distribution: A `Categorical` or `Normal` with the batch shape
            `[outer..., *choice_counts, *action_shape]`, with one choice axis for each parent.
        parents: The index of each parent. A parent is a scalar categorical, and may be conditional.
        action_shape: The shape of one action.
    """

    distribution: Distribution
    parents: Parents
    action_shape: tuple[int, ...]

    @property
    def dtype(self) -> tf.DType:
        return self.distribution.dtype

    def replace_distribution(self, distribution: Distribution) -> Self:
        return dataclasses.replace(self, distribution=distribution)


type Head = Distribution | Conditional


def get_parents(head: Head) -> Parents:
    return head.parents if isinstance(head, Conditional) else ()


def get_distribution(head: Head) -> Distribution:
    """Returns the distribution of `head`, which has choice axes if `head` is conditional."""
    return head.distribution if isinstance(head, Conditional) else head


def find_ancestors(heads: Sequence[Head], index: int) -> Parents:
    """Returns the parents of `heads[index]`, followed by their other ancestors."""
    parents = get_parents(heads[index])
    if index in parents or any(parent >= len(heads) for parent in parents):
        raise UserError(
            "This distribution is conditioned on another action; pass the nest of all the actions' "
            "distributions, or one head of ops.condition(distributions, actions)."
        )
    indirect = [ancestor for parent in parents for ancestor in find_ancestors(heads, parent)]
    return tuple(dict.fromkeys([*parents, *indirect]))


def sort_parents_first(heads: Sequence[Head]) -> list[int]:
    """Returns the indices of `heads`, in an order in which each head follows its parents."""
    return sorted(range(len(heads)), key=lambda index: len(find_ancestors(heads, index)))


def select_parameters(
    heads: Sequence[Head], index: int, actions: Mapping[int, tf.Tensor] | Sequence[tf.Tensor]
) -> Distribution:
    """Returns the distribution of `heads[index]`, given its parents' entries of `actions`."""
    head = heads[index]
    if not isinstance(head, Conditional):
        return head

    def select(parameter: tf.Tensor) -> tf.Tensor:
        # A one-hot product, because the gradient of a gather is a scatter that is slow under XLA.
        for parent in head.parents:
            one_hot = _encode_one_hot(get_distribution(heads[parent]), actions[parent])
            choice_axis = one_hot.shape.rank - 1
            one_hot = _append_axes(tf.cast(one_hot, parameter.dtype), parameter.shape.rank)
            parameter = tf.reduce_sum(parameter * one_hot, choice_axis)
        return parameter

    if isinstance(head.distribution, Categorical):
        logits = select(_categorical.get_logits(head.distribution))
        return _categorical.with_logits(head.distribution, logits)
    loc, scale = _gaussian.get_loc_and_scale(head.distribution)
    has_choice_axes = scale.shape.rank > len(head.action_shape)
    return tfp.distributions.Normal(select(loc), select(scale) if has_choice_axes else scale)


def compute_expectation(heads: Sequence[Head], index: int, term: tf.Tensor) -> tf.Tensor:
    """Returns the expectation of `term` over the choices of the parents of `heads[index]`.

    Args:
        heads: All the heads.
        index: The head that `term` was computed from.
        term: A tensor with the batch shape of that head's `get_distribution`.
    """
    head = heads[index]
    if not isinstance(head, Conditional):
        return term
    outer_rank = term.shape.rank - len(head.parents) - len(head.action_shape)
    ancestors = find_ancestors(heads, index)
    factors = [
        align_choice_axes(
            tf.nn.softmax(_categorical.get_logits(get_distribution(heads[ancestor]))),
            (*get_parents(heads[ancestor]), ancestor),
            ancestors,
            outer_rank,
        )
        for ancestor in ancestors
    ]
    probabilities = tf.cast(functools.reduce(operator.mul, factors), term.dtype)
    term = align_choice_axes(term, head.parents, ancestors, outer_rank)
    choice_axes = list(range(outer_rank, outer_rank + len(ancestors)))
    return tf.reduce_sum(term * _append_axes(probabilities, term.shape.rank), choice_axes)


def align_choice_axes(
    tensor: tf.Tensor, source: Parents, target: Parents, outer_rank: int
) -> tf.Tensor:
    """Reorders the choice axes of `tensor`, and inserts an axis of size 1 for each missing one.

    Args:
        tensor: `[outer..., *choice_counts, ...]`.
        source: The head of each of its choice axes.
        target: The head of each choice axis of the result. It includes all of `source`.
        outer_rank: The number of leading batch and time dimensions.
    """
    permutation = list(range(tensor.shape.rank))
    permutation[outer_rank : outer_rank + len(source)] = [
        outer_rank + source.index(head) for head in target if head in source
    ]
    if permutation != sorted(permutation):
        tensor = tf.transpose(tensor, permutation)
    for axis, head in enumerate(target, outer_rank):
        if head not in source:
            tensor = tf.expand_dims(tensor, axis)
    return tensor


def _encode_one_hot(distribution: Categorical, action: tf.Tensor) -> tf.Tensor:
    """Returns bool `[outer..., choice_count]` for the `action` of a scalar head."""
    choice_count = _categorical.get_logits(distribution).shape[-1]
    values = np.arange(choice_count) + getattr(distribution, "minimum", 0)
    action = tf.convert_to_tensor(action)
    if action.dtype not in (tf.int32, tf.int64):
        action = tf.cast(action, tf.int32)
    return tf.equal(tf.expand_dims(action, -1), tf.constant(values, action.dtype))


def _append_axes(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    """Appends axes of size 1 until `tensor` has `rank` dimensions."""
    for _ in range(rank - tensor.shape.rank):
        tensor = tf.expand_dims(tensor, -1)
    return tensor
