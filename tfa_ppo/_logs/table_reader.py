"""Reads the decisions in a CSV or Parquet table."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import tree

from tfa_ppo._core.entities import EntityLayout
from tfa_ppo._core.nests import Nest
from tfa_ppo._logs import row_order, steps
from tfa_ppo._logs.batches import LogBatch, concatenate_rows, select_rows
from tfa_ppo._logs.cell_values import NumberParser
from tfa_ppo._logs.column_mapping import ColumnMapping, Source
from tfa_ppo._logs.entity_rows import EntityRowMerger
from tfa_ppo._logs.field_values import CellReader
from tfa_ppo._logs.fields import Field, Root, list_fields
from tfa_ppo._logs.row_order import Chunk
from tfa_ppo._logs.table_files import TableFile
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories.trajectory import Trajectory

_LOG = logging.getLogger(__name__)
_MAX_REWARD = float(np.finfo(np.float32).max)
# The minimum, the maximum, and whether a value must be an integer.
_ROLE_LIMITS = {
    "reward": (-_MAX_REWARD, _MAX_REWARD, False),
    "discount": (0, 1, False),
    **dict.fromkeys(("terminated", "truncated", "done", "selected"), (0, 1, True)),
}


class TableReader:
    """Matches the header of a table to a spec, and then streams its rows.

    Args:
        path: The file.
        spec: The array specs of a row.
        layout: The entity fields and entity actions of `spec`.
        columns: The user's mapping from the names of fields to columns.
        setting: The name of `columns` in messages.
    """

    def __init__(
        self,
        path: Path,
        spec: Trajectory,
        layout: EntityLayout,
        columns: Mapping[str, object],
        setting: str,
    ) -> None:
        self._spec, self._layout, self._setting = spec, layout, setting
        self._fields: dict[Root, list[Field]] = {
            "observation": list_fields("observation", spec.observation, layout),
            "next_observation": list_fields("next_observation", spec.observation, layout),
            "action": list_fields("action", spec.action, layout),
        }
        self._all_fields = [field for fields in self._fields.values() for field in fields]
        mapping = ColumnMapping(self._all_fields, columns, setting)
        self._table = TableFile(path, mapping.is_known_name)
        self._sources, self._roles = mapping.match_columns(self._table, layout)
        self._is_step_mapped = mapping.is_mapped("step")
        self._warnings: set[str] = set()
        for field in self._fields["observation"]:
            if field.is_mask and field not in self._sources and not mapping.is_mapped(field.name):
                self._warn(f"has no column for {field.name}, so every action counts as legal")
        for role, name in mapping.find_role_candidates(self._table, self._sources, self._roles):
            entry = json.dumps({role: name}, ensure_ascii=False)
            self._warn(f"has no {role} column; if {name!r} is one, set {setting}='{entry}'")
        if "done" in self._roles and not {"terminated", "truncated"} & set(self._roles):
            self._warn(
                "has no truncated column, so done counts as termination; for a time limit, set "
                f'{setting}=\'{{"truncated": "done"}}\''
            )

    def read_batches(self) -> Iterator[LogBatch]:
        """Yields the rows of the table, ordered by episode and step."""
        has_entity_rows = any(source.is_per_entity for source in self._sources.values())
        key_decoder, is_ordered = row_order.scan_order(
            self._table, self._roles, has_entity_rows, self._is_step_mapped
        )
        chunks = self._read_chunks(key_decoder)
        if not is_ordered:
            self._report_sorting()
            chunks = row_order.sort_chunks(chunks)
        if has_entity_rows:
            merger = EntityRowMerger(self._table, self._sources, self._roles, self._layout)
            chunks = merger.merge_chunks(chunks)
        elif "step" in self._roles:
            chunks = self._check_steps(chunks, is_ordered)
        yield from steps.convert_steps(
            map(self._create_steps, chunks), self._spec, "reward" in self._roles, self._table.path
        )

    def _report_sorting(self) -> None:
        """Warns that the table is out of order, naming the columns by which it is sorted."""
        sources = [self._roles[role] for role in ("episode", "step") if role in self._roles]
        names = [self._table.names[index].strip() for source in sources for index in source.indices]
        self._warn(f"is out of order, so its rows are sorted by {' and '.join(map(repr, names))}")

    def _read_chunks(self, key_decoder: row_order.KeyDecoder) -> Iterator[Chunk]:
        """Yields the keys, and the values of each field and role by name, in the file's order."""
        roles = {role: source for role, source in self._roles.items() if role in _ROLE_LIMITS}
        sources = [*self._sources.values(), *roles.values()]
        value_columns = sorted({int(index) for source in sources for index in source.indices.flat})
        row_size = len(roles) + sum(
            source.indices.size if source.is_per_entity else math.prod(field.shape)
            for field, source in self._sources.items()
        )
        numbers = NumberParser(self._table.delimiter)
        indices = sorted({*value_columns, *key_decoder.columns})
        for cells in self._table.read_cells(indices, row_size, check_quotes=True):
            numbers.context = [cells.columns[index] for index in value_columns]
            reader = CellReader(self._table, cells, numbers)
            chunk = key_decoder.decode(cells)
            for field, source in self._sources.items():
                chunk[field.name] = reader.read_field(field, source)
            for role, source in roles.items():
                chunk[role] = reader.read_role(source, _ROLE_LIMITS[role])
            yield chunk

    def _check_steps(self, chunks: Iterable[Chunk], is_ordered: bool) -> Iterator[Chunk]:
        """Yields `chunks` unchanged, and warns of repeated and skipped steps.

        A repeated step raises `UserError` unless `is_ordered`.
        """
        previous: list[Chunk] = []
        for chunk in chunks:
            has_flag = np.any(self._get_end_flags(chunk), axis=0)
            keys = {name: chunk[name] for name in ("row", "episode", "step")} | {"end": has_flag}
            keys = concatenate_rows([*previous, keys])
            is_repeated = (row_order.compare_keys(keys) == 0) & ~(keys["end"][:-1] & is_ordered)
            for index in np.flatnonzero(is_repeated)[:1]:
                name = self._table.names[self._roles["step"].indices[0]].strip()
                first, second = keys["row"][index : index + 2]
                problem = f"has the same {name!r} in rows {first} and {second}"
                hint = f'In {self._setting}, "episode" and "step" may each be a list of columns'
                if not is_ordered:
                    raise UserError(
                        f"{self._table.path} is not sorted and {problem}, whose order is therefore "
                        f'unknown. {hint}; with "step": null, rows keep their order.'
                    )
                self._warn(f"{problem}, which count as consecutive steps. {hint}", key="step")
            increments = np.diff(keys["step"][:, -1]) * (np.diff(keys["episode"]) == 0)
            if keys["step"].shape[1] == 1 and (increments == 1).any():
                for row_number in keys["row"][1:][(increments > 1) & ~keys["end"][:-1]][:1]:
                    self._warn(
                        f"skips steps before row {row_number}, but consecutive rows count as "
                        "consecutive steps; include the steps at which nothing was done",
                        key="skipped_steps",
                    )
            previous = [select_rows(keys, slice(-1, None))]
            yield chunk

    def _create_steps(self, chunk: Chunk) -> steps.Steps:
        """Converts `chunk` to `Steps`. Raises `UserError` if a required cell is empty."""
        row_count = len(chunk["row"])
        for field in self._fields["observation"]:
            # An empty cell is an empty set of entities, but no mask.
            if field in self._sources and (field.is_mask or not field.is_padded):
                self._require_values(chunk, _has_values(chunk[field.name]), self._sources[field])
        action, has_action = self._create_actions(chunk)
        is_decision = np.any(has_action, axis=0)
        for role in {"reward", "discount"} & set(self._roles):
            self._require_values(chunk, _has_values(chunk[role]) | ~is_decision, self._roles[role])
        next_fields = [f for f in self._fields["next_observation"] if f in self._sources]
        has_next = np.zeros(row_count, bool)
        for field in next_fields:
            has_next |= _has_values(chunk[field.name])
        for field in (field for field in next_fields if not field.is_padded):
            is_valid = _has_values(chunk[field.name]) | ~has_next
            self._require_values(chunk, is_valid, self._sources[field])
        is_terminated, is_truncated = self._get_end_flags(chunk)
        return steps.Steps(
            row_number=chunk["row"],
            episode=chunk["episode"],
            observation=self._create_observations(chunk, "observation"),
            action=tree.unflatten_as(self._spec.action, action),
            has_action=tree.unflatten_as(self._spec.action, has_action),
            reward=chunk.get("reward", np.zeros(row_count)),
            discount=chunk.get("discount", np.ones(row_count)),
            is_terminated=is_terminated,
            is_truncated=is_truncated,
            next_observation=(
                self._create_observations(chunk, "next_observation") if next_fields else ()
            ),
            has_next_observation=has_next,
        )

    def _get_end_flags(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """Returns whether each row terminates its episode, and whether it truncates it."""
        is_terminated, is_truncated, is_done = (
            chunk.get(role, np.zeros(len(chunk["row"]))) == 1
            for role in ("terminated", "truncated", "done")
        )
        if "terminated" in chunk:
            return is_terminated, is_truncated | is_done
        return is_done & ~is_truncated, is_truncated

    def _create_observations(self, chunk: Chunk, root: Root) -> Nest:
        """Encodes the fields under `root` in `chunk` as observations, and validates graph links.

        A mask without columns allows every action, and any other field without columns is zero.
        """
        fields = {field.path: field for field in self._fields[root]}
        leaves = {
            path: field.encode(chunk[field.name])
            if field in self._sources
            else np.full((len(chunk["row"]), *field.spec.shape), field.is_mask, field.spec.dtype)
            for path, field in fields.items()
        }
        for graph in self._layout.fields:
            if graph.edges_path is None or graph.edge_links_path is None:
                continue
            edges, links_field = leaves[graph.edges_path], fields[graph.edge_links_path]
            has_link = ~np.isnan(chunk[links_field.name][..., 0])
            if fields[graph.edges_path] not in self._sources:  # The edges have no features.
                edges[..., 0] = has_link
            source, links = self._sources[links_field], leaves[graph.edge_links_path]
            is_valid = (has_link == (edges[..., 0] != 0)).all(1)
            self._require_values(chunk, is_valid, source, "needs one link for each edge")
            node_counts = np.count_nonzero(leaves[graph.path][..., 0], axis=1)[:, None, None]
            is_valid = (((links >= 0) & (links < node_counts)).all(2) | ~has_link).all(1)
            self._require_values(chunk, is_valid, source, "links a node that the row does not have")
        return tree.unflatten_as(self._spec.observation, list(leaves.values()))

    def _create_actions(self, chunk: Chunk) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns each leaf of the actions, and whether each row has a value for it."""
        fields = {field.path: field for field in self._fields["action"]}
        selects_no_entity = np.zeros(len(chunk["row"]), bool)
        for entity_action in self._layout.actions:
            field = fields[entity_action.action_path]
            first_entity = field.get_limits()[0] + entity_action.option_count
            selects_no_entity |= chunk[field.name] < first_entity
        leaves, masks = [], []
        for field in fields.values():
            values, placeholder = chunk[field.name], np.zeros(field.shape)
            if array_spec.is_bounded(field.spec):
                placeholder = np.clip(placeholder, field.spec.minimum, field.spec.maximum)
            has_value = _has_values(values)
            if placeholder.any() and field.spec.dtype.kind == "f":
                # With no order, a quantity of 0 that is out of bounds means an empty cell.
                has_value &= ~(selects_no_entity & ~values.reshape(len(values), -1).any(1))
            mask = has_value.reshape(-1, *[1] * len(field.shape))
            leaves.append(np.where(mask, values, placeholder).astype(field.spec.dtype))
            masks.append(has_value)
        for field, has_value in zip(fields.values(), masks, strict=True):
            is_omitted = ~has_value & np.any(masks, axis=0) & ~selects_no_entity
            if field.spec.dtype.kind != "f" and is_omitted.any():
                self._warn(
                    f"has no {field.name} in row {chunk['row'][is_omitted][0]}. If an empty cell "
                    f'is a choice, such as 0, map "{field.name}" to {{"labels": {{"": 0}}}}',
                    key=field.name,
                )
        return leaves, masks

    def _require_values(
        self, chunk: Chunk, is_valid: np.ndarray, source: Source, problem: str = "lacks a number"
    ) -> None:
        """Raises `UserError` with `problem` for the first row in which `is_valid` is false."""
        for row_number in chunk["row"][~is_valid][:1]:
            raise self._table.make_error(row_number, source.indices.flat[0], problem)

    def _warn(self, message: str, key: str | None = None) -> None:
        """Logs `message` about the table, once for each `key`."""
        if (key or message) not in self._warnings:
            self._warnings.add(key or message)
            _LOG.warning("%s %s.", self._table.path, message)


def _has_values(values: np.ndarray) -> np.ndarray:
    """Returns whether each row of `values` has any element that is not NaN."""
    return ~np.isnan(values).reshape(len(values), -1).all(1)
