"""Environments produce the same time steps on either of two logical devices."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.environments import fake_envs
from tfa_ppo.environments import graph, suite_gym
from tfa_ppo.environments.tf_py_environment import TFPyEnvironment


def make_graph_cartpole():
    return graph.make("CartPole-v1", 2, max_episode_steps=2)


def make_python_cartpole():
    env = suite_gym.load("CartPole-v1", max_episode_steps=2)
    env.seed(0)
    return TFPyEnvironment(env)


def collect_leaves(make_env, creation_device, step_device, wrap):
    with tf.device(creation_device):
        env = make_env()
    with tf.device(step_device):
        reset, step = wrap(env.reset), wrap(env.step)
        steps = [reset(), *(step(tf.ones(env.batch_size, tf.int64)) for _ in range(4))]
    if make_env is make_graph_cartpole:
        env.set_state(env.get_state())
        assert all(variable.device.endswith(creation_device) for variable in env.variables.values())
    return [leaf.numpy() for leaf in tf.nest.flatten([*steps, env.current_time_step()])]


def compare_devices():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    eager, compiled = (lambda function: function), tf.function(jit_compile=True)
    for make_env in (make_graph_cartpole, make_python_cartpole):
        expected_leaves = collect_leaves(make_env, "CPU:0", "CPU:0", eager)
        cases = [
            (*devices, wrap)
            for devices in (("CPU:1", "CPU:0"), ("CPU:0", "CPU:1"), ("CPU:1", "CPU:1"))
            for wrap in (eager, tf.function)
        ]
        if make_env is make_graph_cartpole:
            cases.append(("CPU:1", "CPU:1", compiled))
        for case in cases:
            for actual, expected in zip(
                collect_leaves(make_env, *case), expected_leaves, strict=True
            ):
                np.testing.assert_allclose(actual, expected, atol=1e-6, err_msg=str(case))


@pytest.mark.slow
def test_environments_run_on_either_of_two_devices():
    # Devices cannot change after TensorFlow initializes, so this runs in a subprocess.
    command = [sys.executable, "-c", f"import {__name__} as test; test.compare_devices()"]
    result = subprocess.run(
        command, capture_output=True, text=True, env=fake_envs.get_subprocess_environ()
    )
    assert result.returncode == 0, result.stderr
