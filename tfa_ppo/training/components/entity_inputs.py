"""Follows entity fields from the observation to the networks' input."""

import copy
import dataclasses

import tensorflow as tf
import tree

from tfa_ppo._core.entities import EntityField, EntityLayout, FieldPath
from tfa_ppo._core.nests import Nest
from tfa_ppo.errors import UserError
from tfa_ppo.networks._default.field_encoding import Encoding


def convert_specs(specs: Nest, layout: EntityLayout, encoding: Encoding) -> Nest:
    """Returns `specs` with a new spec object for each leaf of an entity field.

    Features that `encoding` standardizes become unbounded float32.

    Args:
        specs: The observation specs.
        layout: The entity fields, with paths in `specs`.
        encoding: Says which of them the normalizer standardizes.
    """
    if not layout.fields:
        return specs
    feature_paths = {path for field in layout.fields for path in field.feature_paths}
    leaf_paths = {path for field in layout.fields for path in field.leaf_paths}

    def convert_spec(path: FieldPath, spec: tf.TensorSpec) -> tf.TensorSpec:
        if path in feature_paths and encoding.should_standardize_entities(spec):
            return tf.TensorSpec(spec.shape, tf.float32, spec.name)
        return copy.copy(spec) if path in leaf_paths else spec

    return tree.map_structure_with_path(convert_spec, specs)


def relocate_layout(layout: EntityLayout, specs: Nest, unmasked_specs: Nest) -> EntityLayout:
    """Returns `layout` with the paths that its leaves have after the mask splitter.

    Args:
        layout: The entity fields and actions, with paths in `specs`.
        specs: A result of `convert_specs`, so that identity distinguishes its entity leaves.
        unmasked_specs: The splitter's output specs. A leaf that it returns unchanged is the same
            object as in `specs`.

    Raises:
        UserError: If the splitter changes or drops an entity field.
    """
    specs_by_path = dict(tree.flatten_with_path(specs))
    paths_by_id = {id(spec): path for path, spec in tree.flatten_with_path(unmasked_specs)}

    def relocate_field(field: EntityField) -> EntityField:
        spec_ids = [id(specs_by_path[path]) for path in field.leaf_paths]
        if not all(spec_id in paths_by_id for spec_id in spec_ids):
            raise UserError(
                f"mask_splitter changes or drops the entity field {field.name!r}; return it "
                "unchanged, as entity_fields, entity_actions and Sequence and Graph spaces require."
            )
        path, *edge_paths = (paths_by_id[spec_id] for spec_id in spec_ids)
        return EntityField(path, field.space_type, *edge_paths)

    fields = {field.path: relocate_field(field) for field in layout.fields}
    actions = (
        dataclasses.replace(action, field_path=fields[action.field_path].path)
        for action in layout.actions
    )
    return EntityLayout(tuple(fields.values()), tuple(actions))
