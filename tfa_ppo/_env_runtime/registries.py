"""Resolves environment names in the registries of Gymnasium, PettingZoo and gym, or in a module."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id

from tfa_ppo._core import importing, messages, process_settings
from tfa_ppo._env_runtime.legacy_gym import api_conversion, gym_registry
from tfa_ppo.errors import UserError

# A substring of an entry point -> the module that it requires, and the extra that installs it.
_EXTRAS_BY_ENTRY_POINT = {"envs.mujoco": ("mujoco", "mujoco"), "envs.box2d": ("Box2D", "box2d")}
_ATARI_ID_SUBSTRINGS = ("ALE/", "NoFrameskip-", "Deterministic-")
# Prefixes of an id or module name -> the package of the `pettingzoo` extra that provides it.
_MULTI_AGENT_PACKAGES = {
    ("atari/", "butterfly/", "classic/", "sisl/", "pettingzoo."): "pettingzoo",
    ("mpe/", "mpe2/", "mpe2."): "mpe2",
}


def resolve_env_name(name: str) -> object:
    """Returns the Gymnasium `EnvSpec`, class, factory or instance that `name` refers to."""
    if name not in gymnasium.registry and ".py:" not in name:
        for prefixes, package in _MULTI_AGENT_PACKAGES.items():
            if name.startswith(prefixes):
                importing.import_optional_module(package, "pettingzoo")
    if is_object_reference(name):
        return importing.load_object(name)
    env_id = _import_registering_module(name)
    if spec := _find_gymnasium_spec(env_id):
        return spec
    pettingzoo_ids = _get_pettingzoo_factories()
    if factory := _find_latest_entry(re.sub(r"_v(\d+)$", r"-v\1", env_id), pettingzoo_ids):
        return factory
    return _find_legacy_spec(env_id, pettingzoo_ids)


def find_spec(name: str) -> EnvSpec:
    """Returns the spec of the id `name` from Gymnasium's registry, or else from gym's."""
    env_id = _import_registering_module(name)
    return _find_gymnasium_spec(env_id) or _find_legacy_spec(env_id)


def find_replacement_id(env_id: str) -> str | None:
    """Returns the Gymnasium id of a later version of `env_id`, or None if there is none."""
    task, _, version = env_id.rpartition("-v")
    if not version.isdigit():
        return None
    atari_name = re.sub("(-ram)?(NoFrameskip|Deterministic)?$", "", task, count=1)
    spec = _find_latest_entry(task, gymnasium.registry) or _find_latest_entry(
        f"ALE/{atari_name}", gymnasium.registry
    )
    return spec.id if spec and (spec.version or 0) > int(version) else None


def is_retired(env_id: str) -> bool:
    """Whether Gymnasium has dropped this version of a task, and has a later one."""
    spec = gymnasium.registry.get(env_id)
    return bool(find_replacement_id(env_id)) and (spec is None or _needs_mujoco_py(spec))


def _needs_mujoco_py(spec: EnvSpec) -> bool:
    """Whether `spec` requires the missing `mujoco_py`. Such ids are registered only to raise."""
    is_mujoco = "mujoco" in str(spec.entry_point) and _is_built_in(spec)
    return is_mujoco and spec.version in (2, 3) and not importlib.util.find_spec("mujoco_py")


def _is_built_in(spec: EnvSpec) -> bool:
    """Whether the entry point of `spec` is in `gymnasium`, `gym` or `ale_py`."""
    module = getattr(spec.entry_point, "__module__", str(spec.entry_point))
    return module.startswith(("gymnasium.", "gym.", "ale_py."))


def _find_gymnasium_spec(env_id: str) -> EnvSpec | None:
    """Returns Gymnasium's spec of `env_id`, or None if it is absent, unusable or overridden."""
    spec = _find_latest_entry(env_id, _get_gymnasium_registry(env_id))
    if spec and _is_built_in(spec):
        legacy_spec = gym_registry.get_specs(may_import=False).get(env_id)
        # The user's registration in `gym` overrides the built-in one.
        if _needs_mujoco_py(spec) or (legacy_spec and not _is_built_in(legacy_spec)):
            return None
    return spec


def _find_legacy_spec(env_id: str, pettingzoo_ids: Iterable[str] = ()) -> EnvSpec:
    """Returns gym's spec of `env_id`, or raises a `UserError` that suggests similar ids."""
    specs = gym_registry.get_specs(may_import=True)
    if spec := _find_latest_entry(env_id, specs):
        return spec
    if is_retired(env_id):
        raise _make_retired_error(env_id)
    raise _make_unknown_env_error(env_id, [*gymnasium.registry, *pettingzoo_ids, *specs])


def _make_retired_error(env_id: str) -> UserError:
    return UserError(
        f"environment {env_id!r} is retired; use {find_replacement_id(env_id)!r}, "
        "whose observations and "
        "returns may differ"
    )


def is_object_reference(name: str) -> bool:
    """Whether `name` is `module:name` or `file.py:name`. Gymnasium's `module:Id-v0` is an id."""
    location, _, attribute = name.rpartition(":")
    is_attribute = all(substring.isidentifier() for substring in attribute.split("."))
    return name.endswith(".py") or location.endswith(".py") or bool(location and is_attribute)


def _import_registering_module(name: str) -> str:
    """Imports the module of `module:Id-v0`, which registers the id, and returns the id."""
    module, _, env_id = name.rpartition(":")
    if module:
        importing.load_object(f"{module}:__name__")
    return env_id


