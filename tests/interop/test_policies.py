"""Tests policies with TF-Agents' drivers and saver, and each loader on the other's models."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.tools import saved_model_utils
from tf_agents.drivers import dynamic_step_driver, py_driver
from tf_agents.environments import suite_gym, tf_py_environment
from tf_agents.networks import actor_distribution_rnn_network
from tf_agents.policies import actor_policy, greedy_policy
from tf_agents.policies import policy_loader as reference_loader
from tf_agents.policies import policy_saver as reference_saver
from tf_agents.policies import py_tf_eager_policy as reference_eager
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step as ts

from tfa_ppo import PPOConfig
from tfa_ppo.policies import PolicySaver, PyTFEagerPolicy, policy_loader
from tfa_ppo.training import export
from tfa_ppo.training.components import agent_factory

STEP_SPEC = ts.time_step_spec(tf.TensorSpec([4], tf.float32))
ACTION_SPEC = tensor_spec.BoundedTensorSpec((), tf.int64, 0, 1)
OBSERVATIONS = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)


def randomize_weights(policy, seed):
    rng = np.random.default_rng(seed)
    for variable in policy.variables():
        if variable.trainable:
            variable.assign(rng.normal(size=variable.shape).astype(np.float32))


@pytest.fixture(scope="module", params=["none", "lstm"])
def config(request):
    return PPOConfig(env="CartPole-v1", hidden_sizes=(8,), memory=request.param, memory_size=4)


@pytest.fixture(scope="module")
def agent(config):
    agent = agent_factory.build_agent(config, STEP_SPEC, ACTION_SPEC)
    randomize_weights(agent.policy, 0)
    return agent


def compute_actions(policy):
    """Returns the actions of the Python `policy` over one episode of `OBSERVATIONS`."""
    state, actions = policy.get_initial_state(1), []
    for observation in OBSERVATIONS:
        action, state, _ = policy.action(ts.transition(observation, 0.0), state)
        actions.append(int(action))
    return actions


def compute_eager_actions(policy):
    return compute_actions(reference_eager.PyTFEagerPolicy(policy, use_tf_function=True))


def test_policy_fills_reference_buffer_through_reference_graph_driver(agent):
    env = tf_py_environment.TFPyEnvironment(suite_gym.load("CartPole-v1"))
    buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(agent.collect_data_spec, 1)
    driver = dynamic_step_driver.DynamicStepDriver(
        env, agent.collect_policy, [buffer.add_batch], num_steps=30
    )
    tf.function(driver.run)()
    rows = buffer.gather_all()
    assert np.sum(~rows.is_boundary()) == 30
    steps = ts.TimeStep(rows.step_type, rows.reward, rows.discount, rows.observation)
    replayed = agent.collect_policy.distribution(steps, agent.collect_policy.get_initial_state(1))
    expected = replayed.action.log_prob(rows.action)
    np.testing.assert_allclose(rows.policy_info["log_probability"], expected, atol=1e-5)


def test_eager_policy_matches_reference_under_reference_driver(agent):
    action_sequences = []
    for policy in (
        PyTFEagerPolicy(agent.policy),
        reference_eager.PyTFEagerPolicy(agent.policy, True),
    ):
        env, rows = suite_gym.load("CartPole-v1"), []
        env.seed(0)
        py_driver.PyDriver(env, policy, [rows.append], max_episodes=2).run(
            env.reset(), policy.get_initial_state(1)
        )
        action_sequences.append([int(row.action) for row in rows])
    assert action_sequences[0] == action_sequences[1]
    assert len(action_sequences[0]) > 10


def test_reference_saver_accepts_policies(agent, tmp_path):
    reference_saver.PolicySaver(agent.policy).save(str(tmp_path / "greedy"))
    assert compute_actions(
        reference_loader.load(str(tmp_path / "greedy"))
    ) == compute_eager_actions(agent.policy)
    reference_saver.PolicySaver(agent.collect_policy).save(str(tmp_path / "collect"))
    assert set(compute_actions(reference_loader.load(str(tmp_path / "collect")))) <= {0, 1}


def test_reference_loader_reads_export(agent, config, tmp_path):
    description = {"groups": {"policy": agent_factory.describe_group(agent)}}
    export.export_agents({"policy": agent}, config, description, tmp_path / "model", 40)
    loaded = reference_loader.load(str(tmp_path / "model"))
    assert compute_actions(loaded) == compute_eager_actions(agent.policy)
    assert loaded.get_train_step() == 40


def read_signatures(directory):
    signature_defs = saved_model_utils.get_meta_graph_def(str(directory), "serve").signature_def
    return {
        name: [
            {key: (x.dtype, str(x.tensor_shape)) for key, x in tensor_infos.items()}
            for tensor_infos in (s.inputs, s.outputs)
        ]
        for name, s in signature_defs.items()
    }


def test_both_savers_write_the_same_signatures_and_each_loader_reads_the_other(tmp_path):
    network = actor_distribution_rnn_network.ActorDistributionRnnNetwork(
        STEP_SPEC.observation, ACTION_SPEC, input_fc_layer_params=(8,), lstm_size=(3,)
    )
    policy = greedy_policy.GreedyPolicy(actor_policy.ActorPolicy(STEP_SPEC, ACTION_SPEC, network))
    step = tf.Variable(1, dtype=tf.int64)
    options = {"train_step": step, "metadata": {"score": tf.Variable(0.5)}}
    savers = {
        "ours": PolicySaver(policy, **options),
        "theirs": reference_saver.PolicySaver(policy, **options),
    }
    for name, saver in savers.items():
        saver.save(str(tmp_path / name))
    actual, reference = read_signatures(tmp_path / "ours"), read_signatures(tmp_path / "theirs")
    # The one difference: TF-Agents names each metadata output after its dtype.
    assert list(actual.pop("get_metadata")[1]) == ["score"]
    assert list(reference.pop("get_metadata")[1]) == ["float32"]
    assert actual == reference

    before = compute_eager_actions(policy)
    for variable in policy.variables()[-2:]:
        variable.assign(-variable)  # Negating the logits reverses each choice, for any weights.
    step.assign(2)
    assert compute_eager_actions(policy) != before
    for name, loader in (("ours", reference_loader), ("theirs", policy_loader)):
        assert compute_actions(loader.load(str(tmp_path / name))) == before
        savers[name].save_checkpoint(str(tmp_path / f"{name}_2"))
        loaded = loader.load(str(tmp_path / name), str(tmp_path / f"{name}_2"))
        assert (compute_actions(loaded), loaded.get_train_step()) == (
            compute_eager_actions(policy),
            2,
        )


def test_policies_subclass_reference_classes_when_imported_first():
    script = """
import sys
from tfa_ppo.policies.py_policy import PyPolicy
from tfa_ppo.policies.tf_policy import TFPolicy
assert "tf_agents" not in sys.modules
from tf_agents.policies import py_policy, tf_policy
assert issubclass(TFPolicy, tf_policy.TFPolicy) and issubclass(PyPolicy, py_policy.PyPolicy)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
