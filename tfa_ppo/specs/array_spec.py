"""Specs of NumPy arrays. Imports no TensorFlow."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import numpy as np
import numpy.typing as npt
import tree

from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Nest, Path, ValueNest
from tfa_ppo._core.spec_checks import BoundedSpec, Spec, SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs import _sampling

__all__ = [
    "ArraySpec",
    "BoundedArraySpec",
    "add_outer_dims_nest",
    "assert_arrays_spec_nest",
    "check_arrays_nest",
    "is_bounded",
    "is_continuous",
    "is_discrete",
    "sample_bounded_spec",
    "sample_spec_nest",
]


class ArraySpec:
    """The shape and dtype of an array. Equality ignores the name."""

    __slots__ = ("_dtype", "_name", "_shape")
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, shape: Iterable[int | None], dtype: npt.DTypeLike, name: str | None = None
    ) -> None:
        self._shape = tuple(None if size is None else operator.index(size) for size in shape)
        if any(size is not None and size < 0 for size in self._shape):
            raise UserError(f"a spec's shape cannot have negative sizes, got {self._shape}")
        self._dtype = spec_checks.to_numpy_dtype(dtype)
        self._name = name

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def name(self) -> str | None:
        return self._name

    @staticmethod
    def from_array(array: object, name: str | None = None) -> "ArraySpec":
        """Returns the spec of an array or a number."""
        if isinstance(array, np.ndarray | np.generic):
            return ArraySpec(array.shape, array.dtype, name)
        if isinstance(array, int | float | complex):
            return ArraySpec((), type(array), name)
        raise UserError(f"Array must be a np.ndarray or number, got a {type(array).__name__}")

    @staticmethod
    def from_spec(spec: Spec) -> "ArraySpec":
        """Returns the shape, dtype and name of any spec, without its bounds."""
        return ArraySpec(spec.shape, spec.dtype, spec.name)

    def check_array(self, array: object) -> bool:
        """Whether `array` (or a number) has this shape and dtype."""
        if isinstance(array, np.ndarray | np.generic):
            return self._shape == array.shape and self._dtype == array.dtype
        if isinstance(array, int | float | complex):
            return self._shape == () and self._dtype == np.dtype(type(array))
        return False

    def replace(
        self,
        shape: Iterable[int | None] | None = None,
        dtype: npt.DTypeLike | None = None,
        name: str | None = None,
    ) -> "ArraySpec":
        """Returns a copy with the given fields changed."""
        return ArraySpec(
            _default_if_none(shape, self._shape),
            _default_if_none(dtype, self._dtype),
            _default_if_none(name, self._name),
        )

    def __eq__(self, other: object) -> bool:
        return is_array_spec(other) and (self._shape, self._dtype) == (other.shape, other.dtype)

    def __repr__(self) -> str:
        return f"ArraySpec(shape={self._shape}, dtype={self._dtype!r}, name={self._name!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return ArraySpec, (self._shape, self._dtype, self._name)


class BoundedArraySpec(ArraySpec):
    """An `ArraySpec` with inclusive bounds, which must broadcast to the shape.

    Args:
        shape: The array's shape; None denotes an unknown size.
        dtype: The array's dtype.
        minimum: The lower bound. If None or infinite, the lowest value of `dtype`.
        maximum: The upper bound. If None or infinite, the highest value of `dtype`.
        name: An optional name, which equality ignores.
    """

    __slots__ = ("_maximum", "_minimum")
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self,
        shape: Iterable[int | None],
        dtype: npt.DTypeLike,
        minimum: npt.ArrayLike | None = None,
        maximum: npt.ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(shape, dtype, name)
        lowest, highest = spec_checks.get_dtype_limits(self._dtype)
        self._minimum = self._convert_bound("minimum", _default_if_none(minimum, lowest))
        self._maximum = self._convert_bound("maximum", _default_if_none(maximum, highest))
        if np.any(self._minimum > self._maximum):
            raise UserError(
                f"Spec bounds min has values greater than max: "
                f"{self._minimum.tolist()} > {self._maximum.tolist()}"
            )

    def _convert_bound(self, bound_name: str, value: npt.ArrayLike) -> np.ndarray:
        """Validates the minimum or maximum `value`, and returns it as a read-only array."""
        values = np.asarray(value)
        try:
            np.broadcast_to(values, [1 if size is None else size for size in self._shape])
        except ValueError:
            raise UserError(
                f"{bound_name} of shape {values.shape} is not compatible with shape {self._shape}"
            ) from None
        if np.any(values != values):
            raise UserError(f"{bound_name} contains NaN; use an infinity for no bound")
        lowest, highest = spec_checks.get_dtype_limits(self._dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            bound = values.astype(self._dtype)
            if self._dtype.kind != "b":
                bound[values <= lowest] = lowest
                bound[values >= highest] = highest
        bound.setflags(write=False)
        return bound

    @classmethod
    def from_spec(cls, spec: Spec, name: str | None = None) -> "BoundedArraySpec":
        """Returns any spec as a bounded one; without bounds it gets the dtype's limits."""
        low, high = (spec.minimum, spec.maximum) if is_bounded(spec) else (None, None)
        return BoundedArraySpec(
            spec.shape, spec.dtype, low, high, _default_if_none(name, spec.name)
        )

    @property
    def minimum(self) -> np.ndarray:
        return self._minimum

    @property
    def maximum(self) -> np.ndarray:
        return self._maximum

    @property
    def num_values(self) -> np.ndarray | None:
        """How many values each entry of an integer spec can take; None for other dtypes."""
        if not is_discrete(self):
            return None
        value_range = self._maximum.astype(np.int64) - self._minimum.astype(np.int64)
        return np.broadcast_to(value_range, self.shape) + 1

    def check_array(self, array: Any) -> bool:
        """Whether `array` has this shape and dtype, and lies within the bounds."""
        return super().check_array(array) and _within_bounds(array, self)

    def replace(  # type: ignore[override]
        self,
        shape: Iterable[int | None] | None = None,
        dtype: npt.DTypeLike | None = None,
        minimum: npt.ArrayLike | None = None,
        maximum: npt.ArrayLike | None = None,
        name: str | None = None,
    ) -> "BoundedArraySpec":
        """Returns a copy with the given fields changed."""
        return BoundedArraySpec(
            _default_if_none(shape, self._shape),
            _default_if_none(dtype, self._dtype),
            _default_if_none(minimum, self._minimum),
            _default_if_none(maximum, self._maximum),
            _default_if_none(name, self._name),
        )

    def __eq__(self, other: object) -> bool:
        return (
            is_bounded(other)
            and super().__eq__(other)
            and bool(np.all(self._minimum == other.minimum))
            and bool(np.all(self._maximum == other.maximum))
        )

    def __repr__(self) -> str:
        return (
            f"BoundedArraySpec(shape={self._shape}, dtype={self._dtype!r}, name={self._name!r}, "
            f"minimum={self._minimum}, maximum={self._maximum})"
        )

    def __reduce__(self) -> tuple[object, ...]:
        arguments = (self._shape, self._dtype, self._minimum, self._maximum, self._name)
        return BoundedArraySpec, arguments


