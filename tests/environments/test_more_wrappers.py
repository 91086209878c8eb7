"""Wrappers that convert actions, count steps or fix lengths, and the random environments."""

import numpy as np
import pytest
import tensorflow as tf
import tree

from tfa_ppo.environments import TFPyEnvironment, suite_gym, tf_wrappers, utils, wrappers
from tfa_ppo.environments.examples import masked_cartpole
from tfa_ppo.environments.random_py_environment import RandomPyEnvironment
from tfa_ppo.environments.random_tf_environment import RandomTFEnvironment
from tfa_ppo.specs import BoundedArraySpec, tensor_spec
from tfa_ppo.trajectories import time_step as ts

OBSERVATION_SPEC = BoundedArraySpec((3,), np.float32, [0, 10, 20], [1, 11, 21])
DISCRETE_SPEC = BoundedArraySpec((), np.int32, -1, 1)
CONTINUOUS_SPEC = BoundedArraySpec((2,), np.float32, [-1, 0], [1, 6])
NESTED_SPEC = {"choice": DISCRETE_SPEC, "force": CONTINUOUS_SPEC}


def make_recording_env(action_spec, batch_size=None, length=2):
    """Returns an environment with episodes of `length` steps, and the list of its actions."""
    recorded_actions = []

    def record_action(step_type, action, observation):
        recorded_actions.append(action)
        return np.ones(batch_size or (), np.float32)

    sizes = {"min_duration": length, "max_duration": length, "batch_size": batch_size}
    return RandomPyEnvironment(
        OBSERVATION_SPEC, action_spec, reward_fn=record_action, **sizes
    ), recorded_actions


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(
    ("wrap", "spec", "action", "expected"),
    [
        (
            lambda env: wrappers.ActionDiscretizeWrapper(env, [5, 3]),
            CONTINUOUS_SPEC,
            [1, 2],
            [-0.5, 6],
        ),
        (wrappers.ActionOffsetWrapper, DISCRETE_SPEC, 0, -1),
        (wrappers.OneHotActionWrapper, DISCRETE_SPEC, [0, 0, 1], 1),
        (
            lambda env: wrappers.FlattenActionWrapper(env, np.float32),
            NESTED_SPEC,
            [-1, 0.5, 3],
            {"choice": -1, "force": [0.5, 3]},
        ),
    ],
)
def test_action_wrappers_convert_actions(wrap, spec, action, expected, batch_size):
    inner_env, recorded_actions = make_recording_env(spec, batch_size)
    env = wrap(inner_env)
    env.reset()
    env.step(np.array([action] * batch_size if batch_size else action, env.action_spec().dtype))

    def assert_leaf_equal(spec, actual_leaf, expected_leaf):
        assert actual_leaf.dtype == spec.dtype
        assert actual_leaf.tolist() == (
            [expected_leaf] * batch_size if batch_size else expected_leaf
        )

    tree.map_structure_up_to(spec, assert_leaf_equal, spec, recorded_actions[0], expected)
    utils.validate_py_environment(env, episodes=2)


def test_tf_one_hot_wrapper_adds_minimum_and_preserves_floats():
    inner_env, recorded_actions = make_recording_env(NESTED_SPEC)
    env = tf_wrappers.OneHotActionWrapper(TFPyEnvironment(inner_env))
    env.reset()
    env.step({"choice": tf.constant([[1, 0, 0]]), "force": tf.constant([[0.5, 3]])})
    assert (recorded_actions[0]["choice"], recorded_actions[0]["force"].tolist()) == (-1, [0.5, 3])


def test_observation_wrappers_match_their_specs():
    env = wrappers.ObservationFilterWrapper(make_recording_env(DISCRETE_SPEC, 2)[0], [2, 0])
    assert env.observation_spec().minimum.tolist() == [20, 0]
    env = wrappers.ExtraDisabledActionsWrapper(env, 2)
    assert env.reset().observation[1].tolist() == [[1, 1, 1, 0, 0]] * 2
    utils.validate_py_environment(env, episodes=2)


@pytest.mark.parametrize(("length", "rewards"), [(2, [1, 1, 0, 0]), (9, [1, 1, 1, 1])])
def test_fixed_length_pads_or_truncates(length, rewards):
    env = wrappers.FixedLength(make_recording_env(DISCRETE_SPEC, length=length)[0], 4)
    env.reset()
    steps = [env.step(0) for _ in range(5)]
    assert [step.reward for step in steps[:4]] == rewards
    assert (steps[3].is_last(), steps[4].is_first()) == (True, True)


def test_run_stats_and_profiler_count_steps():
    profiles = []
    env = wrappers.RunStats(
        wrappers.PerformanceProfiler(make_recording_env(DISCRETE_SPEC)[0], profiles.append, 3)
    )
    env.reset()
    for _ in range(7):
        env.step(0)
    assert (env.episodes, env.resets, env.total_steps, env.episode_steps) == (2, 3, 5, 1)
    assert len(profiles) == 2


def test_random_tf_environment_resets_after_last_step():
    specs = tensor_spec.from_spec((ts.time_step_spec(OBSERVATION_SPEC), DISCRETE_SPEC))
    env = RandomTFEnvironment(*specs, batch_size=2, episode_end_probability=1)
    env.reset()
    steps = [tf.function(env.step)(tf.zeros(2, tf.int32)) for _ in range(2)]
    assert [step.step_type.numpy().tolist() for step in steps] == [[2, 2], [0, 0]]
    assert [step.discount.numpy().tolist() for step in steps] == [[0, 0], [1, 1]]


def test_masked_cartpole_omits_velocities():
    masked, unmasked = suite_gym.load("MaskedCartPole-v0"), suite_gym.load("CartPole-v1")
    assert isinstance(masked.gym, masked_cartpole.MaskedCartPoleEnv)
    for env in (masked, unmasked):
        env.seed(0)
        env.reset()
    np.testing.assert_array_equal(masked.step(1).observation, unmasked.step(1).observation[::2])
