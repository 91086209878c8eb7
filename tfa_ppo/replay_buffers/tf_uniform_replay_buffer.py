"""A replay buffer in TensorFlow variables."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core import interrupts, memory_limit
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._storage import migrations, state_file
from tfa_ppo._tf_agents_compat.attribute_aliases import AttributeAlias
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import (
    _checkpointing,
    _datasets,
    _device_sampling,
    _episode_boundaries,
    _ring,
    _state,
)
from tfa_ppo.replay_buffers._device_store import DeviceStore, DeviceTable
from tfa_ppo.replay_buffers._item_spec import ItemSpec
from tfa_ppo.replay_buffers._state import BufferState
from tfa_ppo.replay_buffers.replay_buffer import ReplayBuffer
from tfa_ppo.replay_buffers.table import Table
from tfa_ppo.specs import _serialization, array_spec, tensor_spec
from tfa_ppo.typing import types
from tfa_ppo.utils import nest_utils

__all__ = ["BufferInfo", "TFUniformReplayBuffer"]


class _ConcurrentWriteError(Exception):
    """Another thread overwrote rows that a save had not read yet."""


class BufferInfo(NamedTuple):
    """The step index of each sampled item, and the sampling probability of each window.

    In a deterministic pass, `ids` is `env_index * max_length + step_index` and `probabilities` is
    empty. The step index of an item is the number of adds that preceded it.
    """

    ids: tf.Tensor
    probabilities: tf.Tensor


class TFUniformReplayBuffer(ReplayBuffer):
    """Stores the newest `max_length` steps of each of `batch_size` environments.

    Samples and datasets yield `(data, BufferInfo)`. Adding, sampling, `clear` and
    `gather_all(length=...)` work eagerly, in a graph and under `jit_compile=True`. XLA removes the
    check that enough steps are stored; an invalid sample then has probability 0. One thread may add
    while others read, and no reader sees a partially written item.

    `add_batch` takes no lock in a `tf.function` without `jit_compile`. Reading is then safe with
    only one writer, and skips the oldest step while it is being replaced. A save at that moment
    also omits the step, and its `BufferInfo.ids` restart from 0.

    `variables()` holds int32 fields as uint32, because TensorFlow keeps int32 variables on the
    host.

    Args:
        data_spec: A nest of tensor or array specs for one item.
        batch_size: B, the leading dimension of added items.
        max_length: The maximum number of steps per environment.
        scope: The name scope of the variables.
        device: The device of the variables. Methods run on it, regardless of the caller's device.
        table_fn: Creates the storage from `(spec, row_count)`.
        dataset_drop_remainder: Whether a deterministic pass drops incomplete batches.
        dataset_window_shift: The distance between window starts in a deterministic pass. Defaults
            to `num_steps`.
        stateful_dataset: Ignored, as in TF-Agents.
        seed: Seeds a random stream for this buffer, which is saved in checkpoints. If None,
            TensorFlow's global generator is used.
    """

    _batch_size = AttributeAlias("batch_size")
    _max_length = AttributeAlias("_store.ring.length")
    _Info = BufferInfo
    _SAMPLER_BYTES_PER_ROW = 0
    # TF-Agents' wording, which callers match.
    _EMPTY_BUFFER_MESSAGE = (
        "TFUniformReplayBuffer is empty. Make sure to add items before sampling the buffer."
    )

    def __init__(
        self,
        data_spec: Nest,
        batch_size: int,
        max_length: int = 1000,
        scope: str = "TFUniformReplayBuffer",
        device: str | None = "cpu:*",
        table_fn: Callable[..., Table] = Table,
        dataset_drop_remainder: bool = False,
        dataset_window_shift: int | None = None,
        stateful_dataset: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        ring = _ring.Ring(
            _ring.require_positive("batch_size", batch_size),
            _ring.require_positive("max_length", max_length),
        )
        window_shift = _ring.require_positive_or_none("dataset_window_shift", dataset_window_shift)
        spec = tensor_spec.from_spec(array_spec.as_array_spec(data_spec))
        items = ItemSpec(spec)
        row_count = ring.batch_size * ring.length
        with tf.init_scope(), tf.device(device), tf.name_scope(scope):
            is_on_gpu = "GPU" in tf.identity(tf.constant(0, tf.int64)).device.upper()
            if not is_on_gpu or row_count > tf.int64.max:
                memory_limit.check_memory(
                    row_count * (sum(items.leaf_bytes) + self._SAMPLER_BYTES_PER_ROW)
                    + 8 * ring.batch_size,
                    f"a buffer of {ring.batch_size:,} x {ring.length:,} items",
                    "lower its max_length or batch_size",
                )
            super().__init__(spec, tf.constant(row_count, tf.int64), stateful_dataset)
            self._data_table = (DeviceTable if table_fn is Table else table_fn)(spec, row_count)
            self._store = store = DeviceStore(items, ring, self._data_table)
            self._stream = None if seed is None else RandomStream(seed, "replay_buffer")
        # As attributes, so that a SavedModel finds them.
        self._last_id, self._settled, self._clears = (
            store.last_id,
            store.last_complete_index,
            store.clear_count,
        )
        self._count_frames = store.make_atomic(
            lambda: store.read_stored_range().step_count * ring.batch_size
        )
        self._sampler = _device_sampling.DeviceSampler(store, self._stream)
        self._checkpoint = _checkpointing.DeviceCheckpoint(store, self._stream)
        self._scope, self._device, self._table_fn = scope, device, table_fn
        self._drop_remainder, self._window_shift = dataset_drop_remainder, window_shift
        self._items = items
        # Tuples compare far faster than TensorShapes do.
        self._flatten_batch = items.create_batch_flattener(
            ring.batch_size, lambda x: tuple(x.shape)
        )
        self._dtypes = tuple(leaf.dtype for leaf in tf.nest.flatten(spec))
        # Training loops request the same pass repeatedly, and building it costs more than running
        # it.
        self._build_pass_cached = functools.lru_cache(8)(self._build_pass)

    @property
    def batch_size(self) -> int:
        return self._store.ring.batch_size

    @property
    def device(self) -> str | None:
        return self._device

    @property
    def scope(self) -> str:
        return self._scope

    @property
    def table_fn(self) -> Callable[..., Table]:
        return self._table_fn

    def variables(self) -> list[tf.Variable]:
        """Returns the variables of the data, then the counters."""
        stream = [] if self._stream is None else [self._stream.state]
        return [*self._data_table.variables(), *stream, self._clears, self._settled, self._last_id]

    def add_block(self, items: Nest) -> tf.Tensor | None:
        """Appends `[B, T, ...]` items in one write, equivalent to T calls of `add_batch`."""
        leaves = self._as_tensors(self._items.flatten_block(items, self.batch_size), 2)
        return _discard_if_eager(self._store.add_block(leaves))

    def get_state(self) -> BufferState:
        leaves, stored_range = self._store.read_all()
        return self._encode_state(stored_range, [leaf.numpy() for leaf in leaves])

    def set_state(self, state: BufferState) -> None:
        interrupts.run_to_completion(self._prepare_restore(state), on_failure=self._clear)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the buffer to the file `path`, atomically and in chunks.

        A running graph cannot be blocked, so if another thread overwrites rows during the save, it
        restarts from an in-memory copy.
        """
        constructor_state: BufferState = {"recipe": self._get_constructor_arguments()}
        try:
            state_file.save(
                path, self._get_lazy_state() | constructor_state, migrations.REPLAY_BUFFER
            )
        except _ConcurrentWriteError:
            state_file.save(path, self.get_state() | constructor_state, migrations.REPLAY_BUFFER)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the contents with the file that any ring buffer saved to `path`, in chunks."""
        _state.restore_from_file(path, self.set_state)

    def _prepare_restore(self, state: BufferState) -> Callable[[], None]:
        """Validates `state`, and returns an idempotent function that applies it."""
        add_count, leaves = _state.decode_ring(self._items, self._store.ring, state)
        stream_state = tf.constant(state["stream"], tf.int64, [2]) if "stream" in state else None

        def restore() -> None:
            if self._stream is not None and stream_state is not None:
                self._stream.state.assign(stream_state)
            self._store.reset(self._store.ring.get_oldest_index(add_count))
            for _, block in _state.iterate_blocks(leaves):
                self._store.add_block(self._as_tensors(block, 2))

        return restore

    def _get_lazy_state(self) -> BufferState:
        """Returns the state with lazily read arrays, which may raise `_ConcurrentWriteError`."""
        store, stored_range = self._store, self._store.get_stored_range()

        def read(index: int, env_indices: np.ndarray, step_indices: np.ndarray) -> np.ndarray:
            with tf.device(self._last_id.device):
                rows = store.gather_leaf(index, env_indices, step_indices).numpy()
            current_range = store.get_stored_range()
            if int(current_range.oldest) != int(stored_range.oldest) or int(
                current_range.clear_count
            ) != int(stored_range.clear_count):
                raise _ConcurrentWriteError
            return rows

        step_indices = range(int(stored_range.oldest), int(stored_range.end))
        leaf_readers = [functools.partial(read, index) for index in range(len(self._dtypes))]
        return self._encode_state(
            stored_range,
            [_state.stream_field(reader, self.batch_size, step_indices) for reader in leaf_readers],
        )

    def _encode_state(
        self, stored_range: _ring.StoredRange, leaves: Sequence[object]
    ) -> BufferState:
        """Returns the state of the `leaves` in `stored_range`, with any random stream's state."""
        step_indices = range(int(stored_range.oldest), int(stored_range.end))
        state = _state.encode_ring(self._items, self._store.ring, step_indices, leaves)
        if self._stream is not None:
            state["stream"] = self._stream.state.numpy().tolist()
        return state

    def _get_constructor_arguments(self) -> dict[str, object]:
        """Returns the class name and the arguments with which `load` reconstructs this buffer."""
        return {
            "class": "TFUniformReplayBuffer",
            "data_spec": _serialization.to_json(self.data_spec),
            "batch_size": self.batch_size,
            "max_length": self._store.ring.length,
            "dataset_drop_remainder": self._drop_remainder,
            "dataset_window_shift": self._window_shift,
            "seed": None if self._stream is None else 0,  # The state holds the stream itself.
        }

    def _num_frames(self) -> tf.Tensor:
        return self._count_frames()

    def _add_batch(self, items: Nest) -> tf.Tensor | None:
        return _discard_if_eager(self._store.add(self._as_tensors(self._flatten_batch(items), 1)))

    def _get_next(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        time_stacked: bool = True,
        within_episodes: bool = False,
        pad_episodes: bool = False,
        seed: types.Seed | None = None,
    ) -> tuple[Nest, BufferInfo]:
        sample_count = _ring.require_positive_or_none(
            "sample_batch_size", _get_static_value(sample_batch_size)
        )
        step_count = _ring.require_positive_or_none("num_steps", _get_static_value(num_steps))
        self._store.ring.validate_num_steps(step_count)
        self._items.check_sample_size(sample_count, step_count)
        boundary_mode = _episode_boundaries.get_boundary_mode(
            self._items, within_episodes, pad_episodes
        )
        *sample, has_windows = self._sampler.sample(
            sample_count, step_count, boundary_mode, _convert_seed_to_key(seed)
        )
        message = self._EMPTY_BUFFER_MESSAGE
        if step_count is not None:
            qualifier = " inside one episode" if within_episodes else ""
            message += f" It needs {step_count} consecutive steps{qualifier}."
        *leaves, ids, probabilities = _datasets.assert_condition(sample, has_windows, message)
        if time_stacked or step_count is None:
            return self._items.pack(leaves), self._Info(ids, probabilities)
        axis = 0 if sample_count is None else 1
        leaves_by_step = zip(*(tf.unstack(leaf, axis=axis) for leaf in leaves), strict=True)
        if ids.shape.rank > axis:  # One for each step, and not for each window.
            ids = tuple(tf.unstack(ids, axis=axis))
        return tuple(self._items.pack(step) for step in leaves_by_step), self._Info(
            ids, probabilities
        )

    def as_dataset(  # type: ignore[override]
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        single_deterministic_pass: bool = False,
        *,
        within_episodes: bool = False,
        pad_episodes: bool = False,
        seed: int | None = None,
    ) -> tf.data.Dataset:
        """Returns a dataset of `(data, BufferInfo)`; see `ReplayBuffer.as_dataset`."""
        return super().as_dataset(
            sample_batch_size,
            num_steps,
            num_parallel_calls,
            single_deterministic_pass=single_deterministic_pass,
            within_episodes=within_episodes,
            pad_episodes=pad_episodes,
            seed=seed,
        )

    def _as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        sequence_preprocess_fn: Callable[[Nest], Nest] | None = None,
        num_parallel_calls: int | None = None,
        within_episodes: bool = False,
        pad_episodes: bool = False,
        seed: int | None = None,
    ) -> tf.data.Dataset:
        def draw_sample(key: tf.Tensor | None) -> Nest:
            return self.get_next(
                sample_batch_size,
                num_steps,
                within_episodes=within_episodes,
                pad_episodes=pad_episodes,
                seed=key,
            )

        outer_shape = self._store.ring.get_sample_shape(
            _get_static_value(sample_batch_size), _get_static_value(num_steps)
        )
        return _datasets.create_sample_dataset(
            draw_sample, self._items.count_elements(*outer_shape), seed, num_parallel_calls
        )

    def _single_deterministic_pass_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        sequence_preprocess_fn: Callable[[Nest], Nest] | None = None,
        num_parallel_calls: int | None = None,
    ) -> tf.data.Dataset:
        build = self._build_pass_cached if tf.executing_eagerly() else self._build_pass
        sample_count = _ring.require_positive_or_none(
            "sample_batch_size", _get_static_value(sample_batch_size)
        )
        step_count = _ring.require_positive_or_none("num_steps", _get_static_value(num_steps))
        return build(sample_count, step_count, num_parallel_calls)

    def _build_pass(
        self, sample_count: int | None, step_count: int | None, num_parallel_calls: int | None
    ) -> tf.data.Dataset:
        """Builds the dataset of `as_dataset(single_deterministic_pass=True)`."""
        ring = self._store.ring

        def read(env_indices: tf.Tensor, step_indices: tf.Tensor) -> tuple[Nest, _ring.StoredRange]:
            contents = self._store.read(env_indices, step_indices)
            info = self._Info(self._get_single_pass_ids(env_indices, step_indices), ())
            return (self._items.pack(contents.leaves), info), contents.stored_range

        def get_stored_range() -> _ring.StoredRange:
            current_range = self._store.get_stored_range()
            return _datasets.assert_condition(
                current_range, current_range.step_count > 0, self._EMPTY_BUFFER_MESSAGE
            )

        return _datasets.create_single_pass_dataset(
            ring,
            get_stored_range,
            read,
            sample_batch_size=sample_count,
            num_steps=step_count,
            num_parallel_calls=num_parallel_calls,
            drop_remainder=self._drop_remainder,
            window_shift=self._window_shift,
        )

    def _get_single_pass_ids(self, env_indices: tf.Tensor, step_indices: tf.Tensor) -> tf.Tensor:
        """Returns the `BufferInfo.ids` that a deterministic pass reports for these indices."""
        return env_indices * self._store.ring.length + step_indices

    def _gather_all(self, length: int | None = None) -> Nest:  # type: ignore[override]
        if length is None:
            return self._items.pack(self._store.read_all().leaves)
        length = _ring.require_positive("length", length)
        if length > self._store.ring.length:
            raise UserError(f"length={length} exceeds max_length={self._store.ring.length}")
        leaves, stored_range = self._store.read_newest(length)
        message = f"length={length} exceeds the steps stored"
        return self._items.pack(
            _datasets.assert_condition(leaves, stored_range.step_count >= length, message)
        )

    def _clear(self) -> tf.Tensor | None:
        return _discard_if_eager(self._store.reset(0))

    def _get_checkpoint_overrides(self) -> Mapping[str, object]:
        """Returns the proxies that replace children in a checkpoint, by name. None omits one."""
        return {**self._checkpoint.children, "_settled": None, "_clears": None}

    def _get_incompatible_children(self) -> Mapping[str, str]:
        """Returns an error message for each child name that marks a NumPy buffer's checkpoint."""
        return dict.fromkeys(("_np_state", "_saved_file"), _checkpointing.BACKEND_MISMATCH_MESSAGE)

    def _as_tensors(self, leaves: Sequence[Any], outer_rank: int) -> list[tf.Tensor]:
        """Converts validated leaves with `outer_rank` outer dimensions to tensors.

        Dimensions that are unknown during tracing are checked when the graph runs.
        """
        tensors = []
        for index, leaf in enumerate(leaves):
            dtype = self._dtypes[index]
            if not isinstance(leaf, tf.Tensor):
                if isinstance(leaf, np.ndarray) or not nest_utils.has_tensors(leaf):
                    leaf = tf.constant(self._items.as_array(index, leaf))
                else:
                    leaf = tf.convert_to_tensor(leaf)
            if leaf.dtype is not dtype and leaf.dtype != dtype:
                raise self._items.create_dtype_error(index, leaf.dtype.name)
            tensors.append(leaf)
        if tf.executing_eagerly():
            return tensors
        shapes = self._items.get_batched_shapes(self.batch_size, *[None] * (outer_rank - 1))
        return [
            tensor if tensor.shape.is_fully_defined() else tf.ensure_shape(tensor, shape)
            for tensor, shape in zip(tensors, shapes, strict=True)
        ]


def _discard_if_eager(result: tf.Tensor) -> tf.Tensor | None:
    """Returns `result` in graph mode, where drivers group their observers' results; else None."""
    return None if tf.executing_eagerly() else result


def _get_static_value(value: int | tf.Tensor | None) -> Any:
    """Returns the value of a constant tensor, and any other `value` unchanged."""
    static_value = tf.get_static_value(value) if isinstance(value, tf.Tensor) else None
    return value if static_value is None else static_value


def _convert_seed_to_key(seed: types.Seed | None) -> tf.Tensor | None:
    """Returns `seed` as a stateless `[2]` int64 key, or None if it is None."""
    if seed is None:
        return None
    if isinstance(seed, int | np.integer):
        return tf.constant([seed, 0], tf.int64)
    key = tf.cast(seed, tf.int64)
    if key.shape != (2,):
        raise UserError(f"seed must be an integer or a pair of them, got shape {key.shape}")
    return key
