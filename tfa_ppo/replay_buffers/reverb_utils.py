"""Observers that write a driver's trajectories to tables of `tfa_ppo.reverb`.

A batched trajectory is unstacked, and each environment's rows form separate items.

Subclasses written for TF-Agents use `_writer`, `_cached_steps` and `_write_cached_steps`, so those
private members have TF-Agents' names.
"""

import abc
import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import tree
from absl import logging

from tfa_ppo import reverb
from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _ring
from tfa_ppo.reverb import _service
from tfa_ppo.trajectories import trajectory as trajectory_lib
from tfa_ppo.utils import nest_utils

__all__ = [
    "ReverbAddEpisodeObserver",
    "ReverbAddTrajectoryObserver",
    "ReverbTrajectorySequenceObserver",
]


class _Observer(abc.ABC):
    """The base class of the observers. Owns a writer, and counts its steps since the last reset."""

    def __init__(
        self,
        py_client: reverb.Client,
        table_name: str | Sequence[str],
        max_item_length: int,
        priority: float,
    ) -> None:
        self._py_client, self._max_item_length, self._priority = (
            py_client,
            max_item_length,
            priority,
        )
        self._table_names = [table_name] if isinstance(table_name, str) else list(table_name)
        self._writer: reverb.TrajectoryWriter | None = None
        self._env_observers: list[_Observer] = []  # One for each environment of a batch.
        self.open()

    def __call__(self, trajectory: trajectory_lib.Trajectory) -> None:
        """Writes one row, or each environment's row unless the table stores whole batches."""
        # `getattr`, since the sequence observer accepts any nest.
        batch_shape = getattr(getattr(trajectory, "step_type", None), "shape", ())
        if batch_shape and not self._stores_whole_batches():
            self._write_batch(trajectory, tuple(batch_shape))
        else:
            self._write_row(trajectory)

    @property
    def py_client(self) -> reverb.Client:
        return self._py_client

    def get_table_signature(self) -> Nest:
        """Returns the signature of the first table."""
        return self._py_client.server_info()[self._table_names[0]].signature

    def flush(self) -> None:
        """Blocks until every item has been inserted into its table."""
        self._get_writer().flush()
        for observer in self._env_observers:
            observer._get_writer().flush()

    def open(self) -> None:
        """Creates a new writer, if the observer is closed."""
        if self._writer is None:
            self._writer = self._py_client.trajectory_writer(
                num_keep_alive_refs=self._max_item_length + 1, validate_items=False
            )
            self._clear_cached_steps()

    def close(self) -> None:
        """Flushes, and drops the steps that are in no item yet."""
        while self._env_observers:
            _Observer.close(self._env_observers.pop())
        if self._writer is not None:
            self._writer.end_episode()
            self._writer.close()
            self._writer = None
            self._clear_cached_steps()

    @abc.abstractmethod
    def reset(self, write_cached_steps: bool = True) -> None:
        """Starts a new sequence in every environment."""

    @abc.abstractmethod
    def _write_row(self, trajectory: trajectory_lib.Trajectory) -> None:
        """Appends one environment's row, and creates the items that end with it."""

    def _stores_whole_batches(self) -> bool:
        """Returns whether the first table's specs give `step_type` a batch dimension."""
        service = _service.get_service(_service.parse_port(self._py_client.server_address))
        table = service.get_table(self._table_names[0])
        if table.step_spec is not None:
            return len(tree.flatten(table.step_spec)[0].shape) > 0
        return bool(table.signature and (table.signature.layout.leaves[0].shape.rank or 0) > 1)

    def _write_batch(
        self, trajectory: trajectory_lib.Trajectory, batch_shape: tuple[int, ...]
    ) -> None:
        """Writes each row of `trajectory` through its environment's observer, made on first use."""
        self._get_writer()
        expected_shape = (len(self._env_observers) or batch_shape[0],)
        if batch_shape != expected_shape:
            raise UserError(
                f"trajectory.step_type has shape {batch_shape}, but this observer requires the "
                f"batch shape {expected_shape}; call reset() before changing the batch size"
            )
        if not self._env_observers:
            self._env_observers = [self._create_env_observer() for _ in range(batch_shape[0])]
        rows = nest_utils.unstack_nested_arrays(trajectory)
        for observer, row in zip(self._env_observers, rows, strict=True):
            observer._priority = self._priority
            observer._write_row(row)

    def _create_env_observer(self) -> Self:
        """Returns a shallow copy with a separate writer, so that a subclass's overrides apply."""
        observer = copy.copy(self)
        observer._writer, observer._env_observers = None, []
        observer.open()
        return observer

    def _get_writer(self) -> reverb.TrajectoryWriter:
        if self._writer is None:
            raise UserError("This observer is closed; call open() to use it again")
        return self._writer

    def _clear_cached_steps(self) -> None:
        """Resets the step count of the current sequence. The writer's history is unchanged."""
        self._cached_steps = 0

    def _start_new_sequence(self) -> None:
        """Drops the per-environment observers, and ends the writer's episode or opens a writer."""
        self._env_observers = []
        self._clear_cached_steps()
        if self._writer is None:
            self.open()
        else:
            self._writer.end_episode()

    def _append_step(self, trajectory: trajectory_lib.Trajectory) -> None:
        self._get_writer().append(trajectory)
        self._cached_steps += 1

    def _create_items(self, step_slice: slice) -> None:
        """Inserts `step_slice` of the writer's history as one item of each table."""
        writer = self._get_writer()
        columns = tree.map_structure(lambda leaf: leaf[step_slice], writer.history)
        for table in self._table_names:
            writer.create_item(table=table, trajectory=columns, priority=self._priority)


