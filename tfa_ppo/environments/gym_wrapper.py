"""Wraps an environment of Gymnasium or of the legacy `gym` as a PyEnvironment."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import DTypeLike

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo._env_runtime import env_state, gym_spaces
from tfa_ppo._env_runtime.adapters import single_env
from tfa_ppo._env_runtime.legacy_gym import api_conversion
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.time_step import TimeStep

__all__ = ["GymWrapper", "spec_from_gym_space"]

_TF_AGENTS_DTYPES: dict[Any, Any] = {
    gymnasium.spaces.Box: None,
    gymnasium.spaces.Discrete: np.int64,
    gymnasium.spaces.MultiDiscrete: np.int32,
    gymnasium.spaces.MultiBinary: np.int32,
}


def spec_from_gym_space(
    space: gymnasium.Space,
    dtype_map: Mapping[type, DTypeLike] | None = None,
    simplify_box_bounds: bool = True,
    name: str | None = None,
) -> Any:
    """Returns the specs of a space, with TF-Agents' dtypes.

    A Box keeps its dtype, Discrete is int64, and MultiDiscrete and MultiBinary are int32.

    Args:
        space: A space of Gymnasium or the legacy `gym`.
        dtype_map: Overrides the dtypes by class of space, of either package.
        simplify_box_bounds: Whether uniform bounds become scalars.
        name: The root of each spec's name.
    """
    dtypes = {
        getattr(gymnasium.spaces, space_type.__name__, space_type): dtype
        for space_type, dtype in (dtype_map or {}).items()
    }
    return gym_spaces.convert_space_to_spec(
        api_conversion.convert_space(space),
        name or "",
        dtype_map={**_TF_AGENTS_DTYPES, **dtypes},
        simplify_bounds=simplify_box_bounds,
    )


class GymWrapper(PyEnvironment):
    """Wraps a Gymnasium or `gym` environment as a PyEnvironment.

    Termination is LAST with discount 0, and truncation is LAST with `discount`.

    Args:
      gym_env: An environment of Gymnasium or the legacy `gym`. Its attributes are forwarded.
      discount: The discount of every step that is not terminal.
      spec_dtype_map: The dtype of the specs, by class of space.
      match_obs_space_dtype: Whether observations are copied into the dtypes of their specs.
      auto_reset: Whether a step after the LAST one resets.
      simplify_box_bounds: Whether bounds that are the same everywhere become scalars.
      render_kwargs: Passed to a legacy environment's `render`. Gymnasium's takes none.
    """

    def __init__(
        self,
        gym_env: gymnasium.Env,
        discount: float = 1.0,
        spec_dtype_map: Mapping[type, DTypeLike] | None = None,
        match_obs_space_dtype: bool = True,
        auto_reset: bool = True,
        simplify_box_bounds: bool = True,
        render_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__()
        self._gym_env, self._discount, self._auto_reset = gym_env, discount, auto_reset
        self._render_kwargs = render_kwargs or {}
        self._legacy_adapter = (
            api_conversion.FromOldGym(gym_env) if api_conversion.is_legacy_env(gym_env) else None
        )
        self._env = gym_env = self._legacy_adapter or gym_env
        if render_kwargs and not self._legacy_adapter:
            raise UserError(
                "Gymnasium's render takes no render_kwargs: pass them to the environment's "
                "constructor"
            )
        options = (spec_dtype_map, simplify_box_bounds)
        self._observation_spec = spec_from_gym_space(
            gym_env.observation_space, *options, "observation"
        )
        self._action_spec = spec_from_gym_space(gym_env.action_space, *options, "action")
        self._convert_observation = (
            SpecValidator(self._observation_spec).convert if match_obs_space_dtype else lambda x: x
        )
        self._convert_action = gym_spaces.make_action_converter(gym_env.action_space)
        self._next_seed: int | None = None
        self._info: Any = None
        self._done = True

    def __getattr__(self, name: str) -> Any:
        """Returns attribute `name` of the first layer of the wrapped environment that has it."""
        if name != "_gym_env" and not name.startswith("__"):
            for layer in env_state.get_layers(self._gym_env):
                if hasattr(layer, name):
                    return getattr(layer, name)
        raise AttributeError(f"neither GymWrapper nor its environment has {name!r}")

    @property
    def gym(self) -> Any:
        """The environment that was wrapped."""
        return self._gym_env

    @property
    def done(self) -> bool:
        """Whether the episode has ended."""
        return self._done

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def get_info(self) -> Any:
        return self._legacy_adapter.latest_info if self._legacy_adapter else self._info

    def seed(self, seed: int | None) -> Any:
        """Seeds a legacy environment immediately, and a Gymnasium one at its next reset."""
        seed = None if seed is None else int(seed)
        if self._legacy_adapter:
            return self._legacy_adapter.seed(seed) or 0
        self._next_seed = seed
        return [self._next_seed]

    def render(self, mode: str = "rgb_array") -> Any:
        if self._legacy_adapter:
            return self._legacy_adapter.render_in_mode(mode, **self._render_kwargs)
        return api_conversion.render_env(self._env, mode)

    def close(self) -> None:
        self._env.close()

    def get_state(self) -> dict[str, object]:
        return {"env": env_state.get_gym_state(self._gym_env), "done": self._done}

    def set_state(self, state: Nest) -> None:
        env_state.set_gym_state(self._gym_env, state["env"])
        self._done = state["done"]

    def _reset(self) -> TimeStep:
        seed, self._next_seed = self._next_seed, None
        observation, self._info = single_env.reset_gym(self._env, seed)
        self._done = False
        return self._make_time_step(FIRST, 0.0, 1.0, observation)

    def _step(self, action: Nest) -> TimeStep:
        if self._done and self._auto_reset:
            return self._reset()
        if self._convert_action is int and getattr(action, "shape", ()) == (
            1,
        ):  # From a batch of one.
            action = action[0]
        step_type, reward, discount, observation, self._info = single_env.step_gym(
            self._env, self._convert_action, action
        )
        self._done = step_type == LAST
        return self._make_time_step(step_type, reward, discount * self._discount, observation)

    def _make_time_step(
        self, step_type: int, reward: float, discount: float, observation: ValueNest
    ) -> TimeStep:
        return TimeStep(
            np.asarray(step_type, np.int32),
            np.asarray(reward, np.float32),
            np.asarray(discount, np.float32),
            self._convert_observation(observation),
        )
