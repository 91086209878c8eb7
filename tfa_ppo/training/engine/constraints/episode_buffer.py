"""Keeps samples of the observations of recent episodes, each with its episode's final value."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tree

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo.agents.ppo._cost_model import EpisodeBatch
from tfa_ppo.trajectories.trajectory import Trajectory

_MAX_SAMPLE_SIZE = 128  # Observations of one episode.
_MIN_EPISODES_PER_MINIBATCH = 16
_ROLLOUTS_KEPT = 4


class _EpisodeSample(NamedTuple):
    """A uniform sample of an episode's steps: those with the lowest random priorities."""

    leaves: list[np.ndarray]  # Of the observations, `[sample_size, ...]`.
    priorities: np.ndarray
    length: int
    value: float = np.nan


class EpisodeBuffer:
    """Holds about five rollouts of observations, however long the episodes are.

    Args:
        env_count: The batch size of a rollout.
        rollout_steps: The length of a rollout.
    """

    def __init__(self, env_count: int, rollout_steps: int) -> None:
        self._sample_size = min(_MAX_SAMPLE_SIZE, rollout_steps)
        minibatch_size = _MIN_EPISODES_PER_MINIBATCH * self._sample_size
        minibatch_count = -(-_ROLLOUTS_KEPT * env_count * rollout_steps // minibatch_size)
        self._shape = (minibatch_count, minibatch_size)
        self._unfinished: list[_EpisodeSample | None] = [None] * env_count
        self._finished: list[_EpisodeSample] = []  # Oldest first.

    def add_rollout(
        self, rows: Trajectory, values: np.ndarray, rng: np.random.Generator
    ) -> list[tuple[int, int]]:
        """Adds `[B, T]` rows, and returns the last row's index of each new episode, oldest first.

        Args:
            rows: Only `step_type`, `next_step_type` and `observation` are read.
            values: `[B, T]`, read at each episode's last step. NaN discards that episode.
            rng: Samples the steps of long episodes.
        """
        leaves, priorities = tree.flatten(rows.observation), rng.random(rows.step_type.shape)
        finished = {}
        for env_index, step_type in enumerate(rows.step_type):
            columns = np.flatnonzero(step_type != LAST)
            for segment in np.split(columns, np.flatnonzero(step_type[columns] == FIRST)):
                if not len(segment):
                    continue
                index, end = (env_index, segment), (env_index, int(segment[-1]))
                sample = self._merge_samples(
                    None if step_type[segment[0]] == FIRST else self._unfinished[env_index],
                    _EpisodeSample([x[index] for x in leaves], priorities[index], len(segment)),
                )
                is_finished = rows.next_step_type[end] == LAST
                self._unfinished[env_index] = None if is_finished else sample
                if is_finished and not np.isnan(values[end]):
                    finished[end] = sample._replace(value=float(values[end]))
        last_steps = sorted(finished, key=lambda end: end[1])
        self._finished += [finished[end] for end in last_steps]
        return last_steps

    def pack_episodes(self, observation: ValueNest) -> EpisodeBatch:
        """Returns the finished episodes that fit in a batch, newest first, and discards the rest.

        Args:
            observation: `[B, T]` observations. The first fills the batch's unused rows.
        """
        (minibatch_count, minibatch_size), shape = self._shape, self._shape
        leaves = [np.full((*shape, *x.shape[2:]), x[0, 0]) for x in tree.flatten(observation)]
        weights, values = np.zeros((2, *shape), np.float32)
        episode_ids = np.zeros(shape, np.int32)
        minibatch = offset = episode_count = 0
        for sample in reversed(self._finished):
            size = len(sample.priorities)
            if offset + size > minibatch_size:
                minibatch, offset = minibatch + 1, 0
            if minibatch == minibatch_count:
                break
            index = (minibatch, slice(offset, offset + size))
            for leaf, sample_leaf in zip(leaves, sample.leaves, strict=True):
                leaf[index] = sample_leaf
            weights[index], episode_ids[index] = sample.length / size, offset
            values[minibatch, offset] = sample.value
            offset, episode_count = offset + size, episode_count + 1
        del self._finished[: len(self._finished) - episode_count]
        return EpisodeBatch(tree.unflatten_as(observation, leaves), episode_ids, values, weights)

    def get_state(self) -> dict[str, Any]:
        return {
            "unfinished": [sample and sample._asdict() for sample in self._unfinished],
            "finished": [sample._asdict() for sample in self._finished],
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._unfinished = [sample and _EpisodeSample(**sample) for sample in state["unfinished"]]
        self._finished = [_EpisodeSample(**sample) for sample in state["finished"]]

    def _merge_samples(
        self, earlier: _EpisodeSample | None, later: _EpisodeSample
    ) -> _EpisodeSample:
        """Returns a sample of the steps of two consecutive segments of an episode."""
        leaves, priorities, length, _ = later
        if earlier is not None:
            leaves = [np.concatenate(pair) for pair in zip(earlier.leaves, leaves, strict=True)]
            priorities = np.concatenate([earlier.priorities, priorities])
            length += earlier.length
        kept = np.argsort(priorities)[: self._sample_size]
        return _EpisodeSample([leaf[kept] for leaf in leaves], priorities[kept], length)
