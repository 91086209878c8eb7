"""Reference-counted storage that holds each step once, for all items and tables.

A ring buffer is unsuitable here: a table's size counts items of any length, and items are removed
in any order. Rows are therefore allocated individually, and freed with their last reference.
"""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core import memory_limit, nests, spec_checks
from tfa_ppo._core.interrupts import InterruptSafeLock
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError

_STEP_OVERHEAD_BYTES = 100  # A `Step`, its row index and one reference to it.
_live_stores: weakref.WeakSet["Store"] = weakref.WeakSet()


class Field(NamedTuple):
    """One leaf of a step. Strings have the dtype `object`."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


class Column:
    """The values of one field, by row. `grow` replaces the array `values`."""

    def __init__(self, field: Field, row_count: int) -> None:
        self.field = field
        self.values = np.zeros((row_count, *field.shape), field.dtype)

    def grow(self, row_count: int) -> None:
        """Replaces `values` with a copy that is zero-padded to `row_count` rows."""
        # The pages of np.zeros are not committed until they are written.
        values = np.zeros((row_count, *self.field.shape), self.field.dtype)
        values[: len(self.values)] = self.values
        self.values = values


class Step:
    """Owns one row of a store for as long as an item or a writer's history refers to it."""

    __slots__ = ("filled_columns", "row", "store")

    def __init__(self, store: "Store", row: int) -> None:
        self.store, self.row = store, row
        self.filled_columns: tuple[Column, ...] = ()

    def __del__(self) -> None:
        """Returns this step's row to the store's free list."""
        self.store.free_rows.append(self.row)


class LeafSlice(NamedTuple):
    """One leaf of an item: the values of `column` at the item's steps `[start, stop)`."""

    column: Column
    start: int
    stop: int
    squeeze: bool  # Whether the leaf is one step without a time dimension.

    @property
    def shape(self) -> tuple[int, ...]:
        return (() if self.squeeze else (self.stop - self.start,)) + self.column.field.shape


class ItemFormat:
    """The mapping from an item's steps to its leaves. Items of equal layout share an instance."""

    def __init__(self, leaf_slices: tuple[LeafSlice, ...]) -> None:
        self.leaf_slices = leaf_slices


class Store:
    """Columns with a shared row allocator. Reads need no lock, since a row in use is immutable."""

    def __init__(self, fields: tuple[Field, ...]) -> None:
        self.fields = fields  # The fields of the first step. A writer may add columns.
        self.columns: dict[Field, Column] = {}
        self.free_rows: list[int] = []
        self._formats: dict[tuple[LeafSlice, ...], ItemFormat] = {}
        self._used_row_count, self._capacity = 0, 1
        self._lock = InterruptSafeLock()
        self._estimated_bytes = 0  # At full capacity.

    def get_column(self, field: Field) -> Column:
        """Returns the column of `field`, creating it if necessary."""
        with self._lock:
            if field not in self.columns:
                self.columns[field] = Column(field, self._capacity)
            return self.columns[field]

    def get_format(self, leaf_slices: tuple[LeafSlice, ...]) -> ItemFormat:
        """Returns the interned format for `leaf_slices`."""
        return self._formats.get(leaf_slices) or self._formats.setdefault(
            leaf_slices, ItemFormat(leaf_slices)
        )

    def allocate_step(self) -> Step:
        """Returns a step that owns an unused row, growing the columns if necessary."""
        with self._lock:
            if self.free_rows:
                return Step(self, self.free_rows.pop())
            if self._used_row_count == self._capacity:
                self._double_capacity()
            self._used_row_count += 1
            return Step(self, self._used_row_count - 1)

    def get_row_bytes(self) -> int:
        """Returns the bytes that one step occupies, excluding the contents of strings."""
        fields = list(self.columns)
        return _STEP_OVERHEAD_BYTES + sum(math.prod(f.shape) * f.dtype.itemsize for f in fields)

    def _double_capacity(self) -> None:
        """Doubles the row count. Raises `UserError` if all stores together would exceed memory."""
        arrays = [column.values for column in self.columns.values() if column.field.dtype == object]
        string_bytes = sum(len(value) for array in arrays for value in array.flat if value)
        # This is also the peak while the rows are copied.
        estimated_bytes = 2 * (self._capacity * self.get_row_bytes() + string_bytes)
        other_bytes = sum(store._estimated_bytes for store in _live_stores if store is not self)
        memory_limit.check_memory(
            estimated_bytes + other_bytes,
            f"Growing Reverb's storage from {self._capacity:,} to {2 * self._capacity:,} steps",
            "lower the tables' max_size",
            allocated_bytes=other_bytes,
        )
        for column in self.columns.values():
            column.grow(2 * self._capacity)
        self._capacity, self._estimated_bytes = 2 * self._capacity, estimated_bytes
        _live_stores.add(self)

    def write(self, step: Step, columns: tuple[Column, ...], values: Iterable[np.ndarray]) -> None:
        """Copies `values`, which must match `columns` in shape and dtype, to the row of `step`."""
        row = step.row
        with self._lock:
            for column, value in zip(columns, values, strict=True):
                column.values[row, ...] = value
        step.filled_columns += columns


