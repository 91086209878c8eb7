"""TF-Agents' built-in recurrent critic of an observation and an action."""

from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.agents.ddpg import _towers
from tfa_ppo.networks import _projection
from tfa_ppo.networks._layers import KerasOption, Layer
from tfa_ppo.networks._stacks import ConvolutionParams
from tfa_ppo.networks.lstm_encoding_network import LSTMEncodingNetwork
from tfa_ppo.networks.network import Network

__all__ = ["KERAS_LSTM_FUSED_IMPLEMENTATION", "CriticRnnNetwork"]

KERAS_LSTM_FUSED_IMPLEMENTATION = 2  # The `implementation` argument of a Keras 2 LSTM.


class CriticRnnNetwork(Network):
    """As `CriticNetwork`, with an `LSTMEncodingNetwork` after the joint layers.

    As in TF-Agents, the output layers have ReLUs whatever `activation_fn` is.
    """

    def __init__(
        self,
        input_tensor_spec: SpecNest,
        observation_conv_layer_params: Sequence[ConvolutionParams] | None = None,
        observation_fc_layer_params: Sequence[int] | None = (200,),
        action_fc_layer_params: Sequence[int] | None = (200,),
        joint_fc_layer_params: Sequence[int] | None = (100,),
        lstm_size: Sequence[int] | None = None,
        output_fc_layer_params: Sequence[int] | None = (200, 100),
        activation_fn: KerasOption = keras.activations.relu,
        kernel_initializer: KerasOption = None,
        last_kernel_initializer: KerasOption = None,
        rnn_construction_fn: Callable[..., Layer] | None = None,
        rnn_construction_kwargs: Mapping[str, object] | None = None,
        name: str = "CriticRnnNetwork",
    ) -> None:
        towers = [
            (observation_conv_layer_params, observation_fc_layer_params, None),
            (None, action_fc_layer_params, None),
            (None, joint_fc_layer_params, None),
        ]
        encoder = _towers.Towers(input_tensor_spec, towers, activation_fn, kernel_initializer)
        memory = LSTMEncodingNetwork(
            encoder.create_variables(),
            input_fc_layer_params=None,
            lstm_size=lstm_size,
            output_fc_layer_params=output_fc_layer_params,
            rnn_construction_fn=rnn_construction_fn,
            rnn_construction_kwargs=rnn_construction_kwargs,
        )
        super().__init__(input_tensor_spec, memory.state_spec, name)
        self.encoder, self.memory = encoder, memory
        self.value = _towers.create_value_layer(None, last_kernel_initializer)

    def call(
        self,
        inputs: ValueNest,
        step_type: tf.Tensor | None,
        network_state: ValueNest = (),
        training: bool = False,
    ) -> tuple[tf.Tensor, Nest]:
        features, _ = self.encoder(inputs, training=training)
        features, network_state = self.memory(features, step_type, network_state, training)
        return _projection.project_features(self.value, features, None, []), network_state
