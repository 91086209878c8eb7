"""Holds logged rows in a temporary file, and serves them as rollouts of a bounded size."""

import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core.entities import EntityAction
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo._optimization.training_batch import Rollout
from tfa_ppo.errors import TrainingError
from tfa_ppo.trajectories.trajectory import Trajectory

FORWARD_PASS_ROWS = 4096
_SHARD_BYTES = 128 << 20
_MIN_CUT_LENGTH = 200
_HELD_OUT_INTERVAL = 10  # One segment in this many is held out.
_MAX_HELD_OUT_ROWS = 10_000


class Labels(NamedTuple):
    """Which targets a row has. It is the `policy_info` of stored rows."""

    has_action: np.ndarray  # Bool, with a last axis over the leaves of the action spec.
    has_reward: np.ndarray


class Segments(NamedTuple):
    """Ranges of consecutive rows of a `LogStore`, each within one episode."""

    starts: np.ndarray
    lengths: np.ndarray


class LogStore:
    """Logged rows in a temporary file.

    A head has no effect under an ordinary option of an entity action, such as "no order", if it is
    constant in all rows with that option. `read` clears `Labels.has_action` in those rows.

    Args:
        action_spec: The array specs of an action.
        entity_actions: The actions that select an entity. Each conditions the later ones, and all
            other heads.

    Attributes:
        step_count: The number of rows that are not boundary rows.
    """

    def __init__(self, action_spec: Nest, entity_actions: Sequence[EntityAction] = ()) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._step_type_chunks: list[np.ndarray] = []
        self.step_count = self._row_count = 0
        paths, specs = zip(*tree.flatten_with_path(action_spec), strict=True)
        self._dependent_heads: dict[int, list[int]] = {}  # By the index of an entity action.
        self._option_heads: list[tuple[int, int, int]] = []  # An entity action, its value, a head.
        heads = list(range(len(paths)))
        for action in entity_actions:
            parent = paths.index(action.action_path)
            heads = self._dependent_heads[parent] = [head for head in heads if head != parent]
            values = int(np.min(specs[parent].minimum)) + np.arange(action.option_count)
            self._option_heads += [(parent, int(value), head) for value in values for head in heads]
        self._first_values: dict[tuple[int, int, int], np.ndarray] = {}

    def close(self) -> None:
        self._file.close()

    @property
    def max_shard_rows(self) -> int:
        """The number of rows that may be in memory at once."""
        return max(_SHARD_BYTES // self._dtype.itemsize, 2)

    def append(self, rows: Trajectory) -> None:
        """Stores `[N]` arrays with `Labels`, in which each segment begins with FIRST."""
        leaves = tree.flatten(rows)
        if not self._row_count:
            self._structure = tree.map_structure(lambda _: None, rows)
            self._dtype = np.dtype([("", leaf.dtype, leaf.shape[1:]) for leaf in leaves])
        try:
            self._file.seek(0, os.SEEK_END)
            np.rec.fromarrays(leaves, self._dtype).tofile(self._file)
        except OSError as error:
            raise TrainingError(
                f"Cannot copy the logs to {tempfile.gettempdir()}: {error}. Set TMPDIR to a "
                "directory with more free space."
            ) from None
        self._step_type_chunks.append(rows.step_type.astype(np.int8))
        self._row_count += len(rows.step_type)
        self.step_count += int(np.count_nonzero(rows.step_type != LAST))
        self._option_heads = [key for key in self._option_heads if self._is_constant(key, rows)]

    def read(self, indices: np.ndarray) -> Trajectory:
        """Returns the rows at `indices`, whose shape becomes the outer shape of each array."""
        # A memory map would make most of the file resident, since it maps neighboring pages too.
        positions, inverse = np.unique(indices, return_inverse=True)
        records = np.empty(len(positions), self._dtype)
        breaks = np.flatnonzero(np.diff(positions) > 1) + 1
        for start, stop in itertools.pairwise([0, *breaks.tolist(), len(positions)]):
            self._file.seek(int(positions[start]) * self._dtype.itemsize)
            self._file.readinto(records[start:stop].view(np.uint8).data)
        leaves = [records[name][inverse] for name in self._dtype.names or ()]
        rows = tree.unflatten_as(self._structure, leaves)
        actions, has_action = tree.flatten(rows.action), rows.policy_info.has_action
        for parent, heads in self._dependent_heads.items():
            has_action[..., heads] &= has_action[..., [parent]]
        for parent, value, head in self._option_heads:
            has_action[..., head] &= actions[parent].reshape(indices.shape) != value
        return rows

    def iterate_chunks(self, row_count: int) -> Iterator[Trajectory]:
        """Yields all rows in order, `row_count` at a time."""
        for start in range(0, self._row_count, row_count):
            yield self.read(np.arange(start, min(start + row_count, self._row_count)))

    def split_segments(
        self, is_recurrent: bool, rng: np.random.Generator
    ) -> tuple[Segments, Segments]:
        """Returns the training segments and the held-out ones, of which short logs have none.

        Long episodes are cut, so that a shard holds them. Without recurrent state they are cut
        shorter, so that a log of one continuing episode has held-out segments too.
        """
        step_types = np.concatenate(self._step_type_chunks)
        max_length = self.max_shard_rows
        if not is_recurrent:
            cut_length = max(self._row_count // _HELD_OUT_INTERVAL, _MIN_CUT_LENGTH)
            max_length = min(max_length, cut_length, FORWARD_PASS_ROWS)
        starts = np.flatnonzero(step_types == FIRST)
        lengths = np.diff(starts, append=self._row_count)
        is_long = lengths > max_length
        cuts = [
            np.arange(start + max_length, start + length, max_length)
            for start, length in zip(starts[is_long], lengths[is_long], strict=True)
        ]
        starts = np.sort(np.concatenate([starts, *cuts]))
        starts = starts[step_types[starts] != LAST]
        lengths = np.diff(starts, append=self._row_count)
        candidates = rng.permutation(len(starts))[: len(starts) // _HELD_OUT_INTERVAL]
        preceding_rows = np.cumsum(lengths[candidates]) - lengths[candidates]
        is_held_out = np.zeros(len(starts), bool)
        is_held_out[candidates[preceding_rows < _MAX_HELD_OUT_ROWS]] = True
        return (
            Segments(starts[~is_held_out], lengths[~is_held_out]),
            Segments(starts[is_held_out], lengths[is_held_out]),
        )

    def _is_constant(self, key: tuple[int, int, int], rows: Trajectory) -> bool:
        """Returns whether a head keeps its first value under an option, in `rows`."""
        parent, value, head = key
        actions, has_action = tree.flatten(rows.action), rows.policy_info.has_action
        is_selected = (actions[parent].ravel() == value) & has_action[:, [parent, head]].all(1)
        values = actions[head][is_selected]
        return not len(values) or bool(
            (values == self._first_values.setdefault(key, values[0].copy())).all()
        )


class Shards:
    """Packs segments into the rows of `[B, T]` rollouts of one shape, each from a zero state.

    Args:
        store: Holds the segments.
        segments: One or more segments.
        max_rows: The limit of `B * T`, though B is at least 1.
        sequence_length: For recurrent networks, the length of the sequences that they train on.

    Attributes:
        count: The number of rollouts.
        sequence_length: The length of the sequences that the networks run on, which divides T.
    """

    def __init__(
        self, store: LogStore, segments: Segments, max_rows: int, sequence_length: int | None
    ) -> None:
        order = np.argsort(-segments.lengths, kind="stable")
        self._store = store
        self._starts, self._lengths = segments.starts[order], segments.lengths[order]
        width = int(self._lengths[0])
        length = min(sequence_length or 1, width)
        width += -width % length
        self._bins, self._offsets = np.empty((2, len(order)), np.int64)
        bin_index = offset = 0
        for index, segment_length in enumerate(self._lengths):
            if offset + segment_length > width:
                bin_index, offset = bin_index + 1, 0
            self._bins[index], self._offsets[index] = bin_index, offset
            offset += segment_length
        self._bin_count = bin_index + 1
        self.count = math.ceil(self._bin_count / max(max_rows // width, 1))
        self._height = math.ceil(self._bin_count / self.count)
        if sequence_length is None:
            chunk_count = math.ceil(width / max(FORWARD_PASS_ROWS // self._height, 1))
            length = math.ceil(width / chunk_count)
            width = chunk_count * length
        self._width, self.sequence_length = width, length

    def iterate(self, rng: np.random.Generator) -> Iterator[Rollout]:
        """Yields each rollout, with segments assigned to them at random."""
        slots = rng.permutation(self._bin_count)[self._bins]
        segment_shards = slots % self.count
        for shard in range(self.count):
            selected = np.flatnonzero(segment_shards == shard)
            lengths = self._lengths[selected]
            positions = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            bins = np.repeat(slots[selected] // self.count, lengths)
            columns = np.repeat(self._offsets[selected], lengths) + positions
            indices = np.full((self._height, self._width), -1)
            indices[bins, columns] = np.repeat(self._starts[selected], lengths) + positions
            rows = self._store.read(np.maximum(indices, 0))
            # Padding and cut segments begin with FIRST, so that no row bootstraps from them.
            rows.step_type[indices < 0] = FIRST
            rows.step_type[slots[selected] // self.count, self._offsets[selected]] = FIRST
            weights = tf.constant((indices >= 0) & (rows.step_type != LAST), tf.float32)
            yield Rollout(tree.map_structure(tf.constant, rows), weights, None)
