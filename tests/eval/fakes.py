"""An environment and a policy whose returns are known."""

import numpy as np

from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.trajectories.policy_step import PolicyStep


class CountdownEnv(PyEnvironment):
    """Returns the action as reward for `length` steps. Reuses its observation array."""

    def __init__(self, length):
        super().__init__(handle_auto_reset=True)
        self.length = length
        self._steps_left = np.zeros(1, np.float32)

    def observation_spec(self):
        return {"left": ArraySpec((1,), np.float32)}

    def action_spec(self):
        return BoundedArraySpec((), np.int32, 0, 99)

    def render(self, mode="rgb_array"):
        return np.full((16, 16, 3), 40 * self._steps_left[0], np.uint8)

    def _reset(self):
        self._steps_left[0] = self.length
        return ts.restart({"left": self._steps_left})

    def _step(self, action):
        self._steps_left -= 1
        create_time_step = ts.transition if self._steps_left[0] else ts.termination
        return create_time_step({"left": self._steps_left}, float(action))


class ConstantPolicy:
    """A Python policy, batched or not, whose action is always 1."""

    def get_initial_state(self, batch_size=None):
        return ()

    def action(self, time_step, policy_state=()):
        return PolicyStep(np.ones_like(time_step.step_type))


def create_countdown_batch(*lengths):
    return BatchedPyEnvironment([CountdownEnv(length) for length in lengths])
