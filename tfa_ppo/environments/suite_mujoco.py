"""Loads Gymnasium's MuJoCo environments as PyEnvironments."""

import importlib.util
from collections.abc import Mapping, Sequence

import gymnasium
import numpy as np
from numpy.typing import DTypeLike

from tfa_ppo.environments import suite_gym
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.typing.types import GymEnvWrapper, PyEnvWrapper

__all__ = ["is_available", "load"]


def is_available() -> bool:
    """Whether MuJoCo is installed."""
    return importlib.util.find_spec("mujoco") is not None


def load(
    environment_name: str,
    discount: float = 1.0,
    max_episode_steps: int | None = None,
    gym_env_wrappers: Sequence[GymEnvWrapper] = (),
    env_wrappers: Sequence[PyEnvWrapper] = (),
    spec_dtype_map: Mapping[type, DTypeLike] | None = None,
) -> PyEnvironment:
    """Calls `suite_gym.load`, with float32 observations unless `spec_dtype_map` is given."""
    default_dtypes: Mapping[type, DTypeLike] = {gymnasium.spaces.Box: np.float32}
    dtypes = default_dtypes if spec_dtype_map is None else spec_dtype_map
    return suite_gym.load(
        environment_name, discount, max_episode_steps, gym_env_wrappers, env_wrappers, dtypes
    )
