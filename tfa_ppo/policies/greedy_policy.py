"""A policy that takes the most likely action of another."""

import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo._core.nests import ValueNest
from tfa_ppo.distributions import ops
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep, set_log_probability
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed

__all__ = ["DeterministicWithLogProb", "GreedyPolicy"]


class DeterministicWithLogProb(tfp.distributions.Deterministic):
    """A point mass whose log-probability is a float even where its value is an integer."""

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.log(tf.cast(self.prob(x), tf.float32))


class GreedyPolicy(TFPolicy):
    """Takes the mode of `policy`'s distribution, clipped to the action spec."""

    def __init__(self, policy: TFPolicy, name: str | None = None) -> None:
        super().__init__(
            policy.time_step_spec,
            policy.action_spec,
            policy.policy_state_spec,
            policy.info_spec,
            emit_log_probability=policy.emit_log_probability,
            observation_and_action_constraint_splitter=getattr(
                policy, "observation_and_action_constraint_splitter", None
            ),
            automatic_state_reset=False,  # The wrapped policy resets it.
            name=name,
            seed=0,
        )
        self._wrapped_policy = policy

    @property
    def wrapped_policy(self) -> TFPolicy:
        return self._wrapped_policy

    def _variables(self) -> list[tf.Variable]:
        return self._wrapped_policy.variables()

    def _get_initial_state(self, batch_size: int | tf.Tensor | None) -> ValueNest:
        return self._wrapped_policy.get_initial_state(batch_size)

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        step = self._wrapped_policy.distribution(time_step, policy_state)
        info = step.info
        if self.emit_log_probability:  # The wrapped policy's zeros lack the batch dimension.
            zeros = tf.zeros(tf.shape(time_step.step_type))
            log_probabilities = tf.nest.map_structure(lambda _: zeros, self.action_spec)
            info = set_log_probability(info, log_probabilities)
        return PolicyStep(ops.mode(step.action), step.state, info)

    def _distribution(self, time_step: TimeStep, policy_state: ValueNest) -> PolicyStep:
        step = self._action(time_step, policy_state)
        distributions = tf.nest.map_structure(tfp.distributions.Deterministic, step.action)
        return step._replace(action=distributions)
