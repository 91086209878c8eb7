"""A policy that always takes the same action."""

import tensorflow as tf

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.policies.greedy_policy import DeterministicWithLogProb
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep, set_log_probability
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed
from tfa_ppo.utils import common, nest_utils

__all__ = ["FixedPolicy"]


class FixedPolicy(TFPolicy):
    """Returns `actions` and `policy_info`, which have no batch dimension, for every row."""

    def __init__(
        self,
        actions: ValueNest,
        time_step_spec: TimeStep,
        action_spec: SpecNest,
        emit_log_probability: bool = True,
        policy_info: ValueNest = (),
        info_spec: SpecNest = (),
        name: str | None = None,
    ) -> None:
        super().__init__(
            time_step_spec,
            action_spec,
            info_spec=info_spec,
            clip=False,
            emit_log_probability=emit_log_probability,
            name=name,
            seed=0,
        )
        self._actions = nest_utils.map_structure_up_to(
            self.action_spec,
            lambda spec, value: common.create_variable("action", value, None, spec.dtype),
            self.action_spec,
            actions,
        )
        if emit_log_probability:
            zeros = tf.nest.map_structure(lambda _: 0.0, self.action_spec)
            policy_info = set_log_probability(policy_info, zeros)
        self._info = tf.nest.flatten(policy_info)

    def _variables(self) -> list[tf.Variable]:
        return tf.nest.flatten(self._actions)

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        outer_shape = nest_utils.get_outer_shape(time_step, self.time_step_spec)
        leaves = [
            common.replicate(tf.identity(x), outer_shape) for x in (*self._variables(), *self._info)
        ]
        action, info = tf.nest.pack_sequence_as((self.action_spec, self.info_spec), leaves)
        return PolicyStep(action, policy_state, info)

    def _distribution(self, time_step: TimeStep, policy_state: ValueNest) -> PolicyStep:
        step = self._action(time_step, policy_state)
        return step._replace(action=tf.nest.map_structure(DeterministicWithLogProb, step.action))
