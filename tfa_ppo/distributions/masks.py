"""Legal-action masks. Non-zero means legal.

A mask has one entry for each value of each element of each integer action. It is one flat array,
with heads in `tf.nest` order (dict keys sorted), or a nest with an array for each head or element.
In a nest with an array for each head, an array of shape `[K, ...]` has one row for each choice of
the scalar head with K choices.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability.python.distributions import Categorical

from tfa_ppo._core import action_masks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import _categorical, _conditional
from tfa_ppo.distributions._conditional import Conditional, Head, Parents, align_choice_axes
from tfa_ppo.errors import UserError
from tfa_ppo.utils._batch_squash import get_dimensions

__all__ = ["apply", "split_action_mask"]


def _flatten_axes(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """Merges the axes of `tensor` from `axis` onward into one last axis."""
    if tensor.shape.rank == axis + 1:
        return tensor
    return tf.reshape(tensor, [*get_dimensions(tensor)[:axis], tensor.shape[axis:].num_elements()])


TENSORFLOW = action_masks.Backend(
    to_bool=lambda x: tf.cast(x, tf.bool),
    any=lambda x: tf.reduce_any(x, -1),
    take=lambda x, indices: tf.gather(x, indices, axis=x.shape.rank - 1),
    concatenate=lambda tensors: tf.concat(tensors, -1),
    flatten=_flatten_axes,
)


class _HeadMask(NamedTuple):
    legal: tf.Tensor  # Bool [outer..., *choice_counts, *action_shape, max_choices].
    parents: Parents = ()


def split_action_mask(observation: ValueNest) -> tuple[Nest, Nest]:
    """Splits a dict of values or specs into `(other_fields, action_mask)`.

    If the only other key is `observation`, its value is returned in place of the dict.
    """
    return action_masks.split_observation(observation)


def check_mask_spec(mask_spec: SpecNest, action_spec: SpecNest) -> None:
    """Raises `UserError` unless masks of `mask_spec` match the integer actions of `action_spec`."""
    if not _get_integer_heads(action_spec):
        raise UserError("There is an action mask but no integer action to mask; remove the mask.")
    pairs = _pair_by_key(mask_spec, action_spec)
    shapes = [tuple(leaf.shape) for leaf in tf.nest.flatten(mask_spec)]
    if action_masks.find_dependency(shapes, action_spec):
        return
    for mask_subtree, action_subtree in pairs:
        counts = [_categorical.count_choices(head) for head in _get_integer_heads(action_subtree)]
        mask_sizes = [math.prod(leaf.shape) for leaf in tf.nest.flatten(mask_subtree)]
        head_sizes = [int(count.sum()) for count in counts]
        element_sizes = [int(n) for count in counts for n in count.ravel()]
        if mask_sizes not in ([sum(head_sizes)], head_sizes, element_sizes):
            actual_size = mask_sizes[0] if len(mask_sizes) == 1 else mask_sizes
            raise UserError(action_masks.format_size_error(actual_size, head_sizes))


def apply(distributions: Nest, mask: ValueNest, action_spec: SpecNest, outer_rank: int) -> Nest:
    """Returns `distributions` with zero probability on illegal actions.

    An element with no legal value is left unmasked, which is normal on a final observation or a
    padding row. A mask that depends on another action makes its head conditional, so pass the whole
    result to the functions of `ops`.

    Args:
        distributions: A nest of distributions, structured like `action_spec`.
        mask: The action mask, flat or nested. Non-zero means legal.
        action_spec: The action spec. Only its integer actions are masked.
        outer_rank: The number of leading batch and time dimensions of `mask`.
    """
    heads, specs = tf.nest.flatten(distributions), tf.nest.flatten(action_spec)
    head_masks = _split_mask_by_head(mask, action_spec, outer_rank)
    _reverse_cyclic_dependencies(head_masks, heads, outer_rank)
    masked_heads = [
        _mask_head(head, head_masks[index], spec, outer_rank) if index in head_masks else head
        for index, (head, spec) in enumerate(zip(heads, specs, strict=True))
    ]
    return tf.nest.pack_sequence_as(distributions, masked_heads)


def has_no_legal_action(mask: ValueNest, action_spec: SpecNest, outer_rank: int) -> tf.Tensor:
    """Returns a bool tensor `[outer...]`: True where `mask` allows no complete action.

    Args:
        mask: The action mask, flat or nested.
        action_spec: The action spec.
        outer_rank: The number of leading batch and time dimensions of `mask`.
    """
    has_legal_action = None
    for legal, parents in _split_mask_by_head(mask, action_spec, outer_rank).values():
        if not parents:  # A parent's mask accounts for the conditional ones.
            is_legal = _has_legal_value(legal, outer_rank)
            has_legal_action = is_legal if has_legal_action is None else has_legal_action & is_legal
    return tf.logical_not(has_legal_action)


def _is_integer(spec: tf.TensorSpec) -> bool:
    return tf.as_dtype(spec.dtype).is_integer


def _get_integer_heads(action_spec: SpecNest) -> list[tf.TensorSpec]:
    return [spec for spec in tf.nest.flatten(action_spec) if _is_integer(spec)]


def _pair_by_key(mask_spec: Nest, action_spec: Nest) -> list[tuple[Nest, Nest]]:
    """Returns the pairs of subtrees below the dicts of both specs. Raises if their keys differ."""
    if not (isinstance(mask_spec, Mapping) and isinstance(action_spec, Mapping)):
        return [(mask_spec, action_spec)]
    keys = sorted(key for key in action_spec if _get_integer_heads(action_spec[key]))
    if sorted(mask_spec) != keys:
        raise UserError(
            f"The action mask has the keys {sorted(mask_spec)}; it needs one for each integer "
            f"action: {keys}."
        )
    return [pair for key in keys for pair in _pair_by_key(mask_spec[key], action_spec[key])]


def _split_mask_by_head(
    mask: ValueNest, action_spec: SpecNest, outer_rank: int
) -> dict[int, _HeadMask]:
    """Returns the mask of each integer head, by its index among all heads.

    A parent's choice is illegal if it leaves an element of another head no legal value.
    """
    specs = {i: spec for i, spec in enumerate(tf.nest.flatten(action_spec)) if _is_integer(spec)}
    valid_masks = [_categorical.get_valid_mask(spec) for spec in specs.values()]
    flat_masks, dependency = action_masks.split_by_head(mask, action_spec, outer_rank, TENSORFLOW)
    head_masks = {}
    for index, flat_mask, valid_mask in zip(specs, flat_masks, valid_masks, strict=True):
        legal = _categorical.reshape_by_element(flat_mask, specs[index])
        head_masks[index] = _HeadMask(legal if valid_mask.all() else legal & valid_mask)
    if dependency:
        parent, *children = (list(specs)[i] for i in (dependency.parent, *dependency.children))
        for child in children:
            legal = head_masks[child].legal
            head_masks[child] = _HeadMask(legal, (parent,))
            is_completable = _has_legal_value(legal, outer_rank + 1)
            head_masks[parent] = _HeadMask(head_masks[parent].legal & is_completable)
    return head_masks


def _has_legal_value(legal: tf.Tensor, rank: int) -> tf.Tensor:
    """Reduces `legal` to its first `rank` axes: True where every element has a legal value."""
    by_element = tf.reduce_any(legal, -1)
    element_axes = list(range(rank, by_element.shape.rank))
    return tf.reduce_all(by_element, element_axes) if element_axes else by_element


def _reverse_cyclic_dependencies(
    head_masks: dict[int, _HeadMask], heads: Sequence[Head], outer_rank: int
) -> None:
    """Rewrites the `head_masks` that depend on a head that is sampled after their own.

    Such a head may take any value that some choice of the mask's parent allows, and the parent's
    mask then depends on that value. The set of legal actions is the same.
    """
    parent = next((mask.parents[0] for mask in head_masks.values() if mask.parents), None)
    if parent is None:
        return
    ancestors = _conditional.find_ancestors(heads, parent)
    legal, sampled = head_masks[parent]  # `legal` has one axis for each sampled head, then its own.
    for index in _conditional.sort_parents_first(heads):
        if index in ancestors and head_masks[index].parents:
            axes = (*sampled, index, parent)
            legal = align_choice_axes(legal, (*sampled, parent), axes, outer_rank)
            legal &= align_choice_axes(head_masks[index].legal, (parent, index), axes, outer_rank)
            head_masks[index] = _HeadMask(tf.reduce_any(legal, -1), sampled)
            sampled = (*sampled, index)
    head_masks[parent] = _HeadMask(legal, sampled)


def _mask_head(head: Head, mask: _HeadMask, spec: tf.TensorSpec, outer_rank: int) -> Head:
    """Returns the categorical `head` with illegal logits masked; conditional if it has parents.

    Its parents include those of `mask`. An element with no legal value is left unmasked.
    """
    if isinstance(head, tfp.distributions.Independent):
        masked = _mask_head(head.distribution, mask, spec, outer_rank)
        return masked if mask.parents else head.copy(distribution=masked)
    distribution, logit_parents = (
        _conditional.get_distribution(head),
        _conditional.get_parents(head),
    )
    if not isinstance(distribution, Categorical):
        raise UserError(
            f"An action mask cannot be applied to {type(distribution).__name__}; return logits "
            "or a Categorical for each integer action."
        )
    logits = _categorical.get_logits(distribution)
    allowed = mask.legal | ~tf.reduce_any(mask.legal, -1, keepdims=True)
    parents = tuple(dict.fromkeys([*logit_parents, *mask.parents]))
    if parents:
        logits = align_choice_axes(logits, logit_parents, parents, outer_rank)
        allowed = align_choice_axes(allowed, mask.parents, parents, outer_rank)
    masked = _categorical.with_logits(distribution, _categorical.mask_logits(logits, allowed))
    return Conditional(masked, parents, tuple(spec.shape)) if parents else masked
