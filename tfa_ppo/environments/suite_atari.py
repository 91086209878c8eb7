"""Loads the Atari games of the Arcade Learning Environment (ALE) as PyEnvironments."""

import re
from collections.abc import Mapping, Sequence

from numpy.typing import DTypeLike

from tfa_ppo._core import importing
from tfa_ppo._env_runtime import registries
from tfa_ppo.environments import atari_preprocessing, atari_wrappers, suite_gym
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.typing.types import GymEnvWrapper, PyEnvWrapper

__all__ = ["DEFAULT_ATARI_GYM_WRAPPERS", "DEFAULT_ATARI_GYM_WRAPPERS_WITH_STACKING", "game", "load"]

DEFAULT_ATARI_GYM_WRAPPERS = (atari_preprocessing.AtariPreprocessing,)
DEFAULT_ATARI_GYM_WRAPPERS_WITH_STACKING = (*DEFAULT_ATARI_GYM_WRAPPERS, atari_wrappers.FrameStack4)

_MAX_FRAMES_PER_GAME = 108_000  # ALE's own limit.
_LEGACY_ID_PATTERN = re.compile(r"(\w+?)(-ram)?(NoFrameskip|Deterministic)?-(v[04])")


def game(
    name: str = "Pong", obs_type: str = "image", mode: str = "NoFrameskip", version: str = "v0"
) -> str:
    """Returns the environment id of an Atari game.

    Args:
        name: The game's name.
        obs_type: "image" or "ram".
        mode: "", "NoFrameskip" or "Deterministic".
        version: "v0" has sticky actions, and "v4" has none.
    """
    env_id = f"{name}{'-ram' if obs_type == 'ram' else ''}{mode}-{version}"
    modes = ("", "NoFrameskip", "Deterministic")
    if obs_type not in ("image", "ram") or mode not in modes or version not in ("v0", "v4"):
        raise UserError(
            f"obs_type must be 'image' or 'ram', mode one of {modes} and version 'v0' or 'v4', "
            f"got {obs_type!r}, {mode!r} and {version!r}"
        )
    return env_id


def load(
    environment_name: str,
    discount: float = 1.0,
    max_episode_steps: int | None = None,
    gym_env_wrappers: Sequence[GymEnvWrapper] = DEFAULT_ATARI_GYM_WRAPPERS,
    env_wrappers: Sequence[PyEnvWrapper] = (),
    spec_dtype_map: Mapping[type, DTypeLike] | None = None,
) -> PyEnvironment:
    """Loads an Atari game, with `AtariTimeLimit` and by default `AtariPreprocessing`.

    The arguments are those of `suite_gym.load`. `environment_name` may also be a `Deterministic` or
    `-ram` id, which ALE does not register.
    """
    importing.import_optional_module("ale_py", "atari")
    kwargs: dict[str, object] = {}
    if match := _LEGACY_ID_PATTERN.fullmatch(environment_name):
        name, ram, mode, version = match.groups("")
        if ram:
            kwargs["obs_type"] = "ram"
        if mode == "Deterministic":  # At four frames a step, Space Invaders' shots are invisible.
            kwargs["frameskip"], mode = 3 if name == "SpaceInvaders" else 4, "NoFrameskip"
        environment_name = f"{name}{mode}-{version}"
    spec = registries.find_spec(environment_name)
    if max_episode_steps is None:
        max_episode_steps = spec.max_episode_steps
    return suite_gym.wrap_env(
        registries.make_env(spec, kwargs, -1),
        discount,
        # Only the time limit resets a finished game, so there must be one.
        max_episode_steps or _MAX_FRAMES_PER_GAME,
        gym_env_wrappers,
        atari_wrappers.AtariTimeLimit,
        env_wrappers,
        spec_dtype_map,
        auto_reset=False,
    )
