"""A replay buffer in NumPy arrays."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core import interrupts, memory_limit
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._storage import migrations, state_file
from tfa_ppo.replay_buffers import (
    _checkpointing,
    _datasets,
    _episode_boundaries,
    _frame_store,
    _host_store,
    _ring,
    _state,
)
from tfa_ppo.replay_buffers._host_sampling import HostSampler
from tfa_ppo.replay_buffers._item_spec import ItemSpec
from tfa_ppo.replay_buffers._mapped_files import MappedFiles
from tfa_ppo.replay_buffers._state import BufferState
from tfa_ppo.replay_buffers.replay_buffer import ReplayBuffer
from tfa_ppo.specs import _serialization, tensor_spec
from tfa_ppo.typing import types

__all__ = ["PyUniformReplayBuffer"]

_ENCODING_HOOKS = ("_encoded_data_spec", "_encode", "_decode", "_on_delete")
_STORED_RANGE_SPEC = tf.TensorSpec([len(_ring.StoredRange._fields)], tf.int64)


class PyUniformReplayBuffer(ReplayBuffer):
    """Stores the newest `capacity` steps of each of `batch_size` environments. Thread-safe.

    Samples and datasets yield only the data, without a `BufferInfo`.

    Args:
        data_spec: A nest of array or tensor specs for one item.
        capacity: The maximum number of steps per environment.
        batch_size: B, the leading dimension of added items.
        seed: Seeds a generator for this buffer. If None, `np.random` is used.
        frame_stacks: Maps each field that is a stack of frames, oldest first, to its frame axis, as
            in `{"observation": -1}`. Each frame is stored once.
        directory: If set, the data is stored in memory-mapped files in this directory, not in RAM.
    """

    _SAMPLER_BYTES_PER_ROW = 0

    def __init__(
        self,
        data_spec: SpecNest,
        capacity: int,
        *,
        batch_size: int = 1,
        seed: int | None = None,
        frame_stacks: Mapping[str, int] | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        ring = _ring.Ring(
            _ring.require_positive("batch_size", batch_size),
            _ring.require_positive("capacity", capacity),
        )
        super().__init__(data_spec, ring.length)
        for hook in _ENCODING_HOOKS:
            if hasattr(self, hook):
                raise NotImplementedError(
                    f"the {hook} hook is not supported; encode items before add_batch"
                )
        self._items = items = ItemSpec(data_spec, allow_objects=True)
        self._store = store = _build_store(
            items, ring, frame_stacks, directory, self._SAMPLER_BYTES_PER_ROW
        )
        self._frame_stacks = tuple((name, int(axis)) for name, axis in (frame_stacks or {}).items())
        self._flatten_batch = items.create_batch_flattener(ring.batch_size)
        self._sampler = HostSampler(store, seed)
        self._checkpoint = (
            _checkpointing.StateCheckpoint(self._to_bytes, self.set_state)
            if frame_stacks
            else _checkpointing.HostCheckpoint(store, self._sampler)
        )

    @property
    def batch_size(self) -> int:
        return self._store.ring.batch_size

    @property
    def size(self) -> int:
        """The number of stored steps per environment."""
        return min(self._store.step_count, self._store.ring.length)

    def add_block(self, items: ValueNest) -> None:
        """Appends a copy of `[B, T, ...]` items, equivalent to T calls of `add_batch`."""
        leaves = self._items.flatten_block(items, self.batch_size)
        self._store.add_block(self._items.as_arrays(leaves))

    def get_state(self) -> BufferState:
        with self._store.lock:
            return state_file.concatenate_chunks(self._get_lazy_state())

    def set_state(self, state: BufferState) -> None:
        store = self._store
        add_count, leaves = _state.decode_ring(self._items, store.ring, state)
        with store.lock:
            restore_sampler = self._sampler.prepare_restore(state, leaves[0].shape[1])

            def restore() -> None:
                store.reset(store.ring.get_oldest_index(add_count))
                for _, block in _state.iterate_blocks(leaves):
                    store.add_block(block)
                restore_sampler()

            interrupts.run_to_completion(restore, on_failure=self._remove_rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the buffer to the file `path`, atomically and in chunks. Blocks other threads."""
        with self._store.lock:
            state = self._get_lazy_state() | {"recipe": self._get_constructor_arguments()}
            state_file.save(path, state, migrations.REPLAY_BUFFER)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the contents with the file that any ring buffer saved to `path`, in chunks."""
        _state.restore_from_file(path, self.set_state)

    def _get_lazy_state(self) -> BufferState:
        """Returns the state with lazily read arrays. Hold the lock until they have been read."""
        store = self._store
        leaves = [store.serialize_leaf(index) for index in range(len(self._items.leaves))]
        state = _state.encode_ring(self._items, store.ring, store.get_step_indices(), leaves)
        return state | self._sampler.get_state()

    def _get_constructor_arguments(self) -> dict[str, object]:
        """Returns the class name and the arguments with which `load` reconstructs this buffer."""
        return {
            "class": "PyUniformReplayBuffer",
            "data_spec": _serialization.to_json(self.data_spec),
            "capacity": self.capacity,
            "batch_size": self.batch_size,
            "frame_stacks": dict(self._frame_stacks),
        }

    def _to_bytes(self) -> bytes:
        with self._store.lock:
            return state_file.to_bytes(self._get_lazy_state(), migrations.REPLAY_BUFFER)

    def _num_frames(self) -> int:
        return self.size * self.batch_size

    def _add_batch(self, items: ValueNest) -> None:
        self._store.add(self._items.as_arrays(self._flatten_batch(items)))

    def _get_next(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        time_stacked: bool = True,
        within_episodes: bool = False,
        pad_episodes: bool = False,
        seed: types.Seed | None = None,
    ) -> ValueNest:
        _warn_if_traced("get_next")
        leaves = self._sampler.sample(
            _ring.require_positive_or_none("sample_batch_size", sample_batch_size),
            _ring.require_positive_or_none("num_steps", num_steps),
            _episode_boundaries.get_boundary_mode(self._items, within_episodes, pad_episodes),
            None if seed is None else np.atleast_1d(seed),
        )
        leaf_count = len(self._items.leaves)
        if time_stacked or num_steps is None:
            data = self._items.pack(leaves)
        else:
            batch_slice = () if sample_batch_size is None else (slice(None),)
            data = [
                self._items.pack([leaf[(*batch_slice, step, ...)] for leaf in leaves[:leaf_count]])
                for step in range(num_steps)
            ]
        return self._attach_info(data, leaves[leaf_count:])

    def _attach_info(self, data: ValueNest, sample_info: Sequence[np.ndarray]) -> ValueNest:
        """Returns the result of `get_next` for `data` and the sampler's info arrays."""
        return data

    def _get_info_dtypes(self) -> list[tf.DType]:
        """Returns the dtypes of the sampler's info arrays."""
        return []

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
        _datasets.reject_preprocess_fn(sequence_preprocess_fn)
        outer_shape = self._store.ring.get_sample_shape(sample_batch_size, num_steps)
        boundary_mode = _episode_boundaries.get_boundary_mode(
            self._items, within_episodes, pad_episodes
        )
        sample_count = _ring.require_positive_or_none("sample_batch_size", sample_batch_size)
        step_count = _ring.require_positive_or_none("num_steps", num_steps)
        self._items.check_sample_size(sample_count, step_count)
        batch_shape = outer_shape[: sample_batch_size is not None]
        leaf_count = len(self._items.leaves)
        specs = self._get_batched_specs(outer_shape) + [
            tf.TensorSpec(batch_shape, dtype) for dtype in self._get_info_dtypes()
        ]

        def sample(key: np.ndarray | None = None) -> list[np.ndarray]:
            return self._sampler.sample(sample_count, step_count, boundary_mode, key)

        def draw_sample(key: tf.Tensor | None) -> ValueNest:
            leaves = self._read_as_tensors(sample, [] if key is None else [key], specs)
            return self._attach_info(self._items.pack(leaves), leaves[leaf_count:])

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
        _datasets.reject_preprocess_fn(sequence_preprocess_fn)
        store = self._store

        def read_on_host(env_indices: np.ndarray, step_indices: np.ndarray) -> list[np.ndarray]:
            with store.lock:
                return [
                    *store.read(env_indices, step_indices),
                    np.array(store.get_stored_range(), np.int64),
                ]

        def read(
            env_indices: tf.Tensor, step_indices: tf.Tensor
        ) -> tuple[ValueNest, _ring.StoredRange]:
            specs = [
                *self._get_batched_specs([env_indices.shape[0], step_indices.shape[0]]),
                _STORED_RANGE_SPEC,
            ]
            *leaves, counters = self._read_as_tensors(
                read_on_host, [env_indices, step_indices], specs
            )
            return self._items.pack(leaves), _ring.StoredRange(*tf.unstack(counters))

        def get_stored_range() -> _ring.StoredRange:
            [counters] = _datasets.call_numpy_function(
                lambda: [np.array(store.get_stored_range(), np.int64)], [], [_STORED_RANGE_SPEC]
            )
            return _ring.StoredRange(*tf.unstack(counters))

        return _datasets.create_single_pass_dataset(
            store.ring,
            get_stored_range,
            read,
            sample_batch_size=sample_batch_size,
            num_steps=num_steps,
            num_parallel_calls=num_parallel_calls,
        )

    def _gather_all(self, length: int | None = None) -> ValueNest:  # type: ignore[override]
        _warn_if_traced("gather_all")
        return self._items.pack(
            self._store.read_newest(_ring.require_positive_or_none("length", length))
        )

    def _gather_tensors(self) -> ValueNest:
        specs = self._get_batched_specs([self.batch_size, None])
        return self._items.pack(self._read_as_tensors(self._store.read_newest, [], specs))

    def _clear(self) -> None:
        _warn_if_traced("clear")
        self._remove_rows()

    def _remove_rows(self) -> None:
        """Empties the store, even if interrupted."""
        with self._store.lock:
            interrupts.run_to_completion(lambda: self._store.reset(0))

    def _get_checkpoint_overrides(self) -> Mapping[str, object]:
        """Returns the proxies that replace this buffer's children in a checkpoint, by name."""
        return self._checkpoint.children

    def _get_incompatible_children(self) -> Mapping[str, str]:
        """Returns an error message for each child name that marks another class's checkpoint."""
        return self._checkpoint.incompatible_children

    def _get_batched_specs(self, outer_shape: Sequence[int | None]) -> list[tf.TensorSpec]:
        return tensor_spec.add_outer_dims_nest(self._items.leaves, outer_shape)

    def _read_as_tensors(
        self,
        read: Callable[..., list[np.ndarray]],
        inputs: Sequence[tf.Tensor],
        specs: Sequence[tf.TensorSpec],
    ) -> list[tf.Tensor]:
        """Calls `read(*inputs)` when the graph runs, and returns tensors that match `specs`."""

        def read_serializable(*arrays: np.ndarray) -> list[np.ndarray]:
            return [
                self._items.require_serializable(*indexed_leaf)
                for indexed_leaf in enumerate(read(*arrays))
            ]

        has_objects = any(dtype.hasobject for dtype in self._items.dtypes)
        return _datasets.call_numpy_function(
            read_serializable if has_objects else read, inputs, specs
        )


