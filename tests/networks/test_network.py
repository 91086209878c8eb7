import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.networks import mixed_network
from tfa_ppo._core import model_variables
from tfa_ppo.agents.ppo.ppo_actor_network import PPOActorNetwork
from tfa_ppo.errors import UserError
from tfa_ppo.networks import NestFlatten, NestMap, Sequential, network
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.actor_distribution_rnn_network import ActorDistributionRnnNetwork
from tfa_ppo.networks.encoding_network import EncodingNetwork
from tfa_ppo.networks.utils import BatchSquash
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.networks.value_rnn_network import ValueRnnNetwork
from tfa_ppo.specs.tensor_spec import BoundedTensorSpec

VECTOR_SPEC = tf.TensorSpec([4])
DICT_SPEC = {"a": VECTOR_SPEC, "b": VECTOR_SPEC}
CONTINUOUS_SPEC = BoundedTensorSpec([2], tf.float32, -1, 3)
INPUTS = np.random.default_rng(0).normal(size=(3, 5, 4)).astype(np.float32)
BOTH_KERAS = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])


def test_subclass_with_mixed_weights_trains_checkpoints_and_exports(tmp_path):
    mixed_network.check(tmp_path)


class Scaled(network.Network):
    def __init__(self, factor, name=None):
        super().__init__(name=name)
        self.factor = factor

    def build(self, input_shape):
        self.weight = self.add_weight("w", input_shape[1:], initializer="ones", regularizer="l2")

    def call(self, x, step_type, network_state):
        if tf.reduce_sum(x) < 0:
            x = -x
        return x * self.weight * self.factor, network_state


def test_subclass_builds_once_and_receives_only_declared_arguments():
    model = Scaled(2.0, name="my net")
    with pytest.raises(ValueError, match="my net has not been built"):
        _ = model.variables
    assert model.create_variables(VECTOR_SPEC) == VECTOR_SPEC
    branching = tf.function(lambda x: model(x, training=True), autograph=False)
    np.testing.assert_array_equal(branching(-tf.ones([1, 4]))[0], [[2, 2, 2, 2]])
    np.testing.assert_allclose(model.losses, [0.04])
    assert model.count_params() == 4


def test_copy_overrides_arguments_and_creates_new_weights():
    assert Scaled(2.0).copy(factor=3.0).factor == 3.0
    model = Sequential([keras.layers.Dense(2), NestMap(tf_keras.layers.Dense(2))], VECTOR_SPEC)
    copy = model.copy()
    assert model.create_variables() == copy.create_variables()
    assert len(model_variables.collect_variables(model, copy)) == 8
    copy.set_weights(model.get_weights())
    np.testing.assert_array_equal(copy(INPUTS)[0], model(INPUTS)[0])


def test_layers_can_be_listed_fetched_and_summarized():
    model, lines = Sequential([keras.layers.Dense(2, name="only")]), []
    network.create_variables(model, VECTOR_SPEC)
    model.summary(print_fn=lines.append)
    assert model.get_layer("only") is model.get_layer(index=-1) is model.layers[0]
    assert "10 parameters" in lines[0] and lines[2].split() == ["layers/0/kernel", "(4,", "2)"]


def test_create_variables_returns_distribution_spec():
    spec = ActorDistributionNetwork(VECTOR_SPEC, CONTINUOUS_SPEC).create_variables()
    assert spec.event_spec == tf.TensorSpec([2])
    assert network.create_variables(keras.layers.Dense(7), VECTOR_SPEC) == tf.TensorSpec([7])


@BOTH_KERAS
def test_preprocessing_layers_are_copied_unless_they_have_weights(library):
    built = library.layers.Dense(2)
    built(INPUTS[0])
    unbuilt = library.Sequential([library.layers.Lambda(lambda x: 2 * x), library.layers.Dense(2)])
    models = [
        EncodingNetwork(DICT_SPEC, {"a": unbuilt, "b": built}, library.layers.Concatenate())
        for _ in range(2)
    ]
    for model in models:
        np.testing.assert_allclose(
            model({"a": INPUTS, "b": INPUTS})[0][..., 2:], built(INPUTS), atol=1e-6
        )
    assert len(model_variables.collect_variables(models)) == 6


@BOTH_KERAS
def test_merge_layer_combiner_accepts_dict_observation(library):
    model = EncodingNetwork(DICT_SPEC, preprocessing_combiner=library.layers.Concatenate())
    np.testing.assert_array_equal(
        model({"a": INPUTS, "b": -INPUTS})[0], np.concatenate([INPUTS, -INPUTS], -1)
    )


@BOTH_KERAS
def test_shared_initializer_gives_layers_different_weights(library):
    initializer = library.initializers.GlorotUniform()
    model = EncodingNetwork(VECTOR_SPEC, fc_layer_params=(4, 4), kernel_initializer=initializer)
    model.create_variables()
    assert not np.array_equal(*model_variables.get_kernels(model))


