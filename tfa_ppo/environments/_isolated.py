"""Creates and calls a Python environment on a single thread, as OpenGL requires."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any

from tfa_ppo.errors import UserError
from tfa_ppo.typing.types import PyEnv


class ThreadIsolatedEnv:
    """A proxy that runs an environment's methods on a dedicated thread, or in `pool`."""

    _env: PyEnv
    _threads: ThreadPoolExecutor | ThreadPool

    def __init__(self, environment: PyEnv | Callable[[], PyEnv], pool: bool | ThreadPool) -> None:
        if pool is not True and not isinstance(pool, ThreadPool):
            raise UserError(f"isolation is {pool!r}; pass True or a multiprocessing ThreadPool.")
        vars(self)["_threads"] = ThreadPoolExecutor(1) if pool is True else pool
        vars(self)["_env"] = (
            self._run_on_thread(environment) if callable(environment) else environment
        )

    def _run_on_thread(
        self, function: Callable[..., object], /, *args: object, **kwargs: object
    ) -> Any:
        """Calls `function` on the isolation thread, and blocks until it returns its result."""
        if isinstance(self._threads, ThreadPool):
            return self._threads.apply(function, args, kwargs)
        return self._threads.submit(function, *args, **kwargs).result()

    def __getattr__(self, name: str) -> Any:
        """Returns the environment's attribute `name`; a method is wrapped to run on the thread."""
        if name == "_env" or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._env, name)
        if inspect.ismethod(value):
            return lambda *args, **kwargs: self._run_on_thread(value, *args, **kwargs)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._env, name, value)
