"""TF-Agents' built-in recurrent Q-network."""

from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from tfa_ppo._core.nests import NestOf
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.networks import _q_head
from tfa_ppo.networks._layers import KerasOption, Layer
from tfa_ppo.networks._stacks import ConvolutionParams
from tfa_ppo.networks.lstm_encoding_network import LSTMEncodingNetwork

__all__ = ["QRnnNetwork"]


class QRnnNetwork(LSTMEncodingNetwork):
    """An `LSTMEncodingNetwork` that ends in a value for each action, `[B, A]` or `[B, T, A]`."""

    def __init__(
        self,
        input_tensor_spec: SpecNest,
        action_spec: SpecNest,
        preprocessing_layers: NestOf[Layer] | None = None,
        preprocessing_combiner: Layer | None = None,
        conv_layer_params: Sequence[ConvolutionParams] | None = None,
        input_fc_layer_params: Sequence[int] | None = (75, 40),
        lstm_size: Sequence[int] | None = None,
        output_fc_layer_params: Sequence[int] | None = (75, 40),
        activation_fn: KerasOption = keras.activations.relu,
        rnn_construction_fn: Callable[..., Layer] | None = None,
        rnn_construction_kwargs: Mapping[str, object] | None = None,
        dtype: tf.DType = tf.float32,
        name: str = "QRnnNetwork",
    ) -> None:
        super().__init__(
            input_tensor_spec,
            preprocessing_layers,
            preprocessing_combiner,
            conv_layer_params,
            input_fc_layer_params,
            lstm_size,
            output_fc_layer_params,
            activation_fn,
            rnn_construction_fn,
            rnn_construction_kwargs,
            dtype,
            name,
        )
        self.output_layers.append(_q_head.create_q_value_layer(action_spec, None, dtype))
