"""A CartPole wrapper that can kill its process."""

import os
import signal

import gymnasium
import numpy as np


class Doomed(gymnasium.Wrapper):
    """Sends SIGKILL to its process at step DOOMED_STEP if `index` equals DOOMED_INDEX."""

    def __init__(self, index):
        super().__init__(gymnasium.make("CartPole-v1"))
        should_kill = os.environ.get("DOOMED_INDEX") == str(index)
        self._remaining_steps = int(os.environ["DOOMED_STEP"]) if should_kill else -1

    def step(self, action):
        self._remaining_steps -= 1
        if self._remaining_steps == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        observation, reward, *rest = self.env.step(action)
        # Uses the global RNG, so an exact resume must restore it in each worker.
        return observation, reward + 1e-4 * np.random.random(), *rest

    def get_state(self):
        return {"physics": np.array(self.unwrapped.state), "elapsed": self.env._elapsed_steps}

    def set_state(self, state):
        self.unwrapped.state, self.env._elapsed_steps = state["physics"], state["elapsed"]
