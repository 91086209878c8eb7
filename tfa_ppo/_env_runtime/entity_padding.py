"""Converts `Sequence` and `Graph` observations to padded arrays, and back.

The name of each padded spec is `PATH[FEATURES]:SUFFIX`, where `FEATURES` is the JSON of a
`FeatureLayout`. A stored run therefore converts observations without its environment.
"""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
import tree
from gymnasium.spaces import GraphInstance

from tfa_ppo._core import entities, nests, spec_checks
from tfa_ppo._core.nests import Layout, Nest, Path, ValueNest
from tfa_ppo._env_runtime.spec_validator import SpecValidator, format_value
from tfa_ppo.errors import UserError
from tfa_ppo.specs import _serialization
from tfa_ppo.specs.array_spec import ArraySpec, is_bounded

EDGES_SUFFIX = ":edges"
_LAYOUT_START = '[{"stacked":'


class FeatureColumns(NamedTuple):
    """The columns of one leaf of an entity's features.

    Attributes:
        path: The leaf's path in the feature space.
        spec: Its spec. It is bounded only if the leaf is one-hot encoded.
        start: The index of its first column.
        stop: The index after its last column.
        offsets: For a one-hot leaf, each element's column minus its value; otherwise None.
    """

    path: Path
    spec: ArraySpec
    start: int
    stop: int
    offsets: np.ndarray | None


class FeatureLayout(NamedTuple):
    """The features of one entity.

    Attributes:
        spec: A nest of array specs. Its bounded leaves are one-hot encoded.
        stacked: Whether a set is one nest of `[count, ...]` arrays, instead of a tuple of nests.
    """

    spec: Nest
    stacked: bool

    def format_spec_name(self, name: str, suffix: str) -> str:
        """Returns the name of the padded spec of the field `name`, which ends in `suffix`."""
        value = {"stacked": self.stacked, "features": _serialization.to_json(self.spec)}
        return f"{name}[{json.dumps(value, separators=(',', ':'))}]{suffix}"

    @classmethod
    def parse_spec_name(cls, name: str) -> Self:
        """Returns the layout in `name`, a result of `format_spec_name`."""
        [value] = json.loads(name[name.rindex(_LAYOUT_START) : name.rindex(":")])
        return cls(_serialization.from_json(value["features"]), value["stacked"])

    def get_columns(self) -> list[FeatureColumns]:
        """Returns the columns of each leaf. Column 0 marks the rows that are present."""
        columns, start = [], 1
        for path, spec in tree.flatten_with_path(self.spec):
            width, offsets = math.prod(spec.shape), None
            if is_bounded(spec):
                low, high = (
                    np.broadcast_to(bound, spec.shape).ravel().astype(np.int64)
                    for bound in (spec.minimum, spec.maximum)
                )
                counts = high - low + 1
                width, offsets = int(counts.sum()), start + np.cumsum(counts) - counts - low
            columns.append(FeatureColumns(path, spec, start, start + width, offsets))
            start += width
        return columns


