"""Converts between the API of the legacy `gym` package and Gymnasium's.

Before 0.26, `reset` returned no info and took its seed through `seed()`, `step` returned one
`done`, and `render` took the mode. The API is detected from what an environment returns, not from
the version of `gym`, because many environments were never updated. This module never imports `gym`.
"""

import collections
import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._env_runtime import env_state, spec_validator
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.env_types import EnvType, get_env_type, get_legacy_gym_bases
from tfa_ppo.errors import UserError

_TRUNCATED_KEY = "TimeLimit.truncated"


def is_legacy_env(env: Env) -> bool:
    """Whether `env` is a single environment that needs `convert_to_gymnasium`."""
    if isinstance(env, FromOldGym) or get_env_type(env) is not EnvType.GYMNASIUM:
        return False
    spaces = (getattr(env, f"{name}_space", None) for name in ("observation", "action"))
    return (
        isinstance(env, OldWrapper)
        or any(get_legacy_gym_bases(type(value)) for value in (env, *spaces))
        or not env_state.accepts_arguments(env.reset, seed=0)
        or _has_parameter(env.reset, "return_info")
    )


def _has_parameter(method: Callable[..., object], parameter: str) -> bool:
    with contextlib.suppress(ValueError):  # A method written in C may have no signature.
        return parameter in inspect.signature(method).parameters
    return False


def convert_to_gymnasium(env: Env) -> Env:
    """Wraps a legacy environment in Gymnasium's API. Returns any other `env` unchanged."""
    return FromOldGym(env) if is_legacy_env(env) else env


def convert_space(space: Any, spaces: ModuleType = gymnasium.spaces) -> Any:
    """Rebuilds `space` with the classes of the module `spaces`. Unknown types are unchanged."""
    if isinstance(space, spaces.Space):
        return space
    base_names = {base.__name__ for base in type(space).__mro__}
    start = {"start": space.start} if np.any(getattr(space, "start", 0)) else {}
    if "Box" in base_names:
        dtype = np.dtype(getattr(space, "dtype", np.float32))
        low, high = (np.asarray(bound, dtype) for bound in (space.low, space.high))
        return spaces.Box(low, high, space.shape, dtype)
    if "Discrete" in base_names:
        return spaces.Discrete(int(space.n), **start)
    if "MultiDiscrete" in base_names:
        return spaces.MultiDiscrete(space.nvec, space.dtype, **start)
    if "MultiBinary" in base_names:
        return spaces.MultiBinary(space.n)
    if "Tuple" in base_names:
        return spaces.Tuple([convert_space(subspace, spaces) for subspace in space.spaces])
    if "Dict" in base_names:
        items = [(key, convert_space(subspace, spaces)) for key, subspace in space.spaces.items()]
        return spaces.Dict(collections.OrderedDict(items))
    return space


def convert_to_legacy_space(space: object) -> Any:
    """Returns `space` as a `gym` space, which gym's wrappers require, if `gym` is imported."""
    return convert_space(space, sys.modules.get("gym.spaces", gymnasium.spaces))


def apply_wrapper(wrapper: Callable[[Env], Env], env: Env) -> Env:
    """Applies a `gym` or Gymnasium `wrapper` to an `env` of either package.

    A plain function does not declare its package. If it raises on `env`, or returns a wrapper of
    the other package, it is called again with `env` converted.
    """
    if get_env_type(env) is not EnvType.GYMNASIUM:
        return wrapper(env)
    bases = getattr(wrapper, "__mro__", ())
    if bases and get_legacy_gym_bases(bases[0]):
        return wrapper(env if is_legacy_env(env) else _adapt_for_legacy_wrapper(env))
    if gymnasium.Wrapper in bases:
        return wrapper(convert_to_gymnasium(env))
    convert_env = FromOldGym if is_legacy_env(env) else _adapt_for_legacy_wrapper
    try:
        wrapped = wrapper(env)
    except Exception:
        if is_legacy_env(env) or "gym" in sys.modules:
            with contextlib.suppress(Exception):  # If the retry fails, raise the first error.
                return wrapper(convert_env(env))
        raise
    if is_legacy_env(env):
        is_compatible = not isinstance(wrapped, gymnasium.Wrapper)
    else:
        is_compatible = isinstance(wrapped, OldWrapper) or not is_legacy_env(wrapped)
    return wrapped if is_compatible else wrapper(convert_env(env))


