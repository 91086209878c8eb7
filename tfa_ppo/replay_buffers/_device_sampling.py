"""Uniform sampling of windows from a `DeviceStore`. Selection and read are one atomic call."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo.replay_buffers import _datasets, _ring
from tfa_ppo.replay_buffers._device_store import DeviceStore
from tfa_ppo.replay_buffers._episode_boundaries import BoundaryMode, EpisodeBoundaries


class SampleRequest(NamedTuple):
    """The windows to select.

    Attributes:
        shape: `[]` for one window, or `[S]`.
        step_count: The window length.
        read_length: The static number of steps to read, at least `step_count`.
        boundary_mode: How windows treat episode boundaries.
    """

    shape: list[int]
    step_count: _ring.IntegerArray
    read_length: int
    boundary_mode: BoundaryMode


class WindowSelection(NamedTuple):
    """The selected windows.

    Attributes:
        row_numbers: `start_index * batch_size + env_index` of each window.
        probabilities: The sampling probability of each window.
        has_windows: Whether the store had any valid window.
        ids: The ids to report, or None to report the step indices.
    """

    row_numbers: tf.Tensor
    probabilities: tf.Tensor
    has_windows: tf.Tensor
    ids: tf.Tensor | None = None


class DeviceSampler:
    """Samples windows uniformly, with replacement.

    Args:
        store: The store to read.
        stream: The source of random keys, or None for TensorFlow's global generator.
    """

    def __init__(self, store: DeviceStore, stream: RandomStream | None) -> None:
        self._store, self._stream = store, stream
        self._boundaries = EpisodeBoundaries(
            store.items, store.gather_leaf, _shift_left, _exclusive_cumsum, tf.where
        )
        self._atomic_sample = store.make_atomic(self._select_and_read)

    def sample(
        self,
        sample_count: int | None,
        step_count: int | None,
        boundary_mode: BoundaryMode,
        key: tf.Tensor | None,
    ) -> list[tf.Tensor]:
        """Returns `[sample_count, step_count, ...]` leaves, ids, probabilities and `has_windows`.

        Args:
            sample_count: The number of windows. None omits that dimension.
            step_count: The window length. None omits that dimension.
            boundary_mode: How windows treat episode boundaries.
            key: A stateless random key, or None to use the sampler's generator.
        """
        if key is None and self._stream is None:
            key = _datasets.draw_global_key()
        read_length = None if step_count is None else self._store.get_read_length(step_count)
        is_padded = read_length != step_count
        tensors = [tf.constant(step_count, tf.int64)] if is_padded else []
        tensors += [] if key is None else [key]
        sample = self._atomic_sample(
            *tensors,
            boundary_mode=boundary_mode,
            sample_count=sample_count,
            read_length=read_length,
            is_padded=is_padded,
            has_key=key is not None,
        )
        if not is_padded:
            return sample
        unpadded = (
            (slice(step_count),) if sample_count is None else (slice(None), slice(step_count))
        )
        return [
            tensor[unpadded] if tensor.shape.rank >= len(unpadded) else tensor for tensor in sample
        ]

    def _select_and_read(
        self,
        *tensors: tf.Tensor,
        boundary_mode: BoundaryMode,
        sample_count: int | None,
        read_length: int | None,
        is_padded: bool,
        has_key: bool,
    ) -> list[tf.Tensor]:
        """The atomic body of `sample`.

        `tensors` holds the unpadded window length if `is_padded`, and then the key if `has_key`.
        """
        key = tensors[-1] if has_key or self._stream is None else self._stream.next()
        step_count = tensors[0] if is_padded else read_length or 1
        store, stored_range = self._store, self._store.read_stored_range()
        request = SampleRequest(
            [] if sample_count is None else [sample_count],
            step_count,
            read_length or 1,
            boundary_mode,
        )
        row_numbers, probabilities, has_windows, ids = self._select_windows(
            key, stored_range, request
        )
        env_indices = row_numbers % store.ring.batch_size
        step_indices = row_numbers // store.ring.batch_size
        if read_length is not None:
            env_indices = env_indices[..., None]
            step_indices = step_indices[..., None] + np.arange(read_length)
        if boundary_mode == "pad" and request.read_length > 1:
            step_indices, is_before_end = self._boundaries.clip_to_episode(
                env_indices, step_indices, stored_range.end
            )
            leaves = self._boundaries.truncate_resets(
                store.gather(env_indices, step_indices), is_before_end
            )
        else:
            leaves = store.gather(env_indices, step_indices)
        return [*leaves, step_indices if ids is None else ids, probabilities, has_windows]

    def _select_windows(
        self, key: tf.Tensor, stored_range: _ring.StoredRange, request: SampleRequest
    ) -> WindowSelection:
        """Selects windows uniformly among the valid ones.

        The modes "within" and "pad" read every step type to compute the exact probability.
        """
        batch_size, length = self._store.ring
        if request.boundary_mode == "cross":
            window_count = (stored_range.step_count - request.step_count + 1) * batch_size
            offsets = _sample_integers(key, request.shape, window_count)
        elif request.boundary_mode == "pad":
            window_count = self._count_padded_windows(stored_range, request)
            offsets = self._sample_padded_windows(key, stored_range, request, window_count > 0)
        else:
            # `length + 1` step indices suffice, since the last of them is never stored.
            is_valid_start = self._get_valid_starts(
                stored_range.oldest, length + 1, stored_range, request
            )
            cumulative_count = tf.cumsum(tf.cast(tf.reshape(is_valid_start, [-1]), tf.int64))
            window_count = cumulative_count[-1]
            offsets = _search_sorted(
                cumulative_count, _sample_integers(key, request.shape, window_count)
            )
        probability = tf.where(window_count > 0, 1 / tf.cast(window_count, tf.float32), 0.0)
        row_numbers = stored_range.oldest * batch_size + offsets
        return WindowSelection(row_numbers, tf.fill(offsets.shape, probability), window_count > 0)

    def _count_padded_windows(
        self, stored_range: _ring.StoredRange, request: SampleRequest
    ) -> tf.Tensor:
        """Counts the valid windows of mode "pad".

        Their length matters only near the newest step.
        """
        store, length = self._store, self._store.ring.length
        # Reading rows in storage order is several times faster than gathering them.
        offsets = tf.range(length, dtype=tf.int64) - stored_range.oldest % length
        step_indices = stored_range.oldest + tf.where(offsets < 0, offsets + length, offsets)
        all_slots = self._boundaries._replace(
            read=lambda index, *_: store.read_all_slots(index), shift_left=_rotate_left
        )
        is_transition = all_slots.get_transition_mask(
            store.env_indices[:, None], step_indices, stored_range.end
        )
        tail_start = tf.maximum(stored_range.end - request.read_length, stored_range.oldest)
        tail_starts = self._get_valid_starts(
            tail_start, request.read_length + 1, stored_range, request
        )
        return _count_true(is_transition & (step_indices < tail_start)) + _count_true(tail_starts)

    def _sample_padded_windows(
        self,
        key: tf.Tensor,
        stored_range: _ring.StoredRange,
        request: SampleRequest,
        has_windows: tf.Tensor,
    ) -> tf.Tensor:
        """Returns the row offsets of windows of mode "pad", by rejection sampling.

        Most rows are valid starts, so this is faster than building an index of them.
        """
        batch_size = self._store.ring.batch_size

        def resample(key: tf.Tensor, offsets: tf.Tensor, is_accepted: tf.Tensor) -> list[tf.Tensor]:
            current_key, next_key = tf.unstack(tf.random.split(key))
            offsets = tf.where(
                is_accepted,
                offsets,
                _sample_integers(current_key, request.shape, stored_range.step_count * batch_size),
            )
            env_indices, starts = offsets[..., None] % batch_size, offsets[..., None] // batch_size
            step_indices = stored_range.oldest + starts + np.arange(request.read_length + 1)
            is_accepted = self._boundaries.get_valid_starts(
                "pad", env_indices, step_indices, stored_range.end, request.step_count
            )[..., 0]
            return [next_key, offsets, is_accepted]

        def should_continue(
            key: tf.Tensor, offsets: tf.Tensor, is_accepted: tf.Tensor
        ) -> tf.Tensor:
            return has_windows & ~tf.reduce_all(is_accepted)

        loop_variables = [key, tf.zeros(request.shape, tf.int64), tf.zeros(request.shape, tf.bool)]
        return tf.while_loop(should_continue, resample, loop_variables)[1]

    def _get_valid_starts(
        self,
        start: tf.Tensor,
        index_count: int,
        stored_range: _ring.StoredRange,
        request: SampleRequest,
    ) -> tf.Tensor:
        """Returns the `[index_count, B]` mask of valid window starts from step index `start` on."""
        env_indices = self._store.env_indices[:, None]
        step_indices = start + tf.range(index_count, dtype=tf.int64)
        is_valid_start = self._boundaries.get_valid_starts(
            request.boundary_mode, env_indices, step_indices, stored_range.end, request.step_count
        )
        return tf.transpose(tf.broadcast_to(is_valid_start, [len(env_indices), index_count]))


def _sample_integers(key: tf.Tensor, shape: list[int], limit: tf.Tensor) -> tf.Tensor:
    """Returns uniform integers in `[0, limit)`, or zeros if `limit` is not positive."""
    return tf.random.stateless_uniform(shape, key, 0, tf.maximum(limit, 1), tf.int64)


def _shift_left(rows: tf.Tensor, offset: _ring.IntegerArray) -> tf.Tensor:
    """Returns `rows[..., i + offset]` for each i, clipping the index to the last one."""
    length = rows.shape[-1]
    indices = tf.minimum(tf.range(length, dtype=tf.int64) + offset, length - 1)
    return tf.gather(rows, indices, axis=rows.shape.rank - 1)


def _rotate_left(rows: tf.Tensor, offset: int) -> tf.Tensor:
    """Rotates `[B, L]` rows left by `offset` along the time axis."""
    return tf.concat([rows[:, offset:], rows[:, :offset]], 1)


def _count_true(mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(mask, tf.int64))


def _exclusive_cumsum(mask: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.cast(mask, tf.int64), -1, exclusive=True)


def _search_sorted(sorted_values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns the index of the first value above each target, or the last index if there is none.

    Under XLA, `tf.searchsorted` materializes the comparison of every target with every value.
    """

    def bisect(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        middle = (low + high) // 2
        exceeds_target = tf.gather(sorted_values, middle) > targets
        return tf.where(exceeds_target, low, tf.minimum(middle + 1, high)), tf.where(
            exceeds_target, middle, high
        )

    length, zeros = sorted_values.shape[0], tf.zeros_like(targets)
    start = (zeros, zeros + (length - 1))
    return tf.while_loop(lambda *_: True, bisect, start, maximum_iterations=length.bit_length())[0]
