"""Runs drivers, policies and metrics whose variables are on another device than the caller.

Devices are fixed when TensorFlow starts, so test_devices.py runs this in a process of its own.
"""

import numpy as np
import tensorflow as tf

from tests.agents.off_policy import two_devices as off_policy
from tests.drivers import fakes, test_drivers
from tfa_ppo.drivers.py_driver import PyDriver
from tfa_ppo.eval import metric_utils
from tfa_ppo.metrics import py_metrics, tf_metrics
from tfa_ppo.policies import GreedyPolicy, PyTFEagerPolicy
from tfa_ppo.policies.random_tf_policy import RandomTFPolicy
from tfa_ppo.utils import common


def check_metrics(driver_name, env_type, wrapped=False):
    env = fakes.make_env(env_type)
    with tf.device("CPU:1"):
        policy = fakes.GaussianPolicy()
        policy.mean.assign(3.0)
        returns, reference = (
            tf_metrics.AverageReturnMetric(batch_size=2),
            py_metrics.AverageReturnMetric("OnHost"),
        )
        actions = tf_metrics.ChosenActionHistogram(dtype=tf.float32)
        steps, episodes = tf_metrics.EnvironmentSteps(), tf_metrics.NumberOfEpisodes()
    assert policy.mean.device.endswith("CPU:1")
    metrics = [returns, reference, actions, steps, episodes]
    if driver_name == "py":
        PyDriver(env, PyTFEagerPolicy(policy, True), metrics, max_steps=9).run(env.reset())
    elif driver_name == "evaluation":
        metric_utils.eager_compute(metrics, env, policy, 3)
    else:
        run = test_drivers.DRIVERS[driver_name](env, policy, metrics).run
        (common.function(run) if wrapped else run)(env.reset())
    np.testing.assert_allclose(actions.result(), np.full(int(steps.result()), 3), atol=0.1)
    np.testing.assert_allclose(returns.result(), reference.result(), rtol=1e-5)
    assert episodes.result() == len(reference.data) >= 3


def main():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.config.set_soft_device_placement(False)
    check_metrics("step", "tf_py")
    check_metrics("episode", "tf_py", wrapped=True)
    check_metrics("tf", "graph")
    check_metrics("rollout", "graph", wrapped=True)
    for driver_name in ("rollout", "py", "evaluation"):
        check_metrics(driver_name, "python")

    env = fakes.make_env("tf_py")
    with tf.device("CPU:1"):
        greedy = GreedyPolicy(fakes.GaussianPolicy())
        uniform = RandomTFPolicy(env.time_step_spec(), env.action_spec())
    for policy in (greedy, uniform):
        for action in (policy.action, common.function(policy.action)):
            assert action(env.reset()).action.shape == (2,)
    off_policy.main()


if __name__ == "__main__":
    main()
