"""A writer that appends steps to a history, and creates items from any slices of it."""

import collections
import itertools
import random

import tree

from tfa_ppo._core import nests
from tfa_ppo._core.nests import Nest
from tfa_ppo.reverb import _arguments, _history, _service, _storage, _waiting
from tfa_ppo.reverb._history import TrajectoryColumn
from tfa_ppo.reverb._table_state import TableState

__all__ = ["TrajectoryColumn", "TrajectoryWriter"]

# Numbered from a random start, so that they differ from those of a restored checkpoint.
_episode_ids = itertools.count(random.SystemRandom().getrandbits(62))


class TrajectoryWriter:
    """The result of `Client.trajectory_writer`. Not thread-safe."""

    def __init__(
        self, service: _service.Service, num_keep_alive_refs: int, validate_items: bool
    ) -> None:
        self._service, self._validate_items = service, validate_items
        history_length = _arguments.require_at_least(1, "num_keep_alive_refs", num_keep_alive_refs)
        self._history = _history.History(service.stores, history_length)
        self._pending_items: collections.deque[tuple[TableState, _storage.Item]] = (
            collections.deque()
        )
        self._episode_id, self._episode_steps = next(_episode_ids), 0
        self._closed = False

    def __enter__(self) -> TrajectoryWriter:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Flushes, unless the `with` body raised. The writer stays open."""
        if error_type is None:
            self.flush()

    @property
    def history(self) -> Nest:
        """The nest of what was appended. Indexing a leaf by step gives a `TrajectoryColumn`."""
        return self._history.as_nest()

    @property
    def episode_steps(self) -> int:
        """The number of steps completed since `end_episode`."""
        return self._episode_steps

    def configure(
        self, path: nests.Path, *, num_keep_alive_refs: int, max_chunk_length: int | None
    ) -> None:
        """Increases the length of the history.

        Args:
            path: The leaf to configure. The length applies to all leaves.
            num_keep_alive_refs: The minimum number of steps to retain.
            max_chunk_length: Validated and ignored; it tunes Reverb's network traffic.
        """
        history_length = _arguments.require_at_least(1, "num_keep_alive_refs", num_keep_alive_refs)
        _arguments.validate_chunk_length("max_chunk_length", max_chunk_length, history_length)
        self._history.max_length = max(self._history.max_length, history_length)

    def append(self, data: Nest, *, partial_step: bool = False) -> None:
        """Appends a copy of one step to the history.

        Args:
            data: A nest of values. A leaf may be new, absent or None, but must keep its shape and
                dtype.
            partial_step: Whether the next call adds further leaves to the same step.
        """
        self._require_open()
        self._history.append(data, partial_step)
        self._episode_steps += not partial_step

    def create_item(self, table: str, priority: float, trajectory: Nest) -> None:
        """Inserts an item, or queues it until the rate limiter allows the insert.

        Args:
            table: The table's name.
            priority: The item's priority.
            trajectory: A nest of `TrajectoryColumn`, such as slices of `history`.
        """
        self._require_open()
        table_state, columns = self._service.get_table(table), tree.flatten(trajectory)
        if not columns or not all(isinstance(column, TrajectoryColumn) for column in columns):
            raise TypeError(
                "trajectory must be a nest of TrajectoryColumn, such as history['x'][-2:]; "
                f"got {trajectory!r}"
            )
        item_format, steps = _history.combine_columns(columns)
        if self._validate_items and table_state.signature:
            table_state.signature.validate_format(item_format)
        item = _storage.Item(
            item_format, steps, table_state.validate_priority(priority), self._episode_id
        )
        table_state.insert(item)
        self._pending_items.append((table_state, item))
        while self._pending_items and self._pending_items[0][1].key is not None:
            self._pending_items.popleft()

    def flush(self, block_until_num_items: int = 0, timeout_ms: int | None = None) -> None:
        """Blocks until this writer's queued items have been inserted.

        Args:
            block_until_num_items: The number of items that may remain queued.
            timeout_ms: The time after which to raise `DeadlineExceededError`. None means no
                timeout.
        """
        max_pending_count = _arguments.require_at_least(
            0, "block_until_num_items", block_until_num_items
        )

        def is_flushed() -> bool:
            for table_state in self._service.tables.values():
                table_state.repair()
            self._pending_items = collections.deque(
                (table_state, item) for table_state, item in self._pending_items if item.key is None
            )
            if len(self._pending_items) <= max_pending_count:
                return True
            self._service.require_running()
            return False

        if len(self._pending_items) > max_pending_count:
            waiter = _waiting.Waiter(
                lambda: self._pending_items[0][0].describe_blocked_insert(), timeout_ms
            )
            waiter.wait_until(is_flushed)

    def end_episode(self, clear_buffers: bool = True, timeout_ms: int | None = None) -> None:
        """Starts a new episode, and flushes.

        Args:
            clear_buffers: Whether to empty the history.
            timeout_ms: The timeout of the flush. None means no timeout.
        """
        self._history.end_episode(clear_buffers)
        self._episode_id, self._episode_steps = next(_episode_ids), 0
        self.flush(timeout_ms=timeout_ms)

    def close(self) -> None:
        """Closes the writer. Queued items are still inserted when the rate limiter allows."""
        self._closed = True
        self._history.end_episode(clear=True)

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError(
                "This writer is closed; create another with Client.trajectory_writer"
            )
