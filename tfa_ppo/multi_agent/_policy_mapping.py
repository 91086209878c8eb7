"""Maps each agent of a batch of multi-agent environments to a policy, and runs the step loop."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import tree

from tfa_ppo._core.step_types import LAST
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import FinishedEpisode, MultiAgentBatch
from tfa_ppo._env_runtime.multi_agent.multi_agent_env import EpisodeProgress
from tfa_ppo._env_runtime.step_loop import run_loop
from tfa_ppo._numpy_inference.input_checks import RowError
from tfa_ppo._rollout.episode_length_monitor import has_time_limit
from tfa_ppo._rollout.stop_conditions import (
    EpisodeQuotas,
    argsort_by_episode_index,
    plan_episode_seeds,
)
from tfa_ppo.errors import TrainingError
from tfa_ppo.multi_agent._turns import Player, Turns
from tfa_ppo.trajectories.policy_step import PolicyStep

# Receives a group's name, its turns with their actions, and a mask of the turns that the group's
# own player took.
TurnRecorder = Callable[[str, Turns, np.ndarray], None]
# Receives the index of a batch step, and the episodes that ended in it.
EpisodeCallback = Callable[[int, list[FinishedEpisode]], None]


class PolicyMapping:
    """A batch of multi-agent environments with a player assigned to every agent.

    Attributes:
        players: By group. They control every agent that is not assigned to `opponents`.
        opponents: The opponents, by group.
        is_opponent: Boolean `[env_count, agent_count]`. Change a row only when its episode starts.
        calls_idle_players: Whether players without a turn are called too. Their random numbers then
            depend only on the batch step, and not on the other environments.
    """

    def __init__(
        self,
        env_batch: MultiAgentBatch,
        players: Mapping[str, Player],
        calls_idle_players: bool = False,
    ) -> None:
        self.env_batch, self.players, self.calls_idle_players = (
            env_batch,
            players,
            calls_idle_players,
        )
        self.opponents: Mapping[str, Player] = {}
        self.is_opponent = np.zeros((env_batch.num_envs, len(env_batch.agent_slots)), bool)

    def get_learner_mask(self, group_name: str) -> np.ndarray:
        """Returns a mask of the slots in the group's batch that hold a turn of its own player."""
        batch, agent_indices = (
            self.env_batch.batches[group_name],
            self.env_batch.groups[group_name].agent_indices,
        )
        return batch.present & ~self.is_opponent[:, agent_indices].ravel()[batch.rows]

    def collect(
        self, batch_steps: range, record: TurnRecorder, on_finished: EpisodeCallback
    ) -> None:
        """Continues the current episodes for some batch steps of a rollout.

        Args:
            batch_steps: The indices of those batch steps.
            record: Receives each group's turns at each step.
            on_finished: Receives the episodes that ended at each step.
        """
        step_indices = iter(batch_steps)
        self._run(
            batch_steps.stop.__le__,
            lambda ended: on_finished(next(step_indices), ended),
            record,
            batch_steps.start,
        )

    def run_episodes(
        self, count: int, seed: int | None = None, record: TurnRecorder | None = None
    ) -> list[EpisodeProgress]:
        """Runs `count` new episodes, assigned to the environments round-robin.

        Args:
            count: The number of episodes.
            seed: If given, the episodes are independent of what ran before.
            record: Receives each group's turns at each step.

        Returns:
            The episodes, in the order of their assignment.
        """
        quotas = EpisodeQuotas(count, self.env_batch.num_envs, has_time_limit(self.env_batch))
        episodes: list[FinishedEpisode] = []

        def record_if_active(group_name: str, turns: Turns, learner_mask: np.ndarray) -> None:
            if record:
                agent_count = len(self.env_batch.groups[group_name].agent_indices)
                record(group_name, turns, learner_mask & quotas.is_active[turns.row // agent_count])

        def collect_episodes(finished: list[FinishedEpisode]) -> None:
            episodes.extend(entry for entry in finished if quotas.is_active[entry.environment])
            is_episode_end = np.zeros(self.env_batch.num_envs, bool)
            is_episode_end[[index for index, _ in finished]] = True
            quotas.record_step(is_episode_end)

        self.env_batch.plan_episodes(plan_episode_seeds(count, self.env_batch.num_envs, seed))
        self.env_batch.reset()
        self._run(quotas.should_stop, collect_episodes, record_if_active)
        order = argsort_by_episode_index([entry.environment for entry in episodes])
        return [episodes[index].episode for index in order]

    def _run(
        self,
        should_stop: Callable[[int], bool],
        on_finished: Callable[[list[FinishedEpisode]], None],
        record: TurnRecorder | None = None,
        start_step: int = 0,
    ) -> None:
        """Steps `env_batch` with the players' actions until `should_stop(step_index)` is true.

        `record` receives each group's turns, and `on_finished` the episodes that each step ended.
        """
        # `env_batch` holds the current turns and each player its own state, so the loop carries
        # only what `MultiAgentBatch.step` returns.
        no_episodes: list[FinishedEpisode] = []
        run_loop(
            action_fn=lambda *_: PolicyStep(self._compute_actions(record)),
            step_fn=self.env_batch.step,
            start=(no_episodes, ()),
            should_stop=should_stop,
            listeners=[lambda _, __, finished: on_finished(finished)],
            start_step=start_step,
        )

    def _compute_actions(self, record: TurnRecorder | None) -> dict[str, np.ndarray]:
        """Returns the players' and opponents' actions by group; passes the turns to `record`."""
        actions = {}
        for group_name, batch in self.env_batch.batches.items():
            if not (self.calls_idle_players or batch.present.any()):
                continue
            learner_mask = self.get_learner_mask(group_name)
            step = self._call_player(self.players[group_name], group_name, learner_mask)
            if record:
                record(
                    group_name,
                    Turns(batch.rows, batch.time_step, step.action, step.info),
                    learner_mask,
                )
            actions[group_name] = step.action
            opponent_mask = ~learner_mask & (batch.time_step.step_type != LAST)
            if group_name in self.opponents and (self.calls_idle_players or opponent_mask.any()):
                opponent_action = self._call_player(
                    self.opponents[group_name], group_name, opponent_mask
                ).action
                merge = functools.partial(_select_rows, opponent_mask)
                actions[group_name] = tree.map_structure(merge, opponent_action, step.action)
        return actions

    def _call_player(self, player: Player, group_name: str, slot_mask: np.ndarray) -> PolicyStep:
        """Runs `player` on the group's turns. A `RowError` becomes a `TrainingError`."""
        batch = self.env_batch.batches[group_name]
        try:
            return player.act(batch.time_step, batch.rows, slot_mask)
        except RowError as error:
            raise TrainingError(
                error.format_message(self.env_batch.describe_turn(group_name, error.row))
            ) from None


def _select_rows(mask: np.ndarray, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    return np.where(mask.reshape(-1, *[1] * (if_false.ndim - 1)), if_true, if_false)
