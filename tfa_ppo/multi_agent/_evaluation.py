"""Evaluates the trained groups: mean returns and, in turn-based games, per-slot win rates."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfa_ppo._env_runtime.adapters.env_adapter import derive_seed
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import MultiAgentBatch
from tfa_ppo._env_runtime.multi_agent.multi_agent_env import EpisodeProgress
from tfa_ppo._env_runtime.step_info import ScalarTotals
from tfa_ppo._rollout.stop_conditions import split_evenly
from tfa_ppo._storage.checkpoint_schema import Snapshot
from tfa_ppo.eval.episodes import EvaluationResult
from tfa_ppo.multi_agent._actors import RandomPlayer
from tfa_ppo.multi_agent._opponents import AgentsByGroup, OpponentNetworks, OutcomeCounter
from tfa_ppo.multi_agent._policy_mapping import PolicyMapping, TurnRecorder
from tfa_ppo.multi_agent._turns import Player
from tfa_ppo.typing.types import Splitter


def evaluate_groups(
    env_batch: MultiAgentBatch,
    players: Mapping[str, Player],
    splitters: Mapping[str, Splitter | None],
    *,
    episodes: int,
    seed: int,
    summarize_info: Callable[[Sequence[ScalarTotals], Sequence[int]], dict[str, Any]],
    snapshots: Sequence[Snapshot] = (),
    build_agents: Callable[[], AgentsByGroup] = dict,
    record: TurnRecorder | None = None,
) -> dict[str, object]:
    """Runs episodes with each group's player, and reports returns averaged over agents.

    In a turn-based game that mean is `self_play_return`. The same number of episodes is then run
    against random players, divided among the agent slots, which gives `mean_return`; and the same
    number against `snapshots`, if there are any.

    Args:
        env_batch: The evaluation environments.
        players: The player of each group.
        splitters: Extracts each group's action mask for the random players.
        episodes: The number of episodes for each type of opponent.
        seed: Seeds the episodes and the opponents.
        summarize_info: Maps the info totals and the agent count of each episode to result keys.
        snapshots: Earlier policies to use as opponents.
        build_agents: Builds the agents into which `snapshots` are loaded.
        record: Receives the turns of `players`.
    """
    policy_mapping, call_counter = PolicyMapping(env_batch, players), itertools.count()

    def run_episodes(count: int) -> list[EpisodeProgress]:
        return policy_mapping.run_episodes(count, derive_seed(seed, next(call_counter)), record)

    self_play_episodes = run_episodes(episodes)
    agent_counts = [len(episode.returns) for episode in self_play_episodes]
    info = summarize_info(env_batch.pop_episode_totals(), agent_counts)
    result = _summarize_episodes(
        [compute_mean_return(episode) for episode in self_play_episodes], self_play_episodes
    )
    if env_batch.has_opponents:
        self_play_return = result["mean_return"]
        policy_mapping.opponents = {
            name: RandomPlayer(group.action_spec, splitters[name], seed + group_index)
            for group_index, (name, group) in enumerate(env_batch.groups.items())
        }
        outcomes = OutcomeCounter(env_batch)
        result = _summarize_episodes(
            *_evaluate_each_slot(policy_mapping, run_episodes, episodes, outcomes)
        )
        result |= {"self_play_return": self_play_return, **outcomes.pop("vs_random")}
        if snapshots:
            opponents = OpponentNetworks(build_agents(), env_batch)
            policy_mapping.opponents, offset = opponents.players, 0
            for snapshot, shard_size in zip(
                snapshots, split_evenly(episodes, len(snapshots)), strict=True
            ):
                opponents.load(snapshot, seed + offset)
                _evaluate_each_slot(policy_mapping, run_episodes, shard_size, outcomes, offset)
                offset += shard_size
            result |= outcomes.pop("vs_snapshots")
    return result | compute_group_returns(env_batch, self_play_episodes, "mean_return") | info


def compute_mean_return(episode: EpisodeProgress) -> float:
    """Returns the mean return of the agents that took part in `episode`."""
    return sum(episode.returns.values()) / len(episode.returns)


def compute_group_returns(
    env_batch: MultiAgentBatch, episodes: Sequence[EpisodeProgress], key: str
) -> dict[str, Any]:
    """Returns each group's mean return per agent as `GROUP/key`, or {} if there is one group."""
    metrics = {}
    for name, group in env_batch.groups.items():
        returns = [
            episode.returns[slot_index]
            for episode in episodes
            for slot_index in group.agent_indices
            if slot_index in episode.returns
        ]
        metrics[f"{name}/{key}"] = float(np.mean(returns)) if returns else None
    return metrics if len(metrics) > 1 else {}


def _evaluate_each_slot(
    policy_mapping: PolicyMapping,
    run_episodes: Callable[[int], list[EpisodeProgress]],
    episode_count: int,
    outcomes: OutcomeCounter,
    offset: int = 0,
) -> tuple[list[float], list[EpisodeProgress]]:
    """Runs episodes against the opponents, with the trained player in one agent slot at a time.

    Args:
        policy_mapping: Has the opponents. Its opponent mask is overwritten.
        run_episodes: Runs the given number of episodes.
        episode_count: The total, which is divided evenly among the slots.
        outcomes: Receives the outcome of each episode.
        offset: The number of earlier episodes. Episode `offset + k` uses that slot, modulo the slot
            count.

    Returns:
        The trained player's return in each episode, and the episodes.
    """
    slot_count = len(policy_mapping.env_batch.agent_slots)
    returns, episodes = [], []
    for index, shard_size in enumerate(split_evenly(episode_count, slot_count)):
        slot_index = (offset + index) % slot_count
        policy_mapping.is_opponent[:] = np.arange(slot_count) != slot_index
        for episode in run_episodes(shard_size):
            outcomes.add(slot_index, episode.returns)
            returns.append(episode.returns.get(slot_index, 0.0))
            episodes.append(episode)
    return returns, episodes


def _summarize_episodes(
    returns: Sequence[float], episodes: Sequence[EpisodeProgress]
) -> dict[str, object]:
    """Returns the summary statistics of `returns` and of the lengths of `episodes`."""
    lengths = [episode.length for episode in episodes]
    return EvaluationResult(np.array(returns), np.array(lengths)).summary()
