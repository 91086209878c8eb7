"""Episode returns and lengths from blocks of trajectory rows, in NumPy."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from tfa_ppo._core.step_types import FIRST, LAST, MID
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.trajectory import Trajectory


class EpisodeTracker:
    """Accumulates each environment's return and length, and stores those of finished episodes.

    Boundary and padding rows (step type LAST) add no reward and no length. A FIRST row clears the
    totals, so an episode that a reset interrupted is never reported.
    """

    def __init__(self) -> None:
        # Column 0 is the return and column 1 the length.
        self._running = np.zeros((0, 2))
        self._finished: list[np.ndarray] = []

    def add_block(self, trajectory: Trajectory) -> None:
        """Adds `[B, T]` rows; reads only `step_type`, `next_step_type` and `reward`."""
        self.add_rows(trajectory.step_type, trajectory.next_step_type, trajectory.reward)

    def add_rows(self, step_type: ArrayLike, next_step_type: ArrayLike, reward: ArrayLike) -> None:
        """Adds rows given as three `[B, T]` fields of a `Trajectory`."""
        step_type, reward = np.asarray(step_type), np.asarray(reward)
        if step_type.ndim != 2 or reward.shape != step_type.shape:
            raise UserError(
                f"Episode metrics need one reward for each [B, T] row, but step_type has shape "
                f"{step_type.shape} and reward {reward.shape}; sum a vector reward first."
            )
        if not step_type.size:
            return
        batch_size, step_count = step_type.shape
        is_first = step_type == FIRST
        is_valid = step_type != LAST
        is_episode_end = is_valid & (np.asarray(next_step_type) == LAST)
        carried_totals = self._get_carried_totals(is_first[:, 0])

        # Split the flattened block into segments at each start of an episode or of a batch row.
        is_segment_start = is_first
        is_segment_start[:, 1:] |= is_episode_end[:, :-1]
        is_segment_start[:, 0] = True
        start_indices = np.flatnonzero(is_segment_start)
        end_indices = np.append(start_indices[1:], batch_size * step_count) - 1
        totals = np.empty((start_indices.size, 2))
        totals[:, 0] = np.add.reduceat(
            np.where(is_valid, reward, 0).ravel(), start_indices, dtype=np.float64
        )
        totals[:, 1] = np.add.reduceat(is_valid.ravel(), start_indices, dtype=np.int64)
        totals[start_indices % step_count == 0] += carried_totals

        is_finished, end_times = is_episode_end.ravel()[end_indices], end_indices % step_count
        if is_finished.any():
            self._finished.append(
                totals[is_finished][np.argsort(end_times[is_finished], kind="stable")]
            )
            totals[is_finished] = 0
        self._running = totals[end_times == step_count - 1]

    def try_add_mid_row(
        self, step_type: ArrayLike, next_step_type: ArrayLike, reward: ArrayLike
    ) -> bool:
        """Adds one unbatched row if both its step types are MID, and returns whether it did.

        This is a fast path for the most common row. The caller passes other rows to `add_rows`.
        """
        is_inside = len(self._running) == 1 and step_type == MID and next_step_type == MID
        if not is_inside or not isinstance(reward, np.ndarray | np.generic) or reward.ndim:
            return False
        self._running[0, 0] += float(reward)
        self._running[0, 1] += 1
        return True

    def pop(self) -> tuple[np.ndarray, np.ndarray]:
        """Removes the finished episodes and returns their `(returns, lengths)`, oldest first."""
        finished = self._concatenate_finished()
        self._finished = []
        return finished[:, 0], finished[:, 1].astype(np.int64)

    def get_current_length(self, env_index: int) -> int:
        """Returns the number of steps in the unfinished episode of environment `env_index`."""
        return int(self._running[env_index, 1]) if len(self._running) else 0

    def get_state(self) -> dict[str, np.ndarray]:
        return {"running": self._running.copy(), "finished": self._concatenate_finished()}

    def set_state(self, state: Mapping[str, ArrayLike]) -> None:
        self._running = np.array(state["running"], np.float64).reshape(-1, 2)
        self._finished = [np.array(state["finished"], np.float64).reshape(-1, 2)]

    def _concatenate_finished(self) -> np.ndarray:
        """Returns the finished episodes as `[N, 2]` rows of return and length, oldest first."""
        return np.concatenate([np.zeros((0, 2)), *self._finished])

    def _get_carried_totals(self, is_first: np.ndarray) -> np.ndarray:
        """Returns the `[B, 2]` totals from earlier blocks, with zeros where `is_first`."""
        if len(self._running) == len(is_first):
            return np.where(is_first[:, None], 0, self._running)
        if len(self._running) and not is_first.all():
            raise UserError(
                f"This metric tracks {len(self._running)} environments but got rows from "
                f"{len(is_first)}; use a separate metric for each batch of environments."
            )
        return np.zeros((len(is_first), 2))
