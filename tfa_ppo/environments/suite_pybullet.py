"""Loads PyBullet's environments, which use the legacy `gym`, as PyEnvironments."""

import importlib
from collections.abc import Mapping, Sequence

from numpy.typing import DTypeLike

from tfa_ppo.environments import suite_gym
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.typing.types import GymEnvWrapper, PyEnvWrapper

__all__ = ["load"]


def load(
    environment_name: str,
    discount: float = 1.0,
    max_episode_steps: int | None = None,
    gym_env_wrappers: Sequence[GymEnvWrapper] = (),
    env_wrappers: Sequence[PyEnvWrapper] = (),
    spec_dtype_map: Mapping[type, DTypeLike] | None = None,
    gym_kwargs: Mapping[str, object] | None = None,
    render_kwargs: Mapping[str, object] | None = None,
) -> PyEnvironment:
    """Registers PyBullet's ids, and calls `suite_gym.load` with these arguments."""
    try:
        importlib.import_module("pybullet_envs")
    except ModuleNotFoundError as error:
        raise UserError(
            f"{environment_name} needs PyBullet: pip install pybullet gym==0.23.0 ({error})"
        ) from error
    return suite_gym.load(
        environment_name,
        discount,
        max_episode_steps,
        gym_env_wrappers,
        env_wrappers,
        spec_dtype_map,
        gym_kwargs,
        render_kwargs,
    )
