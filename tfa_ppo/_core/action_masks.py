"""Locates the legal-action mask in an observation, and matches it to the action's heads.

A head is an integer leaf of the action spec. Its mask has one entry for each value of each element.
A conditional mask has one such row for each choice of another head, its parent. This module imports
no TensorFlow.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tree

from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Nest, Path, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError

KEY = "action_mask"

type Array = Nest  # An `np.ndarray` or a `tf.Tensor`, according to the `Backend`.


class Backend(NamedTuple):
    """The array functions that masks need. Those with an axis use the last one."""

    to_bool: Callable[[Array], Array]
    any: Callable[[Array], Array]
    take: Callable[[Array, np.ndarray], Array]
    concatenate: Callable[[list[Array]], Array]
    flatten: Callable[[Array, int], Array]  # Merges the axes from the given one to the last.


NUMPY = Backend(
    to_bool=lambda x: np.asarray(x, bool),
    any=lambda x: x.any(-1),
    take=lambda x, indices: x.take(indices, -1),
    concatenate=lambda arrays: np.concatenate(arrays, -1),
    flatten=lambda x, axis: x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])),
)


class Head(NamedTuple):
    """An integer leaf of the action spec."""

    path: Path
    spec: spec_checks.BoundedSpec
    size: int  # The number of entries in its mask.

    @property
    def name(self) -> str:
        return spec_checks.format_field_name("action", self.path)


class Dependency(NamedTuple):
    """The heads whose masks are conditional, and their parent, as indices into `list_heads`."""

    parent: int
    children: tuple[int, ...]


def has_mask(observation_spec: SpecNest) -> bool:
    """Whether `observation_spec` is a dict with an action mask at its top level."""
    return isinstance(observation_spec, Mapping) and KEY in observation_spec


def is_mask_path(path: Path) -> bool:
    """Whether the leaf at `path` of an observation is a mask, or part of one."""
    return KEY in path


def split_observation(observation: Nest) -> tuple[ValueNest, ValueNest]:
    """Returns the other fields and the mask of a dict. A lone `observation` field is unwrapped."""
    if not has_mask(observation):
        raise UserError(f"The observation is not a dict with the key {KEY!r}; add the mask.")
    fields = {key: value for key, value in observation.items() if key != KEY}
    return fields["observation"] if list(fields) == ["observation"] else fields, observation[KEY]


def list_heads(action_spec: SpecNest) -> list[Head]:
    """Returns the bounded integer leaves of `action_spec`, in `tree.flatten` order."""
    heads = []
    for path, spec in tree.flatten_with_path(action_spec):
        if spec_checks.to_numpy_dtype(spec.dtype).kind in "iu" and hasattr(spec, "maximum"):
            heads.append(Head(path, spec, int(_count_choices(spec).sum())))
    return heads


def find_dependency(shapes: Sequence[tuple[int, ...]], action_spec: SpecNest) -> Dependency | None:
    """Returns which masks are conditional, or None if none is.

    The parent of a mask of shape `[K, ...]` is the scalar head with K choices whose own mask is not
    conditional.

    Args:
        shapes: The shape of each leaf of one mask, without batch dimensions.
        action_spec: The action spec.

    Raises:
        UserError: If a mask has a second dimension and the wrong size, or the conditional masks do
            not identify exactly one parent.
    """
    if all(len(shape) < 2 for shape in shapes):
        return None
    heads = list_heads(action_spec)
    has_plain_size = sum(map(math.prod, shapes)) == sum(head.size for head in heads)
    if has_plain_size or len(heads) < 2 or len(shapes) != len(heads):
        return None
    children = [i for i, head in enumerate(heads) if math.prod(shapes[i]) != head.size]
    candidates = [
        i for i, head in enumerate(heads) if i not in children and not len(head.spec.shape)
    ]
    parents = []
    for child in children:
        head, shape = heads[child], shapes[child]
        matches = [
            i
            for i in candidates
            if len(shape) > 1 and (shape[0], math.prod(shape[1:])) == (heads[i].size, head.size)
        ]
        if not matches:
            alternatives = "".join(
                f", or {(heads[i].size, head.size)} to depend on {heads[i].name}"
                for i in candidates
            )
            raise UserError(
                f"The mask of {head.name} has shape {shape}; it needs {(head.size,)}"
                f"{alternatives}. A mask can depend only on a Discrete action whose own mask has "
                "one dimension."
            )
        if len(matches) > 1:
            first, second = (heads[i] for i in matches[:2])
            raise UserError(
                f"The mask of {head.name} has shape {shape}, so it could depend on {first.name} or "
                f"on {second.name}; repeat the mask of the one that it does not depend on to the "
                f"shape {(first.size, second.size)}."
            )
        parents.append(matches[0])
    if len(set(parents)) > 1:
        descriptions = (
            f"that of {heads[child].name} has shape {shapes[child]} and depends on "
            f"{heads[parent].name}"
            for child, parent in zip(children, parents, strict=True)
        )
        raise UserError(
            f"All conditional masks must depend on the same action, but {'; '.join(descriptions)}."
        )
    return Dependency(parents[0], tuple(children))


def split_by_head(
    mask: ValueNest, action_spec: SpecNest, outer_rank: int, backend: Backend = NUMPY
) -> tuple[list[Array], Dependency | None]:
    """Returns one bool mask for each of `list_heads`, and the result of `find_dependency`.

    Each mask is `[outer..., head.size]`, or `[outer..., parent.size, head.size]` if conditional.

    Args:
        mask: The action mask, flat or nested. Non-zero means legal.
        action_spec: The action spec.
        outer_rank: The number of leading batch and time dimensions of `mask`.
        backend: The array functions that suit `mask`.

    Raises:
        UserError: If the shapes of `mask` do not match `action_spec`.
    """
    leaves = [backend.to_bool(leaf) for leaf in tree.flatten(mask)]
    dependency = find_dependency([tuple(leaf.shape)[outer_rank:] for leaf in leaves], action_spec)
    children = dependency.children if dependency else ()
    leaves = [backend.flatten(leaf, outer_rank + (i in children)) for i, leaf in enumerate(leaves)]
    sizes = [head.size for head in list_heads(action_spec)]
    if [leaf.shape[-1] for leaf in leaves] == sizes:
        return leaves, dependency
    flat_mask = backend.concatenate(leaves) if len(leaves) > 1 else leaves[0]
    if flat_mask.shape[-1] != sum(sizes):
        raise UserError(format_size_error(flat_mask.shape[-1], sizes))
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [flat_mask[..., a:b] for a, b in bounds] if len(sizes) > 1 else [flat_mask], None


def format_size_error(actual_size: int | list[int], head_sizes: list[int]) -> str:
    """Returns the error message for a mask of `actual_size` entries."""
    alternative = f" (or arrays of {head_sizes})" if len(head_sizes) > 1 else ""
    return (
        f"The action mask has {actual_size} entries; it needs {sum(head_sizes)}{alternative}, "
        "one for each value of each integer action."
    )


def flatten_given_actions(mask: ValueNest, action_spec: SpecNest, actions: ValueNest) -> np.ndarray:
    """Returns the flat `[N, size]` masks that apply to a batch of `[N]` `actions`.

    A conditional mask contributes the row of its parent's action, or the nearest row if that action
    is out of bounds.
    """
    head_masks, dependency = split_by_head(mask, action_spec, 1)
    if dependency:
        parent = list_heads(action_spec)[dependency.parent]
        parent_actions = dict(tree.flatten_with_path(actions))[parent.path]
        rows = np.clip(parent_actions.astype(np.int64) - parent.spec.minimum, 0, parent.size - 1)
        for child in dependency.children:
            head_masks[child] = head_masks[child][np.arange(len(rows)), rows]
    return np.concatenate(head_masks, 1)


def flatten_with_sampled_parent(
    mask: ValueNest, action_spec: SpecNest, rng: np.random.Generator
) -> np.ndarray:
    """Returns one unbatched mask as a flat vector, whose heads can be sampled independently.

    If masks are conditional, this samples their parent uniformly from the choices that leave every
    other head a legal value. The result allows only that choice, or none if there is none.
    """
    leaves = tree.flatten(mask)
    dependency = find_dependency([np.shape(leaf) for leaf in leaves], action_spec)
    if dependency is None:
        return np.concatenate([np.ravel(leaf) for leaf in leaves])
    head_masks, _ = split_by_head(mask, action_spec, 0)
    legal = head_masks[dependency.parent]
    for child in dependency.children:
        legal = legal & _find_nonempty_rows(head_masks[child], list_heads(action_spec)[child])
    choice = rng.choice(np.flatnonzero(legal)) if legal.any() else 0
    head_masks[dependency.parent] = legal & (np.arange(len(legal)) == choice)
    for child in dependency.children:
        head_masks[child] = head_masks[child][choice]
    return np.concatenate(head_masks)


def describe_empty_row(mask: ValueNest, action_spec: SpecNest, outer_rank: int) -> str | None:
    """Describes a choice that `mask` allows, but whose row of a conditional mask is empty.

    Args:
        mask: The action mask, flat or nested.
        action_spec: The action spec.
        outer_rank: The number of leading batch and time dimensions of `mask`.

    Returns:
        A message about the first such choice, or None if there is none.
    """
    shapes = [np.shape(leaf)[outer_rank:] for leaf in tree.flatten(mask)]
    if (dependency := find_dependency(shapes, action_spec)) is None:
        return None
    heads, (head_masks, _) = list_heads(action_spec), split_by_head(mask, action_spec, outer_rank)
    parent, allowed = heads[dependency.parent], head_masks[dependency.parent]
    for child in dependency.children:
        rows = np.nonzero(allowed & ~_find_nonempty_rows(head_masks[child], heads[child]))[-1]
        if len(rows):
            return (
                f"the mask allows {rows[0] + parent.spec.minimum} for {parent.name}, but that row "
                f"of the mask of {heads[child].name} is empty, so it cannot be chosen; if the "
                "later action has no effect there, allow any one value of it"
            )
    return None


def _find_nonempty_rows(mask: np.ndarray, head: Head) -> np.ndarray:
    """Reduces the last axis of the `mask` of `head`: True where each element has a legal value."""
    counts = _count_choices(head.spec)
    return np.logical_or.reduceat(mask, np.cumsum(counts) - counts, -1).all(-1)


def _count_choices(spec: spec_checks.BoundedSpec) -> np.ndarray:
    """Returns a vector with the number of values of each element of `spec`."""
    counts = np.asarray(spec.maximum, np.int64) - np.asarray(spec.minimum, np.int64) + 1
    return np.broadcast_to(counts, tuple(spec.shape)).ravel()
