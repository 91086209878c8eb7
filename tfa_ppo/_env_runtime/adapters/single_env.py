"""The `EnvAdapter` of each single-agent API: Gymnasium and PyEnvironment."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import gymnasium
import numpy as np

from tfa_ppo._core import clipping
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.step_types import FIRST, LAST, MID
from tfa_ppo._env_runtime import entity_spaces, env_state, gym_spaces, spec_validator
from tfa_ppo._env_runtime.adapter_options import DEFAULT_OPTIONS, AdapterOptions
from tfa_ppo._env_runtime.adapters.env_adapter import EnvAdapter, StepResult, convert_py_spec
from tfa_ppo._env_runtime.entity_padding import EntityPadder
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.legacy_gym import api_conversion
from tfa_ppo._env_runtime.step_info import Info
from tfa_ppo.errors import UserError

_STEP_TYPES = (FIRST, MID, LAST)


def reset_gym(env: gymnasium.Env, seed: int | None) -> tuple[ValueNest, Info]:
    """Resets a Gymnasium environment, seeds its action space, and validates the result."""
    if seed is not None:
        env.action_space.seed(seed)
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UserError("reset must return (observation, info), where info is a dict")
    return result


def step_gym(
    env: gymnasium.Env, convert_action: Callable[[ValueNest], ValueNest], action: ValueNest
) -> StepResult:
    """Steps a Gymnasium environment, and validates all of the result but the observation.

    Observations are cheaper to validate as a batch.

    Args:
        env: The environment.
        convert_action: Converts `action` to the types of the action space.
        action: One action of the action spec.
    """
    result = env.step(convert_action(action))
    try:
        observation, reward, terminated, truncated, info = result
    except TypeError, ValueError:
        fields = "(observation, reward, terminated, truncated, info)"
        raise UserError(f"step must return {fields}") from None
    if type(reward) is not float or abs(reward) > spec_validator.MAX_FLOAT32:
        reward = spec_validator.validate_reward(reward)
    if type(info) is not dict and not isinstance(info, Mapping) and info:
        raise UserError(f"info is a {type(info).__name__}, but step must return it as a dict")
    if terminated is False and truncated is False:
        return MID, reward, 1.0, observation, info
    terminated = spec_validator.validate_flag(terminated, "terminated")
    is_last = spec_validator.validate_flag(truncated, "truncated") or terminated
    return LAST if is_last else MID, reward, 0.0 if terminated else 1.0, observation, info


def _get_space(env: Env, name: str) -> gymnasium.Space:
    """Returns `env.<name>_space`, or raises `UserError` if it is missing or None."""
    if (space := getattr(env, f"{name}_space", None)) is None:
        raise UserError(f"{type(env).__name__} has no {name}_space; set it in the constructor")
    return space


class GymEnvAdapter(EnvAdapter):
    """Adapts an environment of Gymnasium or of the legacy `gym`."""

    def __init__(
        self, env: Env, seed: int, replay: bool = True, options: AdapterOptions = DEFAULT_OPTIONS
    ) -> None:
        env = api_conversion.convert_to_gymnasium(env)
        observation_space, action_space = (
            _get_space(env, name) for name in ("observation", "action")
        )
        action_spec = gym_spaces.convert_space_to_spec(action_space, "action")
        observation_spec = entity_spaces.convert_observation_space(
            observation_space, action_spec, options
        )
        super().__init__(env, seed, replay, options, observation_spec, action_spec)
        self._padder = EntityPadder(observation_spec)
        self._step_env = functools.partial(
            step_gym, env, gym_spaces.make_action_converter(action_space)
        )
        self._step = self._step_and_pad if self._padder else self._step_env

    def _reset(self, seed: int | None) -> tuple[ValueNest, Info]:
        observation, info = reset_gym(self.env, seed)
        return self._padder.pad(observation), info

    def _step_and_pad(self, action: ValueNest) -> StepResult:
        step_type, reward, discount, observation, info = self._step_env(action)
        return step_type, reward, discount, self._padder.pad(observation), info

    def _get_env_state(self) -> object:
        return env_state.get_gym_state(self.env)

    def _set_env_state(self, state: Nest) -> None:
        super()._set_env_state(state)
        env_state.set_gym_state(self.env, state)

    def render(self, mode: str) -> np.ndarray | None:
        return api_conversion.render_env(self.env, mode)


class PyEnvAdapter(EnvAdapter):
    """Adapts an unbatched PyEnvironment of tfa_ppo or TF-Agents."""

    def __init__(
        self, env: Env, seed: int, replay: bool = True, options: AdapterOptions = DEFAULT_OPTIONS
    ) -> None:
        specs = (
            convert_py_spec(env.observation_spec(), options.keep_float64),
            convert_py_spec(env.action_spec()),
        )
        super().__init__(env, seed, replay, options, *specs)
        self._convert_action = clipping.make_array_copier(env.action_spec())
        self._has_info = hasattr(env, "get_info")
        self._step = self._step_env

    def _read_info(self) -> Info:
        """Returns `env.get_info()`, or an empty dict if it is unimplemented or not a dict."""
        try:
            info = self.env.get_info() if self._has_info else None
        except NotImplementedError:
            self._has_info, info = False, None
        return info if isinstance(info, dict) else {}

    def _reset(self, seed: int | None) -> tuple[ValueNest, Info]:
        if seed is not None and hasattr(self.env, "seed"):
            with contextlib.suppress(NotImplementedError):
                self.env.seed(seed)
        return self.env.reset().observation, self._read_info()

    def _step_env(self, action: ValueNest) -> StepResult:
        """Steps with a copy of `action`, and validates the step type, reward and discount."""
        step_type, reward, discount, observation = self.env.step(self._convert_action(action))
        try:  # A fast path, at a third of the cost, for the arrays of `ts.transition`.
            type_value, reward_value, discount_value = (
                step_type.item(),
                reward.item(),
                discount.item(),
            )
            is_valid = (
                type_value in _STEP_TYPES
                and abs(reward_value) <= spec_validator.MAX_FLOAT32
                and 0 <= discount_value <= 1
            )
        except AttributeError, TypeError, ValueError:
            is_valid = False
        if not (is_valid and type(reward_value) is float):
            type_value, reward_value = (
                spec_validator.validate_step_type(step_type),
                spec_validator.validate_reward(reward),
            )
            discount_value = spec_validator.validate_discount(discount)
        return (
            type_value,
            reward_value,
            discount_value,
            observation,
            self._read_info() if self._has_info else None,
        )

    def _get_env_state(self) -> object:
        return env_state.get_py_state(self.env)

    def _set_env_state(self, state: ValueNest) -> None:
        super()._set_env_state(state)
        self.env.set_state(state)

    def render(self, mode: str) -> np.ndarray | None:
        return self.env.render(mode)
