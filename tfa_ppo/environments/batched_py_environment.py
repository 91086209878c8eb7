"""Several Python environments stepped as one batch, in this process."""

from collections.abc import Sequence

from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._env_runtime.pools.pool import InlinePool, ThreadPool
from tfa_ppo.environments._pooled import PyEnvironmentBatch
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.errors import UserError

__all__ = ["BatchedPyEnvironment", "unstack_actions"]


class BatchedPyEnvironment(PyEnvironmentBatch):
    """Stacks unbatched environments with equal specs along a leading dimension.

    Args:
      envs: The environments, which this one owns and closes.
      multithreading: Whether each runs in its own thread. That helps only environments that
        block or release the GIL; otherwise pass False.
      first_index: The index of the first environment in error messages.
      timeout: Seconds after which a call counts as hung. Needs `multithreading=False`.
    """

    def __init__(
        self,
        envs: Sequence[PyEnvironment],
        multithreading: bool = True,
        *,
        first_index: int = 0,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(envs, list | tuple) or not envs:
            raise UserError(f"envs must be a non-empty list or tuple of environments, got {envs!r}")
        if any(env.batched for env in envs):
            raise UserError("the environments of a batch must not be batched themselves")
        if timeout and multithreading:
            raise UserError("timeout needs multithreading=False")
        self._envs = list(envs)
        envs_by_index = dict(enumerate(envs, first_index))
        indices = range(first_index, first_index + len(envs))
        if multithreading and len(envs) > 1:
            pool: InlinePool = ThreadPool(envs_by_index.__getitem__, indices)
        else:
            pool = InlinePool(envs_by_index.__getitem__, indices, timeout)
        pool.read_specs()
        super().__init__(pool)

    @property
    def envs(self) -> list[PyEnvironment]:
        """The environments, in batch order."""
        return self._envs

    def seed(self, seed: Nest) -> list[object]:
        """Seeds environment `i` with `seed[i]`."""
        return self._pool.call_each("seed", seed)


def unstack_actions(batched_actions: ValueNest) -> list[Nest]:
    """Splits a batch of actions into one nest for each environment."""
    return Layout(batched_actions).split(batched_actions)
