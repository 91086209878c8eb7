"""REINFORCE (Williams, 1992), with an optional learned baseline."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfa_ppo._core.nests import NestOf, ValueNest
from tfa_ppo._core.replica_context import is_in_mirrored_replica
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import LAST
from tfa_ppo._optimization import training_batch
from tfa_ppo._optimization.overrides import call, overridable
from tfa_ppo.agents import _one_step_agent, data_converter
from tfa_ppo.agents.reinforce import _losses
from tfa_ppo.agents.tf_agent import LossInfo
from tfa_ppo.distributions import ops
from tfa_ppo.networks._calling import call_network
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.policies import _network_specs
from tfa_ppo.policies.actor_policy import ActorPolicy
from tfa_ppo.policies.greedy_policy import GreedyPolicy
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing import types
from tfa_ppo.utils import common, nest_utils

__all__ = ["ReinforceAgent", "ReinforceAgentLossInfo"]

type AdvantageFnType = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class ReinforceAgentLossInfo(NamedTuple):
    """The scalar terms of the loss."""

    policy_gradient_loss: tf.Tensor
    policy_network_regularization_loss: tf.Tensor
    entropy_regularization_loss: tf.Tensor
    value_estimation_loss: tf.Tensor
    value_network_regularization_loss: tf.Tensor


class ReinforceAgent(_one_step_agent.OneStepAgent):
    """Monte Carlo policy gradients. `train` takes `[B, T]` rows with at least one whole episode.

    Args:
        time_step_spec: A `TimeStep` of specs.
        action_spec: A nest of bounded specs.
        actor_network: A `Network` from observations to distributions.
        optimizer: A Keras 3, Keras 2 or `tf.compat.v1` optimizer. `train` needs one.
        value_network: A `Network` from observations to the baseline.
        value_estimation_loss_coef: The weight of the baseline's squared error.
        advantage_fn: Maps returns and values (None without a baseline) to advantages.
        use_advantage_loss: Whether the baseline is subtracted, if `advantage_fn` is None.
        gamma: The discount factor.
        normalize_returns: Whether the advantages are standardized.
        gradient_clipping: The bound on the norm of each weight's gradient.
        debug_summaries: Whether returns, values and advantages are written as summaries.
        summarize_grads_and_vars: Whether weights and gradients are written as summaries.
        entropy_regularization: The weight of the entropy bonus.
        train_step_counter: Incremented by each `train`. The global step by default.
        name: The module's name.
        jit_compile: With True, XLA compiles the update once for each length of the data. "auto"
            traces one uncompiled graph for all lengths.
    """

    _has_variable_length = True

    def __init__(
        self,
        time_step_spec: types.TimeStep,
        action_spec: SpecNest,
        actor_network: NetworkLike,
        optimizer: types.Optimizer | None,
        value_network: NetworkLike | None = None,
        value_estimation_loss_coef: types.Float = 0.2,
        advantage_fn: AdvantageFnType | None = None,
        use_advantage_loss: bool = True,
        gamma: types.Float = 1.0,
        normalize_returns: bool = True,
        gradient_clipping: float | None = None,
        debug_summaries: bool = False,
        summarize_grads_and_vars: bool = False,
        entropy_regularization: types.Float | None = None,
        train_step_counter: tf.Variable | None = None,
        name: str | None = None,
        *,
        jit_compile: str | bool | None = "auto",
    ) -> None:
        collect_policy = ActorPolicy(time_step_spec, action_spec, actor_network)
        super().__init__(
            time_step_spec,
            action_spec,
            GreedyPolicy(collect_policy),
            collect_policy,
            train_sequence_length=None,
            debug_summaries=debug_summaries,
            summarize_grads_and_vars=summarize_grads_and_vars,
            train_step_counter=train_step_counter,
        )
        self._name = name or self.name
        if value_network is not None:
            _network_specs.validate_network(value_network, "value_network")
            value_network.create_variables(self.time_step_spec.observation)
        self._actor_network, self._value_network = actor_network, value_network
        self._optimizer, self._gradient_clipping = optimizer, gradient_clipping
        self._value_estimation_loss_coef = value_estimation_loss_coef
        self._advantage_fn, self._use_advantage_loss = advantage_fn, use_advantage_loss
        self._gamma, self._normalize_returns = gamma, normalize_returns
        self._entropy_regularization = entropy_regularization
        self._as_trajectory = data_converter.AsTrajectory(self.data_context)
        self._prepare_training(jit_compile)

    @overridable
    def total_loss(
        self,
        experience: types.Trajectory,
        returns: tf.Tensor,
        weights: types.Float | None,
        training: bool = False,
    ) -> LossInfo:
        """Returns the total loss and its terms. An incomplete episode has weight 0.

        Args:
            experience: `[B, T]` rows.
            returns: Their `[B, T]` discounted returns.
            weights: A scalar, `[B]` or `[B, T]` factors on the rows' losses, or None.
            training: The `training` argument of the value network.
        """
        rows, is_episode_end = experience, tf.equal(experience.next_step_type, LAST)
        episode_count = tf.reduce_sum(tf.cast(is_episode_end, tf.float32))
        if is_in_mirrored_replica():  # The replicas' losses then sum to the global loss.
            episode_count = tf.distribute.get_replica_context().all_reduce("SUM", episode_count)
        tf.debugging.assert_positive(
            episode_count, message="No complete episode found; collect with DynamicEpisodeDriver."
        )
        row_weights = _losses.get_complete_episode_mask(is_episode_end)
        if weights is not None:
            row_weights *= training_batch.broadcast_weights(weights, rows)
        is_boundary = tf.equal(rows.step_type, LAST)
        values = None
        if self._value_network is not None:
            network = self._value_network
            values, _ = call_network(network, rows.observation, rows.step_type, (), training)
            values = tf.reshape(values, tf.shape(returns))
        advantages = self._compute_advantages(returns, values)

        policy, zeros = self.collect_policy, tf.zeros_like(rows.discount)
        steps = TimeStep(rows.step_type, tf.zeros_like(rows.reward), zeros, rows.observation)
        state = policy.get_initial_state(is_episode_end.shape[0] or tf.shape(is_episode_end)[0])
        distributions = policy.distribution(steps, state).action
        gradient_loss = call(
            self.policy_gradient_loss,
            *(distributions, rows.action, is_boundary, advantages, episode_count, row_weights),
        )
        value_loss = tf.zeros([])
        if values is not None:  # A boundary row's return is the next episode's.
            value_weights = tf.where(is_boundary, 0.0, row_weights)
            value_loss = call(
                self.value_estimation_loss, values, returns, episode_count, value_weights
            )
        terms = ReinforceAgentLossInfo(
            gradient_loss,
            _get_regularization_loss(self._actor_network),
            call(self.entropy_regularization_loss, distributions, row_weights),
            value_loss,
            _get_regularization_loss(self._value_network),
        )
        return LossInfo(tf.add_n(list(terms)), terms)

    @overridable
    def policy_gradient_loss(
        self,
        actions_distribution: NestOf[types.Distribution],
        actions: ValueNest,
        is_boundary: tf.Tensor,
        returns: tf.Tensor,
        num_episodes: float | tf.Tensor,
        weights: types.Float | None = None,
    ) -> tf.Tensor:
        """Returns `-sum(log_prob * returns * weights) / num_episodes`.

        Args:
            actions_distribution: The policy's distributions.
            actions: The collected actions.
            is_boundary: True for the rows to exclude.
            returns: The returns or advantages, which receive no gradient.
            num_episodes: The number of complete episodes.
            weights: Factors on the rows' losses, or None.
        """
        rank = nest_utils.get_outer_rank(actions, self.action_spec)
        log_probs = tf.where(is_boundary, 0.0, ops.log_prob(actions_distribution, actions, rank))
        self._write_debug_summaries(action_log_prob=log_probs)
        weighted = log_probs if weights is None else log_probs * weights
        return _losses.compute_policy_gradient_loss(weighted, returns, num_episodes)

    @overridable
    def entropy_regularization_loss(
        self, actions_distribution: NestOf[types.Distribution], weights: types.Float | None = None
    ) -> tf.Tensor:
        """Returns `-entropy_regularization * mean(weights * entropy(actions_distribution))`."""
        factor = self._entropy_regularization
        if factor is None or (isinstance(factor, int | float) and not factor):
            return tf.zeros([])
        entropies = common.entropy(actions_distribution, self.action_spec)
        weighted = entropies if weights is None else entropies * weights
        return -factor * common.aggregate_losses(weighted).total_loss

    @overridable
    def value_estimation_loss(
        self,
        value_preds: tf.Tensor,
        returns: tf.Tensor,
        num_episodes: float | tf.Tensor,
        weights: types.Float | None = None,
    ) -> tf.Tensor:
        """Returns the baseline's squared error per episode, times `value_estimation_loss_coef`.

        Args:
            value_preds: The baseline's values.
            returns: Their targets.
            num_episodes: The number of complete episodes.
            weights: Factors on the rows' losses, or None.
        """
        errors = tf.math.squared_difference(returns, value_preds)
        total = tf.reduce_sum(errors if weights is None else errors * weights)
        return self._value_estimation_loss_coef * total / num_episodes

    def _compute_advantages(self, returns: tf.Tensor, values: tf.Tensor | None) -> tf.Tensor:
        """Returns `advantage_fn`'s result, or else `returns` minus any enabled baseline `values`.

        With `normalize_returns`, the result is standardized.
        """
        advantages = returns
        if self._advantage_fn is not None:
            advantages = self._advantage_fn(returns, values)
        elif values is not None and self._use_advantage_loss:
            advantages = returns - values
        self._write_debug_summaries(returns=returns, value_preds=values, advantages=advantages)
        return _losses.standardize_advantages(advantages) if self._normalize_returns else advantages

    @overridable
    def _loss(
        self, experience: ValueNest, weights: types.Float | None = None, training: bool = False
    ) -> LossInfo:
        """Computes the discounted returns of `experience`, and returns `total_loss` for them."""
        rows = self._as_trajectory(experience)
        _one_step_agent.require_scalar_rewards(rows.reward, rows.discount)
        returns = _losses.compute_returns(rows.reward, self._gamma * rows.discount, rows.is_last())
        self._write_debug_summaries(rewards=rows.reward, discounts=rows.discount)
        return call(self.total_loss, rows, returns, weights=weights, training=training)

    def _get_optimizer_assignments(self) -> list[_one_step_agent.OptimizerAssignment]:
        networks = {"actor": self._actor_network}
        if self._value_network is not None:
            networks["value"] = self._value_network
        return [(self._optimizer, networks)]

    def _get_loss_summaries(
        self, info: LossInfo, weights: tf.Tensor | None
    ) -> dict[str, tf.Tensor]:
        terms = info.extra._asdict() if isinstance(info.extra, ReinforceAgentLossInfo) else {}
        return {**terms, "total_loss": info.loss}

    def _write_debug_summaries(self, **tensors: tf.Tensor | None) -> None:
        """If `debug_summaries` is set, writes a histogram of each of `tensors` that is not None."""
        for name, tensor in tensors.items():
            if self.debug_summaries and tensor is not None:
                tf.summary.histogram(name, tensor, tf.cast(self.train_step_counter, tf.int64))


def _get_regularization_loss(network: types.Network) -> tf.Tensor:
    losses = [] if network is None else network.losses
    return common.aggregate_losses(regularization_loss=losses).total_loss