def _warn_if_traced(method_name: str) -> None:
    """Warns that `method_name` runs only during tracing, if called inside a `tf.function`."""
    if tf.inside_function():
        warnings.warn(
            f"A NumPy buffer's {method_name} runs once, when the tf.function is traced, and "
            "not when it is called. Call it outside the function, or use as_dataset or a "
            "TensorFlow buffer.",
            stacklevel=4,
        )


def _build_store(
    items: ItemSpec,
    ring: _ring.Ring,
    frame_stacks: Mapping[str, int] | None,
    directory: str | os.PathLike[str] | None,
    sampler_bytes_per_row: int,
) -> _host_store.HostStore:
    """Checks the memory limit, and allocates the store for the constructor's arguments."""
    axes = {} if frame_stacks is None else _frame_store.get_stack_axes(items, frame_stacks)
    row_count = ring.batch_size * ring.length
    # The bytes that stay in RAM, and those that `directory` moves to files.
    ram_bytes, mappable_bytes = row_count * sampler_bytes_per_row + 8 * ring.batch_size, 0
    for index, leaf_bytes in enumerate(items.leaf_bytes):
        if index in axes:
            depth = items.shapes[index][axes[index]]
            frame_count = row_count + ring.batch_size * (depth - 1)
            mappable_bytes += frame_count * leaf_bytes // depth
            # A pointer to each row's padding, and a copy of the latest stacks.
            ram_bytes += 8 * frame_count + ring.batch_size * leaf_bytes
        elif items.dtypes[index].hasobject:
            ram_bytes += row_count * leaf_bytes
        else:
            mappable_bytes += row_count * leaf_bytes
    subject = f"a buffer of {ring.batch_size:,} x {ring.length:,} items"
    hint = "lower its capacity or batch_size"
    if directory is None:
        files = None
        memory_limit.check_memory(ram_bytes + mappable_bytes, subject, f"{hint}, or set directory")
    else:
        files = MappedFiles(directory, mappable_bytes)
        memory_limit.check_memory(ram_bytes, subject, hint)
    if axes:
        return _frame_store.FrameStore(items, ring, files, axes)
    return _host_store.HostStore(items, ring, files)
