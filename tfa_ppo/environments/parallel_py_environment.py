"""Several Python environments stepped as one batch, each in a process of its own."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tfa_ppo._core.nests import Nest
from tfa_ppo._env_runtime import watchdog
from tfa_ppo._env_runtime.pools.pool import InlinePool, Pool
from tfa_ppo._env_runtime.pools.process_pool import ProcessPool, ShardConfig
from tfa_ppo.environments._pooled import PyEnvironmentBatch
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.errors import UserError

__all__ = ["EnvConstructor", "ParallelPyEnvironment", "Promise"]

EnvConstructor = Callable[[], PyEnvironment]
Promise = Callable[[], Any]


class ParallelPyEnvironment(PyEnvironmentBatch):
    """Runs each environment in a spawned process, which ends when this one closes or dies.

    Workers do not import the main script, so it needs no `__main__` guard.

    Workers inherit the parent's module state (see docs/workers.md). Containers of over 1,024 items
    and arrays of over 64 KB are checked for modifications before each rollout or reset if that
    takes under 20 ms, and otherwise within a budget of 1% of the run time. Changes are not detected
    in closure variables, in classes defined inside functions, or in objects inside a tuple or a
    container of over 256 items; call a method of the environments to apply those.

    Each process keeps its own:

    - locks, sessions, files and other resources created on import or first use, and the flags that
      track them;
    - unseeded NumPy generators, every `random.Random`, and values derived from `os.getpid()` or
      `tempfile.mkdtemp()`;
    - variables that the running environment writes.

    Args:
      env_constructors: Callables, lambdas included, that each return an unbatched PyEnvironment.
      start_serially: Whether each environment is built before the next one starts.
      blocking: Whether environments step sequentially instead of concurrently.
      flatten: Selects a wire format in TF-Agents. Results are the same either way.
      timeout: Seconds after which a reset, step or close counts as hung; None for never.
    """

    def __init__(
        self,
        env_constructors: Sequence[Callable[[], PyEnvironment]],
        start_serially: bool = True,
        blocking: bool = False,
        flatten: bool = False,
        *,
        timeout: float | None = None,
    ) -> None:
        if not env_constructors:
            raise UserError("env_constructors is empty")
        for constructor in env_constructors:
            if not callable(constructor):
                raise TypeError(
                    f"env_constructors must be callables, but one is a {type(constructor).__name__}"
                    "; pass `lambda: make_env()`, not an instance"
                )
        shards = [
            ShardConfig(
                functools.partial(_create_single_env_pool, constructor, index, timeout), size=1
            )
            for index, constructor in enumerate(env_constructors)
        ]
        super().__init__(
            ProcessPool(shards, 0, timeout, start_serially=start_serially, blocking=blocking)
        )

    @property
    def envs(self) -> list[_WorkerEnvProxy]:
        """One proxy per environment: `envs[i].call("method", *args)()` runs a method in it."""
        return [_WorkerEnvProxy(self._pool, index) for index in range(self.batch_size)]

    def start(self) -> None:
        """Does nothing, because the constructor starts the workers."""

    def seed(self, seeds: Nest) -> list[object]:
        """Seeds environment `i` with `seeds[i]`."""
        return self._pool.call_each("seed", seeds)


def _create_single_env_pool(
    constructor: Callable[[], PyEnvironment], index: int, timeout: float | None
) -> Pool:
    """Returns an inline pool of the unbatched `constructor()`, as environment `index`."""
    try:
        env = constructor()
    except Exception as error:
        raise watchdog.wrap_error(f"environment {index}", "its constructor", error) from error
    pool = InlinePool(lambda _: env, range(index, index + 1), timeout)
    with pool.close_on_error():
        if env.batched:
            raise UserError("the environments of a batch must not be batched themselves")
        pool.read_specs()
    return pool


class _WorkerEnvProxy:
    """Reads the attributes and calls the methods of an environment in a worker."""

    def __init__(self, pool: Pool, index: int) -> None:
        self._pool, self._index = pool, index

    def call(self, name: str, *args: object, **kwargs: object) -> Callable[[], Any]:
        """Calls method `name`, and returns a function that returns its result."""
        result = self._pool.call_one(self._index, operator.methodcaller(name, *args, **kwargs))
        return lambda: result

    def __getattr__(self, name: str) -> Any:
        return self._pool.call_one(self._index, operator.attrgetter(name))
