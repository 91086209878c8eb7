"""Orders the rows of a table by episode and step, in bounded memory."""

import contextlib
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfa_ppo._logs.batches import select_rows
from tfa_ppo._logs.cell_values import CellError, NumberParser, TimeParser
from tfa_ppo._logs.column_mapping import Source, make_key
from tfa_ppo._logs.table_files import Cells, TableFile
from tfa_ppo.errors import UserError

type Chunk = dict[str, np.ndarray]  # `[N]` arrays, with the keys `row`, `episode` and `step`.

_SORTED_CHUNK_BYTES = 1 << 22
_TIME_OF_DAY = re.compile(r"\d{1,2}:")
_EMPTY_KEY_PROBLEM = "is empty; fill it in, or remove a row of units, totals or other text"


class KeyDecoder:
    """Converts the episode and step columns of consecutive rows to sort keys.

    Args:
        table: The file.
        roles: The sources of `episode` and `step`, where the table has them.
        is_day_first: Whether `01/02/2024` is in February.
        allow_restarts: Whether a return to the table's first step starts an episode.

    Attributes:
        yearless_step: A date without a year, or a time of day, in the first step column.
    """

    def __init__(
        self,
        table: TableFile,
        roles: Mapping[str, Source],
        is_day_first: bool,
        allow_restarts: bool,
    ) -> None:
        self._table, self._allow_restarts = table, allow_restarts
        columns = {role: source.indices.tolist() for role, source in roles.items()}
        self._episode_columns: list[int] = columns.get("episode", [])
        self._step_columns: list[int] = columns.get("step", [])
        self._step_labels = roles["step"].labels if "step" in roles else None
        self.columns = sorted({*self._episode_columns, *self._step_columns})
        self._numbers = NumberParser(table.delimiter)
        self.times = TimeParser(self._numbers, is_day_first)
        self.yearless_step: str | None = None
        self._episode_numbers: dict[str, int] = {}
        self._first_step: np.ndarray | None = None
        self._previous_step: np.ndarray | None = None
        self._restart_count = 0

    def decode(self, cells: Cells) -> Chunk:
        """Returns the `row` numbers, `episode`s by first appearance, and `[N, K]` `step` keys."""
        step = np.empty((len(cells.row_numbers), len(self._step_columns)))
        for position, index in enumerate(self._step_columns):
            try:
                array, labels = cells.columns[index], self._step_labels
                step[:, position] = (
                    self._numbers.parse_labeled_column(array, labels)
                    if labels
                    else self.times.parse_column(array)
                )
                if not position:
                    self.yearless_step = self.yearless_step or self.times.yearless_text
                for row in np.flatnonzero(~np.isfinite(step[:, position]))[:1]:
                    raise CellError(row, _EMPTY_KEY_PROBLEM)
            except CellError as error:
                problem = f'{error.problem}; to keep the order of the rows, map "step" to null'
                raise self._table.make_error(
                    cells.row_numbers[error.index], index, problem
                ) from None
        episode = (
            self._number_episodes(cells) if self._episode_columns else np.zeros(len(step), int)
        )
        if self._allow_restarts and self._step_columns:
            if self._first_step is None or self._previous_step is None:
                self._first_step = self._previous_step = step[0]
            is_first = (np.vstack([self._previous_step, step]) == self._first_step).all(1)
            episode = self._restart_count + np.cumsum(is_first[1:] & ~is_first[:-1])
            self._restart_count, self._previous_step = episode[-1], step[-1]
        return {"row": cells.row_numbers, "episode": episode, "step": step}

    def _number_episodes(self, cells: Cells) -> np.ndarray:
        """Returns each row's episode number, counting normalized ids by first appearance."""
        parts = []
        for index in self._episode_columns:
            if pa.types.is_nested(data_type := cells.columns[index].type):
                problem = f"has the type {data_type}; expected a number or text"
                raise self._table.make_error(cells.row_numbers[0], index, problem)
            texts = pc.utf8_trim_whitespace(_convert_to_text(cells.columns[index]).fill_null(""))
            if (row := pc.index(texts, "").as_py()) >= 0:
                raise self._table.make_error(cells.row_numbers[row], index, _EMPTY_KEY_PROBLEM)
            parts.append(texts)
        encoded = pc.binary_join_element_wise(*parts, "\0").dictionary_encode()
        numbers = self._episode_numbers
        codes = [
            numbers.setdefault(_normalize_episode_id(text), len(numbers))
            for text in encoded.dictionary.to_pylist()
        ]
        return np.array(codes)[encoded.indices.to_numpy()]


