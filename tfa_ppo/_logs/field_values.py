"""Reads the values of fields from the cells of a table, and validates them."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tfa_ppo._logs import cell_values
from tfa_ppo._logs.cell_values import CellError, NumberParser
from tfa_ppo._logs.column_mapping import Source
from tfa_ppo._logs.fields import Field
from tfa_ppo._logs.table_files import Cells, TableFile
from tfa_ppo.errors import UserError

type _Limits = Sequence[np.ndarray | float]  # As `Field.get_limits` returns them.


class CellReader:
    """Reads one batch of `cells` of `table`, with the table's number parser.

    Values are float64, and NaN where a cell is empty.
    """

    def __init__(self, table: TableFile, cells: Cells, numbers: NumberParser) -> None:
        self._table, self._cells, self._numbers = table, cells, numbers
        self._json_values: dict[int, list[object]] = {}

    def read_role(self, source: Source, limits: _Limits) -> np.ndarray:
        """Returns the `[N]` values of a reward, a discount or a flag."""
        values = self._read_column(int(source.indices[0]), source)
        self._check_limits(values, source.indices[0], limits)
        return -values if source.is_negated else values

    def read_field(self, field: Field, source: Source) -> np.ndarray:
        """Returns `[N, *field.shape]` values, or those of one entity if `source` is per entity."""
        shape, indices = field.shape, source.indices
        if source.is_per_entity:
            shape = (1, *shape[1:])
        if source.labels and not indices.ndim and math.prod(shape) > 1:
            problem = f"has labels, so it gives one number, but {field.name} has the shape {shape}"
            raise self._wrap_error(CellError(0, f"{problem}; list a column for each"), int(indices))
        if indices.ndim or source.labels or source.is_per_entity:
            columns = [self._read_column(index, source) for index in indices.ravel().tolist()]
            values = np.stack(columns).T.reshape(-1, *indices.shape or (1,) * len(shape))
        else:
            values = self._read_lists(field, source)
        if field.is_padded:
            values = self._remove_excess_rows(field, values, indices, shape[0])
            indices = indices[: shape[0]] if indices.ndim else indices
        limits = [
            x[: values.shape[1]] if x.shape == field.shape and shape else x
            for x in field.get_limits()
        ]
        self._check_limits(values, indices, limits)
        # An entity, or else the whole field, is either complete or absent.
        is_empty = np.isnan(values)
        if is_empty.any():
            axes = tuple(range(1 + field.is_padded, values.ndim))
            for position in np.argwhere(is_empty & ~is_empty.all(axes, keepdims=True))[:1]:
                noun = "entity" if field.is_padded else "field"
                problem = f"lacks a number, but other cells of its {noun} have one"
                raise self._make_error(position, indices, values.shape, problem)
        if values.shape[1:] != shape:
            padding = [(0, 0), (0, shape[0] - values.shape[1]), *[(0, 0)] * (len(shape) - 1)]
            values = np.pad(values, padding, constant_values=np.nan)
        return values

    def _get_array(self, index: int, source: Source) -> pa.Array:
        """Returns the cells of column `index`, or their JSON member at `source.member_path`."""
        array = self._cells.columns[index]
        if not source.member_path:
            return array
        if index not in self._json_values:
            self._json_values[index] = cell_values.parse_json_objects(array)
        return cell_values.extract_member(self._json_values[index], source.member_path)

    def _read_column(self, index: int, source: Source) -> np.ndarray:
        """Returns column `index` as float64, using any `source.labels`, or raises `UserError`."""
        try:
            array = self._get_array(index, source)
            numbers = NumberParser(None) if source.member_path else self._numbers
            if source.labels:
                return numbers.parse_labeled_column(array, source.labels)
            return numbers.parse_column(array)
        except CellError as error:
            raise self._wrap_error(error, index) from None

    def _read_lists(self, field: Field, source: Source) -> np.ndarray:
        """Returns the values of a field that is in one cell. A padded field has any row count."""
        index, shape = int(source.indices), field.shape
        size, row_size = math.prod(shape), math.prod(shape[1:])
        try:
            array = self._get_array(index, source)
            if field.features and field.feature_names:
                array = cell_values.flatten_records(array, [leaf.path for leaf in field.features])
            if size == 1 and not cell_values.has_lists(array):
                return self._read_column(index, source).reshape(-1, *shape)
            elements, counts = cell_values.parse_lists(array, shape[-1] if shape[1:] else None)
            is_invalid = counts % row_size != 0 if field.is_padded else counts != size
            for row in np.flatnonzero(is_invalid & (counts >= 0))[:1]:
                expected = f"{row_size} for each entity" if field.is_padded else size
                raise CellError(row, f"has {counts[row]} values; {field.name} needs {expected}")
            for row in np.flatnonzero((counts > size) & field.has_space_padding)[:1]:
                raise CellError(row, _describe_excess(field, counts[row] // row_size))
        except CellError as error:
            raise self._wrap_error(error, index) from None
        values = np.full((len(counts), max(size, counts.max())), np.nan)
        values[np.arange(values.shape[1]) < counts[:, None]] = elements
        return values.reshape(len(counts), *((-1, *shape[1:]) if shape else ()))

    def _remove_excess_rows(
        self, field: Field, values: np.ndarray, indices: np.ndarray, row_count: int
    ) -> np.ndarray:
        """Returns `values` with at most `row_count` entities, and raises unless the rest pad."""
        excess = values[:, row_count:]
        is_padding = np.isnan(excess) | ((excess == 0) & (not field.has_space_padding))
        for position in np.argwhere(~is_padding)[:1]:
            position[1] += row_count
            problem = _describe_excess(field, position[1] + 1)
            raise self._make_error(position, indices, values.shape, problem)
        return values[:, :row_count]

    def _check_limits(self, values: np.ndarray, indices: np.ndarray, limits: _Limits) -> None:
        """Raises `UserError` for the first of `values` that is out of range or not integral.

        `limits` holds the minimum, the maximum and whether integers are required. `indices` holds
        the column of each value.
        """
        low, high, is_integer = limits
        is_invalid = (values < low) | (values > high)
        if np.any(is_integer):
            is_invalid |= np.logical_and(values > np.floor(values), is_integer)
        for position in np.argwhere(is_invalid)[:1] if is_invalid.any() else ():
            low, high, is_integer = (np.broadcast_to(x, values.shape)[*position] for x in limits)
            expected = f"{'an integer' if is_integer else 'a number'} in [{low:g}, {high:g}]"
            problem = f"has {values[*position]:g}; expected {expected}"
            raise self._make_error(position, indices, values.shape, problem)

    def _make_error(
        self, position: np.ndarray, indices: np.ndarray, shape: tuple[int, ...], problem: str
    ) -> UserError:
        """Returns the error for the element at `position` of values of `shape`."""
        index = int(np.broadcast_to(indices, shape)[*position])
        return self._wrap_error(CellError(position[0], problem), index)

    def _wrap_error(self, error: CellError, index: int) -> UserError:
        """Returns `error` as a `UserError` that names the file, the row and column `index`."""
        return self._table.make_error(self._cells.row_numbers[error.index], index, error.problem)


def _describe_excess(field: Field, count: int) -> str:
    """Returns the error text for a row with `count` entities, more than `field` holds."""
    problem = f"has entity number {count}, but {field.name} has only {field.shape[0]} rows"
    if field.graph and field.path != field.graph.path:
        return f"{problem}; raise --max_edges"
    return problem if field.features is None else f"{problem}; raise --max_entities"
