"""Creates a Reverb buffer together with its server and its observer."""

from tfa_ppo import reverb
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import reverb_replay_buffer, reverb_utils
from tfa_ppo.specs import tensor_spec

__all__ = ["get_reverb_buffer", "get_reverb_buffer_and_observer"]


def get_reverb_buffer(
    data_spec: SpecNest,
    sequence_length: int | None = None,
    table_name: str = "uniform_table",
    table: reverb.Table | None = None,
    reverb_server_address: str | None = None,
    port: int | None = None,
    replay_capacity: int = 1000,
    min_size_limiter_size: int = 1,
) -> reverb_replay_buffer.ReverbReplayBuffer:
    """Returns a buffer on a running server, or on a new one, which is its `local_server`.

    Args:
        data_spec: The spec of one row.
        sequence_length: The number of rows per item, or None if that varies.
        table_name: The table that the buffer reads.
        table: The new server's table. By default it samples uniformly and drops the oldest item.
        reverb_server_address: `localhost:{port}` of a server in this process. None starts one.
        port: The new server's port.
        replay_capacity: The maximum number of items in the default table.
        min_size_limiter_size: The item count that the default table needs before sampling.
    """
    server = None
    if reverb_server_address is None:
        if table is None:
            table = reverb.Table(
                table_name,
                reverb.selectors.Uniform(),
                reverb.selectors.Fifo(),
                replay_capacity,
                reverb.rate_limiters.MinSize(min_size_limiter_size),
                signature=tensor_spec.add_outer_dim(data_spec, sequence_length),
            )
        server = reverb.Server([table], port=port)
    return reverb_replay_buffer.ReverbReplayBuffer(
        data_spec, table_name, sequence_length, reverb_server_address, server
    )


def get_reverb_buffer_and_observer(
    data_spec: SpecNest,
    sequence_length: int | None = None,
    table_name: str = "uniform_table",
    table: reverb.Table | None = None,
    reverb_server_address: str | None = None,
    port: int | None = None,
    replay_capacity: int = 1000,
    min_size_limiter_size: int = 1,
    stride_length: int = 1,
) -> tuple[reverb_replay_buffer.ReverbReplayBuffer, reverb_utils.ReverbAddTrajectoryObserver]:
    """Returns a Reverb buffer, and an observer that adds an item every `stride_length` rows.

    The other arguments are those of `get_reverb_buffer`; `sequence_length` is required.
    """
    if sequence_length is None:
        raise UserError("sequence_length is None; pass the number of rows in an item.")
    buffer = get_reverb_buffer(
        *(data_spec, sequence_length, table_name, table, reverb_server_address, port),
        *(replay_capacity, min_size_limiter_size),
    )
    observer = reverb_utils.ReverbAddTrajectoryObserver(
        buffer.py_client, table_name, sequence_length, stride_length
    )
    return buffer, observer
