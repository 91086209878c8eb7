"""DQN (Mnih et al., 2015) and double DQN (van Hasselt et al., 2016)."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfa_ppo._core import tracing
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import LAST
from tfa_ppo._optimization.overrides import call, overridable
from tfa_ppo.agents import _one_step_agent, data_converter
from tfa_ppo.agents.dqn import _losses
from tfa_ppo.agents.tf_agent import LossInfo
from tfa_ppo.errors import UserError
from tfa_ppo.networks._calling import call_network
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.policies import _network_specs
from tfa_ppo.policies.boltzmann_policy import BoltzmannPolicy
from tfa_ppo.policies.epsilon_greedy_policy import EpsilonGreedyPolicy
from tfa_ppo.policies.greedy_policy import GreedyPolicy
from tfa_ppo.policies.q_policy import QPolicy
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.typing import types
from tfa_ppo.utils import common

__all__ = [
    "DdqnAgent",
    "DqnAgent",
    "DqnLossInfo",
    "compute_td_targets",
    "element_wise_huber_loss",
    "element_wise_squared_loss",
]

# Programs written for early versions of TF-Agents find the two losses here.
element_wise_huber_loss = common.element_wise_huber_loss
element_wise_squared_loss = common.element_wise_squared_loss


class DqnLossInfo(NamedTuple):
    """Each example's unweighted loss, `[B]`, and target minus value, `[B]` or `[B, T - 1]`.

    Both are 0 on a boundary row. `abs(td_error)` is the usual priority.
    """

    td_loss: tf.Tensor
    td_error: tf.Tensor


def compute_td_targets(
    next_q_values: tf.Tensor, rewards: tf.Tensor, discounts: tf.Tensor
) -> tf.Tensor:
    """Returns `rewards + discounts * next_q_values`, with no gradient."""
    return _losses.compute_td_targets(next_q_values, rewards, discounts)


class DqnAgent(_one_step_agent.OneStepAgent):
    """Q-learning with a target network. `train` takes `[B, n_step_update + 1]` rows.

    With a recurrent network it takes sequences of any length, each started from a zero state.

    Args:
        time_step_spec: A `TimeStep` of specs.
        action_spec: One scalar integer, from 0.
        q_network: A `Network` from observations to a value for each action.
        optimizer: A Keras 3, Keras 2 or `tf.compat.v1` optimizer. `train` needs one.
        observation_and_action_constraint_splitter: Splits an observation into the network's
            input and a mask of legal actions.
        epsilon_greedy: The probability of a random collect action. May be a variable or function.
        n_step_update: The number of rewards in a target; fewer if the episode ends first.
        boltzmann_temperature: With `epsilon_greedy=None`, explores by a softmax of the values.
        emit_log_probability: Whether the policies' info holds the action's log-probability.
        target_q_network: By default, a copy of `q_network`.
        target_update_tau: The coefficient of the target network's soft update; 1 copies.
        target_update_period: The number of `train` calls between target updates.
        td_errors_loss_fn: Maps targets and values to elementwise losses. Huber's by default.
        gamma: The discount factor.
        reward_scale_factor: Multiplies the rewards.
        gradient_clipping: The bound on the norm of each weight's gradient.
        debug_summaries: Whether values and errors are written as summaries.
        summarize_grads_and_vars: Whether weights and gradients are written as summaries.
        train_step_counter: Incremented by each `train`. The global step by default.
        training_data_spec: The spec of the rows, if it is not `collect_data_spec`.
        name: The module's name.
        jit_compile: Whether XLA compiles the update. "auto" does if it is supported and faster.
    """

    def __init__(
        self,
        time_step_spec: types.TimeStep,
        action_spec: SpecNest,
        q_network: NetworkLike,
        optimizer: types.Optimizer | None,
        observation_and_action_constraint_splitter: types.Splitter | None = None,
        epsilon_greedy: types.FloatOrReturningFloat | None = 0.1,
        n_step_update: int = 1,
        boltzmann_temperature: types.FloatOrReturningFloat | None = None,
        emit_log_probability: bool = False,
        target_q_network: NetworkLike | None = None,
        target_update_tau: float = 1.0,
        target_update_period: int = 1,
        td_errors_loss_fn: types.LossFn | None = None,
        gamma: types.Float = 1.0,
        reward_scale_factor: types.Float = 1.0,
        gradient_clipping: float | None = None,
        debug_summaries: bool = False,
        summarize_grads_and_vars: bool = False,
        train_step_counter: tf.Variable | None = None,
        training_data_spec: SpecNest | None = None,
        name: str | None = None,
        *,
        jit_compile: str | bool | None = "auto",
    ) -> None:
        if (epsilon_greedy is None) == (boltzmann_temperature is None):
            raise UserError(
                f"epsilon_greedy is {epsilon_greedy} and boltzmann_temperature is "
                f"{boltzmann_temperature}; set exactly one of them to None."
            )
        if n_step_update < 1:
            raise UserError(f"n_step_update is {n_step_update}; pass 1 or more.")
        _network_specs.validate_network(q_network, "q_network")
        is_recurrent = bool(tf.nest.flatten(q_network.state_spec))
        if is_recurrent and n_step_update != 1:
            raise NotImplementedError(
                f"n_step_update is {n_step_update}, and a recurrent network supports only 1."
            )
        time_step_spec = tensor_spec.from_spec(time_step_spec)
        action_spec = tensor_spec.from_spec(action_spec)
        splitter = observation_and_action_constraint_splitter
        inputs = _network_specs.get_input_spec(time_step_spec.observation, splitter)
        self._check_action_spec(action_spec)
        q_network.create_variables(inputs)
        self._check_network_output(q_network, "q_network")
        self._observation_and_action_constraint_splitter = splitter
        self._q_network = q_network
        self._target_q_network = common.maybe_copy_target_network_with_checks(
            q_network, target_q_network, "TargetQNetwork", inputs
        )
        self._optimizer = optimizer
        self._epsilon_greedy, self._boltzmann_temperature = epsilon_greedy, boltzmann_temperature
        self._n_step_update = n_step_update
        self._td_errors_loss_fn = td_errors_loss_fn or common.element_wise_huber_loss
        self._gamma, self._reward_scale_factor = gamma, reward_scale_factor
        self._gradient_clipping = gradient_clipping
        self._update_target = self._get_target_updater(target_update_tau, target_update_period)
        policy, collect_policy = self._setup_policy(
            time_step_spec, action_spec, boltzmann_temperature, emit_log_probability
        )
        super().__init__(
            time_step_spec,
            action_spec,
            policy,
            collect_policy,
            train_sequence_length=None if is_recurrent else n_step_update + 1,
            training_data_spec=training_data_spec,
            debug_summaries=debug_summaries,
            summarize_grads_and_vars=summarize_grads_and_vars,
            train_step_counter=train_step_counter,
        )
        self._name = name or self.name
        self._prepare_training(jit_compile)

    def loss(
        self,
        experience: ValueNest,
        weights: types.Float | None = None,
        training: bool = False,
        **kwargs: object,
    ) -> LossInfo:
        """Returns the loss that `train` would minimize, with no update.

        Args:
            experience: The rows that `train` takes.
            weights: Factors on the examples' losses, or None.
            training: The `training` argument of the Q-network.
            **kwargs: Overrides of `td_errors_loss_fn`, `gamma` and `reward_scale_factor`.
        """
        defaults = {
            "td_errors_loss_fn": self._td_errors_loss_fn,
            "gamma": self._gamma,
            "reward_scale_factor": self._reward_scale_factor,
        }
        return call(
            self._loss, experience, **(defaults | kwargs), weights=weights, training=training
        )

    # The private methods below have TF-Agents' names, because subclasses override them.

    def _check_action_spec(self, action_spec: SpecNest) -> None:
        """Sets `_num_actions`; raises unless `action_spec` is one scalar integer from 0."""
        self._num_actions = _network_specs.count_actions(action_spec)

    def _check_network_output(self, net: NetworkLike, label: str) -> None:
        """Builds `net`, and raises unless it returns one float Q-value for each action."""
        _network_specs.validate_q_values(net.create_variables(), self._num_actions, label)

    def _get_target_updater(self, tau: float = 1.0, period: int = 1) -> Callable[[], object]:
        """Returns a function that soft-updates the target by `tau` on every `period`-th call."""
        return _one_step_agent.create_target_updater(
            lambda: ([self._q_network], [self._target_q_network]), tau, period
        )

    def _as_transition(self, experience: ValueNest) -> Nest:
        """Converts rows to `[B]` n-step transitions, or to `[B, T - 1]` ones if recurrent."""
        if self.train_sequence_length is None:
            return data_converter.AsTransition(self.data_context)(experience)
        context, step_count = self.data_context, self._n_step_update
        return data_converter.AsNStepTransition(context, self._gamma, step_count)(experience)

    def _setup_policy(
        self,
        time_step_spec: types.TimeStep,
        action_spec: SpecNest,
        boltzmann_temperature: types.FloatOrReturningFloat | None,
        emit_log_probability: bool,
    ) -> tuple[TFPolicy, TFPolicy]:
        """Returns the greedy policy and the collect policy, and sets `_target_greedy_policy`.

        The collect policy is epsilon-greedy, or Boltzmann if `epsilon_greedy` is None.
        """
        splitter = self._observation_and_action_constraint_splitter
        policy = QPolicy(
            time_step_spec, action_spec, self._q_network, emit_log_probability, splitter
        )
        self._target_greedy_policy = GreedyPolicy(
            QPolicy(time_step_spec, action_spec, self._target_q_network, False, splitter)
        )
        if self._epsilon_greedy is None:
            return GreedyPolicy(policy), BoltzmannPolicy(policy, boltzmann_temperature)
        return GreedyPolicy(policy), EpsilonGreedyPolicy(policy, self._epsilon_greedy)

    def _initialize(self) -> None:
        """Copies the Q-network's variables to the target network."""
        _one_step_agent.update_targets([self._q_network], [self._target_q_network], tau=1.0)

    @overridable
    def _loss(  # type: ignore[override]
        self,
        experience: ValueNest,
        td_errors_loss_fn: types.LossFn | None = None,
        gamma: types.Float = 1.0,
        reward_scale_factor: types.Float = 1.0,
        weights: types.Float | None = None,
        training: bool = False,
    ) -> LossInfo:
        """Returns the weighted mean TD loss plus regularization. Boundary rows add no loss."""
        steps, policy_steps, next_time_steps = self._as_transition(experience)
        actions = tf.nest.flatten(policy_steps.action)[0]
        q_values = call(self._compute_q_values, steps, actions, training=training)
        next_q_values = call(self._compute_next_q_values, next_time_steps, policy_steps.info)
        rewards = reward_scale_factor * tf.cast(next_time_steps.reward, tf.float32)
        valid_mask = tf.not_equal(steps.step_type, LAST)
        # An override has TF-Agents' signature, which has no mask.
        keywords = {"mask": valid_mask} if tracing.is_library_code(self._td_loss) else {}
        # `_td_loss` has no parameter for the function, so the attribute holds it during this call.
        agent_loss_fn = self._td_errors_loss_fn
        self._td_errors_loss_fn = td_errors_loss_fn or agent_loss_fn
        try:
            discounts = gamma * next_time_steps.discount
            losses, errors = call(
                self._td_loss, q_values, next_q_values, rewards, discounts, **keywords
            )
        finally:
            self._td_errors_loss_fn = agent_loss_fn
        td_loss = tf.where(valid_mask, losses, 0.0)
        td_error = tf.where(valid_mask, errors, 0.0)
        if valid_mask.shape.rank == 2:
            td_loss = tf.reduce_sum(td_loss, axis=1)
        if self.debug_summaries:
            tensors = {
                "td_error": td_error,
                "td_loss": td_loss,
                "q_values": q_values,
                "next_q_values": next_q_values,
                "diff_q_values": q_values - next_q_values,
            }
            common.summarize_tensor_dict(tensors, self.train_step_counter)
        total = common.aggregate_losses(td_loss, weights, None, self._q_network.losses).total_loss
        return LossInfo(total, DqnLossInfo(td_loss, td_error))

    @overridable
    def _td_loss(
        self,
        q_values: tf.Tensor,
        next_q_values: tf.Tensor,
        rewards: tf.Tensor,
        discounts: tf.Tensor,
        mask: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the elementwise losses, and the TD errors `targets - q_values`."""
        _one_step_agent.require_scalar_rewards(rewards, discounts)
        targets = _losses.compute_td_targets(next_q_values, rewards, discounts)
        losses = _one_step_agent.compute_elementwise_loss(
            self._td_errors_loss_fn, targets, q_values, mask
        )
        return losses, targets - q_values

    @overridable
    def _compute_q_values(
        self, time_steps: types.TimeStep, actions: tf.Tensor, training: bool = False
    ) -> tf.Tensor:
        """Returns the online network's Q-value of `actions` at `time_steps`."""
        return _losses.select_q_values(
            self._run_q_network(self._q_network, time_steps, training)[0], actions
        )

    @overridable
    def _compute_next_q_values(self, next_time_steps: types.TimeStep, info: ValueNest) -> tf.Tensor:
        """Returns the target network's maximum Q-value over the legal actions."""
        values, mask = self._run_q_network(self._target_q_network, next_time_steps)
        return _losses.select_greedy_values(values, values, mask)

    def _run_q_network(
        self, network: NetworkLike, steps: types.TimeStep, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the Q-value of each action, and the action mask or None."""
        inputs, mask = steps.observation, None
        if self._observation_and_action_constraint_splitter is not None:
            inputs, mask = self._observation_and_action_constraint_splitter(inputs)
        values, _ = call_network(network, inputs, steps.step_type, (), training)
        return tf.cast(values, tf.float32), mask

    def _get_optimizer_assignments(self) -> list[_one_step_agent.OptimizerAssignment]:
        return [(self._optimizer, {"Q": self._q_network})]

    def _finish_step(self) -> None:
        """Updates the target network on every `target_update_period`-th call."""
        self._update_target()

    def _get_loss_summaries(
        self, info: LossInfo, weights: tf.Tensor | None
    ) -> dict[str, tf.Tensor]:
        if not isinstance(info.extra, DqnLossInfo) or not tf.is_tensor(info.extra.td_loss):
            return super()._get_loss_summaries(info, weights)
        td_loss = common.aggregate_losses(info.extra.td_loss, weights).total_loss
        return {"td_loss": td_loss, "reg_loss": info.loss - td_loss, "total_loss": info.loss}


class DdqnAgent(DqnAgent):
    """Double DQN: the online network selects the next action, and the target evaluates it."""

    @overridable
    def _compute_next_q_values(self, next_time_steps: types.TimeStep, info: ValueNest) -> tf.Tensor:
        """Returns the target network's Q-value of the online network's greedy legal action."""
        values, mask = self._run_q_network(self._target_q_network, next_time_steps)
        return _losses.select_greedy_values(
            values, self._run_q_network(self._q_network, next_time_steps)[0], mask
        )
