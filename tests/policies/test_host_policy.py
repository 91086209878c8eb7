"""Tests that a policy's NumPy program matches its graph."""

import multiprocessing

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.policies import without_tensorflow
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo._numpy_inference.op_translation import Unsupported
from tfa_ppo._numpy_inference.program import KERNELS, Runner
from tfa_ppo._numpy_inference.translation import Translation
from tfa_ppo.distributions import ops
from tfa_ppo.errors import TrainingError
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import array_spec
from tfa_ppo.specs.array_spec import BoundedArraySpec as Spec
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.trajectories.policy_step import PolicyStep

VECTOR = Spec((3,), np.float32, -2, 2)
DISCRETE = Spec((), np.int64, 0, 2)
CASES = {
    "discrete": (VECTOR, DISCRETE, {}),
    "box": (Spec((2, 2), np.float32, -2, 2), Spec((2, 1), np.float32, 0, 5), {"activation": "elu"}),
    "masked_nests_lstm": (
        {"id": DISCRETE, "x": (VECTOR, VECTOR), "action_mask": Spec((5,), np.int8, 0, 1)},
        {"many": Spec((2,), np.int32, [1, 0], [2, 2]), "push": VECTOR},
        {"memory": "lstm", "memory_size": 4, "activation": "relu"},
    ),
    "shared_gru": (VECTOR, DISCRETE, {"memory": "gru", "memory_size": 4, "shared_trunk": True}),
    "board": (Spec((3, 3, 2), np.uint8, 0, 1), DISCRETE, {}),
}


def randomize_weights(agent, rng):
    for variable in agent.trainable_variables:
        variable.assign(rng.normal(0, 0.4, variable.shape))


def create_agent_and_time_step(case, batch_size=6):
    observation_spec, action_spec, settings = CASES[case]
    config = PPOConfig(hidden_sizes=(8,), **settings)
    agent = agent_factory.build_agent(config, ts.time_step_spec(observation_spec), action_spec)
    rng = np.random.default_rng(0)
    randomize_weights(agent, rng)
    observation = array_spec.sample_spec_nest(
        observation_spec, np.random.RandomState(0), (batch_size,)
    )
    if isinstance(observation, dict):
        observation["action_mask"][:, [0, 3]] = 1
    agent.update_observation_normalizer(observation)
    step = ts.restart(observation, batch_size)
    return agent, step._replace(step_type=np.arange(batch_size, dtype=np.int32) % 2), rng


def assert_close(left, right):
    tf.nest.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), left, right, check_types=False
    )


@pytest.mark.parametrize("case", CASES)
def test_actions_states_and_log_probabilities_match_graph(case):
    agent, step, rng = create_agent_and_time_step(case)
    greedy, sampler = HostPolicy(agent.policy), HostPolicy(agent.collect_policy)
    assert greedy.uses_numpy(6) and sampler.uses_numpy(6)
    for _ in range(2):  # The second iteration follows a change of weights.
        state = tf.nest.map_structure(lambda x: x + 0.3, greedy.get_initial_state(6))
        assert_close(greedy.action(step, state), agent.policy.action(step, state))
        state = tf.nest.map_structure(lambda x: x - 0.2, sampler.get_initial_state(6))
        sampled, distribution = (
            sampler.action(step, state),
            agent.collect_policy.distribution(step, state),
        )
        assert_close(sampled.state, distribution.state)
        assert_close(
            sampled.info["log_probability"], ops.log_prob(distribution.action, sampled.action, 1)
        )
        randomize_weights(agent, rng)
        greedy.refresh()
        sampler.refresh()