def is_array_spec(spec: object) -> TypeGuard[ArraySpec]:
    """Whether `spec` is an array spec, of this package or of TF-Agents."""
    return hasattr(spec, "check_array")


def is_bounded(spec: object) -> TypeGuard[BoundedSpec]:
    """Whether an array or tensor spec has bounds."""
    return hasattr(spec, "minimum") and hasattr(spec, "maximum")


def is_discrete(spec: Spec) -> bool:
    """Whether an array or tensor spec has an integer dtype."""
    return bool(np.issubdtype(spec_checks.to_numpy_dtype(spec.dtype), np.integer))


def is_continuous(spec: Spec) -> bool:
    """Whether an array or tensor spec has a floating-point dtype."""
    return spec_checks.is_floating(spec_checks.to_numpy_dtype(spec.dtype))


def as_array_spec(specs: Nest) -> Nest:
    """Returns a nest of array or tensor specs as this module's classes, bounds kept."""

    def convert(path: Path, spec: Spec) -> ArraySpec:
        if isinstance(spec, ArraySpec):
            return spec
        if not all(hasattr(spec, field) for field in ("shape", "dtype", "name")):
            location = f" at '{spec_checks.join_path(path)}'" if path else ""
            raise UserError(
                f"expected an ArraySpec or a TensorSpec{location}, got a {type(spec).__name__}"
            )
        return (BoundedArraySpec if is_bounded(spec) else ArraySpec).from_spec(spec)

    return tree.map_structure_with_path(convert, specs)


