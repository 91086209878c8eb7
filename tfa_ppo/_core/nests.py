"""Flattens, rebuilds, stacks and splits nests whose structure is known beforehand.

The generic nest functions take several times as long as an environment step. A `Layout` traverses
its structure once, and caches specialized functions that need no traversal.
"""

import collections
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import tree

if TYPE_CHECKING:
    import numpy.typing as npt
    import tensorflow as tf

# Arbitrarily nested dicts, lists, tuples and namedtuples, for code that passes them on whole.
type NestOf[Leaf] = (
    Leaf | Mapping[str, NestOf[Leaf]] | Mapping[int, NestOf[Leaf]] | Sequence[NestOf[Leaf]]
)
type ValueNest = NestOf[npt.ArrayLike | tf.Tensor | None]
# A nest that its receiver indexes, which is valid only for a structure known at run time. Results
# and overridable methods use it too, so that callers and subclasses need no casts.
type Nest = Any
# The dict keys, field names and indices from the root of a nest to one leaf.
type Path = tuple[str | int, ...]

# The exceptions that `Layout.flatten` raises for a nest with a different structure.
STRUCTURE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)


class ReplicaSum(Protocol):
    """A function that sums each tensor of a nest over all replicas, and preserves its structure."""

    def __call__[Values](self, nest: Values, /) -> Values: ...


def map_leaves(function: Callable[[Any], object], nest: Nest) -> Nest:
    """Applies `function` to each leaf of `nest`, several times as fast as `tree.map_structure`."""
    nest_type = type(nest)
    if nest_type is np.ndarray or isinstance(nest, np.generic):
        return function(nest)
    if nest_type is dict:
        return {key: map_leaves(function, child) for key, child in nest.items()}
    if nest_type is tuple or (issubclass(nest_type, tuple) and hasattr(nest_type, "_fields")):
        children = [map_leaves(function, child) for child in nest]
        return tuple(children) if nest_type is tuple else nest_type(*children)
    return tree.map_structure(function, nest)


class Layout:
    """The structure of a nest. Leaves are in `tree.flatten` order, so dict keys are sorted.

    Attributes:
        structure: The constructor's argument, usually a nest of specs.
        paths: The path of each leaf.
        leaves: The leaves of `structure`.
        flatten: A function from a nest of this structure to its leaves. For another structure
            it raises one of `STRUCTURE_ERRORS`; `spec_checks.flatten_checked` then explains why.
    """

    def __init__(self, structure: Nest) -> None:
        entries = tree.flatten_with_path(structure)
        self.structure = structure
        self.paths: list[Path] = [path for path, _ in entries]
        self.leaves = [leaf for _, leaf in entries]
        self.flatten = _make_flatten_function(structure)
        self._build = _make_pack_function(structure)
        self._keys = list(_iterate_index_paths(structure))
        self._is_leaf = not tree.is_nested(structure)

    def pack(self, leaves: Iterable[object]) -> Nest:
        """Returns `leaves` in this structure, preserving its container classes and key order."""
        return self._build(iter(leaves))

    def columns(self, nests: Iterable[Nest]) -> Iterator[tuple[Any, ...]]:
        """Yields, for each leaf, its values in all of `nests`."""
        return zip(*map(self.flatten, nests), strict=True)

    def stack(self, nests: Iterable[Nest], axis: int = 0) -> Nest:
        """Stacks N nests into one nest of new arrays, without validating their structure.

        Args:
            nests: Nests with this structure.
            axis: The axis of size N in the result, 0 or 1.
        """
        nests, arrays = list(nests), []
        for keys in self._keys:
            column = nests
            for key in keys:
                column = [nest[key] for nest in column]
            arrays.append(np.array(column).swapaxes(0, axis))
        return self.pack(arrays)

    def split(self, batch: Nest) -> list[Nest]:
        """Splits a nest of `[N, ...]` arrays into N nests of views."""
        if self._is_leaf:
            return list(batch)
        return [self.pack(leaves) for leaves in zip(*self.flatten(batch), strict=True)]


def _iterate_index_paths(structure: Nest) -> Iterator[Path]:
    """Yields the paths of `Layout.paths`, with indices instead of namedtuple field names."""
    if not tree.is_nested(structure):
        yield ()
        return
    for key in sorted(structure) if isinstance(structure, Mapping) else range(len(structure)):
        yield from ((key, *rest) for rest in _iterate_index_paths(structure[key]))


def _make_flatten_function(structure: Nest) -> Callable[[Nest], Sequence[Any]]:
    """Returns a function that flattens nests with `structure`, and raises for any other."""
    if not tree.is_nested(structure):
        return lambda leaf: (leaf,)
    is_dict = isinstance(structure, Mapping)
    keys = sorted(structure) if is_dict else range(len(structure))
    size, fields = len(keys), getattr(structure, "_fields", None)
    # In reverse order, so that splicing in one child's leaves does not shift the remaining indices.
    branches = [
        (index, _make_flatten_function(structure[key]))
        for index, key in reversed(list(enumerate(keys)))
        if tree.is_nested(structure[key])
    ]
    nest_type, container = type(structure), dict if is_dict else (tuple, list)
    get_children: Callable[[Nest], Sequence[Any]] = tuple
    if is_dict:
        get_children = (
            operator.itemgetter(*keys) if size > 1 else lambda nest: [nest[key] for key in keys]
        )

    def flatten(nest: Nest) -> Sequence[Any]:
        is_same_type = type(nest) is nest_type or (
            isinstance(nest, container) and getattr(nest, "_fields", None) == fields
        )
        if not is_same_type or len(nest) != size:
            raise TypeError("The structure of nest differs from its layout.")
        leaves = get_children(nest)
        if branches:
            leaves = list(leaves)
            for index, flatten_branch in branches:
                leaves[index : index + 1] = flatten_branch(leaves[index])
        return leaves

    return flatten


def _make_pack_function(structure: Nest) -> Callable[[Iterator[Any]], Nest]:
    """Returns a function that consumes an iterator of leaves and packs them as `structure`."""
    if not tree.is_nested(structure):
        return next
    if isinstance(structure, Mapping):
        builders_by_key = [(key, _make_pack_function(structure[key])) for key in sorted(structure)]
        key_order = list(structure)
        is_ordered = isinstance(structure, collections.OrderedDict)
        mapping_type = collections.OrderedDict if is_ordered else dict
        if mapping_type is dict and key_order == sorted(structure):
            return lambda leaves: {key: build(leaves) for key, build in builders_by_key}

        def build_in_order(leaves: Iterator[Any]) -> Nest:
            children = {key: build(leaves) for key, build in builders_by_key}
            return mapping_type((key, children[key]) for key in key_order)

        return build_in_order
    builders = [_make_pack_function(child) for child in structure]
    if hasattr(structure, "_fields"):
        make_sequence = structure.__class__._make
    else:
        make_sequence = tuple if isinstance(structure, tuple) else list
    return lambda leaves: make_sequence([build(leaves) for build in builders])
