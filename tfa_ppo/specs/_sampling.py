"""Uniform sampling within a spec's bounds, for arrays and for tensors.

The public `sample_spec_nest` functions call these. Only the tensor functions import TensorFlow.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfa_ppo._core import spec_checks
from tfa_ppo._core.spec_checks import BoundedSpec, Spec

if TYPE_CHECKING:
    import tensorflow as tf

Generator = np.random.Generator | np.random.RandomState
Bounds = tuple[np.ndarray, np.ndarray]

# Environments use bounds of at least this magnitude to mean "unbounded".
_UNBOUNDED_FLOAT, _UNBOUNDED_INTEGER = 1e30, 2**31 - 2


def sample_array(spec: BoundedSpec, rng: Generator) -> np.ndarray:
    """Samples an array uniformly within the bounds of `spec`."""
    dtype = spec_checks.to_numpy_dtype(spec.dtype)
    if spec_checks.is_floating(dtype):
        fraction = rng.uniform(size=spec.shape)
        # A weighted mean cannot overflow, whereas `maximum - minimum` can.
        samples = (1 - fraction) * spec.minimum + fraction * spec.maximum
        return np.asarray(np.clip(samples, spec.minimum, spec.maximum), dtype)
    if not isinstance(rng, np.random.Generator):
        # Only a Generator can include the upper limit of a 64-bit dtype.
        rng = np.random.default_rng(rng.randint(2**31, size=4))
    return np.asarray(rng.integers(spec.minimum, spec.maximum, spec.shape, dtype, endpoint=True))


def sample_tensor(
    spec: BoundedSpec,
    outer_dims: "Sequence[int] | tf.Tensor | None",
    uniform: "Callable[..., tf.Tensor]",
) -> "tf.Tensor":
    """Samples a tensor of shape `outer_dims + spec.shape` uniformly within the bounds of `spec`.

    Args:
        spec: A bounded spec.
        outer_dims: The leading dimensions, or None.
        uniform: `tf.random.uniform` or `tf.random.stateless_uniform`, with its seed bound.
    """
    import tensorflow as tf

    low, high = spec.minimum.astype(np.float64), spec.maximum.astype(np.float64)
    fraction = uniform(get_full_shape(outer_dims, spec), dtype=tf.float64)
    if spec_checks.is_floating(spec_checks.to_numpy_dtype(spec.dtype)):
        samples = (1 - fraction) * low + fraction * high
    else:
        samples = low + tf.floor(fraction * (high - low + 1))
    return tf.cast(tf.clip_by_value(samples, low, high), spec.dtype)


def get_full_shape(
    outer_dims: "Sequence[int] | tf.Tensor | None", spec: Spec
) -> "list | tf.Tensor":
    """Returns `outer_dims + spec.shape`, as a tensor if `outer_dims` is one."""
    import tensorflow as tf

    if outer_dims is None:
        return list(spec.shape)
    if tf.is_tensor(outer_dims):
        outer_shape = tf.reshape(tf.cast(outer_dims, tf.int32), [-1])
        return tf.concat([outer_shape, tf.constant(list(spec.shape), tf.int32)], 0)
    return [*outer_dims, *spec.shape]


def limit_open_bounds(spec: BoundedSpec, radius: float) -> Bounds:
    """Returns the bounds of `spec`, with a finite replacement for each unbounded side.

    The replacement lies at distance `radius` from the allowed value that is nearest to 0.
    """
    dtype = spec_checks.to_numpy_dtype(spec.dtype)
    threshold: float = _UNBOUNDED_INTEGER
    if spec_checks.is_floating(dtype):
        threshold = min(_UNBOUNDED_FLOAT, float(spec_checks.get_dtype_limits(dtype)[1]))
    low, high = spec.minimum.astype(np.float64), spec.maximum.astype(np.float64)
    center = np.clip(0, low, high)
    return (
        np.where(low <= -threshold, np.maximum(center - radius, low), low),
        np.where(high >= threshold, np.minimum(center + radius, high), high),
    )
