"""Keras layers behave as under `fit`, or raise an error that names the layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

from tfa_ppo.distributions import masks, ops
from tfa_ppo.errors import UserError
from tfa_ppo.networks import Sequential, _keras_rules, actor_critic
from tfa_ppo.networks._calling import call_network
from tfa_ppo.networks.actor_distribution_rnn_network import ActorDistributionRnnNetwork
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec

Dense = keras.layers.Dense
VECTOR_SPEC = ArraySpec([4], np.float32)
DISCRETE_SPEC = BoundedArraySpec([], np.int64, 0, 2)
INPUTS = np.random.default_rng(0).normal(size=(3, 2, 4)).astype(np.float32)
STEP_TYPES = tf.ones([3, 2], tf.int32)
BOTH_KERAS = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras_3", "keras_2"])


@BOTH_KERAS
@pytest.mark.parametrize("traced", [False, True])
def test_recorded_losses_match_keras_model_losses(library, traced):
    class Penalized(library.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(x**4))
            return x

    shared_layer = library.layers.Dense(4, activity_regularizer=library.regularizers.L2(0.5))
    penalized, inputs = Penalized(), library.Input([4])
    model = library.Model(inputs, penalized(shared_layer(shared_layer(inputs))))
    network = Sequential([shared_layer, shared_layer, penalized])

    def sum_losses(x):
        with _keras_rules.record_losses(network) as losses:
            network(x)
        assert len(losses) == 3
        return tf.add_n(losses)

    recorded = (tf.function(sum_losses) if traced else sum_losses)(INPUTS[:, 0])
    model(INPUTS[:, 0])
    np.testing.assert_allclose(recorded, sum(model.losses), 1e-5)


def test_loss_added_in_recurrent_cell_raises_with_layer_name():
    cell = keras.layers.GRUCell(2, activity_regularizer="l2", name="memory")
    network = Sequential([cell])
    network.create_variables(VECTOR_SPEC)

    @tf.function(autograph=False)
    def call_with_recorded_losses():
        with _keras_rules.record_losses(network):
            return network(INPUTS)

    with pytest.raises(UserError, match="memory adds a loss inside a loop"):
        call_with_recorded_losses()


@BOTH_KERAS
def test_nested_stateful_layer_raises(library):
    def create_model():
        memory = library.layers.LSTM(3, stateful=True, name="memory")
        return library.Sequential([library.layers.Reshape([1, 4]), memory])

    with pytest.raises(UserError, match="memory is stateful"):
        actor_critic.build(VECTOR_SPEC, DISCRETE_SPEC, actor_network=create_model)
    with pytest.raises(UserError, match="is stateful"):
        Sequential([create_model()]).create_variables(VECTOR_SPEC)


def test_non_tensorflow_backend_raises_with_hint(monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(UserError, match=r"running on jax.*KERAS_BACKEND=tensorflow"):
        actor_critic.build(VECTOR_SPEC, DISCRETE_SPEC)


def test_model_with_untracked_or_no_weights_raises():
    untracked_layer = Dense(3)

    def create_model_with_untracked_layer():
        return keras.Sequential([Dense(4), keras.layers.Lambda(lambda x: untracked_layer(x))])

    with pytest.raises(UserError, match=r"actor_network uses .*kernel.*does not hold"):
        actor_critic.build(
            VECTOR_SPEC, DISCRETE_SPEC, actor_network=create_model_with_untracked_layer
        )
    with pytest.raises(UserError, match="critic_network has no weights"):
        actor_critic.build(
            VECTOR_SPEC, DISCRETE_SPEC, critic_network=keras.layers.Lambda(lambda x: x[:, 0])
        )


def create_default_actor():
    actions = {"move": DISCRETE_SPEC, "aim": BoundedArraySpec([2], np.float32, -2, 2)}
    return actor_critic.build(
        VECTOR_SPEC, actions, hidden_sizes=(4,), memory="lstm", memory_size=3
    )[0]


def create_rnn_actor():
    return ActorDistributionRnnNetwork(
        VECTOR_SPEC, DISCRETE_SPEC, None, None, None, (4,), None, (3,), ()
    )


def create_softmax_actor():
    return actor_critic.build(
        VECTOR_SPEC, DISCRETE_SPEC, actor_network=lambda: Dense(3, "softmax")
    )[0]


def create_distribution_actor():
    return Sequential([Dense(3), lambda logits: tfp.distributions.Categorical(logits)], VECTOR_SPEC)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize(
    "create_network",
    [create_default_actor, create_rnn_actor, create_softmax_actor, create_distribution_actor],
)
def test_mixed_precision_outputs_are_float32_and_match_full_precision(policy, create_network):
    keras.utils.set_random_seed(0)
    full = create_network()
    full.create_variables()
    keras.config.set_dtype_policy(policy)
    try:
        mixed = create_network()
        mixed.create_variables()
    finally:
        keras.config.set_dtype_policy("float32")
    mixed.set_weights(full.get_weights())
    assert policy.removeprefix("mixed_") in _keras_rules.get_compute_dtypes(mixed)
    outputs = [call_network(network, INPUTS, STEP_TYPES, (), False)[0] for network in (mixed, full)]
    entropies = [ops.entropy(output, 2) for output in outputs]
    assert entropies[0].dtype == tf.float32
    np.testing.assert_allclose(*entropies, atol=0.02)
    if create_network is not create_default_actor:
        masked = masks.apply(outputs[0], tf.constant([[[0, 1, 0]] * 2] * 3), DISCRETE_SPEC, 2)
        np.testing.assert_array_equal(ops.entropy(masked, 2), 0)
