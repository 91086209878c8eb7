"""A replay buffer of whole episodes, and a stateful wrapper for use as a driver's observer."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core import interrupts, spec_checks
from tfa_ppo._core.autotuning import disable_autotuning
from tfa_ppo._core.nests import STRUCTURE_ERRORS, Nest, ValueNest
from tfa_ppo._storage import migrations, state_file
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _checkpointing, _datasets, _ring, _state
from tfa_ppo.replay_buffers._episodic_store import NO_EPISODE, EpisodicStore, Rows
from tfa_ppo.replay_buffers._item_spec import ItemSpec
from tfa_ppo.replay_buffers._state import BufferState
from tfa_ppo.replay_buffers.replay_buffer import ReplayBuffer
from tfa_ppo.specs import _serialization, tensor_spec
from tfa_ppo.typing import types
from tfa_ppo.utils import nest_utils

__all__ = ["BufferInfo", "Episodes", "EpisodicReplayBuffer", "StatefulEpisodicReplayBuffer"]

_INT64_SPEC = tf.TensorSpec([], tf.int64)
_INCOMPATIBLE_CHECKPOINT_MESSAGE = (
    "the checkpoint was written by TF-Agents' EpisodicReplayBuffer or by another buffer class"
)


class Episodes(NamedTuple):
    """N extracted episodes: `[N]` int64 lengths, `[N]` uint8 flags and `[N]` tensor lists."""

    length: tf.Tensor
    completed: tf.Tensor
    tensor_lists: Nest


class BufferInfo(NamedTuple):
    """The id of each sample's episode."""

    ids: tf.Tensor


