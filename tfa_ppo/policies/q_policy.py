"""The policy of a Q-network."""

import tensorflow as tf

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import _categorical, masks
from tfa_ppo.errors import UserError
from tfa_ppo.networks._calling import call_network
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.policies import _network_specs
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Splitter

__all__ = ["QPolicy"]


class QPolicy(TFPolicy):
    """Samples a softmax of the legal actions' Q-values. Wrap it in `GreedyPolicy` for the argmax.

    Args:
        time_step_spec: A `TimeStep` of specs.
        action_spec: One bounded integer spec.
        q_network: Maps an observation to one value for each action.
        emit_log_probability: Whether `info` includes the action's `log_probability`.
        observation_and_action_constraint_splitter: Splits an observation into the network's input
            and a mask of legal actions.
        validate_action_spec_and_network: If False, the action may have any shape and minimum, and
            the network returns `[..., *action shape, choices]`.
        name: The module's name.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: SpecNest,
        q_network: NetworkLike,
        emit_log_probability: bool = False,
        observation_and_action_constraint_splitter: Splitter | None = None,
        validate_action_spec_and_network: bool = True,
        name: str | None = None,
    ) -> None:
        _network_specs.validate_network(q_network, "q_network")
        splitter = observation_and_action_constraint_splitter
        super().__init__(
            time_step_spec,
            action_spec,
            q_network.state_spec,
            clip=False,
            emit_log_probability=emit_log_probability,
            observation_and_action_constraint_splitter=splitter,
            name=name,
        )
        if len(tf.nest.flatten(self.action_spec)) != 1:
            raise UserError(f"Only scalar actions have Q-values, not {action_spec}; pass one spec.")
        network_spec = getattr(q_network, "action_spec", None)
        if network_spec and not self.action_spec.is_compatible_with(
            tensor_spec.from_spec(network_spec)
        ):
            raise UserError(
                f"action_spec must be compatible with q_network.action_spec, {network_spec}, "
                f"and is {action_spec}."
            )
        if validate_action_spec_and_network:
            inputs = _network_specs.get_input_spec(self.time_step_spec.observation, splitter)
            action_count = _network_specs.count_actions(self.action_spec)
            _network_specs.validate_q_values(
                q_network.create_variables(inputs), action_count, "q_network"
            )
        self._q_network = q_network

    def _distribution(self, time_step: TimeStep, policy_state: ValueNest) -> PolicyStep:
        inputs, mask = time_step.observation, None
        if self._splitter is not None:
            inputs, mask = self._splitter(inputs)
        step_type, spec = time_step.step_type, self.action_spec
        values, state = call_network(self._q_network, inputs, step_type, policy_state, False)
        categorical = _categorical.create_for_spec(values, tf.nest.flatten(spec)[0])
        distribution = tf.nest.pack_sequence_as(spec, [categorical])
        if mask is not None:
            distribution = masks.apply(distribution, mask, spec, step_type.shape.rank)
        return PolicyStep(distribution, state)
