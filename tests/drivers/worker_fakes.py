"""Fake environments that workers can import without TensorFlow."""

import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.environments import fake_envs
from tfa_ppo._multiprocessing import worker_process


class NestedSpacesEnv(gymnasium.Env):
    """Nested spaces, a mask and episodes of random length. Reports if TensorFlow is loaded."""

    observation_space = spaces.Dict(
        place=spaces.Box(-np.inf, np.inf, (400,), np.float32),
        room=spaces.Discrete(3),
        action_mask=spaces.MultiBinary(3),
    )
    action_space = spaces.Dict(door=spaces.Discrete(3), push=spaces.Box(-0.5, 0.5, (2,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = 0
        return self.observe(0.0), {}

    def step(self, action):
        assert action["door"] != self.room and np.abs(action["push"]).max() <= 0.5
        self.room = int(action["door"])
        ends = self.np_random.random(2) < 0.1
        info = {"tensorflow": float("tensorflow" in sys.modules)}
        return self.observe(action["push"].sum()), float(action["push"][0]), *ends, info

    def observe(self, push):
        place = (self.np_random.normal(size=400) + push).astype(np.float32)
        mask = (np.arange(3) != self.room).astype(np.int8)
        return {"place": place, "room": self.room, "action_mask": mask}


class SlowOrNanEnv(fake_envs.Counter):
    """Instance 1 takes `seconds` a step, and observes NaN at its step `nan_at`."""

    def __init__(self, index=0, seconds=0.0, nan_at=None):
        super().__init__(length=1000)
        self.seconds, self.nan_at = (seconds, nan_at) if index == 1 else (0.0, None)

    def observe(self):
        time.sleep(self.seconds)
        return super().observe() * (np.nan if self.count == self.nan_at else 1)


class BlasEnv(fake_envs.Counter):
    """Observes the last bits of a dot product that is long enough for BLAS to parallelize."""

    def __init__(self):
        super().__init__(length=1000)
        self.observation_space = spaces.Box(0, 1000, (1,), np.float32)

    def observe(self):
        vector = np.random.default_rng(self.count).normal(size=50_000)
        return np.float32([(vector @ vector).view(np.int64) % 1000])


def send_heartbeats(done_path, pool, rows):
    """Sends 2,000 heartbeats in the second worker; returns whether that worker finished in time."""
    if rows.start:
        worker_process._HEARTBEAT_INTERVAL_SECONDS = -1
        for _ in range(2000):
            worker_process.send_heartbeat()
        done_path.touch()
    deadline = time.monotonic() + 10
    while not done_path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return done_path.exists()
