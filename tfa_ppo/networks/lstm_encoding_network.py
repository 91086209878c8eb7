"""The encoder of TF-Agents' built-in recurrent networks."""

from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from tfa_ppo._core.nests import Nest, NestOf, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _layers
from tfa_ppo.networks._layers import KerasOption, Layer
from tfa_ppo.networks._stacks import ConvolutionParams
from tfa_ppo.networks.encoding_network import EncodingNetwork
from tfa_ppo.networks.network import Network

__all__ = ["KERAS_LSTM_FUSED", "LSTMEncodingNetwork"]

KERAS_LSTM_FUSED = 2  # The `implementation` argument of a Keras 2 LSTM.


class LSTMEncodingNetwork(Network):
    """An `EncodingNetwork`, a recurrent layer whose state is zeroed on FIRST, then dense layers.

    Pass exactly one of `lstm_size` and `rnn_construction_fn`. See `EncodingNetwork` for the
    arguments that are not listed.

    Args:
      input_fc_layer_params: The units of each dense layer before the recurrent layer.
      lstm_size: The units of each stacked LSTM cell.
      output_fc_layer_params: The units of each dense layer after the recurrent layer.
      rnn_construction_fn: Returns a Keras recurrent layer or cell.
      rnn_construction_kwargs: The keyword arguments of `rnn_construction_fn`.
    """

    def __init__(
        self,
        input_tensor_spec: SpecNest,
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
        name: str = "LSTMEncodingNetwork",
    ) -> None:
        if bool(lstm_size) == (rnn_construction_fn is not None):
            raise UserError(
                "Pass either lstm_size, such as (40,), or rnn_construction_fn; got "
                f"lstm_size={lstm_size} and rnn_construction_fn={rnn_construction_fn}."
            )
        dtype = tf.as_dtype(dtype).name
        if rnn_construction_fn is not None:
            memory = rnn_construction_fn(**(rnn_construction_kwargs or {}))
        else:
            cells = [keras.layers.LSTMCell(size, dtype=dtype) for size in lstm_size or ()]
            memory = cells[0] if len(cells) == 1 else keras.layers.StackedRNNCells(cells)
        state_spec = _layers.get_state_spec(memory)
        if _layers.is_empty(state_spec):
            raise UserError(
                f"rnn_construction_fn returned {type(memory).__name__}; it must return a Keras "
                "recurrent layer or cell."
            )
        super().__init__(input_tensor_spec, state_spec, name)
        self.encoder = EncodingNetwork(
            input_tensor_spec,
            preprocessing_layers,
            preprocessing_combiner,
            conv_layer_params,
            input_fc_layer_params,
            activation_fn=activation_fn,
            dtype=dtype,
        )
        self.memory = memory
        self.output_layers = [
            keras.layers.Dense(
                size,
                activation_fn,
                kernel_initializer=keras.initializers.VarianceScaling(2.0),
                dtype=dtype,
            )
            for size in output_fc_layer_params or ()
        ]

    def call(
        self,
        observation: ValueNest,
        step_type: tf.Tensor | None,
        network_state: ValueNest = (),
        training: bool = False,
    ) -> tuple[tf.Tensor, Nest]:
        features, _ = self.encoder(observation, training=training)
        features, network_state = _layers.call_layer(
            self.memory, features, network_state, step_type, training
        )
        for layer in self.output_layers:
            features = layer(features)
        return features, network_state
