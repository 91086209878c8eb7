"""Tests each driver on each environment type against rows known in closed form."""

import sys

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
import tree
from hypothesis import strategies as st

from tests.drivers import fakes
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo._rollout import observer_dispatch
from tfa_ppo.drivers.dynamic_episode_driver import DynamicEpisodeDriver
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.drivers.py_driver import PyDriver
from tfa_ppo.drivers.rollout_driver import RolloutDriver
from tfa_ppo.drivers.tf_driver import TFDriver
from tfa_ppo.environments import TFEnvironment, suite_gym
from tfa_ppo.environments.tf_py_environment import TFPyEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.metrics import tf_metrics
from tfa_ppo.policies import PyTFEagerPolicy, TFPolicy
from tfa_ppo.policies.random_tf_policy import RandomTFPolicy
from tfa_ppo.replay_buffers import PyUniformReplayBuffer, TFUniformReplayBuffer
from tfa_ppo.specs import from_spec
from tfa_ppo.trajectories import PolicyStep
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.utils import common

# With episodes of 2 and 3 steps, 6 batch steps are the fewest that contain 9 steps and 3 boundary
# rows. The sixth adds a boundary row to the first environment and a step to the second.
STEP_COUNT = 6
DRIVERS = {
    "step": lambda *args: DynamicStepDriver(*args, num_steps=9),
    "episode": lambda *args: DynamicEpisodeDriver(*args, num_episodes=3),
    "tf": lambda *args: TFDriver(*args, max_steps=9, max_episodes=4),
    "rollout": lambda *args: RolloutDriver(*args, STEP_COUNT),
}
ENV_TYPES = ["tf_py", "graph"]
parametrize_wrapping = pytest.mark.parametrize(
    "wrap", [lambda f: f, common.function], ids=["bare", "wrapped"]
)


def create_tf_buffer(policy, batch_size=2):
    return TFUniformReplayBuffer(policy.trajectory_spec, batch_size, max_length=32)


def create_py_buffer(policy, batch_size=2):
    return PyUniformReplayBuffer(policy.trajectory_spec, 128, batch_size=batch_size)


def create_row_observer(buffer):
    return lambda row: buffer.add_batch(row)


def assert_expected_rows(buffer, step_count, lengths=fakes.LENGTHS):
    actual, expected = buffer.gather_all(), fakes.compute_expected_rows(step_count, lengths)
    for (path, leaf), expected_leaf in zip(
        tree.flatten_with_path(actual), tree.flatten(expected), strict=True
    ):
        np.testing.assert_array_equal(leaf, expected_leaf, str(path))


@parametrize_wrapping
@pytest.mark.parametrize(
    "observer", [lambda b: b.add_batch, create_row_observer], ids=["block", "row"]
)
@pytest.mark.parametrize("env_type", ENV_TYPES)
@pytest.mark.parametrize("driver_name", DRIVERS)
def test_run_matches_closed_form_rows_time_step_and_state(driver_name, env_type, observer, wrap):
    env, policy = fakes.make_env(env_type), fakes.SummingPolicy()
    buffer = create_tf_buffer(policy)
    driver = DRIVERS[driver_name](env, policy, [observer(buffer)])
    time_step, state = wrap(driver.run)(env.reset(), policy.get_initial_state(2))
    assert_expected_rows(buffer, STEP_COUNT)
    np.testing.assert_array_equal(time_step.observation, [0, 2])
    np.testing.assert_array_equal(state, [3, 1])


@parametrize_wrapping
@pytest.mark.parametrize("env_type", ENV_TYPES)
@pytest.mark.parametrize("driver_name", ["step", "rollout"])
def test_numpy_buffer_receives_rows_from_tf_environment(driver_name, env_type, wrap):
    policy = fakes.SummingPolicy()
    buffer = create_py_buffer(policy)
    wrap(DRIVERS[driver_name](fakes.make_env(env_type), policy, [buffer.add_batch]).run)()
    assert_expected_rows(buffer, STEP_COUNT)