@pytest.mark.parametrize("batch_size", [1, 4000])  # Small batches draw noise for many calls.
def test_samples_follow_distribution(batch_size):
    for case in ("discrete", "box"):
        agent, step, _ = create_agent_and_time_step(case)
        step = tf.nest.map_structure(lambda x: np.repeat(x[:1], batch_size, 0), step)
        actor = HostPolicy(agent.collect_policy)
        actions = np.concatenate([actor.action(step).action for _ in range(4000 // batch_size)])
        distribution = agent.collect_policy.distribution(step).action
        if case == "discrete":
            assert (
                np.abs(np.bincount(actions) / 4000 - distribution.probs_parameter()[0]).max() < 0.03
            )
        else:
            standard = ((actions - distribution.mean()) / distribution.stddev()).numpy()
            assert len(np.unique(standard[:, 0])) > 3990
            assert np.abs([standard.mean(0), standard.std(0) - 1]).max() < 0.06


def test_refresh_advances_random_stream_and_restore_repeats_it():
    agent, step, _ = create_agent_and_time_step("box")
    actor, saved = HostPolicy(agent.collect_policy), agent.get_state()
    actions = []
    for restore in (False, False, True):
        if restore:
            agent.set_state(saved)
        actor.refresh()
        actions.append(actor.action(step).action)
    assert not np.array_equal(actions[0], actions[1])
    np.testing.assert_array_equal(actions[0], actions[2])


def test_load_recomputes_derived_values_only_if_weights_changed(monkeypatch):
    weight, x, calls = tf.Variable([1.0, 4.0]), np.ones(2, np.float32), []
    translation = Translation(lambda _, x: [x + tf.sqrt(weight)], [x])
    monkeypatch.setitem(KERNELS, "Sqrt", lambda x: calls.append(x) or np.sqrt(x))
    runner, actual = Runner(translation.program), []
    for value in (4.0, 4.0, 9.0):
        weight.assign([1.0, value])
        runner.load(translation.read_weights(), None)
        actual.append(runner([x])[0][1])
    assert (actual, len(calls)) == ([3, 3, 4], 2)


def test_padding_and_segment_sums_match_graph():
    x, segment_ids = np.arange(1, 9, dtype=np.float32).reshape(4, 2), np.int32([2, -1, 0, 2])
    translation = Translation(
        lambda _, x, ids: [tf.pad(x, [[1, 0], [2, 3]]), tf.math.unsorted_segment_sum(x, ids, 4)],
        [x, segment_ids],
    )
    assert translation.find_mismatch() is None


def test_load_recomputes_output_modified_in_place():
    weight, x = tf.Variable([1.0, 4.0]), np.ones(2, np.float32)
    translation = Translation(lambda _, x: [tf.sqrt(weight)], [x])
    runner = Runner(translation.program)
    for _ in range(2):
        runner.load(translation.read_weights(), None)
        (output,) = runner([x])
        assert output.tolist() == [1, 2]
        output[:] = 0


def test_invalid_inputs_report_field_and_env_index():
    agent, step, _ = create_agent_and_time_step("masked_nests_lstm")
    actor = HostPolicy(agent.collect_policy)
    state = actor.get_initial_state(6)
    with pytest.raises(ValueError, match="policy_state"):
        actor.action(step)
    step.observation["action_mask"][4] = 0
    with pytest.raises(TrainingError, match="environment 4 allows no action"):
        actor.action(step, state)
    step.step_type[4] = ts.StepType.LAST
    assert np.isfinite(actor.action(step, state).info["log_probability"]).all()
    step.observation["x"][1][2, 0] = np.nan
    with pytest.raises(TrainingError, match="Environment 2 gave nan in observation/x/1"):
        actor.action(step, state)


X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


def run_translated(function):
    translation = Translation(lambda seed, x: tf.nest.flatten(function(x)), [X[::-1] / 2])
    assert translation.find_mismatch() is None
    runner = Runner(translation.program)
    runner.load([], None)
    return runner([X])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [tf.nn.softmax(x), tf.sigmoid(x), tf.nn.softplus(x), tf.nn.leaky_relu(x)],
        lambda x: [
            x[::-1, None, 1:-1],
            x[..., 2],
            tf.unstack(x, axis=1),
            tf.split(x, [1, -1, 2], 1),
        ],
        lambda x: [tf.reduce_mean(x, 0), tf.reduce_max(x, -1, True), tf.reduce_any(x > 1, 1)],
        lambda x: [
            tf.stack([x, -x], 1),
            tf.tile(x, [1, 2]),
            tf.transpose(x),
            tf.gather(x, [5, 0], axis=1),
        ],
        lambda x: tf.one_hot(tf.argmax(x, 1), 6) + tf.fill(tf.shape(x), 2.0) ** x,
        lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmax(-x, 1), x),
        # Constant folding, with inputs that `tf.raw_ops` renames and with list attributes.
        lambda x: [x / tf.reduce_sum(tf.ones_like(x), 0), x * tf.reduce_prod(X, 1, True)],
        lambda x: [x + tf.cumsum(X, 1), x * tf.reverse(X, [0]), x - tf.where(X > 0, X, 1.0)],
        lambda x: [x + tf.squeeze(tf.nn.avg_pool1d(X[..., None], 2, 1, "SAME"), [2])],
    ],
)
def test_kernels_match_tensorflow(function):
    for actual, expected in zip(
        run_translated(function), tf.nest.flatten(function(tf.constant(X))), strict=True
    ):
        assert actual.dtype == expected.numpy().dtype
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_side_effects_and_stateful_random_ops_are_unsupported():
    calls = tf.Variable(0.0)
    for function in (lambda x: (calls.assign_add(1), x)[1], lambda x: x + tf.random.normal([])):
        with pytest.raises(Unsupported):
            run_translated(function)


