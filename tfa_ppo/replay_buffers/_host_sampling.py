"""Uniform sampling of windows from a `HostStore`. Selection and read are one atomic call."""

from collections.abc import Callable

import numpy as np

from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _state
from tfa_ppo.replay_buffers._episode_boundaries import BoundaryMode, EpisodeBoundaries
from tfa_ppo.replay_buffers._host_store import HostStore
from tfa_ppo.replay_buffers._state import BufferState

# Takes a count, and returns that many uniform samples in [0, 1).
UniformRandomFunction = Callable[[int], np.ndarray]

_MAX_REJECTION_ROUNDS = 8


class HostSampler:
    """Samples windows uniformly, with replacement. If `seed` is None, it uses `np.random`.

    A window is identified by its row number, `start_index * batch_size + env_index`.
    """

    def __init__(self, store: HostStore, seed: int | None) -> None:
        self._store = store
        self._generator = None if seed is None else np.random.default_rng(seed)
        self._boundaries = EpisodeBoundaries(
            store.items, store.read_leaf, _shift_left, _exclusive_cumsum, np.where
        )

    def sample(
        self,
        sample_count: int | None,
        step_count: int | None,
        boundary_mode: BoundaryMode,
        key: np.ndarray | None,
    ) -> list[np.ndarray]:
        """Returns `[sample_count, step_count, ...]` leaves, then any `[sample_count]` info arrays.

        Args:
            sample_count: The number of windows. None omits that dimension.
            step_count: The window length. None omits that dimension.
            boundary_mode: How windows treat episode boundaries.
            key: The seed of this sample, or None to use the sampler's generator.
        """
        store = self._store
        store.items.check_sample_size(sample_count, step_count)
        generator = (self._generator or np.random) if key is None else np.random.default_rng(key)
        with store.lock:
            row_numbers, *sample_info = self._select_windows(
                generator.random, sample_count or 1, step_count or 1, boundary_mode
            )
            if step_count is None:
                step_indices, env_indices = np.divmod(row_numbers, store.ring.batch_size)
                leaves = store.read(env_indices, step_indices)
            elif boundary_mode == "pad" and step_count > 1:
                env_indices, step_indices = self._get_window_indices(row_numbers, step_count)
                step_indices, is_before_end = self._boundaries.clip_to_episode(
                    env_indices, step_indices, store.step_count
                )
                leaves = self._boundaries.truncate_resets(
                    store.read(env_indices, step_indices), is_before_end
                )
            else:
                leaves = store.read(*self._get_window_indices(row_numbers, step_count))
        leaves += sample_info
        return [leaf[0, ...] for leaf in leaves] if sample_count is None else leaves

    def get_state(self) -> BufferState:
        """Returns the state of the sampler's generator, or `{}` if it has no seed."""
        return {"generator": self._generator.bit_generator.state} if self._generator else {}

    def prepare_restore(self, state: BufferState, step_count: int) -> Callable[[], None]:
        """Validates `state`, of `step_count` stored steps, and returns a function that applies it.

        That function is idempotent, and is called once the store holds the restored rows.
        """
        generator = _state.decode_generator(state) or self._generator

        def restore() -> None:
            self._generator = generator

        return restore

    def _select_windows(
        self,
        random: UniformRandomFunction,
        sample_count: int,
        step_count: int,
        boundary_mode: BoundaryMode,
    ) -> list[np.ndarray]:
        """Returns the row numbers of the sampled windows, followed by any info arrays."""
        end, (batch_size, length) = self._store.step_count, self._store.ring
        stored_count = min(end, length)
        # A padded window may start closer to the newest step.
        candidate_count = (
            stored_count if boundary_mode == "pad" else stored_count - step_count + 1
        ) * batch_size
        if candidate_count <= 0:
            raise self._create_no_window_error(step_count, boundary_mode)
        oldest_row_number = (end - stored_count) * batch_size
        row_numbers = _sample_integers(random, sample_count, candidate_count) + oldest_row_number
        if boundary_mode == "cross":
            return [row_numbers]
        # Rejection sampling. The whole ring is scanned only after repeated rejections.
        rejected = np.flatnonzero(self._get_invalid_mask(row_numbers, step_count, boundary_mode))
        for _ in range(_MAX_REJECTION_ROUNDS):
            if not len(rejected):
                return [row_numbers]
            row_numbers[rejected] = (
                _sample_integers(random, len(rejected), candidate_count) + oldest_row_number
            )
            rejected = rejected[
                self._get_invalid_mask(row_numbers[rejected], step_count, boundary_mode)
            ]
        if len(rejected):
            valid_offsets = np.flatnonzero(
                self._get_valid_starts(end - stored_count, end, step_count, boundary_mode)
            )
            if not len(valid_offsets):
                raise self._create_no_window_error(step_count, boundary_mode)
            row_numbers[rejected] = (
                valid_offsets[_sample_integers(random, len(rejected), len(valid_offsets))]
                + oldest_row_number
            )
        return [row_numbers]

    def _get_window_indices(
        self, row_numbers: np.ndarray, step_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `[S, 1]` environment and `[S, step_count]` step indices of windows."""
        row_numbers, batch_size = row_numbers[:, None], self._store.ring.batch_size
        return row_numbers % batch_size, row_numbers // batch_size + np.arange(step_count)

    def _get_invalid_mask(
        self, row_numbers: np.ndarray, step_count: int, boundary_mode: BoundaryMode
    ) -> np.ndarray:
        """Returns whether each window in `row_numbers` violates `boundary_mode`."""
        if boundary_mode == "pad":
            indices = self._get_window_indices(row_numbers, step_count + 1)
            return ~self._boundaries.get_valid_starts(
                boundary_mode, *indices, self._store.step_count, step_count
            )[:, 0]
        # For stored windows this negates `get_valid_starts`, with a third of its NumPy calls.
        assert self._store.items.step_type_index is not None
        step_types = self._store.read_leaf(
            self._store.items.step_type_index, *self._get_window_indices(row_numbers, step_count)
        )
        return ((step_types[:, :-1] == LAST) | (step_types[:, 1:] == FIRST)).any(1)

    def _get_valid_starts(
        self, start: int, stop: int, step_count: int, boundary_mode: BoundaryMode
    ) -> np.ndarray:
        """Returns the mask of valid window starts for the steps `[start, stop)`, by row number."""
        env_indices = self._store.env_indices[:, None]
        step_indices = np.arange(start, stop + step_count)
        is_valid_start = np.empty((stop - start, len(env_indices)), bool)
        is_valid_start.T[...] = self._boundaries.get_valid_starts(
            boundary_mode, env_indices, step_indices, self._store.step_count, step_count
        )[..., :-step_count]
        return is_valid_start.ravel()

    def _create_no_window_error(self, step_count: int, boundary_mode: BoundaryMode) -> UserError:
        """Returns the error for a store that has no valid window of `step_count` steps."""
        stored_count = min(self._store.step_count, self._store.ring.length)
        if boundary_mode == "within" and stored_count >= step_count:
            return UserError(f"no stored episode has {step_count} steps; lower num_steps")
        return UserError(
            f"the buffer stores {stored_count} steps per environment, but the sample requires "
            f"{step_count}; add items first"
        )


def _sample_integers(random: UniformRandomFunction, sample_count: int, limit: int) -> np.ndarray:
    """Returns `sample_count` uniform integers in `[0, limit)`."""
    return (random(sample_count) * limit).astype(np.int64)


def _shift_left(rows: np.ndarray, offset: int) -> np.ndarray:
    """Returns `rows[..., i + offset]` for each i, clipping the index to the last one."""
    return rows.take(np.arange(offset, rows.shape[-1] + offset), -1, mode="clip")


def _exclusive_cumsum(mask: np.ndarray) -> np.ndarray:
    return mask.cumsum(-1) - mask
