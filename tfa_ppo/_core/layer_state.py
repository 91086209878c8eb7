"""The state of Keras layers that training does not produce: adapted data and fixed settings."""

import hashlib

import keras
import numpy as np
import tf_keras

from tfa_ppo._core.private_api.keras_layers import NORMALIZATION_CLASSES

_ENCODER_CLASSES = tuple(
    cls
    for library in (keras.layers, tf_keras.layers)
    for cls in (library.IntegerLookup.__base__, library.TextVectorization, library.Discretization)
)
_ADAPTED_ATTRIBUTES = ("bin_boundaries", "input_mean", "input_variance", "idf_weights")
_SETTINGS = ("strides", "padding", "dilation_rate", "scale", "offset", "invert")
_ACTIVATION_ALIASES = {"swish": "silu", "hard_swish": "hard_silu", "identity": "linear"}
_MAX_TEXT_LENGTH = 60


def is_adapted_encoder(layer: object) -> bool:
    """Whether `layer` is a lookup, `TextVectorization` or `Discretization` layer.

    These train nothing, and neither their config nor their weights hold all that `adapt` computes.
    """
    return isinstance(layer, _ENCODER_CLASSES)


def copy_statistics(source: keras.Layer, target: keras.Layer) -> None:
    """If `source` is a built `Normalization`, builds `target` with the same statistics."""
    if isinstance(source, NORMALIZATION_CLASSES) and source.weights:
        target.build_from_config(source.get_build_config())
        target.set_weights(source.get_weights())


def describe_adapted_state(layer: keras.Layer) -> dict[str, str]:
    """Returns, as text, the vocabulary, bin boundaries or fixed statistics of `layer`."""
    if not (is_adapted_encoder(layer) or isinstance(layer, NORMALIZATION_CLASSES)):
        return {}
    state = {name: getattr(layer, name) for name in _ADAPTED_ATTRIBUTES if hasattr(layer, name)}
    if hasattr(layer, "get_vocabulary"):
        state["vocabulary"] = layer.get_vocabulary()
    return {name: _format_value(value) for name, value in state.items()}


def describe_layer(layer: object) -> dict[str, str]:
    """Returns, as text, the settings other than weights that determine a Keras layer's output.

    The result is empty for any other object, and omits a user-defined activation function.
    """
    is_layer = isinstance(layer, keras.layers.Layer | tf_keras.layers.Layer)
    class_name = type(layer).__name__
    if not is_layer or not any(
        getattr(library, class_name, None) is type(layer)
        for library in (keras.layers, tf_keras.layers)
    ):
        return {}
    description = {"class": class_name} | describe_adapted_state(layer)
    description |= {
        name: _format_value(getattr(layer, name)) for name in _SETTINGS if hasattr(layer, name)
    }
    activation = getattr(getattr(layer, "activation", None), "__name__", "")
    activation = _ACTIVATION_ALIASES.get(activation, activation)
    if hasattr(keras.activations, activation):
        description["activation"] = activation
    return description


def _format_value(value: object) -> str:
    """Returns the value as text, or a digest of the text if it is long."""
    array = np.asarray(value)
    text = str((array.astype(np.float32) if array.dtype.kind == "f" else array).tolist())
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    return f"{text[:30]}... (SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:12]})"