@pytest.mark.parametrize("make_buffer", [create_py_buffer, create_tf_buffer])
@pytest.mark.parametrize("driver_name", ["rollout", "py"])
def test_block_and_row_observers_receive_same_rows_from_python_env(driver_name, make_buffer):
    env, policy = fakes.make_env("python"), fakes.SummingPolicy()
    blocks, rows = make_buffer(policy), make_buffer(policy)
    observers = [blocks.add_batch, create_row_observer(rows)]
    if driver_name == "py":
        driver = PyDriver(
            env, PyTFEagerPolicy(policy, batch_time_steps=False), observers, None, None, 9
        )
    else:
        driver = RolloutDriver(env, policy, observers, STEP_COUNT)
    driver.run(env.reset(), np.zeros(2, np.float32))
    assert_expected_rows(blocks, STEP_COUNT)
    assert_expected_rows(rows, STEP_COUNT)


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.lists(st.integers(1, 12), min_size=1, max_size=3),
    st.sampled_from([1, 200, 1 << 20]),
)
def test_consecutive_runs_are_contiguous_for_any_step_count_and_block_size(
    lengths, requests, block_bytes
):
    policy, request = fakes.SummingPolicy(), tf.Variable(0)
    buffer = create_py_buffer(policy, len(lengths))
    env = fakes.make_env("tf_py", lengths)
    driver = DynamicStepDriver(env, policy, [buffer.add_batch], num_steps=request)
    valid_row_counts = (fakes.compute_expected_rows(128, lengths).step_type != 2).sum(0)
    step_count, state = 0, None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(observer_dispatch, "_MAX_BLOCK_BYTES", block_bytes)
        for steps in requests:
            request.assign(steps)
            _, state = driver.run(policy_state=state)
            step_count += 1 + np.searchsorted(np.cumsum(valid_row_counts[step_count:]), steps)
    assert_expected_rows(buffer, step_count, lengths)


@parametrize_wrapping
@pytest.mark.parametrize("env_type", ENV_TYPES)
def test_run_uses_current_weights_and_random_state_after_restore(env_type, wrap, tmp_path):
    env, policy = fakes.make_env(env_type), fakes.GaussianPolicy()
    buffer = create_tf_buffer(policy)
    run = wrap(DynamicEpisodeDriver(env, policy, [buffer.add_batch], num_episodes=3).run)

    def collect_actions():
        buffer.clear()
        run()
        return buffer.gather_all().action.numpy()

    first, second = collect_actions(), collect_actions()
    assert len(np.unique([first, second])) == 2 * first.size
    policy.mean.assign(5.0)
    checkpoint = tf.train.Checkpoint(policy=policy)
    path = checkpoint.save(str(tmp_path / "policy"))
    after_saving = collect_actions()
    np.testing.assert_allclose(after_saving, 5, atol=0.1)
    policy.mean.assign(-5.0)
    np.testing.assert_allclose(collect_actions(), -5, atol=0.1)
    checkpoint.restore(path)
    np.testing.assert_array_equal(collect_actions(), after_saving)


@pytest.mark.parametrize("env_type", ENV_TYPES)
@pytest.mark.parametrize("step_count", [1, 5], ids=["short", "long"])
def test_run_reads_weights_assigned_earlier_in_same_function(env_type, step_count):
    policy = fakes.GaussianPolicy()
    buffer = create_tf_buffer(policy)
    driver = RolloutDriver(fakes.make_env(env_type), policy, [buffer.add_batch], step_count)

    @common.function
    def run_twice():
        for _ in range(2):
            policy.mean.assign_add(1.0)
            driver.run()

    run_twice()
    run_twice()
    expected = np.repeat([[1, 2, 3, 4]] * 2, step_count, axis=1)
    np.testing.assert_allclose(buffer.gather_all().action, expected, atol=0.1)


@parametrize_wrapping
@pytest.mark.parametrize("env_type", ENV_TYPES)
def test_num_steps_is_summed_over_batch(env_type, wrap):
    policy, steps = fakes.SummingPolicy(), tf_metrics.EnvironmentSteps()
    buffer = create_tf_buffer(policy, 4)
    env = fakes.make_env(env_type, [9] * 4)
    wrap(DynamicStepDriver(env, policy, [buffer.add_batch, steps], num_steps=6).run)()
    assert_expected_rows(buffer, 2, [9] * 4)
    assert int(buffer.num_frames()) == int(steps.result()) == 8