def _get_gymnasium_registry(env_id: str) -> Mapping[str, EnvSpec]:
    """Returns Gymnasium's registry, after registering the Atari games if it lacks `env_id`."""
    if env_id not in gymnasium.registry:
        if any(substring in env_id for substring in _ATARI_ID_SUBSTRINGS):
            importing.import_optional_module("ale_py", "atari")
        elif importlib.util.find_spec("ale_py"):
            importlib.import_module("ale_py")
    return gymnasium.registry


def _get_pettingzoo_factories() -> dict[str, Callable[..., object]]:
    """Returns a factory for each PettingZoo id. It prefers the parallel API, which is faster."""
    if not importlib.util.find_spec("pettingzoo"):
        return {}
    pettingzoo = importlib.import_module("pettingzoo")
    return {
        env_id: functools.partial(pettingzoo.make, api_name, env_id)
        for api_name in ("aec", "parallel")
        for env_id in getattr(pettingzoo, f"{api_name}_registry")
    }


def _find_latest_entry[Entry](env_id: str, registry: Mapping[str, Entry]) -> Entry | None:
    """Returns the entry of `env_id`, or of its latest version if `env_id` has no version."""
    if env_id not in registry:
        versions = [known_id for known_id in registry if known_id.rpartition("-v")[0] == env_id]
        env_id = max(versions, key=lambda known_id: parse_env_id(known_id)[2] or 0, default=env_id)
    return registry.get(env_id)


def _make_unknown_env_error(env_id: str, known_ids: Iterable[str]) -> UserError:
    hint = messages.format_suggestion(env_id, known_ids, count=3) or (
        " Give a Gymnasium or PettingZoo id, package.module:name or path/file.py:name."
    )
    return UserError(f"unknown environment {env_id!r}.{hint}")


def is_atari(spec: EnvSpec) -> bool:
    return "ale_py" in str(spec.entry_point)


def make_env(spec: EnvSpec, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Any:
    """Calls `gymnasium.make` without the checking wrappers, which add overhead to every step.

    Args:
        spec: An entry of Gymnasium's or gym's registry.
        kwargs: Keyword arguments for the constructor.
        max_episode_steps: Replaces the registered limit. None keeps it, and -1 removes it.
    """
    if process_settings.is_constructing():
        _import_entry_point(spec)
    if isinstance(spec, gym_registry.LegacyEnvSpec):
        return _make_legacy_env(spec, dict(kwargs), max_episode_steps)
    for substring, (module, extra) in _EXTRAS_BY_ENTRY_POINT.items():
        if substring in str(spec.entry_point) and importlib.util.find_spec(module) is None:
            raise importing.make_missing_extra_error(spec.id, extra)
    if is_atari(spec):
        ale = importing.import_optional_module("ale_py", "atari")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    limit = spec.max_episode_steps if max_episode_steps is None else max_episode_steps
    unchecked_spec = dataclasses.replace(
        spec,
        order_enforce=False,
        disable_env_checker=True,
        max_episode_steps=None if limit == -1 else limit,
    )
    warning_filter = (
        _filter_mujoco_warnings
        if "envs.mujoco" in str(spec.entry_point)
        else contextlib.nullcontext
    )
    with warnings.catch_warnings(), warning_filter():
        # Box2D's bindings warn at import, and crash if warnings are errors.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__")
        return gymnasium.make(unchecked_spec, **kwargs)


def _import_entry_point(spec: EnvSpec) -> None:
    """Imports the entry point before Gymnasium does, to record the process settings it changes.

    Every instance then gets those settings.
    """
    if isinstance(spec.entry_point, str) and not _is_built_in(spec):
        importing.import_module(spec.entry_point.partition(":")[0])


def _make_legacy_env(
    spec: gym_registry.LegacyEnvSpec, kwargs: dict[str, Any], limit: int | None
) -> Any:
    """Creates a `gym` environment. `limit` is `max_episode_steps` of `make_env`."""
    limit = kwargs.pop("max_episode_steps", limit or spec.max_episode_steps)
    try:
        env = spec.create(kwargs)
    except Exception as error:
        if _is_built_in(spec) and is_retired(spec.id):  # Its engine is missing or too new.
            raise _make_retired_error(spec.id) from error
        raise
    if limit in (None, -1):
        return env
    return gymnasium.wrappers.TimeLimit(api_conversion.convert_to_gymnasium(env), limit)


@contextlib.contextmanager
def _filter_mujoco_warnings() -> Iterator[None]:
    """Suppresses a warning about Gymnasium's own models, which MuJoCo also writes to a file."""
    mujoco = importing.import_optional_module("mujoco", "mujoco")

    def log_warning(message: str) -> None:
        if "settotalmass" not in message:
            logging.getLogger(__name__).warning("MuJoCo: %s", message)

    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(previous_handler or log_warning)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)


def accepts_keyword(target: object, name: str) -> bool:
    """Whether an EnvSpec's constructor, a class or a factory accepts the keyword `name`."""
    if isinstance(target, EnvSpec):
        _import_entry_point(target)
        entry = target.entry_point
        target = load_env_creator(entry) if isinstance(entry, str) else entry
    if not callable(target):
        return False
    try:
        inspect.signature(target).bind_partial(**{name: None})
    except TypeError, ValueError:
        return False
    return True
