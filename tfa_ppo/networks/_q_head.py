"""The output layer of TF-Agents' built-in Q-networks."""

import keras
import tensorflow as tf

from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import _categorical
from tfa_ppo.errors import UserError
from tfa_ppo.networks._layers import KerasOption
from tfa_ppo.specs import tensor_spec


def count_actions(action_spec: SpecNest) -> int:
    """Returns the number of discrete actions of `action_spec`, which must have one element."""
    specs = tf.nest.flatten(tensor_spec.from_spec(action_spec))
    if len(specs) != 1 or tuple(specs[0].shape) not in ((), (1,)):
        raise UserError(
            f"A Q-network needs a single action of shape () or (1,), not {action_spec}."
        )
    return _categorical.count_choices(specs[0]).item()


def create_q_value_layer(
    action_spec: SpecNest, activation: KerasOption, dtype: tf.DType
) -> keras.layers.Dense:
    """Returns a dense layer with one Q-value per action, initially near -0.2."""
    return keras.layers.Dense(
        count_actions(action_spec),
        activation,
        kernel_initializer=keras.initializers.RandomUniform(-0.03, 0.03),
        bias_initializer=keras.initializers.Constant(-0.2),
        dtype=tf.as_dtype(dtype).name,
    )