class _SetPadder:
    """Pads one set of entities, nodes or edges.

    Args:
        spec: The padded spec.
        name: The field's name in error messages.
        noun: What error messages call its elements.
        setting: The setting that limits their number.
    """

    def __init__(self, spec: ArraySpec, name: str, noun: str, setting: str) -> None:
        self._shape, self._dtype = tuple(spec.shape), spec.dtype
        self._name, self._noun, self._setting = name, noun, setting
        self.features = features = FeatureLayout.parse_spec_name(str(spec.name))
        self.columns = features.get_columns()
        self._layout, self._validator = Layout(features.spec), SpecValidator(features.spec, name)

    def read_features(self, value: Nest) -> tuple[int, Nest]:
        """Returns the element count of `value`, and its validated `[count, ...]` features."""
        try:
            if self.features.stacked:
                count = len(self._layout.flatten(value)[0])
            elif isinstance(value, tuple | list | np.ndarray):
                count = len(value)
            else:
                raise TypeError
        except nests.STRUCTURE_ERRORS:
            container = "stacked arrays" if self.features.stacked else "a tuple"
            raise UserError(
                f"{self._name} is {format_value(value)}, but its space requires {container} "
                f"of {self._noun}"
            ) from None
        if not count:
            return 0, None
        if self.features.stacked:
            return count, self._validator.convert(value, (count,))
        return count, self._validator.stack(value)

    def pad(self, value: object) -> np.ndarray:
        """Validates the set `value`, and returns its zero-padded array of encoded features."""
        return self.fill_rows(*self.read_features(value))

    def fill_rows(self, count: int, features: Nest) -> np.ndarray:
        """Returns the padded array of a result of `read_features`."""
        if count > self._shape[0]:
            raise UserError(
                f"{self._name} has {count} {self._noun}, but {self._setting} is {self._shape[0]}; "
                f"set --{self._setting}={count} or more"
            )
        padded = np.zeros(self._shape, self._dtype)
        if not count:
            return padded
        padded[:count, 0] = 1
        for columns, leaf in zip(self.columns, self._layout.flatten(features), strict=True):
            if columns.offsets is None:
                padded[:count, columns.start : columns.stop] = leaf.reshape(count, -1)
            else:
                self._validate_categories(columns, leaf)
                padded[np.arange(count)[:, None], leaf.reshape(count, -1) + columns.offsets] = 1
        return padded

    def unpad(self, padded: np.ndarray) -> Nest:
        """Decodes the present rows of `padded`, as stacked arrays or a tuple of entities."""
        rows, leaves = padded[padded[:, 0] != 0], []
        for _, spec, start, stop, offsets in self.columns:
            values = rows[:, start:stop]
            if offsets is not None:
                values = start + np.nonzero(values)[1].reshape(-1, len(offsets)) - offsets
            leaves.append(values.reshape(len(rows), *spec.shape).astype(spec.dtype))
        features = self._layout.pack(leaves)
        return features if self.features.stacked else tuple(self._layout.split(features))

    def _validate_categories(self, columns: FeatureColumns, leaf: np.ndarray) -> None:
        """Raises `UserError` if a value of `leaf` is outside the bounds of `columns.spec`."""
        assert is_bounded(columns.spec)
        low, high = columns.spec.minimum, columns.spec.maximum
        if np.count_nonzero(outside_mask := (leaf < low) | (leaf > high)):
            raise UserError(
                f"{spec_checks.join_path((self._name, *columns.path))} holds "
                f"{leaf[outside_mask][0]}, outside its bounds [{low}, {high}]"
            )


class _GraphPadder:
    """Pads a `GraphInstance` to the dict `spec`. Error messages call it `name`."""

    def __init__(self, spec: Mapping[str, ArraySpec], name: str) -> None:
        self._name, self._links_shape = name, tuple(spec["edge_links"].shape)
        self._nodes = _SetPadder(spec["nodes"], f"{name}/nodes", "nodes", "max_entities")
        self._edges = _SetPadder(spec["edges"], f"{name}/edges", "edges", "max_edges")

    def read_features(self, graph: GraphInstance) -> tuple[int, Nest]:
        """Returns the node count of `graph`, and the validated features of its nodes."""
        if not isinstance(graph, GraphInstance):
            raise UserError(
                f"{self._name} is a {type(graph).__name__}, but its space requires a "
                "gymnasium.spaces.GraphInstance"
            )
        return self._nodes.read_features(graph.nodes)

    def pad(self, graph: GraphInstance) -> dict[str, np.ndarray]:
        """Validates `graph`, and returns its zero-padded `nodes`, `edges` and `edge_links`."""
        node_count, node_features = self.read_features(graph)
        nodes = self._nodes.fill_rows(node_count, node_features)
        links = self._validate_links(graph.edge_links, node_count)
        edge_count = len(links)
        edge_features: Nest = ()
        if self._edges.columns:
            edge_count, edge_features = (
                (0, None) if graph.edges is None else self._edges.read_features(graph.edges)
            )
        elif graph.edges is not None and np.asarray(graph.edges, object).size:
            raise UserError(f"{self._name}/edges holds features, but its edge_space is None")
        if edge_count != len(links):
            raise UserError(
                f"{self._name} has features for {edge_count} edges, but {len(links)} edge_links"
            )
        edges = self._edges.fill_rows(edge_count, edge_features)
        padded_links = np.zeros(self._links_shape, np.int32)
        padded_links[:edge_count] = links
        return {"nodes": nodes, "edges": edges, "edge_links": padded_links}

    def unpad(self, padded: Mapping[str, np.ndarray]) -> GraphInstance:
        nodes = self._nodes.unpad(padded["nodes"])
        links = padded["edge_links"][padded["edges"][:, 0] != 0]
        if self._edges.columns:
            return GraphInstance(nodes, self._edges.unpad(padded["edges"]), links)
        return GraphInstance(nodes, None, links if len(links) else None)

    def _validate_links(self, value: object, node_count: int) -> np.ndarray:
        """Returns `value` as `[edge_count, 2]` indices below `node_count`, or raises."""
        try:
            links = np.asarray(() if value is None else value)
        except ValueError:
            raise UserError(f"{self._name}/edge_links is ragged") from None
        if not links.size:
            return links.reshape(0, 2)
        if links.shape[1:] != (2,) or links.dtype.kind not in "iu":
            raise UserError(
                f"{self._name}/edge_links has shape {links.shape} and dtype {links.dtype}; it "
                "requires integers of shape (edge_count, 2)"
            )
        for index in (links.argmin(), links.argmax()):
            if not 0 <= links.item(index) < node_count:
                raise UserError(
                    f"{self._name}/edge_links[{index // 2}] holds the node index "
                    f"{links.item(index)}, but the graph has {node_count} nodes"
                )
        return links


