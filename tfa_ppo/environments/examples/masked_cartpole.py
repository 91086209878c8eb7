"""CartPole without its velocities, for recurrent policies. Importing this registers its ids."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

__all__ = ["MaskedCartPoleEnv"]

_POSITION_AND_ANGLE = [0, 2]


class MaskedCartPoleEnv(CartPoleEnv):
    """Observes only the cart's position and the pole's angle."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        high = 2 * np.array([self.x_threshold, self.theta_threshold_radians], np.float32)
        self.observation_space = gymnasium.spaces.Box(-high, high)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = super().reset(seed=seed, options=options)
        return observation[_POSITION_AND_ANGLE], info

    def step(self, action: int | np.ndarray) -> tuple[Any, ...]:
        observation, *outcome = super().step(action)
        return observation[_POSITION_AND_ANGLE], *outcome


for _version, _max_steps in (("v0", 200), ("v1", 500)):
    gymnasium.register(
        f"MaskedCartPole-{_version}", f"{__name__}:MaskedCartPoleEnv", max_episode_steps=_max_steps
    )
