"""Two small tasks for `--env`: one needs memory and the other needs vision.

tfa-ppo train --flagfile=specs/experiments/cartpole_memory.flags --root_dir=runs/memory
tfa-ppo train --flagfile=specs/experiments/pixels.flags --root_dir=runs/pixels
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


def cartpole_without_velocities(render_mode: str | None = None) -> gymnasium.Env:
    """Returns CartPole-v1 with only the cart position and the pole angle as observations."""
    env = gymnasium.make("CartPole-v1", render_mode=render_mode)
    full_space = env.observation_space
    position_space = spaces.Box(full_space.low[::2], full_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda state: state[::2], position_space)


class Catch(gymnasium.Env):
    """Move a paddle left, not at all, or right to catch a falling ball, from 40x40 RGB pixels.

    The reward is 1 for a catch and -1 for a miss. Every ball is reachable; a policy that ignores
    the observation averages -0.75.
    """

    _CELLS, _PIXELS_PER_CELL = 8, 5

    def __init__(self, render_mode: str | None = None) -> None:
        side = self._CELLS * self._PIXELS_PER_CELL
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = spaces.Discrete(3, start=-1)
        self._ball_row = self._ball_column = self._paddle = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._ball_row = 0
        self._ball_column, self._paddle = self.np_random.integers(self._CELLS, size=2).tolist()
        return self.render(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._paddle = min(max(self._paddle + action, 0), self._CELLS - 1)
        self._ball_row += 1
        landed = self._ball_row == self._CELLS - 1
        final_reward = 1.0 if self._paddle == self._ball_column else -1.0
        return self.render(), final_reward if landed else 0.0, landed, False, {}

    def render(self) -> np.ndarray:
        cells = np.zeros((self._CELLS, self._CELLS, 3), np.uint8)
        cells[self._ball_row, self._ball_column, 0] = 255
        cells[-1, self._paddle, 1] = 255
        return cells.repeat(self._PIXELS_PER_CELL, axis=0).repeat(self._PIXELS_PER_CELL, axis=1)
