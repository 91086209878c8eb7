"""Resolves wrappers by name, and inspects the wrappers around an environment."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium

from tfa_ppo._core import importing
from tfa_ppo._env_runtime import env_state
from tfa_ppo._env_runtime.env_types import (
    EnvType,
    get_env_type,
    get_legacy_gym_bases,
    is_batched_env,
)
from tfa_ppo.errors import UserError

Wrapper = str | Callable[[Any], Any]

# The module in which an unqualified wrapper name is looked up.
_DEFAULT_WRAPPER_MODULES = {
    EnvType.GYMNASIUM: "gymnasium.wrappers",
    EnvType.GYMNASIUM_VECTOR: "gymnasium.wrappers.vector",
    EnvType.PY_ENVIRONMENT: "tfa_ppo.environments.wrappers",
    EnvType.PETTINGZOO_AEC: "pettingzoo.utils.wrappers",
    EnvType.PETTINGZOO_PARALLEL: "pettingzoo.utils.wrappers",
}
# The wrappers of these packages have "Reward" in their name if they change rewards.
_KNOWN_PACKAGES = ("gym", "gymnasium", "pettingzoo", "tfa_ppo", "tf_agents")


def resolve_wrapper(wrapper: Wrapper, env_type: EnvType) -> Callable[[Any], Any]:
    """Returns a function that applies `wrapper` to an environment.

    Args:
        wrapper: A callable, `Name`, `module:name` or `file.py:name`. A name may end in `(args)`.
        env_type: Selects the module in which an unqualified name is looked up.
    """
    if not isinstance(wrapper, str):
        return wrapper
    name, args, kwargs = importing.split_arguments(wrapper)
    if ":" not in name:
        module_name = _DEFAULT_WRAPPER_MODULES[env_type]
        if env_type.is_multi_agent and hasattr(importing.load_object("pettingzoo:utils"), name):
            module_name = "pettingzoo.utils"  # Has the AEC/parallel conversions.
        name = f"{module_name}:{name}"
    constructor = importing.load_object(name)
    return (lambda env: constructor(env, *args, **kwargs)) if args or kwargs else constructor


def preprocess_atari(env: gymnasium.Env) -> gymnasium.Env:
    """Adds no-op starts, a frame skip of 4 with max pooling, and `[84, 84, 1]` grayscale frames.

    Rewards are not clipped and a lost life does not end the episode, so returns are game scores.
    """
    if not hasattr(getattr(env, "unwrapped", None), "ale"):
        raise UserError("atari_preprocessing needs an Atari game, such as ALE/Pong-v5")
    importing.import_optional_module("cv2", "atari")
    return gymnasium.wrappers.AtariPreprocessing(env, grayscale_newaxis=True)


def iterate_time_limits(env: object) -> Iterator[tuple[object, str]]:
    """Yields each layer of `env` that has a step limit, and the attribute that holds the limit.

    No `TimeLimit` has a public way to change its limit, and other wrappers may refer to it.
    """
    env_type = get_env_type(env)
    for layer in iterate_layers(env):
        attributes, bases = (
            _get_instance_attributes(layer),
            {base.__name__ for base in type(layer).__mro__},
        )
        is_legacy_limit = "TimeLimit" in get_legacy_gym_bases(type(layer))
        if is_legacy_limit or isinstance(layer, gymnasium.wrappers.TimeLimit):
            yield layer, "_max_episode_steps"
        elif "TimeLimit" in bases and "_duration" in attributes:  # tfa_ppo's or TF-Agents'.
            yield layer, "_duration"
        elif env_type and env_type.is_multi_agent and attributes.get("max_cycles"):
            yield layer, "max_cycles"


def has_reached_time_limit(env: object) -> bool:
    """Whether a Gymnasium `TimeLimit` in `env` has truncated the current episode."""
    return any(
        (getattr(layer, "_elapsed_steps", None) or 0) >= getattr(layer, attribute)
        for layer, attribute in iterate_time_limits(env)
    )


@functools.cache
def warn_of_shorter_limit(env_name: str, max_episode_steps: int) -> None:
    """Reports, once per process, that an environment truncated an episode by itself."""
    logging.getLogger(__name__).warning(
        "%s truncated an episode before max_episode_steps=%s. If it has a time limit of its own, "
        "that limit could not be replaced; raise it in env_kwargs or in the environment's code.",
        env_name,
        max_episode_steps,
    )


class WrapperReport(NamedTuple):
    """The names of the wrappers that keep running statistics or may change rewards."""

    learn_statistics: list[str]
    change_rewards: list[str]

    @classmethod
    def merge(cls, reports: Iterable["WrapperReport"]) -> "WrapperReport":
        """Merges the reports of several environments, without duplicate names."""
        columns = zip(*reports, cls([], []), strict=True)
        return cls(*(list(dict.fromkeys(itertools.chain(*column))) for column in columns))


def inspect_wrappers(env: object) -> WrapperReport:
    """Returns a report on every wrapper in `env`, including those that its factory applied."""
    report = WrapperReport([], [])
    for layer in iterate_layers(env):
        if isinstance(layer, gymnasium.vector.AsyncVectorEnv):
            _inspect_subprocess_wrappers(layer, report)
        elif _get_inner_layers(layer) and not isinstance(layer, gymnasium.vector.SyncVectorEnv):
            if _has_running_statistics(layer):
                report.learn_statistics.append(type(layer).__name__)
            if _may_change_rewards(type(layer)):
                report.change_rewards.append(type(layer).__name__)
    return WrapperReport.merge([report])


def format_statistics_error(names: Sequence[str]) -> str:
    """Returns the error message for the wrappers `names`, which keep running statistics."""
    return (
        f"{', '.join(names)} learns statistics that a checkpoint, an evaluation and an exported "
        "policy would lack; remove it, since normalize_observations and normalize_rewards (on by "
        "default) do the same and are saved, or fix its statistics with update_running_mean=False"
    )


def format_reward_warning(names: Sequence[str]) -> str:
    """Returns the caveat for returns that were measured through the reward wrappers `names`."""
    return (
        f"Returns sum the rewards that come out of {', '.join(names)}, which can differ from the "
        "unwrapped environment's rewards."
    )


def _has_running_statistics(wrapper: object) -> bool:
    """Whether `wrapper` or one of its attributes holds and updates a running mean and count."""
    if not getattr(wrapper, "update_running_mean", True):
        return False
    holders = [wrapper]
    for value in _get_instance_attributes(wrapper).values():
        holders += value.values() if isinstance(value, dict) else [value]  # One for each field.
    for holder in holders:
        names = {name.strip("_") for name in _get_instance_attributes(holder)}
        prefixes = [name.removesuffix("mean") for name in names if name.endswith("mean")]
        is_running = any(names & {"count", "n", f"{prefix}count"} for prefix in prefixes)
        if (
            is_running
            and (holder is wrapper or get_env_type(holder) is None)
            and not _has_only_logging_statistics(holder)
        ):
            return True
    return False


def _has_only_logging_statistics(holder: object) -> bool:
    """Whether the means of `holder` only describe episodes, as a monitor's `reward_mean` does.

    A normalizer has a per-element mean or a variance, or is an observation or reward wrapper.
    """
    if isinstance(holder, gymnasium.ObservationWrapper | gymnasium.RewardWrapper):
        return False
    return not any(
        name.endswith(("var", "variance", "std", "m2", "M2"))
        or (name.endswith("mean") and not isinstance(value, float | int))
        for name, value in _get_instance_attributes(holder).items()
    )


def _may_change_rewards(wrapper_type: type) -> bool:
    """Whether the class is a known reward wrapper, or a user's wrapper that overrides `step`."""
    return any(
        "Reward" in base.__name__
        if base.__module__.partition(".")[0] in _KNOWN_PACKAGES
        else "step" in vars(base) or "_step" in vars(base)
        for base in wrapper_type.__mro__
    )


