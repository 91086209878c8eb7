"""Reads and restores the state of an environment and its wrappers, without pickling."""

import functools
import inspect
import random
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np
import tree
from gymnasium import wrappers

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._env_runtime.env_types import get_legacy_gym_bases
from tfa_ppo._storage import state_file
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.time_step import TimeStep

# A user's environment. It implements one of several APIs, possibly without their base classes.
type Env = Any


class PyEnvironmentLike(Protocol):
    """A `PyEnvironment` of this package or of TF-Agents, which share no base class."""

    @property
    def batched(self) -> bool: ...
    @property
    def batch_size(self) -> int | None: ...
    def observation_spec(self) -> Nest: ...
    def action_spec(self) -> Nest: ...
    def time_step_spec(self) -> TimeStep: ...
    def reset(self) -> TimeStep: ...
    def step(self, action: ValueNest, /) -> TimeStep: ...


# Gymnasium wrappers whose whole state is known, with the attributes that hold it.
_WRAPPER_STATE_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    wrappers.TimeLimit: ("_elapsed_steps",),
    **dict.fromkeys(
        (
            wrappers.OrderEnforcing,
            wrappers.PassiveEnvChecker,
            wrappers.ClipAction,
            wrappers.RescaleAction,
            wrappers.ClipReward,
            wrappers.DtypeObservation,
            wrappers.FilterObservation,
            wrappers.FlattenObservation,
            wrappers.GrayscaleObservation,
            wrappers.RescaleObservation,
            wrappers.ReshapeObservation,
            wrappers.ResizeObservation,
        ),
        (),
    ),
}
# The legacy `gym` package has some of these wrappers under the same names.
_LEGACY_WRAPPER_STATE_ATTRIBUTES = {
    wrapper_type.__name__: names for wrapper_type, names in _WRAPPER_STATE_ATTRIBUTES.items()
} | {"StepAPICompatibility": ()}


def get_layers(env: Env) -> list[Env]:
    """Returns `env` and everything that it wraps, outermost first."""
    if isinstance(env, gymnasium.Wrapper) or _is_legacy_wrapper(env):
        return [env, *get_layers(env.env)]
    if hasattr(type(env), "wrapped_env"):
        return [env, *get_layers(env.wrapped_env())]
    if hasattr(type(env), "gym"):
        return [env, *get_layers(env.gym)]
    return [env]


def _is_legacy_wrapper(env: object) -> bool:
    """Whether `env` is a wrapper of the legacy `gym`, or one of `api_conversion`'s adapters."""
    return "Wrapper" in get_legacy_gym_bases(type(env)) or hasattr(type(env), "translates_gym")


def get_unwrapped(env: Env) -> Env:
    """Returns the environment inside Gymnasium's or PettingZoo's wrappers."""
    return getattr(env, "unwrapped", env)


def find_method(env: object, name: str) -> Callable[..., object]:
    """Returns method `name` of the outermost layer of `env` that has it.

    Gymnasium's wrappers do not forward attributes, so each layer is searched.

    Raises:
        UserError: If no layer has the method.
    """
    for layer in [*get_layers(env), get_unwrapped(env)]:
        if callable(method := getattr(layer, name, None)):
            return method
    if callable(getattr(layer, "call", None)):  # A vector environment forwards the call.
        return functools.partial(layer.call, name)
    raise UserError(f"{type(layer).__name__} has no method {name!r}")


def require_distinct_envs(envs: Sequence[object]) -> None:
    """Raises `UserError` if two of `envs` wrap the same instance, as with `lambda: env`."""
    base_envs = [get_unwrapped(get_layers(env)[-1]) for env in envs]
    if len(set(map(id, base_envs))) < len(base_envs):
        raise UserError(
            "the environment's factory returned the same object twice; it must make a new "
            "environment each time it is called"
        )


def has_state_methods(env: object) -> bool:
    """Whether `env.get_state()` and `env.set_state(state)` are valid calls.

    The signatures are checked too, because MuJoCo's `set_state` takes `qpos` and `qvel`.
    """
    if _is_legacy_wrapper(env) and not hasattr(type(env), "get_state"):
        return False  # It would forward the calls and omit its own state.
    return accepts_arguments(getattr(env, "get_state", None)) and accepts_arguments(
        getattr(env, "set_state", None), 0
    )


def require_state_methods(env: object) -> None:
    """Raises `NotImplementedError` unless `has_state_methods(env)`."""
    if not has_state_methods(env):
        raise NotImplementedError(f"{type(env).__name__} has no get_state() and set_state(state)")