type _FieldPadder = _SetPadder | _GraphPadder


class EntityPadder:
    """Converts the `Sequence` and `Graph` fields of an observation, and passes the others through.

    It is false if `spec` has no such field.

    Args:
        spec: The array specs of a padded observation.
        name: The observation's name in error messages.
    """

    def __init__(self, spec: Nest, name: str = "observation") -> None:
        self._padders = list(_create_padders(spec, (), name))

    def __bool__(self) -> bool:
        return bool(self._padders)

    def pad(self, observation: ValueNest) -> Nest:
        """Returns one observation of the environment in the structure of the spec."""
        for path, padder in self._padders:
            observation = _map_field(padder.pad, observation, path)
        return observation

    def pad_batch(self, observations: ValueNest) -> Nest:
        """Like `pad` for a vector environment, in which each such field is a tuple of values."""
        for path, padder in self._padders:
            observations = _map_field(functools.partial(_pad_each, padder), observations, path)
        return observations

    def unpad(self, observation: ValueNest) -> Nest:
        """Returns the environment's own form of one padded `observation`."""
        for path, padder in self._padders:
            observation = _map_field(padder.unpad, observation, path)
        return observation

    def is_batch(self, observation: ValueNest) -> bool:
        """Whether `observation` is an input of `pad_batch`, and not of `pad`."""
        path, padder = self._padders[0]
        try:
            value = functools.reduce(lambda nest, key: nest[key], path, observation)
            if not _is_readable(padder, value):
                return isinstance(value, tuple | list) and _is_readable(padder, value[0])
        except nests.STRUCTURE_ERRORS:
            pass
        return False


def has_name_suffix(spec: Nest, suffix: str) -> bool:
    """Whether `spec` is one spec, whose name has a feature layout and ends in `suffix`."""
    name = getattr(spec, "name", None)
    return isinstance(name, str) and name.endswith(suffix) and _LAYOUT_START in name


def _create_padders(spec: Nest, path: Path, name: str) -> Iterator[tuple[Path, _FieldPadder]]:
    """Yields the path and padder of each field under `spec`, which is at `path` of `name`."""
    field_name = spec_checks.join_path((name, *path))
    if has_name_suffix(spec, entities.SEQUENCE_SUFFIX):
        yield path, _SetPadder(spec, field_name, "entities", "max_entities")
    elif isinstance(spec, Mapping) and has_name_suffix(spec.get("nodes"), entities.GRAPH_SUFFIX):
        yield path, _GraphPadder(spec, field_name)
    elif isinstance(spec, Mapping | tuple | list):
        for key in spec if isinstance(spec, Mapping) else range(len(spec)):
            yield from _create_padders(spec[key], (*path, key), name)


def _map_field(function: Callable[[Nest], Nest], nest: object, path: Path) -> Nest:
    """Returns a shallow copy of `nest` with `function` applied at `path`.

    A nest without that path is returned unchanged, for `SpecValidator` to describe.
    """
    if not path:
        return function(nest)
    key = path[0]
    if isinstance(nest, Mapping) and key in nest:
        return {**nest, key: _map_field(function, nest[key], path[1:])}
    if isinstance(nest, tuple | list) and isinstance(key, int) and key < len(nest):
        return (*nest[:key], _map_field(function, nest[key], path[1:]), *nest[key + 1 :])
    return nest


def _pad_each(padder: _FieldPadder, values: ValueNest) -> Nest:
    """Pads each environment's entry of `values`, and stacks the results into a batch."""
    if not isinstance(values, tuple | list | np.ndarray) or not len(values):
        raise UserError(
            f"a Sequence or Graph field of a batch is {format_value(values)}; give a tuple with "
            "one value for each environment"
        )
    padded = [padder.pad(value) for value in values]
    return Layout(padded[0]).stack(padded)


def _is_readable(padder: _FieldPadder, value: Nest) -> bool:
    """Whether `value` is one valid set or graph for `padder`."""
    try:
        padder.read_features(value)
    except UserError:
        return False
    return True
