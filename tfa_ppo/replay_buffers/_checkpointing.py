"""The buffers' object graphs for `tf.train.Checkpoint`, which match those of TF-Agents.

Each class saves one consistent snapshot, and restores a checkpoint entirely or not at all. Its
`children` are proxies that replace the buffer's own trackable children.
"""

import io
import json
import math
from collections.abc import Callable, Iterable
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tfa_ppo._core import interrupts
from tfa_ppo._core.private_api import Trackable
from tfa_ppo._core.private_api.checkpoints import CheckpointGroup
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._storage import migrations, state_file
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _state
from tfa_ppo.replay_buffers._bitcast import reinterpret_bits
from tfa_ppo.replay_buffers._device_priorities import DevicePriorities
from tfa_ppo.replay_buffers._device_store import DeviceStore
from tfa_ppo.replay_buffers._host_sampling import HostSampler
from tfa_ppo.replay_buffers._host_store import HostStore
from tfa_ppo.replay_buffers._ring import Ring
from tfa_ppo.replay_buffers._state import BufferState

BACKEND_MISMATCH_MESSAGE = (
    "the checkpoint and the buffer use different backends (NumPy and TensorFlow); use save and "
    "restore to convert between them"
)
VARIANT_MISMATCH_MESSAGE = (
    "the checkpoint and the buffer differ in prioritization or frame_stacks; use save and "
    "restore to convert between them"
)
WRAPPER_MISMATCH_MESSAGE = (
    "only one of the checkpoint and the buffer is a StatefulEpisodicReplayBuffer; "
    "restore into the class that was saved"
)

_COUNTER_NAMES = ("size", "cur_id", "item_count")
_METADATA_VERSION = 1


class DeviceCheckpoint:
    """The checkpoint of a TensorFlow ring buffer.

    It holds the table's variables, `last_id` and the step index of each row.

    Args:
        store: The buffer's storage.
        stream: The buffer's random stream, which is saved unless it is None.
        priorities: The variables of a prioritized buffer, which are saved unless None.
    """

    def __init__(
        self,
        store: DeviceStore,
        stream: RandomStream | None,
        priorities: DevicePriorities | None = None,
    ) -> None:
        self._store, self._stream, self._priorities = store, stream, priorities
        self._group = group = CheckpointGroup(
            self._take_snapshot, self._restore, store.last_id.device
        )
        self._variables: dict[str, tf.Variable] = {}
        self._dtypes: dict[str, tf.DType] = {}
        self._proxies: dict[int, Trackable] = {}
        step_indices_spec = tf.TensorSpec([store.ring.batch_size * store.ring.length], tf.int64)
        self.children = {
            "_last_id": group.tensor("last_id", tf.TensorSpec([], tf.int64)),
            "_id_table": group.branch({"_storage": group.tensor("times", step_indices_spec)}),
        }
        if isinstance(store.table, Trackable):  # A user's table need not be.
            self.children["_data_table"] = self._create_proxy(store.table, ("table",))
        if priorities is not None:
            self.children["_priorities"] = self._create_proxy(priorities, ("priorities",))
        if stream is not None:
            state = group.tensor("stream", tf.TensorSpec([2], tf.int64))
            self.children["_stream"] = group.branch({"state": state})

    def _create_proxy(self, node: Trackable, path: tuple[str, ...]) -> Trackable:
        """Returns a copy of the object graph under `node`, with a proxy for each variable.

        `path` holds the attribute names that lead to `node`.
        """
        if id(node) in self._proxies:
            return self._proxies[id(node)]
        # A leaf that is not a variable is its own proxy.
        self._proxies[id(node)] = node
        if isinstance(node, tf.Variable):
            name = "/".join(path)
            self._variables[name] = node
            self._dtypes[name] = self._store.get_field_dtype(node)
            spec = tf.TensorSpec(node.shape, self._dtypes[name])
            self._proxies[id(node)] = self._group.tensor(name, spec)
        elif children := tf.train.TrackableView.children(node):
            proxies = {
                key: self._create_proxy(child, (*path, key)) for key, child in children.items()
            }
            # TF-Agents' table has further children, but under `_storage` are only the fields.
            self._proxies[id(node)] = self._group.branch(proxies, exact=path[1:2] == ("_storage",))
        return self._proxies[id(node)]

    def _take_snapshot(self) -> dict[str, tf.Tensor]:
        """Returns the variables, `last_id`, row step indices and random state to save, by name."""
        tables, last_id = self._store.copy_variables(list(self._variables.values()))
        values = {
            name: reinterpret_bits(table, self._dtypes[name])
            for name, table in zip(self._variables, tables, strict=True)
        }
        values |= {"last_id": last_id, "times": _get_row_step_indices(self._store.ring, last_id)}
        return values | ({} if self._stream is None else {"stream": self._stream.state.value()})

    def _restore(self, values: dict[str, tf.Tensor], unexpected_names: list[str]) -> None:
        """Validates the checkpoint's `values`, and assigns all of them or none."""
        _require_fields([*self._variables, "last_id", "times"], values, unexpected_names)
        for name, variable in self._variables.items():
            if not variable.shape.is_compatible_with(values[name].shape):
                raise UserError(
                    f"the checkpoint's {name} has shape {values[name].shape}, but this buffer "
                    f"needs {variable.shape}; {_state.MISMATCH_HINT}"
                )
        ring, last_id = self._store.ring, int(values["last_id"])
        step_indices = values["times"].numpy()
        if not _matches_ring(ring, last_id, step_indices):
            raise _create_size_mismatch_error(ring)
        # After one add, a checkpoint in TF-Agents' layout has step index 0 in every row.
        if last_id == 0 and ring.length > 1 and not step_indices.any():
            tables = [values[name].numpy() for name in self._variables]
            _check_zero_rows(ring, tables, step_count=1, min_length=1)

        def restore() -> None:
            for name, variable in self._variables.items():
                variable.assign(reinterpret_bits(values[name], variable.dtype))
            if self._stream is not None and "stream" in values:
                self._stream.state.assign(values["stream"])
            if self._priorities is not None:
                self._priorities.invalidate_tree()  # The saved tree may use another exponent.
            self._store.reset(last_id + 1)

        interrupts.run_to_completion(restore, on_failure=lambda: self._store.reset(0))