class ReverbAddEpisodeObserver(_Observer):
    """Writes each episode, with its boundary row, as one item.

    Args:
        py_client: The server's client.
        table_name: One table or several, which then share the steps.
        max_sequence_length: The maximum number of rows per episode, including its boundary row.
        priority: The priority of new items.
        bypass_partial_episodes: Whether a longer episode is logged and dropped instead of raising.
    """

    def __init__(
        self,
        py_client: reverb.Client,
        table_name: str | Sequence[str],
        max_sequence_length: int,
        priority: float = 1,
        bypass_partial_episodes: bool = False,
    ) -> None:
        self._max_sequence_length = _ring.require_positive(
            "max_sequence_length", max_sequence_length
        )
        self._bypass_partial_episodes = bypass_partial_episodes
        self._overflow_episode = self._writer_has_data = False
        super().__init__(py_client, table_name, self._max_sequence_length, priority)

    def update_priority(self, priority: float) -> None:
        """Sets the priority of subsequent items."""
        self._priority = priority

    def _write_row(self, trajectory: trajectory_lib.Trajectory) -> None:
        """Appends a row, and writes the episode at its boundary row unless it is too long."""
        if self._cached_steps < self._max_sequence_length:
            self._append_step(trajectory)
            self._writer_has_data = True
        elif not self._overflow_episode:
            self._overflow_episode = True
            message = f"An episode has more rows than max_sequence_length={self._cached_steps}"
            if not self._bypass_partial_episodes:
                raise UserError(f"{message}; increase it, or set bypass_partial_episodes=True")
            logging.error("%s, and is dropped.", message)
        if trajectory.is_boundary():
            self.reset(write_cached_steps=not self._overflow_episode)

    def reset(self, write_cached_steps: bool = True) -> None:
        """Starts a new episode.

        Args:
            write_cached_steps: Whether to write the incomplete episode as an item, or drop it.
        """
        for observer in self._env_observers:
            observer.reset(write_cached_steps)
        if write_cached_steps:
            self._write_cached_steps()
        self._start_new_sequence()

    def _write_cached_steps(self) -> None:
        """Inserts the current episode's rows as one item, if any are unwritten."""
        if self._writer_has_data:
            self._create_items(slice(None))
            self._writer_has_data = False

    def _clear_cached_steps(self) -> None:
        super()._clear_cached_steps()
        self._overflow_episode = self._writer_has_data = False


