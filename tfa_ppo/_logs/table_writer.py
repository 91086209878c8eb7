"""Writes `Trajectory` rows as a CSV or Parquet table that `table_reader` reads back."""

import contextlib
import math
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import tree

from tfa_ppo._core import clipping, entities, memory_limit, spec_checks
from tfa_ppo._core.nests import Layout
from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo._logs import formats
from tfa_ppo._logs.fields import Field, list_fields
from tfa_ppo.trajectories.trajectory import Trajectory

_BATCH_BYTES = 1 << 23
_MAX_BATCH_SIZE = 1 << 14
_MAX_COLUMNS_PER_FIELD = 1024  # A larger field, such as an image, is one cell with a list.


class TableWriter(contextlib.ExitStack):
    """Writes a row for each decision, and a row without an action for each final observation.

    Args:
        file: The open output. It stays open.
        path: Its name, whose suffixes select the format and the compression.
        spec: The array specs of a row.
    """

    def __init__(self, file: BinaryIO, path: Path, spec: Trajectory) -> None:
        super().__init__()
        self._file, self._path, self._spec = file, path, spec
        layout = entities.resolve_layout(spec.observation, spec.action)
        self._observation_fields = list_fields("observation", spec.observation, layout)
        self._action_fields = list_fields("action", spec.action, layout)
        self._batch_size = min(_BATCH_BYTES // memory_limit.get_spec_bytes(spec), _MAX_BATCH_SIZE)
        self._rows: list[Trajectory] = []
        self._keys: list[tuple[int, int]] = []
        self._episode, self._step = -1, 0
        self._writer: pyarrow.parquet.ParquetWriter | None = None
        self._has_header = False

    def __call__(self, row: Trajectory) -> None:
        """Adds the next row, which has no batch dimension."""
        is_first = row.step_type == FIRST or self._episode < 0
        self._episode, self._step = (
            (self._episode + 1, 0) if is_first else (self._episode, self._step + 1)
        )
        self._rows.append(row)
        self._keys.append((self._episode, self._step))
        if len(self._rows) >= self._batch_size:
            self._write_rows()

    def __exit__(self, *exc_info: Any) -> bool | None:
        """Writes the buffered rows unless the body raised, and closes any Parquet writer."""
        if exc_info[0] is None:
            self.callback(self._write_rows)
        return super().__exit__(*exc_info)

    def _write_rows(self) -> None:
        """Appends the buffered rows to the file as Parquet or text, and clears the buffer."""
        if not self._rows:
            return
        table = self._create_table(Layout(self._spec).stack(self._rows), np.array(self._keys))
        self._rows, self._keys = [], []
        if formats.is_parquet(self._path):
            if self._writer is None:
                self._writer = self.enter_context(
                    pyarrow.parquet.ParquetWriter(self._file, table.schema)
                )
            self._writer.write_table(table)
            return
        options = pyarrow.csv.WriteOptions(
            include_header=not self._has_header,
            delimiter="\t" if formats.get_text_suffix(self._path) == ".tsv" else ",",
        )
        buffer = pa.BufferOutputStream()
        # Each of these compressions allows a file to be a concatenation of streams.
        with pa.output_stream(buffer, compression=formats.get_compression(self._path)) as stream:
            pyarrow.csv.write_csv(table, stream, options)
        self._file.write(buffer.getvalue())
        self._has_header = True

    def _create_table(self, rows: Trajectory, keys: np.ndarray) -> pa.Table:
        """Returns `rows` as a table, with the `[N, 2]` `keys` as its episode and step columns.

        Actions are clipped to their bounds. A boundary row has only its keys and observation.
        """
        is_boundary = rows.step_type == LAST
        columns = {"episode": pa.array(keys[:, 0]), "step": pa.array(keys[:, 1])}
        leaves = dict(tree.flatten_with_path(rows.observation))
        for field in self._observation_fields:
            values = leaves[field.path]
            if not field.is_padded:
                columns |= self._create_columns(field, values, None)
            elif field.shape[1]:
                is_links = field.features is None
                presence_path = field.graph.edges_path if field.graph and is_links else field.path
                is_present = leaves[presence_path][..., 0] != 0
                features = (
                    values[is_present] if is_links else field.decode_entities(values[is_present])
                )
                entity_lists = self._create_lists(
                    pa.array(features.ravel()), np.full(len(features), field.shape[1])
                )
                columns[field.name] = self._create_lists(entity_lists, is_present.sum(1))
        # The environment received a policy's samples clipped to the bounds.
        actions = tree.flatten(clipping.make_array_clipper(self._spec.action)(rows.action))
        for field, values in zip(self._action_fields, actions, strict=True):
            columns |= self._create_columns(field, values, is_boundary)
        ends_episode = rows.next_step_type == LAST
        for name, values in (
            ("reward", rows.reward),
            ("terminated", ends_episode & (rows.discount == 0)),
            ("truncated", ends_episode & (rows.discount != 0)),
            ("discount_factor", rows.discount),
        ):
            columns[name] = pa.array(values, mask=is_boundary)
        return pa.table(columns)

    def _create_columns(
        self, field: Field, values: np.ndarray, is_empty: np.ndarray | None
    ) -> dict[str, pa.Array]:
        """Returns a column for each element of `field`, or one column of lists if it is large.

        The rows in which `is_empty` is true are null.
        """
        size = math.prod(field.shape)
        if size > _MAX_COLUMNS_PER_FIELD:
            lists = self._create_lists(pa.array(values.ravel()), np.full(len(values), size))
            return {field.name: lists if is_empty is None else pc.if_else(is_empty, None, lists)}
        return {
            spec_checks.join_path((field.name, *index)): pa.array(values[:, *index], mask=is_empty)
            for index in np.ndindex(field.shape)
        }

    def _create_lists(self, elements: pa.Array, lengths: np.ndarray) -> pa.Array:
        """Splits `elements` into lists of `lengths`, which are JSON text in a CSV file."""
        offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
        if formats.is_parquet(self._path):
            return pa.ListArray.from_arrays(offsets, elements)
        texts = pc.binary_join(pa.ListArray.from_arrays(offsets, elements.cast(pa.string())), ",")
        return pc.binary_join_element_wise("[", texts, "]", "")
