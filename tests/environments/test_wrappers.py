import gymnasium
import numpy as np
import pytest

from tests.environments import fake_envs
from tfa_ppo.environments import gym_wrapper, suite_gym, suite_mujoco, utils, wrappers
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.specs.array_spec import BoundedArraySpec


def test_time_limit_truncates_with_discount_and_resets():
    time_steps = fake_envs.collect_time_steps(wrappers.TimeLimit(fake_envs.PyCounter(), 2), 4)
    assert time_steps.step_type.tolist() == [0, 1, 2, 0, 1]
    assert time_steps.discount.tolist() == [1, 0.5, 0.5, 1, 0.5]


def test_action_repeat_sums_rewards_within_an_episode():
    time_steps = fake_envs.collect_time_steps(wrappers.ActionRepeat(fake_envs.PyCounter(), 2), 4)
    assert time_steps.reward.tolist() == [0, 2, 1, 0, 2]
    with pytest.raises(ValueError, match="greater than 1"):
        wrappers.ActionRepeat(fake_envs.PyCounter(), 1)


def test_action_clip_wrapper_clips_to_spec():
    env = wrappers.ActionClipWrapper(fake_envs.PyCounter())
    fake_envs.collect_time_steps(env, 1, action=7)
    assert env.action == 2


@pytest.mark.parametrize(("tile", "padding"), [(False, 0), (True, 1)])
def test_history_is_oldest_first_and_resets_each_episode(tile, padding):
    env = wrappers.HistoryWrapper(fake_envs.PyCounter(), 2, True, tile)
    observation = fake_envs.collect_time_steps(env, 4, action=2).observation
    assert observation["observation"]["b"].tolist() == [
        [padding, 1],
        [1, 2],
        [2, 3],
        [3, 4],
        [padding, 1],
    ]
    assert observation["action"].tolist() == [[0, 0], [0, 2], [2, 2], [2, 2], [0, 0]]
    utils.validate_py_environment(env)


def test_flatten_observations_concatenates_selected_fields():
    flatten = wrappers.FlattenObservationsWrapper
    assert flatten(fake_envs.PyCounter()).reset().observation.tolist() == [6, 6, 1]
    batch = BatchedPyEnvironment([fake_envs.PyCounter(), fake_envs.PyCounter()], False)
    assert flatten(batch, ["a"]).reset().observation.tolist() == [[6, 6], [6, 6]]
    with pytest.raises(ValueError, match="'z'"):
        flatten(fake_envs.PyCounter(), ["z"])


@pytest.mark.parametrize(("truncate", "last_discount"), [(False, 0), (True, 0.5)])
def test_gym_wrapper_distinguishes_truncation_from_termination(truncate, last_discount):
    env = gym_wrapper.GymWrapper(fake_envs.Counter(truncate=truncate), discount=0.5)
    time_steps = fake_envs.collect_time_steps(env, 3)
    assert time_steps.step_type.tolist() == [0, 1, 2, 0]
    assert time_steps.discount.tolist() == [1, 0.5, last_discount, 1]
    assert env.length == 2


def test_suite_gym_seeds_limits_and_renders():
    with suite_gym.load("CartPole-v1") as env:
        env.seed(5)
        expected, _ = gymnasium.make("CartPole-v1").reset(seed=5)
        np.testing.assert_array_equal(env.reset().observation, expected)
        assert env.duration == 500
        assert isinstance(
            suite_gym.load("CartPole-v1", max_episode_steps=0), gym_wrapper.GymWrapper
        )
        pytest.importorskip("pygame")
        assert env.render().shape == (400, 600, 3)


def test_suite_mujoco_returns_float32():
    pytest.importorskip("mujoco")
    with suite_mujoco.load("InvertedPendulum-v5") as env:
        assert env.reset().observation.dtype == np.float32
        utils.validate_py_environment(env, episodes=2)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (BoundedArraySpec((3,), np.int32, 0, 9), r"observation/a has shape \(1, 2\).*\(3,\)"),
        (BoundedArraySpec((1, 2), np.int64, 0, 9), "observation/a has dtype int32.*int64"),
        (BoundedArraySpec((1, 2), np.int32, 0, 8), r"observation/a holds 9.*\[0, 8\]"),
    ],
)
def test_validation_error_names_mismatched_field(spec, message):
    class WrongSpecEnv(fake_envs.PyCounter):
        def observation_spec(self):
            return {**super().observation_spec(), "a": spec}

    with pytest.raises(ValueError, match=message):
        utils.validate_py_environment(WrongSpecEnv())


def test_validation_samples_only_legal_actions_in_batch():
    envs = [fake_envs.PyCounter(), fake_envs.PyCounter()]
    utils.validate_py_environment(
        BatchedPyEnvironment(envs, False),
        4,
        lambda observation: (observation, np.array([[0, 1, 0], [0, 0, 1]])),
    )
    assert [env.action for env in envs] == [1, 2]