class ReverbAddTrajectoryObserver(_Observer):
    """Writes windows of `sequence_length` rows that lie inside one episode.

    Args:
        py_client: The server's client.
        table_name: One table or several, which then share the steps.
        sequence_length: The number of rows per item.
        stride_length: The number of rows between the starts of consecutive items.
        priority: The priority of new items.
        pad_end_of_episodes: Whether an episode shorter than an item is padded with boundary
            rows of zeros. Otherwise it is dropped.
        tile_end_of_episodes: Whether every episode is padded, until a window has started at each
            of its rows whose index is a multiple of `stride_length`.
    """

    def __init__(
        self,
        py_client: reverb.Client,
        table_name: str | Sequence[str],
        sequence_length: int,
        stride_length: int = 1,
        priority: float = 1,
        pad_end_of_episodes: bool = False,
        tile_end_of_episodes: bool = False,
    ) -> None:
        if tile_end_of_episodes and not pad_end_of_episodes:
            raise UserError("tile_end_of_episodes=True needs pad_end_of_episodes=True")
        self._sequence_length = _ring.require_positive("sequence_length", sequence_length)
        self._stride_length = _ring.require_positive("stride_length", stride_length)
        self._pad_end_of_episodes = pad_end_of_episodes
        self._tile_end_of_episodes = tile_end_of_episodes
        self._last_trajectory: trajectory_lib.Trajectory | None = None
        super().__init__(py_client, table_name, self._sequence_length, priority)

    def _write_row(self, trajectory: trajectory_lib.Trajectory) -> None:
        """Appends a row, writes any item that ends with it, and resets after a boundary row."""
        self._append_and_write(trajectory)
        if trajectory.is_boundary():
            self.reset(write_cached_steps=self._pad_end_of_episodes)

    def reset(self, write_cached_steps: bool = True) -> None:
        """Starts a new sequence.

        Args:
            write_cached_steps: Whether to pad and write the cached rows, as at the end of an
                episode. If `pad_end_of_episodes` is False, they must end exactly at the end of an
                item.
        """
        for observer in self._env_observers:
            observer.reset(write_cached_steps)
        if write_cached_steps and self._last_trajectory is not None:
            if self._pad_end_of_episodes:
                padding = self._get_padding_step(self._last_trajectory)
                rows_in_last_item = 1 if self._tile_end_of_episodes else self._cached_steps
                for _ in range(self._sequence_length - rows_in_last_item):
                    self._append_and_write(padding)
            elif not self._sequence_lengths_reached():
                raise UserError(
                    f"write_cached_steps is True, but not enough steps remain for an item of "
                    f"{self._sequence_length}; pass False, or set pad_end_of_episodes=True"
                )
        self._start_new_sequence()

    def _append_and_write(self, trajectory: trajectory_lib.Trajectory) -> None:
        """Appends the row `trajectory`, and inserts an item if a window ends with it."""
        self._append_step(trajectory)
        self._last_trajectory = trajectory
        self._write_cached_steps()

    def _sequence_lengths_reached(self) -> bool:
        """Returns whether an item ends at the newest row."""
        start = self._cached_steps - self._sequence_length
        return start >= 0 and start % self._stride_length == 0

    def _write_cached_steps(self) -> None:
        """Writes the newest rows if an item ends here."""
        if self._sequence_lengths_reached():
            self._create_items(slice(-self._sequence_length, None))

    def _get_padding_step(
        self, example_trajectory: trajectory_lib.Trajectory
    ) -> trajectory_lib.Trajectory:
        """Returns a boundary row of zeros with the structure of `example_trajectory`."""
        zeros = tree.map_structure(_zeros_like, example_trajectory)
        return zeros._replace(
            step_type=np.full_like(zeros.step_type, LAST),
            next_step_type=np.full_like(zeros.next_step_type, FIRST),
        )

    def _clear_cached_steps(self) -> None:
        super()._clear_cached_steps()
        self._last_trajectory = None


class ReverbTrajectorySequenceObserver(ReverbAddTrajectoryObserver):
    """A `ReverbAddTrajectoryObserver` whose windows may cross episode boundaries."""

    def _write_row(self, trajectory: trajectory_lib.Trajectory) -> None:
        self._append_and_write(trajectory)


def _zeros_like(leaf: object) -> np.ndarray:
    """Returns zeros with the shape and dtype of `leaf`, or empty bytes if it holds strings."""
    value = np.asarray(leaf)
    return (
        np.full(value.shape, b"")
        if spec_checks.is_string_dtype(value.dtype)
        else np.zeros_like(value)
    )
