"""A moving average of another policy's actions."""

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed

__all__ = ["TemporalActionSmoothing"]


class TemporalActionSmoothing(TFPolicy):
    """Takes `c * previous + (1 - c) * policy's action`, where `c` is `smoothing_coefficient`.

    The state is `(policy's state, previous action)`, and an episode starts from zeros.
    """

    def __init__(
        self, policy: TFPolicy, smoothing_coefficient: float, name: str | None = None
    ) -> None:
        state_spec = (policy.policy_state_spec, policy.action_spec)
        super().__init__(
            policy.time_step_spec,
            policy.action_spec,
            state_spec,
            policy.info_spec,
            name=name,
            seed=0,
        )
        self._wrapped_policy = policy
        self._coefficient = smoothing_coefficient

    @property
    def wrapped_policy(self) -> TFPolicy:
        return self._wrapped_policy

    def _variables(self) -> list[tf.Variable]:
        return self._wrapped_policy.variables()

    def _get_initial_state(self, batch_size: int | tf.Tensor | None) -> ValueNest:
        outer_shape = [] if batch_size is None else [batch_size]
        zeros = tensor_spec.zero_spec_nest(self.action_spec, outer_shape)
        return self._wrapped_policy.get_initial_state(batch_size), zeros

    def _action(
        self, time_step: TimeStep, policy_state: Nest, seed: Seed | None = None
    ) -> PolicyStep:
        state, previous_action = policy_state
        step = self._wrapped_policy.action(time_step, state, seed)
        action = tf.nest.map_structure(
            lambda old, new: self._coefficient * old + (1 - self._coefficient) * new,
            previous_action,
            step.action,
        )
        return PolicyStep(action, (step.state, action), step.info)
