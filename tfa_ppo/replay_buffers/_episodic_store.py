"""Ring storage of variable-length episodes in NumPy arrays, accessed as flat lists of leaves.

Episode ids count up from 0, and an episode occupies slot `id % capacity`. A stored row is never
modified, so views of the rows form a snapshot that needs no copy and no lock.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tfa_ppo._core import interrupts, memory_limit
from tfa_ppo._storage.state_file import ChunkedArray
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _state
from tfa_ppo.replay_buffers._item_spec import ItemSpec
from tfa_ppo.replay_buffers._state import BufferState

# One `[T, ...]` array for each leaf.
type Rows = Sequence[np.ndarray]

NO_EPISODE = -1
_MIN_ALLOCATED_ROWS = 8
_BYTES_PER_SLOT = 17  # A pointer to the rows, an int64 length and a flag.


class EpisodicStore:
    """Stores the newest `capacity` episodes. Every public method is atomic.

    Call `add_batch`, `add_sequence`, `extend` and `extract` through `run_transaction`.

    Args:
        items: The spec of one step.
        capacity: The maximum number of episodes.
        completed_only: Whether reads exclude incomplete episodes.

    Attributes:
        episode_count: The number of episodes ever begun.
        write_count: The number of batches added since the last clear.
        thread_state: Its `result` is that of the calling thread's last committed transaction.
    """

    def __init__(self, items: ItemSpec, capacity: int, completed_only: bool) -> None:
        subject = f"a buffer of {capacity:,} episodes"
        memory_limit.check_memory(capacity * _BYTES_PER_SLOT, subject, "lower its capacity")
        self.items, self.capacity, self._completed_only = items, capacity, completed_only
        self.lock = interrupts.InterruptSafeLock()
        self._empty_rows = self._allocate_rows(0)
        self._has_warned = False
        self.thread_state = threading.local()
        # During a transaction, the previous rows, length and flag of each slot that it modified.
        self._undo_log: dict[int, tuple[Rows, int, bool]] | None = None
        self.clear(reset_ids=True)

    def clear(self, reset_ids: bool) -> None:
        """Deletes all steps. With `reset_ids`, episode ids also restart from 0."""

        def write() -> None:
            self.write_count = 0
            self._tables: list[Rows] = [self._empty_rows] * self.capacity
            self._lengths = np.zeros(self.capacity, np.int64)
            if reset_ids:
                self.episode_count = 0
                self._completed = np.zeros(self.capacity, bool)

        with self.lock:
            interrupts.run_to_completion(write)

    def run_transaction[Result](self, function: Callable[[], Result]) -> Result:
        """Returns `function()`. If that raises, as on Ctrl-C, its writes are rolled back."""
        with self.lock:
            counters = self.episode_count, self.write_count
            undo_log: dict[int, tuple[Rows, int, bool]] = {}
            try:
                self._undo_log = undo_log
                self.thread_state.result = result = function()
                self._undo_log = None
            except BaseException:
                self._undo_log = self.thread_state.result = None
                self.episode_count, self.write_count = counters
                for slot, previous in undo_log.items():
                    self._tables[slot], self._lengths[slot], self._completed[slot] = previous
                raise
        return result

    def contains(self, ids: int | np.ndarray) -> bool | np.ndarray:
        """Returns whether an id, or each id of an array, belongs to a stored episode."""
        episode_count = self.episode_count
        return (ids >= max(episode_count - self.capacity, 0)) & (ids < episode_count)

    def num_frames(self) -> int:
        with self.lock:
            return int(self._lengths.sum())

    def add_batch(
        self, ids: np.ndarray, begins: np.ndarray, ends: np.ndarray, leaves: Rows
    ) -> np.ndarray:
        """Appends row i of `leaves` to episode `ids[i]`, and returns the updated ids.

        `begins[i]` starts a new episode before the row, and `ends[i]` completes it.
        """
        with self.lock:
            updated_ids = self._begin_episodes(ids, begins)
            rows = ([leaf[i : i + 1] for leaf in leaves] for i in range(len(ids)))
            self.write_count += any(list(map(self._append_rows, updated_ids, rows, ends.tolist())))
        return np.array(updated_ids, np.int64)

    def add_sequence(
        self, episode_id: int, begins: np.ndarray, ends: np.ndarray, leaves: Rows
    ) -> int:
        """Appends `[T, ...]` leaves to an episode, and returns the id of the last one written.

        `begins` and `ends` are scalars or have shape `[T]`. Each true value of `begins` starts a
        new episode at that row.
        """
        step_count = len(leaves[0])
        split_offsets = (np.flatnonzero(begins[1:]) + 1).tolist() if begins.ndim else []
        with self.lock:
            for start, stop in itertools.pairwise([0, *split_offsets, step_count]):
                is_new, is_complete = (
                    bool((mask[start:stop] if mask.ndim else mask).any()) for mask in (begins, ends)
                )
                [episode_id] = self._begin_episodes([episode_id], [is_new])
                self._append_rows(episode_id, [leaf[start:stop] for leaf in leaves], is_complete)
        return episode_id

    def extend(
        self, ids: np.ndarray, begins: np.ndarray, completed: np.ndarray, chunks: Sequence[Rows]
    ) -> list[int]:
        """Appends `chunks[i]` to episode `ids[i]`, and returns the updated ids.

        `begins[i]` starts a new episode first, and `completed[i]` sets its completion flag.
        """
        with self.lock:
            updated_ids = self._begin_episodes(ids, begins)
            for episode_id, rows, is_complete in zip(updated_ids, chunks, completed, strict=True):
                if self._append_rows(episode_id, rows, False):
                    self._completed[episode_id % self.capacity] = is_complete
        return updated_ids

    def extract(self, slots: np.ndarray, clear: bool) -> tuple[list[Rows], np.ndarray]:
        """Returns the rows and the completion flag of each of `slots`. `clear` empties them."""
        if np.any((slots < 0) | (slots >= self.capacity)):
            raise UserError(f"locations must be from 0 to {self.capacity - 1}, got {slots}")
        with self.lock:
            extracted = [self._get_rows(slot) for slot in slots], self._completed[slots]
            for slot in slots if clear else ():
                self._clear_slot(slot)
        return extracted

    def get_episode(self, episode_id: int) -> Rows:
        """Returns views of one episode's rows. Raises `UserError` if it is not stored."""
        with self.lock:
            if not self.contains(episode_id):
                raise UserError(
                    f"episode_id={episode_id} is not in the stored range, {self._get_stored_ids()}"
                )
            return self._get_rows(episode_id)

    def get_completed_ids(self) -> np.ndarray:
        """Returns the ids of the stored episodes that are complete, oldest first."""
        with self.lock:
            ids = np.array(self._get_stored_ids(), np.int64)
            return ids[self._completed[ids % self.capacity]]

    def take_snapshot(self) -> list[Rows]:
        """Returns views of the readable episodes, oldest first."""
        with self.lock:
            return [
                self._get_rows(episode_id)
                for episode_id in self._get_readable_episodes(1)[0].tolist()
            ]

    def sample_episode(self, generator: np.random.Generator) -> list[np.ndarray]:
        """Samples one episode uniformly, and returns its leaves followed by its id."""
        with self.lock:
            episode_id = generator.choice(self._require_readable_episodes(1)[0])
            return [*self.concatenate_rows([self._get_rows(episode_id)]), np.asarray(episode_id)]

    def sample_windows(
        self, generator: np.random.Generator, sample_count: int, step_count: int
    ) -> list[np.ndarray]:
        """Returns `[sample_count, step_count, ...]` leaves followed by their episode ids.

        Each episode is sampled in proportion to its length.
        """
        with self.lock:
            ids, lengths = self._require_readable_episodes(step_count)
            cumulative_lengths = np.cumsum(lengths)
            episode_indices = np.searchsorted(
                cumulative_lengths,
                generator.integers(cumulative_lengths[-1], size=sample_count),
                side="right",
            )
            starts = generator.integers(lengths[episode_indices] - step_count + 1).tolist()
            tables = [
                self._tables[slot] for slot in (ids[episode_indices] % self.capacity).tolist()
            ]
        windows = [
            [leaf[start : start + step_count] for leaf in table]
            for table, start in zip(tables, starts, strict=True)
        ]
        return [*map(np.array, zip(*windows, strict=True)), ids[episode_indices]]

    def concatenate_rows(self, chunks: Iterable[Rows]) -> list[np.ndarray]:
        """Returns new arrays that concatenate `chunks` along the time axis."""
        return list(map(np.concatenate, zip(self._empty_rows, *chunks, strict=True)))

    def iterate_windows(
        self, episodes: Iterable[Rows], step_count: int, window_shift: int, include_partial: bool
    ) -> Iterator[Rows]:
        """Yields sliding windows over the concatenation of `episodes`.

        Args:
            episodes: The rows of each episode.
            step_count: The window length.
            window_shift: The distance between window starts.
            include_partial: Whether to yield the incomplete windows at the end.
        """
        remainder, start = self._empty_rows, 0
        for episode in episodes:
            consumed_count = min(start, len(remainder[0]))
            remainder = self.concatenate_rows(
                [[leaf[consumed_count:] for leaf in remainder], episode]
            )
            start = start - consumed_count
            while start + step_count <= len(remainder[0]):
                yield [leaf[start : start + step_count] for leaf in remainder]
                start += window_shift
        for tail in range(start, len(remainder[0]), window_shift) if include_partial else ():
            yield [leaf[tail:] for leaf in remainder]

    def get_lazy_state(self) -> BufferState:
        """Returns the state, with the episodes as lazily concatenated `[1, T, ...]` fields."""
        with self.lock:
            slots = np.array(self._get_stored_ids(), np.int64) % self.capacity
            columns = zip(self._empty_rows, *map(self._get_rows, slots), strict=True)
            shapes = self.items.get_batched_shapes(1, self.num_frames())
            leaves = map(ChunkedArray, shapes, self.items.dtypes, columns)
            return {
                "episodes": self.episode_count,
                "writes": self.write_count,
                "lengths": self._lengths[slots],
                "completed": self._completed[slots],
                "items": dict(zip(self.items.names, leaves, strict=True)),
            }

    def prepare_restore(self, state: BufferState) -> Callable[[], None]:
        """Validates `state`, and returns an idempotent function that applies it under `lock`."""
        if not state.keys() >= {"episodes", "writes", "lengths", "completed", "items"}:
            raise UserError("this is not the state of an episodic replay buffer")
        episode_count, lengths, names = state["episodes"], state["lengths"], self.items.names
        if set(state["items"]) != set(names):
            raise UserError(
                f"the saved buffer has fields {sorted(state['items'])}, this one {sorted(names)}"
            )
        if len(lengths) != min(episode_count, self.capacity):
            raise UserError(
                f"the saved buffer stores {len(lengths)} of its {episode_count} episodes, which is "
                f"inconsistent with capacity={self.capacity}; build the buffer with the same "
                "capacity"
            )
        saved_leaves = [state["items"][name] for name in names]
        leaves = _state.validate_leaves(self.items, saved_leaves, (1, int(lengths.sum())))
        nbytes = int(lengths.sum()) * sum(self.items.leaf_bytes)
        if nbytes > self.num_frames() * sum(self.items.leaf_bytes):
            memory_limit.check_memory(nbytes, "the saved buffer", "restore it with more memory")

        def restore() -> None:
            self.clear(reset_ids=True)
            self.episode_count, self.write_count = episode_count, state["writes"]
            spans = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
            for episode_id, span, is_complete in zip(
                self._get_stored_ids(), spans, state["completed"], strict=True
            ):
                self._append_rows(
                    episode_id, [leaf[:, slice(*span)][0] for leaf in leaves], is_complete
                )

        return restore

    def _get_stored_ids(self) -> range:
        """Returns the ids of the newest `capacity` episodes, including empty ones."""
        return range(max(self.episode_count - self.capacity, 0), self.episode_count)

    def _get_readable_episodes(self, min_length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and lengths of the readable episodes with at least `min_length` rows."""
        ids = np.arange(self._get_stored_ids().start, self.episode_count, dtype=np.int64)
        slots = ids % self.capacity
        is_readable = self._lengths[slots] >= min_length
        if self._completed_only:
            is_readable &= self._completed[slots]
        return ids[is_readable], self._lengths[slots[is_readable]]

    def _require_readable_episodes(self, min_length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns `_get_readable_episodes(min_length)`, or raises `UserError` if it is empty."""
        ids, lengths = self._get_readable_episodes(min_length)
        if len(ids):
            return ids, lengths
        if not self._lengths.any():
            raise UserError(
                "EpisodicReplayBuffer is empty. Make sure to add items before sampling the buffer."
            )
        description = "completed episode" if self._completed_only else "episode"
        raise UserError(
            f"no {description} has {min_length} or more steps; collect more before sampling"
        )

    def _get_rows(self, episode_id: int) -> Rows:
        """Returns views of the rows of the episode in slot `episode_id % capacity`."""
        slot = episode_id % self.capacity
        return [table[: self._lengths[slot]] for table in self._tables[slot]]

    def _allocate_rows(self, row_count: int) -> Rows:
        """Returns an uninitialized `[row_count, ...]` array for each leaf."""
        return list(map(np.empty, self.items.get_batched_shapes(row_count), self.items.dtypes))

    def _record_undo(self, slot: int) -> None:
        """Saves the contents of `slot` before the current transaction first modifies it."""
        if self._undo_log is not None and slot not in self._undo_log:
            self._undo_log[slot] = self._tables[slot], self._lengths[slot], self._completed[slot]

    def _clear_slot(self, slot: int) -> None:
        self._record_undo(slot)
        self._tables[slot], self._lengths[slot], self._completed[slot] = self._empty_rows, 0, False

    def _begin_episodes(self, ids: Iterable[int], begins: Iterable[bool]) -> list[int]:
        """Returns `ids`, with a new id wherever `begins` is true or the id is negative.

        Each new episode evicts the one in its slot.
        """
        updated_ids = list(map(int, ids))
        for index, begin in enumerate(begins):
            if begin or updated_ids[index] < 0:
                updated_ids[index] = self.episode_count
                self._clear_slot(self.episode_count % self.capacity)
                self.episode_count += 1
        return updated_ids

    def _append_rows(self, episode_id: int, rows: Rows, is_complete: bool) -> bool:
        """Appends `rows` to an episode. Returns False, and drops them, if it has been evicted."""
        if not self.contains(episode_id):
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger(__name__).warning(
                    "Steps of episode %d are dropped, since it is not among the newest %d. "
                    "Increase capacity to store episodes of this length.",
                    episode_id,
                    self.capacity,
                )
            return False
        slot = episode_id % self.capacity
        self._record_undo(slot)
        start = int(self._lengths[slot])
        stop = start + len(rows[0])
        if stop > len(self._tables[slot][0]):
            grown_tables = self._allocate_rows(max(stop, start + start // 2, _MIN_ALLOCATED_ROWS))
            for table, old_rows in zip(grown_tables, self._get_rows(slot), strict=True):
                table[:start] = old_rows
            self._tables[slot] = grown_tables
        for table, leaf in zip(self._tables[slot], rows, strict=True):
            table[start:stop] = leaf
        self._lengths[slot] = stop
        if is_complete:
            self._completed[slot] = True
        return True
