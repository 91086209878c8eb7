"""Creates the batched environment for training from the user's id, class or factory."""

from collections.abc import Mapping, Sequence
from typing import Any

from tfa_ppo._env_runtime import backends, pool_factory
from tfa_ppo._env_runtime.env_factory import EnvFactory
from tfa_ppo._env_runtime.env_types import EnvType
from tfa_ppo._env_runtime.env_wrappers import Wrapper
from tfa_ppo._env_runtime.pools.pool import Pool
from tfa_ppo.environments._frame_stack import FrameStack
from tfa_ppo.environments._pooled import TrainingBatch
from tfa_ppo.errors import UserError

__all__ = ["EnvironmentSource"]


def _make_factory_property(name: str) -> Any:
    """Returns a property that delegates attribute `name` to the source's `EnvFactory`."""
    return property(
        lambda source: getattr(source.factory, name),
        lambda source, value: setattr(source.factory, name, value),
    )


class EnvironmentSource:
    """Creates instances of one environment, singly or as a batch.

    Each argument is also an attribute.

    Args:
      env: A Gymnasium or PettingZoo id, `package.module:name`, `path/file.py:name`, a class, a
        factory or one instance. A class or factory gets `index` and `seed` if it declares them.
      backend: "gymnasium" (any Python environment), "envpool" or "graph".
      env_kwargs: Keyword arguments for the constructor.
      max_episode_steps: A time limit; it replaces the environment's own.
      wrappers: Callables or their names, applied in order to each instance.
      frame_stack: The number of consecutive observations to stack.
      atari_preprocessing: Whether to apply the standard Atari preprocessing.
      seed: The run's seed. Each instance's is a hash of it and the instance's index.
      first_index: The index of this source's first instance, where several share a run.
      max_entities: The rows of a padded `Sequence`, or of a `Graph`'s nodes; by default 32.
      max_edges: The rows of a `Graph`'s padded edges; by default 8 times `max_entities`.
    """

    env, env_kwargs, wrappers = map(_make_factory_property, ("env", "env_kwargs", "wrappers"))
    seed, first_index = map(_make_factory_property, ("seed", "first_index"))
    max_episode_steps = _make_factory_property("max_episode_steps")
    max_entities, max_edges = map(_make_factory_property, ("max_entities", "max_edges"))
    atari_preprocessing = _make_factory_property("atari_preprocessing")

    def __init__(
        self,
        env: object,
        *,
        backend: str = "gymnasium",
        env_kwargs: Mapping[str, object] | None = None,
        max_episode_steps: int | None = None,
        wrappers: Sequence[Wrapper] = (),
        frame_stack: int = 1,
        atari_preprocessing: bool = False,
        seed: int = 0,
        first_index: int = 0,
        max_entities: int | None = None,
        max_edges: int | None = None,
    ) -> None:
        if backend not in backends.BACKEND_NAMES:
            backend_names = ", ".join(backends.BACKEND_NAMES)
            raise UserError(f"unknown env_backend {backend!r}; use one of {backend_names}")
        if frame_stack < 1:
            raise UserError(f"frame_stack must be at least 1, got {frame_stack}")
        for name, limit in (
            ("max_episode_steps", max_episode_steps),
            ("max_entities", max_entities),
            ("max_edges", max_edges),
        ):
            if limit is not None and limit < 1:
                raise UserError(f"{name} must be at least 1, got {limit}")
        self.backend = backend
        self.frame_stack = frame_stack
        factory_class = EnvFactory
        if backend == "graph":
            from tfa_ppo.environments.graph._factory import DynamicsFactory as factory_class
        self.factory = factory_class(
            env,
            env_kwargs=dict(env_kwargs or {}),
            max_episode_steps=max_episode_steps,
            wrappers=tuple(wrappers or ()),
            atari_preprocessing=atari_preprocessing,
            seed=seed,
            first_index=first_index,
            max_entities=max_entities,
            max_edges=max_edges,
        )

    @property
    def name(self) -> str:
        """The environment's name, for messages."""
        return self.factory.name

    @property
    def kind(self) -> EnvType:
        """The API that the environment implements.

        One of "gymnasium", "gymnasium_vector", "py_environment", "graph", "pettingzoo_parallel"
        and "pettingzoo_aec". Detection creates instance 0, which `create(0)` then returns.
        """
        if self.backend in backends.BATCHED_BACKEND_MODULES:
            return EnvType.GYMNASIUM_VECTOR
        return EnvType.GRAPH if self.backend == "graph" else self.factory.env_type

    def create(self, index: int = 0) -> Any:
        """Returns instance `index`, wrapped but not reset. The caller closes it."""
        env = self.factory.create(index)
        self.factory.settings.apply()  # The caller steps it outside a pool.
        return env

    def close(self) -> None:
        """Closes the instance that `kind` created, unless `create(0)` returned it."""
        self.factory.close()

    def batched(
        self, num_envs: int, *, workers: int = 0, timeout: float | None = 300, replay: bool = True
    ) -> Any:
        """Returns a batched environment, which the caller closes.

        An already batched environment keeps its size: read `batch_size`.

        Args:
          num_envs: The number of instances.
          workers: The number of processes to split them among; 0 runs them in this one.
          timeout: Seconds after which one reset or step counts as hung; None or 0 for never.
          replay: Whether `set_state` may replay the actions of the episodes in progress.
        """
        if num_envs < 1 or workers < 0:
            raise UserError(f"cannot run {num_envs} environments on {workers} workers")
        # With workers, this process creates no instance.
        if not workers and self.kind is EnvType.GRAPH:
            return self._create_graph_env(num_envs)
        return self._wrap_pool(self._open_pool(num_envs, workers, timeout, replay))

    def _open_pool(
        self,
        size: int,
        workers: int,
        timeout: float | None,
        replay: bool,
        multi_agent_options: pool_factory.MultiAgentOptions | None = None,
    ) -> Pool:
        """Returns a pool of `size` instances, in `workers` processes or, with 0, in this one."""
        if workers and self.backend != "gymnasium":
            raise UserError(f"env_workers does not work with the {self.backend} backend")
        return pool_factory.open_pool(
            self.factory,
            self.backend,
            size,
            workers=workers,
            timeout=timeout,
            replay=replay,
            multi_agent_options=multi_agent_options,
        )

    def _wrap_pool(self, pool: Pool) -> TrainingBatch | FrameStack:
        """Wraps `pool` in a batched environment, with frame stacking if `frame_stack > 1`."""
        env = TrainingBatch(pool)
        return FrameStack(env, self.frame_stack) if self.frame_stack > 1 else env

    def _create_graph_env(self, num_envs: int) -> Any:
        from tfa_ppo.environments.graph import GraphEnvironment

        if self.frame_stack > 1:
            raise UserError("frame_stack does not work with the graph backend")
        return GraphEnvironment(
            self.factory.create(0),
            num_envs,
            self.seed,
            max_episode_steps=self.max_episode_steps,
            first_index=self.first_index,
        )
