"""The critic of one constraint's cost, and the cost advantages that it gives."""

import functools
from typing import NamedTuple

import tensorflow as tf

from tfa_ppo._core import model_variables
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._optimization import compilation, optimizer_step, training_batch
from tfa_ppo._optimization.gradient_step import Metrics
from tfa_ppo.agents.ppo import _advantages, _losses, _metrics
from tfa_ppo.agents.ppo._auxiliary_network import AuxiliaryNetwork
from tfa_ppo.agents.ppo._normalizers import RewardNormalizer
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.trajectories.time_step import StepType, TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory


class CostEstimates(NamedTuple):
    """The result of a cost critic's update."""

    advantages: tf.Tensor  # `[B, T]`, standardized, from the weights before the update.
    explained_variance: tf.Tensor


class _CriticBatch(NamedTuple):
    observation: ValueNest
    returns: tf.Tensor
    weights: tf.Tensor
    state: ValueNest = ()


class CostCritic:
    """Learns the value of a cost, with the GAE and minibatch settings of `agent`.

    Args:
        agent: The agent that collects the rollouts.
        network: A value network without recurrent state.
        learning_rate: Adam's step size.
        seed: The seed of the minibatch order.
    """

    def __init__(
        self, agent: PPOAgent, network: NetworkLike, learning_rate: float, seed: int
    ) -> None:
        self._agent, self._settings = agent, agent._settings
        self._network = AuxiliaryNetwork(agent, network, self._compute_loss, learning_rate, seed)
        self._normalizer = RewardNormalizer(self._settings.discount_factor, scale_free=True)

    def train(self, rows: Trajectory, final_time_step: TimeStep) -> CostEstimates:
        """Estimates the advantages of `[B, T]` rows whose `reward` is the cost, and fits them.

        Args:
            rows: A rollout. Its actions and policy info are not read.
            final_time_step: The time step after the last column.
        """
        spec = self._agent.collect_data_spec._replace(action=(), policy_info=())
        rows = rows._replace(action=(), policy_info=())
        estimates, error_code = self._update(
            training_batch.read_rollout(rows, None, final_time_step, spec)
        )
        optimizer_step.raise_on_error(error_code, estimates.advantages)
        return estimates

    def get_variables(self) -> dict[str, tf.Variable]:
        """Returns the weights and the training state, by their keys in a checkpoint."""
        statistics = model_variables.get_variables_by_path({"normalizer": self._normalizer})
        return self._network.get_variables() | statistics

    @functools.cached_property
    def _update(self) -> compilation.CompiledUpdate:
        return self._network.compile_update(self._run_update)

    def _run_update(
        self, boundary: compilation.CompileBoundary, rollout: training_batch.Rollout
    ) -> tuple[CostEstimates, tf.Tensor]:
        """Updates the cost normalizer, computes GAE and fits the critic to the returns.

        Returns:
            The estimates from the weights before the fit, and a code of `numeric_checks`.
        """
        rows, settings, total = rollout.rows, self._settings, self._agent._replicas.reduce_sum
        valid_mask = training_batch.get_valid_mask(rollout)
        is_first = tf.equal(rows.step_type, StepType.FIRST)
        self._normalizer.update_from_rewards(rows.reward, is_first, valid_mask, total)
        values = self._network.predict(training_batch.get_time_steps(rollout).observation)
        costs, discounts = _advantages.cut_returns_at_episode_ends(
            rewards=self._normalizer.scale(rows.reward, 0.0),
            discounts=rows.discount * settings.discount_factor,
            values=values,
            is_episode_end=tf.equal(rows.next_step_type, StepType.LAST),
            valid_mask=valid_mask,
        )
        compute_gae = functools.partial(
            _advantages.compute_gae, rewards=costs, discounts=discounts, values=values
        )
        advantages = compute_gae(td_lambda=settings.lambda_value)
        returns, weights = advantages + values[:, :-1], tf.cast(valid_mask, tf.float32)
        if settings.advantage_decay != 1:
            advantages = compute_gae(td_lambda=settings.lambda_value * settings.advantage_decay)
        error_code = self._network.run_epochs(
            _CriticBatch(rows.observation, returns, weights),
            settings.minibatch_size,
            settings.num_epochs,
            boundary,
        )
        estimates = CostEstimates(
            _advantages.standardize_advantages(advantages=advantages, weights=weights, total=total),
            _metrics.compute_explained_variance(returns, values[:, :-1], weights, total),
        )
        return estimates, error_code

    def _compute_loss(self, batch: _CriticBatch, seed: tf.Tensor) -> Metrics:
        values = self._network.predict(batch.observation)
        return {
            "loss": _losses.compute_value_loss(
                values=values, returns=batch.returns, weights=batch.weights
            )
        }
