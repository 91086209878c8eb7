"""Converts observation spaces that contain a `Sequence` or `Graph` to padded specs."""

import numpy as np
import tree
from gymnasium import spaces

from tfa_ppo._core import entities, memory_limit
from tfa_ppo._core.nests import Nest, Path
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime import gym_spaces
from tfa_ppo._env_runtime.adapter_options import AdapterOptions, EntityOptions
from tfa_ppo._env_runtime.entity_padding import EDGES_SUFFIX, FeatureLayout
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec

DEFAULT_MAX_ENTITIES = 32
DEFAULT_EDGES_PER_NODE = 8
_MAX_ONE_HOT_SIZE = 64  # A discrete feature with more values is one column, like a number.
_MIN_BATCH_SIZE = 64  # Collection and the export check each hold about this many observations.
_MAX_FLOAT32_INTEGER = 2**24


def convert_observation_space(
    space: spaces.Space, action_spec: SpecNest, options: AdapterOptions, name: str = "observation"
) -> Nest:
    """Returns the specs of `space`, with padded leaves for each `Sequence` and `Graph`.

    Args:
        space: An observation space.
        action_spec: The agent's action specs, whose entity actions set the default row counts.
        options: Its `keep_float64` and `entities` apply.
        name: The root of the path that names each spec.
    """

    def convert(subspace: spaces.Space, path: Path) -> Nest:
        field_name = "/".join(map(str, (name, *path)))
        if isinstance(subspace, spaces.Dict) and len(subspace):
            return {key: convert(child, (*path, key)) for key, child in subspace.spaces.items()}
        if isinstance(subspace, spaces.Tuple) and len(subspace):
            return tuple(convert(child, (*path, i)) for i, child in enumerate(subspace.spaces))
        if isinstance(subspace, spaces.Sequence | spaces.Graph):
            row_count = _get_row_count(path, action_spec, options.entities)
            spec = _convert_entity_space(subspace, field_name, row_count, options)
            check_padded_size(spec)
            return spec
        return gym_spaces.convert_space_to_spec(
            subspace, field_name, keep_float64=options.keep_float64
        )

    return convert(space, ())


def check_padded_size(spec: SpecNest) -> None:
    """Raises `UserError` if a small batch of the padded `spec` would not fit in memory."""
    memory_limit.check_memory(
        _MIN_BATCH_SIZE * memory_limit.get_spec_bytes(spec),
        f"A batch of {_MIN_BATCH_SIZE} padded observations",
        "lower max_entities or max_edges.",
    )


def _get_row_count(path: Path, action_spec: SpecNest, options: EntityOptions) -> int:
    """Returns `max_entities` for the field at `path`, or else its default."""
    if options.max_entities:
        return options.max_entities
    # An action mask or a global state may nest the observation under the key "observation".
    field_names = {
        "/".join(map(str, (*prefix, *path))) or "observation"
        for prefix in ((), ("observation",), ("observation", "observation"))
    }
    choice_counts = [
        int(spec.maximum) - int(spec.minimum) + 1
        for action_path, spec in tree.flatten_with_path(action_spec)
        if spec.dtype.kind != "f" and not spec.shape
        for field_name in field_names
        if f"{'/'.join(map(str, action_path)) or 'action'}:{field_name}" in options.entity_actions
    ]
    return max(choice_counts, default=DEFAULT_MAX_ENTITIES)


def _convert_entity_space(
    space: spaces.Sequence | spaces.Graph, name: str, row_count: int, options: AdapterOptions
) -> Nest:
    """Returns the padded specs of `space`, which has at most `row_count` entities or nodes."""

    def create_spec(
        features: spaces.Space | None, stacked: bool, path: str, suffix: str, size: int
    ) -> BoundedArraySpec:
        layout = FeatureLayout(
            () if features is None else _describe_features(features, path), stacked
        )
        low, high, needs_float64 = _get_column_bounds(layout, features, path)
        dtype = np.float64 if needs_float64 and options.keep_float64 else np.float32
        limit = np.finfo(dtype).max
        low, high = (np.clip(bound, -limit, limit) for bound in (low, high))
        spec_name = layout.format_spec_name(path, suffix)
        return BoundedArraySpec((size, len(low)), dtype, low, high, spec_name)

    if isinstance(space, spaces.Sequence):
        return create_spec(
            space.feature_space, space.stack, name, entities.SEQUENCE_SUFFIX, row_count
        )
    edge_count = options.entities.max_edges or DEFAULT_EDGES_PER_NODE * row_count
    return {
        "nodes": create_spec(
            space.node_space, True, f"{name}/nodes", entities.GRAPH_SUFFIX, row_count
        ),
        "edges": create_spec(space.edge_space, True, f"{name}/edges", EDGES_SUFFIX, edge_count),
        "edge_links": BoundedArraySpec(
            (edge_count, 2), np.int32, 0, min(row_count, 2**31) - 1, f"{name}/edge_links"
        ),
    }


def _describe_features(space: spaces.Space, name: str) -> Nest:
    """Returns the `FeatureLayout.spec` of the feature space `space`, whose path is `name`."""
    if isinstance(space, spaces.Dict):
        return {k: _describe_features(child, f"{name}/{k}") for k, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_describe_features(child, f"{name}/{i}") for i, child in enumerate(space))
    if isinstance(space, spaces.Sequence | spaces.Graph):
        raise UserError(
            f"{name} is a {type(space).__name__} space inside a Sequence or Graph, which is not "
            "supported; give each entity features of a fixed shape"
        )
    spec = gym_spaces.convert_space_to_spec(space, name, keep_float64=True)
    is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    if is_discrete and np.all(spec.maximum.astype(float) - spec.minimum < _MAX_ONE_HOT_SIZE):
        return BoundedArraySpec(spec.shape, spec.dtype, spec.minimum, spec.maximum)
    return ArraySpec(spec.shape, spec.dtype)


def _get_column_bounds(
    layout: FeatureLayout, features: spaces.Space | None, name: str
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns each column's minimum and maximum, and whether float32 would round any value.

    The bounds include 0, the value of padding.
    """
    specs = (
        ()
        if features is None
        else gym_spaces.convert_space_to_spec(features, name, keep_float64=True)
    )
    lows, highs, needs_float64 = [np.zeros(1)], [np.ones(1)], False
    for columns, spec in zip(layout.get_columns(), tree.flatten(specs), strict=True):
        low, high = np.zeros(columns.stop - columns.start), np.ones(columns.stop - columns.start)
        if columns.offsets is None:
            low = np.minimum(low, np.broadcast_to(spec.minimum, spec.shape).ravel())
            high = np.maximum(0.0, np.broadcast_to(spec.maximum, spec.shape).ravel(), dtype=float)
            is_wide = np.any(np.maximum(-low, high) > _MAX_FLOAT32_INTEGER)
            needs_float64 |= spec.dtype == np.float64 or (spec.dtype.kind != "f" and bool(is_wide))
        lows.append(low)
        highs.append(high)
    return np.concatenate(lows), np.concatenate(highs), needs_float64
