"""TF-Agents' built-in feed-forward critic."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tfa_ppo._core.nests import NestOf
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.networks import _projection
from tfa_ppo.networks._layers import KerasOption, Layer
from tfa_ppo.networks._stacks import ConvolutionParams, DropoutParams
from tfa_ppo.networks.encoding_network import EncodingNetwork

__all__ = ["ValueNetwork"]


class ValueNetwork(_projection.ProjectingCritic):
    """Maps observations to values, `[B]` or `[B, T]`.

    The arguments are `EncodingNetwork`'s, but kernels default to Glorot uniform.
    """

    def __init__(
        self,
        input_tensor_spec: SpecNest,
        preprocessing_layers: NestOf[Layer] | None = None,
        preprocessing_combiner: Layer | None = None,
        conv_layer_params: Sequence[ConvolutionParams] | None = None,
        fc_layer_params: Sequence[int] | None = (75, 40),
        dropout_layer_params: Sequence[DropoutParams] | None = None,
        activation_fn: KerasOption = keras.activations.relu,
        kernel_initializer: KerasOption = None,
        batch_squash: bool = True,
        dtype: tf.DType = tf.float32,
        name: str = "ValueNetwork",
    ) -> None:
        encoder = EncodingNetwork(
            input_tensor_spec,
            preprocessing_layers,
            preprocessing_combiner,
            conv_layer_params,
            fc_layer_params,
            dropout_layer_params,
            activation_fn,
            kernel_initializer=kernel_initializer or "glorot_uniform",
            batch_squash=batch_squash,
            dtype=dtype,
        )
        super().__init__(encoder, name)
