"""Finds the columns of each field of a row: by name, or as the user's mapping says."""

import collections
import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfa_ppo._core import messages, spec_checks
from tfa_ppo._core.entities import EntityAction, EntityLayout
from tfa_ppo._logs.fields import Field
from tfa_ppo._logs.table_files import TableFile
from tfa_ppo.errors import UserError

type _Key = tuple[str | int, ...]
type _Matches = list[tuple[tuple[int, ...], int]]  # The element's indices, and the column's index.

# The names of the columns that are neither observation nor action, in order of precedence.
ROLE_NAMES = {
    "reward": ("reward", "rewards"),
    "episode": ("episode", "episode_id", "episode_index", "episode_number", "trajectory_id"),
    "step": ("step", "step_index", "timestep", "t", "timestamp", "datetime", "date", "time"),
    "terminated": ("terminated", "terminations", "terminal", "terminals"),
    "truncated": ("truncated", "truncations", "timeout", "timeouts"),
    "done": ("done", "dones"),
    "discount": ("discount_factor",),  # A business's `discount` column is a price reduction.
    "selected": ("selected", "chosen"),
}
_ROLE_PATTERNS = {
    role: re.compile(pattern, re.IGNORECASE)
    for role, pattern in (("reward", "reward"), ("episode", "episode"), ("terminated", "terminat"))
}
_ROOT_NAMES = {
    "observation": ("observation", "observations", "obs", "state"),
    "next_observation": ("next_observation", "next_observations", "next_obs", "next_state"),
    "action": ("action", "actions"),
}
_PLACEHOLDER = re.compile(r"\{\w*\}")
_MAX_LISTED_COLUMNS = 8


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a table has the values of a field.

    Attributes:
        indices: The column index of each element, or a scalar if one cell has the whole field.
        member_path: If the cell is a JSON object, the path of the field in it.
        labels: The numbers that cells of text stand for. None stands for an empty cell.
        is_per_entity: Whether each row has the values of one entity.
        is_negated: Whether the column has a cost, whose negative is the reward.
    """

    indices: np.ndarray
    member_path: tuple[str | int, ...] = ()
    labels: Mapping[str, float | None] | None = None
    is_per_entity: bool = False
    is_negated: bool = False


class _Entry(NamedTuple):
    """The user's mapping of one field. `columns` is None if the table does not have the field."""

    columns: str | list[str] | None
    labels: Mapping[str, float | None] | None


@functools.lru_cache(maxsize=1 << 12)
def make_key(name: str) -> _Key:
    """Returns the words and integers of `name`, so that `Action Mask[3]` equals `action_mask_3`."""
    letters = unicodedata.normalize("NFKC", name).casefold()
    tokens = re.findall(r"\d{1,9}|\D+", letters)
    words = (int(x) if x.isdecimal() else re.sub(r"[\W_]+", "", x) for x in tokens)
    return tuple(word for word in words if word != "")


