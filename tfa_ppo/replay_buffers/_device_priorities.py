"""Prioritized sampling of windows from a `DeviceStore`. `_priorities` defines the terms.

XLA copies a whole variable if a write to it does not depend on every earlier read. Sampling
therefore writes every variable that its loop reads, and the sampled ids, which an update takes as
input, depend on every read.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._core.sum_tree import MIN_PRECISE_TOTAL
from tfa_ppo.replay_buffers import _priorities, _ring, _state
from tfa_ppo.replay_buffers._device_sampling import DeviceSampler, SampleRequest, WindowSelection
from tfa_ppo.replay_buffers._device_store import DeviceStore

_FANOUT = 32
# A matrix product is faster than `tf.cumsum`.
_CUMSUM_MATRIX = np.triu(np.ones((_FANOUT, _FANOUT)))
_ROWS_PER_ITERATION = 32  # The number of rows that one loop iteration processes.
# Identifies the mode that `allowed` was computed for. The code of "within" is the window length.
_MODE_CODES = {"cross": 0, "pad": -1}
# The id of a sample from an empty buffer under XLA, which cannot raise.
_NO_ID = np.int64(-1)


class DevicePriorities(tf.Module):
    """The variables of a `PrioritizedDeviceSampler` with `row_count` rows.

    The attribute names are checkpoint keys.

    Attributes:
        values: The priority of each row.
        allowed: Whether each row is a valid window start.
        levels: The sum tree, leaves first, as rows of siblings. The last level has one row.
        highest: The maximum priority so far, which new rows receive.
        first_id: The id of row number 0.
        admitted: The first step index whose rows have no priority yet.
        marked: The end step index, window length and mode code of the last update of `allowed`.
    """

    def __init__(self, row_count: int) -> None:
        super().__init__(name="priorities")

        def create_zeros(shape: list[int], dtype: tf.DType) -> tf.Variable:
            return tf.Variable(lambda: tf.zeros(shape, dtype), trainable=False)

        row_count += 1  # An extra row receives the ignored updates.
        self.values, self.allowed = (
            create_zeros([row_count], tf.float64),
            create_zeros([row_count], tf.bool),
        )
        level_sizes = [-(-row_count // _FANOUT)]
        while level_sizes[-1] > 1:
            level_sizes.append(-(-level_sizes[-1] // _FANOUT))
        self.levels = [create_zeros([size, _FANOUT], tf.float64) for size in level_sizes]
        self.highest = tf.Variable(1, dtype=tf.float64, trainable=False)
        self.first_id, self.admitted = create_zeros([], tf.int64), create_zeros([], tf.int64)
        self.marked = create_zeros([3], tf.int64)

    def invalidate_tree(self) -> None:
        """Makes the next sample rebuild the whole sum tree."""
        self.marked.assign([0, 0, 0])


class PrioritizedDeviceSampler(DeviceSampler):
    """Samples windows in proportion to `priority ** exponent`.

    `sample`, `update`, `clear` and `initialize_new_rows` are atomic.
    """

    def __init__(
        self,
        store: DeviceStore,
        stream: RandomStream | None,
        variables: DevicePriorities,
        exponent: float,
    ) -> None:
        super().__init__(store, stream)
        self._variables, self._exponent = variables, exponent
        self._batch_size = store.ring.batch_size
        self._row_count = store.ring.batch_size * store.ring.length
        self.update, self.clear = store.make_atomic(self._update), store.make_atomic(self._clear)
        self.initialize_new_rows = store.make_atomic(
            lambda: self._initialize_new_rows(store.read_stored_range())
        )
        self._atomic_copy = store.make_atomic(self._copy_values)

    def serialize(self, step_indices: range) -> _priorities.SavedPriorities:
        """Returns the priorities of the stored `step_indices`, read lazily during a save."""
        self.initialize_new_rows()
        variables = self._variables

        def read_priorities(env_indices: np.ndarray, step_indices: np.ndarray) -> np.ndarray:
            with tf.device(variables.values.device):
                return variables.values.sparse_read(
                    self._get_priority_indices(env_indices, step_indices)
                ).numpy()

        values = _state.stream_field(read_priorities, self._batch_size, step_indices)
        highest, first_id = float(variables.highest), int(variables.first_id)
        return _priorities.SavedPriorities(values, highest, first_id)  # type: ignore[arg-type]

    def take_snapshot(self) -> Callable[[range], _priorities.SavedPriorities]:
        """Copies the priorities, and returns a function that slices them by a step index range.

        Steps that were added after the copy get the maximum priority.
        """
        values, end, highest, first_id = (tensor.numpy() for tensor in self._atomic_copy())

        def get_priorities(index_range: range) -> _priorities.SavedPriorities:
            step_indices = np.arange(index_range.start, index_range.stop)
            copied_priorities = values[
                self._get_priority_indices(self._store.env_indices[:, None], step_indices)
            ]
            priorities = np.where(step_indices < end, copied_priorities, highest)
            return _priorities.SavedPriorities(priorities, float(highest), int(first_id))

        return get_priorities

    def restore(self, saved: _priorities.SavedPriorities, oldest_index: int) -> None:
        """Assigns `saved` to the rows added since `clear`, which start at `oldest_index`."""
        variables = self._variables
        with tf.device(variables.values.device):
            for offset, [block] in _state.iterate_blocks([saved.values]):
                step_indices = oldest_index + offset + np.arange(block.shape[1])
                indices = self._get_priority_indices(self._store.env_indices[:, None], step_indices)
                _scatter_update(variables.values, indices, tf.constant(block, tf.float64))
            variables.highest.assign(saved.highest)
            variables.first_id.assign(saved.first_id)
            variables.admitted.assign(oldest_index + saved.values.shape[1])
            variables.invalidate_tree()

    def _update(
        self, ids: tf.Tensor, priorities: tf.Tensor, *, size: int | None
    ) -> list[tf.Tensor]:
        """Sets the `priorities` of `ids`, unless a priority or an id is invalid.

        Args:
            ids: `[N]` row ids. Those of overwritten rows are ignored.
            priorities: `[N]` new priorities.
            size: N, which selects the concrete function in eager mode.

        Returns:
            Whether all priorities are valid, and whether all ids are valid.
        """
        variables, stored_range = self._variables, self._store.read_stored_range()
        self._initialize_new_rows(stored_range)
        row_numbers = ids - variables.first_id
        are_priorities_valid = tf.reduce_all(
            (priorities >= 0) & (priorities <= _priorities.get_max_priority(self._exponent))
        )
        are_ids_valid = tf.reduce_all(
            (ids >= 0) & (row_numbers < stored_range.end * self._batch_size)
        )
        is_applied = (
            are_priorities_valid
            & are_ids_valid
            & (row_numbers >= stored_range.oldest * self._batch_size)
        )
        indices = tf.where(
            is_applied, row_numbers % self._row_count, tf.constant(self._row_count, tf.int64)
        )
        priorities = tf.where(is_applied, priorities, tf.zeros_like(priorities))
        _scatter_update(variables.values, indices, priorities)
        variables.highest.assign(tf.maximum(variables.highest, tf.reduce_max(priorities)))
        self._update_tree(indices)
        return [are_priorities_valid, are_ids_valid]

    def _clear(self) -> tf.Tensor:
        """Empties the store and the sum tree, and advances `first_id` past every id in use."""
        variables = self._variables
        variables.first_id.assign_add(self._store.read_stored_range().end * self._batch_size)
        variables.highest.assign(1)
        for variable in (
            variables.allowed,
            *variables.levels,
            variables.admitted,
            variables.marked,
        ):
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        return self._store.set_count(tf.constant(0, tf.int64))

    def _copy_values(self) -> list[tf.Tensor]:
        """Returns the priorities, the end step index, the maximum priority and `first_id`."""
        variables = self._variables
        end = self._initialize_new_rows(self._store.read_stored_range())
        return [
            variables.values.read_value(),
            end,
            variables.highest.value(),
            variables.first_id.value(),
        ]

    def _select_windows(
        self, key: tf.Tensor, stored_range: _ring.StoredRange, request: SampleRequest
    ) -> WindowSelection:
        """Selects windows by descending the sum tree from its root."""
        self._update_valid_starts(stored_range, request)
        levels, sample_count = self._variables.levels, math.prod(request.shape)
        fractions = tf.random.stateless_uniform(
            [len(levels), sample_count, 1], key, dtype=tf.float64
        )
        indices, total = tf.zeros([sample_count], tf.int64), tf.reduce_sum(levels[-1])
        # TensorFlow flushes subnormal numbers to 0, which would bias a sample from a smaller total.
        total = tf.where(total < MIN_PRECISE_TOTAL, tf.zeros_like(total), total)
        for depth, level in enumerate(reversed(levels)):
            siblings = level.sparse_read(indices)
            cumulative_weights = tf.matmul(siblings, _CUMSUM_MATRIX)
            # Rounding can increase the cumulative sum at a weight of 0, which must never be
            # sampled.
            exceeds_target = (
                cumulative_weights > fractions[depth] * cumulative_weights[:, -1:]
            ) & (siblings > 0)
            child_indices = tf.argmax(
                tf.cast(exceeds_target, tf.int32) + tf.cast(siblings > 0, tf.int32), -1
            )
            indices = indices * _FANOUT + child_indices
        probabilities = tf.math.divide_no_nan(
            tf.gather(siblings, child_indices, batch_dims=1), total
        )
        oldest_row_number = stored_range.oldest * self._batch_size
        row_numbers = (indices - oldest_row_number) % self._row_count + oldest_row_number
        ids = tf.where(probabilities > 0, row_numbers + self._variables.first_id, _NO_ID)
        row_numbers, probabilities, ids = (
            tf.reshape(tensor, request.shape) for tensor in (row_numbers, probabilities, ids)
        )
        return WindowSelection(row_numbers, tf.cast(probabilities, tf.float32), total > 0, ids)

    def _initialize_new_rows(self, stored_range: _ring.StoredRange) -> tf.Tensor:
        """Assigns the maximum priority to the new rows, and returns the end step index."""
        self._visit_steps(self._variables.admitted, stored_range, 0, self._initialize_steps)
        self._variables.admitted.assign(stored_range.end)
        return stored_range.end

    def _initialize_steps(self, step_indices: tf.Tensor) -> tf.Tensor:
        """Gives new rows at `step_indices` the maximum priority; returns all rows' indices."""
        variables = self._variables
        indices = self._get_priority_indices(self._store.env_indices, step_indices[:, None])
        is_new = step_indices[:, None] >= variables.admitted
        values = tf.where(is_new, variables.highest, variables.values.sparse_read(indices))
        _scatter_update(variables.values, indices, values)
        return indices

    def _update_valid_starts(self, stored_range: _ring.StoredRange, request: SampleRequest) -> None:
        """Updates the valid-start mask and the sum tree for `request`, and initializes new rows."""
        variables, step_count = self._variables, tf.cast(request.step_count, tf.int64)
        mode_code = tf.cast(_MODE_CODES.get(request.boundary_mode, step_count), tf.int64)
        last_end, last_step_count, last_mode_code = tf.unstack(variables.marked)
        first_index = tf.where(
            mode_code == last_mode_code, last_end - tf.maximum(step_count, last_step_count), 0
        )

        def update_steps(step_indices: tf.Tensor) -> None:
            is_valid_start = self._get_valid_starts(
                step_indices[0], step_indices.shape[0] + request.read_length, stored_range, request
            )
            indices = self._initialize_steps(step_indices)
            _scatter_update(
                variables.allowed,
                indices,
                tf.gather(is_valid_start, step_indices - step_indices[0]),
            )
            self._update_tree(indices)

        self._visit_steps(first_index, stored_range, request.read_length, update_steps)
        variables.admitted.assign(stored_range.end)
        variables.marked.assign(tf.stack([stored_range.end, step_count, mode_code]))

    def _visit_steps(
        self,
        first_index: tf.Tensor,
        stored_range: _ring.StoredRange,
        extra_step_count: int,
        visit: Callable[[tf.Tensor], object],
    ) -> None:
        """Calls `visit` on fixed-size chunks of the stored step indices from `first_index` on.

        The last chunk is padded with the newest index. `extra_step_count` lengthens each chunk.
        """
        chunk_length = -(-_ROWS_PER_ITERATION // self._batch_size) + extra_step_count

        def visit_chunk(start: tf.Tensor) -> list[tf.Tensor]:
            visit(tf.minimum(start + tf.range(chunk_length, dtype=tf.int64), stored_range.end - 1))
            return [start + chunk_length]

        start = tf.maximum(first_index, stored_range.oldest)
        tf.while_loop(
            lambda start: start < stored_range.end, visit_chunk, [start], parallel_iterations=1
        )

    def _update_tree(self, indices: tf.Tensor) -> None:
        """Recomputes the weights of the rows at `indices`, and their ancestors in the sum tree."""
        variables = self._variables
        weights = variables.values.sparse_read(indices) ** self._exponent
        weights *= tf.cast(variables.allowed.sparse_read(indices), tf.float64)
        for level in variables.levels:
            coordinates = tf.stack([indices // _FANOUT, indices % _FANOUT], -1)
            tf.raw_ops.ResourceScatterNdUpdate(
                ref=level.handle, indices=coordinates, updates=weights
            )
            indices //= _FANOUT
            weights = tf.reduce_sum(level.sparse_read(indices), -1)

    def _get_priority_indices(
        self, env_indices: _ring.IntegerArray, step_indices: _ring.IntegerArray
    ) -> _ring.IntegerArray:
        """Returns the indices into the priority array of `env_indices` at `step_indices`."""
        return (step_indices * self._batch_size + env_indices) % self._row_count


def _scatter_update(variable: tf.Variable, indices: _ring.IntegerArray, values: tf.Tensor) -> None:
    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=indices, updates=values)
