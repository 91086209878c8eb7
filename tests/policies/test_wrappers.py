"""Tests the simple policies and metrics with this package's drivers."""

import threading

import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.environments import suite_gym, tf_py_environment
from tfa_ppo.environments.trajectory_replay import TrajectoryReplay
from tfa_ppo.errors import UserError
from tfa_ppo.metrics import batched_py_metric, py_metrics, tf_metrics, tf_py_metric
from tfa_ppo.policies import utils
from tfa_ppo.policies.async_policy_saver import AsyncPolicySaver
from tfa_ppo.policies.fixed_policy import FixedPolicy
from tfa_ppo.policies.gaussian_policy import GaussianPolicy
from tfa_ppo.policies.ou_noise_policy import OUNoisePolicy
from tfa_ppo.policies.py_policy import PyPolicy
from tfa_ppo.policies.scripted_py_policy import ScriptedPyPolicy
from tfa_ppo.policies.temporal_action_smoothing import TemporalActionSmoothing
from tfa_ppo.policies.tf_py_policy import TFPyPolicy
from tfa_ppo.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tfa_ppo.specs import ArraySpec
from tfa_ppo.trajectories import trajectory
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.utils import common

eager_and_graph = pytest.mark.parametrize("wrap", [lambda run: run, common.function])


@pytest.fixture
def env():
    return tf_py_environment.TFPyEnvironment(suite_gym.load("Pendulum-v1", max_episode_steps=100))


def collect_actions(env, policy, steps, wrap, observers=()):
    buffer = TFUniformReplayBuffer(policy.collect_data_spec, 1, steps + 5)
    wrap(DynamicStepDriver(env, policy, [buffer.add_batch, *observers], num_steps=steps).run)()
    return buffer.gather_all().action.numpy().ravel()


def make_fixed_policy(env):
    return FixedPolicy([1.0], env.time_step_spec(), env.action_spec(), emit_log_probability=False)


class CountingPolicy(PyPolicy):
    def _action(self, time_step, policy_state):
        return PolicyStep(np.float32(policy_state).reshape(1) / 2, policy_state + 1)


@eager_and_graph
def test_stateful_py_policy_and_py_metric_run_in_tf_driver(env, wrap):
    specs = env.pyenv.time_step_spec(), env.pyenv.action_spec(), ArraySpec((), np.int32)
    steps = tf_py_metric.TFPyMetric(batched_py_metric.BatchedPyMetric(py_metrics.EnvironmentSteps))
    assert list(collect_actions(env, TFPyPolicy(CountingPolicy(*specs)), 3, wrap, [steps])) == [
        0,
        0.5,
        1,
    ]
    assert steps.result() == 3


def test_scripted_policy_follows_script_and_tf_wrapper_rejects_undeclared_state(env):
    script = [(2, [1.0]), (0, [2.0]), (1, [-1.0])]
    policy = ScriptedPyPolicy(env.pyenv.time_step_spec(), env.pyenv.action_spec(), script)
    state = policy.get_initial_state()
    for expected in (1, 1, -1):
        action, state, _ = policy.action(None, state)
        assert action == expected
    with pytest.raises(UserError, match="policy_state_spec"):
        TFPyPolicy(policy).action(env.reset())


def test_masked_argmax_ignores_masked_values():
    values = [[1.0, 3.0, 2.0], [1.0, 3.0, 2.0], [0.0, -np.inf, 0.0]]
    assert list(utils.masked_argmax(values, [[1, 0, 1], [0, 0, 0], [0, 1, 0]])) == [2, -1, 1]


@eager_and_graph
def test_trajectory_replay_reproduces_actions_of_stateful_policy(env, wrap):
    policy = TemporalActionSmoothing(make_fixed_policy(env), 0.5)
    buffer = TFUniformReplayBuffer(policy.collect_data_spec, 1, 9)
    DynamicStepDriver(env, policy, [buffer.add_batch], num_steps=3).run()
    actions, _, state = wrap(TrajectoryReplay(policy).run)(buffer.gather_all())
    assert actions.numpy().tolist() == [[[0.5], [0.75], [0.875]]]
    assert tf.nest.flatten(state) == [0.875]


@eager_and_graph
def test_smoothing_averages_previous_and_current_action(env, wrap):
    policy = TemporalActionSmoothing(make_fixed_policy(env), 0.5)
    assert list(collect_actions(env, policy, 3, wrap)) == [0.5, 0.75, 0.875]


def test_gaussian_noise_is_uncorrelated_and_ou_noise_is_correlated(env):
    def compute_autocorrelation(actions):
        return np.corrcoef(actions[1:], actions[:-1])[0, 1]

    gaussian_actions = collect_actions(
        env, GaussianPolicy(make_fixed_policy(env), 0.1), 300, common.function
    )
    assert (gaussian_actions.mean(), gaussian_actions.std()) == pytest.approx((1, 0.1), abs=0.03)
    assert abs(compute_autocorrelation(gaussian_actions)) < 0.25
    ou_actions = collect_actions(
        env, OUNoisePolicy(make_fixed_policy(env), 0.05, 0.1), 300, common.function
    )
    assert compute_autocorrelation(ou_actions) > 0.7


def test_checkpoint_restores_batched_metric(tmp_path):
    saved, restored = (
        batched_py_metric.BatchedPyMetric(py_metrics.AverageReturnMetric) for _ in "ab"
    )
    saved(trajectory.single_step((), (), (), np.array([1.0, 5.0], np.float32), np.zeros(2)))
    tf.train.Checkpoint(m=restored).read(tf.train.Checkpoint(m=saved).write(str(tmp_path / "c")))
    assert restored.result() == 3


def test_multi_metric_computes_return_per_reward_component():
    metric = tf_metrics.AverageReturnMultiMetric({"a": tf.TensorSpec([2]), "b": tf.TensorSpec([])})
    reward = {"a": tf.constant([[1.0, 2.0]]), "b": tf.constant([4.0])}
    for make_trajectory in (trajectory.first, trajectory.last):
        metric(make_trajectory((), (), (), reward, tf.ones([1])))
    assert (list(metric.result()["a"]), metric.result()["b"]) == ([2, 4], 8)


def test_async_saver_queues_saves_and_raises_failures():
    may_finish, saved = threading.Event(), []

    class Saver:
        def save(self, directory):
            assert may_finish.wait(60)
            saved.append(directory)

        def save_checkpoint(self, directory):
            raise OSError("the disk is full")

    saver = AsyncPolicySaver(Saver())
    saver.save("a")
    saver.save("b")
    saver.save("b")
    may_finish.set()
    saver.save("c", blocking=True)
    assert saved == ["a", "b", "c"]
    saver.save_checkpoint("d")
    with pytest.raises(OSError, match="full"):
        saver.close()
    with pytest.raises(UserError, match="closed"):
        saver.save("e")
