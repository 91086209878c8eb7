"""Lets sub-environments of Gymnasium's vector environments skip `step` and `reset` calls.

Gymnasium has no public way to step only some sub-environments. While one is paused, a proxy
returns its current observation, so vector wrappers still see valid results.
"""

import contextlib
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.step_info import Info


class ResetMaskOptions(dict[str, object]):
    """`{"reset_mask": mask}`, where the key stays readable after `pop`.

    Gymnasium's vector environments pop it. `RecordEpisodeStatistics` looks for it afterwards, and
    would clear the statistics of every sub-environment.
    """

    def __init__(self, mask: np.ndarray) -> None:
        self._mask = mask.copy()
        super().__init__(reset_mask=self._mask)

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def __missing__(self, key: str) -> np.ndarray:
        return {"reset_mask": self._mask}[key]

    def __reduce__(self) -> tuple[type, tuple[dict[str, object]]]:
        return dict, (dict(self.items()),)

    def pop(self, key: str, *default: object) -> object:
        """As `dict.pop`, but returns the mask for "reset_mask" even after its removal."""
        return super().pop(key, *((self._mask,) if key == "reset_mask" else default))


def can_pause(vector_env: object) -> bool:
    """Whether `pause_envs` has an effect on the unwrapped `vector_env`."""
    return isinstance(vector_env, SyncVectorEnv | AsyncVectorEnv)


@contextlib.contextmanager
def pause_envs(vector_env: Env, reset_infos: Mapping[int, Info]) -> Iterator[None]:
    """Pauses the sub-environment at each index in `reset_infos`, which has just been reset."""
    proxies: dict[int, object] = {}
    targets: list[Any] = []
    if isinstance(vector_env, SyncVectorEnv):
        targets = vector_env.envs
        for index, info in reset_infos.items():
            proxies[index] = _PausedEnv(targets[index], vector_env._env_obs[index], info)
    elif isinstance(vector_env, AsyncVectorEnv):
        targets = vector_env.parent_pipes
        for index, info in reset_infos.items():
            proxies[index] = _PausedPipe(targets[index], info)
    originals = {index: targets[index] for index in proxies}
    for index, proxy in proxies.items():
        targets[index] = proxy
    try:
        yield
    finally:
        for index, original in originals.items():
            if targets[index] is proxies[index]:  # The pipe of a failed worker becomes None.
                targets[index] = original


class _PausedEnv:
    """A proxy whose `step` and `reset` return a fixed observation and info."""

    def __init__(self, env: Env, observation: ValueNest, info: Info) -> None:
        self._env, self._observation, self._info = env, observation, info

    def __getattr__(self, name: str) -> object:
        return getattr(self._env, name)

    def step(self, action: ValueNest) -> tuple[ValueNest, float, bool, bool, Info]:
        return self._observation, 0.0, False, False, self._info

    def reset(self, **_: object) -> tuple[ValueNest, Info]:
        return self._observation, self._info


class _PausedPipe:
    """Replaces `step` and `reset` by the worker's `reset-noop`, which returns its observation."""

    def __init__(self, pipe: Connection, info: Info) -> None:
        self._pipe, self._info, self._command = pipe, info, ""

    def __getattr__(self, name: str) -> object:
        return getattr(self._pipe, name)

    def send(self, message: tuple[str, object]) -> None:
        self._command = message[0]
        self._pipe.send(("reset-noop", None) if self._command in ("step", "reset") else message)

    def recv(self) -> tuple[object, bool]:
        """Receives a result; that of a skipped `step` or `reset` gets that method's form."""
        result, succeeded = self._pipe.recv()
        if succeeded and self._command == "step":
            return (result[0], 0.0, False, False, self._info), True
        if succeeded and self._command == "reset":
            return (result[0], self._info), True
        return result, succeeded
