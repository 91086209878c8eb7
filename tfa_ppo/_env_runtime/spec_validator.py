"""Validates the values that environments return, and converts them to arrays.

NaN and infinity from an environment pass through, because a cast preserves them. Action selection
and the update report them, for every type of environment.
"""

import functools
import logging
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat

import numpy as np
import tree

from tfa_ppo._core import action_masks, nests, spec_checks
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.spec_checks import Spec, SpecNest
from tfa_ppo._core.step_types import FIRST, LAST, MID
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import is_bounded

MAX_FLOAT32 = float(np.finfo(np.float32).max)
_NUMBER_TYPES, _BOOL_TYPES = (float, int, np.floating, np.integer), (bool, np.bool_)
_NUMERIC_DTYPE_KINDS = "biuf"  # NumPy's kinds: boolean, signed, unsigned and floating-point.
_logger = logging.getLogger(__name__)


class SpecValidator:
    """Copies values into new arrays of a spec, or raises a `UserError` naming field and value.

    The fast path checks each array as a whole. Elements are inspected only after it fails.

    Args:
        spec: A nest of array specs.
        name: The name of the whole value in error messages.
        bounds: Whether to warn of integers outside their bounds, and to validate action masks.
    """

    def __init__(self, spec: SpecNest, name: str = "observation", *, bounds: bool = False) -> None:
        self._spec, self._name = spec, name
        self._layout = Layout(spec)
        self._leaf_validators = [
            _LeafValidator(leaf, path, bounds) for path, leaf, _ in _zip_leaves(spec, spec, name)
        ]
        self._is_leaf = not tree.is_nested(spec)

    def stack(self, values: Sequence[ValueNest], owners: Sequence[str] = ()) -> Nest:
        """Stacks N values into one nest of `[N, ...]` arrays.

        Args:
            values: Nests that match the spec.
            owners: The name of each value's environment, which prefixes an error message.
        """
        outer = (len(values),)
        try:
            if self._is_leaf:
                return self._leaf_validators[0].cast(values, outer)
            return self._cast_leaves(self._layout.columns(values), outer)
        except (*nests.STRUCTURE_ERRORS, ArithmeticError):
            prefixes = [f"{owner}: " for owner in owners] or [""] * len(values)
        pairs = zip(values, prefixes, strict=True)
        return self._layout.stack(
            [self._convert_with_diagnostics(value, (), prefix) for value, prefix in pairs]
        )

    def convert(self, value: object, outer: tuple[int, ...] = ()) -> Nest:
        """Returns a validated copy of `value` in the spec's dtypes, with leading shape `outer`."""
        try:
            if self._is_leaf:
                return self._leaf_validators[0].cast(value, outer)
            return self._cast_leaves(self._layout.flatten(value), outer)
        except (*nests.STRUCTURE_ERRORS, ArithmeticError):
            pass
        return self._convert_with_diagnostics(value, outer, "")

    def _cast_leaves(self, leaves: Iterable[object], outer: tuple[int, ...]) -> ValueNest:
        return self._layout.pack(
            list(map(_LeafValidator.cast, self._leaf_validators, leaves, repeat(outer)))
        )

    def _convert_with_diagnostics(
        self, value: object, outer: tuple[int, ...], prefix: str
    ) -> ValueNest:
        """The slow path: accepts unusual containers and numbers. Errors start with `prefix`."""
        try:
            pairs = zip(
                self._leaf_validators, _zip_leaves(self._spec, value, self._name), strict=True
            )
            return self._layout.pack(
                [validator.cast_with_diagnostics(leaf, outer) for validator, (*_, leaf) in pairs]
            )
        except UserError as error:
            raise UserError(f"{prefix}{error}") from None


