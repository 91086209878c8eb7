"""Batching, stacking and checking of nests. Only the tensor functions import TensorFlow."""

import collections
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tree

from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Nest, ValueNest, map_leaves
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = [
    "assert_matching_dtypes_and_inner_shapes",
    "assert_same_structure",
    "assert_tensors_matching_dtypes_and_shapes",
    "assert_value_spec",
    "batch_nested_array",
    "batch_nested_tensors",
    "fast_map_structure",
    "fast_map_structure_flatten",
    "flatten_and_check_shape_nested_specs",
    "flatten_multi_batched_nested_tensors",
    "flatten_up_to",
    "flatten_with_joined_paths",
    "flatten_with_tuple_paths",
    "get_outer_array_shape",
    "get_outer_rank",
    "get_outer_shape",
    "has_tensors",
    "is_batched_nested_tensors",
    "map_structure_up_to",
    "map_structure_with_paths",
    "prune_extra_keys",
    "remove_singleton_batch_spec_dim",
    "spec_shape",
    "split_nested_tensors",
    "stack_nested_arrays",
    "stack_nested_tensors",
    "tile_batch",
    "unbatch_nested_array",
    "unbatch_nested_tensors",
    "unbatch_nested_tensors_to_arrays",
    "unstack_nested_arrays",
    "unstack_nested_arrays_into_flat_items",
    "unstack_nested_tensors",
    "where",
]

flatten_up_to = tree.flatten_up_to
flatten_with_tuple_paths = tree.flatten_with_path
map_structure_up_to = tree.map_structure_up_to