@pytest.mark.slow
def test_program_gives_same_outputs_in_process_without_tensorflow():
    agent, step, _ = create_agent_and_time_step("masked_nests_lstm")
    policy = HostPolicy(agent.collect_policy)
    state = policy.get_initial_state(6)
    local_steps = [policy.action(step, state) for _ in range(70)]  # More than one batch of noise.
    translation, seed = policy.get_translation(6), agent.collect_policy.random_stream.state.numpy()
    job = (
        translation.program,
        translation.read_weights(),
        seed,
        tf.nest.flatten((step, state)),
        70,
    )
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        remote_outputs, has_tensorflow = pool.apply_async(without_tensorflow.act, job).get(60)
    assert not has_tensorflow
    for local, remote in zip(local_steps, remote_outputs, strict=True):
        np.testing.assert_equal(remote[:-1], tf.nest.flatten(local))  # The last marks empty masks.


class NetworkPolicy(TFPolicy):
    """Returns the action `network(observation)`."""

    def __init__(self, network, observation_spec=VECTOR):
        super().__init__(ts.time_step_spec(observation_spec), Spec((3,), np.float32, -1e9, 1e9))
        self.network = network

    def _action(self, time_step, policy_state, seed=None):
        return PolicyStep(tf.cast(self.network(time_step.observation), tf.float32))


STEP = ts.restart(X[:, :3].copy(), 4)


def test_output_mismatch_falls_back_to_graph(caplog):
    policy = NetworkPolicy(
        lambda x: tf.math.log(tf.sigmoid(x - 30))
    )  # NumPy's sigmoid gives 0 here.
    host_policy = HostPolicy(policy)
    for _ in range(2):
        np.testing.assert_allclose(
            host_policy.action(STEP).action, STEP.observation - 30, rtol=1e-5
        )
        host_policy.refresh()
    [warning] = caplog.messages
    assert "differ from those of its graph" in warning


def test_error_during_translation_falls_back_to_graph(monkeypatch):
    monkeypatch.setitem(KERNELS, "Tanh", lambda x: x.missing_attribute)
    host_policy = HostPolicy(NetworkPolicy(tf.tanh))
    assert not host_policy.uses_numpy(4)
    np.testing.assert_allclose(
        host_policy.action(STEP).action, np.tanh(STEP.observation), rtol=1e-5
    )


@pytest.mark.parametrize("case", ["discrete", "box"])
def test_wrong_kernel_before_random_op_is_detected(case, monkeypatch):
    agent, _, _ = create_agent_and_time_step(case)
    monkeypatch.setitem(KERNELS, "MatMul", lambda x, y: 1.05 * np.dot(x, y))
    assert not HostPolicy(agent.sampling_policy).uses_numpy(1)


def test_large_activations_pass_verification():
    wide = Spec((20,), np.float32, -1e7, 1e7)
    config = PPOConfig(hidden_sizes=(32,), activation="relu", normalize_observations=False)
    agent = agent_factory.build_agent(config, ts.time_step_spec(wide), VECTOR)
    assert HostPolicy(agent.collect_policy).uses_numpy(64)


def test_embedding_of_unbounded_ids_runs_in_numpy():
    table = tf.Variable(X[:, :3])
    assert HostPolicy(
        NetworkPolicy(lambda ids: tf.gather(table.value(), ids), tf.TensorSpec([], tf.int32))
    ).uses_numpy(16)


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_actions_equal_graph(precision):
    network = keras.Sequential([keras.layers.Dense(n, "tanh", dtype=precision) for n in (64, 3)])
    network.build((None, 3))
    policy = NetworkPolicy(network)
    host_policy = HostPolicy(policy)
    assert not host_policy.uses_numpy(4)
    np.testing.assert_array_equal(
        host_policy.action(STEP).action, tf.function(policy.action)(STEP).action
    )


def test_stateful_layer_advances_once_per_action():
    layer = keras.layers.SimpleRNN(3, stateful=True)
    layer.build((4, 1, 3))
    policy = NetworkPolicy(lambda x: layer(x[:, None]))
    host_policy = HostPolicy(policy)
    actual = [host_policy.action(STEP).action for _ in range(3)]
    layer.reset_state()
    assert_close(actual, [policy.action(STEP).action for _ in range(3)])
    assert not np.allclose(actual[0], actual[1])


@pytest.mark.parametrize(
    ("strides", "padding", "dilations"),
    [(1, "VALID", 1), ((2, 1), "SAME", 1), (3, "SAME", 1), (1, "SAME", 2)],
)
def test_small_convolutions_match_tensorflow(strides, padding, dilations):
    rng = np.random.default_rng(0)
    images, kernel = (rng.normal(size=s).astype("float32") for s in ((3, 7, 6, 2), (3, 2, 2, 4)))

    def convolve(_, x):
        return [tf.nn.conv2d(x, kernel, strides, padding, dilations=dilations)]

    runner = Runner(Translation(convolve, [0 * images]).program)
    runner.load([], None)
    assert_close(runner([images]), convolve(None, images))
    with pytest.raises(Unsupported, match="large convolution"):
        Translation(convolve, [np.zeros((3, 600, 600, 2), np.float32)])
