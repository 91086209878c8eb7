"""Squashes values and Gaussians into the bounds of a spec."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability.python.distributions import Distribution

from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import ops
from tfa_ppo.distributions._params import (
    Params,
    get_parameters,
    make_from_parameters,
    merge_to_parameters_from_dict,
    parameters_to_dict,
)
from tfa_ppo.errors import UserError
from tfa_ppo.specs.distribution_spec import DistributionSpecV2
from tfa_ppo.utils import common, nest_utils

__all__ = [
    "DistributionSpecV2",
    "Params",
    "SquashToSpecNormal",
    "assert_specs_are_compatible",
    "get_parameters",
    "make_from_parameters",
    "merge_to_parameters_from_dict",
    "parameters_to_dict",
    "scale_distribution_to_spec",
    "tanh_squash_to_spec",
]

# tanh rounds to 1 in float32, and an action exactly on a bound has no finite pre-image.
_MAX_TANH = 1 - 1e-6


def tanh_squash_to_spec(inputs: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    """Maps any real `inputs` into the bounds of `spec`, with 0 at their center."""
    center, half_range = _get_center_and_half_range(spec)
    return tf.tanh(inputs) * half_range + center


def scale_distribution_to_spec(
    distribution: Distribution, spec: tf.TensorSpec
) -> "SquashToSpecNormal":
    """Returns the Gaussian `distribution` squashed into the bounds of `spec`."""
    return SquashToSpecNormal(distribution, spec)


def assert_specs_are_compatible(
    network_output_spec: SpecNest, spec: SpecNest, message_prefix: str
) -> None:
    """Raises unless a network's outputs, or the samples of its distributions, match `spec`.

    Args:
        network_output_spec: The result of `Network.create_variables`.
        spec: The expected nest of specs.
        message_prefix: The start of the error message.
    """
    actual, expected = (
        tf.nest.map_structure(lambda leaf: getattr(leaf, "event_spec", leaf), nest)
        for nest in (network_output_spec, spec)
    )
    nest_utils.assert_same_structure(actual, expected, message=message_prefix)
    pairs = zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True)
    if not all(
        actual_spec.is_compatible_with(expected_spec) for actual_spec, expected_spec in pairs
    ):
        raise UserError(f"{message_prefix}: {actual} vs. {expected}")


class SquashToSpecNormal(Distribution):
    """The distribution of `tanh_squash_to_spec(x, spec)`, where x is a diagonal Gaussian.

    `mode` and `mean` are both the image of the Gaussian's mean.
    """

    def __init__(
        self,
        distribution: Distribution,
        spec: tf.TensorSpec,
        validate_args: bool = False,
        name: str = "SquashToSpecNormal",
    ) -> None:
        gaussians = (tfp.distributions.Normal, tfp.distributions.MultivariateNormalDiag)
        if not isinstance(distribution, gaussians):
            raise UserError(
                f"{type(distribution).__name__} cannot be squashed; pass a Normal or a "
                "MultivariateNormalDiag."
            )
        self._center, self._half_range = _get_center_and_half_range(spec)
        self._distribution, self._spec = distribution, spec
        super().__init__(
            dtype=distribution.dtype,
            reparameterization_type=distribution.reparameterization_type,
            validate_args=validate_args,
            allow_nan_stats=True,
            parameters={
                "distribution": distribution,
                "spec": spec,
                "validate_args": validate_args,
                "name": name,
            },
            name=name,
        )

    @classmethod
    def _parameter_properties(
        cls, dtype: tf.DType, num_classes: int | None = None
    ) -> dict[str, Any]:
        return {"distribution": tfp.util.BatchedComponentProperties()}

    @property
    def input_distribution(self) -> Distribution:
        return self._distribution

    def sampled_entropy(self, seed: tf.Tensor) -> tf.Tensor:
        """Returns an unbiased estimate of the entropy from one sample with `seed`."""
        sampled_value = ops.sample(self._distribution, seed)
        return self._distribution.entropy() + self._compute_log_det_jacobian(sampled_value)

    def _event_shape(self) -> tf.TensorShape:
        return self._distribution.event_shape

    def _event_shape_tensor(self) -> tf.Tensor:
        return self._distribution.event_shape_tensor()

    def _sample_n(self, n: tf.Tensor, seed: tf.Tensor | None = None) -> tf.Tensor:
        return tanh_squash_to_spec(self._distribution.sample(n, seed), self._spec)

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        unit = (value - self._center) / self._half_range
        x = tf.atanh(tf.clip_by_value(unit, -_MAX_TANH, _MAX_TANH))
        return self._distribution.log_prob(x) - self._compute_log_det_jacobian(x)

    def _mode(self) -> tf.Tensor:
        return tanh_squash_to_spec(ops.mode(self._distribution), self._spec)

    def _mean(self) -> tf.Tensor:
        return self._mode()

    def _kl_divergence(self, other: Distribution) -> tf.Tensor:
        """Returns the KL divergence of the Gaussians, which an invertible map preserves."""
        if not isinstance(other, SquashToSpecNormal):
            raise NotImplementedError("The other distribution must be squashed too.")
        return self._distribution.kl_divergence(other.input_distribution)

    def _compute_log_det_jacobian(self, x: tf.Tensor) -> tf.Tensor:
        """Returns log(half_range * (1 - tanh(x)^2)), in a form that is stable for large x."""
        log_derivative = 2 * (math.log(2) - x - tf.nn.softplus(-2 * x)) + np.log(self._half_range)
        return tf.reduce_sum(log_derivative, -1) if self.event_shape.rank else log_derivative


def _get_center_and_half_range(spec: tf.TensorSpec) -> tuple[np.ndarray, np.ndarray]:
    """Returns the midpoint and half-width of the bounds of `spec`; raises if one is infinite."""
    bounds = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    if max(float(np.abs(bound).max()) for bound in bounds) >= 1e30:
        raise UserError(
            f"An action of shape {tuple(spec.shape)} has no finite bounds to squash into; bound "
            "its spec, or use NormalProjectionNetwork(spec, mean_transform=None)."
        )
    return common.spec_means_and_magnitudes(spec)
