"""Tests environments, wrappers and ids of the legacy `gym` package."""

import gym
import gymnasium
import numpy as np
import pytest

from tests.environments.test_resume import run_with_resumes
from tfa_ppo.environments import suite_gym
from tfa_ppo.environments.check import check
from tfa_ppo.environments.gym_wrapper import GymWrapper, spec_from_gym_space
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")  # `gym` emits deprecation warnings.


class Drift(gym.Env):
    observation_space = gym.spaces.Dict(
        {"at": gym.spaces.Box(-99, 99, (1,)), "side": gym.spaces.Discrete(2)}
    )
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay, self.at = pay, 0.0

    def seed(self, seed=None):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.at = 0.0
        return {"at": [self.at], "side": 0}

    def step(self, action):
        self.at += self.rng.uniform() * (1 if action else -1)
        return {"at": [self.at], "side": int(self.at > 0)}, self.pay, False, {}

    def get_state(self):
        return self.at

    def set_state(self, state):
        self.at = state


gym.register("OldDrift-v0", entry_point=Drift, max_episode_steps=4, kwargs={"pay": 2.0})


def make_cartpole():
    return gym.make("CartPole-v1")


def make_short_cartpole():
    return gym.wrappers.TimeLimit(make_cartpole(), 3)


def run_episode(env, action=0):
    steps = [env.reset()]
    while not np.all(steps[-1].is_last()):
        steps.append(env.step(action))
    return steps[1:]


def test_gym_wrapper_matches_unwrapped_environment():
    env, unwrapped_env = GymWrapper(make_cartpole()), make_cartpole().unwrapped
    env.seed(3)
    env.reset()
    unwrapped_env.state = env.unwrapped.state
    for _ in range(5):
        np.testing.assert_array_equal(env.step(1).observation, unwrapped_env.step(1)[0])
    assert run_episode(env)[-1].discount == 0
    assert run_episode(GymWrapper(make_short_cartpole()))[-1].discount == 1


def test_spec_from_gym_space_converts_legacy_spaces():
    spaces = gym.spaces
    space = spaces.Tuple(
        [spaces.Box(0, 9, (2,)), spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(3)]
    )
    box, choices, bits = spec_from_gym_space(space, {spaces.Box: np.uint8})
    assert (box.dtype, box.maximum, bits.shape) == (np.uint8, 9, (3,))
    assert choices.maximum.tolist() == [1, 4]


def test_load_uses_legacy_registry():
    env = suite_gym.load("OldDrift-v0")
    env.seed(0)
    assert [step.reward for step in run_episode(env)] == [2] * 4
    with EnvironmentSource("OldDrift-v0", env_kwargs={"pay": 3.0}).batched(2, workers=1) as batch:
        assert [step.reward[0] for step in run_episode(batch, np.zeros(2, int))] == [3] * 4
    with pytest.raises(UserError, match="retired; use 'HalfCheetah-v5'"):
        suite_gym.load("HalfCheetah-v2")


@pytest.mark.parametrize("env", ["OldDrift-v0", make_cartpole])
def test_check_and_resume(tmp_path, env):
    findings = check(EnvironmentSource(env), steps=100)
    assert [finding for finding in findings if finding.severity != "note"] == []
    assert run_with_resumes(tmp_path, env, [3, 30, 3]) is None


def test_saved_state_includes_legacy_time_limit(tmp_path):
    def make_time_limited_env():
        return gym.wrappers.TimeLimit(Drift(), 4)

    if gym.__version__.startswith("0.26"):
        pytest.skip("Its TimeLimit takes only the new protocol.")
    assert run_with_resumes(tmp_path, make_time_limited_env, [2, 6, 3], replay=False) is None


def test_max_episode_steps_replaces_legacy_time_limit():
    with EnvironmentSource(make_short_cartpole, max_episode_steps=5).batched(1) as env:
        assert len(run_episode(env, np.zeros(1, int))) == 5


@pytest.mark.parametrize("make", [gym.make, gymnasium.make])
@pytest.mark.parametrize("package", [gym, gymnasium])
def test_gym_and_gymnasium_wrappers_accept_either_environment(make, package):
    wrappers = [lambda env: package.wrappers.RescaleAction(env, 0, 1), package.wrappers.ClipAction]
    env = suite_gym.wrap_env(make("MountainCarContinuous-v0"), gym_env_wrappers=wrappers)
    env.seed(0)
    first = env.reset().observation
    # 0.75 is rescaled to a force of 0.5, and the reward is -0.1 * force**2.
    assert env.step(np.float32([0.75])).reward == pytest.approx(-0.025)
    env.seed(0)
    np.testing.assert_array_equal(env.reset().observation, first)
