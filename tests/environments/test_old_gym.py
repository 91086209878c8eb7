"""The legacy API without the `gym` package. tests/interop/test_old_gym.py tests with it."""

import gymnasium
import numpy as np
import pytest

from tests.environments.test_resume import run_with_resumes
from tfa_ppo.environments import suite_gym
from tfa_ppo.environments.check import check
from tfa_ppo.environments.gym_wrapper import GymWrapper
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import UserError


class LegacyWalk:
    """Ends after three steps, by its time limit if the last action is 0."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)
    rng = None

    def seed(self, seed=None):
        self.rng = np.random.RandomState(seed)
        return [seed]

    def reset(self):
        self.steps = 0
        return self.rng.uniform(-1, 1, 1)

    def step(self, action):
        self.steps += 1
        done = self.steps == 3
        info = {"TimeLimit.truncated": not action} if done else "not a dict"
        return self.rng.uniform(-1, 1, 1), 1, done, info

    def render(self, mode="human", size=1):
        return mode, size


@pytest.mark.parametrize(("action", "discount"), [(0, 0.5), (1, 0.0)])
def test_only_truncation_keeps_discount(action, discount):
    env = GymWrapper(LegacyWalk(), discount=0.5, render_kwargs={"size": 3})
    assert env.seed(4) == [4]
    assert env.reset().observation == np.float32(np.random.RandomState(4).uniform(-1, 1))
    assert env.step(action).is_mid()
    assert env.get_info() == "not a dict"
    last_step = [env.step(action) for _ in range(2)][-1]
    assert last_step.is_last()
    assert last_step.discount == discount
    assert env.render() == ("rgb_array", 3)
    assert type(env.gym) is LegacyWalk


def test_pair_observation_is_not_mistaken_for_reset_info():
    class PairObservationEnv(LegacyWalk):
        spaces = gymnasium.spaces
        observation_space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(x=spaces.Discrete(3))])

        def reset(self):
            return 2, {"x": 1}

    assert GymWrapper(PairObservationEnv()).reset().observation == (2, {"x": 1})


@pytest.mark.parametrize("wrappers", [[], ["ClipReward(max_reward=0.5)"]])
def test_legacy_environment_passes_check_and_resumes(tmp_path, wrappers):
    findings = check(EnvironmentSource(LegacyWalk, wrappers=wrappers), steps=30)
    assert [finding for finding in findings if finding.severity != "note"] == []
    assert (
        run_with_resumes(tmp_path, LegacyWalk, [2, 5, 3], wrappers=wrappers, max_episode_steps=2)
        is None
    )


def test_legacy_wrapper_receives_legacy_api_from_gymnasium_env():
    class DoubleReward:
        def __init__(self, env):
            self.env = env
            self.observation_space, self.action_space = env.observation_space, env.action_space

        def reset(self):
            return self.env.reset()

        def step(self, action):
            observation, reward, done, info = self.env.step(action)
            return observation, 2 * reward, done, info

    env = suite_gym.wrap_env(
        gymnasium.make("CartPole-v1", max_episode_steps=1), gym_env_wrappers=[DoubleReward]
    )
    env.reset()
    last_step = env.step(0)
    assert (last_step.is_last(), last_step.reward, last_step.discount) == (True, 2, 1)


@pytest.mark.parametrize(
    ("retired_id", "replacement_id"),
    [("HalfCheetah-v2", "HalfCheetah-v5"), ("Pendulum-v0", "Pendulum-v1")],
)
def test_retired_id_error_names_replacement(retired_id, replacement_id):
    for load in (suite_gym.load, lambda name: EnvironmentSource(name).batched(1)):
        with pytest.raises(UserError, match=f"'{retired_id}' is retired; use '{replacement_id}'"):
            load(retired_id)
