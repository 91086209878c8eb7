"""Ring storage in TensorFlow variables, accessed as flat lists of leaves.

Reads and writes are atomic (see `_atomic`), with one exception. In a graph without XLA, launching
an XLA program costs more than writing one step, so `add` uses unlocked ops. It first sets
`last_complete_index`, so that readers exclude both the new step and the one that it overwrites.
"""

import bisect
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core import private_api, spec_checks
from tfa_ppo.replay_buffers._atomic import AtomicFunction
from tfa_ppo.replay_buffers._bitcast import reinterpret_bits
from tfa_ppo.replay_buffers._item_spec import ItemSpec
from tfa_ppo.replay_buffers._ring import IntegerArray, ReadResult, Ring, StoredRange
from tfa_ppo.replay_buffers.table import Table
from tfa_ppo.specs import tensor_spec
from tfa_ppo.utils import nest_utils

_NO_PENDING_WRITE = tf.int64.max - 1
_MAX_EXACT_LENGTHS = 4


class DeviceTable(Table):
    """A `Table` that stores the bits of int32 fields in uint32 variables.

    TensorFlow places int32 variables in host memory, which an XLA program on a GPU cannot access.
    """

    def _get_variable_dtype(self, dtype: tf.DType) -> tf.DType:
        return tf.uint32 if dtype == tf.int32 else dtype


