import random

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo._core import model_variables
from tfa_ppo.distributions import ops
from tfa_ppo.errors import UserError
from tfa_ppo.networks import Sequential, actor_critic
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec

Dense = keras.layers.Dense
VECTOR_SPEC = ArraySpec([4], np.float32)
DISCRETE_SPEC = BoundedArraySpec([], np.int64, 0, 2)
CONTINUOUS_SPEC = BoundedArraySpec([2], np.float32, 0, 4)
INPUTS = np.random.default_rng(0).normal(size=(3, 2, 4)).astype(np.float32)


def build_actor(source, action_spec=DISCRETE_SPEC, observation_spec=VECTOR_SPEC, **settings):
    return actor_critic.build(observation_spec, action_spec, actor_network=source, **settings)[0]


def create_sequential(*layers):
    return keras.Sequential(list(layers))


class SoftmaxModel(keras.Model):
    def __init__(self, state_size, action_size):
        super().__init__()
        self.sizes = (state_size, action_size)
        self.dense = Dense(action_size)

    def call(self, x):
        return tf.nn.softmax(self.dense(x))


class GaussianModel(keras.Model):
    def __init__(self, action_spec):
        super().__init__()
        self.dense = Dense(action_spec.shape[0])
        self.log_std = tf.Variable([-1.0, 1.0])

    def call(self, x):
        return tfp.distributions.MultivariateNormalDiag(self.dense(x), tf.exp(self.log_std))


def create_linear_model(obs_dim, n_actions):
    return create_sequential(keras.Input([obs_dim]), Dense(n_actions))


@pytest.mark.parametrize(
    ("source", "output"),
    [
        (lambda: create_sequential(Dense(3)), "auto"),
        (lambda: create_sequential(Dense(3, "softmax")), "auto"),
        (lambda: create_sequential(Dense(3), keras.layers.Softmax()), "auto"),
        (lambda: create_sequential(Dense(3, lambda x: tf.exp(x) / 1e3)), "probabilities"),
        (SoftmaxModel, "auto"),
        (create_linear_model, "logits"),
        (f"{__name__}:create_linear_model", "auto"),
        (
            lambda observation_spec: create_sequential(
                keras.Input(observation_spec.shape), Dense(3)
            ),
            "auto",
        ),
    ],
)
def test_actor_factory_variants_output_softmax_of_last_layer(source, output):
    actor = build_actor(source, actor_output=output)
    bias, kernel = actor.trainable_variables
    np.testing.assert_allclose(
        actor(INPUTS)[0].probs_parameter(), tf.nn.softmax(INPUTS @ kernel + bias), atol=1e-5
    )


def test_underflowing_keras_softmax_keeps_exact_log_probability():
    dense = Dense(3, "softmax", kernel_initializer="zeros")
    actor = build_actor(create_sequential(dense))
    dense.bias.assign([0, -200, 0])
    log_prob = tf.function(lambda x: ops.log_prob(actor(x)[0], tf.ones([3, 2], tf.int64), 2))(
        INPUTS
    )
    np.testing.assert_allclose(log_prob, -200 - np.log(2))


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_multi_binary_action_uses_one_output_per_bit(activation):
    actor = build_actor(
        create_sequential(Dense(3, activation)), BoundedArraySpec([3], np.int8, 0, 1)
    )
    bias, kernel = actor.trainable_variables
    ones = actor(INPUTS)[0].probs_parameter()[..., 1]
    np.testing.assert_allclose(ones, tf.sigmoid(INPUTS @ kernel + bias), atol=1e-6)


def test_model_outputs_are_unscaled_means_with_trainable_stddev():
    dense = Dense(2)
    actor = build_actor(create_sequential(dense), CONTINUOUS_SPEC)
    stored = ops.parameters(actor(INPUTS)[0], 2)
    np.testing.assert_allclose(stored["loc"], dense(INPUTS), atol=1e-6)
    np.testing.assert_allclose(stored["scale"], 2)
    assert len(actor.trainable_variables) == 3


def test_returned_distribution_keeps_time_axis_and_trains_raw_variable():
    actor = build_actor(GaussianModel, CONTINUOUS_SPEC)

    @tf.function(jit_compile=True, autograph=False)
    def compute_gradients(x):
        with tf.GradientTape() as tape:
            log_prob = ops.log_prob(actor(x)[0], tf.ones([3, 2, 2]), 2)
        return log_prob, tape.gradient(log_prob, actor.trainable_variables)

    log_prob, actual_gradients = compute_gradients(INPUTS)
    bias, kernel, log_std = actor.trainable_variables
    expected = tfp.distributions.Normal(INPUTS @ kernel + bias, tf.exp(log_std)).log_prob(1.0)
    np.testing.assert_allclose(log_prob, np.sum(expected, -1), rtol=1e-5)
    assert all(np.any(gradient) for gradient in actual_gradients)


