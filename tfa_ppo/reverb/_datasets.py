"""Reads a table from tf.data, in blocks of items.

tf.data cannot cancel a Python call, and deleting an iterator blocks until its current call returns.
A blocked read therefore returns an empty result after a short wait, which is filtered out, and the
read is retried.
"""

import atexit
import dataclasses
import itertools
import time

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core.autotuning import disable_autotuning
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.private_api.datasets import map_inline
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.reverb import _arguments, _service, _storage, _waiting
from tfa_ppo.reverb._table_state import TableState
from tfa_ppo.reverb.errors import DeadlineExceededError, ReverbError
from tfa_ppo.reverb.replay_sample import ReplaySample, SampleInfo

# The statuses of a read. Any other string is an error message.
_STATUS_READY, _STATUS_RETRY, _STATUS_END = "block", "not yet", "end"
_INFO_DTYPE = np.dtype(
    [(name, dtype.as_numpy_dtype) for name, dtype in SampleInfo.tf_dtypes()._asdict().items()]
)
_no_autograph = tf.autograph.experimental.do_not_convert


def create_tensor_specs(dtypes: Nest, shapes: Nest) -> SpecNest:
    """Returns tensor specs for nests of `dtypes` and `shapes`, with lists converted to tuples."""
    specs = tree.map_structure_up_to(dtypes, tf.TensorSpec, shapes, dtypes)
    return tree.traverse(lambda n: tuple(n) if isinstance(n, list) else n, specs, top_down=False)


def add_outer_dimension(specs: SpecNest, size: int | None) -> Nest:
    """Returns `specs` with a leading dimension of `size`, which may be None."""
    outer_shape = tf.TensorShape([size])
    return tree.map_structure(
        lambda s: tf.TensorSpec(outer_shape.concatenate(s.shape), s.dtype), specs
    )


def validate_stream_options(num_workers_per_iterator: int, max_samples_per_stream: int) -> None:
    """Validates two connection options as Reverb does. They are otherwise ignored."""
    _arguments.parse_optional_limit("num_workers_per_iterator", num_workers_per_iterator)
    _arguments.parse_optional_limit("max_samples_per_stream", max_samples_per_stream)


def get_table_signature(address: str, table: str) -> tuple[Nest, Nest]:
    """Returns the dtypes and shapes of a table's signature."""
    specs = _service.get_service(_service.parse_port(address)).get_table(table).settings.signature
    if specs is None:
        raise UserError(f"Table {table!r} has no signature; give the dataset dtypes and shapes")
    dtypes = tree.map_structure(lambda spec: spec.dtype, specs)
    return dtypes, tree.map_structure(lambda spec: spec.shape, specs)


