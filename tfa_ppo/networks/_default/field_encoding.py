"""Classifies observation fields as images, categories or numbers, for their encoding."""

import dataclasses
from typing import Literal

import numpy as np
import tensorflow as tf

from tfa_ppo._core.entities import EntityLayout
from tfa_ppo._core.spec_checks import Spec, is_channels_first
from tfa_ppo.networks import _inputs

_MAX_CATEGORIES = 8192  # In one field.


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How observation fields become layer inputs; the normalizer and the networks share it.

    Stored weights depend on it, so the meaning of an existing value must never change.

    Attributes:
        standardize: The fields that the normalizer standardizes: "none"; "float_vectors", the
            floats that are not images; or "numeric", all but bits, categories and pixels.
        ordinal_features: Whether a category with many values is also encoded as a number.
        has_custom_field_reader: Whether a user's network or mask splitter is given the fields
            themselves. It may look integers up, or scale pictures as it was pretrained to.
        entity_layout: The entity fields and actions, with paths in the networks' input.
        entity_encoder: "pooling", or "attention" for self-attention before the pooling.
        entity_size: The width of each entity's layers and of its embedding.
    """

    standardize: Literal["none", "float_vectors", "numeric"] = "none"
    ordinal_features: bool = False
    has_custom_field_reader: bool = False
    entity_layout: EntityLayout = dataclasses.field(default_factory=EntityLayout)
    entity_encoder: str = "pooling"
    entity_size: int = 32

    def should_standardize_entities(self, spec: tf.TensorSpec) -> bool:
        """Whether the features of an entity field are standardized, whatever its row count."""
        is_readable_as_floats = spec.dtype.is_floating or not self.has_custom_field_reader
        return self.standardize != "none" and is_readable_as_floats

    def should_standardize(self, spec: tf.TensorSpec) -> bool:
        """Whether the field reaches the networks as floats with mean 0 and deviation 1."""
        if self.standardize == "none":
            return False
        if self.standardize == "float_vectors":
            return spec.dtype.is_floating and not is_image(spec)
        if self.has_custom_field_reader:
            return spec.dtype.is_floating and not is_picture(spec)
        if spec.dtype.is_integer:
            return not (_is_binary(spec) or is_category(spec) or _is_pixels(spec))
        return spec.dtype.is_floating


def is_image(spec: Spec) -> bool:
    """Whether one observation field is convolved, as an image or a stack of board planes.

    These are: uint8 `[H, W]` of at least 16 a side; and three dimensions (four with a leading frame
    stack) of at least 3 a side. Floats under 8 a side count only if bounded within [-1, 255].
    """
    shape, dtype = tuple(spec.shape), tf.as_dtype(spec.dtype)
    if len(shape) == 2:
        return dtype == tf.uint8 and min(shape) >= 16
    if len(shape) not in (3, 4) or dtype == tf.string:
        return False
    side = min(get_height_and_width(shape))
    return side >= 3 and (side >= 8 or not dtype.is_floating or _is_within(spec, -1, 255))


def is_picture(spec: Spec) -> bool:
    """Whether the field is an image whose bounds suggest that all its elements share one unit.

    One mean and deviation then serve them all, so a shape looks the same wherever it is.
    """
    return is_image(spec) and _is_within(spec, -1, 255)


def is_category(spec: tf.TensorSpec) -> bool:
    """Whether the field is of integers with so few values that each gets a feature of its own."""
    if not spec.dtype.is_integer or _is_binary(spec) or is_image(spec):
        return False
    low, high = _inputs.get_bounds(spec)
    is_bytes = spec.dtype == tf.uint8 and high.max() == 255
    return not is_bytes and (high - low + 1).sum() <= _MAX_CATEGORIES


def is_wide_integer(spec: tf.TensorSpec) -> bool:
    """Returns whether the field holds integers too large to use without standardization."""
    return spec.dtype.is_integer and not is_category(spec) and not _is_within(spec, -255, 255)


def get_height_and_width(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the spatial dimensions of an image of `shape`, with channels first or last."""
    return shape[-2:] if len(shape) == 2 or is_channels_first(shape) else shape[-3:-1]


def _is_pixels(spec: tf.TensorSpec) -> bool:
    """Returns whether the field is a uint8 image of at least 16 a side.

    Such values fill their range, and running statistics of so many would be slow.
    """
    is_bytes = spec.dtype == tf.uint8 and is_image(spec)
    return is_bytes and min(get_height_and_width(tuple(spec.shape))) >= 16


def _is_binary(spec: Spec) -> bool:
    return _is_within(spec, 0, 1)


def _is_within(spec: Spec, minimum: float, maximum: float) -> bool:
    low, high = _inputs.get_bounds(spec)
    return bool(np.all(low >= minimum) and np.all(high <= maximum))