class DeviceStore:
    """Stores items in `table`, on the device of the enclosing device scope.

    Args:
        items: The spec of one item.
        ring: The batch size and the length.
        table: The variables, with `batch_size * length` rows.

    Attributes:
        last_id: The step index of the newest add.
        last_complete_index: During an unlocked add, the newest step index that is fully written.
        clear_count: The number of resets.
        uses_unlocked_adds: Whether `add` uses unlocked ops in a graph without XLA.
    """

    def __init__(self, items: ItemSpec, ring: Ring, table: Table) -> None:
        self.items, self.ring, self.table = items, ring, table
        self.last_id = _create_counter(-1, "last_id")
        self.last_complete_index = _create_counter(_NO_PENDING_WRITE, "settled")
        self.clear_count = _create_counter(0, "clears")
        self._dtypes = [leaf.dtype for leaf in tensor_spec.from_spec(list(items.leaves))]
        self.env_indices = np.arange(ring.batch_size, dtype=np.int64)
        # A custom table may not compile, and its row layout is unknown.
        self._is_builtin_table = type(table) is DeviceTable
        is_compilable = self._is_builtin_table and all(map(spec_checks.is_numeric, items.dtypes))
        self._lock = None if is_compilable else tf.CriticalSection()
        self.uses_unlocked_adds = is_compilable and "GPU" not in self.last_id.device.upper()
        # Few bucket lengths mean few compilations. 128 steps and slightly more share one bucket.
        powers = range(ring.length.bit_length() + 1)
        self._bucket_lengths = [1, *(min(5 << power, ring.length) for power in powers)]
        self._exact_lengths: set[int] = set()
        self.get_stored_range = self.make_atomic(self.read_stored_range)
        self._atomic_add = self.make_atomic(self._add_step)
        self._atomic_add_block = self.make_atomic(self._add_steps)
        self._atomic_read = self.make_atomic(self._read_at)
        self._atomic_read_span = self.make_atomic(self._read_span)
        self._atomic_reset = self.make_atomic(self.set_count)
        self._atomic_copy = self.make_atomic(self._copy_variables)

    def make_atomic[Result](self, function: Callable[..., Result]) -> AtomicFunction[Result]:
        """Returns an atomic version of `function`, which may use this store's unlocked methods.

        Those are `read_stored_range`, `gather`, `gather_leaf`, `read_all_slots` and `set_count`.
        """
        return AtomicFunction(function, self.last_id.device, self._lock)

    def read_stored_range(self) -> StoredRange:
        """Returns the stored range, without locking. `get_stored_range` is the atomic version."""
        last_id = self.last_id.read_value()
        oldest = self.ring.get_oldest_index(last_id + 1, tf.maximum)
        end = tf.maximum(tf.minimum(last_id, self.last_complete_index) + 1, oldest)
        return StoredRange(oldest, end, self.clear_count.read_value())

    def gather(self, env_indices: IntegerArray, step_indices: IntegerArray) -> list[tf.Tensor]:
        """Returns the leaves of `env_indices` at `step_indices`, which broadcast."""
        return tf.nest.flatten(self.table.read(self.ring.get_rows(env_indices, step_indices)))

    def gather_leaf(
        self, index: int, env_indices: IntegerArray, step_indices: IntegerArray
    ) -> tf.Tensor:
        """Returns leaf `index` of `env_indices` at `step_indices`, which broadcast."""
        if not self._is_builtin_table:
            return self.gather(env_indices, step_indices)[index]
        leaf = self.table.variables()[index].sparse_read(
            self.ring.get_rows(env_indices, step_indices)
        )
        return reinterpret_bits(leaf, self._dtypes[index])

    def read_all_slots(self, index: int) -> tf.Tensor:
        """Returns the scalar leaf `index` of every slot as `[B, L]`, in storage order."""
        if not self._is_builtin_table:
            return self.gather_leaf(index, self.env_indices[:, None], np.arange(self.ring.length))
        leaf = tf.reshape(self.table.variables()[index], self.ring)
        return reinterpret_bits(leaf, self._dtypes[index])

    def get_field_dtype(self, variable: tf.Variable) -> tf.DType:
        """Returns the dtype of the field that `variable` stores, or else that of `variable`."""
        field_variables = self.table.variables() if self._is_builtin_table else ()
        for index, field_variable in enumerate(field_variables):
            if field_variable is variable:
                return self._dtypes[index]
        return variable.dtype

    def reset(self, next_index: int) -> tf.Tensor:
        """Sets the step index of the next add to `next_index`, atomically."""
        return self._atomic_reset(tf.constant(next_index, tf.int64))

    def add(self, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
        """Appends `[B, ...]` leaves and returns their step index."""
        is_unlocked = (
            self.uses_unlocked_adds
            and not tf.executing_eagerly()
            and not private_api.is_in_xla_context()
        )
        # A SavedModel that holds ResourceCountUpTo cannot be loaded.
        if not is_unlocked or private_api.in_save_context():
            return self._atomic_add(*leaves)
        with tf.device(self.last_id.device):
            with tf.control_dependencies(leaves):
                begin_write = self.last_complete_index.assign(self.last_id, read_value=False)
            with tf.control_dependencies([begin_write]):
                # An atomic increment, so that concurrent writers get distinct slots.
                step_index = tf.raw_ops.ResourceCountUpTo(
                    resource=self.last_id.handle, limit=tf.int64.max, T=tf.int64
                ) + tf.constant(1, tf.int64)
            with tf.control_dependencies([self._write_rows(self.env_indices, step_index, leaves)]):
                end_write = self.last_complete_index.assign(_NO_PENDING_WRITE, read_value=False)
            with tf.control_dependencies([end_write]):
                return tf.identity(step_index)

    def add_block(self, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
        """Appends `[B, T, ...]` leaves and returns the newest step index."""
        step_count = leaves[0].shape[1]
        if step_count is None:
            step_count = tf.shape(leaves[0], tf.int64)[1]
        skipped_count = self.ring.get_oldest_index(
            step_count, max if isinstance(step_count, int) else tf.maximum
        )
        if not isinstance(skipped_count, int) or skipped_count:
            leaves = [leaf[:, skipped_count:] for leaf in leaves]
        # XLA compiles once per shape, so variable lengths are padded to a bucket length.
        is_length_static = private_api.is_in_xla_context() or (
            isinstance(step_count, int) and not tf.executing_eagerly()
        )
        padding_length = (
            0
            if is_length_static
            else self._round_up_to_bucket(step_count - skipped_count) - (step_count - skipped_count)
        )
        is_padded = not isinstance(padding_length, int) or padding_length > 0
        if is_padded:
            leaves = [_pad_time_axis(leaf, padding_length) for leaf in leaves]
        step_count_tensor = tf.convert_to_tensor(step_count, tf.int64)
        return self._atomic_add_block(
            step_count_tensor, *leaves, read_length=leaves[0].shape[1], is_padded=is_padded
        )

    def read(self, env_indices: tf.Tensor, step_indices: tf.Tensor) -> ReadResult:
        """Reads `[S, 1]` environment indices at `[n]` step indices atomically.

        Requires graph mode.
        """
        step_count = step_indices.shape[0]
        padding_length = self.get_read_length(step_count) - step_count
        if not padding_length:
            return self._atomic_read(env_indices, step_indices)
        leaves, stored_range = self._atomic_read(
            env_indices, tf.pad(step_indices, [[0, padding_length]])
        )
        return ReadResult([leaf[:, :step_count] for leaf in leaves], stored_range)

    def read_newest(self, step_count: int) -> ReadResult:
        """Reads the newest `[B, step_count, ...]` rows. If fewer are stored, the rest are stale."""
        return self._atomic_read_span(step_count=step_count, from_oldest=False)

    def read_all(self) -> ReadResult:
        """Reads all stored rows as `[B, T, ...]`, oldest first."""
        stored_range = self.get_stored_range()
        if tf.executing_eagerly():
            read_length = self._round_up_to_bucket(int(stored_range.end) - int(stored_range.oldest))
            leaves, stored_range = self._atomic_read_span(step_count=read_length, from_oldest=True)
            step_count = int(stored_range.end) - int(stored_range.oldest)
            if step_count > read_length:  # Another thread added steps between the two calls.
                return self.read_all()
            if step_count < read_length:  # The raw op avoids the Python overhead of slicing.
                slice_arguments = {
                    "begin": [0, 0],
                    "end": [self.ring.batch_size, step_count],
                    "strides": [1, 1],
                }
                bounds = {
                    name: tf.constant(pair, tf.int32) for name, pair in slice_arguments.items()
                }
                leaves = [tf.raw_ops.StridedSlice(input=leaf, **bounds) for leaf in leaves]
            return ReadResult(leaves, stored_range)
        if private_api.is_in_xla_context():
            return self._read_span(stored_range.step_count, from_oldest=True)
        leaves, stored_range = self._atomic_read_span(
            self._round_up_to_bucket(stored_range.step_count), from_oldest=True
        )
        return ReadResult([leaf[:, : stored_range.step_count] for leaf in leaves], stored_range)

    def copy_variables(self, variables: Sequence[tf.Variable]) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns an atomic snapshot of the table's `variables`, and its `last_id`."""
        return self._atomic_copy(references=tuple(variable.ref() for variable in variables))

    def get_read_length(self, step_count: int) -> int:
        """Returns the number of steps to read for a window of `step_count` steps.

        The first `_MAX_EXACT_LENGTHS` distinct lengths compile unpadded. Further lengths are
        rounded up to a bucket length, so that they share compiled programs.
        """
        if len(self._exact_lengths) < _MAX_EXACT_LENGTHS:
            self._exact_lengths.add(step_count)
        is_exact = (
            step_count in self._exact_lengths
            or step_count > self.ring.length
            or private_api.is_in_xla_context()
        )
        return step_count if is_exact else self._round_up_to_bucket(step_count)

    def _round_up_to_bucket(self, step_count: IntegerArray) -> int | tf.Tensor:
        """Rounds `step_count` up to 1, 5, 10, 20, ... or to the ring's length."""
        if isinstance(step_count, int):
            return self._bucket_lengths[bisect.bisect_left(self._bucket_lengths, step_count)]
        bucket_lengths = np.array(self._bucket_lengths)
        return tf.reduce_min(
            tf.where(step_count <= bucket_lengths, bucket_lengths, self.ring.length)
        )

    def set_count(self, next_index: tf.Tensor) -> tf.Tensor:
        """Makes `next_index` the step index of the next add, and increments `clear_count`.

        This is the unlocked body of `reset`, for use in a function passed to `make_atomic`. It
        returns `next_index`.
        """
        self.last_complete_index.assign(_NO_PENDING_WRITE)
        self.last_id.assign(next_index - 1)
        self.clear_count.assign_add(1)
        return next_index

    def _write_rows(
        self, env_indices: IntegerArray, step_indices: IntegerArray, leaves: Sequence[tf.Tensor]
    ) -> tf.Operation:
        return self.table.write(
            self.ring.get_rows(env_indices, step_indices), self.items.pack(leaves)
        )

    def _add_step(self, *leaves: tf.Tensor) -> tf.Tensor:
        """Writes `[B, ...]` leaves as the newest step, and returns its step index."""
        step_index = self.last_id + 1
        self._write_rows(self.env_indices, step_index, leaves)
        self.last_id.assign(step_index)
        return step_index

    def _add_steps(
        self, step_count: tf.Tensor, *leaves: tf.Tensor, read_length: int | None, is_padded: bool
    ) -> tf.Tensor:
        """Appends a block, and returns the newest step index.

        Args:
            step_count: The length of the original block, which may exceed that of the ring.
            *leaves: The steps of the block that fit in the ring, followed by any padding.
            read_length: The static length of `leaves`, or None if it is unknown.
            is_padded: Whether `leaves` may include padding.
        """
        next_index = self.last_id + 1
        skipped_count = self.ring.get_oldest_index(step_count, tf.maximum)
        offsets = tf.range(read_length or tf.shape(leaves[0], tf.int64)[1], dtype=tf.int64)
        env_indices, step_indices = self.env_indices[:, None], next_index + skipped_count + offsets
        if is_padded:
            # The padding is written too, so it is set to the current contents of its slots.
            valid_mask = (offsets < step_count - skipped_count)[None]
            leaves = nest_utils.where(
                valid_mask, list(leaves), self.gather(env_indices, step_indices)
            )
        self._write_rows(env_indices, step_indices, leaves)
        self.last_id.assign(next_index + step_count - 1)
        return next_index + step_count - 1

    def _read_at(self, env_indices: tf.Tensor, step_indices: tf.Tensor) -> ReadResult:
        """The atomic body of `read`: returns the leaves at the indices, and the stored range."""
        return ReadResult(self.gather(env_indices, step_indices), self.read_stored_range())

    def _read_span(self, step_count: IntegerArray, *, from_oldest: bool) -> ReadResult:
        """Reads `step_count` steps: the oldest if `from_oldest`, and otherwise the newest."""
        stored_range = self.read_stored_range()
        start = stored_range.oldest if from_oldest else stored_range.end - step_count
        step_indices = start + tf.range(step_count, dtype=tf.int64)
        return ReadResult(self.gather(self.env_indices[:, None], step_indices), stored_range)

    def _copy_variables(self, *, references: tuple) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The atomic body of `copy_variables`. `references` holds each variable's `ref()`."""
        variables = [reference.deref() for reference in references]
        stored_range = self.read_stored_range()
        if not self.uses_unlocked_adds:
            return [variable.read_value() for variable in variables], stored_range.end - 1
        # An unlocked add may have partly overwritten the oldest step of a full ring. `last_id`
        # alone cannot describe a wrapped ring that lacks one step, so such a copy renumbers its
        # steps from 0.
        index_offset = tf.where(stored_range.step_count < self.ring.length, stored_range.oldest, 0)
        step_indices = index_offset + tf.range(self.ring.length, dtype=tf.int64)
        rows = tf.reshape(self.ring.get_rows(self.env_indices[:, None], step_indices), [-1])
        last_id = stored_range.end - index_offset - 1
        return [variable.sparse_read(rows) for variable in variables], last_id


def _create_counter(value: int, name: str) -> tf.Variable:
    return tf.Variable(value, dtype=tf.int64, trainable=False, name=name)


def _pad_time_axis(leaf: tf.Tensor, padding_length: IntegerArray) -> tf.Tensor:
    """Appends `padding_length` steps of zeros to a `[B, T, ...]` leaf."""
    return tf.concat(
        [leaf, tf.zeros([leaf.shape[0], padding_length, *leaf.shape[2:]], leaf.dtype)], 1
    )
