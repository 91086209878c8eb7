"""Converts Gymnasium spaces to ArraySpecs, and actions to the types of their space."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike

from tfa_ppo._core.nests import Nest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import BoundedArraySpec

_SUPPORTED_SPACE_NAMES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")


def convert_space_to_spec(
    space: spaces.Space,
    name: str = "observation",
    *,
    dtype_map: Mapping[type, DTypeLike] | None = None,
    simplify_bounds: bool = True,
    keep_float64: bool = False,
) -> Nest:
    """Returns the nest of BoundedArraySpecs that describes `space`.

    Discrete, MultiDiscrete and MultiBinary become bounded integer specs whose minimum is the
    space's `start`. Floating-point Boxes become float32, boolean ones int8, and the rest keep
    their dtype. Dict becomes a dict and Tuple a tuple.

    Args:
      space: A Gymnasium space. Other types than those above raise `UserError`.
      name: The root of the path that names each spec.
      dtype_map: Overrides the dtype by class of space; None keeps the space's dtype.
      simplify_bounds: Whether bounds that are the same everywhere become scalars.
      keep_float64: Whether a float64 Box keeps its dtype.
    """

    def convert_child(key: object, subspace: spaces.Space) -> SpecNest:
        path = f"{name}/{key}" if name else str(key)
        return convert_space_to_spec(
            subspace,
            path,
            dtype_map=dtype_map,
            simplify_bounds=simplify_bounds,
            keep_float64=keep_float64,
        )

    if isinstance(space, spaces.Dict | spaces.Tuple) and not len(space):
        raise UserError(f"{name} is an empty {type(space).__name__} space; remove it")
    if isinstance(space, spaces.Dict):
        return {key: convert_child(key, subspace) for key, subspace in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(convert_child(index, subspace) for index, subspace in enumerate(space.spaces))

    low, high = _get_bounds(space, name)
    space_dtype = np.dtype(np.int8 if space.dtype == np.bool_ else space.dtype)
    default_dtype = get_spec_dtype(space_dtype, keep_float64)
    dtype: Any = np.dtype((dtype_map or {}).get(type(space), default_dtype) or space_dtype)

    def convert_bound(value: ArrayLike) -> np.ndarray:
        if dtype.kind == "f":
            limit = np.finfo(dtype).max
            value = np.clip(np.asarray(value, np.float64), -limit, limit)
        value = np.asarray(value).astype(dtype)
        is_uniform = simplify_bounds and value.size and (value == value.flat[0]).all()
        return np.asarray(value.flat[0]) if is_uniform else value

    return BoundedArraySpec(
        space.shape or (), dtype, convert_bound(low), convert_bound(high), name or None
    )


def get_spec_dtype(dtype: np.dtype, keep_float64: bool) -> np.dtype:
    """Maps floats to float32, except those of 64 bits or more if `keep_float64` is set."""
    if dtype.kind != "f":
        return dtype
    return np.dtype(np.float64 if keep_float64 and dtype.itemsize >= 8 else np.float32)


def _get_bounds(space: spaces.Space, name: str) -> tuple[Any, Any]:
    """Returns the inclusive bounds of a leaf `space`. Errors refer to it as `name`."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + (space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    space_type, name = type(space), name or "the space"
    if space_type.__module__.startswith("gym.") and space_type.__name__ in _SUPPORTED_SPACE_NAMES:
        raise UserError(
            f"{name} is a space of the old gym package, which only a single environment may use; "
            "port a multi-agent or vector environment to Gymnasium"
        )
    raise UserError(
        f"{name} is a {space_type.__name__} space, which is not supported; wrap the environment "
        "to use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple. The observations of "
        "`tfa-ppo` and `EnvironmentSource` may also be a Sequence or Graph"
    )


def make_action_converter(space: spaces.Space) -> Callable[[Any], Any]:
    """Returns a function that copies one action of the spec into the types of `space`."""
    if isinstance(space, spaces.Discrete):
        return int
    if isinstance(space, spaces.Dict):
        converters_by_key = {
            key: make_action_converter(subspace) for key, subspace in space.spaces.items()
        }
        return lambda action: {
            key: convert(action[key]) for key, convert in converters_by_key.items()
        }
    if isinstance(space, spaces.Tuple):
        converters = [make_action_converter(subspace) for subspace in space.spaces]
        return lambda action: tuple(
            convert(component) for convert, component in zip(converters, action, strict=True)
        )
    dtype = space.dtype
    if isinstance(space, spaces.Box) and dtype == np.float64:
        # A bound rounded to float32 can lie just outside the space: map it back to the bound.
        spec = convert_space_to_spec(space)
        return lambda action: np.where(
            action == spec.minimum,
            space.low,
            np.where(action == spec.maximum, space.high, action),
        )
    return lambda action: np.array(action, dtype)
