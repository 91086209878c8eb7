"""Eager `action` calls become one graph call, unless that would skip user code."""

import copy
import gc

import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo.agents.ppo.ppo_clip_agent import PPOClipAgent
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.actor_distribution_rnn_network import ActorDistributionRnnNetwork
from tfa_ppo.networks.q_network import QNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.policies.actor_policy import ActorPolicy
from tfa_ppo.policies.epsilon_greedy_policy import EpsilonGreedyPolicy
from tfa_ppo.policies.greedy_policy import GreedyPolicy
from tfa_ppo.policies.py_tf_eager_policy import PyTFEagerPolicy
from tfa_ppo.policies.q_policy import QPolicy
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs.tensor_spec import BoundedTensorSpec
from tfa_ppo.trajectories import time_step as ts

OBSERVATION = tf.TensorSpec((3,))
TIME_STEP = ts.time_step_spec(OBSERVATION)
DISCRETE_SPEC, CONTINUOUS_SPEC = (
    BoundedTensorSpec((), tf.int64, 0, 3),
    BoundedTensorSpec((2,), tf.float32, -1, 1),
)
CALL_COUNT = 24


@pytest.fixture
def eager_calls(monkeypatch):
    """Returns a list with one item for each action call that ran outside a trace."""
    calls, original = [], TFPolicy._prepare_inputs

    def record_call(*arguments):
        calls.extend([1] * tf.executing_eagerly())
        return original(*arguments)

    # Uses the library's globals, or the profiler would detect it as user code.
    record_call = type(record_call)(
        record_call.__code__, original.__globals__, closure=record_call.__closure__
    )
    monkeypatch.setattr(TFPolicy, "_prepare_inputs", record_call)
    return calls


def make_time_steps(batch_size=2):
    observations = (
        np.random.default_rng(0).normal(size=(CALL_COUNT, batch_size, 3)).astype("float32")
    )
    return [ts.transition(tf.constant(x), tf.zeros(batch_size)) for x in observations]


def make_actor_policy(network=ActorDistributionNetwork, spec=CONTINUOUS_SPEC, **arguments):
    return ActorPolicy(TIME_STEP, spec, network(OBSERVATION, spec, **arguments))


def make_ppo_policy():
    actor_network = ActorDistributionNetwork(OBSERVATION, DISCRETE_SPEC, fc_layer_params=(4,))
    critic = ValueNetwork(OBSERVATION, fc_layer_params=(4,))
    return PPOClipAgent(
        TIME_STEP, DISCRETE_SPEC, None, actor_network, critic, importance_ratio_clipping=0.2
    ).collect_policy


def make_recurrent_policy():
    sizes = {"input_fc_layer_params": (), "output_fc_layer_params": (), "lstm_size": (2,)}
    return make_actor_policy(ActorDistributionRnnNetwork, **sizes)


@pytest.mark.parametrize("make_policy", [make_ppo_policy, make_recurrent_policy])
def test_traced_actions_match_eager_and_read_current_weights(make_policy, eager_calls):
    policy = make_policy()
    weight = policy.trainable_variables[0]
    start = weight.numpy()

    def run_policy():
        policy.random_stream.reseed(3)
        weight.assign(start)
        state, policy_steps = policy.get_initial_state(2), []
        for time_step in make_time_steps():
            weight.assign_add(0.1 * tf.ones_like(weight))
            policy_steps.append(policy.action(time_step, state))
            state = policy_steps[-1].state
        return policy_steps

    with tf.GradientTape():  # It keeps the calls eager.
        expected = run_policy()
    assert len(eager_calls) == CALL_COUNT
    run_policy()
    eager_calls.clear()
    actual = run_policy()
    assert not eager_calls
    tf.nest.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected
    )


def test_user_activation_runs_on_every_call():
    calls = []
    policy = make_actor_policy(
        fc_layer_params=(4,), activation_fn=lambda x: calls.append(1) or tf.tanh(x)
    )
    calls.clear()
    for time_step in make_time_steps():
        policy.action(time_step)
    assert len(calls) == CALL_COUNT


def test_reassigned_epsilon_takes_effect(eager_calls):
    network = QNetwork(OBSERVATION, DISCRETE_SPEC, fc_layer_params=(4,))
    policy = EpsilonGreedyPolicy(QPolicy(TIME_STEP, DISCRETE_SPEC, network), 1.0)
    time_step = make_time_steps(64)[0]
    greedy_action = tf.argmax(network(time_step.observation)[0], -1)
    for _ in range(CALL_COUNT):
        eager_calls.clear()
        assert not np.array_equal(policy.action(time_step).action, greedy_action)
    assert not eager_calls
    policy_copy = copy.copy(policy)
    policy_copy._epsilon = 0.0
    np.testing.assert_array_equal(policy_copy.action(time_step).action, greedy_action)
    policy._epsilon = 0.0
    np.testing.assert_array_equal(policy.action(time_step).action, greedy_action)


def test_py_tf_eager_policy_reads_current_weights_on_every_call():
    policy = GreedyPolicy(make_actor_policy(fc_layer_params=()))
    py_policy, time_step = PyTFEagerPolicy(policy), ts.restart(np.ones(3, np.float32))
    batch = tf.nest.map_structure(lambda leaf: tf.constant(leaf)[None], time_step)
    for _ in range(3):
        for weight in policy.trainable_variables:
            weight.assign_add(0.01 * tf.ones_like(weight))
        expected = policy.action(batch).action[0]
        np.testing.assert_allclose(py_policy.action(time_step).action, expected, atol=1e-5)


def test_garbage_collector_callback_does_not_prevent_tracing(eager_calls):
    def ignore_collection(phase, info):
        pass

    policy, thresholds = make_actor_policy(fc_layer_params=()), gc.get_threshold()
    gc.callbacks.append(ignore_collection)
    gc.set_threshold(10, 10**6)
    try:
        for time_step in make_time_steps():
            eager_calls.clear()
            policy.action(time_step)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(ignore_collection)
    assert not eager_calls
