"""Tests TF environments and metrics with TF-Agents' drivers, environments and metrics."""

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.drivers import dynamic_episode_driver, dynamic_step_driver
from tf_agents.environments import suite_gym
from tf_agents.environments import tf_py_environment as reference_tf_py_environment
from tf_agents.metrics import tf_metrics as reference_metrics
from tf_agents.policies import random_tf_policy

from tfa_ppo.environments.tf_py_environment import TFPyEnvironment
from tfa_ppo.eval import metric_utils
from tfa_ppo.metrics import tf_metrics
from tfa_ppo.utils import common

METRIC_NAMES = [
    "AverageReturnMetric",
    "MaxReturnMetric",
    "MinReturnMetric",
    "AverageEpisodeLengthMetric",
    "EnvironmentSteps",
    "NumberOfEpisodes",
]


def make_reference_policy(env):
    return random_tf_policy.RandomTFPolicy(env.time_step_spec(), env.action_spec())


@pytest.mark.parametrize(
    ("driver_class", "limit"),
    [
        (dynamic_step_driver.DynamicStepDriver, {"num_steps": 300}),
        (dynamic_episode_driver.DynamicEpisodeDriver, {"num_episodes": 12}),
    ],
)
def test_metrics_match_reference_under_traced_reference_driver(driver_class, limit):
    tf.random.set_seed(0)
    env = TFPyEnvironment(suite_gym.load("CartPole-v1"))
    env.seed([0])
    actual, reference = (
        [getattr(m, name)() for name in METRIC_NAMES] for m in (tf_metrics, reference_metrics)
    )
    common.function(
        driver_class(env, make_reference_policy(env), actual + reference, **limit).run
    )()
    assert reference[-1].result() > 1
    np.testing.assert_allclose(
        [m.result() for m in actual], [m.result() for m in reference], rtol=1e-6
    )


def test_eager_compute_accepts_reference_environment_policy_and_metrics():
    env = reference_tf_py_environment.TFPyEnvironment(suite_gym.load("CartPole-v1"))
    metrics = [reference_metrics.AverageReturnMetric(), tf_metrics.EnvironmentSteps()]
    results = metric_utils.eager_compute(metrics, env, make_reference_policy(env), num_episodes=4)
    assert 4 * float(results["AverageReturn"]) == int(results["EnvironmentSteps"]) > 0
