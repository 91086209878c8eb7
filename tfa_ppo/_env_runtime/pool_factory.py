"""Creates the pool, and the adapters in it, for the environments of an `EnvFactory`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.process_settings import IsolatedSettings
from tfa_ppo._env_runtime import backends, env_state, watchdog
from tfa_ppo._env_runtime.adapter_options import AdapterOptions
from tfa_ppo._env_runtime.adapters import single_env
from tfa_ppo._env_runtime.adapters.env_adapter import EnvAdapter, make_time_step_spec
from tfa_ppo._env_runtime.adapters.vector_env import (
    BatchedPyEnvAdapter,
    GymVectorAdapter,
    VectorEnvAdapter,
)
from tfa_ppo._env_runtime.env_factory import EnvFactory
from tfa_ppo._env_runtime.env_types import EnvType, get_env_type, is_batched_env
from tfa_ppo._env_runtime.multi_agent import pettingzoo_adapters
from tfa_ppo._env_runtime.multi_agent.multi_agent_env import MultiAgentEnvAdapter
from tfa_ppo._env_runtime.pools.pool import InlinePool, Pool, PooledEnv
from tfa_ppo._env_runtime.pools.process_pool import ProcessPool, ShardConfig, require_worker_memory
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.trajectories.time_step import TimeStep


class MultiAgentOptions(NamedTuple):
    # Whether observations include `env.state()`, for a centralized critic.
    with_state: bool = False


def open_pool(
    factory: EnvFactory,
    backend: str,
    size: int,
    *,
    workers: int,
    timeout: float | None,
    replay: bool,
    multi_agent_options: MultiAgentOptions | None = None,
) -> Pool:
    """Creates a pool, which the caller closes. Then `factory.env_type` creates no environment.

    Args:
        factory: Creates the environments.
        backend: The value of `env_backend`.
        size: The number of environments. An already batched environment keeps its size.
        workers: The number of worker processes; 0 runs the environments in this process.
        timeout: Seconds after which one call of one environment counts as hung.
        replay: Whether a restore may replay the actions of the episodes in progress.
        multi_agent_options: If None, a PettingZoo environment raises `UserError`.
    """
    if backend in backends.BATCHED_BACKEND_MODULES:
        module = backends.load_backend(backend)
        env = GymVectorAdapter(
            module.create_vector_env(factory, size),
            factory.get_seed(0),
            replay,
            AdapterOptions(factory.keep_float64, entities=factory.entities),
            module.UNLOGGED_INFO_KEYS,
        )
        return VectorPool(env, timeout, factory.settings)
    if workers:
        return _create_process_pool(
            factory, size, min(workers, size), timeout, replay, multi_agent_options
        )
    return _create_local_pool(factory, size, timeout, replay, multi_agent_options, in_worker=False)


def _create_local_pool(
    factory: EnvFactory,
    size: int,
    timeout: float | None,
    replay: bool,
    multi_agent_options: MultiAgentOptions | None,
    in_worker: bool,
) -> Pool:
    """Creates a pool that runs in this process, which is a worker if `in_worker`."""
    env_type = factory.env_type
    if env_type.is_multi_agent and multi_agent_options:
        return _create_multi_agent_pool(factory, size, timeout, replay, multi_agent_options)
    if env_type.is_multi_agent or env_type is EnvType.GRAPH:
        factory.close()
        reason = (
            "env_workers cannot run"
            if in_worker and not env_type.is_multi_agent
            else "single-agent training cannot use"
        )
        raise UserError(f"{factory.name} is a {env_type} environment, which {reason}")
    if is_batched_env(factory.get_first_env()):
        if in_worker:
            factory.close()
            raise UserError(f"{factory.name} is a batch already; leave env_workers at 0")
        return _create_vector_pool(factory, timeout, replay)
    return _create_single_agent_pool(factory, factory.create, size, timeout, replay)


def _create_vector_pool(factory: EnvFactory, timeout: float | None, replay: bool) -> Pool:
    """Creates the pool of an environment that is already batched."""
    env = factory.create(0)
    if type(env) is gymnasium.vector.SyncVectorEnv:
        # It only loops over its environments. `InlinePool` is faster, and can restore them.
        return _create_single_agent_pool(
            factory, env.envs.__getitem__, env.num_envs, timeout, replay
        )
    adapter_type = (
        BatchedPyEnvAdapter if factory.env_type is EnvType.PY_ENVIRONMENT else GymVectorAdapter
    )
    return VectorPool(
        adapter_type(env, factory.get_seed(0), replay, factory.get_options(0)),
        timeout,
        factory.settings,
    )


def _create_single_agent_pool(
    factory: EnvFactory,
    create_env: Callable[[int], object],
    size: int,
    timeout: float | None,
    replay: bool,
) -> Pool:
    """Creates and starts a pool of `size` adapters. `create_env` takes the index in the pool."""
    adapter_type = (
        single_env.PyEnvAdapter
        if factory.env_type is EnvType.PY_ENVIRONMENT
        else single_env.GymEnvAdapter
    )

    def create_adapter(global_index: int) -> EnvAdapter:
        index = global_index - factory.first_index
        env = create_env(index)
        try:
            return adapter_type(env, factory.get_seed(index), replay, factory.get_options(index))
        except BaseException:
            watchdog.close_envs([env], timeout)
            raise

    pool = _create_inline_pool(create_adapter, factory, size, timeout)
    with pool.close_on_error():
        pool.run("reset", [EnvAdapter.start] * size)
        pool.read_specs(for_training=True)
    return pool


def _create_inline_pool(
    create_adapter: Callable[[int], EnvAdapter | MultiAgentEnvAdapter],
    factory: EnvFactory,
    size: int,
    timeout: float | None,
) -> InlinePool:
    """Creates a pool of `size` adapters, and raises if two of them share an environment."""
    indices = range(factory.first_index, factory.first_index + size)
    pool = InlinePool(create_adapter, indices, timeout, factory.settings)
    with pool.close_on_error():
        env_state.require_distinct_envs([adapter.env for adapter in pool.envs])
    return pool


def _create_multi_agent_pool(
    factory: EnvFactory, size: int, timeout: float | None, replay: bool, options: MultiAgentOptions
) -> Pool:
    """Creates a pool of `size` PettingZoo adapters, which `MultiAgentBatch.open` starts."""
    turn_based = factory.env_type is EnvType.PETTINGZOO_AEC
    adapter_type = (
        pettingzoo_adapters.AECEnvAdapter if turn_based else pettingzoo_adapters.ParallelEnvAdapter
    )

    def create_adapter(global_index: int) -> MultiAgentEnvAdapter:
        index = global_index - factory.first_index
        return adapter_type(
            factory.create(index),
            factory.get_seed(index),
            max_steps=factory.max_episode_steps,
            replay=replay,
            with_state=options.with_state,
            options=factory.get_options(index),
        )

    return _create_inline_pool(create_adapter, factory, size, timeout)


def _create_process_pool(
    factory: EnvFactory,
    size: int,
    workers: int,
    timeout: float | None,
    replay: bool,
    multi_agent_options: MultiAgentOptions | None,
) -> Pool:
    """Creates a pool whose `size` environments are split evenly among `workers` processes."""
    factory.close()
    if not isinstance(factory.env, str) and not factory.can_create_multiple:
        raise UserError(f"{factory.name} is one instance; workers need its class or a factory")
    require_worker_memory(workers)
    shards = []
    for worker_index in range(workers):
        start, stop = (size * index // workers for index in (worker_index, worker_index + 1))
        shard_factory = dataclasses.replace(factory, first_index=factory.first_index + start)
        create_pool = functools.partial(
            _create_local_pool,
            shard_factory,
            stop - start,
            timeout,
            replay,
            multi_agent_options,
            True,
        )
        shards.append(ShardConfig(create_pool, stop - start, shard_factory.get_seed(0)))
    pool = ProcessPool(shards, factory.first_index, timeout)
    with pool.close_on_error():
        factory.set_env_type(pool.call_one(0, lambda adapter: get_env_type(adapter.env)))
    return pool


class VectorPool(InlinePool):
    """A pool with one vector adapter, which steps all environments and stacks their time steps."""

    is_vector = True

    def __init__(
        self, adapter: VectorEnvAdapter, timeout: float | None, settings: IsolatedSettings
    ) -> None:
        super().__init__(lambda _: adapter, range(1), timeout, settings)
        self._names = ["the vector environment"]
        with self.close_on_error():
            self.run("reset", [VectorEnvAdapter.start])
        self.size = adapter.size
        self._specs = make_time_step_spec(adapter.observation_spec), adapter.action_spec

    def run[Result](
        self, method: str, functions: Sequence[Callable[[PooledEnv], Result]], *, slow: bool = False
    ) -> list[Result]:
        """Calls only `functions[0]` on the vector adapter; a timeout kills its processes."""
        try:
            return super().run(method, functions[:1])
        except TrainingError as error:
            if isinstance(error.__cause__, watchdog.CallTimeout):
                self.envs[0].kill_processes()
            raise

    def gather(self, method: str) -> TimeStep:
        return self.run(method, [operator.methodcaller(method)])[0]

    def step(self, actions: ValueNest) -> TimeStep:
        return self.run("step", [operator.methodcaller("step", actions)])[0]
