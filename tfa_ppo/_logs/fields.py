"""Describes the fields of a row as a table holds them, which may differ from their specs.

A `Sequence` or `Graph` has neither its presence feature nor one-hot encoding in a table.
"""

import dataclasses
import math
from typing import Literal

import numpy as np
import tree

from tfa_ppo._core import action_masks, entities, spec_checks
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime.entity_padding import FeatureColumns, FeatureLayout
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.specs.array_spec import ArraySpec

type Root = Literal["observation", "next_observation", "action"]


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """One leaf of an observation or an action.

    Attributes:
        root: The nest that has the leaf.
        path: The path of the leaf in that nest.
        spec: The array spec of the leaf.
        is_padded: Whether a table may have fewer elements along the first axis than `spec`.
        features: The encoding of the features of a `Sequence` or `Graph`, or else None.
        graph: The graph that the leaf belongs to, if any.
    """

    root: Root
    path: entities.FieldPath
    spec: ArraySpec
    is_padded: bool = False
    features: list[FeatureColumns] | None = None
    graph: entities.EntityField | None = None

    @property
    def name(self) -> str:
        return spec_checks.join_path((self.root, *self.path))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the field's values in a table."""
        if self.features is None:
            return tuple(self.spec.shape)
        return (self.spec.shape[0], sum(math.prod(leaf.spec.shape) for leaf in self.features))

    @property
    def has_space_padding(self) -> bool:
        """Whether the field is part of a `Sequence` or `Graph`, in which zeros are not padding."""
        return self.features is not None or self.graph is not None

    @property
    def is_mask(self) -> bool:
        return self.root != "action" and action_masks.is_mask_path(self.path)

    @property
    def feature_names(self) -> list[str]:
        """The name of each feature of a `Sequence` or `Graph` of dicts; otherwise none."""
        if not self.features or not all(leaf.path for leaf in self.features):
            return []
        return [
            spec_checks.join_path((*leaf.path, *(index if math.prod(leaf.spec.shape) > 1 else ())))
            for leaf in self.features
            for index in np.ndindex(leaf.spec.shape)
        ]

    def get_limits(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the minimum, the maximum, and whether a value must be an integer.

        Each broadcasts to `shape`. A spec's bounds apply only to discrete actions, masks and the
        leaves of `features`.
        """
        if self.features is None:
            is_choice = self.root == "action" and self.spec.dtype.kind != "f"
            return _get_leaf_limits(self.spec, use_bounds=is_choice or self.is_mask)
        limits = [
            np.reshape(_get_leaf_limits(leaf.spec, use_bounds=True), (3, -1))
            for leaf in self.features
        ]
        low, high, is_integer = np.concatenate([np.zeros((3, 0)), *limits], axis=1)
        return low, high, is_integer.astype(bool)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Converts `[N, *shape]` values, which are NaN where absent, to the spec."""
        is_absent = np.isnan(values)
        values = np.where(is_absent, 0, values) if is_absent.any() else values
        if self.features is None:
            return values.astype(self.spec.dtype)
        encoded = np.zeros((len(values), *self.spec.shape), self.spec.dtype)
        rows, slots = np.nonzero(~is_absent.all(-1))
        features, offset = values[rows, slots], 0
        encoded[rows, slots, 0] = 1
        for leaf in self.features:
            leaf_values = features[:, offset : (offset := offset + math.prod(leaf.spec.shape))]
            if leaf.offsets is None:
                encoded[rows, slots, leaf.start : leaf.stop] = leaf_values
            else:
                encoded[rows[:, None], slots[:, None], leaf_values.astype(int) + leaf.offsets] = 1
        return encoded

    def decode_entities(self, encoded: np.ndarray) -> np.ndarray:
        """Returns the table's features of `[M, F]` entities of a `Sequence` or `Graph`."""
        columns = []
        for leaf in self.features or ():
            values = encoded[:, leaf.start : leaf.stop]
            if leaf.offsets is not None:
                indices = np.nonzero(values)[1].reshape(-1, len(leaf.offsets))
                values = (leaf.start + indices - leaf.offsets).astype(encoded.dtype)
            columns.append(values)
        return np.concatenate(columns, axis=1)


def list_fields(root: Root, spec: SpecNest, layout: entities.EntityLayout) -> list[Field]:
    """Returns a field for each leaf of the array specs `spec`, in the order of `tree.flatten`."""
    entity_fields = () if root == "action" else layout.fields
    owners = {path: field for field in entity_fields for path in field.leaf_paths}
    fields = []
    for path, leaf in tree.flatten_with_path(spec):
        field, owner = Field(root, path, leaf), owners.get(path)
        if not spec_checks.is_numeric(leaf.dtype):
            raise UserError(f"{field.name} has the dtype {leaf.dtype}; a table holds only numbers.")
        if owner and len(leaf.shape) == 2:
            is_encoded = owner.space_type != "padded" and path in owner.feature_paths
            features = (
                FeatureLayout.parse_spec_name(leaf.name).get_columns() if is_encoded else None
            )
            graph = owner if owner.space_type == "graph" else None
            field = Field(root, path, leaf, True, features, graph)
        elif field.is_mask and entity_fields and len(leaf.shape) == 1:
            field = Field(root, path, leaf, is_padded=True)
        fields.append(field)
    return fields


def _get_leaf_limits(
    spec: ArraySpec, use_bounds: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each element's minimum and maximum, and whether it must be an integer.

    The limits are those of the dtype, unless `use_bounds` is set and `spec` is bounded.
    """
    low, high = spec_checks.get_dtype_limits(spec.dtype)
    if use_bounds and array_spec.is_bounded(spec):
        low, high = spec.minimum, spec.maximum
    low, high = (np.broadcast_to(np.asarray(bound, float), spec.shape) for bound in (low, high))
    return low, high, np.full(spec.shape, not spec_checks.is_floating(spec.dtype))