class EpisodicReplayBuffer(ReplayBuffer):
    """Stores the newest `capacity` episodes, of any length, in host memory. Thread-safe.

    Each add takes the ids of the episodes in progress, and returns the ids for the next add.
    `StatefulEpisodicReplayBuffer` tracks these ids. Methods work eagerly and in a `tf.function`,
    but not under XLA.

    The buffer cannot be part of a SavedModel. Differences from TF-Agents:

    - A sample has its episode's id, not 0.
    - `get_next` applies `sample_batch_size`, `num_steps` and `completed_only`, and deterministic
      passes apply `completed_only`.
    - A dataset without an eligible episode raises `InvalidArgumentError` instead of busy-waiting.
    - Episodes that `clear` emptied are skipped.
    - `add_sequence` splits a `Trajectory` into episodes instead of raising.
    - Checkpoints have another format, and TF-Agents' are rejected.

    Args:
        data_spec: A nest of specs for one step.
        capacity: The maximum number of episodes. A new episode evicts the oldest, even if
            incomplete.
        completed_only: Whether reads exclude incomplete episodes.
        buffer_size: Ignored, since every sample is drawn from the current contents.
        name_prefix: The value of the property `name_prefix`.
        device: Must be a CPU.
        seed: Seeds a generator for this buffer. If None, TensorFlow's global generator is used.
        begin_episode_fn: Returns whether the items of an add begin episodes, as one boolean or one
            per item. Defaults to `items.is_first()`.
        end_episode_fn: Returns whether the items complete their episodes. Defaults to
            `items.is_last()`. The boundary row that follows is still appended to the episode.
        dataset_drop_remainder: Whether a deterministic pass drops incomplete windows and batches.
        dataset_window_shift: The distance between window starts in a deterministic pass. Defaults
            to the window length.
    """

    def __init__(
        self,
        data_spec: Nest,
        capacity: int = 1000,
        completed_only: bool = False,
        buffer_size: int = 8,
        name_prefix: str = "EpisodicReplayBuffer",
        device: str = "cpu:*",
        seed: int | None = None,
        begin_episode_fn: Callable[[Nest], object] | None = None,
        end_episode_fn: Callable[[Nest], object] | None = None,
        dataset_drop_remainder: bool = False,
        dataset_window_shift: int | None = None,
    ) -> None:
        super().__init__(
            data_spec, _ring.require_positive("capacity", capacity), stateful_dataset=True
        )
        if tf.DeviceSpec.from_string(device or "").device_type not in (None, "CPU"):
            raise UserError(f"episodes are kept in host memory; device={device!r} must be a CPU")
        self._begin_episode_fn = _resolve_episode_fn(
            "begin_episode_fn", begin_episode_fn, "is_first"
        )
        self._end_episode_fn = _resolve_episode_fn("end_episode_fn", end_episode_fn, "is_last")
        self._own_functions = begin_episode_fn is not None, end_episode_fn is not None
        self._name_prefix, self._completed_only = name_prefix, bool(completed_only)
        self._drop_remainder = dataset_drop_remainder
        self._window_shift = _ring.require_positive_or_none(
            "dataset_window_shift", dataset_window_shift
        )
        self._items = ItemSpec(data_spec)
        self._store = EpisodicStore(self._items, self.capacity, completed_only)
        self._generator = None if seed is None else np.random.default_rng(seed)
        self._checkpoint = _checkpointing.StateCheckpoint(
            lambda: state_file.to_bytes(self._get_lazy_state(), migrations.REPLAY_BUFFER),
            self.set_state,
        )

    @property
    def name_prefix(self) -> str:
        return self._name_prefix

    @property
    def num_writes(self) -> tf.Tensor:
        """The calls of `add_batch` that stored something, since the last `clear`."""
        return _call_on_arrays(lambda: self._store.write_count, [], _INT64_SPEC)

    def create_episode_ids(self, num_episodes: types.Int | None = None) -> tf.Tensor:
        """Returns placeholder ids, for which the first add begins new episodes.

        Args:
            num_episodes: The number of ids, or None for a scalar id.
        """
        if tf.is_tensor(num_episodes):
            return tf.fill([tf.ensure_shape(num_episodes, [])], tf.constant(NO_EPISODE, tf.int64))
        if num_episodes and num_episodes > self.capacity:
            raise UserError(
                "Buffer cannot create episode_ids when "
                f"num_episodes {num_episodes} > capacity {self.capacity}."
            )
        return tf.constant(NO_EPISODE, tf.int64, [num_episodes] if num_episodes else [])

    def get_valid_ids_mask(self, episode_ids: types.Int) -> tf.Tensor:
        """Returns whether each id is that of a stored episode."""
        ids = tf.convert_to_tensor(episode_ids, dtype_hint=tf.int64)
        return _call_on_arrays(self._store.contains, [ids], tf.TensorSpec(ids.shape, tf.bool))

    def add_batch(self, items: Nest, episode_ids: types.Int) -> tf.Tensor:  # type: ignore[override]
        """Appends one step to each of B episodes, and returns the updated episode ids.

        Args:
            items: A nest of `[B, ...]` values that matches `data_spec`.
            episode_ids: `[B]` ids from `create_episode_ids` or from the previous add.
        """
        shape = _require_rank(1, "episode_ids", episode_ids)

        def add(
            ids: np.ndarray, begins: np.ndarray, ends: np.ndarray, *leaves: np.ndarray
        ) -> np.ndarray:
            begins, ends = (
                np.broadcast_to(x, ids.shape) for x in _validate_masks(len(ids), begins, ends)
            )
            store, rows = self._store, self._validate_rows(leaves, len(ids))
            return store.run_transaction(lambda: store.add_batch(ids, begins, ends, rows))

        return _call_on_arrays(
            add, [episode_ids, *self._prepare_inputs(items)], tf.TensorSpec(shape, tf.int64)
        )

    def add_sequence(self, items: Nest, episode_id: types.Int) -> tf.Tensor:
        """Appends a sequence of steps to one episode, and returns the updated episode id.

        Args:
            items: A nest of `[T, ...]` values. If `begin_episode_fn` returns one boolean per step,
                each true value starts a new episode.
            episode_id: A scalar id from `create_episode_ids` or from the previous add.
        """
        _require_rank(0, "episode_id", episode_id)

        def add(
            id_array: np.ndarray, begins: np.ndarray, ends: np.ndarray, *leaves: np.ndarray
        ) -> int:
            rows = self._validate_rows(leaves, len(leaves[0]))
            begins, ends = _validate_masks(len(rows[0]), begins, ends)
            store = self._store
            return store.run_transaction(
                lambda: store.add_sequence(int(id_array), begins, ends, rows)
            )

        return _call_on_arrays(add, [episode_id, *self._prepare_inputs(items)], _INT64_SPEC)

    def extract(self, locations: types.Int, clear_data: bool = False) -> Episodes:
        """Returns the episodes at `locations`, as tensor lists.

        Args:
            locations: `[N]` episode ids modulo the capacity.
            clear_data: Whether to empty those episodes. Later adds still append to them.
        """
        shape = _require_rank(1, "locations", locations)

        def read(slots: tf.Tensor) -> list[tf.Tensor]:
            store, indices = self._store, slots.numpy()
            chunks, completed = store.run_transaction(lambda: store.extract(indices, clear_data))
            lengths = tf.constant([len(rows[0]) for rows in chunks], tf.int64)
            # Prepending an empty episode lets `tf.stack` handle empty `locations`.
            columns = zip(self._store.concatenate_rows([]), *chunks, strict=True)
            tensor_lists = [tf.stack(list(map(_to_tensor_list, column)))[1:] for column in columns]
            return [lengths, tf.constant(completed.astype(np.uint8)), *tensor_lists]

        dtypes = [tf.int64, tf.uint8, *[tf.variant] * len(self._items.leaves)]
        outputs = _call_on_tensors(read, [tf.cast(locations, tf.int64)], dtypes)
        length, completed, *tensor_lists = (tf.ensure_shape(output, shape) for output in outputs)
        return Episodes(length, completed, self._items.pack(tensor_lists))

    def extend_episodes(
        self, episode_ids: types.Int, episode_ids_indices: types.Int, episodes: Episodes
    ) -> tf.Tensor:
        """Appends extracted episodes to stored ones, and returns all of `episode_ids`, updated.

        Args:
            episode_ids: A vector of episode ids.
            episode_ids_indices: For each of `episodes`, the index in `episode_ids` of its
                destination.
            episodes: A result of `extract`. `begin_episode_fn` is called with it.
        """
        shape = _require_rank(1, "episode_ids", episode_ids)
        _require_rank(1, "episode_ids_indices", episode_ids_indices)
        specs = self._get_batched_specs()

        def extend(*tensors: tf.Tensor) -> list[tf.Tensor]:
            ids, indices, begins, completed = (np.array(tensor) for tensor in tensors[:4])
            tensor_lists = [tf.unstack(column) for column in tensors[4:]]
            stacked = [
                list(map(_stack_tensor_list, row, specs)) for row in zip(*tensor_lists, strict=True)
            ]
            chunks = [self._validate_rows(leaves, len(leaves[0])) for leaves in stacked]
            if not len(indices) == len(chunks) == len(completed):
                raise UserError(
                    f"got {len(indices)} episode_ids_indices for {len(chunks)} episodes"
                )
            begins = np.broadcast_to(_validate_masks(len(indices), begins)[0], indices.shape)

            def write() -> np.ndarray:
                ids[indices] = self._store.extend(ids[indices], begins, completed, chunks)
                return ids

            return [tf.constant(self._store.run_transaction(write), tf.int64)]

        tensor_lists = spec_checks.flatten_like(
            self._items.structure, episodes.tensor_lists, "episodes"
        )
        begins = self._begin_episode_fn(episodes)
        inputs = [episode_ids, episode_ids_indices, begins, episodes.completed, *tensor_lists]
        [ids] = _call_on_tensors(extend, list(map(tf.convert_to_tensor, inputs)), [tf.int64])
        return tf.ensure_shape(ids, shape)

    def get_state(self) -> BufferState:
        return state_file.concatenate_chunks(self._get_lazy_state())

    def set_state(self, state: BufferState) -> None:
        with self._store.lock:
            interrupts.run_to_completion(self._prepare_restore(state), self._remove_episodes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the buffer to the file `path`, atomically and one episode at a time.

        Other threads are not blocked.
        """
        state_file.save(
            path,
            self._get_lazy_state() | {"recipe": self._get_constructor_arguments()},
            migrations.REPLAY_BUFFER,
        )

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the contents with the file that `save` wrote to `path`, episode by episode."""
        _state.restore_from_file(path, self.set_state)

    def _prepare_restore(self, state: BufferState) -> Callable[[], None]:
        """Validates `state`, and returns an idempotent function that applies it."""
        restore_episodes = self._store.prepare_restore(state)
        generator = _state.decode_generator(state) or self._generator

        def restore() -> None:
            restore_episodes()
            self._generator = generator

        return restore

    def _remove_episodes(self) -> None:
        """Deletes all episodes, and restarts their ids from 0."""
        self._store.clear(reset_ids=True)

    def _get_lazy_state(self) -> BufferState:
        """Returns the episodes as lazily concatenated fields, and any generator's state."""
        with self._store.lock:
            generator_state: BufferState = (
                {"generator": self._generator.bit_generator.state} if self._generator else {}
            )
            return self._store.get_lazy_state() | generator_state

    def _get_constructor_arguments(self) -> dict[str, object]:
        """Returns the class name and the arguments with which `load` reconstructs this buffer."""
        names = itertools.compress(("begin_episode_fn", "end_episode_fn"), self._own_functions)
        return {
            "class": "EpisodicReplayBuffer",
            "data_spec": _serialization.to_json(self.data_spec),
            "capacity": self.capacity,
            "completed_only": self._completed_only,
            "name_prefix": self._name_prefix,
            "dataset_drop_remainder": self._drop_remainder,
            "dataset_window_shift": self._window_shift,
            "functions": list(names),
        }

    def _num_frames(self) -> tf.Tensor:
        return _call_on_arrays(self._store.num_frames, [], _INT64_SPEC)

    def _get_next(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        time_stacked: bool | None = True,
        seed: types.Seed | None = None,
        **boundary_options: bool,
    ) -> tuple[Nest, BufferInfo]:
        """Samples windows of `num_steps` steps, or one whole episode if that is None."""
        draw_sample = self._create_sample_fn(sample_batch_size, num_steps, boundary_options)
        try:
            data, ids = draw_sample(None if seed is None else tf.reshape(seed, [-1]))
        except UserError as error:  # Raise the same type as in graph mode.
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
        if time_stacked is False and num_steps is not None:
            unstacked_leaves = [
                tf.unstack(leaf, axis=ids.shape.rank) for leaf in self._items.flatten(data)
            ]
            data = tuple(map(self._items.pack, zip(*unstacked_leaves, strict=True)))
        return data, BufferInfo(ids)

    def _as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        sequence_preprocess_fn: Callable[[Nest], Nest] | None = None,
        num_parallel_calls: int | None = None,
        seed: int | None = None,
        **boundary_options: bool,
    ) -> tf.data.Dataset:
        _datasets.reject_preprocess_fn(sequence_preprocess_fn)
        draw_sample = self._create_sample_fn(sample_batch_size, num_steps, boundary_options)
        sample_count, step_count = _validate_sample_sizes(sample_batch_size, num_steps)
        element_count = (
            math.inf
            if step_count is None
            else self._items.count_elements(sample_count or 1, step_count)
        )
        return _datasets.create_sample_dataset(draw_sample, element_count, seed, num_parallel_calls)

    def _create_sample_fn(
        self, sample_count: int | None, step_count: int | None, boundary_options: Mapping[str, bool]
    ) -> Callable[[tf.Tensor | None], tuple[Nest, tf.Tensor]]:
        """Returns a function that maps an optional random key to a sample and its episode ids."""
        if boundary_options.get("pad_episodes"):
            raise UserError("pad_episodes=True requires a uniform or prioritized replay buffer")
        sample_count, step_count = _validate_sample_sizes(sample_count, step_count)
        self._items.check_sample_size(sample_count, step_count)
        batch_shape = [] if sample_count is None else [sample_count]
        specs = [
            *self._get_batched_specs(*batch_shape, step_count),
            tf.TensorSpec(batch_shape, tf.int64),
        ]

        def sample(key: np.ndarray | None = None) -> list[np.ndarray]:
            generator = self._generator if key is None else np.random.default_rng(key)
            assert generator is not None
            if step_count is None:
                return self._store.sample_episode(generator)
            leaves = self._store.sample_windows(generator, sample_count or 1, step_count)
            return leaves if batch_shape else [leaf[0, ...] for leaf in leaves]

        def draw_sample(key: tf.Tensor | None) -> tuple[Nest, tf.Tensor]:
            if key is None and self._generator is None:
                key = _datasets.draw_global_key()
            *leaves, ids = _datasets.call_numpy_function(
                sample, [] if key is None else [key], specs
            )
            return self._items.pack(leaves), ids

        return draw_sample

    def _single_deterministic_pass_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        sequence_preprocess_fn: Callable[[Nest], Nest] | None = None,
        num_parallel_calls: int | None = None,
    ) -> tf.data.Dataset:
        """Returns a dataset of whole episodes, or of `num_steps` windows over their rows."""
        _datasets.reject_preprocess_fn(sequence_preprocess_fn)
        batch_size, step_count = _validate_sample_sizes(sample_batch_size, num_steps)
        store, include_partial = self._store, not (self._drop_remainder or batch_size)

        def iterate_rows() -> Iterator[Rows]:
            episodes, shard_count = store.take_snapshot(), batch_size or 1
            if step_count is None:
                yield from episodes
                return
            # Episodes are assigned round-robin to the rows of a batch, and their windows
            # interleaved.
            window_iterators = [
                store.iterate_windows(
                    episodes[shard_index::shard_count],
                    step_count,
                    self._window_shift or step_count,
                    include_partial,
                )
                for shard_index in range(shard_count)
            ]
            yield from filter(
                None, itertools.chain.from_iterable(itertools.zip_longest(*window_iterators))
            )

        def iterate_copies() -> Iterator[Nest]:
            for rows in iterate_rows():
                yield _datasets.convert_lists_to_tuples(
                    self._items.pack(store.concatenate_rows([rows]))
                )

        specs = _datasets.convert_lists_to_tuples(
            self._items.pack(self._get_batched_specs(None if include_partial else step_count))
        )
        dataset = tf.data.Dataset.from_generator(iterate_copies, output_signature=specs)
        dataset = dataset if batch_size is None else dataset.batch(batch_size, self._drop_remainder)
        return disable_autotuning(dataset.prefetch(1))

    def _gather_all(self, length: int | None = None) -> Nest:  # type: ignore[override]
        """Returns the readable episodes, concatenated as `[1, T, ...]`. `length` must be None."""
        if length is not None:
            raise UserError(
                f"length={length} is not supported by EpisodicReplayBuffer; slice the result of "
                "gather_all()"
            )
        data = self._gather_tensors()
        # Eagerly, an empty buffer gives `[0, ...]`, as in TF-Agents. A graph needs one rank.
        if tf.executing_eagerly() and not self._items.flatten(data)[0].shape[1]:
            return tf.nest.map_structure(lambda leaf: leaf[0], data)
        return data

    def _gather_tensors(self) -> Nest:
        """Returns the readable episodes as `[1, T, ...]` tensors, read when the graph runs."""

        def read() -> list[np.ndarray]:
            return [
                leaf[None] for leaf in self._store.concatenate_rows(self._store.take_snapshot())
            ]

        return self._items.pack(
            _datasets.call_numpy_function(read, [], self._get_batched_specs(1, None))
        )

    def _clear(self, clear_all_variables: bool = False) -> None:
        """Deletes all steps. Episode ids stay valid, unless `clear_all_variables` resets them."""
        tf.numpy_function(lambda: self._store.clear(clear_all_variables), [], [])

    # TF-Agents has no public access to a single episode, so its users call these three methods.

    def _get_episode(self, episode_id: types.Int) -> Nest:
        """Returns a copy of the `[T, ...]` rows of the stored episode `episode_id`."""

        def read(id_array: np.ndarray) -> list[np.ndarray]:
            return self._store.concatenate_rows([self._store.get_episode(int(id_array))])

        return self._items.pack(
            _datasets.call_numpy_function(read, [episode_id], self._get_batched_specs(None))
        )

    def _get_last_episode_id(self) -> tf.Tensor:
        """Returns the id of the newest episode, or -1 if none has begun."""
        return _call_on_arrays(lambda: self._store.episode_count - 1, [], _INT64_SPEC)

    def _completed_episodes(self) -> tf.Tensor:
        """Returns the ids of the stored episodes that are complete, oldest first."""
        return _call_on_arrays(self._store.get_completed_ids, [], tf.TensorSpec([None], tf.int64))

    def _get_checkpoint_overrides(self) -> Mapping[str, object]:
        return self._checkpoint.children

    def _get_incompatible_children(self) -> Mapping[str, str]:
        """Returns an error message for each child name that marks another class's checkpoint."""
        messages = dict.fromkeys(
            self._checkpoint.incompatible_children, _INCOMPATIBLE_CHECKPOINT_MESSAGE
        )
        if not hasattr(self, "_episode_ids"):  # A subclass may keep ids under that name.
            messages["_episode_ids"] = _checkpointing.WRAPPER_MISMATCH_MESSAGE
        return messages

    def _get_batched_specs(self, *outer_shape: int | None) -> list[tf.TensorSpec]:
        return tensor_spec.add_outer_dims_nest(self._items.leaves, outer_shape)

    def _prepare_inputs(self, items: Nest) -> list[Any]:
        """Returns the begin mask, the end mask and the validated leaves of `[N, ...]` items."""
        try:
            leaves = self._items.flatten(items)
            is_compatible = [
                leaf_value.shape for leaf_value in leaves
            ] == self._items.get_batched_shapes(leaves[0].shape[0])
        except STRUCTURE_ERRORS:
            is_compatible = False
        if not is_compatible:
            leaves = spec_checks.flatten_checked(self._items.structure, items, (None,))
        leaves = [
            leaf if nest_utils.has_tensors(leaf) else self._items.as_array(index, leaf)
            for index, leaf in enumerate(leaves)
        ]
        return [self._begin_episode_fn(items), self._end_episode_fn(items), *leaves]

    def _validate_rows(self, leaves: Sequence[np.ndarray], row_count: int) -> Rows:
        """Validates and casts `[row_count, ...]` leaves, whose shapes may have been dynamic."""
        if [leaf.shape for leaf in leaves] != self._items.get_batched_shapes(row_count):
            spec_checks.flatten_checked(
                self._items.structure, self._items.pack(leaves), (row_count,)
            )
        return self._items.as_arrays(leaves)