def _inspect_subprocess_wrappers(
    env: gymnasium.vector.AsyncVectorEnv, report: WrapperReport
) -> None:
    """Adds the wrappers in the subprocesses of `env` to `report`, by parsing their `str`.

    The format is `<Outer<Inner<Env<id>>>>` or `<Outer<Inner<Env instance>>>`.
    """
    names = re.findall(r"<(\w+)(?=<\w+[< ])", env.call("__str__")[0])
    attribute = "update_running_mean"
    if all(env.call("has_wrapper_attr", attribute)) and any(env.call(attribute)):
        normalizers = [name for name in names if "Normal" in name]
        report.learn_statistics.extend(normalizers or ["a wrapper in AsyncVectorEnv"])
    report.change_rewards.extend(
        name for name in names if "Reward" in name or not hasattr(gymnasium.wrappers, name)
    )


def iterate_layers(env: object) -> Iterator[Any]:
    """Yields `env` and all that it wraps or batches, outermost first."""
    yield env
    for inner in _get_inner_layers(env):
        yield from iterate_layers(inner)


def _get_inner_layers(env: object) -> list[object]:
    """Returns the environments that `env` directly wraps or batches."""
    if next_layer := env_state.get_layers(env)[1:2]:
        return next_layer
    # Vector wrappers and PettingZoo's wrappers share no base class, only these names.
    wrapped = [_get_instance_attributes(env).get(name) for name in ("env", "aec_env")]
    if inner := [layer for layer in wrapped if layer is not env and get_env_type(layer)]:
        return inner
    return list(getattr(env, "envs", ())) if is_batched_env(env) else []


def _get_instance_attributes(value: object) -> dict[str, object]:
    """Returns the instance attributes of `value`, without those that a wrapper forwards."""
    return getattr(value, "__dict__", {})
