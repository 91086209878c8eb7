"""A network that is trained beside a PPO agent, with its own optimizer and loss."""

import copy
from collections.abc import Callable

import keras
import tensorflow as tf

from tfa_ppo._core import model_variables
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._optimization import compilation, numeric_checks, optimizers
from tfa_ppo._optimization.gradient_step import GradientStep, LossFunction
from tfa_ppo._optimization.minibatches import Minibatches, RowBatch
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.networks._layers import NetworkLike
from tfa_ppo.trajectories.time_step import StepType

_MAX_GRADIENT_NORM = 0.5


class AuxiliaryNetwork:
    """Maps the input of an agent's critic to a scalar. It is no part of the agent's state.

    Args:
        agent: Provides the observation normalizer, the replicas and the compile boundary.
        network: A value network without recurrent state.
        loss: The function that `run_epochs` minimizes.
        learning_rate: Adam's step size.
        seed: The seed of the minibatch order.
    """

    def __init__(
        self,
        agent: PPOAgent,
        network: NetworkLike,
        loss: LossFunction,
        learning_rate: float,
        seed: int,
    ) -> None:
        self._agent, self._network = agent, network
        self._networks = copy.copy(agent._networks)
        self._networks.critic = network
        # As a function, the rate is not a variable of the state, so a resume may change it.
        adam = keras.optimizers.Adam(lambda: learning_rate, epsilon=1e-5)
        self._optimizer = optimizers.wrap_optimizer(adam, [network])
        self._step = GradientStep(
            loss, {"cost": network}, self._optimizer, agent._replicas, max_norm=_MAX_GRADIENT_NORM
        )
        self._random_stream = RandomStream(seed, "minibatches")

    def predict(self, observation: ValueNest) -> tf.Tensor:
        """Returns the `[B, T]` outputs for raw `[B, T]` observations, or `[N]` for `[N]`."""
        leaf = tf.nest.flatten(observation)[0]
        inner_rank = tf.nest.flatten(self._agent.time_step_spec.observation)[0].shape.rank
        outer_rank = leaf.shape.rank - inner_rank
        step_type = tf.fill(tf.shape(leaf)[:outer_rank], StepType.MID)
        step_type = tf.ensure_shape(step_type, leaf.shape[:outer_rank])
        return self._networks.run_critic(observation, step_type, (), False)[0]

    def compile_update(
        self, update: Callable[[compilation.CompileBoundary, Nest], Nest]
    ) -> compilation.CompiledUpdate:
        """Compiles `update`, which calls `predict` and `run_epochs`, like the agent's update."""
        return compilation.CompiledUpdate(
            update,
            self._agent._get_update().compiled.boundary,
            compilation.Probe(self.predict, self._agent.time_step_spec.observation),
            self._agent._replicas.distributed,
            self._step.device,
        )

    def run_epochs(
        self,
        batch: RowBatch,
        minibatch_size: int | None,
        epochs: int,
        boundary: compilation.CompileBoundary,
        has_sequences: bool = False,
    ) -> tf.Tensor:
        """Minimizes the loss, and returns a code of `numeric_checks`.

        Args:
            batch: `[B, T]` rows.
            minibatch_size: The number of rows in a minibatch, or None for all.
            epochs: The number of passes over `batch`.
            boundary: How much of the update XLA compiles.
            has_sequences: Whether a minibatch consists of whole sequences of `T` rows.
        """
        seed = self._random_stream.next()
        minibatches = Minibatches(
            batch,
            minibatch_size,
            None,
            has_sequences,
            epochs,
            seed,
            self._agent._replicas.reduce_max,
        )
        no_error = tf.constant(numeric_checks.NONE)
        return self._step.run_epochs(minibatches, seed, no_error, boundary).error_code

    def get_variables(self) -> dict[str, tf.Variable]:
        """Returns the weights and the training state, by their keys in a checkpoint."""
        return {
            **model_variables.get_variables_by_path({"network": self._network}),
            **self._optimizer.get_state_variables(),
            "random/minibatches": self._random_stream.state,
        }
