"""Turns flat network outputs into the distribution over one leaf of the action spec."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tree
from tensorflow_probability.python.distributions import Distribution

from tfa_ppo._core import spec_checks
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import _categorical
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _inputs
from tfa_ppo.utils._batch_squash import get_dimensions


class CategoricalHead:
    """Reads `size` logits: one for each value of each element, element after element."""

    def __init__(self, spec: tf.TensorSpec) -> None:
        self.spec = spec
        self.size = int(_categorical.count_choices(spec).sum())

    def __call__(self, logits: tf.Tensor) -> Distribution:
        """Returns the categorical over `spec` for the flat `[outer..., size]` `logits`."""
        by_element = _categorical.reshape_by_element(logits, self.spec)
        return _categorical.create_for_spec(by_element, self.spec)


class GaussianHead(tf.Module):
    """Reads `size` means, and learns a standard deviation that does not depend on the state.

    Where both bounds are finite, the deviation is in units of half their distance. So are the
    means, counted from the center, if `scale_means` is set.
    """

    def __init__(self, spec: tf.TensorSpec, log_std_init: float, scale_means: bool) -> None:
        super().__init__()
        self.spec = spec
        self.size = spec.shape.num_elements()
        low, high = _inputs.get_bounds(spec)
        bounded = np.isfinite(low) & np.isfinite(high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self._centre = ((low + high) / 2).astype(np.float32)
        self._unit = np.where(high > low, (high - low) / 2, 1).astype(np.float32)
        self._scale_means = scale_means
        self.log_std = tf.Variable(np.full(spec.shape, log_std_init, np.float32), name="log_std")

    def __call__(self, means: tf.Tensor) -> Distribution:
        """Returns the `Normal` over `spec` for the flat `[outer..., size]` `means`."""
        if self.spec.shape.rank != 1:
            outer = [-1] if means.shape.rank == 2 else get_dimensions(means)[:-1]
            means = tf.reshape(means, [*outer, *self.spec.shape])
        scale = tf.exp(self.log_std)
        if np.any(self._unit != 1):
            scale *= self._unit
            means = means * self._unit if self._scale_means else means
        if self._scale_means and np.any(self._centre):
            means += self._centre
        dtype = self.spec.dtype
        return tfp.distributions.Normal(tf.cast(means, dtype), tf.cast(scale, dtype))


Head = CategoricalHead | GaussianHead


def create_heads(action_spec: SpecNest, log_std_init: float, *, scale_means: bool) -> list[Head]:
    """Returns a head for each leaf of `action_spec`, in `tf.nest` order.

    Args:
        action_spec: The action specs.
        log_std_init: The initial log standard deviation of float actions.
        scale_means: Whether means are in units of half the action's range, from its center.
    """
    get_head_sizes(action_spec)
    return [
        CategoricalHead(spec)
        if spec.dtype.is_integer
        else GaussianHead(spec, log_std_init, scale_means)
        for spec in tf.nest.flatten(action_spec)
    ]


def get_head_sizes(action_spec: SpecNest) -> list[int]:
    """Returns each head's input size; raises a `UserError` for an unsupported action spec."""
    fields = tree.flatten_with_path(action_spec)
    if not fields:
        raise UserError("The action spec is empty; PPO needs at least one action.")
    for path, spec in fields:
        if not (spec.dtype.is_integer or spec.dtype.is_floating) or not spec.shape.num_elements():
            raise UserError(
                f"PPO cannot choose {spec_checks.format_field_name('action', path)} "
                f"({spec.dtype.name}, "
                f"shape {spec.shape}); make it a bounded integer or a float, with a fixed shape."
            )
    return [
        CategoricalHead(spec).size if spec.dtype.is_integer else spec.shape.num_elements()
        for _, spec in fields
    ]