@pytest.mark.parametrize("permanent", [False, True])
def test_only_permanent_dropout_is_active_at_inference(permanent):
    dropout = [{"rate": 0.5, "permanent": permanent}]
    model = ValueNetwork(VECTOR_SPEC, fc_layer_params=(32,), dropout_layer_params=dropout)
    assert np.array_equal(model(INPUTS)[0], model(INPUTS)[0]) != permanent
    assert not np.array_equal(model(INPUTS, training=True)[0], model(INPUTS, training=True)[0])


@pytest.mark.parametrize(
    "create_network",
    [
        lambda seed: ActorDistributionNetwork(VECTOR_SPEC, CONTINUOUS_SPEC, seed=seed),
        lambda seed: PPOActorNetwork().create_sequential_actor_net(
            (8,), CONTINUOUS_SPEC, seed=seed
        ),
    ],
)
def test_seed_determines_builtin_actor_weights(create_network):
    first, repeated, other = (create_network(seed)(INPUTS)[0].mean() for seed in (1, 1, 2))
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


@BOTH_KERAS
@pytest.mark.parametrize("class_name", ["LSTM", "GRU"])
def test_recurrent_layer_in_sequential_matches_keras_unroll(library, class_name):
    layer = getattr(library.layers, class_name)(3, return_sequences=True, return_state=True)
    expected, *final_state = layer(INPUTS)
    model = Sequential([NestMap({"x": layer}), NestFlatten(), lambda leaves: leaves[0]])
    outputs, state = model({"x": INPUTS}, model.get_initial_state(3))
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    np.testing.assert_allclose(tf.nest.flatten(state), final_state, atol=1e-5)
    tf.nest.assert_same_structure(state, model.state_spec)


def test_stacked_lstms_run_with_unknown_batch_and_time():
    model = ValueRnnNetwork(VECTOR_SPEC, lstm_size=(3, 2))
    signature = [tf.TensorSpec([None, None, 4]), tf.TensorSpec([None, None], tf.int32)]
    values, _ = tf.function(lambda x, step_type: model(x, step_type), signature)(
        INPUTS, np.zeros((3, 5), np.int32)
    )
    np.testing.assert_allclose(values[:, -1], model(INPUTS[:, -1])[0], atol=1e-6)


def test_builtin_actor_respects_action_minimum_and_mask():
    model = ActorDistributionNetwork(VECTOR_SPEC, BoundedTensorSpec([], tf.int32, 2, 4))
    distribution, _ = model(INPUTS[0], mask=np.tile([0, 0, 1], (5, 1)))
    np.testing.assert_array_equal(distribution.sample(), [4] * 5)


def test_batch_squash_round_trips():
    squash = BatchSquash(2)
    with pytest.raises(ValueError, match="call flatten"):
        squash.unflatten(INPUTS)
    np.testing.assert_array_equal(squash.flatten(INPUTS), INPUTS.reshape(15, 4))
    np.testing.assert_array_equal(squash.unflatten(INPUTS.reshape(15, 4)[:, 0]), INPUTS[..., 0])


@pytest.mark.parametrize(
    ("create_network", "message"),
    [
        (lambda: EncodingNetwork(DICT_SPEC), "preprocessing_combiner"),
        (
            lambda: EncodingNetwork(DICT_SPEC, {"c": keras.layers.Dense(1)}),
            "preprocessing_layers has",
        ),
        (lambda: ValueNetwork(VECTOR_SPEC, dropout_layer_params=[0.1]), "1 entries for 2"),
        (lambda: ValueNetwork(VECTOR_SPEC, conv_layer_params=[(1, 2)]), "conv_layer_params"),
        (lambda: ValueRnnNetwork(VECTOR_SPEC, input_dropout_layer_params=[0.1]), "not supported"),
        (lambda: ActorDistributionRnnNetwork(VECTOR_SPEC, CONTINUOUS_SPEC), "lstm_size"),
        (lambda: ActorDistributionNetwork(VECTOR_SPEC, VECTOR_SPEC)(INPUTS), "no finite bounds"),
        (lambda: Sequential([keras.layers.Dense(1)]).create_variables(), "no input spec"),
    ],
)
def test_invalid_arguments_raise_with_parameter_name(create_network, message):
    with pytest.raises(UserError, match=message):
        create_network()


@pytest.mark.filterwarnings("ignore:.*serializ")
@BOTH_KERAS
def test_copy_preserves_custom_initializers_and_activations(library):
    layers = [
        library.layers.Dense(3, kernel_initializer=library.initializers.RandomNormal()),
        library.layers.Dense(3, kernel_initializer=tf.compat.v1.variance_scaling_initializer()),
        library.layers.Dense(
            1,
            activation=lambda x: 2 * x,
            kernel_initializer=tf.zeros_initializer(),
            bias_initializer=tf.constant_initializer(-0.25),
        ),
    ]
    first = Sequential(layers)
    second = first.copy()
    for model in (first, second):
        assert model(tf.ones([1, 2]))[0].numpy().item() == -0.5
    for layer, copy in zip(first.layers[:2], second.layers[:2], strict=True):
        assert not np.allclose(layer.kernel.numpy(), copy.kernel.numpy())
