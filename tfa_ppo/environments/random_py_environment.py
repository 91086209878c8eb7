"""An environment of random observations, for tests."""

from collections.abc import Callable, Sequence

import numpy as np
import tree
from numpy.typing import ArrayLike

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories import time_step as ts

__all__ = ["RandomPyEnvironment", "RewardFn"]

RewardFn = Callable[[np.ndarray, Nest, Nest], Nest]


class RandomPyEnvironment(PyEnvironment):
    """Draws observations from their spec, and ends episodes at random.

    Args:
        observation_spec: The ArraySpecs to draw from.
        action_spec: If given, actions must have its structure.
        episode_end_probability: The probability that a step ends the episode of the whole batch.
        discount: The discount of the other steps: one number, or one for each row of the batch.
        reward_fn: Maps `(step_type, action, observation)` to the reward, which is otherwise 0.
        batch_size: The batch size, or None for an unbatched environment.
        auto_reset: Whether a step after the LAST one resets.
        seed: The seed of its random generator.
        render_size: The shape of the random image that `render` returns.
        min_duration: The minimum number of steps in an episode.
        max_duration: The maximum number of steps in an episode.
    """

    def __init__(
        self,
        observation_spec: SpecNest,
        action_spec: SpecNest | None = None,
        episode_end_probability: float = 0.1,
        discount: ArrayLike = 1.0,
        reward_fn: RewardFn | None = None,
        batch_size: int | None = None,
        auto_reset: bool = True,
        seed: int | None = 42,
        render_size: Sequence[int] = (2, 2, 3),
        min_duration: int = 0,
        max_duration: int | None = None,
    ) -> None:
        super().__init__(auto_reset)
        self._outer_shape = (batch_size,) if batch_size else ()
        if np.shape(discount) not in ((), self._outer_shape):
            raise UserError(
                f"discount has shape {np.shape(discount)}, not () or {self._outer_shape}"
            )
        self._discount = np.full(self._outer_shape, discount, np.float32)
        self._observation_spec, self._action_spec = observation_spec, action_spec or []
        self._episode_end_probability = episode_end_probability
        self._reward_fn = reward_fn or (lambda *_: np.zeros(self._outer_shape, np.float32))
        self._rng = np.random.RandomState(seed)
        self._render_size = render_size
        self._min_duration, self._max_duration = min_duration, max_duration or np.inf
        self._elapsed = 0

    @property
    def batched(self) -> bool:
        return bool(self._outer_shape)

    @property
    def batch_size(self) -> int | None:
        return self._outer_shape[0] if self._outer_shape else None

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def seed(self, seed: int | None) -> None:
        self._rng.seed(seed)

    def render(self, mode: str = "rgb_array") -> np.ndarray:
        if mode != "rgb_array":
            raise UserError(f"Cannot render in mode {mode!r}; use 'rgb_array'.")
        return self._rng.randint(0, 256, self._render_size).astype(np.uint8)

    def _sample_observation(self) -> ValueNest:
        return array_spec.sample_spec_nest(self._observation_spec, self._rng, self._outer_shape)

    def _reset(self) -> ts.TimeStep:
        self._elapsed = 0
        return ts.restart(self._sample_observation(), self.batch_size)

    def _step(self, action: ValueNest) -> ts.TimeStep:
        if self._action_spec:
            tree.assert_same_structure(self._action_spec, action, check_types=False)
        self._elapsed += 1
        observation = self._sample_observation()
        is_last = self._elapsed >= self._min_duration and (
            self._elapsed >= self._max_duration
            or self._rng.uniform() < self._episode_end_probability
        )
        reward = self._reward_fn(
            ts.StepType.LAST if is_last else ts.StepType.MID, action, observation
        )
        if np.shape(reward) != self._outer_shape:
            raise UserError(f"reward_fn gave shape {np.shape(reward)}, not {self._outer_shape}")
        if not is_last:
            return ts.transition(observation, reward, self._discount)
        self._elapsed = 0
        return ts.termination(observation, reward)