def create_block_dataset(
    address: str,
    table: str,
    specs: SpecNest,
    *,
    max_block_size: int,
    timeout_ms: int,
    max_samples: int | None = None,
    repeat_info_per_step: bool = False,
) -> tf.data.Dataset:
    """Returns a dataset of `[n, ...]` `ReplaySample`s, each of the items available at that time.

    Args:
        address: The server's address.
        table: The table's name.
        specs: The specs of one item.
        max_block_size: No block crosses a multiple of this item count, so no item beyond a batch of
            this size is sampled. A block holds only one item if its shape is not fully defined.
        timeout_ms: The dataset ends after the rate limiter blocks it this long. -1 means no
            timeout.
        max_samples: The dataset ends after this many items, unless it is None.
        repeat_info_per_step: Whether info has shape `[n, T]`, like the data, instead of `[n]`.
    """
    timeout_ms = _arguments.require_at_least(-1, "rate_limiter_timeout_ms", timeout_ms)
    reader = _BlockReader(
        address, table, specs, max_block_size, timeout_ms, max_samples, repeat_info_per_step
    )

    @_no_autograph
    def repeat_iterator_id(_: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(
            tf.numpy_function(reader.create_iterator, [], tf.int64)
        ).repeat()

    @_no_autograph
    def read_block(iterator_id: tf.Tensor) -> tuple[tf.Tensor, ReplaySample]:
        dtypes = [spec.dtype for spec in reader.block_specs]
        status, *leaves = tf.numpy_function(reader.read, [iterator_id], [tf.string, *dtypes])
        status.set_shape([])
        for leaf, spec in zip(leaves, reader.block_specs, strict=True):
            leaf.set_shape(spec.shape)
        info = SampleInfo(*leaves[: len(SampleInfo._fields)])
        return status, ReplaySample(info, reader.signature.layout.pack(leaves[len(info) :]))

    @_no_autograph
    def is_ready(status: tf.Tensor, _: ReplaySample) -> tf.Tensor:
        return status != _STATUS_RETRY

    @_no_autograph
    def should_continue(status: tf.Tensor, _: ReplaySample) -> tf.Tensor:
        # An exception raised in Python would be logged even if only a prefetch encountered it.
        is_block = status == _STATUS_READY
        check = tf.raw_ops.Assert(condition=is_block | (status == _STATUS_END), data=[status])
        with tf.control_dependencies([check]):
            return tf.identity(is_block)

    reads = map_inline(tf.data.Dataset.range(1).flat_map(repeat_iterator_id), read_block)
    dataset = (
        reads.filter(is_ready)
        .take_while(should_continue)
        .map(_no_autograph(lambda _, block: block))
    )
    options = tf.data.Options()
    # An injected prefetch would consume a queue's items, and keep them across a reset.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.map_and_batch_fusion = False
    return disable_autotuning(dataset.with_options(options))


@dataclasses.dataclass
class _IteratorState:
    """The number of items that one iterator has read, and its wait in progress."""

    item_count: int = 0
    waiter: _waiting.Waiter | None = None


class _BlockReader:
    """The Python callbacks of `create_block_dataset`, which documents the arguments.

    TensorFlow never releases a callback, so this holds no reference to the table.
    """

    def __init__(
        self,
        address: str,
        table: str,
        specs: Nest,
        max_block_size: int,
        timeout_ms: int,
        max_samples: int | None,
        repeat_info_per_step: bool,
    ) -> None:
        self._port, self._table = _service.parse_port(address), table
        _service.get_service(self._port).get_table(table)
        self.signature = _storage.Signature(specs, f"the dataset of table {table!r}")
        leaves = self.signature.layout.leaves
        self._max_block_size = (
            max_block_size if all(spec.shape.is_fully_defined() for spec in leaves) else 1
        )
        self._timeout_ms, self._max_samples = timeout_ms, max_samples
        self._repeat_info_per_step = repeat_info_per_step
        info_shape = leaves[0].shape[:1] if repeat_info_per_step else []
        info = [tf.TensorSpec(info_shape, dtype) for dtype in SampleInfo.tf_dtypes()]
        self.block_specs = add_outer_dimension(info + leaves, None)
        self._empty_block = [np.zeros(0, spec.dtype.as_numpy_dtype) for spec in self.block_specs]
        self._id_counter = itertools.count()
        self._iterators: dict[int, _IteratorState] = {}

    def create_iterator(self) -> np.int64:
        """Registers a new iterator, and returns its id."""
        iterator_id = next(self._id_counter)
        self._iterators[iterator_id] = _IteratorState()
        return np.int64(iterator_id)

    def read(self, iterator_id: np.int64) -> list[bytes | np.ndarray]:
        """Returns a status followed by the leaves of the iterator's next block."""
        iterator_state = self._iterators[int(iterator_id)]
        try:
            with _exit_guard:
                status, leaves = self._read_block(iterator_state)
        except DeadlineExceededError:
            status, leaves = _STATUS_END, self._empty_block
        except (ReverbError, UserError) as error:
            status, leaves = (
                str(error).replace("'", "`"),
                self._empty_block,
            )  # Assert escapes quotes.
        if status != _STATUS_RETRY:
            iterator_state.waiter = None
        return [status.encode(), *leaves]

    def _read_block(self, iterator_state: _IteratorState) -> tuple[str, list[np.ndarray]]:
        """Returns the status and the leaves of one attempt to sample, which waits briefly."""
        max_count = self._max_block_size - iterator_state.item_count % self._max_block_size
        if self._max_samples is not None:
            max_count = min(max_count, self._max_samples - iterator_state.item_count)
            if not max_count:
                return _STATUS_END, self._empty_block
        if not (sampled := self._get_table_state().sample(max_count)):
            iterator_state.waiter = iterator_state.waiter or _waiting.Waiter(
                lambda: self._get_table_state().describe_blocked_sample(),
                self._timeout_ms,
                in_dataset=True,
            )
            if not (
                sampled := iterator_state.waiter.poll_once(
                    lambda: self._get_table_state().sample(max_count)
                )
            ):
                return _STATUS_RETRY, self._empty_block
        items, values = sampled
        iterator_state.item_count += len(items)
        for item_format in {item.item_format for item in items}:
            self.signature.validate_format(item_format)
        data, info = _storage.read_items(items), np.array(values, _INFO_DTYPE)
        if self._repeat_info_per_step:
            info = info[:, None].repeat(data[0].shape[1], 1)
        return _STATUS_READY, [info[name].copy() for name in SampleInfo._fields] + data

    def _get_table_state(self) -> TableState:
        return _service.get_service(self._port).get_table(self._table)


class _ExitGuard:
    """Waits for reads at exit. Python aborts if a TensorFlow thread runs it during shutdown."""

    def __init__(self) -> None:
        self._active_reads: list[None] = []
        self._last_read_time, self._is_exiting = 0.0, False

    def __enter__(self) -> None:
        """Registers an active read, or raises `ReverbError` if the process is exiting."""
        self._last_read_time = time.monotonic()
        if self._is_exiting:
            raise ReverbError("The process is exiting")
        self._active_reads.append(None)

    def __exit__(self, *_: object) -> None:
        self._last_read_time = time.monotonic()
        self._active_reads.pop()

    def close(self) -> None:
        """Makes reads fail, and waits up to 2 seconds for prefetch buffers to fill with errors."""
        self._is_exiting, deadline = True, time.monotonic() + 2
        while self._active_reads or time.monotonic() < self._last_read_time + 0.1:
            if time.monotonic() > deadline:
                return
            _waiting.wake_all()
            time.sleep(0.01)


_exit_guard = _ExitGuard()
atexit.register(_exit_guard.close)