@parametrize_wrapping
@pytest.mark.parametrize("env_type", ENV_TYPES)
def test_episode_driver_resets_env_and_applies_per_call_limits(env_type, wrap):
    policy = fakes.SummingPolicy()
    buffer = create_tf_buffer(policy)
    driver = DynamicEpisodeDriver(
        fakes.make_env(env_type), policy, [buffer.add_batch], num_episodes=3
    )
    for limits, step_count in [
        ({"maximum_iterations": 2}, 2),
        ({"num_episodes": tf.constant(2)}, 4),
        ({"num_episodes": 0}, 0),
    ]:
        buffer.clear()
        wrap(driver.run)(**limits)
        assert_expected_rows(buffer, step_count)


@parametrize_wrapping
@pytest.mark.parametrize("env_type", ENV_TYPES)
@pytest.mark.parametrize("no_limit", [sys.maxsize, 1e10, np.inf])
def test_maximum_iterations_ends_run_with_huge_num_steps(env_type, no_limit, wrap):
    policy = fakes.SummingPolicy()
    buffer = create_tf_buffer(policy)
    driver = DynamicStepDriver(
        fakes.make_env(env_type), policy, [buffer.add_batch], num_steps=no_limit
    )
    wrap(driver.run)(maximum_iterations=STEP_COUNT)
    assert_expected_rows(buffer, STEP_COUNT)


class Int32ActionPolicy(TFPolicy):
    """Cannot be translated to NumPy, and returns int32 although its action spec is int64."""

    def _action(self, time_step, policy_state, seed):
        return PolicyStep(tf.random.uniform([1], 1, 2, tf.int32), policy_state)


@parametrize_wrapping
def test_actions_for_python_env_are_cast_to_spec_dtype(wrap):
    env = TFPyEnvironment(suite_gym.load("CartPole-v1"))
    policy = Int32ActionPolicy(env.time_step_spec(), env.action_spec())
    buffer = create_tf_buffer(policy, 1)
    wrap(DynamicEpisodeDriver(env, policy, [buffer.add_batch]).run)()
    collect_actions = buffer.gather_all().action
    assert collect_actions.dtype == tf.int64 and np.unique(collect_actions).tolist() == [1]


@pytest.mark.parametrize("env_type", ENV_TYPES)
@pytest.mark.parametrize("eager", [False, True])
def test_eager_run_calls_python_observers_at_every_step(env_type, eager):
    env, policy, rows, transitions = fakes.make_env(env_type), fakes.SummingPolicy(), [], []
    driver = TFDriver(env, policy, [rows.append], [transitions.append], 9, None, eager)
    driver.run(env.reset())
    expected = fakes.compute_expected_rows(STEP_COUNT + 1)
    np.testing.assert_array_equal([row.reward for row in rows], expected.reward.T[:-1])
    next_observations = [next_time_step.observation for _, _, next_time_step in transitions]
    np.testing.assert_array_equal(next_observations, expected.observation.T[1:])


def test_overridden_add_batch_is_called():
    class RewardDoublingBuffer(PyUniformReplayBuffer):
        def add_batch(self, items):
            super().add_batch(items._replace(reward=2 * items.reward))

    policy = fakes.SummingPolicy()
    buffer = RewardDoublingBuffer(policy.trajectory_spec, 8, batch_size=2)
    RolloutDriver(fakes.make_env("python"), policy, [buffer.add_batch], STEP_COUNT).run()
    np.testing.assert_array_equal(
        buffer.gather_all().reward, 2 * fakes.compute_expected_rows(STEP_COUNT).reward
    )


def test_graph_rollout_compiles_with_xla():
    policy = fakes.SummingPolicy()
    buffer = create_tf_buffer(policy)
    driver = RolloutDriver(fakes.make_env("graph"), policy, [buffer.add_batch], STEP_COUNT)
    common.function(driver.run, jit_compile=True)()
    assert_expected_rows(buffer, STEP_COUNT)


@pytest.mark.parametrize(("on_boundary", "step_count"), [(True, 8), (False, 7)])
def test_py_driver_passes_previous_policy_state_to_transition_observers(on_boundary, step_count):
    env, rows, transitions = fakes.CounterEnv(3), [], []
    policy = PyTFEagerPolicy(fakes.SummingPolicy())
    driver = PyDriver(
        env,
        policy,
        [rows.append],
        [transitions.append],
        max_episodes=2,
        end_episode_on_boundary=on_boundary,
    )
    driver.run(env.reset(), policy.get_initial_state(1))
    expected = fakes.compute_expected_rows(step_count, [3])
    np.testing.assert_array_equal([row.observation for row in rows], expected.observation[0])
    states = np.ravel([step.state for _, step, _ in transitions])
    np.testing.assert_array_equal(states, expected.policy_info["before"][0])