def sample_bounded_spec(spec: BoundedSpec, rng: _sampling.Generator) -> np.ndarray:
    """Samples uniformly within the bounds of `spec`; `rng` is a `RandomState` or `Generator`."""
    return _sampling.sample_array(spec, rng)


def sample_spec_nest(
    structure: SpecNest,
    rng: _sampling.Generator,
    outer_dims: Sequence[int] = (),
    *,
    _reach: float | None = None,
) -> Nest:
    """Samples a nest of arrays of shape `outer_dims + spec.shape`. Strings are single digits.

    Args:
        structure: A nest of specs.
        rng: A NumPy `RandomState` or `Generator`.
        outer_dims: The leading dimensions of each array.
        _reach: Internal. Limits an unbounded side to this distance from the allowed value nearest
            to 0. By default such a side extends to the limit of the dtype.
    """

    def sample(spec: ArraySpec) -> np.ndarray:
        if spec_checks.is_string_dtype(spec.dtype):
            digits = sample(BoundedArraySpec(spec.shape, np.int32, 0, 9))
            return digits.astype("S1").astype(spec.dtype)
        bounded = BoundedArraySpec.from_spec(spec)
        if _reach is not None:
            bounded = bounded.replace(None, None, *_sampling.limit_open_bounds(bounded, _reach))
        return _sampling.sample_array(bounded, rng)

    return tree.map_structure(sample, add_outer_dims_nest(as_array_spec(structure), outer_dims))


def check_arrays_nest(arrays: ValueNest, spec: SpecNest) -> bool:
    """Whether a nest of arrays has the structure, shapes, dtypes and bounds of `spec`."""
    try:
        tree.assert_same_structure(arrays, spec)
    except TypeError, ValueError:
        return False
    pairs = zip(tree.flatten(spec), tree.flatten(arrays), strict=True)
    return all(is_array_spec(leaf) and leaf.check_array(array) for leaf, array in pairs)


def assert_arrays_spec_nest(arrays: ValueNest, spec: SpecNest) -> None:
    """As `check_arrays_nest`, but raises a `UserError` that names the field and the difference."""
    leaves = spec_checks.flatten_checked(spec, arrays, label="value", check_dtypes=True)
    for (path, leaf), array in zip(tree.flatten_with_path(spec), leaves, strict=True):
        if is_bounded(leaf) and not _within_bounds(array, leaf):
            raise UserError(
                f"{spec_checks.format_field_name('value', path)} spans {np.min(array)} to "
                f"{np.max(array)}, outside the bounds {leaf.minimum.tolist()} to "
                f"{leaf.maximum.tolist()}"
            )


def add_outer_dims_nest(structure: object, outer_dims: Sequence[int]) -> Nest:
    """Returns a nest of array specs with `outer_dims` before each shape."""
    return tree.map_structure(lambda spec: spec.replace((*outer_dims, *spec.shape)), structure)


def _within_bounds(array: npt.ArrayLike, spec: BoundedSpec) -> bool:
    return bool(np.all(array >= spec.minimum) and np.all(array <= spec.maximum))


def _default_if_none(value: object, default: object) -> Any:
    return default if value is None else value
