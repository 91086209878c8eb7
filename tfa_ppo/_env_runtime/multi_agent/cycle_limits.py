"""Increases the `max_cycles` in the class or a helper object of a PettingZoo environment."""

import copy
import inspect
import math
import types

import numpy as np

from tfa_ppo._env_runtime import env_wrappers
from tfa_ppo._env_runtime.env_state import Env

_SEARCH_DEPTH = 3  # Levels of attributes below each layer.
# A layer, and the attribute names that lead from it to an object with `max_cycles`.
type _Location = tuple[Env, tuple[str, ...]]


class NestedCycleLimits:
    """Increases every `max_cycles` in `env` to at least `step_count`.

    Call `extend_limits` after each reset, in which `env` may rebuild its helper objects.
    """

    def __init__(self, env: Env, step_count: int) -> None:
        self._env, self._step_count = env, step_count
        self._locations: list[_Location] | None = None

    def extend_limits(self) -> None:
        """Increases each lower `max_cycles` to `step_count`, in a copy of any configuration."""
        if self._locations is None:
            self._locations = self._find_locations()
        for layer, names in self._locations:
            parent, holder = None, layer
            for name in names:
                parent, holder = holder, _get_fields(holder).get(name)
            if _get_max_cycles(holder) >= self._step_count:
                continue
            if names and _is_configuration(holder):  # Other instances and later runs may share it.
                _get_fields(parent)[names[-1]] = holder = copy.copy(holder)
            _get_fields(holder)["max_cycles"] = self._step_count

    def _find_locations(self) -> list[_Location]:
        """Returns the layer and attribute path of each object with a finite `max_cycles`."""
        layers = list(env_wrappers.iterate_layers(self._env))
        queue: list[tuple[object, _Location]] = [(layer, (layer, ())) for layer in layers]
        visited_ids, locations = set(map(id, layers)), []
        for holder, (layer, names) in queue:
            if _get_max_cycles(holder) < math.inf:
                locations.append((layer, names))
            for name, value in _get_fields(holder).items() if len(names) < _SEARCH_DEPTH else ():
                if id(value) not in visited_ids and _get_fields(value):
                    visited_ids.add(id(value))
                    queue.append((value, (layer, (*names, name))))
        return locations


def _get_fields(value: object) -> dict[str, object]:
    """Returns a dict `value` itself, or an instance's `__dict__`, or else an empty dict."""
    if type(value) is dict:
        return value
    return {} if isinstance(value, type | types.ModuleType) else getattr(value, "__dict__", {})


def _is_configuration(value: object) -> bool:
    """Whether `value` is a dict, or an object whose class has no public method."""
    members = inspect.getmembers_static(type(value), inspect.isfunction)
    return all(name.startswith("_") for name, _ in members)


def _get_max_cycles(holder: object) -> float:
    """Returns the positive `max_cycles` of `holder` or its class, or else infinity."""
    limit = _get_fields(holder).get("max_cycles") or inspect.getattr_static(holder, "max_cycles", 0)
    return float(limit) if isinstance(limit, int | float | np.number) and limit > 0 else math.inf
