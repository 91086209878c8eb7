"""Serializes a server's tables to arrays, storing each shared step once."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import numpy as np

from tfa_ppo._storage.state_file import ChunkedArray
from tfa_ppo.errors import UserError
from tfa_ppo.reverb._storage import (
    Column,
    Field,
    Item,
    ItemFormat,
    LeafSlice,
    Step,
    Store,
    StoreRegistry,
)
from tfa_ppo.reverb._table_state import TableCounters, TableState

_CHUNK_BYTES = 2**24


class _SavedTable(TypedDict):
    """The state of one table. From `keys` to `formats`, each array has one element per item.

    Attributes:
        counts: The fields of `TableCounters`.
        signature: The dtype and shape of each leaf by its path, or None.
        sampler_order: The item keys, in the order that recreates the sampler's state.
        remover_order: The item keys, in the order that recreates the remover's state.
        formats: Each item's index into the snapshot's `formats`.
        steps: The step ids of all items, concatenated.
    """

    counts: dict[str, int]
    next_key: int
    signature: dict[str, str] | None
    random_state: Mapping[str, object] | None
    sampler_order: np.ndarray
    remover_order: np.ndarray
    keys: np.ndarray
    priorities: np.ndarray
    times_sampled: np.ndarray
    episodes: np.ndarray
    formats: np.ndarray
    steps: np.ndarray


class _SavedStore(TypedDict):
    """The steps of one store that an item refers to.

    Attributes:
        first_fields: The number of columns that the store's first step had.
        steps: The step id of each row.
        columns: The name and the rows of each column: lazy on save, an array on restore.
    """

    first_fields: int
    steps: np.ndarray
    columns: list[tuple[str, Any]]


class _Snapshot(TypedDict):
    """The state of a server. A format holds a `LeafSlice` per leaf, with a column index."""

    tables: dict[str, _SavedTable]
    stores: list[_SavedStore]
    formats: list[list[tuple[Any, ...]]]


def take_snapshot(tables: Mapping[str, TableState]) -> _Snapshot:
    """Returns an atomic snapshot of all `tables`, whose step data is read lazily."""
    formats: dict[ItemFormat, int] = {}
    steps: dict[Step, int] = {}
    saved_tables: dict[str, _SavedTable] = {}
    with contextlib.ExitStack() as locks:
        for table in tables.values():
            locks.enter_context(table.lock)
        for name, table in tables.items():
            table.repair()
            items = table.items.values()
            sampler_order, remover_order = table.get_selector_orders()
            saved_tables[name] = {
                "counts": dataclasses.asdict(table.counts),
                "next_key": table.next_key,
                "signature": _describe_signature(table),
                "random_state": table.random.bit_generator.state,
                "sampler_order": np.array([item.key for item in sampler_order], np.int64),
                "remover_order": np.array([item.key for item in remover_order], np.int64),
                "keys": np.array(list(table.items), np.int64),
                "priorities": np.array([item.priority for item in items]),
                "times_sampled": np.array([item.times_sampled for item in items], np.int64),
                "episodes": np.array([item.episode for item in items], np.int64),
                "formats": np.array(
                    [formats.setdefault(i.item_format, len(formats)) for i in items]
                ),
                "steps": np.array(
                    [steps.setdefault(s, len(steps)) for i in items for s in i.steps]
                ),
            }
    by_store: dict[Store, list[Step]] = {}
    for step in steps:
        by_store.setdefault(step.store, []).append(step)
    columns: dict[Column, int] = {}
    saved_stores: list[_SavedStore] = []
    for store, store_steps in by_store.items():
        store_columns = list(store.columns.values())
        columns.update({column: len(columns) + n for n, column in enumerate(store_columns)})
        saved_stores.append(
            {
                "first_fields": len(store.fields),
                "steps": np.array([steps[step] for step in store_steps]),
                "columns": [
                    (saved_column.field.name, _read_lazily(saved_column, store_steps))
                    for saved_column in store_columns
                ],
            }
        )
    saved_formats = [
        [(columns[column], *rest) for column, *rest in item_format.leaf_slices]
        for item_format in formats
    ]
    return {"tables": saved_tables, "stores": saved_stores, "formats": saved_formats}


def _read_lazily(column: Column, steps: list[Step]) -> ChunkedArray:
    """Returns the values of `column` at `steps` as a lazy field that is copied in chunks.

    The references in `steps` prevent the rows from being reused.
    """
    chunk_length = max(1, _CHUNK_BYTES // max(1, column.values[:1].nbytes))

    def read_chunks() -> Iterator[np.ndarray]:
        for start in range(0, len(steps), chunk_length):
            yield column.values.take([step.row for step in steps[start : start + chunk_length]], 0)

    return ChunkedArray((len(steps), *column.field.shape), column.field.dtype, read_chunks())


def _describe_signature(table: TableState) -> dict[str, str] | None:
    """Returns the dtype and shape of each leaf, by its path."""
    if table.signature is None:
        return None
    layout = table.signature.layout
    return {
        str(path): f"{spec.dtype.name} {spec.shape}"
        for path, spec in zip(layout.paths, layout.leaves, strict=True)
    }


def restore_snapshot(
    state: _Snapshot,
    tables: Mapping[str, TableState],
    stores: StoreRegistry,
    checkpoint_path: str,
) -> None:
    """Replaces the items of the saved tables, which keep their settings.

    Args:
        state: A result of `take_snapshot`.
        tables: The server's tables by name.
        stores: The server's step storage.
        checkpoint_path: The source of `state`, for error messages.

    Raises:
        UserError: If `state` is incompatible with `tables`. No table is changed.
    """
    for name, saved in state["tables"].items():
        if name not in tables:
            raise UserError(
                f"{checkpoint_path} holds a table {name!r}, but the server has {list(tables)}"
            )
        if len(saved["keys"]) > tables[name].settings.max_size:
            raise UserError(
                f"{checkpoint_path} holds {len(saved['keys'])} items of table {name!r}; "
                "increase its max_size"
            )
        for priority in saved["priorities"]:
            tables[name].validate_priority(priority)
    steps: dict[int, Step] = {}
    columns: list[tuple[Store, Column]] = []
    for saved_store in state["stores"]:
        fields = tuple(Field(name, v.shape[1:], v.dtype) for name, v in saved_store["columns"])
        store = stores.get_store(fields[: saved_store["first_fields"]])
        store_steps = {step_id: store.allocate_step() for step_id in saved_store["steps"].tolist()}
        rows = [step.row for step in store_steps.values()]
        for field, (_, values) in zip(fields, saved_store["columns"], strict=True):
            store.get_column(field).values[rows] = values
            columns.append((store, store.get_column(field)))
        steps |= store_steps
    formats = [
        columns[leaf_slices[0][0]][0].get_format(
            tuple(LeafSlice(columns[n][1], *rest) for n, *rest in leaf_slices)
        )
        for leaf_slices in state["formats"]
    ]
    for name, saved in state["tables"].items():
        _check_signature(tables[name], saved, formats, checkpoint_path)
    for name, saved in state["tables"].items():
        _restore_table(tables[name], saved, formats, steps)


def _check_signature(
    table: TableState, saved: _SavedTable, formats: list[ItemFormat], checkpoint_path: str
) -> None:
    """Raises a `UserError` if the signature has changed and does not describe the saved items."""
    description = _describe_signature(table)
    if table.signature is None or description is None or description == saved["signature"]:
        return
    hint = "restore it with the original signature, or use another directory"
    if saved["signature"] is not None and list(description) != list(saved["signature"]):
        raise UserError(
            f"{checkpoint_path} holds table {table.settings.name!r} with the fields "
            f"{list(saved['signature'])}, but its signature has {list(description)}; {hint}"
        )
    for index in set(saved["formats"].tolist()):
        # For the items of `Client.writer` and `Client.insert`, a signature describes one step.
        step_format = ItemFormat(
            tuple(s._replace(squeeze=True) for s in formats[index].leaf_slices)
        )
        with contextlib.suppress(UserError):
            table.signature.validate_format(step_format)
            continue
        try:
            table.signature.validate_format(formats[index])
        except UserError as error:
            raise UserError(f"Cannot restore {checkpoint_path}. {error}; {hint}") from None


def _restore_table(
    table: TableState, saved: _SavedTable, formats: list[ItemFormat], steps: dict[int, Step]
) -> None:
    """Rebuilds the items of `table` from `saved`, which indexes into `formats` and `steps`."""
    lengths = [
        max(leaf_slice.stop for leaf_slice in saved_format.leaf_slices) for saved_format in formats
    ]
    table_steps, start = [steps[step_id] for step_id in saved["steps"].tolist()], 0
    arrays = (
        saved["keys"],
        saved["formats"],
        saved["priorities"],
        saved["episodes"],
        saved["times_sampled"],
    )
    items: dict[int, Item] = {}
    for key, format_index, priority, episode, times_sampled in zip(
        *(array.tolist() for array in arrays), strict=True
    ):
        stop = start + lengths[format_index]
        item = items[key] = Item(
            formats[format_index], tuple(table_steps[start:stop]), priority, episode
        )
        item.key, item.times_sampled, start = key, times_sampled, stop
    sampler_order, remover_order = (
        [items[key] for key in order.tolist() if key in items]
        for order in (saved["sampler_order"], saved["remover_order"])
    )
    with table.lock:
        table.next_key = saved["next_key"]
        if saved["random_state"] is not None:
            table.random.bit_generator.state = saved["random_state"]
        counts = TableCounters(**saved["counts"])
        table.replace_items(list(items.values()), sampler_order, remover_order, counts)
