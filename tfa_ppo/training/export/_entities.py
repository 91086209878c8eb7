"""Describes the entity inputs of an exported model, and samples them for its check."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfa_ppo._core import spec_checks
from tfa_ppo._core.entities import EntityField
from tfa_ppo._core.nests import Path
from tfa_ppo._env_runtime.entity_padding import FeatureLayout
from tfa_ppo.specs.array_spec import is_bounded
from tfa_ppo.training.export._interface import Interface


def describe_entities(interface: Interface) -> dict[str, Any]:
    """Returns the manifest entries with each entity field's limit and layout, if there are any."""
    layout = interface.entity_layout
    if not layout.fields:
        return {}
    input_names = {path: name for name, (path, _) in interface.critic_observations.items()}
    output_names = {path: name for name, (path, _) in interface.actions.items()}

    def describe_rows(field: EntityField, path: Path, limit_name: str) -> dict[str, Any]:
        spec = interface.critic_observations[input_names[path]][1]
        rows = {"input": input_names[path], limit_name: spec.shape[-2], "padding": "zero rows"}
        if field.space_type == "padded":
            return rows
        return rows | {"columns": _describe_columns(FeatureLayout.parse_spec_name(spec.name))}

    fields: dict[str, dict[str, Any]] = {}
    for field in layout.fields:
        fields[field.name] = {"space": field.space_type}
        fields[field.name] |= describe_rows(field, field.path, "max_entities")
        if field.edges_path is not None and field.edge_links_path is not None:
            edges = describe_rows(field, field.edges_path, "max_edges")
            fields[field.name]["edges"] = edges | {"links": input_names[field.edge_links_path]}
    field_names = {field.path: field.name for field in layout.fields}
    actions = {
        output_names[action.action_path]: {
            "field": field_names[action.field_path],
            "first_entity_choice": action.option_count
            + int(interface.actions[output_names[action.action_path]][1].minimum),
        }
        for action in layout.actions
    }
    return {"entity_fields": fields, "entity_actions": actions}


def _describe_columns(features: FeatureLayout) -> list[dict[str, Any]]:
    """Returns the half-open column range and the encoding of each leaf of `features`."""
    columns: list[dict[str, Any]] = [{"start": 0, "stop": 1, "encoding": "presence"}]
    for path, spec, start, stop, _ in features.get_columns():
        column = {"start": start, "stop": stop, "encoding": "value"}
        if is_bounded(spec):
            column |= {"encoding": "one_hot", "minimum": spec.minimum.tolist()}
        columns.append(column | {"feature": spec_checks.join_path(path)})
    return columns


def pad_samples(
    interface: Interface, inputs: Mapping[str, np.ndarray], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Returns random `inputs` in which each set has from 0 to its maximum number of entities.

    Args:
        interface: The serving functions.
        inputs: A batch of samples within the bounds of each observation input, by name.
        rng: Samples the entity counts and the edges.
    """
    arrays = {name: np.array(array) for name, array in inputs.items()}
    by_path = {path: arrays[name] for name, (path, _) in interface.observations.items()}

    def keep_rows(field: EntityField, array: np.ndarray, counts: np.ndarray) -> np.ndarray:
        presence = np.arange(array.shape[-2]) < counts[:, None]
        if field.space_type != "padded":
            array[..., 0] = 1
        np.moveaxis(array, -2, 1)[~presence] = 0  # A view, with any frames after the rows.
        return presence

    for field in interface.entity_layout.fields:
        if field.path not in by_path:  # Only the critic reads it.
            continue
        rows = by_path[field.path]
        counts = rng.integers(rows.shape[-2], size=len(rows), endpoint=True)
        counts[0] = rows.shape[-2]
        keep_rows(field, rows, counts)
        if field.edges_path is not None and field.edge_links_path is not None:
            edges, links = by_path[field.edges_path], by_path[field.edge_links_path]
            edge_counts = rng.integers(edges.shape[1], size=len(edges), endpoint=True)
            presence = keep_rows(field, edges, edge_counts * (counts > 0))
            node_indices = rng.integers(np.maximum(counts, 1)[:, None, None], size=links.shape)
            links[:] = node_indices * presence[..., None]
    return arrays
