"""Stores the transitions of one environment as the rows of a rollout."""

from typing import TypedDict

import numpy as np
import numpy.typing as npt
import tree

from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.trajectories.trajectory import Trajectory

_FIRST, _MID, _LAST = ts.StepType.FIRST, ts.StepType.MID, ts.StepType.LAST


class TransitionState(TypedDict):
    """The entries of a `TransitionStore` in a `StepwiseAgent` file."""

    rows: dict[str, np.ndarray] | None  # The `[1, T]` fields of a `Trajectory`.
    step_type: int
    next_state: np.ndarray | None
    unclipped: tuple[list[bytes], np.ndarray]


class TransitionStore:
    """The rows since the last update: one per transition, and a boundary row per episode.

    Args:
        row_spec: The array specs of one row, without `policy_info`.
        capacity: The maximum number of rows.
    """

    def __init__(self, row_spec: Trajectory, capacity: int) -> None:
        self.buffer = PyUniformReplayBuffer(row_spec, capacity)
        self._next_step_type = _FIRST
        self._next_state: np.ndarray | None = None
        # Sampled actions, by the bytes of their state and of the clipped action.
        self._unclipped_actions: dict[bytes, np.ndarray] = {}

    def record_clipping(self, state: np.ndarray, clipped: np.ndarray, sampled: np.ndarray) -> None:
        """Makes `add` store `sampled` when it receives `state` with the action `clipped`."""
        self._unclipped_actions[state.tobytes() + clipped.tobytes()] = sampled
        if len(self._unclipped_actions) > self.buffer.capacity:
            del self._unclipped_actions[next(iter(self._unclipped_actions))]

    def add(
        self,
        state: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        next_state: np.ndarray | None,
        *,
        is_episode_end: bool,
        discount: float,
    ) -> None:
        """Appends a validated transition, or raises a `UserError` if the buffer is full.

        Args:
            state: The observation.
            action: The action that the environment received.
            reward: The action's reward.
            next_state: The next observation, if it is known.
            is_episode_end: Whether the episode terminated or was truncated.
            discount: 0 after a termination, and otherwise 1.
        """
        if self.buffer.size + 1 + is_episode_end > self.buffer.capacity:
            raise UserError(
                f"The agent holds {self.buffer.size} rows, and its capacity is "
                f"{self.buffer.capacity}; call update() more often, or raise capacity."
            )
        action = self._unclipped_actions.pop(state.tobytes() + action.tobytes(), action)
        next_step_type = _LAST if is_episode_end else _MID
        self._add_row(self._next_step_type, state, action, next_step_type, reward, discount)
        if is_episode_end:
            self._add_row(_LAST, state if next_state is None else next_state, action, _FIRST, 0, 1)
        self._next_step_type = _FIRST if is_episode_end else _MID
        self._next_state = next_state

    def get_rollout(self) -> tuple[Trajectory, ts.TimeStep]:
        """Returns the `[1, T]` rows whose successor is known, and the time step after them.

        Raises:
            UserError: There is no such row.
        """
        if self.buffer.size <= self._has_pending_row:
            raise UserError("There is nothing to learn from yet; call store_transition first.")
        rows = self.buffer.gather_all()
        observation = (
            rows.observation[:, -1] if self._next_state is None else self._next_state[None]
        )
        if self._has_pending_row:
            rows = tree.map_structure(lambda leaf: leaf[:, :-1], rows)
        reward, discount = np.zeros(1, np.float32), np.ones(1, np.float32)
        return rows, ts.TimeStep(rows.next_step_type[:, -1], reward, discount, observation)

    def remove_rollout(self) -> None:
        """Removes the rows that `get_rollout` returns."""
        if not self._has_pending_row:
            self.buffer.clear()
            return
        last_row = tree.map_structure(lambda leaf: leaf[:, -1], self.buffer.gather_all())
        self.buffer.clear()
        self.buffer.add_batch(last_row)

    def get_state(self) -> TransitionState:
        """Returns the rows, the position in the episode and the unclipped actions."""
        unclipped = self._unclipped_actions
        return {
            "rows": self.buffer.gather_all()._asdict() if self.buffer.size else None,
            "step_type": int(self._next_step_type),
            "next_state": self._next_state,
            "unclipped": (list(unclipped), np.array(list(unclipped.values()))),
        }

    def set_state(self, state: TransitionState) -> None:
        """Restores a result of `get_state` into this store, which must be empty."""
        if state["rows"] is not None:
            self.buffer.add_block(Trajectory(**state["rows"]))
        self._next_step_type = np.asarray(state["step_type"], np.int32)
        self._next_state = state["next_state"]
        self._unclipped_actions = dict(zip(*state["unclipped"], strict=True))

    @property
    def _has_pending_row(self) -> bool:
        """Whether the last row is in mid-episode, and its next state is unknown."""
        return bool(self._next_step_type == _MID and self._next_state is None)

    def _add_row(
        self,
        step_type: np.ndarray,
        state: np.ndarray,
        action: np.ndarray,
        next_step_type: np.ndarray,
        reward: npt.ArrayLike,
        discount: float,
    ) -> None:
        rewards, discounts = np.array([[reward], [discount]], np.float32)
        self.buffer.add_batch(
            Trajectory(
                step_type[None],
                state[None],
                action[None],
                (),
                next_step_type[None],
                rewards,
                discounts,
            )
        )