def scan_order(
    table: TableFile, roles: Mapping[str, Source], has_entity_rows: bool, is_step_mapped: bool
) -> tuple[KeyDecoder, bool]:
    """Reads only the key columns, and returns a new decoder and whether the rows are in order.

    Args:
        table: The file.
        roles: The sources of `episode` and `step`, where the table has them.
        has_entity_rows: Whether a row is one entity, so that steps may restart for each entity.
        is_step_mapped: Whether the user named the step columns.

    Raises:
        UserError: If the rows are out of order by a column that may not give their order.
    """
    allow_restarts = "episode" not in roles and not has_entity_rows
    errors, valid_orders = [], []
    for is_day_first in (True, False):
        decoder = KeyDecoder(table, roles, is_day_first, allow_restarts)
        try:
            is_ordered = not decoder.columns or _is_ordered(table, decoder)
        except UserError as error:
            if not decoder.times.numeric_date:
                raise
            errors.append(error)
            continue
        if not is_ordered and "step" in roles:
            _validate_sort_key(table, roles["step"], decoder.yearless_step, is_step_mapped)
        if is_ordered or not decoder.times.numeric_date:
            return KeyDecoder(table, roles, is_day_first, is_ordered and allow_restarts), is_ordered
        valid_orders.append(is_day_first)
    if not valid_orders:
        raise errors[0]
    if len(valid_orders) > 1:
        raise UserError(
            f"The rows of {table.path} must be sorted, but {decoder.times.numeric_date!r} may have "
            "its day or its month first; write dates as 2024-12-31."
        )
    return KeyDecoder(table, roles, valid_orders[0], False), False


def sort_chunks(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yields the rows of `chunks` by episode and step. Equal rows keep their order.

    The rows pass through a temporary file; only the keys are held in memory.
    """
    with contextlib.ExitStack() as stack:
        file, dtype = stack.enter_context(tempfile.TemporaryFile()), None
        episodes, steps = [], []
        for chunk in chunks:
            dtype = np.dtype([(name, x.dtype, x.shape[1:]) for name, x in chunk.items()])
            records = np.empty(len(chunk["row"]), dtype)
            for name, values in chunk.items():
                records[name] = values
            file.write(records.data)
            episodes.append(chunk["episode"])
            steps.append(chunk["step"])
        if dtype is None:
            return
        file.flush()
        order = np.lexsort([*np.concatenate(steps).T[::-1], np.concatenate(episodes)])
        stored = np.memmap(file, dtype, "r")
        row_count = max(_SORTED_CHUNK_BYTES // dtype.itemsize, 1)
        for start in range(0, len(order), row_count):
            records = np.asarray(stored[order[start : start + row_count]])
            yield {name: records[name] for name in dtype.names or ()}


def compare_keys(chunk: Chunk) -> np.ndarray:
    """Returns the `[N - 1]` signs of the differences between the keys of consecutive rows."""
    signs = np.sign(np.diff(np.column_stack([chunk["episode"], chunk["step"]]), axis=0))
    return signs[np.arange(len(signs)), np.argmax(signs != 0, axis=1)]


def _validate_sort_key(
    table: TableFile, step: Source, yearless_step: str | None, is_step_mapped: bool
) -> None:
    """Raises a `UserError` unless sorting by the columns of `step` gives the order of the steps."""
    name = table.names[step.indices[0]].strip()
    problem = f"The rows of {table.path} are not in the order of {name!r}"
    if yearless_step and not _TIME_OF_DAY.match(yearless_step):
        raise UserError(
            f"{problem}, in which {yearless_step!r} has no four-digit year. Write dates as "
            '2024-12-31, or map "step" to null to keep the order of the rows.'
        )
    if not is_step_mapped and (yearless_step or make_key(name) in (("time",), ("t",))):
        raise UserError(
            f"{problem}, which may be a duration, a time of day or a measurement. Map "
            '"step" to that column to sort by it, or to null to keep the order of the rows.'
        )


def _normalize_episode_id(text: str) -> str:
    """Returns the same text for `North` and `north`, and for `1` and `1.0`."""
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".0")


def _convert_to_text(array: pa.Array) -> pa.Array:
    """Casts `array` to strings, with binary values in hexadecimal."""
    if pa.types.is_binary(array.type) or pa.types.is_fixed_size_binary(array.type):  # A UUID.
        return pa.array([value and value.hex() for value in array.to_pylist()], pa.string())
    return array.cast(pa.string())


def _is_ordered(table: TableFile, decoder: KeyDecoder) -> bool:
    """Decodes the keys of all rows of `table`, and returns whether they never decrease."""
    is_ordered, previous = True, None
    for cells in table.read_cells(decoder.columns, len(decoder.columns)):
        chunk = decoder.decode(cells)
        if previous:
            chunk = {name: np.concatenate([previous[name], chunk[name]]) for name in chunk}
        is_ordered &= bool((compare_keys(chunk) >= 0).all())
        previous = select_rows(chunk, slice(-1, None))
    return is_ordered
