"""A writer's recent steps, and the references to them from which items are built."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tree

from tfa_ppo._core import nests, spec_checks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.reverb import _storage
from tfa_ppo.reverb._storage import Column, Field, Step

Index = int | slice | list[int]


class CellReference(NamedTuple):
    """A reference to one leaf of one step."""

    column: Column
    step: Step

    def numpy(self) -> np.ndarray:
        return self.column.values[self.step.row, ...].copy()


class TrajectoryColumn:
    """References to one leaf at several steps, `[steps, ...]`, or at one step if squeezed.

    Args:
        data_references: References to one leaf, from iterating over its history or other columns.
        squeeze: Whether to omit the time dimension. Requires exactly one reference.
        path: The leaf's path, for error messages.
    """

    __slots__ = ("column", "is_squeezed", "steps")

    def __init__(
        self,
        data_references: Sequence[CellReference],
        *,
        squeeze: bool = False,
        path: nests.Path | None = None,
    ) -> None:
        cells = list(data_references)
        name = spec_checks.format_field_name("TrajectoryColumn", path or ())
        if None in cells or len({(cell.column, cell.step.store) for cell in cells}) != 1:
            raise UserError(f"{name} needs references to one leaf, none of them None")
        if squeeze and len(cells) != 1:
            raise UserError(f"{name} can squeeze only one step, got {len(cells)}")
        self.column, self.is_squeezed = cells[0].column, squeeze
        self.steps = tuple(cell.step for cell in cells)

    @property
    def shape(self) -> tuple[int, ...]:
        return _storage.LeafSlice(self.column, 0, len(self), self.is_squeezed).shape

    @property
    def dtype(self) -> np.dtype:
        return self.column.field.dtype

    def numpy(self) -> np.ndarray:
        """Returns a copy of the referenced values."""
        return self.column.values.take([step.row for step in self.steps], 0).reshape(self.shape)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[CellReference]:
        return (CellReference(self.column, step) for step in self.steps)

    def __getitem__(self, index: Index) -> TrajectoryColumn:
        return _select_steps(self.column, self.steps, len(self), index)


class _HistoryLeaf:
    """One leaf of `TrajectoryWriter.history`."""

    def __init__(self, path: nests.Path, recent_steps: _RecentSteps) -> None:
        self.name, self._recent_steps = spec_checks.format_field_name("step", path), recent_steps
        self.column: Column | None = None  # None until the first value.

    def __len__(self) -> int:
        return self._recent_steps.length

    def __iter__(self) -> Iterator[CellReference | None]:
        """Yields a reference for each step, or None if it is not retained or lacks this leaf."""
        yield from itertools.repeat(None, len(self) - len(self._recent_steps.steps))
        for step in self._recent_steps.steps:
            yield (
                CellReference(self.column, step)
                if self.column and self.column in step.filled_columns
                else None
            )

    def __getitem__(self, index: Index) -> TrajectoryColumn:
        """Returns this leaf's `TrajectoryColumn` at `index`; raises if a step lacks the leaf."""
        recent_steps, column = self._recent_steps, self.column
        if column is None:
            raise UserError(f"{self.name} has only ever been None")
        selected = _select_steps(column, recent_steps.steps, recent_steps.length, index)
        if recent_steps.has_gaps and any(
            column not in step.filled_columns for step in selected.steps
        ):
            raise UserError(f"{self.name} was absent or None in some of the steps {index}")
        return selected


