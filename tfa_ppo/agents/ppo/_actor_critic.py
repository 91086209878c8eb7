"""Runs the normalizer, both networks and the action mask, for inference and for training."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core import private_api, tracing
from tfa_ppo._core.nests import Nest, NestOf, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import masks
from tfa_ppo.distributions._conditional import Head
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _keras_rules
from tfa_ppo.networks._calling import call_network
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Network, Splitter
from tfa_ppo.utils.tensor_normalizer import TensorNormalizer

# The keys of the policy's state.
ACTOR_STATE, VALUE_STATE = "actor_network_state", "value_network_state"


class Prediction(NamedTuple):
    """The networks' outputs for a batch of time steps."""

    distributions: NestOf[Head]  # With illegal actions masked out.
    values: tf.Tensor | None
    state: Nest


class ActorCritic:
    """Runs an actor and a critic on raw observations.

    It is not trackable: checkpoints reach the variables through the policies and the agent.

    Args:
        actor: A network from observations to distributions.
        critic: A network from observations to values. If it has the actor's `trunk`, the trunk runs
            once for both.
        normalizer: Applied before both networks, unless None.
        splitter: Splits an observation into the networks' input and an action mask, unless None.
        action_spec: A nest of bounded specs.
    """

    def __init__(
        self,
        actor: Network,
        critic: Network,
        normalizer: TensorNormalizer | None,
        splitter: Splitter | None,
        action_spec: SpecNest,
    ) -> None:
        for role, network in (("actor", actor), ("value", critic)):
            if not (hasattr(network, "create_variables") and hasattr(network, "state_spec")):
                raise TypeError(
                    f"The {role} network is a {type(network).__name__}; pass a Network, such "
                    "as one from tfa_ppo.networks."
                )
        _keras_rules.validate_layers(actor, critic)
        self.actor, self.critic = actor, critic
        self._normalizer, self._splitter = normalizer, splitter
        self._action_spec = tensor_spec.from_spec(action_spec)
        trunk = getattr(actor, "trunk", None)
        self.shares_trunk = trunk is not None and trunk is getattr(critic, "trunk", None)

    @property
    def state_spec(self) -> Nest:
        """The spec of both networks' recurrent state; empty if neither is recurrent."""
        critic = () if self.shares_trunk else self.critic.state_spec
        return drop_empty_states({ACTOR_STATE: self.actor.state_spec, VALUE_STATE: critic})

    def actor_uses_training_argument(self, time_step: TimeStep) -> bool:
        """Returns whether `training=True` can change the actor's output, as with dropout."""
        if not _keras_rules.may_use_training_argument(self.actor):
            return False
        if tf.executing_eagerly():  # One more call costs less than two traces.
            return True

        def list_operations(training: bool) -> list[tuple[str, bytes]]:
            def run_actor(example: TimeStep) -> None:
                with _keras_rules.record_losses(self.actor):
                    self.predict(example, (), with_values=False, training=training)

            return _list_operations(tracing.make_tf_function(run_actor).get_concrete_function(spec))

        spec = tf.nest.map_structure(
            lambda x: tf.TensorSpec(x.shape, x.dtype), time_step._replace(reward=(), discount=())
        )
        with tf.init_scope(), private_api.suspend_strategy():
            return list_operations(True) != list_operations(False)

    def predict(
        self, time_step: TimeStep, state: ValueNest, *, with_values: bool, training: bool = False
    ) -> Prediction:
        """Returns the action distributions, the values and the next state.

        Args:
            time_step: `[B]` or `[B, T]` time steps.
            state: The policy's `[B]` state before them. Empty means zeros.
            with_values: Whether the critic runs. If not, the values are None.
            training: The `training` argument of the networks.
        """
        step_type = tf.convert_to_tensor(time_step.step_type)
        inputs, mask = self._get_inputs_and_mask(time_step.observation)
        next_state: dict[str, Nest] = {}

        def run_network(network: NetworkLike, key: str) -> Nest:
            initial_state = _get_state_or_zeros(network, _get_network_state(state, key), step_type)
            output, next_state[key] = call_network(
                network, inputs, step_type, initial_state, training
            )
            return output

        values = None
        if self.shares_trunk:
            features = run_network(self.actor.trunk, ACTOR_STATE)
            distributions = self.actor.head(features, training=training)
            if with_values:
                values = _squeeze_values(self.critic.head(features, training=training), step_type)
        else:
            distributions = run_network(self.actor, ACTOR_STATE)
            if with_values:
                values = _squeeze_values(run_network(self.critic, VALUE_STATE), step_type)
        if mask is not None:
            distributions = masks.apply(
                distributions, mask, self._action_spec, step_type.shape.rank
            )
        return Prediction(distributions, values, drop_empty_states(next_state))

    def run_critic(
        self, observation: ValueNest, step_type: tf.Tensor, value_state: ValueNest, training: bool
    ) -> tuple[tf.Tensor, ValueNest]:
        """Returns the values of raw observations, and the critic's state after `value_state`."""
        initial_state = _get_state_or_zeros(self.critic, value_state, step_type)
        inputs = self._get_inputs_and_mask(observation)[0]
        values, next_state = call_network(self.critic, inputs, step_type, initial_state, training)
        return _squeeze_values(values, step_type), next_state

    def get_critic_state(self, policy_state: ValueNest) -> ValueNest:
        """Returns the entry of `policy_state` that the critic reads."""
        return _get_network_state(policy_state, ACTOR_STATE if self.shares_trunk else VALUE_STATE)

    def _get_inputs_and_mask(self, observation: ValueNest) -> tuple[ValueNest, ValueNest]:
        """Returns the networks' normalized input, and the action mask of the raw `observation`."""
        mask = self._splitter(observation)[1] if self._splitter else None
        if self._normalizer is not None:
            observation = self._normalizer.normalize(observation)
        return (self._splitter(observation)[0] if self._splitter else observation), mask


