"""Specs of tensors. Every function takes array specs too."""

import functools
import os
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from google.protobuf import any_pb2, text_format
from tensorflow.core.protobuf import struct_pb2

from tfa_ppo._core import private_api, spec_checks
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.spec_checks import Spec, SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs import _sampling, array_spec

__all__ = [
    "BoundedTensorSpec",
    "TensorSpec",
    "add_outer_dim",
    "add_outer_dims_nest",
    "from_packed_proto",
    "from_pbtxt_file",
    "from_proto",
    "from_spec",
    "is_bounded",
    "is_continuous",
    "is_discrete",
    "remove_outer_dims_nest",
    "sample_bounded_spec",
    "sample_spec_nest",
    "to_array_spec",
    "to_nest_array_spec",
    "to_pbtxt_file",
    "to_proto",
    "with_dtype",
    "zero_spec_nest",
]

TensorSpec = tf.TensorSpec
BoundedTensorSpec = private_api.BoundedTensorSpec
is_bounded = array_spec.is_bounded
is_continuous = array_spec.is_continuous
is_discrete = array_spec.is_discrete


def from_spec(spec: SpecNest) -> Nest:
    """Returns a nest of array or tensor specs as tensor specs, bounds kept."""

    def convert(leaf: Spec) -> tf.TypeSpec:
        if isinstance(leaf, tf.TypeSpec):
            return leaf
        leaf = array_spec.as_array_spec(leaf)
        return _create_tensor_spec(
            leaf, leaf.shape, tf.string if spec_checks.is_string_dtype(leaf.dtype) else leaf.dtype
        )

    return tf.nest.map_structure(convert, spec)


def to_array_spec(tensor_spec: SpecNest) -> Nest:
    """Returns a nest of tensor or array specs as array specs, bounds kept."""
    return array_spec.as_array_spec(tensor_spec)


def to_nest_array_spec(nest_array_spec: SpecNest) -> Nest:
    """The same as `to_array_spec`."""
    return to_array_spec(nest_array_spec)


def sample_bounded_spec(
    spec: Spec, seed: int | None = None, outer_dims: Sequence[int] | tf.Tensor | None = None
) -> tf.Tensor:
    """Samples a tensor of shape `outer_dims + spec.shape` uniformly within the bounds.

    Args:
        spec: An array or tensor spec.
        seed: The op-level seed of `tf.random.uniform`.
        outer_dims: The leading dimensions, or None.
    """
    uniform = functools.partial(tf.random.uniform, seed=seed)
    return _sampling.sample_tensor(array_spec.BoundedArraySpec.from_spec(spec), outer_dims, uniform)


def sample_spec_nest(
    structure: SpecNest,
    seed: int | None = None,
    outer_dims: Sequence[int] | tf.Tensor | None = (),
    minimum: npt.ArrayLike | None = None,
    maximum: npt.ArrayLike | None = None,
) -> Nest:
    """Samples a nest of tensors of shape `outer_dims + spec.shape`.

    Args:
        structure: A nest of specs.
        seed: The op-level seed of the first leaf; each further leaf adds 1.
        outer_dims: The leading dimensions of each tensor.
        minimum: If given, raises the lower bound of every numeric leaf to this value.
        maximum: If given, lowers the upper bound of every numeric leaf to this value.
    """

    def sample(index: int, spec: tf.TensorSpec) -> tf.Tensor:
        leaf_seed = None if seed is None else seed + index
        if spec.dtype == tf.string:
            digits = array_spec.BoundedArraySpec(spec.shape, np.int32, 0, 9)
            return tf.as_string(sample_bounded_spec(digits, leaf_seed, outer_dims))
        bounded = array_spec.BoundedArraySpec.from_spec(spec)
        if spec.dtype != tf.bool:
            bounded = bounded.replace(
                minimum=None if minimum is None else np.maximum(minimum, bounded.minimum),
                maximum=None if maximum is None else np.minimum(maximum, bounded.maximum),
            )
        return sample_bounded_spec(bounded, leaf_seed, outer_dims)

    specs = tf.nest.flatten(from_spec(structure))
    return tf.nest.pack_sequence_as(structure, [sample(*entry) for entry in enumerate(specs)])


