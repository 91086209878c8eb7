"""Adapted state, layer losses and the training flag of the Keras layers in a `Network`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfa_ppo._core import model_variables
from tfa_ppo.errors import UserError
from tfa_ppo.networks.encoding_network import EncodingNetwork
from tfa_ppo.networks.network import Network
from tfa_ppo.networks.sequential import Sequential
from tfa_ppo.utils import common

pytestmark = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras_3", "keras_2"])
SPEC = tf.TensorSpec([1])
INPUTS = np.float32([[90], [110]])  # The mean is 100 and the standard deviation 10.
NORMALIZED = [[-1], [1]]


class Chain(Network):
    """Calls its layers without the `training` argument."""

    def __init__(self, *layers):
        super().__init__(SPEC)
        self.chain = list(layers)

    def call(self, inputs):
        for layer in self.chain:
            inputs = layer(inputs)[0] if isinstance(layer, Network) else layer(inputs)
        return inputs, ()


def create_normalization(library):
    layer = library.layers.Normalization()
    layer.build((None, 1))
    layer.adapt_mean.assign([100.0])
    layer.adapt_variance.assign([100.0])
    layer.finalize_state()
    return layer


@pytest.mark.parametrize("method", ["checkpoint", "set_weights", "soft_update"])
def test_restored_normalization_reaches_traced_function(library, method, tmp_path):
    source, target = Chain(create_normalization(library)), Chain(library.layers.Normalization())
    traced = tf.function(lambda: target(INPUTS)[0], autograph=False)
    target.create_variables()
    np.testing.assert_allclose(traced(), INPUTS)
    expected = NORMALIZED
    if method == "checkpoint":
        tf.train.Checkpoint(target).read(tf.train.Checkpoint(source).write(tmp_path / "ckpt"))
    elif method == "set_weights":
        target.set_weights(source.get_weights())
    else:
        common.soft_variables_update(source.weights, target.weights, tau=0.5)
        expected = (INPUTS - 50) / np.sqrt(50.5)
    np.testing.assert_allclose(traced(), expected, rtol=1e-5)


def create_scaling(library, deviation, convert=tf.identity):
    class Scaling(library.layers.Layer):
        def build(self, input_shape):
            initializer = library.initializers.Constant(deviation)
            self.deviation = self.add_weight(shape=(), initializer=initializer, trainable=False)
            self.finalize_state()

        def finalize_state(self):
            self.factor = 1 / convert(self.deviation)

        def call(self, inputs):
            return inputs * self.factor

    network = Chain(Scaling())
    network.create_variables()
    return network


def test_derived_state_follows_assigned_weights(library):
    source, target = create_scaling(library, 10.0), create_scaling(library, 1.0)
    traced = tf.function(lambda: target(INPUTS)[0], autograph=False)
    np.testing.assert_allclose(traced(), INPUTS)
    assert target.chain[0].factor.numpy() == 1
    common.soft_variables_update(source.weights, target.weights)
    np.testing.assert_allclose(traced(), INPUTS / 10, rtol=1e-6)
    np.testing.assert_allclose(target(INPUTS)[0], INPUTS / 10, rtol=1e-6)


def test_untraceable_finalize_state_raises(library):
    with pytest.raises(UserError, match=r"Scaling\.finalize_state .* cannot be traced"):
        create_scaling(library, 10.0, lambda weight: weight.numpy())(INPUTS)


def test_finalize_state_that_assigns_variable_and_attribute_raises(library):
    with pytest.raises(UserError, match="both variables and attributes"):
        create_scaling(library, 10.0, lambda weight: weight.assign(weight * 2))(INPUTS)


def test_finalize_state_that_assigns_variable_is_not_repeated(library):
    class Halving(library.layers.Layer):
        def build(self, input_shape):
            self.factor = self.add_weight(shape=(), initializer="ones", trainable=False)

        def finalize_state(self):
            self.factor.assign(self.factor / 2)

        def call(self, inputs):
            return inputs * self.factor

    network = Chain(Halving())
    network.create_variables()
    network.chain[0].finalize_state()
    np.testing.assert_allclose(network(INPUTS)[0], INPUTS / 2)


def test_assigned_mean_is_stored_in_normalization_variable(library):
    layer = create_normalization(library)
    layer.mean = tf.constant([[90.0]])
    assert layer.adapt_mean.numpy() == [90]
    np.testing.assert_allclose(layer(INPUTS), [[0], [2]])


def test_copy_keeps_adapted_statistics(library):
    layer = create_normalization(library)
    for network in (Sequential([layer], SPEC), EncodingNetwork(SPEC, layer)):
        np.testing.assert_allclose(network.copy()(INPUTS)[0], NORMALIZED)


def test_preprocessing_keeps_adapted_vocabulary(library):
    lookup = library.layers.IntegerLookup()
    lookup.set_vocabulary([7, 3])
    network = EncodingNetwork(tf.TensorSpec([1], tf.int64), lookup)
    for candidate in (network, network.copy()):
        np.testing.assert_array_equal(candidate(np.int64([[3], [7], [5]]))[0], [[2], [1], [0]])


def test_target_network_with_other_vocabulary_raises(library):
    source, target = (Chain(library.layers.IntegerLookup(vocabulary=[key])) for key in (3, 7))
    with pytest.raises(UserError, match="vocabulary"):
        common.maybe_copy_target_network_with_checks(source, target)


@pytest.mark.parametrize("trainable", [True, False])
def test_copy_shares_built_preprocessing_only_if_frozen(library, trainable):
    layer = library.layers.Dense(3, trainable=trainable)
    layer(INPUTS)
    network = EncodingNetwork(SPEC, layer)
    copy = network.copy()
    copy.create_variables()
    assert len(model_variables.collect_variables(network, copy)) == (4 if trainable else 2)


def test_losses_count_each_layer_call_of_last_network_call(library):
    layer = library.layers.Activation("linear", activity_regularizer=library.regularizers.L1(1.0))
    inner = Chain(layer)
    network = Chain(layer, inner)
    network(2 * INPUTS)
    network(INPUTS)
    np.testing.assert_allclose(network.losses, [100, 100])
    np.testing.assert_allclose(inner.losses, [100])


def test_losses_include_activity_regularizer_of_recurrent_layer(library):
    network = Sequential([library.layers.GRU(2, activity_regularizer=library.regularizers.L2(1.0))])
    outputs, _ = network(INPUTS / 100)
    np.testing.assert_allclose(network.losses, [np.sum(outputs**2) / 2], rtol=1e-5)


def test_loss_inside_branch_raises(library):
    layer = library.layers.Activation("linear", activity_regularizer=library.regularizers.L1(1.0))
    network = Chain(lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: layer(x), lambda: x))
    with pytest.raises(UserError, match="inside a loop"):
        tf.function(lambda x: (network(x), network.losses), autograph=False)(INPUTS)


def test_layers_inherit_training_from_network(library):
    dropout, ones = library.layers.Dropout(0.5, seed=0), np.ones([64, 1], np.float32)
    for network in (Chain(dropout), Chain(Chain(dropout)), Chain(Sequential([dropout]))):
        assert set(network(ones, training=True)[0].numpy().flat) == {0, 2}
        np.testing.assert_array_equal(network(ones)[0], ones)
    disabled = Chain(lambda x: dropout(x, training=False))
    np.testing.assert_array_equal(disabled(ones, training=True)[0], ones)
    np.testing.assert_array_equal(dropout(ones), ones)
