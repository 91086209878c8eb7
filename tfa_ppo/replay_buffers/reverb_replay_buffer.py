"""A replay buffer that reads a table of `tfa_ppo.reverb`."""

import math
from collections.abc import Callable
from typing import NoReturn

import tensorflow as tf

from tfa_ppo import reverb
from tfa_ppo._core import memory_limit
from tfa_ppo._core.autotuning import disable_autotuning
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _datasets, _ring, replay_buffer
from tfa_ppo.reverb import _datasets as table_datasets
from tfa_ppo.reverb import _service, reverb_types
from tfa_ppo.specs import tensor_spec
from tfa_ppo.utils._batch_squash import BatchSquash

__all__ = [
    "DEFAULT_TABLE",
    "ReverbReplayBuffer",
    "make_reverb_dataset",
    "truncate_reshape_rows_by_num_steps",
]

DEFAULT_TABLE = "experience"

# TF-Agents' defaults: the number of items sampled at once, and the number of windows assumed for a
# variable-length sequence.
_DEFAULT_BLOCK_SIZE = 3
_ASSUMED_WINDOWS_PER_SEQUENCE = 100
_no_autograph = tf.autograph.experimental.do_not_convert


class ReverbReplayBuffer(replay_buffer.ReplayBuffer):
    """Reads `(data, SampleInfo)` pairs from a table that a `reverb_utils` observer writes.

    An item is a sequence of T steps, and its info is repeated for each step. If `num_steps` differs
    from T, `as_dataset` splits items into windows and drops the remaining steps.

    Args:
        data_spec: The specs of one step.
        table_name: The table to read.
        sequence_length: T, or None if it varies.
        server_address: `localhost:{server.port}`. Pass either this or `local_server`.
        local_server: The server that holds the table.
        dataset_buffer_size: The number of items that an unbatched dataset samples at once. Defaults
            to 3, or to 1 if sampling removes items. A batched dataset samples one batch at once.
        max_cycle_length: Validated and ignored; it tunes Reverb's network connections.
        num_workers_per_iterator: Validated and ignored.
        max_samples_per_stream: Validated and ignored.
        rate_limiter_timeout_ms: A dataset ends after waiting this long. -1 means no timeout.
    """

    def __init__(
        self,
        data_spec: SpecNest,
        table_name: str,
        sequence_length: int | None,
        server_address: str | None = None,
        local_server: reverb.Server | None = None,
        dataset_buffer_size: int | None = None,
        max_cycle_length: int = 32,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
    ) -> None:
        if (server_address is None) == (local_server is None):
            raise UserError("Give exactly one of server_address and local_server")
        _ring.require_positive("max_cycle_length", max_cycle_length)
        table_datasets.validate_stream_options(num_workers_per_iterator, max_samples_per_stream)
        address = f"localhost:{local_server.port}" if local_server else str(server_address)
        self._table_name, self._local_server, self._server_address = (
            table_name,
            local_server,
            address,
        )
        self._sequence_length = _ring.require_positive_or_none("sequence_length", sequence_length)
        self._buffer_size = _ring.require_positive_or_none(
            "dataset_buffer_size", dataset_buffer_size
        )
        self._rate_limiter_timeout_ms = rate_limiter_timeout_ms
        self._py_client, self._tf_client = reverb.Client(address), reverb.TFClient(address)
        super().__init__(data_spec, self.get_table_info().max_size, stateful_dataset=True)
        _service.get_service(_service.parse_port(address)).get_table(
            table_name
        ).step_spec = data_spec

    @property
    def py_client(self) -> reverb.Client:
        return self._py_client

    @property
    def tf_client(self) -> reverb.TFClient:
        return self._tf_client

    @property
    def local_server(self) -> reverb.Server | None:
        return self._local_server

    def get_table_info(self) -> reverb_types.TableInfo:
        """Returns the settings and the counters of this buffer's table."""
        tables = self._py_client.server_info()
        if self._table_name not in tables:
            raise UserError(f"There is no table {self._table_name!r} among {list(tables)}")
        return tables[self._table_name]

    def update_priorities(self, keys: tf.Tensor, priorities: tf.Tensor) -> None:
        """Sets the priorities of `[N]` keys, such as `info.key[:, 0]`."""
        self._tf_client.update_priorities(self._table_name, keys, priorities)

    def _num_frames(self) -> int:
        """Counts items, not steps, as TF-Agents does."""
        return self.get_table_info().current_size

    def _clear(self) -> None:
        self._py_client.reset(self._table_name)

    def _add_batch(self, items: ValueNest) -> NoReturn:
        raise NotImplementedError("ReverbReplayBuffer has no add_batch; see reverb_utils")

    def _get_next(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("ReverbReplayBuffer has no get_next; use as_dataset")

    def _gather_all(self, **_: object) -> NoReturn:
        raise NotImplementedError("ReverbReplayBuffer has no gather_all; use as_dataset")

    def _as_dataset(
        self,
        sample_batch_size: int | None,
        num_steps: int | None,
        sequence_preprocess_fn: Callable[[Nest], Nest] | None,
        num_parallel_calls: int | None,
        **unsupported: object,
    ) -> tf.data.Dataset:
        if unsupported:
            raise UserError(f"{' and '.join(unsupported)}: not an option of ReverbReplayBuffer")
        return self._create_dataset(
            sample_batch_size, num_steps, sequence_preprocess_fn, shuffle=True
        )

    def _single_deterministic_pass_dataset(
        self,
        sample_batch_size: int | None,
        num_steps: int | None,
        sequence_preprocess_fn: Callable[[Nest], Nest] | None,
        num_parallel_calls: int | None,
    ) -> tf.data.Dataset:
        info = self.get_table_info()
        if not (info.sampler_options.is_deterministic and info.remover_options.is_deterministic):
            raise UserError(
                f"Table {info.name!r} allows no single_deterministic_pass, because either the "
                "sampler or the remover is not deterministic; use Fifo, Lifo or a heap for both"
            )
        return self._create_dataset(
            sample_batch_size, num_steps, sequence_preprocess_fn, shuffle=False
        )

    def _create_dataset(
        self,
        batch_size: int | None,
        num_steps: int | None,
        preprocess: Callable[[Nest], Nest] | None,
        shuffle: bool,
    ) -> tf.data.Dataset:
        """Returns a dataset of `(data, info)` windows or whole items.

        Args:
            batch_size: The number of windows per element, or None for no batch dimension.
            num_steps: The window length, or None for whole items.
            preprocess: Transforms the data of each item before it is split.
            shuffle: Whether to shuffle the windows.
        """
        batch_size = _ring.require_positive_or_none("sample_batch_size", batch_size)
        window_length, sequence_length = self._get_window_length(num_steps), self._sequence_length
        _check_batch_memory(
            "sample_batch_size", batch_size, window_length or sequence_length, self.data_spec
        )
        default_block_size = (
            1 if self.get_table_info().max_times_sampled > 0 or not shuffle else _DEFAULT_BLOCK_SIZE
        )
        block_size = self._buffer_size or default_block_size
        if batch_size and sequence_length:  # A batch of windows needs fewer items than it has rows.
            block_size = math.ceil(
                batch_size / (sequence_length // (window_length or sequence_length))
            )
        timeout_ms = self._rate_limiter_timeout_ms
        blocks = _create_block_dataset(
            self._server_address,
            self._table_name,
            self.data_spec,
            sequence_length,
            block_size,
            timeout_ms,
        )
        dataset = blocks.map(_no_autograph(lambda sample: (sample.data, sample.info)))
        if batch_size and sequence_length and not window_length and not preprocess:
            return dataset.rebatch(batch_size, drop_remainder=True)
        if preprocess:
            dataset = dataset.unbatch().map(lambda data, info: (preprocess(data), info))
        # A block holds only one variable-length item, so no window spans two items.
        elif window_length:
            dataset = dataset.map(_no_autograph(lambda *pair: _concatenate_items(pair)))
        else:
            dataset = dataset.unbatch()
        if window_length:
            split_windows = _no_autograph(
                lambda *pair: truncate_reshape_rows_by_num_steps(pair, window_length)
            )
            dataset = dataset.map(split_windows).unbatch()
            if shuffle:
                windows_per_item = (
                    sequence_length // window_length
                    if sequence_length
                    else _ASSUMED_WINDOWS_PER_SEQUENCE
                )
                dataset = dataset.shuffle(windows_per_item * (batch_size or 1))
        return dataset.batch(batch_size, drop_remainder=True) if batch_size else dataset

    def _get_window_length(self, num_steps: int | None) -> int | None:
        """Validates `num_steps`, and returns the window length, or None if items are not split."""
        step_count = _ring.require_positive_or_none("num_steps", num_steps)
        sequence_length = self._sequence_length
        if step_count and sequence_length and step_count > sequence_length:
            raise UserError(
                f"num_steps > sequence_length ({step_count} > {sequence_length}); write "
                "longer items"
            )
        if step_count and sequence_length and sequence_length % step_count:
            raise UserError(
                f"sequence_length={sequence_length} is not a multiple of num_steps={step_count}"
            )
        return None if step_count == sequence_length else step_count


def make_reverb_dataset(
    server_address: str,
    table: str,
    data_spec: SpecNest,
    max_in_flight_samples_per_worker: int = 10,
    batch_size: int | None = None,
    prefetch_size: int | None = None,
    sequence_length: int | None = None,
    cycle_length: int | None = None,
    num_parallel_calls: int | None = None,
    per_sequence_fn: Callable[[reverb.ReplaySample], Nest] | None = None,
    dataset_transformation: Callable[[tf.data.Dataset], tf.data.Dataset] | None = None,
    num_workers_per_iterator: int = -1,
    max_samples_per_stream: int = -1,
    rate_limiter_timeout_ms: int = -1,
) -> tf.data.Dataset:
    """Returns a dataset of a table's items, as `ReplaySample`s of `[sequence_length, ...]`.

    Args:
        server_address: `localhost:{server.port}`.
        table: The table's name.
        data_spec: The specs of one step.
        max_in_flight_samples_per_worker: The maximum number of items sampled at once.
        batch_size: The number of items per element, or None for no batch dimension.
        prefetch_size: The number of elements to prefetch, if any.
        sequence_length: The number of steps per item, or None if it varies.
        cycle_length: The number of interleaved streams. Defaults to `batch_size`.
        num_parallel_calls: The parallelism of the interleave.
        per_sequence_fn: Transforms each sample.
        dataset_transformation: Transforms each stream before the interleave.
        num_workers_per_iterator: Validated and ignored.
        max_samples_per_stream: Validated and ignored.
        rate_limiter_timeout_ms: The dataset ends after waiting this long. -1 means no timeout.
    """
    table_datasets.validate_stream_options(num_workers_per_iterator, max_samples_per_stream)
    _check_batch_memory("batch_size", batch_size, sequence_length, data_spec)
    block_size = _ring.require_positive(
        "max_in_flight_samples_per_worker", max_in_flight_samples_per_worker
    )
    blocks = _create_block_dataset(
        server_address, table, data_spec, sequence_length, block_size, rate_limiter_timeout_ms
    )
    dataset = blocks.unbatch()
    if per_sequence_fn:
        dataset = dataset.map(per_sequence_fn)
    if dataset_transformation:
        dataset = stream = dataset_transformation(dataset)
        if (stream_count := cycle_length or batch_size or 1) > 1:
            parallel_call_count = num_parallel_calls or tf.data.AUTOTUNE
            dataset = disable_autotuning(tf.data.Dataset.range(stream_count)).interleave(
                lambda _: stream,
                stream_count,
                num_parallel_calls=parallel_call_count,
                deterministic=False,
            )
    if batch_size:
        dataset = dataset.batch(batch_size, drop_remainder=True)
    return dataset.prefetch(prefetch_size) if prefetch_size else dataset


def truncate_reshape_rows_by_num_steps(sample: ValueNest, num_steps: int) -> Nest:
    """Reshapes the `[T, ...]` leaves of `sample` to `[T // num_steps, num_steps, ...]`.

    The last `T % num_steps` steps are dropped.
    """
    first_leaf = tf.nest.flatten(sample)[0]
    static_window_count = None if first_leaf.shape[0] is None else first_leaf.shape[0] // num_steps
    window_count = tf.shape(first_leaf)[0] // num_steps

    def split_leaf(leaf: tf.Tensor) -> tf.Tensor:
        shape = tf.concat([[window_count, num_steps], tf.shape(leaf)[1:]], 0)
        windows = tf.reshape(leaf[: window_count * num_steps], shape)
        windows.set_shape([static_window_count, num_steps, *leaf.shape[1:]])
        return windows

    return tf.nest.map_structure(split_leaf, sample)


def _check_batch_memory(
    parameter_name: str, batch_size: int | None, step_count: int | None, data_spec: SpecNest
) -> None:
    """Raises a `UserError` that names `parameter_name` if a batch exceeds the memory limit."""
    step_bytes = memory_limit.get_spec_bytes(tensor_spec.from_spec(data_spec))
    memory_limit.check_memory(
        (batch_size or 1) * (step_count or 1) * step_bytes,
        f"A batch with {parameter_name}={batch_size}",
        f"lower {parameter_name}",
    )


def _concatenate_items(block: ValueNest) -> ValueNest:
    """Joins `[n, T, ...]` items into one sequence of `[n * T, ...]`."""
    return tf.nest.map_structure(BatchSquash(2).flatten, block)


def _create_block_dataset(
    address: str,
    table: str,
    data_spec: SpecNest,
    sequence_length: int | None,
    block_size: int,
    timeout_ms: int,
) -> tf.data.Dataset:
    """Returns a dataset of blocks of up to `block_size` items, with info repeated per step."""
    step_specs = _datasets.convert_lists_to_tuples(tensor_spec.from_spec(data_spec))
    specs = table_datasets.add_outer_dimension(step_specs, sequence_length)
    return table_datasets.create_block_dataset(
        address,
        table,
        specs,
        max_block_size=block_size,
        timeout_ms=timeout_ms,
        repeat_info_per_step=True,
    )
