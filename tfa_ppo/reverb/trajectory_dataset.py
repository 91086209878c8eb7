"""A dataset of a table's items."""

from typing import Any, Self

import tensorflow as tf

from tfa_ppo._core.nests import Nest
from tfa_ppo._core.private_api.datasets import DatasetSubclass
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.reverb import _arguments, _datasets


class TrajectoryDataset(DatasetSubclass):
    """Yields a `ReplaySample` for each item that it samples from a table.

    Args:
        server_address: `localhost:{server.port}`.
        table: The table's name.
        dtypes: A nest with the dtype of each leaf of an item.
        shapes: The shape of each leaf, including the time dimension.
        max_in_flight_samples_per_worker: The maximum number of items sampled at once. Larger values
            are faster.
        num_workers_per_iterator: Validated and ignored; it tunes Reverb's network connections.
        max_samples_per_stream: Validated and ignored.
        rate_limiter_timeout_ms: The dataset ends after waiting this long. -1 means no timeout.
        max_samples: The dataset ends after this many items. -1 means no limit.
    """

    def __init__(
        self,
        server_address: str | tf.Tensor,
        table: str | tf.Tensor,
        dtypes: Nest,
        shapes: Nest,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        max_samples: int = -1,
    ) -> None:
        _datasets.validate_stream_options(num_workers_per_iterator, max_samples_per_stream)
        max_block_size = max_in_flight_samples_per_worker
        samples = self._create_dataset(
            _arguments.get_static_string("server_address", server_address),
            _arguments.get_static_string("table", table),
            _datasets.create_tensor_specs(dtypes, shapes),
            max_block_size=_arguments.require_at_least(
                1, "max_in_flight_samples_per_worker", max_block_size
            ),
            timeout_ms=rate_limiter_timeout_ms,
            max_samples=_arguments.parse_optional_limit("max_samples", max_samples),
        )
        super().__init__(samples)

    @classmethod
    def from_table_signature(
        cls,
        server_address: str,
        table: str,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        get_signature_timeout_secs: int | None = None,
        max_samples: int = -1,
    ) -> Self:
        """Returns a dataset with the dtypes and shapes of the table's signature.

        `get_signature_timeout_secs` is ignored, since reading the signature never blocks. The other
        arguments are those of the constructor.
        """
        return cls(
            server_address,
            table,
            *_datasets.get_table_signature(server_address, table),
            max_in_flight_samples_per_worker,
            num_workers_per_iterator,
            max_samples_per_stream,
            rate_limiter_timeout_ms,
            max_samples,
        )

    def _create_dataset(
        self, address: str, table: str, specs: SpecNest, **limits: Any
    ) -> tf.data.Dataset:
        """Returns a dataset with a `ReplaySample` for each sampled item of `table`."""
        return _datasets.create_block_dataset(address, table, specs, **limits).unbatch()
