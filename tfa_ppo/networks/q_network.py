"""TF-Agents' built-in feed-forward Q-network."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tfa_ppo._core.nests import Nest, NestOf, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.networks import _q_head
from tfa_ppo.networks._layers import KerasOption, Layer
from tfa_ppo.networks._stacks import ConvolutionParams, DropoutParams
from tfa_ppo.networks.encoding_network import EncodingNetwork
from tfa_ppo.networks.network import Network

__all__ = ["QNetwork", "validate_specs"]


def validate_specs(action_spec: SpecNest, observation_spec: SpecNest) -> None:
    """Raises unless `action_spec` is one action of shape `()` or `(1,)`.

    `observation_spec` is not checked, since every observation is supported.
    """
    _q_head.count_actions(action_spec)


class QNetwork(Network):
    """Maps observations to a value for each action, `[B, A]` or `[B, T, A]`.

    The arguments are `EncodingNetwork`'s, and `q_layer_activation_fn` follows the last layer.
    """

    def __init__(
        self,
        input_tensor_spec: SpecNest,
        action_spec: SpecNest,
        preprocessing_layers: NestOf[Layer] | None = None,
        preprocessing_combiner: Layer | None = None,
        conv_layer_params: Sequence[ConvolutionParams] | None = None,
        fc_layer_params: Sequence[int] | None = (75, 40),
        dropout_layer_params: Sequence[DropoutParams] | None = None,
        activation_fn: KerasOption = keras.activations.relu,
        kernel_initializer: KerasOption = None,
        batch_squash: bool = True,
        dtype: tf.DType = tf.float32,
        q_layer_activation_fn: KerasOption = None,
        name: str = "QNetwork",
    ) -> None:
        super().__init__(input_tensor_spec, (), name)
        self._encoder = EncodingNetwork(
            input_tensor_spec,
            preprocessing_layers,
            preprocessing_combiner,
            conv_layer_params,
            fc_layer_params,
            dropout_layer_params,
            activation_fn,
            kernel_initializer=kernel_initializer,
            batch_squash=batch_squash,
            dtype=dtype,
        )
        self._q_value_layer = _q_head.create_q_value_layer(
            action_spec, q_layer_activation_fn, dtype
        )

    def call(
        self,
        observation: ValueNest,
        step_type: tf.Tensor | None = None,
        network_state: ValueNest = (),
        training: bool = False,
    ) -> tuple[tf.Tensor, Nest]:
        features, network_state = self._encoder(observation, step_type, network_state, training)
        if features.shape.rank == 1:  # An observation with no batch axis.
            return self._q_value_layer(features[None])[0], network_state
        return self._q_value_layer(features), network_state