class _LeafValidator:
    """Validates and converts the values of one leaf spec, whose name in errors is `path`."""

    def __init__(self, spec: Spec, path: str, bounds: bool) -> None:
        self._spec, self._path = spec, path
        self._shape, self._dtype = tuple(spec.shape), spec_checks.to_numpy_dtype(spec.dtype)
        self._text_dtype = self._dtype if spec_checks.is_string_dtype(self._dtype) else None
        # Set if bounds are checked, and the dtype can hold a value outside them.
        self._is_in_bounds: Callable[[np.ndarray], bool] | None = None
        self._is_mask = False
        if bounds and is_bounded(spec):
            low, high = spec.minimum, spec.maximum
            is_binary = bool(np.all(low == 0) and np.all(high == 1))
            self._is_mask = is_binary and action_masks.KEY in path.split("/")
            limits = np.iinfo(self._dtype) if self._dtype.kind in "iu" else None
            if self._is_mask or (limits and np.any((low > limits.min) | (high < limits.max))):
                self._is_in_bounds = _make_bounds_check(low, high)

    def cast(self, value: object, outer: tuple[int, ...]) -> np.ndarray:
        """Returns a copy of `value`, with leading dimensions `outer`, in the spec's dtype.

        This is the fast path. It raises without a message if `cast_with_diagnostics` is needed.
        """
        array = np.array(value, self._text_dtype)
        if array.shape != outer + self._shape:
            raise ValueError
        if array.dtype != self._dtype and self._text_dtype is None:
            array = _cast_exactly(array, self._dtype)
        if self._is_in_bounds and not self._is_in_bounds(array):
            raise ValueError
        return array

    def cast_with_diagnostics(self, value: object, outer: tuple[int, ...]) -> np.ndarray:
        """Returns what `cast` does, or raises a `UserError` that describes the mismatch."""
        shape, dtype, path = outer + self._shape, self._dtype, self._path
        try:
            original = np.asarray(value)
        except ValueError:
            raise UserError(f"{path} is ragged, but the spec has shape {shape}") from None
        if dtype.kind in _NUMERIC_DTYPE_KINDS and original.dtype.kind not in _NUMERIC_DTYPE_KINDS:
            items = [_convert_real(item, path) for item in original.ravel().tolist()]
            original = np.reshape(items, original.shape)
        if original.shape != shape:
            raise UserError(f"{path} has shape {original.shape}, but the spec has shape {shape}")
        if self._is_mask:
            return _convert_mask(original, path).astype(dtype)
        with np.errstate(all="ignore"):
            array = original.astype(dtype)
        if dtype.kind in _NUMERIC_DTYPE_KINDS:
            changed_mask = (
                np.isinf(array) & np.isfinite(original) if dtype.kind == "f" else array != original
            )
            if changed_mask.any():
                raise UserError(
                    f"{path} has the {original.dtype} value {original[changed_mask][0]!s}, "
                    f"which the spec's {dtype} cannot hold; "
                    "change the value or the dtype of its space"
                )
        if self._is_in_bounds and (message := _find_bounds_violation(self._spec, array, path)):
            # Only a warning: one outlier, such as on an episode's last step, is often harmless.
            _logger.warning(
                "%s. It is kept, but a network that reads categories cannot tell such values "
                "apart; widen the bounds of its space",
                message,
            )
            self._is_in_bounds = None
        return array


def _convert_mask(values: np.ndarray, path: str) -> np.ndarray:
    """Returns `values > 0`. Negative values raise: they are ambiguous, as in a logit mask."""
    if (ambiguous_mask := ~(values >= 0)).any():
        raise UserError(
            f"{path} holds {values[ambiguous_mask][0]!s}; give 1 for a legal action and 0 for the "
            "others"
        )
    return values > 0


def _make_bounds_check(low: np.ndarray, high: np.ndarray) -> Callable[[np.ndarray], bool]:
    """Returns a predicate for whether all elements of an array are in `[low, high]`.

    `argmin` and `count_nonzero` cost a fraction of `min` and `any` on small arrays.
    """
    if low.ndim or high.ndim:
        return lambda x: not (np.count_nonzero(x < low) or np.count_nonzero(x > high))
    minimum, maximum = low.item(), high.item()
    return lambda x: minimum <= x.item(x.argmin()) and x.item(x.argmax()) <= maximum


