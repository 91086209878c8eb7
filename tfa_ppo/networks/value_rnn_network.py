"""TF-Agents' built-in recurrent critic."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tfa_ppo._core.nests import NestOf
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.networks import _projection
from tfa_ppo.networks._layers import KerasOption, Layer
from tfa_ppo.networks._stacks import ConvolutionParams, DropoutParams
from tfa_ppo.networks.lstm_encoding_network import LSTMEncodingNetwork

__all__ = ["ValueRnnNetwork"]


class ValueRnnNetwork(_projection.ProjectingCritic):
    """An `LSTMEncodingNetwork` followed by one linear unit. Values are `[B]` or `[B, T]`."""

    def __init__(
        self,
        input_tensor_spec: SpecNest,
        preprocessing_layers: NestOf[Layer] | None = None,
        preprocessing_combiner: Layer | None = None,
        conv_layer_params: Sequence[ConvolutionParams] | None = None,
        input_fc_layer_params: Sequence[int] | None = (75, 40),
        input_dropout_layer_params: Sequence[DropoutParams] | None = None,
        lstm_size: Sequence[int] = (40,),
        output_fc_layer_params: Sequence[int] | None = (75, 40),
        activation_fn: KerasOption = keras.activations.relu,
        dtype: tf.DType = tf.float32,
        name: str = "ValueRnnNetwork",
    ) -> None:
        _projection.reject_input_dropout(input_dropout_layer_params)
        encoder = LSTMEncodingNetwork(
            input_tensor_spec,
            preprocessing_layers,
            preprocessing_combiner,
            conv_layer_params,
            input_fc_layer_params,
            lstm_size,
            output_fc_layer_params,
            activation_fn,
            dtype=dtype,
        )
        super().__init__(encoder, name)
