"""Nests of arrays as `tf.train.Example` protos, in TF-Agents' format.

Each leaf is one feature, named by its path. float32 and int64 go into the proto's lists of
numbers. Any other dtype is one string of little-endian bytes, or a JPEG on request.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Layout, Nest, Path, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec

__all__ = ["get_example_decoder", "get_example_encoder", "get_example_serializer"]

_DTYPES = (
    *("bool", "float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16"),
)


def get_example_encoder(
    spec: SpecNest, compress_image: bool = False, image_quality: int = 95
) -> Callable[[Nest], tf.train.Example]:
    """Returns a function from a nest with exactly the shapes and dtypes of `spec` to a proto.

    Args:
        spec: Array or tensor specs of one example.
        compress_image: Whether to store every uint8 field of rank 3 as a JPEG, which is lossy.
        image_quality: The JPEG's quality, from 0 to 100.
    """
    if not 0 <= image_quality <= 100:
        raise UserError(f"image_quality must be from 0 to 100, got {image_quality}")
    fields = _create_field_codecs(spec, compress_image)

    def encode(values: ValueNest) -> tf.train.Example:
        example = tf.train.Example()
        for field, value in zip(fields, spec_checks.flatten_like(spec, values), strict=True):
            field.encode(value, example.features.feature[field.name], image_quality)
        return example

    return encode


def get_example_serializer(
    spec: SpecNest, compress_image: bool = False, image_quality: int = 95
) -> Callable[[Nest], bytes]:
    """Returns a function like that of `get_example_encoder` that returns the serialized proto."""
    encode = get_example_encoder(spec, compress_image, image_quality)
    return lambda values: encode(values).SerializeToString()


def get_example_decoder(
    example_spec: SpecNest, batched: bool = False, compress_image: bool = False
) -> Callable[[tf.Tensor], Nest]:
    """Returns a function from a serialized proto to a nest of tensors.

    Args:
        example_spec: Array or tensor specs of one example.
        batched: Whether the function takes `[B]` protos and returns `[B, ...]` tensors.
        compress_image: The value that was passed to the encoder.
    """
    fields = _create_field_codecs(example_spec, compress_image)
    features = {field.name: field.feature for field in fields}
    parse = tf.io.parse_example if batched else tf.io.parse_single_example
    layout = Layout(example_spec)

    def decode(serialized: tf.Tensor) -> Nest:
        stored = parse(serialized, features)
        return layout.pack(field.decode(stored[field.name], batched) for field in fields)

    return decode


class _FieldCodec:
    """Encodes one leaf as a `tf.train.Feature`, and decodes it."""

    def __init__(self, path: Path, spec: array_spec.ArraySpec, compress_image: bool) -> None:
        self.name = spec_checks.join_path(path)
        self._label = spec_checks.format_field_name("example", path)
        self._shape, self._dtype = spec.shape, spec.dtype.newbyteorder("=")
        if not all(self._shape):
            raise UserError(f"{self._label} has shape {self._shape}; every size must be positive")
        if self._dtype.name not in _DTYPES:
            raise UserError(f"{self._label} has dtype {self._dtype}; use {', '.join(_DTYPES)}")
        self._is_jpeg = compress_image and self._dtype == np.uint8 and len(self._shape) == 3
        if self._is_jpeg and self._shape[-1] not in (1, 3):
            raise UserError(
                f"{self._label} has shape {self._shape}, but a JPEG has 1 or 3 channels; "
                "pass compress_image=False"
            )
        if self._dtype in (np.float32, np.int64):
            self.feature = tf.io.FixedLenFeature(self._shape, tf.as_dtype(self._dtype))
        else:
            self.feature = tf.io.FixedLenFeature([], tf.string)

    def encode(self, value: object, feature: tf.train.Feature, image_quality: int) -> None:
        """Validates `value`, and appends it to `feature` as numbers, raw bytes or a JPEG."""
        array = np.asarray(value)
        if array.shape != self._shape or array.dtype.newbyteorder("=") != self._dtype:
            raise UserError(
                f"{self._label} is {array.dtype} of shape {array.shape}, "
                f"expected {self._dtype} of shape {self._shape}"
            )
        if self._is_jpeg:
            with tf.init_scope():
                jpeg = tf.io.encode_jpeg(array, quality=image_quality).numpy()
            feature.bytes_list.value.append(jpeg)
        elif self._dtype == np.float32:
            feature.float_list.value.extend(array.ravel().tolist())
        elif self._dtype == np.int64:
            feature.int64_list.value.extend(array.ravel().tolist())
        else:
            little_endian = array.astype(self._dtype.newbyteorder("<"), copy=False)
            feature.bytes_list.value.append(little_endian.tobytes())

    def decode(self, stored: tf.Tensor, batched: bool) -> tf.Tensor:
        """Returns the parsed feature `stored` in the leaf's dtype and shape, batched or not."""
        if stored.dtype != tf.string:
            return stored
        if not self._is_jpeg:
            flat = tf.io.decode_raw(stored, tf.as_dtype(self._dtype))
        elif batched:
            flat = tf.map_fn(tf.io.decode_jpeg, stored, fn_output_signature=tf.uint8)
        else:
            flat = tf.io.decode_jpeg(stored)
        return tf.reshape(flat, [tf.size(stored), *self._shape] if batched else self._shape)


def _create_field_codecs(spec: SpecNest, compress_image: bool) -> list[_FieldCodec]:
    """Returns a codec for each leaf of `spec`, and raises if two have the same feature name."""
    leaves = tree.flatten_with_path(array_spec.as_array_spec(spec))
    fields = [_FieldCodec(path, leaf, compress_image) for path, leaf in leaves]
    names = [field.name for field in fields]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"two fields of the spec would both be stored as {name!r}; rename one")
    return fields