@pytest.mark.parametrize(
    ("create_driver", "message"),
    [
        (lambda p: DynamicStepDriver(fakes.make_env("python"), p), "wrap it in TFPyEnvironment"),
        (lambda p: TFDriver(fakes.make_env("tf_py"), p, []), "max_steps is None"),
        (lambda p: PyDriver(fakes.CounterEnv(2), p, [], max_steps=0), "max_steps is 0"),
        (lambda p: RolloutDriver(fakes.CounterEnv(2), p, [], 4), "BatchedPyEnvironment"),
        (lambda p: RolloutDriver(fakes.make_env("python"), p, [], 0), "num_steps is 0"),
        (
            lambda p: common.function(RolloutDriver(fakes.make_env("python"), p, [], 1).run)(),
            "wrap the env in TFPyEnvironment",
        ),
    ],
)
def test_invalid_driver_arguments_raise_user_error(create_driver, message):
    with pytest.raises(UserError, match=message):
        create_driver(fakes.SummingPolicy())


class ScriptedPolicy(TFPolicy):
    """Returns the action `script(observation)`; `script` may run any Python code."""

    def __init__(self, script):
        super().__init__(ts.time_step_spec(fakes.OBSERVATION), fakes.ACTION)
        self.script = script

    def _action(self, time_step, policy_state, seed=None):
        return PolicyStep(tf.fill([1], self.script(time_step.observation[0])))


class PythonCounter(TFEnvironment):
    def __init__(self):
        super().__init__(ts.time_step_spec(tf.TensorSpec([])), from_spec(fakes.ACTION))
        self.count = 0.0

    def _current_time_step(self):
        return ts.transition(tf.fill([1], self.count), tf.zeros([1]))

    _reset = _current_time_step

    def _step(self, action):
        self.count += 1
        return self._current_time_step()


@pytest.mark.parametrize("env_type", ENV_TYPES)
@pytest.mark.parametrize("driver", [DynamicStepDriver, DynamicEpisodeDriver])
def test_eager_dynamic_driver_does_not_trace_custom_policy(driver, env_type):
    offsets = iter([1.0, 2.0, 4.0])
    policy = ScriptedPolicy(lambda observation: float(observation) + next(offsets))
    buffer = create_py_buffer(policy, 1)
    driver(fakes.make_env(env_type, [9]), policy, [buffer.add_batch], None, 9).run(
        maximum_iterations=3
    )
    assert buffer.gather_all().action.tolist() == [[1, 3, 6]]


def test_eager_dynamic_driver_does_not_trace_custom_environment():
    env = PythonCounter()
    policy = RandomTFPolicy(env.time_step_spec(), env.action_spec())
    time_step, _ = DynamicStepDriver(env, policy, num_steps=3).run()
    assert time_step.observation == env.count == 3


def test_traced_policy_supports_branch_on_tensor():
    env, policy = fakes.make_env("tf_py", [9]), ScriptedPolicy(lambda x: 5.0 if x > 0 else 1.0)
    buffer = create_py_buffer(policy, 1)
    TFDriver(env, policy, [buffer.add_batch], max_steps=3).run(env.reset())
    assert buffer.gather_all().action.tolist() == [[1, 5, 5]]


def test_py_driver_loads_weights_once_per_run(monkeypatch):
    loads, load = [], HostPolicy._load
    monkeypatch.setattr(HostPolicy, "_load", lambda *args: loads.append(1) or load(*args))
    env, noisy = fakes.CounterEnv(9), fakes.GaussianPolicy()
    policy = PyTFEagerPolicy(noisy, use_tf_function=True)
    driver = PyDriver(env, policy, [], max_steps=3)
    for mean in (1.0, 2.0):
        noisy.mean.assign(mean)
        driver.run(env.reset())
    assert np.round(env.actions).tolist() == [1, 1, 1, 2, 2, 2] and len(loads) == 2
    noisy.mean.assign(3.0)
    assert np.round(policy.action(env.reset()).action) == 3