def drop_empty_states(state: dict[str, Nest]) -> Nest:
    """Returns `state` without the entries of non-recurrent networks, or `()` if none is left."""
    return {
        key: network_state for key, network_state in state.items() if tf.nest.flatten(network_state)
    } or ()


def _list_operations(trace: tf.types.experimental.ConcreteFunction) -> list[tuple[str, bytes]]:
    """Returns the type of each op in `trace` and its subgraphs, with each constant's value."""
    graph = trace.graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return sorted(
        (node.op, node.attr["value"].SerializeToString() if node.op == "Const" else b"")
        for body in bodies
        for node in body
    )


def _get_network_state(policy_state: Nest, key: str) -> ValueNest:
    return policy_state.get(key, ()) if policy_state else ()


def _get_state_or_zeros(network: NetworkLike, state: ValueNest, step_type: tf.Tensor) -> ValueNest:
    """Returns `state` unless it is empty; else zeros for the batch, or `()` if not recurrent."""
    if state is not None and tf.nest.flatten(state):
        return state
    if not tf.nest.flatten(network.state_spec):
        return ()
    return tensor_spec.zero_spec_nest(network.state_spec, tf.shape(step_type)[:1])


def _squeeze_values(values: tf.Tensor, step_type: tf.Tensor | None) -> tf.Tensor:
    """Returns one float32 per element of `step_type`, dropping the axis of a final `Dense(1)`.

    Raises:
        UserError: If `values` has several numbers per observation.
    """
    values = tf.cast(values, tf.float32)
    rank = len(values.shape)
    if step_type is None or rank <= np.ndim(step_type):
        return values
    if rank > np.ndim(step_type) + 1 or values.shape[-1] != 1:
        raise UserError(
            f"The value network returns shape {tuple(values.shape[np.ndim(step_type) :])} for each "
            "observation; it must return one number: end it with Dense(1)."
        )
    return tf.squeeze(values, -1)
