"""Environments that the runs in `stored/*/tasks` name. Do not change their names or behavior."""

import gymnasium
import numpy as np
from gymnasium import spaces


class MixedFields(gymnasium.Env):
    """Has one observation field of each type whose encoding differs between releases."""

    def __init__(self):
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Dict(
            {
                "wide_integer": spaces.Box(0, 10**6, (2,), np.int64),
                "many_categories": spaces.Discrete(40),
                "float_image": spaces.Box(0, 100, (3, 3, 2), np.float32),
                "integer_board": spaces.Box(0, 9, (3, 3, 1), np.int32),
                "tiny_float": spaces.Box(0, 1e-5, (2,), np.float32),
                "double": spaces.Box(-5, 5, (2,), np.float64),
            }
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        terminated = bool(self.np_random.random() < 0.2)
        return self.sample_observation(), float(action), terminated, False, {}

    def sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class ConstantReward(gymnasium.Env):
    """Never terminates, and rewards every action with `sum(reward_terms)`."""

    def __init__(self, reward_terms):
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.observation_space = spaces.Box(-100, 100, (2,), np.float32)
        self._reward = float(sum(reward_terms))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(40, 60, 2).astype(np.float32), {}

    def step(self, action):
        return self.np_random.uniform(40, 60, 2).astype(np.float32), self._reward, False, False, {}


def create_limited_env(reward_terms=(1,)):
    """Returns a `ConstantReward` with a time limit of its own, of 5 steps."""
    return gymnasium.wrappers.TimeLimit(ConstantReward(reward_terms), 5)
