"""The standard preprocessing of Atari frames, as a wrapper for `suite_atari`."""

from typing import Any

import gymnasium
import numpy as np

from tfa_ppo._core import importing
from tfa_ppo._env_runtime.legacy_gym import api_conversion
from tfa_ppo.errors import UserError
from tfa_ppo.typing.types import GymEnv

__all__ = ["AtariPreprocessing"]


class AtariPreprocessing(api_conversion.OldWrapper):
    """Skips frames, max-pools the last two, and returns square grayscale images.

    As in TF-Agents, `reset` returns only the observation, and `step` returns `(observation, reward,
    done, info)`.

    Args:
        env: An Atari game of Gymnasium or the legacy `gym`.
        frame_skip: The number of frames for which each action repeats.
        terminal_on_life_loss: Whether a lost life sets `done`.
        screen_size: Observations have the shape `[screen_size, screen_size, 1]`.

    Attributes:
        game_over: Whether the game has ended, as opposed to one life.
        lives: The remaining lives, updated only with `terminal_on_life_loss`.
    """

    def __init__(
        self,
        env: GymEnv,
        frame_skip: int = 4,
        terminal_on_life_loss: bool = False,
        screen_size: int = 84,
    ) -> None:
        super().__init__(env)
        if min(frame_skip, screen_size) < 1:
            raise UserError(
                f"frame_skip and screen_size must be positive, got {frame_skip} and {screen_size}"
            )
        self.frame_skip, self.screen_size = frame_skip, screen_size
        self.terminal_on_life_loss = terminal_on_life_loss
        self.game_over, self.lives = False, 0
        self._screens = np.zeros((2, *self.env.observation_space.shape[:2]), np.uint8)
        self._ale = self.env.ale
        self.observation_space = api_conversion.convert_to_legacy_space(
            gymnasium.spaces.Box(0, 255, (screen_size, screen_size, 1), np.uint8)
        )
        importing.import_optional_module("cv2", "atari")

    def reset(self) -> np.ndarray:
        self.env.reset()
        self.game_over, self.lives = False, self._ale.lives()
        self._screens[1] = 0
        self._ale.getScreenGrayscale(self._screens[0])
        return self._pool_and_resize()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, Any]:
        """Repeats `action` for `frame_skip` frames or until `done`, and sums the rewards."""
        total_reward = 0.0
        for frames_left in reversed(range(self.frame_skip)):
            _, reward, done, info = self.env.step(action)
            total_reward += reward
            self.game_over = done
            if self.terminal_on_life_loss:
                previous_lives, self.lives = self.lives, self._ale.lives()
                done = done or self.lives < previous_lives
            if done:
                break
            if frames_left < 2:
                self._ale.getScreenGrayscale(self._screens[frames_left])
        return self._pool_and_resize(), total_reward, done, info

    def _pool_and_resize(self) -> np.ndarray:
        """Returns the pixelwise maximum of the last two frames, resized to `screen_size`."""
        import cv2

        size = (self.screen_size, self.screen_size)
        return cv2.resize(self._screens.max(0), size, interpolation=cv2.INTER_AREA)[..., None]
