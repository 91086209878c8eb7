"""Encodes any nest of observations as one float vector per batch row."""

import keras
import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import spec_checks
from tfa_ppo._core.entities import FieldPath
from tfa_ppo._core.nests import Layout
from tfa_ppo._core.spec_checks import SpecNest, is_channels_first
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _inputs, _layers
from tfa_ppo.networks._default import field_encoding
from tfa_ppo.networks._default.entity_encoder import (
    EntityEncoder,
    EntityFeatures,
    InitializerFactory,
)
from tfa_ppo.networks._default.field_encoding import Encoding

_MAX_VALUES_WITHOUT_ORDINAL = 32
# (minimum image side, padding, (filters, kernel size, stride) for each layer)
_CONVOLUTIONS = (
    (36, "valid", ((32, 8, 4), (64, 4, 2), (64, 3, 1))),  # Mnih et al. 2015, the "Nature CNN".
    (20, "valid", ((32, 4, 2), (64, 3, 2))),
    (0, "same", ((32, 3, 1), (32, 3, 1))),
)


class Encoder(tf.Module):
    """Maps the leaves of a batch of observations, `[N, ...]` each, to `[N, features]`.

    Args:
      spec: The nest of observation specs.
      encoding: Says which fields arrive standardized, and which hold entities.
      initializer: Makes the kernel initializer of each layer. With None, there are no layers, and
        images and entity fields are scaled and flattened.
    """

    def __init__(
        self, spec: SpecNest, encoding: Encoding, initializer: InitializerFactory | None
    ) -> None:
        super().__init__()
        fields = tree.flatten_with_path(spec)
        if not fields:
            raise UserError("The observation has no field for the network to read; add one.")
        for path, leaf in fields:
            is_number = leaf.dtype.is_floating or leaf.dtype.is_integer or leaf.dtype.is_bool
            if not is_number or not leaf.shape.is_fully_defined():
                raise UserError(
                    "The default networks cannot read "
                    f"{spec_checks.format_field_name('observation', path)} "
                    f"({leaf.dtype.name}, shape {leaf.shape}); give it a numeric dtype and a "
                    "fixed shape, or bring your own networks."
                )
        self._layout = Layout(spec)
        self.entities = [
            EntityEncoder(
                field, encoding.entity_size, encoding.entity_encoder == "attention", initializer
            )
            for field in encoding.entity_layout.fields
            if initializer and field.path in self._layout.paths
        ]
        self._entity_paths = frozenset(
            path for encoder in self.entities for path in encoder.field.leaf_paths
        )
        self.fields = [
            _Image(leaf, encoding, initializer)
            if initializer and field_encoding.is_image(leaf)
            # A custom model may declare its input width, so it gets no ordinal features.
            else _Vector(
                leaf, encoding, ordinal_features=bool(initializer) and encoding.ordinal_features
            )
            for path, leaf in fields
            if path not in self._entity_paths
        ]

    def __call__(self, leaves: list[tf.Tensor]) -> tf.Tensor:
        return self.encode(leaves)[0]

    def encode(self, leaves: list[tf.Tensor]) -> tuple[tf.Tensor, dict[FieldPath, EntityFeatures]]:
        """Returns the features, and the encoded rows of each entity field by its path."""
        leaves_by_path = dict(zip(self._layout.paths, leaves, strict=True))
        plain_leaves = [x for path, x in leaves_by_path.items() if path not in self._entity_paths]
        features = [field(leaf) for field, leaf in zip(self.fields, plain_leaves, strict=True)]
        entities = {}
        for encoder in self.entities:
            pooled, entities[encoder.field.path] = encoder(leaves_by_path)
            features.append(pooled)
        if len(features) == 1:
            return features[0], entities
        return tf.concat([*map(_layers.promote_to_float32, features)], 1), entities


