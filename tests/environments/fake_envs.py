"""Small environments with known outputs. Workers import this module, so it has no slow imports."""

import ctypes
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
import tree
from gymnasium import spaces

from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.specs.array_spec import BoundedArraySpec
from tfa_ppo.trajectories import time_step as ts


class Counter(gymnasium.Env):
    """Observes its step count, rewards 2 per step, and ends after `length + index` steps."""

    observation_space = spaces.Box(0, 1000, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=2, index=0, truncate=False):
        self.length, self.truncate = length + index, truncate
        self.count = self.close_count = 0

    def observe(self):
        return np.array([self.count], np.float32)

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), self.info()

    def step(self, action):
        self.count += 1
        self.action = action
        is_last = self.count >= self.length
        return (
            self.observe(),
            2.0,
            is_last and not self.truncate,
            is_last and self.truncate,
            self.info(),
        )

    def close(self):
        self.close_count += 1


class OneLegalAction(Counter):
    """Only the action `count % 3` is legal."""

    def get_legal_mask(self):
        return np.arange(3) == self.count % 3


class MaskInInfo(OneLegalAction):
    def info(self):
        return {"action_mask": self.get_legal_mask().astype(np.int8)}


class MaskByMethod(OneLegalAction):
    def action_masks(self):
        return list(self.get_legal_mask())


class Scenarios(Counter):
    """Observes 10 times the number of its resets, plus the step count."""

    reset_count = 0

    def reset(self, *, seed=None, options=None):
        self.reset_count += 1
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([10 * self.reset_count + self.count])

    def info(self):
        return {"action_mask": np.int8(np.arange(3) == self.reset_count % 3)}


class Walk(Counter):
    """A random walk to which each action is added."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    position = 0.0

    def observe(self):
        self.position = (
            self.position * bool(self.count)
            + self.sample_noise()
            + getattr(self, "action", 0) * bool(self.count)
        )
        return np.array([self.position])

    def sample_noise(self):
        return self.np_random.normal()


class UnseededWalk(Walk):
    def sample_noise(self):
        return np.random.default_rng().normal()


class StatefulWalk(Walk):
    def get_state(self):
        return {"count": self.count, "position": (self.position,)}

    def set_state(self, state):
        self.count, (self.position,) = state["count"], state["position"]


class Faulty(Counter):
    """Instance 1 fails as `fault` specifies. Files in `directory` record pids and `close` calls."""

    def __init__(self, fault=None, directory=None, index=0):
        super().__init__()
        self.fault, self.index = fault if index == 1 else None, index
        self.directory = directory and Path(directory)
        if self.directory:
            (self.directory / f"pid{index}").write_text(str(os.getpid()))
        if self.fault == "construct":
            raise OSError("no license")

    def step(self, action):
        if self.fault and self.directory:
            (self.directory / "stepping").touch()
        if self.fault == "raise":
            raise ZeroDivisionError("bad\nphysics")
        if self.fault == "sleep":
            time.sleep(600)
        if self.fault == "native":
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            while True:
                ctypes.PyDLL(None).sleep(600)  # Holds the GIL.
        if self.fault == "die":
            os._exit(7)
        return super().step(action)

    def close(self):
        if self.fault == "close":
            time.sleep(600)
        if self.directory:
            (self.directory / f"closed{self.index}").touch()


class PyCounter(PyEnvironment):
    """Counts from 1 to 4 with discount 0.5, then terminates."""

    def __init__(self):
        super().__init__(handle_auto_reset=True)
        self.count = 0

    def observation_spec(self):
        return {
            "b": BoundedArraySpec((), np.int32, 0, 9),
            "a": BoundedArraySpec((1, 2), np.int32, 0, 9),
        }

    def action_spec(self):
        return BoundedArraySpec((), np.int32, 0, 2)

    def observe(self):
        return {"b": np.int32(self.count), "a": np.full((1, 2), self.count + 5, np.int32)}

    def _reset(self):
        self.count = 1
        return ts.restart(self.observe())

    def _step(self, action):
        self.count += 1
        self.action = action
        if self.count == 4:
            return ts.termination(self.observe(), 1.0)
        return ts.transition(self.observe(), 1.0, 0.5)


def collect_time_steps(env, steps, action=0):
    """Resets a batch, and returns its time steps stacked as `[steps + 1, B, ...]`."""
    actions = np.full(env.batch_size, action) if env.batched else np.int32(action)
    time_steps = [env.reset()] + [env.step(actions) for _ in range(steps)]
    return tree.map_structure(lambda *leaves: np.stack(leaves), *time_steps)


def get_subprocess_environ():
    """Returns the environment variables with which a subprocess can import this module."""
    return {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
