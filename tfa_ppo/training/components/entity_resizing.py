"""Computes a policy's specs for other numbers of entities. Imports no TensorFlow.

Only the row counts of entity fields, the choice counts of entity actions and the shapes of action
masks change. All bounds stay those of training, since the networks may scale by them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tree

from tfa_ppo._core import action_masks, entities
from tfa_ppo._core.nests import Nest, Path
from tfa_ppo._env_runtime import entity_spaces
from tfa_ppo.errors import UserError
from tfa_ppo.specs import _serialization, array_spec
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.training.config import PPOConfig, groups

type Shapes = Mapping[Path, tuple[int, ...]]


class PolicySpecs(NamedTuple):
    """The array specs of one policy."""

    observation: Nest
    action: Nest

    @classmethod
    def from_json(cls, group: Mapping[str, Any]) -> "PolicySpecs":
        """Returns the specs in the description of a group."""
        return cls(*(_serialization.from_json(group[f"{name}_spec"]) for name in cls._fields))

    def to_json(self) -> dict[str, Any]:
        """Returns the entries of a group's description that hold these specs."""
        return {f"{name}_spec": _serialization.to_json(x) for name, x in self._asdict().items()}


class SpecResizer:
    """Resizes the specs of one policy. It is false if the policy has no entity field.

    Args:
        config: The policy's settings.
        specs: The specs that it was built for.

    Attributes:
        specs: `specs`, as array specs.
        layout: The entity fields and actions of `specs`.
    """

    def __init__(self, config: PPOConfig, specs: PolicySpecs) -> None:
        self._config = config
        self.specs = specs = PolicySpecs(*map(array_spec.as_array_spec, specs))
        self.layout = entities.resolve_layout(
            *specs, config.entity_fields, config.entity_actions, frame_stack=config.frame_stack
        )
        self._leaves: dict[Path, ArraySpec] = dict(tree.flatten_with_path(specs.observation))
        self._actions: dict[Path, BoundedArraySpec] = dict(tree.flatten_with_path(specs.action))
        self._entity_paths = [path for field in self.layout.fields for path in field.leaf_paths]
        self._mask_paths = list(filter(action_masks.is_mask_path, self._leaves))
        padded_paths = [field.path for field in self.layout.fields if field.space_type == "padded"]
        self._padded_paths = set(padded_paths)

    def __bool__(self) -> bool:
        return bool(self.layout.fields)

    def apply_limits(self, max_entities: int | None, max_edges: int | None) -> PolicySpecs:
        """Returns the specs with these row counts in every field. None keeps a count."""
        if max_entities and not max_edges:
            max_edges = entity_spaces.DEFAULT_EDGES_PER_NODE * max_entities
        row_counts = {
            path: (max_entities if path == field.path else max_edges) or self._count_rows(path)
            for field in self.layout.fields
            for path in field.leaf_paths
        }
        choice_counts = {
            action.action_path: action.option_count + row_counts[action.field_path]
            for action in (self.layout.actions if max_entities else ())
        }
        if choice_counts and self._config.mask_splitter is not None:
            raise UserError(
                "max_entities cannot resize the mask of a custom mask_splitter; put the mask under "
                f"the key {action_masks.KEY!r}, or use init_from in the larger environment."
            )
        return self._resize(row_counts, choice_counts, self._compute_mask_shapes(choice_counts))

    def match_environment(self, env_specs: PolicySpecs) -> PolicySpecs:
        """Returns the specs with the sizes of `env_specs`. Other differences remain."""
        leaves, actions = (
            dict(tree.flatten_with_path(array_spec.as_array_spec(spec))) for spec in env_specs
        )
        if not self or (list(leaves), list(actions)) != (list(self._leaves), list(self._actions)):
            return self.specs
        shapes = {path: leaf.shape for path, leaf in leaves.items()}
        row_counts = self._read_row_counts(shapes)
        entity_action_paths = {action.action_path for action in self.layout.actions}
        choice_counts = {
            head.path: head.size
            for head in action_masks.list_heads(env_specs.action)
            if head.path in entity_action_paths
        } | self._get_padded_choice_counts(row_counts)
        mask_paths = self._mask_paths
        if self._config.mask_splitter is not None:
            # Any vector may be the mask. If the networks read it, their weights will not fit.
            mask_paths = [path for path, leaf in self._leaves.items() if len(leaf.shape) == 1]
        return self._resize(row_counts, choice_counts, {path: shapes[path] for path in mask_paths})

    def match_observation(self, shapes: Shapes) -> PolicySpecs:
        """Returns the specs for an observation, or a batch, whose leaves have `shapes`.

        Its padded fields give the row counts. For a `Sequence` or `Graph`, whose row counts stay,
        its action mask gives the choice counts.
        """
        row_counts = self._read_row_counts(shapes)
        choice_counts = self._get_padded_choice_counts(row_counts)
        other_paths = {action.action_path for action in self.layout.actions} - set(choice_counts)
        mask_sizes = [(shapes.get(path) or (0,))[-1] for path in self._mask_paths]
        candidates = range(1, sum(mask_sizes) + 1) if other_paths else ()
        for counts in ({}, *(dict.fromkeys(other_paths, count) for count in candidates)):
            mask_shapes = self._compute_mask_shapes(choice_counts | counts)
            if [shape[-1] for shape in mask_shapes.values()] == mask_sizes:
                choice_counts |= counts
                break
        mask_shapes = self._compute_mask_shapes(choice_counts)
        if self._config.mask_splitter is not None and row_counts != self._read_row_counts({}):
            mask_shapes = {
                path: shapes[path][-1:]
                for path, leaf in self._leaves.items()
                if len(leaf.shape) == 1 and shapes.get(path)
            }
        return self._resize(row_counts, choice_counts, mask_shapes)

    def _count_rows(self, path: Path) -> int:
        return self._leaves[path].shape[-2]

    def _read_row_counts(self, shapes: Shapes) -> dict[Path, int]:
        """Returns each entity leaf's row count in `shapes`, or its own if that has none."""
        return {
            path: shapes[path][-2]
            if len(shapes.get(path, ())) > 1 and shapes[path][-2]
            else self._count_rows(path)
            for path in self._entity_paths
        }

    def _get_padded_choice_counts(self, row_counts: Mapping[Path, int]) -> dict[Path, int]:
        """Returns each action's option count plus its field's row count, for padded fields."""
        return {
            action.action_path: action.option_count + row_counts[action.field_path]
            for action in self.layout.actions
            if action.field_path in self._padded_paths
        }

    def _compute_mask_shapes(self, choice_counts: Mapping[Path, int]) -> Shapes:
        """Returns the shape of each mask leaf, if the entity actions have `choice_counts`."""
        shapes = {path: self._leaves[path].shape for path in self._mask_paths}
        heads = action_masks.list_heads(self.specs.action)
        growth = [choice_counts.get(head.path, head.size) - head.size for head in heads]
        if not any(growth):
            return shapes
        if len(shapes) == 1:
            return {path: (math.prod(shape) + sum(growth),) for path, shape in shapes.items()}
        dependency = action_masks.find_dependency(list(shapes.values()), self.specs.action)
        head_indices = list(range(len(heads)))
        if len(shapes) > len(heads):  # There is a leaf for each element of each head.
            head_indices = [i for i in head_indices for _ in range(math.prod(heads[i].spec.shape))]
        for (path, shape), index in zip(shapes.items(), head_indices, strict=False):
            new_shape = [*shape[:-1], shape[-1] + growth[index]]
            if dependency and index in dependency.children:
                new_shape[0] += growth[dependency.parent]
            shapes[path] = tuple(new_shape)
        return shapes

    def _resize(
        self, row_counts: Mapping[Path, int], choice_counts: Mapping[Path, int], mask_shapes: Shapes
    ) -> PolicySpecs:
        """Returns the specs with these sizes by path, and with matching edge link bounds."""
        leaves, actions = dict(self._leaves), dict(self._actions)
        for path, row_count in row_counts.items():
            *frames, _, feature_count = leaves[path].shape
            leaves[path] = _reshape_spec(leaves[path], (*frames, row_count, feature_count), -2)
        entity_spaces.check_padded_size([leaves[path] for path in row_counts])
        for field in self.layout.fields:
            if field.edge_links_path is not None:
                links = leaves[field.edge_links_path]
                leaves[field.edge_links_path] = BoundedArraySpec(
                    links.shape, links.dtype, 0, row_counts[field.path] - 1, links.name
                )
        for path, shape in mask_shapes.items():
            leaves[path] = _reshape_spec(leaves[path], shape, None)
        for path, count in choice_counts.items():
            spec = actions[path]
            maximum = int(spec.minimum) + count - 1
            if maximum > np.iinfo(spec.dtype).max:
                raise UserError(
                    f"An entity action of dtype {spec.dtype} cannot have {count} choices."
                )
            actions[path] = BoundedArraySpec((), spec.dtype, spec.minimum, maximum, spec.name)
        return PolicySpecs(
            tree.unflatten_as(self.specs.observation, list(leaves.values())),
            tree.unflatten_as(self.specs.action, list(actions.values())),
        )