def render_env(env: Env, mode: str) -> np.ndarray | None:
    """Renders a Gymnasium environment, in `mode` if it was created without a render mode."""
    adapters = [layer for layer in env_state.get_layers(env) if isinstance(layer, FromOldGym)]
    base = adapters[0] if adapters else env_state.get_unwrapped(env)
    if getattr(base, "render_mode", None) is not None:
        return env.render()
    if not adapters and mode not in getattr(base, "metadata", {}).get("render_modes", ()):
        raise NotImplementedError(f"{type(base).__name__} has no render mode {mode!r}")
    base.render_mode = mode
    try:
        return env.render()
    finally:
        base.render_mode = None


class _ApiAdapter:
    """Forwards the public attributes of every inner layer, as gym's wrappers do."""

    translates_gym = True
    env: Env

    def __getattr__(self, name: str) -> Any:
        if name != "env" and not name.startswith("_"):
            for layer in env_state.get_layers(self.env):
                if hasattr(layer, name):
                    return getattr(layer, name)
        raise AttributeError(f"neither {type(self).__name__} nor its environment has {name!r}")

    @property
    def unwrapped(self) -> Env:
        return env_state.get_unwrapped(self.env)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class FromOldGym(_ApiAdapter, gymnasium.Env):
    """Adapts an environment of any release of `gym` to Gymnasium's API.

    Attributes:
        latest_info: The unconverted info of the latest reset or step, which may not be a dict.
    """

    def __init__(self, env: Env) -> None:
        self.env = env
        self.latest_info: object = None
        self.metadata = getattr(env, "metadata", self.metadata)
        for name in ("observation_space", "action_space"):
            setattr(self, name, convert_space(getattr(env, name, None)))
        self._next_seed: int | None = None
        self._layers = []  # Down to the first `OldWrapper`.
        for layer in env_state.get_layers(env):
            self._layers.append(layer)
            if "PassiveEnvChecker" in get_legacy_gym_bases(type(layer)):
                layer.checked_step = True  # That check uses a name which NumPy 2 removed.
            if isinstance(layer, OldWrapper):
                break
        self._reset_takes_seed = _has_parameter(self._layers[-1].reset, "seed") and all(
            env_state.accepts_arguments(layer.reset, seed=0) for layer in self._layers
        )

    def seed(self, seed: int | None = None) -> object:
        """Seeds through every mechanism that the environment has, because it may ignore some."""
        self._next_seed, base = seed, self._layers[-1]
        if env_state.accepts_arguments(getattr(base, "seed", None), seed):
            with warnings.catch_warnings(), contextlib.suppress(NotImplementedError):
                warnings.simplefilter("ignore", DeprecationWarning)
                return self.env.seed(seed)
        elif "Env" in get_legacy_gym_bases(type(base)):  # Release 0.26 has no `seed`.
            base.np_random = np.random.default_rng(seed)
        return [seed]

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[ValueNest, dict[str, object]]:
        """Resets with `seed` or a pending one, and returns the observation and an info dict."""
        if seed is not None:
            self.seed(seed)
        seed, self._next_seed = self._next_seed, None
        arguments: dict[str, object] = {"options": options} if options else {}
        if seed is not None and self._reset_takes_seed:
            arguments["seed"] = seed
        result = self.env.reset(**arguments)
        observation, info = result if self._has_info(result) else (result, None)
        self.latest_info = info
        return observation, info or {}

    def _has_info(self, result: object) -> bool:
        """Whether `result` of `reset` is an `(observation, info)` pair."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space  # An observation may be such a pair too.
        is_pair = isinstance(space, gymnasium.spaces.Tuple) and len(space) == 2
        return not (is_pair and set(getattr(space[1], "spaces", [None])) == set(result[1]))  # type: ignore[index]

    def step(self, action: ValueNest) -> tuple[ValueNest, Any, bool, bool, Any]:
        """Returns Gymnasium's five values, splitting `done` by `info["TimeLimit.truncated"]`."""
        result = self.env.step(action)
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise UserError(
                "step must return (observation, reward, done, info) or "
                "(observation, reward, terminated, truncated, info)"
            )
        info = self.latest_info = result[-1]
        if type(info) is not dict and not isinstance(info, Mapping):
            info = {}
        if len(result) == 5:
            return result[0], result[1], result[2], result[3], info
        done = result[2] is not False and spec_validator.validate_flag(result[2], "done")
        truncated = done and bool(info.get(_TRUNCATED_KEY))
        return result[0], result[1], done and not truncated, truncated, info

    def render(self) -> Any:
        return self.render_in_mode(self.render_mode or "rgb_array")

    def render_in_mode(self, mode: str, **kwargs: object) -> Any:
        """Renders in `mode`, whether the environment takes it as an argument or an attribute."""
        if not hasattr(self.env, "render"):
            raise NotImplementedError(f"{type(self.env).__name__} has no render method")
        if kwargs or env_state.accepts_arguments(self._layers[-1].render, mode):
            return self.env.render(mode, **kwargs)
        has_modes = getattr(self.env, "metadata", {}).get("render_modes")
        return render_env(self.env, mode) if has_modes else self.env.render()


