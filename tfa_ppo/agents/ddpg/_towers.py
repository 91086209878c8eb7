"""The encoder and the output layer of the two built-in critics."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _inputs
from tfa_ppo.networks._layers import KerasOption
from tfa_ppo.networks.encoding_network import EncodingNetwork
from tfa_ppo.networks.network import Network
from tfa_ppo.networks.utils import BatchSquash, clone_initializer

_LayerParams = Sequence[Any] | None


class Towers(Network):
    """Encodes an observation and an action separately, and then their concatenation.

    Args:
        input_tensor_spec: The specs of `(observation, action)`, each with one leaf.
        towers: The `(conv, fc, dropout)` layer parameters of the observation, action and joint
            encoders.
        activation: The activation of every layer.
        initializer: The kernel initializer. None selects uniform variance scaling.
    """

    def __init__(
        self,
        input_tensor_spec: Nest,
        towers: Sequence[tuple[_LayerParams, _LayerParams, _LayerParams]],
        activation: KerasOption,
        initializer: KerasOption,
    ) -> None:
        super().__init__(input_tensor_spec)
        for spec, input_name in zip(input_tensor_spec, ("observation", "action"), strict=True):
            if len(tf.nest.flatten(spec)) != 1:
                raise UserError(
                    f"Only a single {input_name} is supported, not {spec}; build the critic from "
                    "networks.Sequential and NestMap."
                )
        initializer = initializer or keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
        self.towers = [
            EncodingNetwork(None, None, None, *tower, activation, kernel_initializer=initializer)
            for tower in towers
        ]

    def call(self, inputs: Nest, training: bool = False) -> tuple[tf.Tensor, ValueNest]:
        batch_squash = BatchSquash(_inputs.get_outer_rank(inputs, self.input_tensor_spec))
        encodings = [
            tower(batch_squash.flatten(tf.nest.flatten(nest)[0]), training=training)[0]
            for tower, nest in zip(self.towers, inputs, strict=False)
        ]
        return batch_squash.unflatten(
            self.towers[2](tf.concat(encodings, 1), training=training)[0]
        ), ()


def create_value_layer(activation: KerasOption, initializer: KerasOption) -> keras.layers.Dense:
    """Returns a `Dense(1)`, whose kernel is by default uniform in [-0.003, 0.003]."""
    initializer = initializer or keras.initializers.RandomUniform(-0.003, 0.003)
    return keras.layers.Dense(1, activation, kernel_initializer=clone_initializer(initializer))
