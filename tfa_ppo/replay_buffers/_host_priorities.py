"""Prioritized sampling of windows from a `HostStore`. `_priorities` defines the terms."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from tfa_ppo._core import interrupts
from tfa_ppo._core.sum_tree import MIN_PRECISE_TOTAL, SumTree
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _priorities, _state
from tfa_ppo.replay_buffers._episode_boundaries import BoundaryMode
from tfa_ppo.replay_buffers._host_sampling import HostSampler, UniformRandomFunction
from tfa_ppo.replay_buffers._host_store import HostStore
from tfa_ppo.replay_buffers._state import BufferState

_ROWS_PER_CHUNK = 2**14
_INVALID_MASK_KEY: tuple[int, int, BoundaryMode] = (0, 1, "cross")


class PrioritizedHostSampler(HostSampler):
    """Samples windows in proportion to `priority ** exponent`. Every method is atomic.

    A sample's info is the id and the probability of each window.
    """

    def __init__(self, store: HostStore, seed: int | None, exponent: float) -> None:
        super().__init__(store, seed)
        self._exponent, self._max_valid_priority = exponent, _priorities.get_max_priority(exponent)
        self._row_count = store.ring.batch_size * store.ring.length
        self._priorities = np.zeros(self._row_count)
        self._priorities_by_env = self._priorities.reshape(store.ring.length, -1).T
        self._is_valid_start = np.zeros(self._row_count, bool)
        self.reset(0)

    def get_next_id(self) -> int:
        """Returns the id of the next row to be added."""
        return self.first_id + self._store.step_count * self._store.ring.batch_size

    def reset(self, first_id: int) -> None:
        """Discards every priority, and makes `first_id` the id of row number 0. Idempotent."""
        with self._store.lock:
            self.first_id = first_id
            self._tree, self._max_priority = SumTree(self._row_count), 1.0
            self._is_valid_start[:] = False
            self._initialized_end = 0  # Rows from this step index on have no priority yet.
            # The end step index, window length and mode of `_is_valid_start`.
            self._mask_key = _INVALID_MASK_KEY

    def update(self, ids: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """Sets the `priorities` of `ids`, ignoring the ids of overwritten rows.

        Raises:
            UserError: If the shapes differ, or an id or a priority is invalid. Nothing is changed.
        """
        ids, priorities = np.asarray(ids), np.asarray(priorities, np.float64)
        if ids.shape != priorities.shape:
            raise _priorities.create_shape_error(ids.shape, priorities.shape)
        if not ids.size:
            return
        if ids.dtype.kind not in "iu":
            raise UserError(f"ids must be the integers of a sample's info, got {ids.dtype}")
        min_priority, max_priority = priorities.min(), priorities.max()
        if not (min_priority >= 0 and max_priority <= self._max_valid_priority):
            invalid_priority = min_priority if min_priority < 0 else max_priority
            raise UserError(
                f"{_priorities.describe_valid_range(self._exponent)}; got {invalid_priority}"
            )
        with self._store.lock:
            row_numbers = np.subtract(ids.ravel(), self.first_id, dtype=np.int64, casting="unsafe")
            priorities = priorities.ravel()
            end = self._store.step_count * self._store.ring.batch_size
            min_row_number, max_row_number = row_numbers.min(), row_numbers.max()
            if min_row_number < -self.first_id or max_row_number >= end:
                unknown_id = self.first_id + (
                    max_row_number if max_row_number >= end else min_row_number
                )
                raise UserError(
                    f"ids contains {unknown_id}, which was never assigned to a row; pass the "
                    "ids of a sample"
                )
            oldest_row_number = max(end - self._row_count, 0)
            if min_row_number < oldest_row_number:
                row_numbers, priorities = (
                    row_numbers[row_numbers >= oldest_row_number],
                    priorities[row_numbers >= oldest_row_number],
                )
                max_priority = priorities.max(initial=0)
            self._initialize_new_rows()
            indices = row_numbers % self._row_count

            def write() -> None:
                self._max_priority = max(self._max_priority, float(max_priority))
                self._priorities[indices] = priorities
                self._tree.set(
                    indices, priorities**self._exponent * self._is_valid_start.take(indices)
                )

            interrupts.run_to_completion(write)

    def serialize(self) -> _priorities.SavedPriorities:
        """Returns the priorities, read lazily. Hold the store's lock until they are written."""
        self._initialize_new_rows()
        ring = self._store.ring
        values = _state.stream_field(
            lambda env_indices, step_indices: self._priorities_by_env[
                env_indices, step_indices % ring.length
            ],
            ring.batch_size,
            self._store.get_step_indices(),
        )
        return _priorities.SavedPriorities(values, self._max_priority, self.first_id)  # type: ignore[arg-type]

    def prepare_restore(self, state: BufferState, step_count: int) -> Callable[[], None]:
        """Validates `state`, and returns a function that restores the generator and priorities."""
        store, restore_generator = self._store, super().prepare_restore(state, step_count)
        saved = _priorities.decode_priorities(
            state, (store.ring.batch_size, step_count), self._exponent
        )
        first_id = self.get_next_id() if saved is None else saved.first_id

        def restore() -> None:
            restore_generator()
            self.reset(first_id)
            if saved is not None:
                self._max_priority, self._initialized_end = saved.highest, store.step_count
                for offset, [block] in _state.iterate_blocks([saved.values]):
                    start = store.get_step_indices().start + offset
                    for slots, offsets in store.ring.split_at_wrap(start, block.shape[1]):
                        self._priorities_by_env[:, slots] = block[:, offsets]

        return restore

    def _select_windows(
        self,
        random: UniformRandomFunction,
        sample_count: int,
        step_count: int,
        boundary_mode: BoundaryMode,
    ) -> list[np.ndarray]:
        """Returns the row numbers, ids and probabilities of windows sampled from the sum tree."""
        store = self._store
        if self._mask_key != (store.step_count, step_count, boundary_mode):
            self._update_valid_starts(step_count, boundary_mode)
        tree, total = self._tree, self._tree.total()
        if total < MIN_PRECISE_TOTAL:
            if not self._is_valid_start.any():
                raise self._create_no_window_error(step_count, boundary_mode)
            tree = self._build_rescaled_tree()
            total = tree.total()
        indices = tree.draw(random, sample_count)
        oldest_row_number = max(store.step_count * store.ring.batch_size - self._row_count, 0)
        row_numbers = (indices - oldest_row_number) % self._row_count + oldest_row_number
        probabilities = (tree.weights.take(indices) / total).astype(np.float32)
        return [row_numbers, row_numbers + self.first_id, probabilities]

    def _build_rescaled_tree(self) -> SumTree:
        """Returns a tree whose largest weight is 1, for priorities whose powers underflow."""
        indices = np.flatnonzero(self._is_valid_start)
        priorities = self._priorities.take(indices)
        if not priorities.any():
            raise UserError("every window has priority 0; add a small number to priorities")
        tree = SumTree(self._row_count)
        tree.set(indices, (priorities / priorities.max()) ** self._exponent)
        return tree

    def _initialize_new_rows(self) -> None:
        """Assigns the maximum priority so far to the rows added since the last call."""
        end, ring = self._store.step_count, self._store.ring
        if self._initialized_end < end:
            for slots, _ in ring.split_at_wrap(
                self._initialized_end, min(end - self._initialized_end, ring.length)
            ):
                self._priorities_by_env[:, slots] = self._max_priority
            self._initialized_end = end

    def _update_valid_starts(self, step_count: int, boundary_mode: BoundaryMode) -> None:
        """Updates the valid-start mask and the sum tree for windows of `step_count` steps."""
        self._initialize_new_rows()
        end, (batch_size, length) = self._store.step_count, self._store.ring
        last_end, last_step_count, last_mode = self._mask_key
        # Far from the newest step, the window length matters only in mode "within".
        is_mask_reusable = boundary_mode == last_mode and (
            boundary_mode != "within" or step_count == last_step_count
        )
        first_index = last_end - max(step_count, last_step_count) if is_mask_reusable else 0
        # If this call is interrupted, the next one recomputes all rows.
        self._mask_key = _INVALID_MASK_KEY
        stride = -(-_ROWS_PER_CHUNK // batch_size)
        for start in range(max(first_index, end - length, 0), end, stride):
            stop = min(start + stride, end)
            indices = np.arange(start * batch_size, stop * batch_size) % self._row_count
            self._is_valid_start[indices] = is_valid_start = self._get_valid_starts(
                start, stop, step_count, boundary_mode
            )
            self._tree.set(
                indices, self._priorities.take(indices) ** self._exponent * is_valid_start
            )
        self._mask_key = end, step_count, boundary_mode
