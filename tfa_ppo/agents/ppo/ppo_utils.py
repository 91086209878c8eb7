"""TF-Agents' utilities for code around a PPO agent. The agent itself uses none of them."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import Nest, NestOf, ValueNest
from tfa_ppo.distributions import ops
from tfa_ppo.distributions._conditional import Head
from tfa_ppo.errors import UserError
from tfa_ppo.specs import distribution_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import StepType
from tfa_ppo.trajectories.trajectory import from_transition
from tfa_ppo.typing import types

__all__ = [
    "distribution_from_spec",
    "get_distribution_params",
    "get_learning_rate",
    "get_metric_observers",
    "make_timestep_mask",
    "make_trajectory_mask",
    "nested_kl_divergence",
]


def make_trajectory_mask(batched_traj: types.Trajectory) -> tf.Tensor:
    """Returns a `[B, T]` mask that is 0.0 on boundary rows and invalid rows, and otherwise 1.0."""
    valid = batched_traj.policy_info.get("valid", True) if batched_traj.policy_info else True
    return tf.cast(tf.not_equal(batched_traj.step_type, StepType.LAST) & valid, tf.float32)


def make_timestep_mask(
    batched_next_time_step: types.TimeStep, allow_partial_episodes: bool = False
) -> tf.Tensor:
    """Returns a `[B, T]` mask that is 1.0 for the steps inside an episode.

    Args:
        batched_next_time_step: The time steps that the rows led to.
        allow_partial_episodes: Whether to include the steps after the last end of an episode.
    """
    step_type = batched_next_time_step.step_type
    mask = tf.not_equal(step_type, StepType.FIRST)
    if not allow_partial_episodes:
        is_last = tf.cast(tf.equal(step_type, StepType.LAST), tf.int32)
        mask &= tf.cumsum(is_last, axis=1, reverse=True) > 0
    return tf.cast(mask, tf.float32)


def get_distribution_params(
    nested_distribution: NestOf[Head], legacy_distribution_network: bool
) -> Any:
    """Returns the tensor parameters of each distribution by name.

    Args:
        nested_distribution: A nest of distributions.
        legacy_distribution_network: Whether to omit the parameters of inner distributions.
    """
    if not legacy_distribution_network:
        return ops.parameters(nested_distribution, 0)
    return tf.nest.map_structure(
        lambda head: {name: x for name, x in head.parameters.items() if tf.is_tensor(x)},
        nested_distribution,
    )


def distribution_from_spec(
    spec: Nest, new_distribution_params: ValueNest, legacy_distribution_network: bool
) -> Any:
    """Builds a nest of distributions from their parameters.

    Args:
        spec: The result of a network's `create_variables`, or in the legacy form a
            `DistributionNetwork`'s `output_spec`.
        new_distribution_params: The parameters, as in `dist_params`.
        legacy_distribution_network: Whether `spec` and the parameters have the legacy form.
    """
    if legacy_distribution_network:
        return distribution_spec.nested_distributions_from_specs(spec, new_distribution_params)
    examples = tf.nest.map_structure(lambda head: getattr(head, "example", None), spec)
    if any(example is None for example in tf.nest.flatten(examples)):
        raise UserError("spec must come from create_variables() of a tfa_ppo actor network.")
    return ops.with_parameters(examples, new_distribution_params)


def nested_kl_divergence(
    nested_from_distribution: NestOf[Head],
    nested_to_distribution: NestOf[Head],
    outer_dims: Sequence[int] = (),
) -> tf.Tensor:
    """Returns KL(from || to), summed over the nest and over all but the outer axes.

    Args:
        nested_from_distribution: A nest of distributions.
        nested_to_distribution: A nest of the same structure.
        outer_dims: The leading axes to keep, such as `(0, 1)`.
    """
    if list(outer_dims) != list(range(len(outer_dims))):
        raise UserError(f"outer_dims is {outer_dims}; only leading axes are supported, as (0, 1).")
    return ops.kl(nested_from_distribution, nested_to_distribution, len(outer_dims))


def get_metric_observers(metrics: Sequence[types.Observer]) -> list[Callable[..., object]]:
    """Wraps each metric in a function of `(time_step, action, next_time_step, policy_state)`."""

    def create_observer(metric: types.Observer) -> Callable[..., object]:
        def observe(
            time_step: types.TimeStep,
            action: ValueNest,
            next_time_step: types.TimeStep,
            policy_state: ValueNest,
        ) -> object:
            step = PolicyStep(action, policy_state, ())
            return metric(from_transition(time_step, step, next_time_step))

        return observe

    return [create_observer(metric) for metric in metrics]


def get_learning_rate(optimizer: types.Optimizer) -> types.Float:
    """Returns the current learning rate of a Keras 3, Keras 2 or `tf.compat.v1` optimizer."""
    rate: Any = getattr(optimizer, "learning_rate", private_api.get_v1_learning_rate(optimizer))
    if rate is None:
        raise UserError(f"A {type(optimizer).__name__} has no learning rate; pass an optimizer.")
    if hasattr(rate, "get_config"):  # Keras 2's legacy optimizers return the schedule.
        return rate(optimizer.iterations)
    return rate() if callable(rate) else rate
