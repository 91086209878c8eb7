import threading
from multiprocessing.pool import ThreadPool

import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from tests.eval.fakes import CountdownEnv, create_countdown_batch
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.environments import wrappers
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.tf_py_environment import TFPyEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.policies.random_tf_policy import RandomTFPolicy
from tfa_ppo.specs.array_spec import ArraySpec


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_time_steps_preserve_order_shapes_and_values(wrap):
    env = TFPyEnvironment(CountdownEnv(2))

    @wrap
    def collect_steps():
        steps = [
            env.current_time_step(),
            *(env.step(tf.constant([action])) for action in (5, 6, 7)),
        ]
        assert steps[1].observation["left"].shape == (1, 1)
        return tf.nest.map_structure(lambda *leaves: tf.concat(leaves, 0), *steps)

    steps = collect_steps()
    assert steps.step_type.numpy().tolist() == [0, 1, 2, 0]
    assert steps.reward.numpy().tolist() == [0, 5, 6, 0]
    assert steps.observation["left"].numpy().tolist() == [[2], [1], [0], [2]]


def test_stepping_pyenv_updates_current_time_step():
    env = TFPyEnvironment(create_countdown_batch(5, 9))
    get_time_step = tf.function(env.current_time_step)
    assert get_time_step().observation["left"].numpy().tolist() == [[5], [9]]
    env.pyenv.step(np.ones(2, np.int32))
    assert get_time_step().observation["left"].numpy().tolist() == [[4], [8]]
    assert env.step([1, 1]).observation["left"].numpy().tolist() == [[3], [7]]


def test_specs_render_and_attributes_delegate_to_pyenv():
    env = TFPyEnvironment(lambda: create_countdown_batch(1, 2))
    env.reset()
    assert env.observation_spec() == {"left": tf.TensorSpec((1,), tf.float32)}
    assert env.action_spec().maximum == 99
    assert env.render()[:, 0, 0, 0].numpy().tolist() == [40, 80]
    assert [inner.length for inner in env.envs] == [1, 2]


def test_invalid_arguments_raise():
    with pytest.raises(UserError, match=r"batch_size=2, but one has shape \(3,\)"):
        TFPyEnvironment(create_countdown_batch(1, 2), check_dims=True).step(tf.zeros(3, tf.int32))
    with pytest.raises(UserError, match="isolation is 'yes'"):
        TFPyEnvironment(CountdownEnv(1), isolation="yes")
    with pytest.raises(TypeError, match=r"suite_gym\.load"):
        TFPyEnvironment(gymnasium.make("CartPole-v1"))


def test_scalar_action_requires_batch_size_one():
    env, reference_env = TFPyEnvironment(CountdownEnv(2)), TFPyEnvironment(CountdownEnv(2))
    env.reset(), reference_env.reset()
    tf.nest.map_structure(
        np.testing.assert_array_equal, env.step(5), reference_env.step(tf.constant([5]))
    )
    two_env_batch = TFPyEnvironment(BatchedPyEnvironment([CountdownEnv(2), CountdownEnv(2)], False))
    two_env_batch.reset()
    with pytest.raises(UserError, match="leading dimension of 2"):
        two_env_batch.step(5)


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: wrappers.HistoryWrapper(env, 1)])
def test_py_environment_may_declare_tensor_specs(wrap):
    class TensorSpecEnv(CountdownEnv):
        def observation_spec(self):
            return {"left": tf.TensorSpec([1])}

    env = TFPyEnvironment(wrap(TensorSpecEnv(3)))
    env.reset()
    assert env.step([1]).observation["left"].numpy().ravel().tolist() == [2]


def test_batched_observation_is_validated_before_cast():
    class FractionalObservations(wrappers.PyEnvironmentBaseWrapper):
        def observation_spec(self):
            return ArraySpec((), np.int32)

        def _reset(self):
            return self._env.reset()._replace(observation=np.array([1.0, 0.5]))

    with pytest.raises(UserError, match=r"observation has the float64 value 0\.5"):
        TFPyEnvironment(FractionalObservations(create_countdown_batch(1, 2))).reset()


@pytest.mark.parametrize("use_custom_pool", [False, True])
def test_isolated_environment_runs_on_one_background_thread(use_custom_pool):
    thread_ids = []

    class ThreadRecordingEnv(CountdownEnv):
        def __init__(self):
            super().__init__(2)
            thread_ids.append(threading.get_ident())

        def _step(self, action):
            thread_ids.append(threading.get_ident())
            return super()._step(action)

    with ThreadPool(1) as pool:
        env = TFPyEnvironment(ThreadRecordingEnv, isolation=pool if use_custom_pool else True)
        policy = RandomTFPolicy(env.time_step_spec(), env.action_spec())
        env.step(policy.action(env.reset()).action)
        tf.function(DynamicStepDriver(env, policy, num_steps=3).run)()
        assert (pool.apply(threading.get_ident) in thread_ids) == use_custom_pool
    assert (
        len(thread_ids) >= 5
        and len(set(thread_ids)) == 1
        and threading.get_ident() not in thread_ids
    )
