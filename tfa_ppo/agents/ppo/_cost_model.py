"""Learns a per-step cost whose sum over an episode predicts a value that only its end reports.

A critic cannot carry such a value back to early steps if the observation does not show their effect
on it, as with the lost sales behind a fill rate. The regression assigns the value to the
observations that explain it, which makes the cost dense.
"""

import functools
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfa_ppo._core import model_variables
from tfa_ppo._core.nests import Nest
from tfa_ppo._optimization import compilation, optimizer_step
from tfa_ppo._optimization.gradient_step import Metrics
from tfa_ppo._optimization.training_batch import compute_masked_mean
from tfa_ppo.agents.ppo import _advantages
from tfa_ppo.agents.ppo._auxiliary_network import AuxiliaryNetwork
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.typing.types import Network

_LEARNING_RATE = 2e-3
_EPOCHS = 2
_MIN_VARIANCE_RATE = 0.1  # The weight of one update in the moving variance of the final values.
# The initial costs are near 0, since the regression cannot remove noise that sums to a constant.
_INITIAL_OUTPUT_SCALE = 0.01
# A network output of 1 on every step of an average episode is this many standard deviations.
_OUTPUT_GAIN = 4.0


class EpisodeBatch(NamedTuple):
    """`[M, N]` rows: M minibatches, each with the sampled steps of several whole episodes."""

    observation: Nest
    episode_ids: np.ndarray | tf.Tensor  # The index of the episode's first row in its minibatch.
    values: np.ndarray | tf.Tensor  # In an episode's first row, its final value.
    weights: np.ndarray | tf.Tensor  # The number of steps that a row stands for; 0 for padding.
    state: Nest = ()


class Decomposition(NamedTuple):
    """Final values split into two terms, in standard deviations and up to a constant."""

    step_costs: np.ndarray  # `[B, T]`, the model's cost of each observation of a rollout.
    residuals: np.ndarray  # For each episode of the batch, in order, what the costs do not explain.


class CostModel:
    """Regresses episodes' final values on the sum of a per-step cost.

    Args:
        agent: The agent that collects the episodes.
        network: A value network without recurrent state.
        seed: The seed of the minibatch order.
    """

    def __init__(self, agent: PPOAgent, network: Network, seed: int) -> None:
        for layer in model_variables.get_layers(network):
            if isinstance(layer, keras.layers.Dense) and layer.units == 1:
                layer.kernel.assign(_INITIAL_OUTPUT_SCALE * layer.kernel)
        self._reduce_sum = agent._replicas.reduce_sum
        self._network = AuxiliaryNetwork(agent, network, self._compute_loss, _LEARNING_RATE, seed)
        self._variance = tf.Variable(0.0, trainable=False, name="variance")
        self._update_count = tf.Variable(0.0, trainable=False, name="update_count")

    def train(self, batch: EpisodeBatch, observation: Nest, is_new: bool) -> Decomposition:
        """Decomposes the final values with the current weights, and then fits `batch`.

        Args:
            batch: Recent episodes.
            observation: The `[B, T]` observations of a rollout.
            is_new: Whether any worker's `batch` has a new episode. If not, nothing is fitted.
        """
        arguments = tf.nest.map_structure(tf.constant, (batch, observation, is_new))
        step_costs, residuals, error_code = self._update(arguments)
        optimizer_step.raise_on_error(error_code, step_costs)
        is_first_row = _get_first_row_mask(arguments[0])
        return Decomposition(step_costs.numpy(), residuals.numpy()[is_first_row])

    def get_variables(self) -> dict[str, tf.Variable]:
        """Returns the weights and the training state, by their keys in a checkpoint."""
        statistics = {"variance": self._variance, "update_count": self._update_count}
        return self._network.get_variables() | statistics

    @functools.cached_property
    def _update(self) -> compilation.CompiledUpdate:
        return self._network.compile_update(self._run_update)

    def _run_update(
        self, boundary: compilation.CompileBoundary, arguments: tuple[EpisodeBatch, Nest, tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Updates the variance of the final values, and fits the network if there is new data.

        Args:
            boundary: How much of the update XLA compiles.
            arguments: The `batch`, `observation` and `is_new` of `train`.

        Returns:
            The step costs and the residuals from before the fit, and a code of `numeric_checks`.
        """
        batch, observation, is_new = arguments
        episode_count, means, variances = _advantages.compute_moments(
            series=batch.values[None],
            weights=tf.cast(_get_first_row_mask(batch), tf.float32),
            total=self._reduce_sum,
        )
        rate = tf.maximum(1 / (self._update_count + 1), _MIN_VARIANCE_RATE)
        self._variance.assign_add(tf.where(is_new, rate * (variances[0] - self._variance), 0.0))
        self._update_count.assign_add(tf.cast(is_new, tf.float32))
        step_count = self._reduce_sum(tf.reduce_sum(batch.weights))
        gain = tf.minimum(_OUTPUT_GAIN * tf.cast(episode_count, tf.float32) / step_count, 1.0)
        batch = batch._replace(
            values=tf.math.divide_no_nan(batch.values - means[0], tf.sqrt(self._variance)),
            weights=gain * batch.weights,
        )
        step_costs = gain * self._network.predict(observation)
        residuals = self._compute_residuals(batch)
        # Without weights, the loop takes no step.
        batch = batch._replace(weights=tf.where(is_new, batch.weights, 0.0))
        error_code = self._network.run_epochs(
            batch, batch.weights.shape[1], _EPOCHS, boundary, has_sequences=True
        )
        return step_costs, residuals, error_code

    def _compute_loss(self, batch: EpisodeBatch, seed: tf.Tensor) -> Metrics:
        """Returns the mean squared residual over the episodes of `batch` as "loss"."""
        squared_errors = tf.square(self._compute_residuals(batch))
        return {"loss": compute_masked_mean(squared_errors, _get_first_row_mask(batch))}

    def _compute_residuals(self, batch: EpisodeBatch) -> tf.Tensor:
        """Returns each episode's value minus its summed costs, centered, in its first row."""
        costs = self._network.predict(batch.observation) * batch.weights
        minibatch_count, size = costs.shape
        segment_ids = batch.episode_ids + size * tf.range(minibatch_count)[:, None]
        sums = tf.math.unsorted_segment_sum(costs, segment_ids, minibatch_count * size)
        residuals = batch.values - tf.reshape(sums, costs.shape)
        return residuals - compute_masked_mean(residuals, _get_first_row_mask(batch))


def _get_first_row_mask(batch: EpisodeBatch) -> tf.Tensor:
    """Returns an `[M, N]` mask with one true row for each episode."""
    is_first = tf.equal(batch.episode_ids, tf.range(batch.episode_ids.shape[1]))
    return is_first & tf.not_equal(batch.weights, 0)
