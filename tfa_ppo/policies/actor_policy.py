"""The policy of an actor network."""

import functools

import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.networks import _inputs
from tfa_ppo.networks._calling import call_network
from tfa_ppo.policies import _network_specs
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Network, Splitter
from tfa_ppo.utils.tensor_normalizer import TensorNormalizer

__all__ = ["ActorPolicy"]


class ActorPolicy(TFPolicy):
    """Samples the distributions that `actor_network` returns, or uses its tensors as actions.

    `observation_normalizer` is applied to the network's input, and `training` is passed to the
    network, as is the mask if there is a splitter. The other arguments are `TFPolicy`'s.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: SpecNest,
        actor_network: Network,
        policy_state_spec: SpecNest = (),
        info_spec: SpecNest = (),
        observation_normalizer: TensorNormalizer | None = None,
        clip: bool = True,
        training: bool = False,
        observation_and_action_constraint_splitter: Splitter | None = None,
        name: str | None = None,
    ) -> None:
        _network_specs.validate_network(actor_network, "actor_network")
        splitter = observation_and_action_constraint_splitter
        super().__init__(
            time_step_spec,
            action_spec,
            policy_state_spec or actor_network.state_spec,
            info_spec,
            clip,
            observation_and_action_constraint_splitter=splitter,
            name=name,
        )
        heads = tf.nest.flatten(self.action_spec)
        if splitter is not None and (len(heads) > 1 or not heads[0].dtype.is_integer):
            raise NotImplementedError(f"Only one integer action can be masked, not {action_spec}.")
        self._actor_network = actor_network
        self._observation_normalizer = observation_normalizer
        self._training = training
        inputs = _network_specs.get_input_spec(self.time_step_spec.observation, splitter)
        actor_network.create_variables(inputs)
        with tf.init_scope():
            example, state = (
                _inputs.create_example_batch(inputs, 1),
                actor_network.get_initial_state(1),
            )
            outputs, _ = call_network(actor_network, example, tf.zeros([1], tf.int32), state, False)
            _network_specs.validate_actions(_to_distributions(outputs), self.action_spec)

    @property
    def observation_normalizer(self) -> TensorNormalizer | None:
        return self._observation_normalizer

    def _apply_actor_network(
        self,
        observation: ValueNest,
        step_type: tf.Tensor,
        policy_state: ValueNest,
        mask: ValueNest = None,
    ) -> tuple[Nest, Nest]:
        """Normalizes `observation`, and returns the actor's output and next state under `mask`."""
        if self._observation_normalizer is not None:
            observation = self._observation_normalizer.normalize(observation)
        network = self._actor_network
        if mask is not None:
            network = functools.partial(network, mask=mask)
        return call_network(network, observation, step_type, policy_state, self._training)

    def _distribution(self, time_step: TimeStep, policy_state: ValueNest) -> PolicyStep:
        inputs, mask = time_step.observation, None
        if self._splitter is not None:
            inputs, mask = self._splitter(inputs)
        outputs, state = self._apply_actor_network(inputs, time_step.step_type, policy_state, mask)
        return PolicyStep(_to_distributions(outputs), state)


def _to_distributions(outputs: ValueNest) -> Nest:
    """Returns `outputs` with each tensor wrapped in a `Deterministic` distribution."""
    return tf.nest.map_structure(
        lambda head: tfp.distributions.Deterministic(head) if tf.is_tensor(head) else head, outputs
    )
