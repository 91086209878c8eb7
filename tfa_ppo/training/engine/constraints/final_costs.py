"""Redistributes the cost of an `info/final/KEY` constraint over the steps of its episode."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import model_variables
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo.agents.ppo._cost_model import CostModel
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.engine.constraints.costs import RolloutCosts
from tfa_ppo.training.engine.constraints.episode_buffer import EpisodeBuffer
from tfa_ppo.training.engine.rollouts.protocol import Rollout


class FinalCostRedistributor:
    """Trains a `CostModel` on recent episodes, and gives each step its predicted cost.

    An episode's last step also gets the model's residual, so that what no observation explains
    still has a cost. It is scaled by the fraction of the episode that GAE reaches from that step:
    the rest arose earlier, and would dominate the standardized advantages as noise.

    Args:
        agent: The agent that collects the rollouts.
        env_count: The batch size of a rollout.
        rollout_steps: The length of a rollout.
        seed: Determines the initial weights and the sampling of steps.
    """

    def __init__(self, agent: PPOAgent, env_count: int, rollout_steps: int, seed: int) -> None:
        self._model = CostModel(agent, agent_factory.build_auxiliary_critic(agent, seed), seed)
        self._buffer = EpisodeBuffer(env_count, rollout_steps)
        self._random_stream = RandomStream(seed, "episode samples")
        self._gae_decay = agent._settings.discount_factor * agent._settings.lambda_value

    def redistribute_costs(
        self, rollout: Rollout, measured: RolloutCosts, has_final_value: bool
    ) -> np.ndarray:
        """Returns the `[B, T]` costs that replace `measured.costs`.

        Args:
            rollout: The rows that follow those of the last call.
            measured: The constraint's measurements in `rollout`.
            has_final_value: Whether an episode with a final value ended in any worker's rollout.
        """
        rows = rollout.experience
        # A step's cost is that of the observation it leads to, which may be the episode's last.
        next_observation = tree.map_structure(
            lambda leaf, final: np.concatenate([leaf[:, 1:], np.asarray(final)[:, None]], 1),
            rows.observation,
            rollout.final_time_step.observation,
        )
        last_steps = self._buffer.add_rollout(
            rows._replace(observation=next_observation),
            np.where(measured.is_reported, measured.costs, np.nan),
            self._random_stream.create_next_generator(),
        )
        batch = self._buffer.pack_episodes(next_observation)
        costs, residuals = self._model.train(batch, next_observation, has_final_value)
        mean_length = np.sum(batch.weights) / max(len(residuals), 1)
        residuals /= max(mean_length * (1 - self._gae_decay), 1)
        for index, residual in zip(reversed(last_steps), residuals, strict=False):
            costs[index] += residual
        return costs

    def get_state(self) -> dict[str, Any]:
        variables = model_variables.get_state(self._get_variables())
        return {"variables": variables, "episodes": self._buffer.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        model_variables.set_state(self._get_variables(), state["variables"])
        self._buffer.set_state(state["episodes"])

    def _get_variables(self) -> dict[str, tf.Variable]:
        return self._model.get_variables() | {"random/samples": self._random_stream.state}