def accepts_arguments(method: object, *args: object, **kwargs: object) -> bool:
    """Whether `method` can be called with these arguments."""
    if not callable(method):
        return False
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # A method written in C may have no signature.
        pass
    return True


def get_gym_state(env: gymnasium.Env) -> list[object]:
    """Returns the state of each wrapper, down to the first layer with a `get_state` method."""
    states: list[object] = []
    for layer in get_layers(env):
        if has_state_methods(layer):
            return [*states, layer.get_state()]
        if (names := _get_state_attribute_names(layer)) is None:
            break
        states.append([getattr(layer, name) for name in names])
    raise NotImplementedError(f"{type(layer).__name__} has no get_state() and set_state(state)")


def set_gym_state(env: gymnasium.Env, states: list[Nest]) -> None:
    """Restores `env` and its wrappers from `states`, a result of `get_gym_state`."""
    env_layers = get_layers(env)
    require_state_methods(env_layers[len(states) - 1])
    for layer, values in zip(env_layers, states[:-1], strict=False):
        for name, value in zip(_get_state_attribute_names(layer) or (), values, strict=True):
            setattr(layer, name, value)
    env_layers[len(states) - 1].set_state(states[-1])


def _get_state_attribute_names(wrapper: Env) -> tuple[str, ...] | None:
    """Returns the attributes that hold a wrapper's whole state, or None if unknown."""
    wrapper_type = type(wrapper)
    if wrapper_type.__module__ == "tfa_ppo._env_runtime.legacy_gym.api_conversion":
        return ()
    if wrapper_type.__module__.startswith("gym."):
        return _LEGACY_WRAPPER_STATE_ATTRIBUTES.get(wrapper_type.__name__)
    return _WRAPPER_STATE_ATTRIBUTES.get(wrapper_type)


def get_py_state(env: Env) -> object:
    """Returns `env.get_state()` of a PyEnvironment.

    Raises:
        NotImplementedError: If a layer has no state methods, or a wrapper's state would be omitted.
    """
    for layer in get_layers(env)[:-1]:
        wrapper_type = type(layer)
        is_builtin = wrapper_type.__module__.startswith("tfa_ppo.")
        is_gym = isinstance(layer, gymnasium.Wrapper) or _is_legacy_wrapper(layer)
        if not (is_builtin or is_gym or "get_state" in vars(wrapper_type)):
            raise NotImplementedError(f"{wrapper_type.__name__} has no get_state of its own")
    for layer in get_layers(env):
        if hasattr(layer, "time_step_spec"):  # `get_gym_state` looks at the layers below these.
            require_state_methods(layer)
            if not type(layer).__module__.startswith("tfa_ppo."):
                break
    return env.get_state()


class RandomGenerators:
    """The random generators that an environment and its wrappers hold as attributes."""

    def __init__(self, env: Env) -> None:
        self._locations = [
            (layer, name)
            for layer in get_layers(env)
            for name, value in sorted(getattr(layer, "__dict__", {}).items())
            if isinstance(value, np.random.Generator | np.random.RandomState | random.Random)
            or type(value).__name__ == "ALEInterface"  # Draws Atari's sticky actions.
        ]

    def get_state(self) -> list[object]:
        return [get_generator_state(getattr(layer, name)) for layer, name in self._locations]

    def set_state(self, states: list[Nest]) -> None:
        for (layer, name), state in zip(self._locations, states, strict=True):
            set_generator_state(getattr(layer, name), state)


def get_generator_state(generator: Any) -> object:
    """Returns the state of a NumPy or Python random generator, or of an ALE emulator."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.cloneState(include_rng=True).__getstate__()


def set_generator_state(generator: Any, state: Nest) -> None:
    """Restores `generator` from `state`, a result of `get_generator_state`."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        state_type: Any = type(generator.cloneState())
        emulator_state = state_type.__new__(state_type)
        emulator_state.__setstate__(state)
        generator.restoreState(emulator_state)


def require_serializable(state: ValueNest) -> Nest:
    """Returns `state`, or raises `TypeError` if it would not round-trip through a state file."""
    state_file.check_serializable(state)
    tree.traverse(_reject_named_tuple, state)
    return state


def _reject_named_tuple(value: object) -> None:
    """Raises `TypeError` if `value` is a namedtuple, which would be stored as a tuple."""
    if hasattr(value, "_fields"):
        raise TypeError(f"a {type(value).__name__} would be stored as a plain tuple")