class _RecentSteps:
    """The newest `steps` of a history whose total number of steps is `length`."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.length = 0
        self.has_gaps = False  # Whether a step may lack a leaf.


class History:
    """Writes steps to a store of `stores`, and retains the newest `max_length` of them."""

    def __init__(self, stores: _storage.StoreRegistry, max_length: int) -> None:
        self.max_length, self._stores, self._recent_steps = max_length, stores, _RecentSteps()
        self._store: _storage.Store | None = None
        self._layout: nests.Layout | None = None
        self._leaves: dict[nests.Path, _HistoryLeaf] = {}  # In the layout's order.
        self._filled_columns: tuple[Column, ...] = ()
        self._is_last_step_partial = False

    def as_nest(self) -> Nest:
        """Returns the structure of the appended steps, with a `_HistoryLeaf` for each leaf."""
        if self._layout is None:
            raise RuntimeError("A writer has no history before its first append")
        return self._layout.pack(self._leaves.values())

    def append(self, data: ValueNest, is_partial: bool) -> None:
        """Writes one step. If `is_partial`, the next call adds leaves to the same step."""
        flat_values, recent_steps = self._flatten_step(data), self._recent_steps
        leaves, values = [], []
        for leaf, value in zip(self._leaves.values(), flat_values, strict=True):
            if value is not None:
                leaves.append(leaf)
                values.append(self._validate_value(leaf, value))
        columns = self._get_columns(leaves, values)
        assert self._store is not None
        recent_steps.has_gaps |= len(leaves) < len(flat_values)
        if self._is_last_step_partial:
            self._store.write(recent_steps.steps[-1], columns, values)
        else:
            step, end = self._store.allocate_step(), len(recent_steps.steps)
            self._store.write(step, columns, values)
            # One statement, after the write, so that Ctrl-C cannot leave an unwritten step.
            recent_steps.steps[end:], recent_steps.length = [step], recent_steps.length + 1
            del recent_steps.steps[: -self.max_length]
        self._is_last_step_partial = is_partial

    def end_episode(self, clear: bool) -> None:
        """Completes any partial step. With `clear`, also releases the retained steps."""
        self._is_last_step_partial = False
        if clear:
            self._recent_steps.steps, self._recent_steps.length = [], 0

    def _flatten_step(self, data: ValueNest) -> Sequence[object]:
        """Registers the new leaves of `data`, and returns a value or None for every leaf."""
        if self._layout is not None:
            try:
                return self._layout.flatten(data)
            except nests.STRUCTURE_ERRORS:
                pass
        values = dict(tree.flatten_with_path(data))
        if not values:
            raise UserError(f"A step must hold at least one value, got {data!r}")
        if not values.keys() <= self._leaves.keys():
            structure = tree.map_structure(lambda _: None, data)
            if self._layout is not None:
                structure, self._recent_steps.has_gaps = (
                    _merge_structures(self._layout.structure, structure),
                    True,
                )
            layout = nests.Layout(structure)
            leaves = {
                path: self._leaves[path]
                if path in self._leaves
                else _HistoryLeaf(path, self._recent_steps)
                for path in layout.paths
            }
            self._layout, self._leaves = layout, leaves
        return [values.get(path) for path in self._leaves]

    def _validate_value(self, leaf: _HistoryLeaf, raw_value: object) -> np.ndarray:
        """Returns `raw_value` as an array. Raises if it differs from `leaf` in dtype or shape.

        Also raises if a partial append has already set `leaf` in this step.
        """
        value = _storage.convert_leaf(leaf.name, raw_value)
        if leaf.column is not None:
            _, shape, dtype = leaf.column.field
            if value.dtype != dtype or value.shape != shape:
                raise UserError(
                    f"{leaf.name} is {value.dtype} of shape {value.shape}, but earlier steps had "
                    f"{dtype} of shape {shape}"
                )
            if (
                self._is_last_step_partial
                and leaf.column in self._recent_steps.steps[-1].filled_columns
            ):
                raise UserError(f"{leaf.name} was already set by a partial append to this step")
        return value

    def _get_columns(
        self, leaves: list[_HistoryLeaf], values: list[np.ndarray]
    ) -> tuple[Column, ...]:
        """Returns the column for each of `values`, creating it and binding its leaf if needed.

        Steps with the same columns share one tuple.
        """
        if self._store is None or tuple([leaf.column for leaf in leaves]) != self._filled_columns:
            pairs = zip(leaves, values, strict=True)
            fields = tuple(Field(leaf.name, value.shape, value.dtype) for leaf, value in pairs)
            self._store = self._store or self._stores.get_store(fields)
            self._filled_columns = tuple(map(self._store.get_column, fields))
            for leaf, column in zip(leaves, self._filled_columns, strict=True):
                leaf.column = column
        return self._filled_columns


def combine_columns(
    columns: list[TrajectoryColumn],
) -> tuple[_storage.ItemFormat, tuple[Step, ...]]:
    """Returns the format and the steps of an item. Columns with the same steps share them."""
    steps: tuple[Step, ...] = ()
    starts: dict[tuple[Step, ...], int] = {}
    leaf_slices = []
    for leaf in columns:
        start = starts.setdefault(leaf.steps, len(steps))
        if start == len(steps):
            steps += leaf.steps
        leaf_slices.append(
            _storage.LeafSlice(leaf.column, start, start + len(leaf), leaf.is_squeezed)
        )
    return steps[0].store.get_format(tuple(leaf_slices)), steps


def _select_steps(
    column: Column, retained_steps: Sequence[Step], length: int, index: Index
) -> TrajectoryColumn:
    """Returns the `TrajectoryColumn` of `column` at `index`.

    Args:
        column: The leaf's storage.
        retained_steps: The newest steps of the sequence.
        length: The total length of the sequence.
        index: An index, a slice or a list of indices into the whole sequence.
    """
    step_indices: Sequence[int]
    if isinstance(index, slice):
        # Python would silently clip `[-3:]` of a sequence of two steps.
        step_indices = () if (index.start or 0) < -length else range(length)[index]
    else:
        requested = map(operator.index, index if isinstance(index, list) else [index])
        step_indices = [
            step_index if step_index >= 0 else step_index + length for step_index in requested
        ]
    oldest_index = length - len(retained_steps)
    if not step_indices or min(step_indices) < oldest_index or max(step_indices) >= length:
        raise UserError(
            f"Cannot take {index} of {column.field.name}: it has {length} steps, of which the "
            f"newest {len(retained_steps)} are kept (num_keep_alive_refs)"
        )
    selected = object.__new__(TrajectoryColumn)
    selected.column, selected.steps = (
        column,
        tuple([retained_steps[step_index - oldest_index] for step_index in step_indices]),
    )
    selected.is_squeezed = not isinstance(index, slice | list)
    return selected


def _merge_structures(old: Nest, new: Nest) -> Nest:
    """Returns a structure with the leaves of both."""
    if old is None and new is None:
        return None
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {
            **old,
            **new,
            **{key: _merge_structures(old[key], new[key]) for key in old if key in new},
        }
    if isinstance(old, tuple | list) and type(old) is type(new):
        children = list(map(_merge_structures, old, new))
        children += max(old, new, key=len)[len(children) :]
        return type(old)(*children) if hasattr(old, "_fields") else type(old)(children)
    raise UserError(f"A step has the structure {new!r} where earlier steps had {old!r}")
