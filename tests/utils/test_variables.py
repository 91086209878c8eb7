import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfa_ppo._core import model_variables
from tfa_ppo.errors import UserError


class Keras3Container(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.old = tf_keras.layers.Dense(2, kernel_regularizer=tf_keras.regularizers.L2(2.0))
        self.log_std = tf.Variable([0.0])
        self.add_weight(shape=(3,))

    def call(self, x):
        return self.old(x)


def build_module():
    module = tf.Module()
    module.holder = Keras3Container()
    module.parts = {
        "new": keras.Sequential(
            [keras.layers.Dense(2, kernel_regularizer=keras.regularizers.L2(3))]
        ),
        "old": tf_keras.Sequential([tf_keras.layers.BatchNormalization()]),
    }
    module.shared_layers = [module.holder, module.parts["new"].layers[0]]
    for layer in (module.holder, *module.parts.values()):
        layer(tf.ones([1, 4]))
    return module


def test_named_lists_each_variable_once_under_stable_path():
    module = build_module()
    module.parts["new"].compile("adam", "mse", metrics=["mae"])
    assert (
        list(model_variables.get_variables_by_path(module))
        == list(model_variables.get_variables_by_path(build_module()))
        == [
            "holder/log_std",
            "holder/old/bias",
            "holder/old/kernel",
            "holder/trainable_variables/0",
            "parts/new/layers/0/bias",
            "parts/new/layers/0/kernel",
            "parts/old/layers/0/beta",
            "parts/old/layers/0/gamma",
            "parts/old/layers/0/moving_mean",
            "parts/old/layers/0/moving_variance",
        ]
    )
    assert len(model_variables.collect_variables(module, module.holder)) == 10
    assert all(isinstance(v, tf.Variable) for v in model_variables.collect_variables(module))


def test_frozen_layers_and_statistics_do_not_train():
    module = build_module()
    assert len(model_variables.collect_variables(module, trainable_only=True)) == 8
    module.parts["new"].trainable = module.holder.old.trainable = False
    assert len(model_variables.collect_variables(module, trainable_only=True)) == 4
    assert (
        model_variables.get_kernels(module)
        == model_variables.compute_regularization_losses(module)
        == []
    )


def test_regularizers_of_both_keras_versions_count_once():
    module = build_module()
    old, new = (np.sum(np.square(kernel)) for kernel in model_variables.get_kernels(module))
    losses = model_variables.compute_regularization_losses(module, module)
    np.testing.assert_allclose(losses, [2 * old, 3 * new], rtol=1e-5)


def test_state_transfers_between_separately_built_modules():
    source, target = (
        model_variables.get_variables_by_path(build_module()),
        model_variables.get_variables_by_path(build_module()),
    )
    model_variables.set_state(target, model_variables.get_state(source))
    for path, variable in source.items():
        np.testing.assert_array_equal(target[path], variable)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": [1.0]}, "no value for 'b'"),
        ({"a": [1.0], "b": [1.0], "c": [1.0]}, "unknown weight 'c'"),
        ({"a": [1.0], "b": [1.0, 2.0]}, r"'b' has shape \(2,\) where the network has \(1,\)"),
    ],
)
def test_mismatched_state_raises_before_any_assignment(state, message):
    named = {"a": tf.Variable([0.0]), "b": tf.Variable([0.0])}
    with pytest.raises(UserError, match=message):
        model_variables.set_state(named, state)
    assert named["a"].numpy() == [0.0]
