"""Stores a group's turns in chronological order, and regroups them into per-agent sequences."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tree

from tfa_ppo._core import memory_limit
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.step_types import LAST
from tfa_ppo._numpy_inference.protocols import TensorPolicy
from tfa_ppo._optimization import training_batch
from tfa_ppo.multi_agent._turns import Turns, index_nest
from tfa_ppo.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory


class TrainArguments(NamedTuple):
    """The arguments of `agent.train`."""

    experience: Trajectory
    weights: np.ndarray
    final_time_step: TimeStep


class TurnLog:
    """A rollout buffer. Agents act at different rates, so turns are concatenated, not padded.

    Args:
        policy: The collect policy, which provides the specs.
        row_count: The number of sequences: the group's agents in all environments.
        capacity: The maximum number of turns in one rollout, including those carried over from the
            previous rollout and those passed to `close`.
    """

    def __init__(self, policy: TensorPolicy, row_count: int, capacity: int) -> None:
        row_spec: Nest = array_spec.ArraySpec((), np.int32)
        self.spec = array_spec.as_array_spec(
            Turns(row_spec, policy.time_step_spec, policy.action_spec, policy.info_spec)
        )
        self.buffer = PyUniformReplayBuffer(self.spec, capacity)
        self._row_count, self._capacity = row_count, capacity
        self.nbytes = capacity * memory_limit.get_spec_bytes(self.spec)

    def add(self, turns: Turns, mask: np.ndarray) -> None:
        """Appends the elements of `turns` that the boolean `mask` selects."""
        count = np.count_nonzero(mask)
        if self.buffer.size + count > self._capacity:
            raise OverflowError(f"a rollout has more than capacity={self._capacity} turns")
        if count:
            self.buffer.add_block(index_nest(turns, None if count == len(mask) else (None, mask)))

    def close(
        self,
        rows: np.ndarray,
        time_step: TimeStep,
        mask: np.ndarray,
        reduce_max: Callable[[int], int] = int,
    ) -> tuple[TrainArguments, Turns]:
        """Ends a rollout at the turns that have no action yet, and clears the log.

        Args:
            rows: The agent row index of each of those turns.
            time_step: Their time steps.
            mask: Selects the turns to append.
            reduce_max: Maps the length of the longest local sequence to the maximum over all
                workers.

        Returns:
            A `[row_count, T]` training batch, and the turns whose outcome is still pending. In the
                batch those have weight 0: they only bootstrap the previous turn. The padding, which
                extends to the length that the agent would pad to, also has weight 0.
        """
        acted_count = self.buffer.size
        zeros = tree.map_structure(
            lambda spec: np.zeros((len(rows), *spec.shape), spec.dtype), self.spec[2:]
        )
        self.add(Turns(rows, time_step, *zeros), mask)
        if not self.buffer.size:  # Padding needs a turn to copy.
            self.add(Turns(rows, time_step, *zeros), np.arange(len(rows)) == 0)
        turns = index_nest(self.buffer.gather_all(), 0)
        self.buffer.clear()

        # `log_indices[r, t]` is the index in the log of turn t of row r, where `valid_mask` is set.
        counts = np.bincount(turns.row, minlength=self._row_count)
        length = training_batch.get_padded_length(
            reduce_max(int(counts.max())) - 1, self._row_count
        )
        valid_mask = np.arange(length + 1) < counts[:, None]
        log_indices = np.zeros(valid_mask.shape, np.intp)
        log_indices[valid_mask] = np.argsort(turns.row, kind="stable")
        step_type = np.where(valid_mask, turns.time_step.step_type[log_indices], np.int32(LAST))
        current_indices, next_indices = log_indices[:, :-1], log_indices[:, 1:]
        observation, action, info = index_nest(
            (turns.time_step.observation, turns.action, turns.info), current_indices
        )
        experience = Trajectory(
            step_type[:, :-1],
            observation,
            action,
            info,
            step_type[:, 1:],
            turns.time_step.reward[next_indices] * valid_mask[:, 1:],
            turns.time_step.discount[next_indices] * valid_mask[:, 1:],
        )
        weights = (valid_mask[:, 1:] & (experience.step_type != LAST)).astype(np.float32)
        final = index_nest(turns.time_step, log_indices[:, -1])._replace(step_type=step_type[:, -1])

        last_indices = log_indices[counts > 0, counts[counts > 0] - 1]
        pending_indices = last_indices[
            (last_indices < acted_count) & (turns.time_step.step_type[last_indices] != LAST)
        ]
        return TrainArguments(experience, weights, final), index_nest(turns, pending_indices)
