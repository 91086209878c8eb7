import keras
import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo import keras_layers
from tfa_ppo.errors import UserError
from tfa_ppo.keras_layers.permanent_variable_rate_dropout import PermanentVariableRateDropout
from tfa_ppo.networks import Sequential, layer_utils, utils
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.expand_dims_layer import ExpandDims
from tfa_ppo.networks.mask_splitter_network import MaskSplitterNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.specs import BoundedTensorSpec

layers = tf.keras.layers


def sample_normal(*shape):
    return tf.constant(np.random.normal(size=shape), tf.float32)


@pytest.mark.parametrize(
    "create_cell",
    [lambda: layers.GRUCell(3), lambda: layers.StackedRNNCells([layers.LSTMCell(3)])],
)
def test_reset_mask_matches_two_keras_rnn_calls(create_cell):
    cell, x = create_cell(), sample_normal(2, 4, 5)
    layer, reference = keras_layers.DynamicUnroll(cell), layers.RNN(cell, return_sequences=True)
    mask = tf.constant([[False, False, True, False], [False] * 4])
    outputs, _ = tf.function(lambda x, mask: layer(x, reset_mask=mask))(x, mask)
    np.testing.assert_allclose(outputs[1], reference(x)[1], atol=1e-5)
    np.testing.assert_allclose(outputs[0, 2:], reference(x[:, 2:])[0], atol=1e-5)
    _, state = layer(x[:, :3])
    np.testing.assert_allclose(
        layer(x[:, 3], initial_state=state)[0], reference(x)[:, 3], atol=1e-5
    )


@pytest.mark.parametrize(
    "create_recurrent_layer",
    [
        lambda: keras_layers.DynamicUnroll(layers.LSTMCell(3)),
        lambda: keras_layers.RNNWrapper(layers.GRU(3, return_state=True, return_sequences=True)),
    ],
)
def test_sequential_of_layers_matches_stepwise_calls_and_its_copy(create_recurrent_layer):
    network = Sequential(
        [
            keras_layers.InnerReshape([4], [2, -1]),
            keras_layers.SquashedOuterWrapper(layers.Flatten(), 2),
            create_recurrent_layer(),
            keras_layers.BiasLayer("ones"),
            layers.Dense(1),
            keras_layers.InnerReshape([1], []),
        ]
    )
    assert network.create_variables(tf.TensorSpec([4])) == tf.TensorSpec([])
    x, step_type, state = sample_normal(2, 3, 4), tf.constant([[0, 1, 0], [0, 1, 1]]), ()
    sequence_outputs, _ = network(x, step_type=step_type)
    for t in range(3):
        step, state = network(x[:, t], step_type=step_type[:, t], network_state=state)
        np.testing.assert_allclose(step, sequence_outputs[:, t], atol=1e-5)
    copy = network.copy()
    copy.create_variables(tf.TensorSpec([4]))
    assert len(network.trainable_variables) == 6
    assert not {id(v) for v in copy.variables} & {id(v) for v in network.variables}
    copy.set_weights(network.get_weights())
    np.testing.assert_allclose(copy(x, step_type=step_type)[0], sequence_outputs, atol=1e-6)


def test_rnn_wrapper_single_steps_match_unroll():
    layer = keras_layers.RNNWrapper(layers.LSTM(3, return_state=True, return_sequences=True))
    x = sample_normal(2, 2, 4)
    sequence_outputs, _ = layer(x)
    _, state = layer(x[:, 0])
    np.testing.assert_allclose(
        layer(x[:, 1], initial_state=state)[0], sequence_outputs[:, 1], atol=1e-5
    )


def test_reshaping_layers_work_in_functional_model():
    inputs = tf.keras.Input([6])
    model = tf.keras.Model(
        inputs, ExpandDims(0)(keras_layers.InnerReshape([None], [-1, 2])(inputs))
    )
    x = sample_normal(5, 6)
    assert tuple(model.output.shape) == (None, 1, 3, 2)
    np.testing.assert_array_equal(model(x), np.reshape(x, [5, 1, 3, 2]))
    with pytest.raises(ValueError, match=r"\(5, 6\) and \(5,\) are incompatible"):
        keras_layers.InnerReshape([5], [5, 1])(x)


def test_permanent_dropout_follows_rate_schedule():
    rate, ones = tf.Variable(0.0), tf.ones([1, 2000])
    apply_dropout = tf.function(PermanentVariableRateDropout(lambda: rate, permanent=True))
    assert np.mean(apply_dropout(ones) == 0) == 0
    rate.assign(0.75)
    assert np.mean(apply_dropout(ones) == 0) == pytest.approx(0.75, abs=0.05)
    assert np.any(apply_dropout(ones) != apply_dropout(ones))
    assert np.mean(PermanentVariableRateDropout(lambda: rate)(ones) == 0) == 0


def test_mlp_layers_builds_keras_model_with_distinct_initial_weights():
    stack = utils.mlp_layers(
        [(2, 2, 1)],
        (8, 8),
        (None, 0.5),
        kernel_initializer=tf.keras.initializers.GlorotUniform(),
        weight_decay_params=(0.1, None),
        name="tower/mlp",
    )
    assert [type(x).__name__ for x in stack] == ["Conv2D", "Flatten", "Dense", "Dense", "Dropout"]
    model = tf.keras.Sequential(stack)
    assert model(sample_normal(1, 3, 3, 1)).shape == (1, 8)
    assert not np.allclose(stack[2].kernel, stack[3].kernel)
    np.testing.assert_allclose(model.losses, [0.1 * np.sum(np.square(stack[2].kernel))], 1e-5)


def test_mask_splitter_passes_mask_only_with_passthrough_mask():
    spec = {"x": tf.TensorSpec([2]), "legal": tf.TensorSpec([3], tf.int32)}
    observation = {"x": sample_normal(1, 2), "legal": tf.constant([[0, 1, 0]])}

    def split_observation(observation):
        return observation["x"], observation["legal"]

    inner = ActorDistributionNetwork(spec["x"], BoundedTensorSpec([], tf.int32, 0, 2))
    actor = MaskSplitterNetwork(split_observation, inner, passthrough_mask=True)
    actor.create_variables(spec)
    np.testing.assert_array_equal(actor(observation)[0].probs_parameter(), [[0, 1, 0]])
    critic = MaskSplitterNetwork(split_observation, ValueNetwork(spec["x"]), input_tensor_spec=spec)
    assert critic.create_variables() == tf.TensorSpec([])

    lines = []
    layer_utils.print_summary(critic, print_fn=lines.append)
    assert len(lines) == 1 + len(critic.variables)
    with pytest.raises(UserError, match="layer_range"):
        layer_utils.print_summary(critic, layer_range=["a", "b"])


def test_builtin_network_accepts_dropout_schedule():
    dropout = [{"rate": lambda: 0.5, "permanent": True}]
    network = ValueNetwork(tf.TensorSpec([2]), fc_layer_params=(32,), dropout_layer_params=dropout)
    x = sample_normal(1, 2)
    assert network(x)[0] != network(x)[0]
    assert isinstance(network.encoder.dense[0], keras.layers.Dense)