@np.errstate(over="raise", invalid="raise")
def _cast_exactly(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Casts `array` to `dtype`. Raises if a value changes by more than floating-point rounding."""
    if array.dtype.kind not in _NUMERIC_DTYPE_KINDS:
        raise TypeError
    result = array.astype(dtype)
    if dtype.kind != "f" and np.count_nonzero(result != array):
        raise ValueError
    return result


def _convert_real(value: object, path: str) -> float:
    """Converts any value with `__float__`, such as a Decimal. Integers stay exact."""
    if isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63):
        return value
    if hasattr(value, "__float__") and not isinstance(value, np.complexfloating | str | bytes):
        try:
            return float(value)
        except TypeError, ValueError, OverflowError:
            pass
    raise UserError(f"{path} holds {format_value(value)}, which is not one real number")


def format_value(value: object) -> str:
    """Returns a short `repr` on one line."""
    return " ".join(reprlib.repr(value).split())


def _unwrap_singleton(value: object) -> object:
    """Returns the item of a one-item array, tensor or list, and any other value unchanged."""
    if isinstance(value, list | tuple):
        return _unwrap_singleton(value[0]) if len(value) == 1 else value
    if hasattr(value, "shape") and all(size == 1 for size in value.shape):
        return value.item() if hasattr(value, "item") else np.asarray(value).item()
    return value


def validate_number(value: object, name: str) -> float:
    """Converts a real number or a one-element array to a float. Errors refer to it as `name`."""
    if isinstance(value, _NUMBER_TYPES):
        return float(value)
    if type(value) is np.ndarray and value.size == 1 and value.dtype.kind in _NUMERIC_DTYPE_KINDS:
        return float(value.item())
    return float(_convert_real(_unwrap_singleton(value), name))


def validate_reward(value: object, name: str = "reward") -> float:
    """Converts a reward to a float. Raises `UserError` if it would overflow float32."""
    result = validate_number(value, name)
    if MAX_FLOAT32 < abs(result) < math.inf:
        raise UserError(f"{name} is {result:g}, which float32 cannot hold; scale it down")
    return result


def validate_step_type(value: object) -> int:
    """Converts `value` to FIRST, MID or LAST, or raises `UserError`."""
    if (result := validate_number(value, "step_type")) not in (FIRST, MID, LAST):
        raise UserError(f"step_type is {result:g}, which is not FIRST, MID or LAST (0, 1 or 2)")
    return int(result)


def validate_discount(value: object) -> float:
    """Converts `value` to a float in [0, 1], or raises `UserError`."""
    if not 0 <= (result := validate_number(value, "discount")) <= 1:
        raise UserError(f"discount is {result:g}, but it must be between 0 and 1")
    return result


def validate_flag(value: object, name: str) -> bool:
    """Converts a bool, 0, 1 or a one-element array of these to a bool.

    None and positive integers only log a warning, because `and`, `or` and `sum` produce them with
    an unambiguous meaning.

    Args:
        value: A termination or truncation flag.
        name: Its name in messages.
    """
    if isinstance(value, _BOOL_TYPES):
        return bool(value)
    item = _unwrap_singleton(value)
    if isinstance(item, int | float | np.bool_) and item in (0, 1):
        return bool(item)
    message = f"{name} is {format_value(value)}, which is not one truth value; give True or False"
    if not (item is None or (isinstance(item, int) and item > 0)):
        raise UserError(message)
    _warn_once(f"{message}. It counts as {bool(item)}")
    return bool(item)


@functools.cache
def _warn_once(message: str) -> None:
    _logger.warning("%s", message)


def require_spec_match(
    spec: SpecNest,
    value: object,
    path: str,
    *,
    outer: tuple[int, ...] = (),
    exact_dtype: bool = False,
    bounds: bool = False,
) -> None:
    """Raises a `UserError` that names the first field in which `value` does not match `spec`.

    Args:
        spec: A nest of array specs.
        value: The nest to validate.
        path: The name of `value` in the message.
        outer: The leading dimensions of each array.
        exact_dtype: Whether numeric dtypes must be equal, rather than losslessly castable.
        bounds: Whether values must be within the bounds of their specs.
    """
    for name, leaf_spec, leaf in _zip_leaves(spec, value, path):
        array = _LeafValidator(leaf_spec, name, bounds=False).cast_with_diagnostics(leaf, outer)
        actual_dtype = np.asarray(leaf).dtype
        if exact_dtype and actual_dtype != array.dtype and array.dtype.kind in _NUMERIC_DTYPE_KINDS:
            raise UserError(
                f"{name} has dtype {actual_dtype}, but the spec has dtype {array.dtype}"
            )
        if bounds and (message := _find_bounds_violation(leaf_spec, array, name)):
            raise UserError(message)


def find_spec_mismatch(
    spec: SpecNest, value: object, path: str, *, outer: tuple[int, ...] = (), bounds: bool = False
) -> str | None:
    """Returns the message that `require_spec_match` would raise, or None if `value` matches."""
    try:
        require_spec_match(spec, value, path, outer=outer, bounds=bounds)
    except UserError as error:
        return str(error)
    return None


def _zip_leaves(spec: Nest, value: Nest, path: str) -> Iterator[tuple[str, Spec, object]]:
    """Yields each leaf's path, spec and value in `Layout` order. Raises if the nests differ."""
    if isinstance(spec, Mapping):
        if not isinstance(value, Mapping):
            type_name = type(value).__name__
            raise UserError(f"{path} is a {type_name}, but the spec has keys {list(spec)}")
        if set(value) != set(spec):
            raise UserError(f"{path} has keys {list(value)}, but the spec has keys {list(spec)}")
        for key in sorted(spec):
            yield from _zip_leaves(spec[key], value[key], f"{path}/{key}")
    elif isinstance(spec, tuple | list):
        is_array = isinstance(value, np.ndarray) and value.ndim
        if not (is_array or isinstance(value, tuple | list)) or len(value) != len(spec):
            raise UserError(f"{path} is not a sequence of {len(spec)} items, as its spec is")
        for index, label in enumerate(getattr(spec, "_fields", range(len(spec)))):
            yield from _zip_leaves(spec[index], value[index], f"{path}/{label}")
    else:
        yield path, spec, value


def _find_bounds_violation(spec: Spec, array: np.ndarray, path: str) -> str | None:
    """Returns a message about the first element of `array` outside the bounds of `spec`, if any."""
    if not is_bounded(spec):
        return None
    bounds = spec.minimum, spec.maximum
    outside = (array < bounds[0]) | (array > bounds[1])
    if not outside.any():
        return None
    item, low, high = (np.broadcast_to(x, array.shape)[outside][0] for x in (array, *bounds))
    format_spec = "g" if array.dtype.kind == "f" else ""
    interval = f"[{low:{format_spec}}, {high:{format_spec}}]"
    return f"{path} holds {item:{format_spec}}, outside its bounds {interval}"