class ColumnMapping:
    """Matches the columns of tables to `fields`.

    Args:
        fields: The fields of the observation, the next observation and the action.
        columns: The user's mapping from the names of fields and roles to columns.
        setting: The name of `columns` in error messages.
    """

    def __init__(
        self, fields: Sequence[Field], columns: Mapping[str, object], setting: str
    ) -> None:
        self._fields, self._setting = fields, setting
        self._aliases = _list_aliases(fields)
        targets = {make_key(role): role for role in ROLE_NAMES}
        for name, aliases in self._aliases.items():
            targets |= {
                make_key(alias): name for alias in aliases if make_key(alias) not in targets
            }
        self._entries: dict[str, _Entry] = {}
        for name, value in columns.items():
            target = name if name in self._aliases else targets.get(make_key(name))
            if target is None:
                names = [*(f.name for f in fields if f.root != "next_observation"), *ROLE_NAMES]
                raise UserError(
                    f"{setting} names {name!r}, which is not a field; choose from "
                    f"{', '.join(names)}.{messages.format_suggestion(name, names)}"
                )
            self._entries.update([self._parse_entry(name, target, value)])
        names = [
            name for names in (*ROLE_NAMES.values(), *self._aliases.values()) for name in names
        ]
        names += [name for field in fields for name in field.feature_names]
        mapped = [name for entry in self._entries.values() for name in _as_list(entry.columns)]
        self._first_words = {make_key(name)[:1] for name in (*names, *mapped)} - {()}
        self._patterns = [_compile_pattern(name) for name in mapped if _is_pattern(name)]

    def is_known_name(self, name: str) -> bool:
        """Whether `name` starts like the name of a column that is read."""
        if ":" in name and any(character in name for character in '{"'):  # A piece of JSON.
            return False
        return make_key(name)[:1] in self._first_words or any(
            pattern.fullmatch(name.strip()) for pattern in self._patterns
        )

    def is_mapped(self, name: str) -> bool:
        """Whether the user's mapping has an entry, possibly null, for the field or role `name`."""
        return name in self._entries

    def find_role_candidates(
        self, table: TableFile, sources: Mapping[Field, Source], roles: Mapping[str, Source]
    ) -> Iterable[tuple[str, str]]:
        """Yields each missing role, with an unread column whose name resembles the role's."""
        used = _collect_indices([*sources.values(), *roles.values()])
        for role, pattern in _ROLE_PATTERNS.items():
            if role not in roles and not self.is_mapped(role):
                names = [
                    x for i, x in enumerate(table.names) if i not in used and pattern.search(x)
                ]
                yield from ((role, name.strip()) for name in names[:1])

    def match_columns(
        self, table: TableFile, layout: EntityLayout
    ) -> tuple[dict[Field, Source], dict[str, Source]]:
        """Returns the sources of the fields, and those of the roles that `table` has.

        Masks and next observations may have no source. Any other missing field is an error.
        """
        sources = self._match_fields(table)
        roles = self._match_roles(table, sources.values())
        per_entity_fields = [field for field, source in sources.items() if source.is_per_entity]
        if per_entity_fields and "step" not in roles:
            raise UserError(
                f"{table.path} has the columns of one entity of {per_entity_fields[0].name}, so it "
                f'needs a step column to tell decisions apart; map "step" in {self._setting}.'
            )
        action = layout.actions[0] if per_entity_fields and len(layout.actions) == 1 else None
        selected = roles.pop("selected", None)
        if self._entries.get("selected", _Entry(None, None)).columns and not action:
            raise UserError(
                f'"selected" in {self._setting} requires one entry in entity_actions, and a table '
                f"with one row for each entity, which {table.path} is not."
            )
        for field in self._fields:
            if action and selected and (field.root, field.path) == ("action", action.action_path):
                # A column with the action's name then identifies the entity of each row.
                roles["selected"] = selected
                sources[field] = Source(selected.indices.reshape(()), labels=selected.labels)
            elif field not in sources:
                is_optional = field.is_mask or field.root == "next_observation"
                if not is_optional and 0 not in field.shape:
                    raise self._make_missing_field_error(table, field)
            elif action and field.is_mask and field.is_padded and not sources[field].indices.ndim:
                sources[field] = dataclasses.replace(sources[field], is_per_entity=True)
        if len(layout.actions) == 1:
            _validate_mask_columns(table, sources, layout.actions[0])
        return sources, roles

    def _match_fields(self, table: TableFile) -> dict[Field, Source]:
        """Returns the source of each field in `table`, omitting an incomplete next observation."""
        sources = {
            field: source
            for field in self._fields
            if math.prod(field.shape) and (source := self._match_field(table, field))
        }
        next_fields = [f for f in self._fields if f.root == "next_observation" and not f.is_mask]
        if not all(field in sources or not math.prod(field.shape) for field in next_fields):
            sources = {f: source for f, source in sources.items() if f.root != "next_observation"}
        return sources

    def _match_roles(self, table: TableFile, sources: Iterable[Source]) -> dict[str, Source]:
        """Returns the source of each role that `table` has. Only a mapped one shares a column."""
        used, roles = _collect_indices(sources), {}
        entries = {role: self._entries.get(role, _Entry("", None)) for role in ROLE_NAMES}
        for role, (columns, labels) in sorted(entries.items(), key=lambda x: not x[1].columns):
            names, is_negated = ROLE_NAMES[role], False
            if columns:
                indices = [self._find_column(table, name, role) for name in _as_list(columns)]
                used.update(indices)
                is_negated = role == "reward" and columns[0] == "-" != table.names[indices[0]][0]
            elif columns is None:
                continue
            else:
                found = [
                    (name, self._find_column(table, name, role))
                    for name in names
                    if any(i not in used for i in _list_columns(table, name))
                ]
                count = 2 if [name for name, _ in found[:2]] == ["date", "time"] else 1
                indices = [index for _, index in found[:count]]
            if indices:
                roles[role] = Source(np.array(indices), labels=labels, is_negated=is_negated)
        return roles

    def _parse_entry(self, name: str, target: str, value: object) -> tuple[str, _Entry]:
        """Returns the field, ancestor or role that the mapping's `name` sets, and its entry."""
        columns, labels = value, None
        if isinstance(value, Mapping) and set(value) <= {"columns", "labels"}:
            columns, labels = value.get("columns", ""), value.get("labels")
        if labels or isinstance(columns, list | tuple) or _is_pattern(str(columns)):
            # These describe one field, so a root stands for the field that has its name.
            target = next((f.name for f in self._fields if target in self._aliases[f.name]), target)
        if labels and target in self._aliases and all(f.name != target for f in self._fields):
            child = next(f.name for f in self._fields if f.name.startswith(f"{target}/"))
            raise UserError(
                f"{self._setting} gives labels for {name!r}, which has several fields; give them "
                f"for one, such as {child!r}."
            )
        is_leaf = target in ("episode", "step") or any(f.name == target for f in self._fields)
        is_list = is_leaf and isinstance(columns, list | tuple) and len(columns) > 0
        is_valid = (columns is None or isinstance(columns, str)) or (
            is_list and all(isinstance(column, str) for column in columns)  # type: ignore[attr-defined]
        )
        are_labels_valid = labels is None or (
            isinstance(labels, Mapping)
            and all(
                isinstance(label, str) and isinstance(number, int | float | None)
                for label, number in labels.items()
            )
        )
        if not is_valid or not are_labels_valid:
            raise UserError(
                f"{self._setting} maps {name!r} to {value!r}; expected a column name, "
                f"{'a pattern, a list of those, ' if is_leaf else ''}null, or "
                '{"columns": ..., "labels": {"TEXT": NUMBER}}.'
            )
        return target, _Entry(list(columns) if is_list else columns, labels)  # type: ignore[arg-type, call-overload]

    def _match_field(self, table: TableFile, field: Field) -> Source | None:
        """Returns the columns or the JSON member of `table` that hold `field`, or None."""
        columns, labels = self._entries.get(field.name, _Entry("", None))
        if columns is None:
            return None
        if isinstance(columns, list) or _is_pattern(columns):
            matches = self._match_patterns(table, field, _as_list(columns))
        elif columns:
            matches = self._match_prefixes(table, field, [columns])
            if not matches:
                self._find_column(table, columns, field.name)
        else:
            matches = self._match_prefixes(
                table, field, self._list_prefixes(field.root, field.path)
            )
        if matches:
            return dataclasses.replace(self._arrange(table, field, matches), labels=labels)
        for length in reversed(range(len(field.path))):
            for prefix in self._list_prefixes(field.root, field.path[:length]):
                for index in _list_columns(table, prefix)[:1]:
                    return Source(np.array(index), field.path[length:], labels)
        return None

    def _list_prefixes(self, root: str, path: tuple[str | int, ...]) -> list[str]:
        """Returns the names of the node at `path`, first those under a mapped ancestor."""
        mapped = []
        for length in reversed(range(len(path) + 1)):
            entry = self._entries.get(spec_checks.join_path((root, *path[:length])))
            if entry and entry.columns:
                mapped.append(spec_checks.join_path((entry.columns, *path[length:])))
        aliases = self._aliases[spec_checks.join_path((root, *path))]
        if root in aliases and (entry := self._entries.get(root)):
            mapped += _as_list(entry.columns)
        return [*mapped, *aliases]

    def _match_prefixes(self, table: TableFile, field: Field, prefixes: Sequence[str]) -> _Matches:
        """Returns the element indices and column index of each column of `field`.

        It uses the first of `prefixes` that starts the name of any such column.
        """
        # The exact names that `collect` writes tell `x/1` from `x1`, which have the same key.
        exact_name = re.compile(re.escape(prefixes[0]) + r"((?:/\d{1,9})*)")
        exact_matches = [
            (tuple(map(int, match[1].split("/")[1:])), index)
            for index, name in enumerate(table.names)
            if field.path and (match := exact_name.fullmatch(name))
        ]
        if any(indices or "/" in prefixes[0] for indices, _ in exact_matches):
            return exact_matches
        keys = list(map(make_key, table.names))
        features = {make_key(name): index for index, name in enumerate(field.feature_names)}
        others = {
            make_key(alias)
            for other in self._fields
            if other is not field
            for alias in self._aliases[other.name]
        }
        for prefix in map(make_key, prefixes):
            longer = [k for k in others if len(k) > len(prefix) and k[: len(prefix)] == prefix]
            matches: _Matches = []
            for index, key in enumerate(keys):
                if key[: len(prefix)] != prefix or any(key[: len(k)] == k for k in longer):
                    continue
                suffix = key[len(prefix) :]
                if suffix[1:] in features:
                    suffix = (suffix[0], features[suffix[1:]])
                indices = tuple(token for token in suffix if isinstance(token, int))
                if indices == suffix and len(indices) <= max(len(field.shape), 1):
                    matches.append((indices, index))
            if matches:
                return matches
        bare_prefix = "next" if field.root == "next_observation" else ""
        for prefix_name in (*prefixes, bare_prefix) if features else ():
            columns = [_list_columns(table, f"{prefix_name}/{n}") for n in field.feature_names]
            if all(columns):
                return [((i,), index) for i, found in enumerate(columns) for index in found]
        return []

    def _match_patterns(self, table: TableFile, field: Field, patterns: list[str]) -> _Matches:
        """Returns the columns of the user's list of names and patterns for `field`."""
        matches: _Matches = []
        for position, pattern in enumerate(patterns):
            if not _is_pattern(pattern):
                matches.append(((len(matches),), self._find_column(table, pattern, field.name)))
                continue
            regex, match_count = _compile_pattern(pattern), len(matches)
            for index, name in enumerate(table.names):
                if match := regex.fullmatch(name.strip()):
                    indices = tuple(map(int, match.groups()))
                    last = (position,) if len(patterns) > 1 else ()
                    matches.append(((*indices, *last) if indices else (len(matches),), index))
            if len(matches) == match_count:
                raise UserError(
                    f"{table.path} has no column that matches {pattern!r}, which {self._setting} "
                    f"gives for {field.name}. {_describe_header(table)}"
                )
        return matches

    def _arrange(self, table: TableFile, field: Field, matches: _Matches) -> Source:
        """Returns the source in which `matches` have the shape of `field`, or raises."""
        shape, size = field.shape, math.prod(field.shape)
        ranks = {len(indices) for indices, _ in matches}
        rank = min(ranks) if size == 1 else max(ranks)
        matches = [match for match in matches if len(match[0]) == rank]
        columns = dict(matches)
        for indices, index in matches:
            if columns[indices] != index:
                raise self._make_duplicate_error(table, index, columns[indices], field.name)
        if not rank:
            return Source(np.array(columns[()]))
        positions = np.array(list(columns))
        first, last = positions.min(0), positions.max(0)
        is_flat = rank != len(shape)
        expected = np.array([size] if is_flat else shape)
        if rank != len(expected):
            raise UserError(
                f"The columns of {field.name} in {table.path} have {rank} indices, as in "
                f"{table.names[matches[0][1]]!r}, but its shape is {shape}."
            )
        row_size = math.prod(shape[1:]) if is_flat else 1
        is_one_based = (first == 1) & (last == expected)
        if field.is_padded:
            is_one_based[0] = first[0] == 1 and last[0] % row_size == 0
            expected[0] = -(-(last[0] + 1 - is_one_based[0]) // row_size) * row_size
        positions -= is_one_based
        for position in np.flatnonzero((positions >= expected).any(1))[:1]:
            raise UserError(
                f"{table.path} has the column {table.names[matches[position][1]]!r}, but the shape "
                f"of {field.name} is {shape}; rename it, or list the columns in {self._setting}."
            )
        if len(columns) < math.prod(expected):
            raise self._make_missing_element_error(table, field, columns, expected, is_one_based)
        grid = np.empty(expected, int)
        grid[tuple(positions.T)] = list(columns.values())
        grid = grid.reshape(-1, *shape[1:]) if field.is_padded else grid.reshape(shape)
        is_per_entity = field.is_padded and is_flat and len(grid) == 1 < shape[0]
        return Source(grid, is_per_entity=is_per_entity and not field.graph)

    def _find_column(self, table: TableFile, name: str, target: str) -> int:
        """Returns the index of the one column `name`, or raises a `UserError` naming `target`."""
        indices = _list_columns(table, name)
        if len(indices) > 1:
            raise self._make_duplicate_error(table, indices[0], indices[1], target)
        if not indices:
            raise UserError(
                f"{table.path} has no column {name!r}, which {self._setting} gives for {target}."
                f"{messages.format_suggestion(name, table.names) or ' ' + _describe_header(table)}"
            )
        return indices[0]

    def _make_duplicate_error(
        self, table: TableFile, first: int, second: int, target: str
    ) -> UserError:
        return UserError(
            f"{table.path} has two columns for {target}, {table.names[first]!r} and "
            f"{table.names[second]!r}; remove or rename one."
        )

    def _make_missing_field_error(self, table: TableFile, field: Field) -> UserError:
        bare_name = spec_checks.join_path(field.path)
        name = bare_name if bare_name in self._aliases[field.name] else field.name
        is_scalar = math.prod(field.shape) == 1
        expected = f"{name!r}" if is_scalar else f"'{name}{'_0' * len(field.shape)}' and so on"
        example = '"COLUMN"' if is_scalar else '["COLUMN", ...]'
        unused = [column for column in table.names if not self.is_known_name(column)]
        if field.is_padded and len(field.shape) == 2:
            example = '["COLUMN_{}_FEATURE", ...]'
        return UserError(
            f"{table.path} has no column for {field.name}, of shape {field.shape}; expected "
            f"{expected}.{messages.format_suggestion(name, unused)} {_describe_header(table)} "
            f"Rename them, or set {self._setting}='{{\"{name}\": {example}}}'."
        )

    def _make_missing_element_error(
        self,
        table: TableFile,
        field: Field,
        columns: Mapping[tuple[int, ...], int],
        shape: np.ndarray,
        offsets: np.ndarray,
    ) -> UserError:
        positions = (tuple((offsets + index).tolist()) for index in _iterate_indices(shape))
        missing = next(position for position in positions if position not in columns)
        hint = ""
        if not field.is_padded and len(field.shape) == 2 and field.root != "action":
            hint = " If absent rows are padding, name the field in entity_fields."
        return UserError(
            f"{table.path} has no column for element {list(missing)} of {field.name}, of shape "
            f"{field.shape}; it has {len(columns)} such as "
            f"{table.names[min(columns.values())]!r}. Add it, or list the columns in "
            f"{self._setting}.{hint}"
        )


def _collect_indices(sources: Iterable[Source]) -> set[int]:
    """Returns the index of every column that `sources` read."""
    return {int(index) for source in sources for index in source.indices.flat}


def _validate_mask_columns(
    table: TableFile, sources: Mapping[Field, Source], action: EntityAction
) -> None:
    """Raises a `UserError` if a mask has too few columns for the entities that `table` has."""
    counts = {
        field: len(source.indices)
        for field, source in sources.items()
        if field.root == "observation" and source.indices.ndim and not source.is_per_entity
    }
    entity_count = next((n for f, n in counts.items() if f.path == action.field_path), 0)
    for mask in (field for field in counts if field.is_mask and field.is_padded):
        if counts[mask] < (expected := min(mask.shape[0], action.option_count + entity_count)):
            raise UserError(
                f"{table.path} has {counts[mask]} columns for {mask.name}; expected {expected}: "
                f"{action.option_count} for the ordinary options, and then one for each entity."
            )


def _iterate_indices(shape: np.ndarray) -> Iterable[np.ndarray]:
    """Like `np.ndindex`, in constant memory."""
    return (np.array(np.unravel_index(index, shape)) for index in range(math.prod(shape)))


def _list_aliases(fields: Sequence[Field]) -> dict[str, list[str]]:
    """Returns the column names of each field and each of its ancestors, in order of precedence."""
    nodes = {(f.root, f.path[:length]) for f in fields for length in range(len(f.path) + 1)}
    bare_names = {
        (root, path): spec_checks.join_path(("next", *path) if root.startswith("next") else path)
        for root, path in nodes
        if path and isinstance(path[0], str)
    }
    reserved = [name for role in ("reward", "terminated", "truncated") for name in ROLE_NAMES[role]]
    counts = collections.Counter(map(make_key, [*bare_names.values(), *reserved, "action"]))
    aliases = {}
    for root, path in sorted(nodes, key=lambda node: (len(node[1]), str(node))):
        names = [spec_checks.join_path((name, *path)) for name in _ROOT_NAMES[root]]
        # The only field beside a mask also has the names of its root.
        if [f.path for f in fields if f.root == root and not f.is_mask] == [path] and path:
            names += _ROOT_NAMES[root]
        if (root, path) in bare_names and counts[make_key(bare_names[root, path])] == 1:
            names.append(bare_names[root, path])
        aliases[names[0]] = names
    return aliases


def _list_columns(table: TableFile, name: str) -> list[int]:
    """Returns the indices of the columns named `name`, or else of those with the same key."""
    key = make_key(name)
    return [index for index, column in enumerate(table.names) if column == name] or [
        index for index, column in enumerate(table.names) if key and make_key(column) == key
    ]


def _as_list(columns: str | list[str] | None) -> list[str]:
    return columns if isinstance(columns, list) else [columns] if columns else []


def _is_pattern(name: str) -> bool:
    """Whether `name` has a `*` wildcard or a `{}` index placeholder."""
    return "*" in name or bool(_PLACEHOLDER.search(name))


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """Returns a regex in which `*` matches any text, and each `{}` captures an index."""
    parts = [".*".join(map(re.escape, x.split("*"))) for x in _PLACEHOLDER.split(pattern.strip())]
    return re.compile(r"(\d{1,9})".join(parts), re.IGNORECASE)


def _describe_header(table: TableFile) -> str:
    """Returns a sentence that lists the first column names of `table`, for an error message."""
    names = [repr(name[:40]) for name in table.names[:_MAX_LISTED_COLUMNS]]
    remainder = len(table.names) - len(names)
    return f"Its columns are {', '.join(names)}{f' and {remainder} more' if remainder else ''}."