def resize_description(
    config: PPOConfig, description: Mapping[str, Any], max_entities: int | None
) -> dict[str, Any]:
    """Returns a run's `description` with other row counts in each group's entity fields.

    Args:
        config: The run's settings, with the new `max_edges`.
        description: The run's description.
        max_entities: The new row count; None keeps each field's.

    Raises:
        UserError: If the run has no entity field.
    """
    resizers = {
        name: SpecResizer(
            groups.get_stored_group_config(config, description, name), PolicySpecs.from_json(group)
        )
        for name, group in description["groups"].items()
    }
    if not any(resizers.values()):
        raise UserError(
            "max_entities and max_edges need a run with entity_fields, or with a Sequence or Graph "
            "space, and this run has none; leave them out."
        )
    resized_groups = {
        name: group | resizers[name].apply_limits(max_entities, config.max_edges).to_json()
        for name, group in description["groups"].items()
    }
    return {**description, "groups": resized_groups}


def _reshape_spec(spec: ArraySpec, shape: tuple[int, ...], axis: int | None) -> ArraySpec:
    """Returns `spec` with `shape`, and with the widest bounds along `axis`; None is all axes."""
    if tuple(shape) == spec.shape:
        return spec
    if not array_spec.is_bounded(spec):
        return ArraySpec(shape, spec.dtype, spec.name)
    low, high = spec.minimum, spec.maximum
    if axis is None:
        low, high = low.min(), high.max()
    else:
        low = low.min(axis, keepdims=True) if low.ndim > 1 else low
        high = high.max(axis, keepdims=True) if high.ndim > 1 else high
    return BoundedArraySpec(shape, spec.dtype, low, high, spec.name)
