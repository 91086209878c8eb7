"""TensorFlow has one thread on a machine with one core, and after training a small network."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import tensorflow as tf
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.environments import suite_gym, tf_py_environment
from tfa_ppo.metrics import tf_metrics
from tfa_ppo.policies import TFPolicy
from tfa_ppo.training import config
from tfa_ppo.training.components import agent_factory
from tfa_ppo.trajectories import PolicyStep
from tfa_ppo.utils import common

class Stateful(TFPolicy):
    def _action(self, time_step, policy_state, seed):
        return PolicyStep(tf.random.uniform([1, 1]), policy_state)

env = tf_py_environment.TFPyEnvironment(suite_gym.load("Pendulum-v1"))
specs = env.time_step_spec(), env.action_spec()
in_numpy = agent_factory.build_agent(config.PPOConfig(), *specs).collect_policy
in_tensorflow = Stateful(*specs)
assert HostPolicy(in_numpy).uses_numpy(1)
assert not HostPolicy(in_tensorflow).uses_numpy(1)
steps = tf_metrics.EnvironmentSteps()
for policy in (in_numpy, in_tensorflow):
    common.function(DynamicStepDriver(env, policy, [steps], num_steps=300).run)()
print(int(steps.result()))
"""


@pytest.mark.slow
def test_driver_in_tf_function_does_not_deadlock_with_one_thread():
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env=os.environ | {"TF_NUM_INTEROP_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert process.stdout.split() == ["600"], process.stderr[-4000:]
