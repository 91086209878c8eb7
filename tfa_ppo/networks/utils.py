"""Helpers for writing networks."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tfa_ppo._core.nests import Nest
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _stacks
from tfa_ppo.networks._layers import KerasOption
from tfa_ppo.networks._stacks import ConvolutionParams, DropoutParams
from tfa_ppo.utils._batch_squash import BatchSquash

__all__ = ["BatchSquash", "check_single_floating_network_output", "clone_initializer", "mlp_layers"]


def mlp_layers(
    conv_layer_params: Sequence[ConvolutionParams] | None = None,
    fc_layer_params: Sequence[int] | None = None,
    dropout_layer_params: Sequence[DropoutParams] | None = None,
    activation_fn: KerasOption = keras.activations.relu,
    kernel_initializer: KerasOption = None,
    weight_decay_params: Sequence[float | None] | None = None,
    name: str | None = None,
) -> list[tf.keras.layers.Layer]:
    """Returns `tf.keras` layers: convolutions, `Flatten`, then dense layers with their dropout.

    The arguments are `EncodingNetwork`'s. `name` prefixes the names of the layers with weights.
    """
    factory = _stacks.LayerFactory(tf.keras, activation_fn, kernel_initializer, name=name)
    layers = [*factory.create_convolutions(conv_layer_params), tf.keras.layers.Flatten()]
    dense_layers = factory.create_dense_layers(fc_layer_params, weight_decay_params)
    dropout_layers = factory.create_dropout_layers(fc_layer_params, dropout_layer_params)
    for pair in zip(dense_layers, dropout_layers, strict=True):
        layers += [layer for layer in pair if layer is not None]
    return layers


def clone_initializer(initializer: KerasOption) -> KerasOption:
    """Returns a copy of `initializer`; a shared one would give every layer the same values."""
    return _stacks.copy_initializer(initializer)


def check_single_floating_network_output(
    output_spec: Nest, expected_output_shape: Sequence[int], label: str
) -> None:
    """Raises unless `output_spec` is one float tensor of shape `expected_output_shape`.

    Args:
      output_spec: The output spec of a network.
      expected_output_shape: The expected shape, without batch dimensions.
      label: The name of the network, for the error message.
    """
    is_float_tensor = isinstance(output_spec, tf.TensorSpec) and output_spec.dtype.is_floating
    if not (is_float_tensor and output_spec.shape == tuple(expected_output_shape)):
        raise UserError(
            f"Expected {label} to emit a floating point tensor with inner dims "
            f"{tuple(expected_output_shape)}, but it emits {output_spec}; change its last layer."
        )
