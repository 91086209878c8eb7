"""Environments and scripted policies whose episodes can be computed without the library."""

import gymnasium
import numpy as np
from gymnasium import spaces

QUICK = {"num_envs": 2, "rollout_steps": 8, "hidden_sizes": (16,), "jit_compile": "off"}


class Walk(gymnasium.Env):
    """Moves from a random position to 5. Action 1 (run) consumes additional random numbers."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, toll=0.0, careless=False):
        self._toll, self._careless = toll, careless

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.position = 4 * (np.random if self._careless else self.np_random).random()
        return np.float32([self.position]), {}

    def step(self, action):
        self.position += 0.5 + (self.np_random.random() if action else 0)
        info = {"start": self.start, "legs": {"left": {"ran": action}}, "weather": "fine"}
        return np.float32([self.position]), -1 - self._toll, self.position >= 5, False, info


def walk(observation):
    return 0


def run(observation):
    return 1


def run_reference_episodes(rule, seeds):
    """Returns the return and the step infos of one episode of `rule` for each of `seeds`."""
    env, episodes = Walk(), []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        episode_return, infos, terminated = 0.0, [], False
        while not terminated:
            observation, reward, terminated, _, info = env.step(rule(observation))
            episode_return += reward
            infos.append(info)
        episodes.append((episode_return, infos))
    return episodes


def perfect_nim(observation):
    """Leaves a multiple of three stones if it can."""
    return int(observation["observation"][0] % 3 == 2)
