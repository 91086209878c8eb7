"""Opens a CSV or Parquet file, finds its header, and streams its rows as Arrow arrays."""

import contextlib
import csv
import io
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from tfa_ppo._core import messages
from tfa_ppo._logs import formats
from tfa_ppo.errors import UserError

_LOG = logging.getLogger(__name__)
_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 30
_SAMPLE_LINE_COUNT = 100
_BLOCK_BYTES = 1 << 20
_BATCH_VALUES = 1 << 19


class Cells(NamedTuple):
    """Consecutive rows of a table: the arrays by column index, and the `[N]` row numbers."""

    columns: dict[int, pa.Array]
    row_numbers: np.ndarray


class TableFile:
    """A table on disk.

    Args:
        path: The file.
        is_known_name: Whether a cell may be a column name. The header of a CSV file is the row, and
            its delimiter the character, that give the most such cells.

    Attributes:
        path: The file.
        names: The column names. A member of a Parquet struct is named `STRUCT.MEMBER`.
        delimiter: The delimiter of a CSV file, or None for Parquet.
    """

    def __init__(self, path: Path, is_known_name: Callable[[str], bool]) -> None:
        self.path = path
        self.delimiter: str | None = None
        self._has_quoted_rows = False
        with self._wrap_errors():
            if formats.is_parquet(path):
                self._schema = pyarrow.parquet.read_schema(path)
                self.names: list[str] = _flatten_structs(self._schema.empty_table()).column_names
            else:
                self._find_header(is_known_name)

    def read_cells(
        self, indices: Sequence[int], values_per_row: int, *, check_quotes: bool = False
    ) -> Iterator[Cells]:
        """Yields the columns at `indices`, without the rows in which all of them are empty.

        Args:
            indices: Indices into `names`.
            values_per_row: The size of a decoded row, which limits the rows of a batch.
            check_quotes: Whether to warn if a cell in another column of a CSV file contains rows.
        """
        row_limit = max(_BATCH_VALUES // values_per_row, 1)
        with self._wrap_errors():
            is_csv = self.delimiter is not None
            for cells in (
                self._read_csv(indices, check_quotes)
                if is_csv
                else self._read_parquet(indices, row_limit)
            ):
                columns, row_numbers = _drop_empty_rows(cells)
                for start in range(0, len(row_numbers), row_limit):
                    rows = slice(start, start + row_limit)
                    yield Cells({i: array[rows] for i, array in columns.items()}, row_numbers[rows])

    def make_error(self, row_number: int, index: int, problem: str) -> UserError:
        """Returns the error for the cell at `row_number` in the column at `index`."""
        name = self.names[index].strip()
        return UserError(f"Row {row_number} of {self.path}, column {name!r}, {problem}.")

    def _find_header(self, is_known_name: Callable[[str], bool]) -> None:
        """Sets `delimiter` and `names` from the CSV row with the most known column names."""
        stream = pa.input_stream(self.path, compression=formats.get_compression(self.path))
        with io.TextIOWrapper(stream, "utf-8-sig", errors="replace", newline="") as text:
            lines = list(itertools.islice(text, _SAMPLE_LINE_COUNT))
        if not any(map(str.strip, lines)):
            raise UserError(f"{self.path} is empty; export it again.")
        if "\0" in lines[0]:
            raise UserError(f"{self.path} is not UTF-8 text; save it as CSV UTF-8.")
        best_score = (-1, 0)
        for delimiter in _DELIMITERS:
            reader, records = csv.reader(lines, delimiter=delimiter), []
            with contextlib.suppress(csv.Error):  # A cell exceeds `csv.field_size_limit`.
                for record in itertools.islice(reader, _MAX_HEADER_ROW):
                    records.append((record, reader.line_num))
            for index, (record, line_count) in enumerate(records):
                score = (sum(map(is_known_name, record)), sum(map(bool, record)))
                # Without a known name, the widest row is shown as the header in the error.
                if score[0] > best_score[0] or (not best_score[0] and score > best_score):
                    best_score, self.delimiter, self.names = score, delimiter, record
                    self._header_row_number, self._header_line_count = index + 1, line_count
                    self._width = max(len(cells) for cells, _ in records[index:])
        if self.delimiter is None:
            raise UserError(f"{self.path} does not start with a row of column names.")
        if self._header_line_count == len(lines) and best_score[0]:
            raise UserError(f"{self.path} has no rows of data.")
        self._block_bytes = max(_BLOCK_BYTES, 16 * max(map(len, lines)))

    def _read_csv(self, indices: Sequence[int], check_quotes: bool) -> Iterator[Cells]:
        """Yields the columns at `indices` as text. Raises `UserError` for a row with extra cells.

        With `check_quotes`, it warns of an unclosed quote in the other columns.
        """
        # A row may end in delimiters that the header lacks, but must have no value there.
        extra_indices = range(len(self.names), self._width)
        other_indices = sorted(set(range(len(self.names))) - set(indices)) if check_quotes else []
        types = {str(index): pa.string() for index in (*indices, *extra_indices)}
        types |= {str(index): pa.binary() for index in other_indices}
        row_number = self._header_row_number + 1
        with pa.input_stream(self.path, compression=formats.get_compression(self.path)) as stream:
            reader = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=self._block_bytes,
                    skip_rows=self._header_line_count,
                    column_names=list(map(str, range(self._width))),
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    pad_short_rows=True,
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=list(types),
                    column_types=types,
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
            for batch in reader:
                columns = batch.columns
                row_numbers = np.arange(row_number, row_number + batch.num_rows)
                for index in other_indices:
                    self._warn_of_quoted_rows(batch[str(index)], row_numbers, index)
                for array in (batch[str(index)] for index in extra_indices):
                    for number in row_numbers[~find_blank_cells(array)][:1]:
                        raise UserError(
                            f"Row {number} of {self.path} has more cells than the "
                            f"{len(self.names)} of the header; quote each value that contains "
                            f"{self.delimiter!r}."
                        )
                yield Cells(dict(zip(indices, columns, strict=False)), row_numbers)
                row_number += batch.num_rows

    def _warn_of_quoted_rows(self, array: pa.Array, row_numbers: np.ndarray, index: int) -> None:
        """Warns if a cell has a line as wide as the header, as after a quote that is not closed."""
        cell = rf"[^\r\n{self.delimiter}]*"
        row = rf"[\r\n]({cell}[{self.delimiter}]){{{min(len(self.names) - 1, 100)}}}"
        position = pc.index(pc.match_substring_regex(array, row), True).as_py()
        if position >= 0 and not self._has_quoted_rows:
            self._has_quoted_rows = True
            problem = "has lines that look like rows; if a quote is not closed, those rows are lost"
            _LOG.warning("%s", self.make_error(row_numbers[position], index, problem))

    def _read_parquet(self, indices: Sequence[int], row_limit: int) -> Iterator[Cells]:
        names = [self.names[index] for index in indices]
        roots = [
            field.name
            for field in self._schema
            if field.name in names
            or (pa.types.is_struct(field.type) and any(n.startswith(field.name) for n in names))
        ]
        row_number = 1
        with pyarrow.parquet.ParquetFile(
            self.path, pre_buffer=False, buffer_size=_BLOCK_BYTES // 16
        ) as file:
            for batch in file.iter_batches(row_limit, columns=roots, use_threads=False):
                table = _flatten_structs(pa.Table.from_batches([batch]))
                columns = {i: _simplify_type(table[self.names[i]].chunk(0)) for i in indices}
                yield Cells(columns, np.arange(row_number, row_number + batch.num_rows))
                row_number += batch.num_rows

    @contextlib.contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        """Re-raises an OS or Arrow error in the `with` body as a `UserError` naming the file."""
        try:
            yield
        except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            reason = messages.format_error_message(error).rstrip(".")
            raise UserError(f"Cannot read {self.path}: {reason}.") from None


def find_blank_cells(array: pa.Array) -> np.ndarray:
    """Returns `[N]` booleans that are true for nulls, and for text that is only whitespace."""
    is_blank = array.is_null()
    if pa.types.is_string(array.type):
        is_blank = pc.or_kleene(is_blank, pc.utf8_is_space(array))
    return is_blank.to_numpy(zero_copy_only=False)


def _drop_empty_rows(cells: Cells) -> Cells:
    is_empty = np.ones(len(cells.row_numbers), bool)
    for array in cells.columns.values():
        is_empty &= find_blank_cells(array)
        if not is_empty.any():
            return cells
    columns = {index: array.filter(~is_empty) for index, array in cells.columns.items()}
    return Cells(columns, cells.row_numbers[~is_empty])


def _flatten_structs(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _simplify_type(array: pa.Array) -> pa.Array:
    """Returns `array` without dictionary encoding or extension type, and text as `string`."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    is_text = pa.types.is_large_string(array.type) or pa.types.is_string_view(array.type)
    return array.cast(pa.string()) if is_text else array