def _get_row_step_indices(ring: Ring, last_id: tf.Tensor | int) -> tf.Tensor:
    """Returns the step index of each row after add `last_id`. It is negative if unwritten."""
    slots = tf.range(ring.length, dtype=tf.int64)
    return tf.tile(last_id - (last_id - slots) % ring.length, [ring.batch_size])


def _matches_ring(ring: Ring, last_id: int, step_indices: np.ndarray) -> bool:
    """Returns whether the saved `step_indices` of the rows are consistent with `ring`.

    The checkpoint has no other record of the batch size and the length.
    """
    expected = _get_row_step_indices(ring, last_id).numpy()
    if step_indices.shape != expected.shape:
        return False
    # In an unwritten row, TF-Agents' layout has 0 or a step index from before a clear.
    is_stale = (step_indices == 0) | (
        (step_indices > 0) & ((step_indices - expected) % ring.length == 0)
    )
    return bool(np.all((step_indices == expected) | ((expected < 0) & is_stale)))


def _check_zero_rows(
    ring: Ring, tables: Iterable[state_file.SliceableArray], step_count: int, min_length: int
) -> None:
    """Raises if the unwritten, zero rows of `tables` are those of a ring of another length.

    This is the only evidence of the layout in a checkpoint that records no sizes.

    Args:
        ring: The sizes of the buffer that is being restored.
        tables: The saved `[batch_size * length, ...]` arrays.
        step_count: The number of steps written per environment.
        min_length: The smallest ring length that is consistent with the checkpoint's counters.
    """
    row_count = ring.batch_size * ring.length
    is_nonzero = np.zeros(row_count, bool)
    for table in map(np.asarray, tables):
        if table.shape[:1] == (row_count,):  # A custom table may have other variables.
            is_nonzero |= table.astype(bool).reshape(row_count, -1).any(1)

    def matches_length(length: int) -> bool:
        by_env = is_nonzero.reshape(-1, length)
        return bool(by_env[:, :step_count].any(1).all() and not by_env[:, step_count:].any())

    divisors = [n for n in range(1, math.isqrt(row_count) + 1) if row_count % n == 0]
    lengths = [n for n in (*divisors, *(row_count // n for n in divisors)) if n >= min_length]
    if not matches_length(ring.length) and (length := next(filter(matches_length, lengths), None)):
        raise UserError(
            f"{_create_size_mismatch_error(ring)}. It records no sizes, but its zero rows indicate "
            f"{row_count // length} x {length}. "
            f"{migrations.replay_buffer.UNVERIFIABLE_SIZES_HINT}"
        )


class HostCheckpoint:
    """The checkpoint of a NumPy ring buffer: three counters and the tables, as `.npy` bytes.

    TF-Agents' object graph has no node for the ring's sizes, the field names or a generator, and
    extra nodes would make `assert_consumed` fail on its checkpoints. This metadata is therefore
    appended as JSON to the bytes of `item_count`, where `np.load` ignores it.
    """

    incompatible_children: ClassVar[dict[str, str]] = {
        "_data_table": BACKEND_MISMATCH_MESSAGE,
        "_saved_file": VARIANT_MISMATCH_MESSAGE,
    }

    def __init__(self, store: HostStore, sampler: HostSampler) -> None:
        self._store, self._sampler = store, sampler
        self._table_names = [f"buffer{index}" for index in range(len(store.tables))]
        group = CheckpointGroup(self._take_snapshot, self._restore)
        tables = group.branch({name: group.string(name) for name in self._table_names}, exact=True)
        self.children = {
            "_np_state": group.branch({name: group.string(name) for name in _COUNTER_NAMES}),
            "_storage": group.branch({"_np_state": tables}),
        }

    def _take_snapshot(self) -> dict[str, bytes]:
        """Returns the serialized counters and tables by name, with metadata in `item_count`."""
        store, length = self._store, self._store.ring.length
        with store.lock:
            counters = np.array(
                [min(store.step_count, length), store.step_count % length, store.step_count]
            )
            tables = [
                store.items.require_serializable(*indexed_table)
                for indexed_table in enumerate(store.tables)
            ]
            arrays = map(_serialize_array, [*counters, *tables])
            values = dict(zip([*_COUNTER_NAMES, *self._table_names], arrays, strict=True))
            metadata = {
                "version": _METADATA_VERSION,
                "ring": store.ring,
                "fields": store.items.names,
            }
            values["item_count"] += json.dumps(metadata | self._sampler.get_state()).encode()
            store.check_not_overwritten()
        return values

    def _restore(self, values: dict[str, bytes], unexpected_names: list[str]) -> None:
        """Validates the checkpoint's `values`, and assigns all of them or none."""
        store, ring = self._store, self._store.ring
        _require_fields([*_COUNTER_NAMES, *self._table_names], values, unexpected_names)
        size, slot = (int(_deserialize_array(values[name])) for name in _COUNTER_NAMES[:2])
        file = io.BytesIO(values["item_count"])
        add_count = int(np.load(file, allow_pickle=False))
        metadata = json.loads(file.read() or b"{}")
        if metadata.get("version", _METADATA_VERSION) != _METADATA_VERSION:
            raise UserError("a later tfa_ppo wrote this buffer's checkpoint; use that release")
        if metadata.get("fields", store.items.names) != store.items.names:
            raise UserError(
                f"the saved buffer has fields {metadata['fields']}, this one {store.items.names}"
            )
        are_counters_valid = slot == size < ring.length or slot < size == ring.length
        if not are_counters_valid or Ring(*metadata.get("ring", ring)) != ring:
            raise _create_size_mismatch_error(ring)
        arrays = [_deserialize_array(values.pop(name)) for name in self._table_names]
        tables = _state.validate_leaves(store.items, arrays, (ring.batch_size * ring.length,))
        if "ring" not in metadata and size < ring.length:  # TF-Agents' layout records no sizes.
            # Only TF-Agents, whose buffer has one environment, keeps counting after a clear.
            if add_count == size:
                _check_zero_rows(ring, tables, step_count=size, min_length=size + 1)
            elif ring.batch_size > 1:
                raise _create_size_mismatch_error(ring)
        restore_sampler = self._sampler.prepare_restore(metadata, size)

        def restore() -> None:
            store.replace_tables(size + slot if size == ring.length else size, tables)  # type: ignore[arg-type]
            restore_sampler()

        with store.lock:
            interrupts.run_to_completion(restore, on_failure=lambda: store.reset(0))


class StateCheckpoint:
    """A checkpoint that holds the bytes of a saved file, where no TF-Agents graph applies.

    Args:
        to_bytes: Serializes the buffer's state.
        set_state: Restores the deserialized state.
    """

    incompatible_children: ClassVar[dict[str, str]] = {
        "_data_table": BACKEND_MISMATCH_MESSAGE,
        "_np_state": VARIANT_MISMATCH_MESSAGE,
    }

    def __init__(
        self, to_bytes: Callable[[], bytes], set_state: Callable[[BufferState], None]
    ) -> None:
        group = CheckpointGroup(
            lambda: {"file": to_bytes()},
            lambda values, _: set_state(
                state_file.from_bytes(values["file"], migrations.REPLAY_BUFFER)
            ),
        )
        self.children = {"_saved_file": group.string("file")}


def _serialize_array(array: np.ndarray) -> bytes:
    """Returns `array` as `.npy` bytes, or as a state file if its dtype is object or void."""
    if array.dtype.kind in "OV":  # `.npy` would pickle strings, and has no name for bfloat16.
        return state_file.to_bytes(array, migrations.REPLAY_BUFFER_TABLE)
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def _deserialize_array(data: bytes) -> np.ndarray:
    """Returns the array that `_serialize_array` encoded as `data`."""
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        return state_file.from_bytes(data, migrations.REPLAY_BUFFER_TABLE)
    return np.load(io.BytesIO(data), allow_pickle=False)


def _require_fields(
    required_names: Iterable[str], stored_names: Iterable[str], unexpected_names: list[str]
) -> None:
    """Raises if a required name is not stored, or if there are `unexpected_names`."""
    missing = sorted(set(required_names) - set(stored_names))
    if missing or unexpected_names:
        problem = f"lacks {missing}" if missing else f"also has {unexpected_names}"
        raise UserError(f"the checkpoint of this buffer {problem}; {_state.MISMATCH_HINT}")


def _create_size_mismatch_error(ring: Ring) -> UserError:
    return UserError(
        f"the checkpoint is not of a buffer of {ring.batch_size} environments x {ring.length} "
        f"steps; {_state.MISMATCH_HINT}"
    )
