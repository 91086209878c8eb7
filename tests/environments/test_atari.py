import gymnasium
import numpy as np
import pytest

from tfa_ppo.environments import atari_preprocessing, atari_wrappers, suite_atari, suite_gym
from tfa_ppo.errors import UserError

pytest.importorskip("ale_py")


def test_preprocessing_matches_gymnasium_frames_and_rewards():
    name = suite_atari.game("Breakout", version="v4")
    stacking_wrappers = suite_atari.DEFAULT_ATARI_GYM_WRAPPERS_WITH_STACKING
    env = suite_atari.load(name, max_episode_steps=60, gym_env_wrappers=stacking_wrappers)
    reference_env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(name), noop_max=0)
    env.seed(1)
    frames = [reference_env.reset(seed=1)[0]] * 4
    assert env.reset().observation.dtype == env.observation_spec().dtype == np.uint8
    for action in np.random.default_rng(0).integers(4, size=60):
        time_step, (frame, reward, *_) = env.step(action), reference_env.step(action)
        frames.append(frame)
        np.testing.assert_array_equal(time_step.observation, np.stack(frames[-4:], -1))
        assert time_step.reward == reward
    assert (time_step.is_last(), time_step.discount) == (True, 1)
    assert env.step(0).is_first()
    assert env.render().shape == (210, 160, 3)


def test_life_loss_ends_episode_without_resetting_game():
    class LifeLossPreprocessing(atari_preprocessing.AtariPreprocessing):
        def __init__(self, env):
            super().__init__(env, terminal_on_life_loss=True)

        def reset(self, **kwargs):
            return super().reset(**kwargs)

    wrappers = [atari_wrappers.FireOnReset, LifeLossPreprocessing]
    env = suite_atari.load("BreakoutNoFrameskip-v4", gym_env_wrappers=wrappers)
    env.seed(0)
    env.reset()
    lives = []
    while not (time_step := env.step(1)).is_first():
        lives += [env.ale.lives()] * bool(time_step.is_last())
    assert lives == [4, 3, 2, 1, 0]


def test_load_accepts_ram_and_deterministic_ids():
    env = suite_atari.load("Pong-ramDeterministic-v4", gym_env_wrappers=())
    assert env.reset().observation.shape == (128,)
    env.step(0)
    assert env.get_info()["episode_frame_number"] == 4
    with pytest.raises(UserError, match="retired; use 'ALE/Pong-v5'"):
        suite_gym.load("PongDeterministic-v4")
