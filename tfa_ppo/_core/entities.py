"""Describes the observation fields that hold sets of entities, and the actions that select one.

Every set is a numeric field of shape `[row_count, feature_count]`, in which an all-zero row is
padding. A `Sequence` or `Graph` space gets a first feature that is 1 for each entity, so that an
entity whose own features are all zero is not padding. A frame stack adds a leading axis to a padded
field. This module imports no TensorFlow.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import tree

from tfa_ppo._core import action_masks, messages, spec_checks
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.spec_checks import Spec
from tfa_ppo.errors import UserError

# The suffixes of the spec names of a converted `Sequence`, and of the nodes of a converted `Graph`.
SEQUENCE_SUFFIX, GRAPH_SUFFIX = ":sequence", ":graph"

type FieldPath = tuple[str | int, ...]  # As `tree.flatten_with_path` returns it.


@dataclasses.dataclass(frozen=True)
class EntityField:
    """One set of entities in an observation.

    Attributes:
        path: The leaf with one row for each entity. For a graph, these are its nodes.
        space_type: Whether the environment pads the rows itself, or uses a Gymnasium space.
        edges_path: For a graph, the leaf with one row for each edge, padded in the same way.
        edge_links_path: For a graph, the int32 `[edge_count, 2]` leaf with the row indices of each
            edge's source and target.
    """

    path: FieldPath
    space_type: Literal["padded", "sequence", "graph"] = "padded"
    edges_path: FieldPath | None = None
    edge_links_path: FieldPath | None = None

    @property
    def name(self) -> str:
        """The name of the field in settings and messages."""
        path = self.path[:-1] if self.space_type == "graph" else self.path
        return spec_checks.join_path(path) or "observation"

    @property
    def feature_paths(self) -> tuple[FieldPath, ...]:
        """The leaves whose rows are features, and in which an all-zero row is padding."""
        return (self.path,) if self.edges_path is None else (self.path, self.edges_path)

    @property
    def leaf_paths(self) -> tuple[FieldPath, ...]:
        """All the leaves of the field."""
        links = () if self.edge_links_path is None else (self.edge_links_path,)
        return (*self.feature_paths, *links)


@dataclasses.dataclass(frozen=True)
class EntityAction:
    """A discrete action whose choice `option_count + i` selects row `i` of an entity field.

    Choices count from the minimum of the action's spec. For a `Sequence` or `Graph`, the numbers of
    choices and of rows may differ: a choice without a row is masked, and a row without a choice is
    observed but cannot be selected.

    Attributes:
        action_path: The leaf of the action spec.
        field_path: The `EntityField.path` of the set.
        option_count: The number of leading choices that select no entity.
    """

    action_path: FieldPath
    field_path: FieldPath
    option_count: int = 0


@dataclasses.dataclass(frozen=True)
class EntityLayout:
    """The entity fields and entity actions of a policy. It does not depend on any row count."""

    fields: tuple[EntityField, ...] = ()
    actions: tuple[EntityAction, ...] = ()


def resolve_layout(
    observation_spec: Nest,
    action_spec: Nest,
    entity_fields: Sequence[str] = (),
    entity_actions: Sequence[str] = (),
    *,
    frame_stack: int | None = None,
) -> EntityLayout:
    """Returns the entity fields, in leaf order, and the entity actions, in the order given.

    Args:
        observation_spec: The observation specs. Converted `Sequence` and `Graph` spaces are entity
            fields without being named.
        action_spec: The action specs.
        entity_fields: The names of padded fields. Nested keys are joined by `/`, and an observation
            that is one field is named `observation`.
        entity_actions: `ACTION:FIELD` for each action that selects an entity. An action spec that
            is one leaf is named `action`.
        frame_stack: The number of frames in `observation_spec`. With None, a field with three
            dimensions is assumed to be a frame stack.

    Raises:
        UserError: If a name is unknown, or its spec cannot hold or select entities.
    """
    specs = dict(tree.flatten_with_path(observation_spec))
    candidates = _list_candidate_fields(specs)
    fields = {field for field in candidates.values() if field.space_type != "padded"}
    # A mask from `info`, or a global state, nests the user's space under the key `observation`.
    aliases = {name.removeprefix("observation/"): field for name, field in candidates.items()}
    aliases |= candidates
    for name in entity_fields:
        fields.add(_get_named(aliases, name, "entity_fields", "observation field"))
    pairs = [_split_entity_action(text) for text in entity_actions]
    for _, name in pairs:
        fields.add(_get_named(aliases, name, "entity_actions", "observation field"))
    ordered_fields = tuple(field for field in candidates.values() if field in fields)
    for field in ordered_fields:
        _validate_field(field, specs[field.path], frame_stack)

    action_leaves = {
        spec_checks.join_path(path) or "action": (path, spec)
        for path, spec in tree.flatten_with_path(action_spec)
    }
    actions: dict[str, EntityAction] = {}
    for action_name, field_name in pairs:
        path, spec = _get_named(action_leaves, action_name, "entity_actions", "action")
        if action_name in actions:
            raise UserError(f"entity_actions names the action {action_name!r} twice; list it once.")
        field = aliases[field_name]
        option_count = _count_options(action_name, spec, field, specs[field.path].shape[-2])
        actions[action_name] = EntityAction(path, field.path, option_count)
    return EntityLayout(ordered_fields, tuple(actions.values()))


def _list_candidate_fields(specs: Mapping[FieldPath, Spec]) -> dict[str, EntityField]:
    """Returns each converted space, and each other leaf but masks as a padded field, by name."""
    fields = []
    for path, spec in specs.items():
        spec_name = spec.name or ""
        if spec_name.endswith(GRAPH_SUFFIX):
            parent = path[:-1]
            fields.append(EntityField(path, "graph", (*parent, "edges"), (*parent, "edge_links")))
        elif spec_name.endswith(SEQUENCE_SUFFIX):
            fields.append(EntityField(path, "sequence"))
        elif not action_masks.is_mask_path(path):
            fields.append(EntityField(path))
    edge_paths = {path for field in fields for path in field.leaf_paths[1:]}
    return {field.name: field for field in fields if field.path not in edge_paths}


def _get_named[T](candidates: Mapping[str, T], name: str, setting: str, description: str) -> T:
    """Returns `candidates[name]`, or raises an error that names `setting` and the valid names."""
    if name not in candidates:
        raise UserError(
            f"{setting} names {name!r}, which is not an {description}; choose from "
            f"{', '.join(candidates)}.{messages.format_suggestion(name, candidates)}"
        )
    return candidates[name]


def _split_entity_action(text: str) -> tuple[str, str]:
    """Splits `ACTION:FIELD` into its two names, or raises `UserError` if one is empty."""
    action_name, _, field_name = (name.strip() for name in text.partition(":"))
    if not action_name or not field_name:
        raise UserError(
            f"entity_actions has {text!r}; expected ACTION:FIELD, such as product:products, or "
            "action:observation if neither space is a Dict or Tuple."
        )
    return action_name, field_name


def _validate_field(field: EntityField, spec: Spec, frame_stack: int | None) -> None:
    """Raises a `UserError` unless `spec` is numeric `[rows, features]`, or a frame stack of it."""
    shape, dtype = tuple(spec.shape), spec_checks.to_numpy_dtype(spec.dtype)
    is_stacked = len(shape) == 3 if frame_stack is None else frame_stack > 1
    if is_stacked and field.space_type != "padded":
        raise UserError(
            f"frame_stack cannot stack the {field.space_type.title()} space {field.name!r}, whose "
            "entities may change their index at each step; use memory=lstm, or a padded field in "
            "entity_fields."
        )
    if is_stacked and dtype == np.uint8:
        raise UserError(
            f"frame_stack stacks the uint8 field {field.name!r} as an image, so it cannot be in "
            "entity_fields or entity_actions; give it another dtype."
        )
    if len(shape) != 2 + is_stacked or not all(shape) or not spec_checks.is_numeric(dtype):
        raise UserError(
            f"The entity field {field.name!r} is {dtype} with shape {shape}"
            f"{' after frame_stack' if is_stacked else ''}; entity_fields and entity_actions need "
            "numbers of shape [N, F], with one row of F features for each entity."
        )


def _count_options(action_name: str, spec: Spec, field: EntityField, row_count: int) -> int:
    """Returns the number of leading choices of the action `spec` that select no row of `field`."""
    dtype, shape = spec_checks.to_numpy_dtype(spec.dtype), tuple(spec.shape)
    if dtype.kind not in "iu" or shape or not hasattr(spec, "maximum"):
        raise UserError(
            f"entity_actions names the action {action_name!r}, which is {dtype} with shape "
            f"{shape}; an entity action must be a Discrete space, alone or in a Dict or Tuple."
        )
    if field.space_type != "padded":
        return 0
    choice_count = int(spec.maximum) - int(spec.minimum) + 1  # type: ignore[attr-defined]
    if choice_count < row_count:
        raise UserError(
            f"entity_actions names the action {action_name!r}, which has {choice_count} choices, "
            f"but {field.name!r} has {row_count} rows; it needs one choice for each row, after any "
            "other options."
        )
    return choice_count - row_count
