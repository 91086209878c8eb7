"""Loads environments of Gymnasium or of the legacy `gym` as PyEnvironments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from numpy.typing import DTypeLike

from tfa_ppo._env_runtime import registries
from tfa_ppo._env_runtime.legacy_gym import api_conversion
from tfa_ppo.environments import gym_wrapper, wrappers
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.typing.types import GymEnvWrapper, PyEnv, PyEnvWrapper

__all__ = ["TimeLimitWrapperType", "load", "wrap_env"]

TimeLimitWrapperType = Callable[[PyEnv, int], PyEnv]


def load(
    environment_name: str,
    discount: float = 1.0,
    max_episode_steps: int | None = None,
    gym_env_wrappers: Sequence[GymEnvWrapper] = (),
    env_wrappers: Sequence[PyEnvWrapper] = (),
    spec_dtype_map: Mapping[type, DTypeLike] | None = None,
    gym_kwargs: Mapping[str, Any] | None = None,
    render_kwargs: Mapping[str, object] | None = None,
) -> PyEnvironment:
    """Creates the environment with the id `environment_name`, and passes it to `wrap_env`.

    Args:
        environment_name: An id of Gymnasium, or else of the legacy `gym`.
        discount: The discount of every step that is not terminal.
        max_episode_steps: The time limit. None uses the registered limit, and 0 removes it.
        gym_env_wrappers: Applied in order to the Gymnasium or `gym` environment.
        env_wrappers: Applied in order to the PyEnvironment.
        spec_dtype_map: The dtype of the specs, by class of space.
        gym_kwargs: Keyword arguments for the environment's constructor.
        render_kwargs: Keyword arguments for a legacy environment's `render`.
    """
    spec = registries.find_spec(environment_name)
    kwargs = dict(gym_kwargs or {})
    registered_limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    return wrap_env(
        registries.make_env(spec, kwargs, -1),
        discount=discount,
        max_episode_steps=registered_limit if max_episode_steps is None else max_episode_steps,
        gym_env_wrappers=gym_env_wrappers,
        env_wrappers=env_wrappers,
        spec_dtype_map=spec_dtype_map,
        render_kwargs=render_kwargs,
    )


def wrap_env(
    gym_env: gymnasium.Env,
    discount: float = 1.0,
    max_episode_steps: int | None = None,
    gym_env_wrappers: Sequence[GymEnvWrapper] = (),
    time_limit_wrapper: TimeLimitWrapperType = wrappers.TimeLimit,
    env_wrappers: Sequence[PyEnvWrapper] = (),
    spec_dtype_map: Mapping[type, DTypeLike] | None = None,
    auto_reset: bool = True,
    render_kwargs: Mapping[str, object] | None = None,
) -> PyEnvironment:
    """Wraps a Gymnasium or `gym` environment as a PyEnvironment.

    It applies `gym_env_wrappers`, `GymWrapper`, the time limit and `env_wrappers`, in that order.

    Args:
        gym_env: The environment to wrap.
        discount: The discount of every step that is not terminal.
        max_episode_steps: The time limit. None or 0 adds none.
        gym_env_wrappers: Applied in order to `gym_env`.
        time_limit_wrapper: Called with the PyEnvironment and `max_episode_steps`.
        env_wrappers: Applied in order to the PyEnvironment.
        spec_dtype_map: The dtype of the specs, by class of space.
        auto_reset: Whether a step after a LAST step resets.
        render_kwargs: Keyword arguments for a legacy environment's `render`.
    """
    for wrapper in gym_env_wrappers:
        gym_env = api_conversion.apply_wrapper(wrapper, gym_env)
    env: PyEnv = gym_wrapper.GymWrapper(
        gym_env, discount, spec_dtype_map, auto_reset=auto_reset, render_kwargs=render_kwargs
    )
    if max_episode_steps is not None and max_episode_steps > 0:
        env = time_limit_wrapper(env, max_episode_steps)
    for wrapper in env_wrappers:
        env = wrapper(env)
    return env
