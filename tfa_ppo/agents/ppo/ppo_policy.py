"""The policy that PPO trains: a normalizer, an actor, a critic and an action mask."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo._core import model_variables
from tfa_ppo._core.nests import Nest, NestOf, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.tracing import infer_output_specs, is_library_code
from tfa_ppo.agents.ppo._actor_critic import VALUE_STATE, ActorCritic, drop_empty_states
from tfa_ppo.agents.ppo._normalizers import ObservationNormalizer
from tfa_ppo.distributions import _categorical, _gaussian, masks, ops
from tfa_ppo.distributions._conditional import Conditional, Head
from tfa_ppo.errors import UserError
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.typing import types
from tfa_ppo.utils.tensor_normalizer import TensorNormalizer

__all__ = ["PPOPolicy"]

_NOISE_STATE = "noise"  # The key of the state that holds the last noise of each continuous action.


class PPOPolicy(TFPolicy):
    """Samples from an actor network, and records what PPO needs to train on the sample.

    When collecting, `info` is a dict. It has `dist_params` (or `log_probability`), the
    `value_prediction` unless the agent computes it, and, if a network is recurrent, the
    `policy_state` that the step started from.

    Args:
        time_step_spec: A `TimeStep` of specs.
        action_spec: A nest of bounded specs.
        actor_network: Maps observations to a nest of distributions.
        value_network: Maps observations to values.
        observation_normalizer: Applied before both networks.
        clip: Whether actions are clipped to their spec. PPO must train on unclipped ones.
        collect: Whether `info` is filled.
        compute_value_and_advantage_in_train: If true, `info` has no value prediction.
        observation_and_action_constraint_splitter: Splits an observation into the networks'
            input and a mask of legal actions.
        store_dist_params: If false, `info` holds the action's log-probability in place of the
            distribution's parameters. That is smaller, and enough without a KL penalty.
        seed: The seed of action sampling.
        noise_correlation: The correlation between the noise of a continuous action and that of
            the step before, from 0 up to 1. Each action still has the actor's distribution.
    """

    def __init__(
        self,
        time_step_spec: types.TimeStep,
        action_spec: SpecNest,
        actor_network: NetworkLike,
        value_network: NetworkLike,
        observation_normalizer: TensorNormalizer | None = None,
        clip: bool = True,
        collect: bool = True,
        compute_value_and_advantage_in_train: bool = False,
        *,
        observation_and_action_constraint_splitter: types.Splitter | None = None,
        store_dist_params: bool = True,
        seed: int | None = None,
        noise_correlation: float = 0.0,
    ) -> None:
        splitter = observation_and_action_constraint_splitter
        self._networks = ActorCritic(
            actor_network, value_network, observation_normalizer, splitter, action_spec
        )
        state_spec = dict(self._networks.state_spec)
        if not collect:
            state_spec.pop(VALUE_STATE, None)
        if noise_correlation:
            state_spec[_NOISE_STATE] = _create_noise_spec(noise_correlation, action_spec)
        super().__init__(
            time_step_spec,
            action_spec,
            drop_empty_states(state_spec),
            clip=clip,
            observation_and_action_constraint_splitter=splitter,
            automatic_state_reset=False,  # Networks restart their own state, also in sequences.
            name="collect_policy" if collect else "sampling_policy",
            seed=seed,
        )
        self._actor_network = actor_network
        self._value_network = value_network
        self._observation_normalizer = observation_normalizer
        self._collect = collect
        self._noise_correlation = noise_correlation
        self._stores_value = collect and not compute_value_and_advantage_in_train
        self._stores_dist_params = store_dist_params
        self._build()

    def _build(self) -> None:
        """Creates the networks' variables and infers `info_spec`, by tracing one step."""
        spec = self.time_step_spec.observation
        if isinstance(self._observation_normalizer, ObservationNormalizer):
            spec = self._observation_normalizer.output_spec
        if self._splitter is not None:
            spec, mask_spec = infer_output_specs(self._splitter, spec)
            masks.check_mask_spec(mask_spec, self.action_spec)
        self._actor_network.create_variables(spec)
        self._value_network.create_variables(spec)
        if not self._collect:
            return

        def compute_info(time_step: types.TimeStep) -> ValueNest:
            state = self.get_initial_state(time_step.step_type.shape[0])
            step = self._distribution(time_step, state)
            _check_actions(step.action, self.action_spec)
            if self._noise_correlation:  # Raises for distributions that do not support it.
                self._sample_with_correlated_noise(time_step, step, tf.zeros([2], tf.int32))
            return step.info

        self._specs.info = infer_output_specs(compute_info, self.time_step_spec)
        if not self._stores_dist_params:
            self._specs.info["log_probability"] = tf.TensorSpec([], tf.float32)

    @property
    def observation_normalizer(self) -> TensorNormalizer | None:
        return self._observation_normalizer

    def get_initial_value_state(self, batch_size: types.Int | None) -> Nest:
        """Returns the value network's initial state, with no batch axis if `batch_size` is None."""
        outer_shape = None if batch_size is None else [batch_size]
        return tensor_spec.zero_spec_nest(self._value_network.state_spec, outer_shape)

    def apply_value_network(
        self,
        observations: ValueNest,
        step_types: tf.Tensor,
        value_state: ValueNest = None,
        training: bool = False,
    ) -> tuple[tf.Tensor, Nest]:
        """Returns the values of raw observations, and the value network's next state.

        Args:
            observations: `[B]` or `[B, T]` unnormalized observations.
            step_types: Their step types. FIRST resets a recurrent network's state.
            value_state: The value network's state before them. None means zeros.
            training: The `training` argument of the value network.
        """
        return self._networks.run_critic(observations, step_types, value_state, training)

    def value(self, time_step: types.TimeStep, policy_state: Nest = ()) -> tf.Tensor:
        """Returns the critic's estimate, in the units of the rewards that it was trained on.

        Args:
            time_step: A batch of time steps.
            policy_state: The policy's state before them, if the critic is recurrent.
        """
        state = self._networks.get_critic_state(policy_state)
        return self.apply_value_network(time_step.observation, time_step.step_type, state)[0]

    def named_variables(self) -> dict[str, tf.Variable]:
        """Returns the variables of both networks and the normalizer, by stable attribute paths."""
        components = {
            "actor": self._actor_network,
            "value": self._value_network,
            "normalizer": self._observation_normalizer,
        }
        named: dict[int, tuple[str, tf.Variable]] = {}
        for prefix, component in components.items():
            for name, variable in (
                {} if component is None else model_variables.get_variables_by_path(component)
            ).items():
                named.setdefault(id(variable), (f"{prefix}/{name}", variable))
        return dict(named.values())

    def get_state(self) -> dict[str, np.ndarray]:
        """Returns a copy of `named_variables` as arrays."""
        return model_variables.get_state(self.named_variables())

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Restores the result of `get_state`. On a mismatch, raises and changes nothing."""
        model_variables.set_state(self.named_variables(), state)

    def _variables(self) -> list[tf.Variable]:
        return list(self.named_variables().values())

    def _distribution(
        self, time_step: types.TimeStep, policy_state: Nest, training: bool = False
    ) -> PolicyStep:
        """Returns the masked action distributions, the next state and, if collecting, the info."""
        # A recurrent critic must see every step, even if its values are not stored.
        with_values = self._stores_value or VALUE_STATE in self.policy_state_spec
        # One pass runs both networks, unless a subclass overrides `apply_value_network`.
        uses_joint_pass = with_values and is_library_code(self.apply_value_network)
        distributions, value, state = self._networks.predict(
            time_step, policy_state, with_values=uses_joint_pass, training=training
        )
        if with_values and not uses_joint_pass:
            value_state = self._networks.get_critic_state(policy_state)
            value, next_value_state = self.apply_value_network(
                time_step.observation, time_step.step_type, value_state, training=training
            )
            if VALUE_STATE in self.policy_state_spec:
                state = {**dict(state), VALUE_STATE: next_value_state}
        network_state = dict(state)
        if self._noise_correlation:
            state = {**network_state, _NOISE_STATE: policy_state[_NOISE_STATE]}
        if not self._collect:
            return PolicyStep(distributions, state, ())
        info: dict[str, ValueNest] = {}
        if self._stores_dist_params:
            declared_spec = getattr(self._actor_network, "output_spec", None)
            rank = time_step.step_type.shape.rank
            info["dist_params"] = ops.parameters(distributions, rank, declared_spec)
        if self._stores_value:
            info["value_prediction"] = value
        if network_state:
            info["policy_state"] = {key: policy_state[key] for key in network_state}
        return PolicyStep(distributions, state, info)

    def _action(
        self, time_step: types.TimeStep, policy_state: Nest, seed: types.Seed | None = None
    ) -> PolicyStep:
        """Samples an action; when collecting without `dist_params`, adds its log-probability."""
        distributions, state, info = self._distribution(time_step, policy_state)
        seed = self._get_stateless_seed(seed)
        if self._noise_correlation:
            action, noise = self._sample_with_correlated_noise(
                time_step, PolicyStep(distributions, state), seed
            )
            state = {**state, _NOISE_STATE: noise}
        else:
            action = ops.sample(distributions, seed)
        action = tf.nest.map_structure(
            lambda leaf, spec: tf.cast(leaf, spec.dtype),
            action,
            self.action_spec,
            check_types=False,
        )
        if self._collect and not self._stores_dist_params:
            rank = time_step.step_type.shape.rank
            info["log_probability"] = ops.log_prob(distributions, action, rank)
        return PolicyStep(action, state, info)

    def _sample_with_correlated_noise(
        self, time_step: types.TimeStep, step: PolicyStep, seed: tf.Tensor
    ) -> tuple[ValueNest, tuple[tf.Tensor, ...]]:
        """Returns actions and their noise. The first step of an episode has independent noise."""
        correlation = tf.where(time_step.is_first(), 0.0, float(self._noise_correlation))
        return ops.sample_with_correlated_noise(
            step.action, seed, step.state[_NOISE_STATE], correlation
        )


def _create_noise_spec(correlation: float, action_spec: SpecNest) -> tuple[tf.TensorSpec, ...]:
    """Returns the spec of each continuous action's noise state.

    Raises:
        UserError: If `correlation` is outside [0, 1), or no action is continuous.
    """
    if not 0 <= correlation < 1:
        raise UserError(f"noise_correlation is {correlation}; pass at least 0, and less than 1.")
    specs = tf.nest.flatten(tensor_spec.from_spec(action_spec))
    noise = tuple(tf.TensorSpec(spec.shape, tf.float32) for spec in specs if spec.dtype.is_floating)
    if not noise:
        raise UserError(
            f"noise_correlation is {correlation}, but no action is continuous; omit it, and raise "
            "the entropy bonus to explore more."
        )
    return noise


def _check_actions(distributions: NestOf[Head], action_spec: SpecNest) -> None:
    """Raises `UserError` unless the actor's output has the distributions of `action_spec`."""
    heads, specs = tf.nest.flatten(distributions), tf.nest.flatten(action_spec)
    if any(isinstance(head, Conditional) for head in heads):
        heads = tf.nest.flatten(ops.condition(distributions, ops.mode(distributions)))
    if not all(hasattr(head, "log_prob") for head in heads):
        raise UserError("The actor network returns tensors; it must return distributions.")
    shapes = [tuple(head.batch_shape.concatenate(head.event_shape)[1:]) for head in heads]
    if shapes != [tuple(spec.shape) for spec in specs]:
        raise UserError(
            f"The actor network's actions have shapes {shapes}; the action spec needs "
            f"{[tuple(spec.shape) for spec in specs]}."
        )
    for head, spec in zip(heads, specs, strict=True):
        if spec.dtype.is_integer:
            _check_integer_head(head, spec)


def _check_integer_head(head: types.Distribution, spec: tf.TensorSpec) -> None:
    """Raises `UserError` if casting a sample of `head` could give an integer outside `spec`."""
    if _gaussian.is_diagonal(head):
        raise UserError(
            "The actor network returns a Gaussian for an integer action; return a Categorical, "
            "or make the action a float."
        )
    if isinstance(head, tfp.distributions.Categorical) and hasattr(spec, "maximum"):
        logit_count, value_count = (
            _categorical.get_logits(head).shape[-1],
            _categorical.count_choices(spec).max(),
        )
        if logit_count is not None and logit_count > value_count:
            raise UserError(
                f"The actor network returns {logit_count} logits for an action of {value_count} "
                "values; return one for each."
            )
