"""The registry of the legacy `gym` package, if it is installed."""

import contextlib
import copy
import importlib
import importlib.util
import io
import sys
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator

from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._multiprocessing.inheritance import registrations


class LegacyEnvSpec(EnvSpec):
    """An entry of `gym`'s registry, in Gymnasium's form."""

    def create(self, kwargs: Mapping[str, object]) -> Env:
        """Creates the environment without the wrappers of `gym.make`, which fail on NumPy 2."""
        entry_point = self.entry_point
        constructor: Any = (
            load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        )
        env = constructor(**{**copy.deepcopy(self.kwargs), **kwargs})
        getattr(env, "unwrapped", env).spec = copy.copy(registrations.list_gym_entries()[self.id])
        return env


def get_specs(*, may_import: bool) -> dict[str, LegacyEnvSpec]:
    """Returns gym's registry by id, or an empty dict if `gym` is not imported.

    Args:
        may_import: Whether to import `gym` if it is installed.
    """
    if may_import and "gym" not in sys.modules and importlib.util.find_spec("gym"):
        with contextlib.redirect_stderr(io.StringIO()):  # It prints that it is unmaintained.
            importlib.import_module("gym")
    return {
        env_id: LegacyEnvSpec(
            env_id,
            entry.entry_point,
            max_episode_steps=entry.max_episode_steps,
            kwargs=getattr(entry, "kwargs", getattr(entry, "_kwargs", {})),  # Private in 0.21.
        )
        for env_id, entry in registrations.list_gym_entries().items()
    }
