"""Exploration by temporally correlated (Ornstein-Uhlenbeck) noise."""

import tensorflow as tf

from tfa_ppo._core.nests import ValueNest
from tfa_ppo.policies import _exploring
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed
from tfa_ppo.utils import common

__all__ = ["OUNoisePolicy"]


class OUNoisePolicy(_exploring.ExploringPolicy):
    """Adds `common.OUProcess` noise to float actions. All rows of a batch get the same noise.

    Args:
        wrapped_policy: A policy with only float actions.
        ou_stddev: The standard deviation of each step's Gaussian increment.
        ou_damping: The fraction by which the noise decays toward zero in each step.
        clip: Whether to clip the result to the action spec.
        name: The module's name.
    """

    def __init__(
        self,
        wrapped_policy: TFPolicy,
        ou_stddev: float = 1.0,
        ou_damping: float = 1.0,
        clip: bool = True,
        name: str | None = None,
    ) -> None:
        _exploring.validate_float_actions(wrapped_policy, "Ornstein-Uhlenbeck noise")
        super().__init__(wrapped_policy, ou_stddev, clip, name)
        self.calls_user_code = True  # The noise is state that only its op updates.
        self._noises = [
            common.OUProcess(tf.zeros(spec.shape, spec.dtype), ou_damping, ou_stddev)
            for spec in tf.nest.flatten(self.action_spec)
        ]

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        step = self.wrapped_policy.action(time_step, policy_state, seed)
        pairs = zip(tf.nest.flatten(step.action), self._noises, strict=True)
        noisy = [action + noise() for action, noise in pairs]
        return step._replace(action=tf.nest.pack_sequence_as(step.action, noisy))
