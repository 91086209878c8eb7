"""Clips continuous actions to their spec's bounds, for arrays and for tensors."""

import functools
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest

_LeafFunction = Callable[[npt.ArrayLike], np.ndarray]


def make_array_clipper(
    action_spec: SpecNest, *, integers: bool = False
) -> Callable[[ValueNest], ValueNest]:
    """Returns a function that copies an action and clips its continuous leaves to their bounds.

    Args:
        action_spec: The specs that define the bounds and dtypes.
        integers: Whether to clip bounded integer leaves too.
    """
    return _make_nest_function(action_spec, lambda spec: _make_leaf_clipper(spec, integers))


def make_array_copier(action_spec: SpecNest) -> Callable[[ValueNest], ValueNest]:
    """Returns a function that copies an action and casts it to its spec's dtypes, unclipped."""
    return _make_nest_function(action_spec, _make_leaf_copier)


def clip_tensors(action: ValueNest, action_spec: SpecNest) -> ValueNest:
    """Clips the continuous tensors in the nest `action` to the bounds in `action_spec`."""
    import tensorflow as tf

    def clip_leaf(leaf: tf.Tensor, spec: Nest) -> tf.Tensor:
        if not is_bounded_continuous(spec):
            return leaf
        return tf.maximum(tf.minimum(leaf, spec.maximum), spec.minimum)

    return tf.nest.map_structure(clip_leaf, action, action_spec, check_types=False)


def is_bounded_continuous(spec: Nest) -> bool:
    """Whether the leaf `spec` is continuous and bounded."""
    return hasattr(spec, "minimum") and spec_checks.to_numpy_dtype(spec.dtype).kind not in "biuOSU"


def _make_nest_function(
    spec: SpecNest, factory: Callable[[Nest], _LeafFunction]
) -> Callable[[Nest], Nest]:
    """Returns a function of a nest that applies `factory(leaf_spec)` to each leaf of `spec`."""
    layout = Layout(spec)
    functions = [factory(leaf) for leaf in layout.leaves]
    if layout.paths == [()]:
        return functions[0]
    return lambda action: layout.pack(
        [function(leaf) for function, leaf in zip(functions, layout.flatten(action), strict=True)]
    )


def _make_leaf_copier(spec: spec_checks.Spec) -> _LeafFunction:
    return functools.partial(np.array, dtype=spec_checks.to_numpy_dtype(spec.dtype))


def _make_leaf_clipper(spec: Nest, clip_integers: bool) -> _LeafFunction:
    """Returns a function that copies a value to the dtype of `spec`, clipped to any bounds.

    Integer values are clipped only if `clip_integers` is set.
    """
    dtype = spec_checks.to_numpy_dtype(spec.dtype)
    if is_bounded_continuous(spec):
        low, high = spec.minimum, spec.maximum
        return lambda action: np.minimum(np.maximum(np.asarray(action, dtype), low), high)
    if clip_integers and hasattr(spec, "minimum"):  # Before the cast, which could wrap around.
        return lambda action: np.array(np.clip(action, spec.minimum, spec.maximum), dtype)
    return _make_leaf_copier(spec)
