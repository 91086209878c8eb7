"""Merges the rows of a table that has one row for each entity of each decision."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tfa_ppo._core.entities import EntityLayout
from tfa_ppo._logs.batches import concatenate_rows, select_rows
from tfa_ppo._logs.column_mapping import Source
from tfa_ppo._logs.fields import Field
from tfa_ppo._logs.row_order import Chunk, compare_keys
from tfa_ppo._logs.table_files import TableFile
from tfa_ppo.errors import UserError


class EntityRowMerger:
    """Merges the rows with the same episode and step, whose order is that of the entities.

    Args:
        table: The file, which error messages name.
        sources: The sources of the fields. At least one is per entity.
        roles: The sources of the other columns, which include `step`.
        layout: The entity fields and entity actions.
    """

    def __init__(
        self,
        table: TableFile,
        sources: Mapping[Field, Source],
        roles: Mapping[str, Source],
        layout: EntityLayout,
    ) -> None:
        self._table, self._sources, self._roles = table, sources, roles
        self._entity_action = layout.actions[0] if len(layout.actions) == 1 else None
        self._field = min(
            (f for f, source in sources.items() if source.is_per_entity and not f.is_mask),
            key=lambda field: field.shape[0],
        )

    def merge_chunks(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yields one row for each decision in the ordered `chunks`."""
        pending: list[Chunk] = []
        for chunk in chunks:
            chunk = concatenate_rows([*pending, chunk])
            starts = np.flatnonzero(np.append(True, compare_keys(chunk) != 0))
            self._check_entity_counts(chunk, starts)
            pending = [select_rows(chunk, slice(starts[-1], None))]
            if len(starts) > 1:
                yield self._merge(select_rows(chunk, slice(starts[-1])), starts[:-1])
        for chunk in pending:
            yield self._merge(chunk, np.zeros(1, int))

    def _check_entity_counts(self, chunk: Chunk, starts: np.ndarray) -> None:
        """Raises `UserError` if a decision has more rows than the smallest entity field holds."""
        limit = self._field.shape[0]
        for start in starts[np.diff(starts, append=len(chunk["row"])) > limit][:1]:
            raise UserError(
                f"The decision that starts in row {chunk['row'][start]} of {self._table.path} has "
                f"more rows than the {limit} of {self._field.name}. Rows with the same episode and "
                "step are the entities of one decision."
            )

    def _merge(self, chunk: Chunk, starts: np.ndarray) -> Chunk:
        """Merges the complete decisions of `chunk`, whose first rows are at `starts`."""
        decisions = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(chunk["row"])))
        slots = np.arange(len(decisions)) - starts[decisions]
        merged = {name: chunk[name][starts] for name in ("row", "episode", "step")}

        def merge_values(values: np.ndarray, source: Source) -> np.ndarray:
            """Returns each decision's value, which its rows must repeat or leave empty."""
            result = np.fmax.reduceat(values, starts)
            for position in np.argwhere(values < result[decisions])[:1]:
                index = np.broadcast_to(source.indices, values.shape)[*position]
                problem = (
                    f"has {values[*position]:g}, but another row of the decision has "
                    f"{result[decisions[position[0]], *position[1:]]:g}; write one value for each "
                    "decision, which is all rows with the same episode and step"
                )
                raise self._table.make_error(chunk["row"][position[0]], int(index), problem)
            return result

        for role, source in self._roles.items():
            if role not in ("episode", "step", "selected"):
                merged[role] = merge_values(chunk[role], source)
        action = self._entity_action
        for field, source in self._sources.items():
            values = chunk[field.name]
            if source.is_per_entity:
                offset = action.option_count if action and field.is_mask else 0
                merged[field.name] = np.full((len(starts), *field.shape), np.nan)
                merged[field.name][:, :offset] = 1
                merged[field.name][decisions, offset + slots] = values[:, 0]
                continue
            if field.root == "action" and "selected" in chunk:
                values = values.copy()
                values[chunk["selected"] != 1] = np.nan
                if action and field.path == action.action_path:
                    first_choice = field.get_limits()[0]
                    choices = first_choice + action.option_count + slots
                    merged[field.name] = self._find_choices(chunk, starts, choices, source)
                    if action.option_count == 1:
                        # A decision without a reward is the final observation.
                        is_decision = ~np.isnan(merged.get("reward", np.zeros(len(starts))))
                        merged[field.name][is_decision & np.isnan(merged[field.name])] = (
                            first_choice
                        )
                    continue
            merged[field.name] = merge_values(values, source)
        return merged

    def _find_choices(
        self, chunk: Chunk, starts: np.ndarray, choices: np.ndarray, source: Source
    ) -> np.ndarray:
        """Returns the element of `choices` in each decision's selected row, or NaN."""
        is_selected = chunk["selected"] == 1
        for start in starts[np.add.reduceat(is_selected, starts, dtype=int) > 1][:1]:
            problem = "starts a decision with several selected rows; an action selects one entity"
            raise self._table.make_error(int(chunk["row"][start]), int(source.indices), problem)
        return np.fmax.reduceat(np.where(is_selected, choices, np.nan), starts)