class StatefulEpisodicReplayBuffer(ReplayBuffer):
    """Tracks the ids of the episodes in progress, so that `add_batch` can be a driver's observer.

    Reads are delegated to the wrapped buffer. Use one wrapper per driver or thread.

    Args:
        replay_buffer: The buffer that stores the episodes.
        num_episodes: The environment's batch size for `add_batch`, or None for `add_sequence`.
    """

    def __init__(
        self, replay_buffer: EpisodicReplayBuffer, num_episodes: int | None = None
    ) -> None:
        if not isinstance(replay_buffer, EpisodicReplayBuffer):
            raise TypeError(f"replay_buffer must be an EpisodicReplayBuffer, got {replay_buffer!r}")
        super().__init__(replay_buffer.data_spec, replay_buffer.capacity)
        self._replay_buffer = replay_buffer
        with tf.init_scope(), tf.device("CPU:0"):
            ids = replay_buffer.create_episode_ids(num_episodes)
            self._episode_ids = tf.Variable(ids, trainable=False, name="episode_ids")

    @property
    def episode_ids(self) -> tf.Variable:
        return self._episode_ids

    def add_sequence(self, items: Nest) -> tf.Tensor:
        """Appends `[T, ...]` items to the episode in progress, and returns its id."""
        return self._update_ids(lambda ids: self._replay_buffer.add_sequence(items, ids))

    def extend_episodes(self, episode_ids_indices: types.Int, episodes: Episodes) -> tf.Tensor:
        """Appends extracted episodes to those in progress, and returns all episode ids.

        Args:
            episode_ids_indices: For each of `episodes`, the index in `episode_ids` of its
                destination.
            episodes: A result of `EpisodicReplayBuffer.extract`.
        """
        extend = self._replay_buffer.extend_episodes
        return self._update_ids(lambda ids: extend(ids, episode_ids_indices, episodes))

    def get_state(self) -> BufferState:
        return self._replay_buffer.get_state() | {"ids": self._episode_ids.numpy()}

    def set_state(self, state: BufferState) -> None:
        """Restores the episodes and their ids. Without ids, the next add begins new episodes."""
        shape = tuple(self._episode_ids.shape)
        ids = state.get("ids", np.full(shape, NO_EPISODE, np.int64))
        if ids.shape != shape:
            raise UserError(f"the saved episode ids have shape {ids.shape}, this buffer's {shape}")
        buffer = self._replay_buffer
        restore_episodes = buffer._prepare_restore(state)

        def restore() -> None:
            restore_episodes()
            self._episode_ids.assign(ids)

        def clear() -> None:
            buffer._remove_episodes()
            self._episode_ids.assign(np.full(shape, NO_EPISODE, np.int64))

        with buffer._store.lock:
            interrupts.run_to_completion(restore, on_failure=clear)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the wrapped buffer and the ids of the episodes in progress to the file `path`."""
        extra_state: BufferState = {
            "ids": self._episode_ids.numpy(),
            "recipe": self._replay_buffer._get_constructor_arguments(),
        }
        state_file.save(
            path, self._replay_buffer._get_lazy_state() | extra_state, migrations.REPLAY_BUFFER
        )

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Restores the file `path`. If it has no episode ids, the next add begins new episodes."""
        _state.restore_from_file(path, self.set_state)

    def _update_ids(self, add: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Replaces the episode ids with `add(ids)`, even if interrupted after `add` committed."""
        thread_state = self._replay_buffer._store.thread_state
        thread_state.result = None
        try:
            ids = add(self._episode_ids.value())
            self._episode_ids.assign(ids, read_value=False)
        except BaseException:
            if thread_state.result is not None:
                self._episode_ids.assign(thread_state.result)
            raise
        return ids

    def _get_incompatible_children(self) -> Mapping[str, str]:
        """Returns an error message for each child name that marks another class's checkpoint."""
        names = ("_data_table", "_np_state", "_saved_file")
        return dict.fromkeys(names, _checkpointing.WRAPPER_MISMATCH_MESSAGE)

    def _add_batch(self, items: Nest) -> tf.Tensor:
        return self._update_ids(lambda ids: self._replay_buffer.add_batch(items, ids))

    def _num_frames(self) -> tf.Tensor:
        return self._replay_buffer.num_frames()

    def _get_next(self, *arguments: Any, **options: Any) -> Nest:
        return self._replay_buffer.get_next(*arguments, **options)

    def _as_dataset(self, *arguments: Any, **options: Any) -> tf.data.Dataset:
        return self._replay_buffer.as_dataset(*arguments, **options)

    def _single_deterministic_pass_dataset(
        self, *arguments: Any, **options: Any
    ) -> tf.data.Dataset:
        return self._replay_buffer._single_deterministic_pass_dataset(*arguments, **options)

    def _gather_all(self, **options: Any) -> Nest:
        return self._replay_buffer.gather_all(**options)

    def _gather_tensors(self) -> Nest:
        return self._replay_buffer._gather_tensors()

    def _clear(self) -> None:
        self._replay_buffer.clear()


def _resolve_episode_fn(
    name: str, function: Callable[[Nest], object] | None, method_name: str
) -> Callable[[Nest], object]:
    """Returns the argument `name`, `function`. If None, returns a caller of `method_name`."""

    def call_method(items: ValueNest) -> object:
        if not hasattr(items, method_name):
            raise TypeError(
                f"items of type {type(items).__name__} have no {method_name}(); pass {name} to the "
                "constructor"
            )
        return getattr(items, method_name)()

    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function, got {function!r}")
    return call_method if function is None else function


def _validate_masks(item_count: int, *masks: np.ndarray) -> Sequence[np.ndarray]:
    """Returns each boolean mask as a scalar or as `[item_count]`, or raises `UserError`."""
    for mask in masks:
        if mask.dtype != bool or mask.shape not in ((), (1,), (item_count,)):
            raise UserError(
                f"begin_episode_fn and end_episode_fn must return 1 or {item_count} booleans, "
                f"got {mask.dtype} of shape {mask.shape}"
            )
    return [mask.reshape(()) if mask.size == 1 else mask for mask in masks]


def _require_rank(rank: int, name: str, value: types.Int) -> spec_checks.Shape:
    """Returns the static shape of the argument `name`. Raises if its rank is not `rank`."""
    shape = spec_checks.get_static_shape(value)
    if shape is not None and len(shape) != rank:
        hint = "add_batch takes a vector of ids, made with num_episodes, and add_sequence one id"
        raise UserError(f"{name} must have rank {rank}, got shape {shape}; {hint}")
    return shape or (None,) * rank


def _validate_sample_sizes(
    sample_count: int | None, step_count: int | None
) -> tuple[int | None, int | None]:
    """Validates and returns the arguments `sample_batch_size` and `num_steps`."""
    if sample_count is not None and step_count is None:
        raise UserError(
            f"sample_batch_size={sample_count} requires num_steps, since episodes differ in length"
        )
    sample_count = _ring.require_positive_or_none("sample_batch_size", sample_count)
    return sample_count, _ring.require_positive_or_none("num_steps", step_count)


def _call_on_arrays(
    function: Callable[..., object], inputs: list[Any], spec: tf.TensorSpec
) -> tf.Tensor:
    """Returns `function(*inputs)`, computed on NumPy arrays, as one tensor of `spec`.

    In graph mode, `function` is called when the graph runs.
    """

    def call(*values: object) -> list[np.ndarray]:
        return [np.asarray(function(*map(np.asarray, values)), spec.dtype.as_numpy_dtype)]

    if tf.executing_eagerly():
        return tf.constant(call(*inputs)[0])
    return _datasets.call_numpy_function(call, inputs, [spec])[0]


def _call_on_tensors(
    function: Callable[..., list[tf.Tensor]], inputs: list[tf.Tensor], dtypes: list[tf.DType]
) -> list[tf.Tensor]:
    """Calls `function` on eager tensors, also from a graph. NumPy cannot hold tensor lists."""
    return function(*inputs) if tf.executing_eagerly() else tf.py_function(function, inputs, dtypes)


def _to_tensor_list(rows: np.ndarray) -> tf.Tensor:
    """Returns a tensor list whose elements are copies of `rows`."""
    tensor = tf.constant(
        rows.copy(), tf.string if spec_checks.is_string_dtype(rows.dtype) else None
    )
    shape = tf.constant(rows.shape[1:], tf.int64)
    return tf.raw_ops.TensorListFromTensor(tensor=tensor, element_shape=shape)


def _stack_tensor_list(tensor_list: tf.Tensor, spec: tf.TensorSpec) -> np.ndarray:
    """Returns the elements of `tensor_list`, which match `spec`, as a `[T, ...]` array."""
    shape = tf.constant(spec.shape.as_list(), tf.int32)
    return tf.raw_ops.TensorListStack(
        input_handle=tensor_list, element_shape=shape, element_dtype=spec.dtype
    ).numpy()
