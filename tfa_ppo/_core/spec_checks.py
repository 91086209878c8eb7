"""Validates values against specs, and reports the mismatched field. Imports no TensorFlow."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import ml_dtypes
import numpy as np
import numpy.typing as npt
import tree

from tfa_ppo._core.nests import Nest, NestOf, ValueNest
from tfa_ppo.errors import UserError

Shape = tuple[int | None, ...]


class Spec(Protocol):
    """An array or tensor spec, of this package, of TensorFlow or of TF-Agents."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def name(self) -> str | None: ...


class BoundedSpec(Spec, Protocol):
    """A spec with inclusive bounds."""

    @property
    def minimum(self) -> np.ndarray: ...
    @property
    def maximum(self) -> np.ndarray: ...


type SpecNest = NestOf[Spec]


def to_numpy_dtype(dtype: npt.DTypeLike) -> np.dtype:
    """Returns the NumPy dtype for a NumPy or TensorFlow dtype."""
    return np.dtype(getattr(dtype, "as_numpy_dtype", dtype))


def is_floating(dtype: np.dtype) -> bool:
    """Whether `dtype` is a floating-point type, including bfloat16, which NumPy omits."""
    return dtype.kind == "f" or dtype == ml_dtypes.bfloat16


def is_numeric(dtype: np.dtype) -> bool:
    """Whether `dtype` is a boolean, integer or floating-point type."""
    return dtype.kind in "biu" or is_floating(dtype)


def is_string_dtype(dtype: np.dtype) -> bool:
    """Whether `dtype` is one of the NumPy dtypes that represent `tf.string`."""
    return dtype.kind in "OSU"


def get_dtype_limits(dtype: np.dtype) -> tuple[Any, Any]:
    """Returns the lowest and the highest finite value of a numeric dtype."""
    if dtype.kind == "b":
        return False, True
    if not is_numeric(dtype):
        raise UserError(f"a bounded spec needs a numeric or boolean dtype, got {dtype}")
    info = ml_dtypes.finfo(dtype) if is_floating(dtype) else np.iinfo(dtype)
    return info.min, info.max


def get_static_shape(value: Nest) -> Shape | None:
    """Returns the shape of an array, tensor, spec or Python value; None if the rank is unknown."""
    shape = value.shape if hasattr(value, "shape") else np.shape(value)
    if isinstance(shape, tuple):
        return shape
    return None if shape.rank is None else tuple(shape.as_list())


def are_shapes_compatible(shape: Shape | None, other: Shape | None) -> bool:
    """Whether `shape` and `other` can be equal. None matches any rank or dimension."""
    if shape is None or other is None or shape == other:
        return True
    return len(shape) == len(other) and all(
        a is None or b is None or a == b for a, b in zip(shape, other, strict=True)
    )