def test_nested_actions_accept_concatenated_or_nested_outputs():
    inputs = keras.Input([4])
    aim, move = Dense(2)(inputs), Dense(3)(inputs)
    spec = {"move": DISCRETE_SPEC, "aim": CONTINUOUS_SPEC}
    nested = build_actor(keras.Model(inputs, {"move": move, "aim": aim}), spec)
    concatenated = build_actor(keras.Model(inputs, keras.layers.Concatenate()([aim, move])), spec)
    stored = [ops.parameters(actor(INPUTS)[0], 2) for actor in (nested, concatenated)]
    tf.nest.map_structure(np.testing.assert_array_equal, *stored)


def test_state_size_counts_the_encoded_observation():
    spec = {"cell": BoundedArraySpec([], np.int32, 0, 4), "pos": VECTOR_SPEC}
    assert build_actor(SoftmaxModel, observation_spec=spec).body.model.sizes == (9, 3)


def test_layers_shared_with_the_critic_are_counted_once():
    body = Dense(5)
    actor, critic = actor_critic.build(
        VECTOR_SPEC,
        DISCRETE_SPEC,
        actor_network=create_sequential(body, Dense(3)),
        critic_network=create_sequential(body, Dense(1)),
    )
    assert len(model_variables.collect_variables(actor, critic)) == 6
    assert critic(INPUTS)[0].shape == (3, 2)


def test_seed_determines_factory_weights_and_preserves_global_generator():
    first, repeated, other = (
        build_actor(create_linear_model, seed=s).get_weights()[1] for s in (0, 0, 1)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)
    before = random.getstate()
    actor_critic.build(
        VECTOR_SPEC,
        DISCRETE_SPEC,
        actor_network=create_linear_model,
        critic_network=lambda: Dense(1),
    )
    assert random.getstate() == before


def test_dropout_and_batch_normalization_act_only_when_training():
    actor = build_actor(
        create_sequential(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), Dense(3))
    )
    before = actor(INPUTS)[0].logits
    np.testing.assert_array_equal(actor(INPUTS)[0].logits, before)
    assert not np.allclose(actor(INPUTS, training=True)[0].logits, before)


def test_recurrent_network_output_depends_on_state():
    actor = build_actor(Sequential([keras.layers.GRU(5), Dense(3)]), memory="gru")
    first, state = actor(INPUTS[:, 0], network_state=actor.get_initial_state(3))
    assert not np.allclose(actor(INPUTS[:, 0], network_state=state)[0].logits, first.logits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"actor_network": lambda: create_sequential(Dense(5))},
            "returned 5 numbers for action; it needs 3",
        ),
        (
            {"actor_network": lambda: create_sequential(Dense(3)), "action_spec": CONTINUOUS_SPEC},
            "needs 2 means",
        ),
        ({"actor_network": create_linear_model, "actor_output": "probabilities"}, "use 'logits'"),
        ({"actor_network": lambda: create_linear_model(7, 3)}, r"failed on .* shape \(4,\)"),
        ({"actor_network": lambda a, b, c: None}, "needs the arguments"),
        ({"actor_network": lambda: 1 / 0}, r"create actor_network: Zero.*test_user_models.py:\d+"),
        (
            {"critic_network": lambda: create_sequential(keras.layers.Lambda(lambda x: {}[0]))},
            "critic_network",
        ),
        ({"actor_network": lambda: 3}, "must return a Keras model"),
        ({"actor_network": lambda: GaussianModel(CONTINUOUS_SPEC)}, r"draws shape \(2,\)"),
        ({"actor_network": create_linear_model, "memory": "lstm"}, "memory=lstm applies"),
        ({"actor_network": create_linear_model, "shared_trunk": True}, "shared_trunk applies"),
        ({"critic_network": create_linear_model}, r"returned \(3,\).*Dense\(1\)"),
    ],
)
def test_incompatible_model_raises_single_line_error(settings, message):
    with pytest.raises(UserError, match=message) as raised:
        actor_critic.build(
            **{"observation_spec": VECTOR_SPEC, "action_spec": DISCRETE_SPEC, **settings}
        )
    assert "\n" not in str(raised.value)
