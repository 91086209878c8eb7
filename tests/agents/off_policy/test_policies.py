"""The action frequencies of the exploration policies, in a graph and under a driver."""

import numpy as np
import pytest
import tensorflow as tf

from tests.agents.off_policy import fakes
from tests.drivers import fakes as driver_fakes
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.drivers.py_driver import PyDriver
from tfa_ppo.policies import PyTFEagerPolicy
from tfa_ppo.policies.epsilon_greedy_policy import EpsilonGreedyPolicy
from tfa_ppo.policies.fixed_policy import FixedPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories import restart

SAMPLE_COUNT = 8000
VALUES = np.array([1.0, 0.0, 5.0])  # The mask excludes the best action.
STEPS = restart(
    {
        "vector": np.ones((SAMPLE_COUNT, 2), np.float32),
        "mask": np.tile(np.array([1, 1, 0], np.int32), (SAMPLE_COUNT, 1)),
    },
    SAMPLE_COUNT,
)


def make_agent(**settings):
    agent = fakes.make_dqn_agent(observation=fakes.MASKED_SPEC, **settings)
    agent._q_network.kernel.assign(np.stack([VALUES, 0 * VALUES]))
    return agent


def assert_frequencies(actions, expected):
    expected = np.array(expected)
    actual = np.bincount(actions, minlength=3) / SAMPLE_COUNT
    assert np.all(
        abs(actual - expected) <= 5 * np.sqrt(expected * (1 - expected) / SAMPLE_COUNT)
    ), actual


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"epsilon_greedy": 0.4}, [0.8, 0.2, 0]),
        ({"epsilon_greedy": None, "boltzmann_temperature": 1 / np.log(3)}, [0.75, 0.25, 0]),
    ],
)
def test_action_frequencies_match_log_probabilities(settings, expected, on_host):
    agent = make_agent(emit_log_probability=True, **settings)
    policy = HostPolicy(agent.collect_policy) if on_host else agent.collect_policy
    step = policy.action(STEPS)
    assert_frequencies(step.action, expected)
    fakes.assert_close(np.exp(step.info.log_probability), np.take(expected, step.action))
    assert_frequencies(agent.policy.action(STEPS).action, [1, 0, 0])


@pytest.mark.parametrize("as_function", [False, True])
def test_traced_policy_reads_current_epsilon(as_function):
    epsilon = tf.Variable(0.0)
    policy = make_agent(
        epsilon_greedy=epsilon.read_value if as_function else epsilon
    ).collect_policy
    action = tf.function(lambda: policy.action(STEPS).action, autograph=False)
    assert_frequencies(action(), [1, 0, 0])
    epsilon.assign(1.0)
    assert_frequencies(action(), [0.5, 0.5, 0])


@pytest.mark.parametrize(
    ("settings", "attribute", "number"),
    [
        ({"epsilon_greedy": 0.0}, "_epsilon", tf.constant(0.5, tf.float64)),
        ({"epsilon_greedy": None, "boltzmann_temperature": 0.01}, "_temperature", 1 / np.log(3)),
    ],
)
def test_assigned_value_applies_to_existing_traces_and_is_not_checkpointed(
    settings, attribute, number, tmp_path
):
    policy = make_agent(**settings).collect_policy
    host, traced = HostPolicy(policy), tf.function(policy.action, autograph=False)
    saved = tf.train.Checkpoint(policy).write(str(tmp_path / "policy"))
    for act in (host.action, traced):
        assert_frequencies(act(STEPS).action, [1, 0, 0])
    setattr(policy, attribute, number)
    tf.train.Checkpoint(policy).read(saved).assert_consumed()
    host.refresh()
    for act in (host.action, traced):
        assert_frequencies(act(STEPS).action, [0.75, 0.25, 0])
    setattr(policy, attribute, tf.Variable(1e-6))
    host.refresh()
    assert_frequencies(host.action(STEPS).action, [1, 0, 0])


@pytest.mark.parametrize("env_type", ["graph", "py_driver", "dynamic_driver"])
def test_function_assigned_after_first_run_is_called_in_later_runs(env_type):
    env = driver_fakes.make_env({"graph": "graph", "py_driver": "python"}.get(env_type), [1000])
    action_spec = tensor_spec.from_spec(env.action_spec())
    fixed = FixedPolicy(0.0, tensor_spec.from_spec(env.time_step_spec()), action_spec)
    policy, rows, schedule = EpsilonGreedyPolicy(fixed, 0.0), [], {"epsilon": 1.0}
    if env_type == "py_driver":
        driver = PyDriver(env, PyTFEagerPolicy(policy), [rows.append], max_steps=3)
    else:
        driver = DynamicStepDriver(env, policy, [rows.append], num_steps=3)

    def count_random_actions():
        rows.clear()
        driver.run(env.reset())
        return np.count_nonzero([row.action for row in rows])

    assert count_random_actions() == 0
    policy._epsilon = lambda: schedule["epsilon"]
    assert count_random_actions() == 3
    schedule["epsilon"] = 0.0
    assert count_random_actions() == 0


def test_exploration_mask_restricts_legal_actions():
    values = make_agent().policy.wrapped_policy
    policy = EpsilonGreedyPolicy(values, 0.4, exploration_mask=[0, 1, 1])
    assert_frequencies(policy.action(STEPS).action, [0.6, 0.4, 0])
