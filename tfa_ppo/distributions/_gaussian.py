"""Elementwise formulas for diagonal Gaussians, with far fewer ops than TFP's general ones."""

import math

import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability.python.distributions import Distribution

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def is_diagonal(distribution: Distribution) -> bool:
    """Returns whether the functions of this module support `distribution`."""
    if type(distribution) is tfp.distributions.MultivariateNormalDiag:
        return all(distribution.parameters[name] is not None for name in ("loc", "scale_diag"))
    return type(distribution) is tfp.distributions.Normal


def get_loc_and_scale(distribution: Distribution) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `loc` in the shape of a sample, and a `scale` that broadcasts to it."""
    arguments = distribution.parameters
    loc = tf.convert_to_tensor(arguments["loc"], distribution.dtype)
    scale = tf.convert_to_tensor(
        arguments.get("scale", arguments.get("scale_diag")), distribution.dtype
    )
    if loc.shape.as_list() != tf.broadcast_static_shape(loc.shape, scale.shape).as_list():
        loc += tf.zeros_like(scale)
    return loc, scale


def log_prob(distribution: Distribution, action: tf.Tensor) -> tf.Tensor:
    loc, scale = get_loc_and_scale(distribution)
    standardized = (tf.cast(action, loc.dtype) - loc) / scale
    return -0.5 * tf.square(standardized) - (tf.math.log(scale) + _HALF_LOG_TWO_PI)


def entropy(distribution: Distribution) -> tf.Tensor:
    loc, scale = get_loc_and_scale(distribution)
    return tf.math.log(scale) + (0.5 + _HALF_LOG_TWO_PI) + tf.zeros_like(loc)


def kl(old: Distribution, new: Distribution) -> tf.Tensor:
    """Returns KL(`old` || `new`) for each element."""
    (old_loc, old_scale), (new_loc, new_scale) = get_loc_and_scale(old), get_loc_and_scale(new)
    log_ratio = tf.math.log(old_scale) - tf.math.log(new_scale)
    shift = (old_loc - new_loc) / new_scale
    return 0.5 * (tf.square(shift) + tf.math.expm1(2 * log_ratio)) - log_ratio


def sample(distribution: Distribution, seed: tf.Tensor) -> tf.Tensor:
    loc, scale = get_loc_and_scale(distribution)
    return loc + scale * tf.random.stateless_normal(tf.shape(loc), seed, dtype=loc.dtype)


def mode(distribution: Distribution) -> tf.Tensor:
    return get_loc_and_scale(distribution)[0]