class StoreRegistry:
    """A server's stores. Writers with equal fields share one, so a batch is read in one gather."""

    def __init__(self) -> None:
        self._by_fields: weakref.WeakValueDictionary[tuple[Field, ...], Store]
        self._by_fields = weakref.WeakValueDictionary()

    def get_store(self, fields: tuple[Field, ...]) -> Store:
        """Returns the store whose first step had `fields`, creating it if necessary."""
        return self._by_fields.setdefault(fields, Store(fields))


class Item:
    """An entry of a table. Its `key` is None until the table has inserted it."""

    __slots__ = ("episode", "item_format", "key", "priority", "steps", "times_sampled")

    def __init__(
        self, item_format: ItemFormat, steps: tuple[Step, ...], priority: float, episode: int
    ) -> None:
        self.item_format, self.steps, self.priority, self.episode = (
            item_format,
            steps,
            priority,
            episode,
        )
        self.key: int | None = None
        self.times_sampled = 0


def read_items(items: Sequence[Item]) -> list[np.ndarray]:
    """Returns a copy of `items`, which must have equal shapes, as `[len(items), ...]` leaves."""
    if len({item.item_format for item in items}) > 1:
        leaves_by_item = [read_items([item]) for item in items]
        return [np.concatenate(leaves) for leaves in zip(*leaves_by_item, strict=True)]
    rows = np.array([step.row for item in items for step in item.steps]).reshape(len(items), -1)
    return [
        column.values.take(rows[:, start] if squeeze else rows[:, start:stop], 0)
        for column, start, stop, squeeze in items[0].item_format.leaf_slices
    ]


def convert_leaf(name: str, leaf: object) -> np.ndarray:
    """Returns `leaf` as an array, with strings as bytes. `name` identifies it in errors."""
    value = np.asarray(leaf)
    if spec_checks.is_numeric(value.dtype) or value.dtype.kind == "c":
        return value
    # Read as objects, because NumPy's own string types drop trailing NULs.
    strings = np.asarray(leaf, object)
    if not all(isinstance(text, str | bytes) for text in strings.flat):
        raise UserError(f"{name} must hold numbers or strings, got {type(leaf).__name__}")
    return np.array([tf.compat.as_bytes(text) for text in strings.flat], object).reshape(
        strings.shape
    )


class Signature:
    """The dtypes and shapes required of items. As in Reverb, leaves match by order, not name.

    Args:
        specs: A nest of `tf.TensorSpec`.
        owner: The table or dataset that requires them, for error messages.
    """

    def __init__(self, specs: SpecNest, owner: str) -> None:
        self.layout, self._owner = nests.Layout(specs), owner
        self._validated_formats: weakref.WeakSet[ItemFormat] = weakref.WeakSet()

    def validate_format(self, item_format: ItemFormat) -> None:
        """Raises `UserError` unless the items of `item_format` match this signature."""
        if item_format in self._validated_formats:
            return
        if len(item_format.leaf_slices) != len(self.layout.leaves):
            raise UserError(
                f"The item has {len(item_format.leaf_slices)} leaves, but {self._owner} has "
                f"{len(self.layout.leaves)}"
            )
        for leaf_slice, spec in zip(item_format.leaf_slices, self.layout.leaves, strict=True):
            name, _, dtype = leaf_slice.column.field
            if tf.as_dtype(dtype) != spec.dtype or not spec.shape.is_compatible_with(
                leaf_slice.shape
            ):
                raise UserError(
                    f"The item holds {name} as {tf.as_dtype(dtype).name} of shape "
                    f"{leaf_slice.shape}, but {self._owner} has {spec.dtype.name} of shape "
                    f"{spec.shape}"
                )
        self._validated_formats.add(item_format)
