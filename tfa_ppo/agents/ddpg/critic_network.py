"""TF-Agents' built-in feed-forward critic of an observation and an action."""

from collections.abc import Sequence

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.agents.ddpg import _towers
from tfa_ppo.networks import _layers, _projection
from tfa_ppo.networks._layers import KerasOption, Layer
from tfa_ppo.networks._stacks import ConvolutionParams, DropoutParams
from tfa_ppo.networks.network import Network

__all__ = ["CriticNetwork"]


class CriticNetwork(Network):
    """Maps `(observation, action)` to a value, `[B]` or `[B, T]`.

    The two are encoded separately, and then together by the joint layers. The layer parameters are
    as in `EncodingNetwork`. A copy of `last_layer`, if given, replaces the final linear unit.
    """

    def __init__(
        self,
        input_tensor_spec: SpecNest,
        observation_conv_layer_params: Sequence[ConvolutionParams] | None = None,
        observation_fc_layer_params: Sequence[int] | None = None,
        observation_dropout_layer_params: Sequence[DropoutParams] | None = None,
        action_fc_layer_params: Sequence[int] | None = None,
        action_dropout_layer_params: Sequence[DropoutParams] | None = None,
        joint_fc_layer_params: Sequence[int] | None = None,
        joint_dropout_layer_params: Sequence[DropoutParams] | None = None,
        activation_fn: KerasOption = tf.nn.relu,
        output_activation_fn: KerasOption = None,
        kernel_initializer: KerasOption = None,
        last_kernel_initializer: KerasOption = None,
        last_layer: Layer | None = None,
        name: str = "CriticNetwork",
    ) -> None:
        super().__init__(input_tensor_spec, (), name)
        observation = (
            observation_conv_layer_params,
            observation_fc_layer_params,
            observation_dropout_layer_params,
        )
        action = (None, action_fc_layer_params, action_dropout_layer_params)
        joint = (None, joint_fc_layer_params, joint_dropout_layer_params)
        self.encoder = _towers.Towers(
            input_tensor_spec, [observation, action, joint], activation_fn, kernel_initializer
        )
        self.value = (
            _towers.create_value_layer(output_activation_fn, last_kernel_initializer)
            if last_layer is None
            else _layers.copy_layer(last_layer)
        )

    def call(
        self,
        inputs: ValueNest,
        step_type: ValueNest = (),
        network_state: ValueNest = (),
        training: bool = False,
    ) -> tuple[tf.Tensor, Nest]:
        features, _ = self.encoder(inputs, training=training)
        values = _projection.project_features(
            lambda rows: _layers.call_stateless_layer(self.value, rows, training),
            features,
            None,
            [],
        )
        return values, network_state
