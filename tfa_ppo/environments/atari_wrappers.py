"""Wrappers for `suite_atari`: frame stacking, FIRE on reset and the time limit."""

import collections
from typing import Any

import gymnasium
import numpy as np

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._env_runtime.legacy_gym import api_conversion
from tfa_ppo.environments import wrappers
from tfa_ppo.trajectories.time_step import StepType, TimeStep
from tfa_ppo.typing.types import GymEnv, PyEnv

__all__ = ["AtariTimeLimit", "FireOnReset", "FrameStack4"]


class FrameStack4(api_conversion.OldWrapper):
    """Concatenates the latest four images along their channels, oldest first."""

    STACK_SIZE = 4

    def __init__(self, env: GymEnv) -> None:
        super().__init__(env)
        self._frames: collections.deque[np.ndarray] = collections.deque(maxlen=self.STACK_SIZE)
        height, width, channels = self.env.observation_space.shape
        self.observation_space = api_conversion.convert_to_legacy_space(
            gymnasium.spaces.Box(0, 255, (height, width, channels * self.STACK_SIZE), np.uint8)
        )

    def reset(self) -> np.ndarray:
        self._frames.extend([self.env.reset()] * self.STACK_SIZE)
        return np.concatenate(self._frames, -1)

    def step(self, action: int) -> tuple[Any, ...]:
        frame, *outcome = self.env.step(action)
        self._frames.append(frame)
        return np.concatenate(self._frames, -1), *outcome


class FireOnReset(api_conversion.OldWrapper):
    """Takes actions 1 and 2 after each reset, in games that wait for FIRE."""

    def reset(self) -> np.ndarray:
        observation = self.env.reset()
        meanings = self.unwrapped.get_action_meanings()
        if len(meanings) > 2 and meanings[1] == "FIRE":
            for action in (1, 2):
                observation = self.env.step(action)[0]
        return observation


class AtariTimeLimit(wrappers.PyEnvironmentBaseWrapper):
    """Truncates games after `duration` steps, and resets after a game but not after a lost life."""

    def __init__(self, env: PyEnv, duration: int) -> None:
        super().__init__(env)
        self._duration = duration
        self._elapsed = 0

    @property
    def game_over(self) -> bool:
        """Whether the next step resets."""
        # Without `AtariPreprocessing`, only the end of a game ends an episode.
        has_ended = getattr(self._env.gym, "game_over", self._env.done)
        return self._elapsed >= self._duration or has_ended

    def _reset(self) -> TimeStep:
        self._elapsed = 0
        return self._env.reset()

    def _step(self, action: ValueNest) -> TimeStep:
        if self.game_over:
            return self._reset()
        time_step = self._env.step(action)
        self._elapsed += 1
        if self._elapsed >= self._duration:
            return time_step._replace(step_type=StepType.LAST)
        return time_step

    def get_state(self) -> dict[str, object]:
        return {"env": self._env.get_state(), "elapsed": self._elapsed}

    def set_state(self, state: Nest) -> None:
        self._env.set_state(state["env"])
        self._elapsed = state["elapsed"]