class _Vector:
    """Flattens one field. Categories become one-hot, and other integers are rescaled.

    A spec does not say whether integers are labels or amounts. With `ordinal_features`, a category
    with many values is also encoded as a number, from which a network can generalize to unseen
    values.
    """

    def __init__(self, spec: tf.TensorSpec, encoding: Encoding, ordinal_features: bool) -> None:
        self._spec, self._encoding = spec, encoding
        self._values: np.ndarray | None = None
        if field_encoding.is_category(spec):
            low, high = (bound.ravel() for bound in _inputs.get_bounds(spec))
            counts = (high - low + 1).astype(int)
            self._elements = np.repeat(np.arange(low.size, dtype=np.int32), counts)
            ranges = [np.arange(a, b + 1) for a, b in zip(low, high, strict=True)]
            self._values = np.concatenate(ranges).astype(np.int32)
            self._with_order = ordinal_features and counts.max() > _MAX_VALUES_WITHOUT_ORDINAL
            # The mean and deviation of a uniform draw.
            self._mean = np.round((low + high) / 2).astype(np.int32)
            self._deviation = (counts / np.sqrt(12)).astype(np.float32)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """Returns the field `x` as float32 `[N, features]`: one-hot if categorical, else scaled."""
        if x.shape.rank != 2:
            x = tf.reshape(x, [-1, self._spec.shape.num_elements()])
        if self._values is None:
            return _scale_to_float(x, self._spec, self._encoding)
        x = tf.cast(x, tf.int32)
        repeated = tf.gather(x, self._elements, axis=1) if x.shape[1] > 1 else x
        one_hot = tf.cast(tf.equal(repeated, self._values), tf.float32)
        if not self._with_order:
            return one_hot
        return tf.concat([one_hot, tf.cast(x - self._mean, tf.float32) / self._deviation], 1)


class _Image(tf.Module):
    """Runs one field through convolutions, channels last, and flattens the result."""

    def __init__(
        self, spec: tf.TensorSpec, encoding: Encoding, initializer: InitializerFactory
    ) -> None:
        super().__init__()
        self._spec, self._encoding = spec, encoding
        side = min(field_encoding.get_height_and_width(tuple(spec.shape)))
        padding, layers = next(
            (p, layers) for min_side, p, layers in _CONVOLUTIONS if side >= min_side
        )
        self.convolutions = [
            keras.layers.Conv2D(
                *layer,
                padding=padding,
                data_format="channels_last",
                activation="relu",
                kernel_initializer=initializer(),
            )
            for layer in layers
        ]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        shape = tuple(self._spec.shape)
        if len(shape) > 2:
            height = len(shape) - (1 if is_channels_first(shape) else 2)
            channels = [axis for axis in range(1, len(shape) + 1) if axis - height not in (0, 1)]
            if height != 1:
                x = tf.transpose(x, [0, height, height + 1, *channels])
        if len(shape) != 3:
            rows, columns = field_encoding.get_height_and_width(shape)
            x = tf.reshape(x, [-1, rows, columns, int(np.prod(shape)) // (rows * columns)])
        x = _scale_to_float(x, self._spec, self._encoding)
        for convolution in self.convolutions:
            x = convolution(x)
        return tf.reshape(x, [-1, x.shape[1:].num_elements()])


def _scale_to_float(x: tf.Tensor, spec: tf.TensorSpec, encoding: Encoding) -> tf.Tensor:
    """Casts `x` to float32 and, unless `encoding` standardizes it, rescales it by `spec`.

    Bytes and bounded images are scaled into [-1, 1], and other integers squashed by a logarithm.
    """
    x = tf.cast(x, tf.float32)
    largest = max(np.abs(bound).max() for bound in _inputs.get_bounds(spec))
    if largest <= 1 or encoding.should_standardize(spec):
        return x
    if largest <= 255 and (spec.dtype == tf.uint8 or field_encoding.is_image(spec)):
        return x * np.float32(1 / largest)
    return x if spec.dtype.is_floating else tf.sign(x) * tf.math.log(1 + tf.abs(x))