def zero_spec_nest(specs: SpecNest, outer_dims: Sequence[int] | tf.Tensor | None = None) -> Nest:
    """Returns zeros of shape `outer_dims + spec.shape`; `outer_dims` may hold tensors."""
    return _map_tensor_specs(
        lambda spec: tf.zeros(_sampling.get_full_shape(outer_dims, spec), spec.dtype), specs
    )


def add_outer_dims_nest(specs: SpecNest, outer_dims: Sequence[int | None]) -> Nest:
    """Returns tensor specs with `outer_dims` before each shape."""
    if not isinstance(outer_dims, tuple | list | tf.TensorShape):
        raise UserError(f"outer_dims must be a tuple or list of sizes, got {outer_dims!r}")
    outer_shape = tf.TensorShape(outer_dims)
    return _map_tensor_specs(
        lambda spec: _create_tensor_spec(spec, outer_shape.concatenate(spec.shape), spec.dtype),
        specs,
    )


def add_outer_dim(specs: SpecNest, dim: int | None = None) -> Nest:
    """Returns tensor specs with one more leading dimension."""
    return add_outer_dims_nest(specs, (dim,))


def remove_outer_dims_nest(specs: SpecNest, num_outer_dims: int) -> Nest:
    """Returns tensor specs without their first `num_outer_dims` dimensions."""

    def remove(spec: tf.TensorSpec) -> tf.TensorSpec:
        if len(spec.shape) < num_outer_dims:
            raise UserError(f"cannot remove {num_outer_dims} dimensions from shape {spec.shape}")
        return _create_tensor_spec(spec, spec.shape[num_outer_dims:], spec.dtype)

    return _map_tensor_specs(remove, specs)


def with_dtype(specs: SpecNest, dtype: tf.DType) -> Nest:
    """Returns unbounded tensor specs of the same shapes and the given dtype."""
    return _map_tensor_specs(lambda spec: TensorSpec(spec.shape, dtype, spec.name), specs)


def to_proto(spec: SpecNest) -> struct_pb2.StructuredValue:
    """Returns a nest of specs as the `StructuredValue` proto that SavedModels use."""
    return private_api.encode_structure(from_spec(spec))


def from_proto(spec_proto: struct_pb2.StructuredValue) -> Nest:
    """The inverse of `to_proto`. Namedtuples keep their name and fields, but not their methods."""
    return private_api.decode_structure(spec_proto)


def from_packed_proto(spec_packed_proto: any_pb2.Any) -> Nest:
    """`from_proto`, for a proto that is packed in an `Any`."""
    proto = struct_pb2.StructuredValue()
    if not spec_packed_proto.Unpack(proto):
        raise UserError(
            f"the proto holds {spec_packed_proto.type_url!r}; pack a result of to_proto"
        )
    return from_proto(proto)


def to_pbtxt_file(output_path: str | os.PathLike[str], spec: SpecNest) -> None:
    """Writes a nest of specs as a text proto."""
    text = text_format.MessageToString(to_proto(spec))
    with tf.io.gfile.GFile(os.fspath(output_path), "w") as file:
        file.write(text)


def from_pbtxt_file(spec_path: str | os.PathLike[str]) -> Nest:
    """Reads a nest of specs that `to_pbtxt_file` wrote."""
    with tf.io.gfile.GFile(os.fspath(spec_path)) as file:
        return from_proto(text_format.Parse(file.read(), struct_pb2.StructuredValue()))


def _map_tensor_specs(function: Callable[[tf.TensorSpec], object], specs: SpecNest) -> SpecNest:
    return tf.nest.map_structure(function, from_spec(specs))


def _create_tensor_spec(spec: Spec, shape: tf.TensorShape, dtype: tf.DType) -> tf.TensorSpec:
    """Returns a tensor spec with `shape` and `dtype`, and the name and bounds of `spec`."""
    if is_bounded(spec):
        return BoundedTensorSpec(shape, dtype, spec.minimum, spec.maximum, spec.name)
    return TensorSpec(shape, dtype, spec.name)
