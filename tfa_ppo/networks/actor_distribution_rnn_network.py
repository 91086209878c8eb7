"""TF-Agents' built-in recurrent actor."""

from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from tfa_ppo._core.nests import NestOf
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.networks import _projection
from tfa_ppo.networks._layers import KerasOption, Layer
from tfa_ppo.networks._stacks import ConvolutionParams, DropoutParams
from tfa_ppo.networks.actor_distribution_network import _normal_projection_net
from tfa_ppo.networks.categorical_projection_network import CategoricalProjectionNetwork
from tfa_ppo.networks.lstm_encoding_network import LSTMEncodingNetwork

__all__ = ["ActorDistributionRnnNetwork"]


class ActorDistributionRnnNetwork(_projection.ProjectingActor):
    """An `LSTMEncodingNetwork` with the projections of `ActorDistributionNetwork`."""

    def __init__(
        self,
        input_tensor_spec: SpecNest,
        output_tensor_spec: SpecNest,
        preprocessing_layers: NestOf[Layer] | None = None,
        preprocessing_combiner: Layer | None = None,
        conv_layer_params: Sequence[ConvolutionParams] | None = None,
        input_fc_layer_params: Sequence[int] | None = (200, 100),
        input_dropout_layer_params: Sequence[DropoutParams] | None = None,
        lstm_size: Sequence[int] | None = None,
        output_fc_layer_params: Sequence[int] | None = (200, 100),
        activation_fn: KerasOption = keras.activations.relu,
        dtype: tf.DType = tf.float32,
        discrete_projection_net: _projection.ProjectionFactory = CategoricalProjectionNetwork,
        continuous_projection_net: _projection.ProjectionFactory = _normal_projection_net,
        rnn_construction_fn: Callable[..., Layer] | None = None,
        rnn_construction_kwargs: Mapping[str, object] | None = None,
        name: str = "ActorDistributionRnnNetwork",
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
            rnn_construction_fn,
            rnn_construction_kwargs,
            dtype,
        )
        super().__init__(
            encoder, output_tensor_spec, discrete_projection_net, continuous_projection_net, name
        )
