"""The private members of optimizers in use. A failure says what an upgrade broke."""

import keras
import pytest
import tensorflow as tf
import tf_keras

from tfa_ppo._core.private_api import optimizers

V1 = tf.compat.v1.train


@pytest.mark.parametrize(
    ("make_optimizer", "function_count"),
    [
        (V1.AdamOptimizer, 4),
        (V1.RMSPropOptimizer, 4),
        (V1.AdadeltaOptimizer, 3),
        (tf_keras.optimizers.legacy.Adam, 3),
        (lambda rate: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(rate)), 1),
        (
            lambda rate: tf_keras.mixed_precision.LossScaleOptimizer(
                tf_keras.optimizers.legacy.SGD(rate)
            ),
            1,
        ),
    ],
)
def test_hyperparameter_mappings_hold_every_function(make_optimizer, function_count):
    functions = [lambda: 0.5 for _ in range(function_count)]
    mappings = optimizers.get_hyperparameter_mappings(make_optimizer(*functions))
    names = optimizers.CALLABLE_HYPERPARAMETERS
    values = [mapping[name] for mapping in mappings for name in names & mapping.keys()]
    assert set(functions) == set(filter(callable, values)), "train would freeze a function."


def test_step_variable_and_moving_average_are_found():
    weight, optimizer = keras.Variable([2.0]), keras.optimizers.SGD(1.0, use_ema=True)
    optimizer.apply_gradients([(tf.ones([1]), weight)])
    assert optimizers.get_step_variable(vars(optimizer)).numpy() == 1
    assert optimizers.get_moving_average(optimizer, weight).numpy() == [1.0]