def has_tensors(*x: object) -> bool:
    """Whether any leaf is a tensor or a variable."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and any(
        not isinstance(leaf, np.ndarray) and tf.is_tensor(leaf) for leaf in tree.flatten(x)
    )


def flatten_with_joined_paths(
    structure: object, expand_composites: bool = False
) -> list[tuple[str, Any]]:
    """Returns `("a/b", leaf)` pairs."""
    if expand_composites:
        raise NotImplementedError("expand_composites is not supported; use tf.nest.flatten.")
    return [(spec_checks.join_path(path), leaf) for path, leaf in tree.flatten_with_path(structure)]


def map_structure_with_paths(func: Callable[..., object], *structure: object) -> Nest:
    """Maps `func("a/b", *leaves)` over nests."""
    return tree.map_structure_with_path(
        lambda path, *leaves: func(spec_checks.join_path(path), *leaves), *structure
    )


def assert_same_structure(
    nest1: Nest,
    nest2: Nest,
    check_types: bool = True,
    expand_composites: bool = False,
    allow_shallow_nest1: bool = False,
    message: str | None = None,
) -> None:
    """Raises TypeError or ValueError, showing both structures, if two nests differ.

    Args:
      nest1: A nest.
      nest2: The nest to compare it with.
      check_types: Whether the container types must match too.
      expand_composites: Must be False.
      allow_shallow_nest1: Whether `nest1` need only match the top levels of `nest2`.
      message: The prefix of the error message.
    """
    if expand_composites:
        raise UserError("expand_composites is not supported; use tf.nest.assert_same_structure")
    try:
        if allow_shallow_nest1:
            tree.flatten_up_to(nest1, nest2, check_types=check_types)
        else:
            tree.assert_same_structure(nest1, nest2, check_types=check_types)
    except (TypeError, ValueError) as error:
        structure_1, structure_2 = (
            tree.map_structure(lambda _: ".", nest) for nest in (nest1, nest2)
        )
        raise type(error)(
            f"{message or 'The nests differ'}: {structure_1} vs. {structure_2}"
        ) from None


def prune_extra_keys(narrow: Nest, wide: Nest) -> Nest:
    """Returns `wide` without the dict keys that `narrow` lacks, at any depth.

    An empty tuple in `narrow` drops all that `wide` has there. Other mismatches are left as they
    are, for a later check to report.
    """
    if isinstance(narrow, tuple) and not narrow:
        return narrow
    if isinstance(narrow, Mapping) and isinstance(wide, Mapping):
        if not all(key in wide for key in narrow):
            return wide
        pruned = {key: prune_extra_keys(narrow[key], wide[key]) for key in narrow}
        return wide.__class__(pruned) if isinstance(wide, collections.OrderedDict) else pruned
    are_sequences = isinstance(narrow, tuple | list) and isinstance(wide, tuple | list)
    if not are_sequences or len(narrow) != len(wide):
        return wide
    children = [prune_extra_keys(*pair) for pair in zip(narrow, wide, strict=True)]
    if hasattr(wide, "_fields"):
        return wide.__class__(*children)
    return tuple(children) if isinstance(wide, tuple) else children


def get_outer_rank(tensors: ValueNest, specs: SpecNest) -> int:
    """Returns how many dimensions precede those of `specs`; all fields must agree."""
    leaves = spec_checks.flatten_like(specs, tensors, "value")
    if not leaves:
        return 0
    shape = spec_checks.get_static_shape(leaves[0])
    if shape is None:
        raise UserError("a tensor of unknown rank has no outer rank; give it a shape")
    rank = max(len(shape) - len(tree.flatten(specs)[0].shape), 0)
    spec_checks.flatten_checked(specs, tensors, [None] * rank, label="value")
    return rank


def is_batched_nested_tensors(
    tensors: ValueNest,
    specs: SpecNest,
    num_outer_dims: int = 1,
    allow_extra_fields: bool = False,
    check_dtypes: bool = True,
) -> bool:
    """Returns whether `tensors` have `num_outer_dims` dimensions before those of `specs`.

    Returns False for no outer dimensions or one fewer, and raises for any other number.

    Args:
      tensors: A nest of tensors.
      specs: Their specs, without outer dimensions.
      num_outer_dims: The number of outer dimensions of a batch.
      allow_extra_fields: Whether to ignore dict keys that `specs` lacks.
      check_dtypes: Whether to raise TypeError if a dtype differs from its spec's.
    """
    if allow_extra_fields:
        tensors = prune_extra_keys(specs, tensors)
    rank = get_outer_rank(tensors, specs)
    if check_dtypes:
        try:
            spec_checks.flatten_checked(
                specs, tensors, [None] * rank, label="value", check_dtypes=True
            )
        except UserError as error:
            raise TypeError(str(error)) from None
    if rank not in (0, num_outer_dims - 1, num_outer_dims):
        raise UserError(f"expected 0 or {num_outer_dims} outer dimensions, got {rank}")
    return rank == num_outer_dims or not tree.flatten(specs)


def batch_nested_array(nested_array: ValueNest) -> Nest:
    """Adds a leading dimension of 1."""
    return map_leaves(lambda array: np.asarray(array)[None], nested_array)


def unbatch_nested_array(nested_array: ValueNest) -> Nest:
    """Removes a leading dimension of 1."""
    return map_leaves(lambda array: np.squeeze(array, 0), nested_array)


def unbatch_nested_tensors_to_arrays(nested_tensors: ValueNest) -> Nest:
    """Removes a leading dimension of 1 from eager tensors, and returns arrays."""
    return unbatch_nested_array(tree.map_structure(np.asarray, nested_tensors))


def stack_nested_arrays(nested_arrays: Sequence[ValueNest]) -> Nest:
    """Stacks B nests into one nest of `[B, ...]` arrays."""
    columns = zip(*map(tree.flatten, nested_arrays), strict=True)
    return tree.unflatten_as(nested_arrays[0], [np.stack(column) for column in columns])


def unstack_nested_arrays(nested_array: ValueNest) -> list[Nest]:
    """Unstacks a nest of `[B, ...]` arrays into B nests."""
    rows = zip(*tree.flatten(nested_array), strict=True)
    return [tree.unflatten_as(nested_array, row) for row in rows]


def get_outer_array_shape(nested_array: ValueNest, spec: SpecNest) -> tuple[int, ...]:
    """Returns the dimensions that precede those of `spec`."""
    shape = np.shape(tree.flatten(nested_array)[0])
    return shape[: len(shape) - len(tree.flatten(spec)[0].shape)]


def get_outer_shape(nested_tensor: ValueNest, spec: SpecNest) -> "tf.Tensor":
    """Returns the dimensions that precede those of `spec`, as an int32 vector."""
    import tensorflow as tf

    rank = get_outer_rank(nested_tensor, spec)
    return tf.shape(tf.nest.flatten(nested_tensor)[0])[:rank]


def batch_nested_tensors(tensors: ValueNest, specs: SpecNest | None = None) -> Nest:
    """Adds a leading dimension of 1, unless `specs` shows that there is a batch already."""
    import tensorflow as tf

    if specs is not None and is_batched_nested_tensors(tensors, specs, check_dtypes=False):
        return tensors
    return tf.nest.map_structure(lambda tensor: tf.expand_dims(tensor, 0), tensors)


def unbatch_nested_tensors(tensors: ValueNest, specs: SpecNest | None = None) -> Nest:
    """Removes a leading dimension of 1, unless `specs` shows that there is none."""
    import tensorflow as tf

    if specs is not None and not is_batched_nested_tensors(tensors, specs, check_dtypes=False):
        return tensors
    return tf.nest.map_structure(lambda tensor: tf.squeeze(tensor, 0), tensors)


def stack_nested_tensors(tensors: Sequence[ValueNest], axis: int = 0) -> Nest:
    """Stacks a list of nests along a new axis."""
    import tensorflow as tf

    return tf.nest.map_structure(lambda *leaves: tf.stack(leaves, axis), *tensors)


def unstack_nested_tensors(tensors: ValueNest, specs: SpecNest) -> list[Nest]:
    """Unstacks a nest of `[B, ...]` tensors into B nests."""
    import tensorflow as tf

    return _split_leaves(tensors, specs, tf.unstack)


def split_nested_tensors(
    tensors: ValueNest, specs: SpecNest, num_or_size_splits: int | Sequence[int]
) -> list[Nest]:
    """Splits a nest of `[B, ...]` tensors along B, as `tf.split` does."""
    import tensorflow as tf

    return _split_leaves(tensors, specs, lambda tensor: tf.split(tensor, num_or_size_splits))


def flatten_multi_batched_nested_tensors(tensors: ValueNest, specs: SpecNest) -> tuple[Any, Any]:
    """Merges all outer dimensions into one. Returns the nest and its original outer shape."""
    import tensorflow as tf

    outer = get_outer_shape(tensors, specs)
    merged = [
        tf.reshape(tensor, [-1, *spec.shape])
        for tensor, spec in zip(tf.nest.flatten(tensors), tf.nest.flatten(specs), strict=True)
    ]
    return tf.nest.pack_sequence_as(tensors, merged), outer


def where(condition: "tf.Tensor", true_outputs: ValueNest, false_outputs: ValueNest) -> Nest:
    """Maps `tf.where` over nests; `condition` matches the leading dimensions of each leaf."""
    import tensorflow as tf

    condition = tf.convert_to_tensor(condition)

    def select_leaf(if_true: "tf.Tensor", if_false: "tf.Tensor") -> "tf.Tensor":
        ranks = [len(spec_checks.get_static_shape(leaf) or ()) for leaf in (if_true, if_false)]
        missing_rank = max(ranks) - condition.shape.rank
        if missing_rank < 0 < max(ranks):
            raise UserError(
                f"condition of shape {condition.shape} has more axes than the values, of rank "
                f"{max(ranks)}"
            )
        return tf.where(
            condition[(..., *[None] * missing_rank)] if missing_rank > 0 else condition,
            if_true,
            if_false,
        )

    return tf.nest.map_structure(select_leaf, true_outputs, false_outputs)


def tile_batch(tensors: ValueNest, multiplier: "int | tf.Tensor") -> Nest:
    """Repeats each row of a nest of `[B, ...]` tensors `multiplier` consecutive times."""
    import tensorflow as tf

    return tf.nest.map_structure(lambda tensor: tf.repeat(tensor, multiplier, axis=0), tensors)


def fast_map_structure_flatten(
    func: Callable[..., object],
    structure: object,
    *flat_structure: Sequence[object],
    **kwargs: bool,
) -> Nest:
    """Maps `func` over lists of leaves, and packs the results like `structure`."""
    import tensorflow as tf

    return tf.nest.pack_sequence_as(structure, list(map(func, *flat_structure)), **kwargs)


def fast_map_structure(func: Callable[..., object], *structure: object, **kwargs: bool) -> Nest:
    """Maps `func` like `tf.nest.map_structure`, without comparing the structures."""
    import tensorflow as tf

    flat = [tf.nest.flatten(nest, **kwargs) for nest in structure]
    return fast_map_structure_flatten(func, structure[0], *flat, **kwargs)


def unstack_nested_arrays_into_flat_items(nested_array: ValueNest) -> list[tuple[Any, ...]]:
    """Unstacks a nest of `[B, ...]` arrays into B tuples of leaves."""
    return list(zip(*tree.flatten(nested_array), strict=True))


def spec_shape(t: ValueNest) -> "tf.TensorShape":
    """Returns the static shape of a spec or a tensor."""
    import tensorflow as tf

    return tf.TensorShape(spec_checks.get_static_shape(t))


def flatten_and_check_shape_nested_specs(
    specs: SpecNest, reference_specs: SpecNest
) -> tuple[list[Any], list["tf.TensorShape"]]:
    """Returns the leaves of `specs` and their shapes, if it is nested like `reference_specs`."""
    leaves = spec_checks.flatten_like(reference_specs, specs, "spec")
    return leaves, [spec_shape(leaf) for leaf in leaves]


def remove_singleton_batch_spec_dim(spec: "tf.TypeSpec", outer_ndim: int) -> "tf.TypeSpec":
    """Drops up to `outer_ndim` leading dimensions, stopping at one whose size is not 1."""
    from tfa_ppo.specs import tensor_spec

    leading = [*spec.shape[:outer_ndim], None]
    return tensor_spec.remove_outer_dims_nest(spec, [size == 1 for size in leading].index(False))


def assert_value_spec(output_spec: SpecNest, network_name: str) -> None:
    """Raises unless each leaf is a float spec of shape `()` or `(1,)`."""
    for spec in tree.flatten(output_spec):
        shape = spec_checks.get_static_shape(spec) if hasattr(spec, "shape") else None
        if shape not in ((), (1,)) or not spec.dtype.is_floating:
            raise UserError(
                f"Expected {network_name} to emit a floating point tensor with inner dims () or "
                f"(1,), but it emits {spec}; change its last layer."
            )


def assert_tensors_matching_dtypes_and_shapes(
    tensors_1: ValueNest,
    tensors_2: ValueNest,
    caller: object,
    tensors_1_name: str,
    tensors_2_name: str,
) -> None:
    """Raises unless two nests of tensors agree in structure, dtypes and shapes.

    `caller`, `tensors_1_name` and `tensors_2_name` appear only in the error message.
    """
    _assert_matching(
        tensors_1, tensors_2, caller, tensors_1_name, tensors_2_name, inner_shapes_only=False
    )


def assert_matching_dtypes_and_inner_shapes(
    tensors_or_specs: SpecNest,
    specs: SpecNest,
    caller: object,
    tensors_name: str,
    specs_name: str,
    allow_extra_fields: bool = False,
) -> None:
    """Raises unless each leaf has the dtype of its spec, and a shape that ends in the spec's.

    Args:
      tensors_or_specs: The nest to validate.
      specs: The expected specs, without outer dimensions.
      caller: The prefix of the error message.
      tensors_name: The name of `tensors_or_specs` in the error message.
      specs_name: The name of `specs` in the error message.
      allow_extra_fields: Whether to ignore dict keys that `specs` lacks.
    """
    if allow_extra_fields:
        tensors_or_specs = prune_extra_keys(specs, tensors_or_specs)
    _assert_matching(
        tensors_or_specs, specs, caller, tensors_name, specs_name, inner_shapes_only=True
    )


def _assert_matching(
    actual_nest: Nest,
    expected_nest: Nest,
    caller: object,
    actual_name: str,
    expected_name: str,
    inner_shapes_only: bool,
) -> None:
    """Raises unless the nests match in structure, dtypes and shapes.

    With `inner_shapes_only`, the leaves of `actual_nest` may have extra outer dimensions.
    """
    import tensorflow as tf

    names = f"{actual_name} and {expected_name}"
    assert_same_structure(
        actual_nest, expected_nest, message=f"{caller}: {names} do not have matching structures"
    )
    for (path, actual_leaf), expected_leaf in zip(
        flatten_with_joined_paths(actual_nest), tree.flatten(expected_nest), strict=True
    ):
        actual_leaf, expected_leaf = (
            x if hasattr(x, "dtype") else tf.constant(x) for x in (actual_leaf, expected_leaf)
        )
        shape, expected_shape = spec_shape(actual_leaf), spec_shape(expected_leaf)
        if inner_shapes_only and None not in (shape.rank, expected_shape.rank):
            shape = shape[max(shape.rank - expected_shape.rank, 0) :]
        if tf.as_dtype(actual_leaf.dtype) != expected_leaf.dtype or not shape.is_compatible_with(
            expected_shape
        ):
            raise UserError(
                f"{caller}: Inconsistent dtypes or shapes between {names}: {path or 'it'} is "
                f"{actual_leaf.dtype!r} {actual_leaf.shape}, and must be {expected_leaf.dtype!r} "
                f"{expected_leaf.shape}."
            )


def _split_leaves(
    tensors: ValueNest, specs: SpecNest, split_fn: Callable[[Any], Any]
) -> list[ValueNest]:
    """Splits each `[B, ...]` leaf with `split_fn`, and returns one nest per piece."""
    leaves = spec_checks.flatten_checked(specs, tensors, [None], label="value")
    return [
        tree.unflatten_as(tensors, leaf_group)
        for leaf_group in zip(*map(split_fn, leaves), strict=True)
    ]
