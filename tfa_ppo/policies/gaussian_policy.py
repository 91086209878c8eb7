"""Exploration by independent Gaussian noise."""

import tensorflow as tf

from tfa_ppo._core.nests import ValueNest
from tfa_ppo.policies import _exploring
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Float, Seed

__all__ = ["GaussianPolicy"]


class GaussianPolicy(_exploring.ExploringPolicy):
    """Adds Gaussian noise to the float actions of `wrapped_policy`.

    Args:
        wrapped_policy: A policy with only float actions.
        scale: The standard deviation of the noise.
        clip: Whether to clip the result to the action spec.
        name: The module's name.
    """

    def __init__(
        self,
        wrapped_policy: TFPolicy,
        scale: Float = 1.0,
        clip: bool = True,
        name: str | None = None,
    ) -> None:
        _exploring.validate_float_actions(wrapped_policy, "Gaussian noise")
        super().__init__(wrapped_policy, scale, clip, name)
        self._scale = scale

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        step = self.wrapped_policy.action(time_step, policy_state, seed)
        actions = tf.nest.flatten(step.action)
        seeds = tf.random.split(self._get_stateless_seed(seed), len(actions))
        noisy_actions = [
            action
            + tf.cast(
                self._scale * tf.random.stateless_normal(tf.shape(action), seeds[index]),
                action.dtype,
            )
            for index, action in enumerate(actions)
        ]
        return step._replace(action=tf.nest.pack_sequence_as(step.action, noisy_actions))