def is_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether the last three dimensions of `shape` are (channels, height, width).

    Two equal adjacent dimensions are taken as height and width. Otherwise the smaller of the first
    and the last dimension is the channel axis.
    """
    first, middle, last = shape[-3:]
    return first != middle and (middle == last or first < last)


def join_path(path: Iterable[object]) -> str:
    """Returns a nest path as `observation/pos`."""
    return "/".join(map(str, path))


def flatten_like(spec: SpecNest, values: ValueNest, label: str = "item") -> list[Any]:
    """Returns one value for each leaf of `spec`, in `tree.flatten` order.

    Lists and tuples are interchangeable, as are namedtuples with the same fields. A Python list at
    a leaf of `spec` is one value.

    Args:
        spec: The nest that defines the structure.
        values: The nest to flatten.
        label: The name of `values` in error messages.

    Raises:
        UserError: If the structures differ. The message names the path.
    """
    leaves: list[Any] = []
    _append_leaves(spec, values, (), leaves, label)
    return leaves


def flatten_checked(
    spec: SpecNest,
    values: ValueNest,
    outer_shape: Sequence[int | None] = (),
    *,
    label: str = "item",
    check_dtypes: bool = False,
) -> list[Any]:
    """As `flatten_like`, and validates that each value has shape `outer_shape + spec.shape`.

    Args:
        spec: A nest of array or tensor specs.
        values: A nest of arrays or tensors.
        outer_shape: The leading dimensions. None matches any size that all fields share.
        label: The name of `values` in error messages.
        check_dtypes: Whether dtypes must also equal the spec's.

    Raises:
        UserError: On a mismatch. The message names the field and both shapes or dtypes.
    """
    leaves = flatten_like(spec, values, label)
    outer = tuple(outer_shape)
    for (path, leaf_spec), leaf in zip(tree.flatten_with_path(spec), leaves, strict=True):
        inner_shape = get_static_shape(leaf_spec)
        try:
            shape = get_static_shape(leaf)
        except ValueError:
            raise UserError(
                f"{format_field_name(label, path)} is ragged; its spec has shape {inner_shape}"
            ) from None
        if inner_shape is not None and not are_shapes_compatible(shape, outer + inner_shape):
            expected_shape = f"{outer + inner_shape}".replace("None", "any")
            reason = f" (leading dimensions, then the spec's {inner_shape})" if outer else ""
            raise UserError(
                f"{format_field_name(label, path)} has shape {shape}, "
                f"expected {expected_shape}{reason}"
            )
        if shape is not None:
            outer = tuple(size if size is not None else shape[i] for i, size in enumerate(outer))
        if check_dtypes:
            dtype = to_numpy_dtype(leaf.dtype) if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
            if dtype != to_numpy_dtype(leaf_spec.dtype):
                raise UserError(
                    f"{format_field_name(label, path)} has dtype {dtype}, "
                    f"expected {to_numpy_dtype(leaf_spec.dtype)}"
                )
    return leaves


def format_field_name(label: str, path: Sequence[object]) -> str:
    """Returns the name in error messages of the field at `path` of the value named `label`."""
    return f"{label} field '{join_path(path)}'" if path else label


def _get_children(nest: object) -> Mapping[Any, Any] | None:
    """Returns the children of a nest by key, in flattening order; None for a leaf."""
    if isinstance(nest, Mapping):
        return {key: nest[key] for key in sorted(nest)}
    if isinstance(nest, tuple | list):
        return dict(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    return None


def _describe_structure(nest: object) -> str:
    """Returns the container type and the keys or length of `nest`, for an error message."""
    if isinstance(nest, Mapping):
        return f"a dict with keys {sorted(nest)}"
    if hasattr(nest, "_fields"):
        return f"a namedtuple with fields {list(nest._fields)}"
    return f"a sequence of {len(nest)}" if isinstance(nest, tuple | list) else "one array"


def _append_leaves(
    spec: SpecNest, value: object, path: tuple[object, ...], leaves: list[Any], label: str
) -> None:
    """Appends the leaves of `value` to `leaves`, or raises if its structure differs from `spec`.

    Args:
        spec: The expected structure at `path`.
        value: The actual subtree at `path`.
        path: The keys from the root to this subtree.
        leaves: The output list.
        label: The name of the root value in error messages.
    """
    expected = _get_children(spec)
    if expected is None:
        contains_arrays = isinstance(value, tuple) and any(np.ndim(element) for element in value)
        if not (isinstance(value, Mapping) or hasattr(value, "_fields") or contains_arrays):
            leaves.append(value)
            return
    else:
        actual = _get_children(value)
        same_container_type = isinstance(spec, Mapping) == isinstance(value, Mapping)
        if actual is not None and same_container_type and actual.keys() == expected.keys():
            for key, child in expected.items():
                _append_leaves(child, actual[key], (*path, key), leaves, label)
            return
    raise UserError(
        f"{format_field_name(label, path)} is {_describe_structure(value)}, "
        f"expected {_describe_structure(spec)}"
    )