class OldWrapper(_ApiAdapter):
    """Adapts a `gym` or Gymnasium environment to the API of `gym` before 0.26.

    It is the base class of TF-Agents' Atari wrappers, whose subclasses expect that API.
    """

    reward_range = (-np.inf, np.inf)

    def __init__(self, env: Env) -> None:
        self.env = env if isinstance(env, OldWrapper) else _ToOldGym(convert_to_gymnasium(env))
        self.observation_space = self.env.observation_space
        self.action_space = self.env.action_space

    def seed(self, seed: int | None = None) -> object:
        return self.env.seed(seed)

    def reset(self) -> ValueNest:
        return self.env.reset()

    def step(self, action: Nest) -> tuple[Any, ...]:
        return self.env.step(action)

    def render(self, mode: str = "human") -> Any:
        return self.env.render(mode)


class _ToOldGym(OldWrapper):
    """The layer directly around the Gymnasium environment, which converts its calls."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.env = env
        self._next_seed: int | None = None
        self.observation_space = convert_to_legacy_space(env.observation_space)
        self.action_space = convert_to_legacy_space(env.action_space)

    def seed(self, seed: int | None = None) -> object:
        """Stores `seed` for the next reset, and returns `[seed]`."""
        self._next_seed = seed
        return [seed]

    def reset(self, **kwargs: Any) -> ValueNest:
        """Resets the environment, and returns only the observation."""
        return self._reset(**kwargs)[0]

    def _reset(
        self, seed: int | None = None, **kwargs: object
    ) -> tuple[ValueNest, dict[str, object]]:
        """Resets with `seed`, or else the stored one, and returns the observation and info."""
        seed, self._next_seed = self._next_seed if seed is None else seed, None
        return self.env.reset(seed=seed, **kwargs)

    def step(self, action: ValueNest) -> tuple[Any, ...]:
        """Returns `(observation, reward, done, info)`, with any truncation marked in `info`."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated:
            info = {**info, _TRUNCATED_KEY: not terminated}
        return observation, reward, terminated or truncated, info

    def render(self, mode: str = "human") -> Any:
        return render_env(self.env, mode)


class _ToGym26(_ToOldGym):
    """Converts only the spaces, which is all that the wrappers of `gym` 0.26 require."""

    def reset(self, **kwargs: Any) -> ValueNest:
        """Resets the environment, and returns the observation and info."""
        return self._reset(**kwargs)

    def step(self, action: ValueNest) -> tuple[Any, ...]:
        return self.env.step(action)


def _adapt_for_legacy_wrapper(env: Env) -> Env:
    """Returns `env` with the API that the wrappers of the imported `gym` release expect."""
    if isinstance(env, FromOldGym):
        return env.env
    is_gym_26 = getattr(sys.modules.get("gym"), "__version__", "").startswith("0.26")
    return _ToGym26(env) if is_gym_26 else _ToOldGym(env)
