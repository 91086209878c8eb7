"""Writes to, samples from and manages the tables of a server."""

from collections.abc import Iterator, Mapping, Sequence

import tree

from tfa_ppo._core.nests import ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.reverb import _arguments, _history, _service, _storage, _waiting, reverb_types
from tfa_ppo.reverb.replay_sample import ReplaySample, SampleInfo
from tfa_ppo.reverb.trajectory_writer import TrajectoryWriter


class Writer:
    """The result of `Client.writer`. Each of its items holds all leaves of the newest steps.

    For these items, a table's signature describes one step.
    """

    def __init__(
        self, service: _service.Service, max_sequence_length: int, max_pending_items: int | None
    ) -> None:
        self._service, self._max_pending_items = service, max_pending_items
        self._writer = TrajectoryWriter(service, max_sequence_length, validate_items=False)
        self._closed = False

    def __enter__(self) -> Writer:
        self._require_open()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Flushes and closes the writer, unless the `with` body raised."""
        if error_type is None and not self._closed:
            self.close()

    def append(self, data: ValueNest) -> None:
        """Appends a copy of one step."""
        self._writer.append(tree.flatten(data))

    def append_sequence(self, sequence: ValueNest) -> None:
        """Appends each step of a `[T, ...]` nest."""
        leaves = [_storage.convert_leaf("sequence", leaf) for leaf in tree.flatten(sequence)]
        lengths = {leaf.shape[:1] for leaf in leaves}
        if len(lengths) != 1 or () in lengths:
            shapes = [leaf.shape for leaf in leaves]
            raise UserError(f"The leaves of sequence must share their first size, got {shapes}")
        for step in zip(*leaves, strict=True):
            self.append(step)

    def create_item(self, table: str, num_timesteps: int, priority: float) -> None:
        """Inserts the newest steps as one item.

        Args:
            table: The table's name.
            num_timesteps: The number of steps in the item.
            priority: The item's priority.
        """
        step_count = _arguments.require_at_least(1, "num_timesteps", num_timesteps)
        history = self._writer.history
        if signature := self._service.get_table(table).signature:
            signature.validate_format(_history.combine_columns([leaf[-1] for leaf in history])[0])
        self._writer.create_item(table, priority, [leaf[-step_count:] for leaf in history])
        if self._max_pending_items is not None:
            self._writer.flush(self._max_pending_items)

    def flush(self) -> None:
        """Blocks until every item has been inserted into its table."""
        self._writer.flush()

    def close(self, retry_on_unavailable: bool = True) -> None:
        """Flushes and closes the writer.

        `retry_on_unavailable` is ignored: there is no connection.
        """
        self._require_open()
        self._closed = True
        self._writer.close()
        self._writer.flush()

    def _require_open(self) -> None:
        if self._closed:
            raise UserError("This writer is closed; create another with Client.writer")


class Client:
    """A client of the running `Server` at `server_address`, which is `localhost:{server.port}`.

    Any other address is rejected without being resolved. A client is thread-safe.
    """

    def __init__(self, server_address: str) -> None:
        self._server_address, self._port = server_address, _service.parse_port(server_address)

    def __reduce__(self) -> tuple[type[Client], tuple[str]]:
        # Unpickling in another process raises immediately.
        return type(self), (self._server_address,)

    def __repr__(self) -> str:
        return f"Client({self._server_address!r})"

    @property
    def server_address(self) -> str:
        return self._server_address

    def insert(self, data: ValueNest, priorities: Mapping[str, float]) -> None:
        """Inserts one step as an item of one or more tables, and blocks until it is inserted.

        Args:
            data: A nest of values.
            priorities: The item's priority, by the name of each destination table.
        """
        if not priorities:
            raise UserError("priorities must name at least one table, as in {'my_table': 1.0}")
        for table, priority in priorities.items():
            _service.get_service(self._port).get_table(table).validate_priority(priority)
        with self.writer(1) as writer:
            writer.append(data)
            for table, priority in priorities.items():
                writer.create_item(table, 1, priority)

    def writer(
        self,
        max_sequence_length: int,
        delta_encoded: bool = False,
        chunk_length: int | None = None,
        max_in_flight_items: int | None = 25,
    ) -> Writer:
        """Returns a writer whose items consist of its newest steps.

        Args:
            max_sequence_length: The maximum number of steps per item.
            delta_encoded: Ignored; it configures Reverb's compression.
            chunk_length: Validated and ignored; it configures Reverb's compression.
            max_in_flight_items: `create_item` blocks while more items than this are waiting for
                rate limiters. None means no limit.
        """
        history_length = _arguments.require_at_least(1, "max_sequence_length", max_sequence_length)
        _arguments.validate_chunk_length("chunk_length", chunk_length, history_length)
        if max_in_flight_items is not None:
            _arguments.require_at_least(1, "max_in_flight_items", max_in_flight_items)
        return Writer(_service.get_service(self._port), history_length, max_in_flight_items)

    def trajectory_writer(
        self, num_keep_alive_refs: int, *, validate_items: bool = True
    ) -> TrajectoryWriter:
        """Returns a writer whose items may refer to any leaves of its recent steps.

        Args:
            num_keep_alive_refs: The number of recent steps that items may refer to.
            validate_items: Whether to validate items against their table's signature, if it has
                one.
        """
        return TrajectoryWriter(
            _service.get_service(self._port), num_keep_alive_refs, validate_items
        )

    def structured_writer(self, configs: Sequence[object]) -> None:
        """Raises `NotImplementedError`; use `trajectory_writer`."""
        raise NotImplementedError("structured_writer is not provided; use trajectory_writer")

    def sample(
        self,
        table: str,
        num_samples: int = 1,
        *,
        emit_timesteps: bool = True,
        unpack_as_table_signature: bool = False,
    ) -> Iterator[ReplaySample | list[ReplaySample]]:
        """Yields items of a table, sampling each one when the iterator is advanced.

        Args:
            table: The table's name.
            num_samples: The number of items.
            emit_timesteps: Whether to yield each item as a list with one sample per step.
            unpack_as_table_signature: Whether data has the signature's structure instead of being a
                flat list.
        """
        service = _service.get_service(self._port)
        table_state = service.get_table(table)
        signature = table_state.signature if unpack_as_table_signature else None
        pack = signature.layout.pack if signature else list
        for _ in range(_arguments.require_at_least(1, "num_samples", num_samples)):
            waiter = _waiting.Waiter(table_state.describe_blocked_sample, None)
            sampled = waiter.wait_until(lambda: service.get_table(table).sample(1))
            assert sampled is not None
            items, (values,) = sampled
            info = SampleInfo(*values)
            leaves = [leaf[0, ...] for leaf in _storage.read_items(items)]
            if signature and len(leaves) != len(signature.layout.leaves):
                signature.validate_format(items[0].item_format)
            if not emit_timesteps:
                yield ReplaySample(info, pack(leaves))
                continue
            lengths = {leaf.shape[:1] for leaf in leaves}
            if len(lengths) != 1 or () in lengths:
                raise UserError("The item's leaves differ in length; pass emit_timesteps=False")
            step_indices = range(len(leaves[0]))
            yield [ReplaySample(info, pack(leaf[t, ...] for leaf in leaves)) for t in step_indices]

    def mutate_priorities(
        self,
        table: str,
        updates: Mapping[int, float] | None = None,
        deletes: Sequence[int] | None = None,
    ) -> None:
        """Sets priorities and deletes items. The keys of removed items are ignored.

        Args:
            table: The table's name.
            updates: The new priorities by item key.
            deletes: The keys of the items to delete.
        """
        table_state = _service.get_service(self._port).get_table(table)
        table_state.mutate_priorities((updates or {}).items(), () if deletes is None else deletes)

    def reset(self, table: str) -> None:
        """Deletes all items of `table`, and resets its rate limiter."""
        _service.get_service(self._port).get_table(table).reset()

    def server_info(self, timeout: int | None = None) -> dict[str, reverb_types.TableInfo]:
        """Returns the `TableInfo` of each table by name.

        It never blocks, so `timeout` is ignored.
        """
        return {
            name: table.get_info()
            for name, table in _service.get_service(self._port).tables.items()
        }

    def checkpoint(self) -> str:
        """Saves every table with the server's checkpointer, and returns the checkpoint's path."""
        service = _service.get_service(self._port)
        return service.checkpointer.save(service.tables)
