"""Builds a run's environments, with the same task in training, evaluation and a resume."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from tfa_ppo._core import importing, messages
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._env_runtime import backends, env_wrappers, registries
from tfa_ppo._env_runtime.env_checker import MaskSplitter
from tfa_ppo._env_runtime.env_factory import EnvFactory
from tfa_ppo._env_runtime.env_types import EnvType
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import AgentGroupingFn, MultiAgentBatch
from tfa_ppo._env_runtime.pool_factory import MultiAgentOptions
from tfa_ppo._env_runtime.pools.pool import Pool
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import UserError
from tfa_ppo.training.components import stored_names
from tfa_ppo.training.config import PPOConfig, stored_text


def create_training_source(config: PPOConfig, worker: int = 0) -> EnvironmentSource:
    """Returns the source of the training environments of the worker with rank `worker`."""
    source = _create_source(config, config.env_kwargs, config.seed, config.num_envs * worker)
    if config.eval_every and not source.factory.can_create_multiple:
        raise UserError(
            f"{source.name} is one instance, and eval_every needs another; pass its class or a "
            "factory."
        )
    return source


def create_probe_source(config: PPOConfig) -> EnvironmentSource:
    """Returns a source of the training task whose indices follow all training environments'."""
    return _create_source(config, config.env_kwargs, config.seed, config.num_envs * config.workers)


def create_evaluation_source(
    config: PPOConfig, seed: int, *, render: bool = False
) -> EnvironmentSource:
    """Returns the source of the evaluation environments, whose indices follow all workers'.

    Args:
        config: The run's settings. `eval_env_kwargs` overrides `env_kwargs`.
        seed: The evaluation seed.
        render: Whether to request `render_mode="rgb_array"`.
    """
    kwargs = {**config.env_kwargs, **(config.eval_env_kwargs or {})}
    source = _create_source(config, kwargs, seed, config.num_envs * config.workers)
    source.factory.evaluation_first_index = source.first_index
    if render and source.backend in backends.BATCHED_BACKEND_MODULES:
        source.env_kwargs.setdefault("render_mode", "rgb_array")
    elif render and source.backend != "graph":  # Before `kind` builds an environment.
        source.factory.request_rgb_rendering()
    in_graph = not config.env_workers and source.kind is EnvType.GRAPH
    if in_graph and (equivalent := _find_gymnasium_equivalent(source.factory)):
        source.close()
        source = equivalent
        if render:
            source.factory.request_rgb_rendering()
    return source


def start_workers(
    config: PPOConfig,
    source: EnvironmentSource,
    num_envs: int,
    cleanup: contextlib.ExitStack,
    replay: bool = True,
) -> Pool | None:
    """Starts the `env_workers` processes and returns their pool, or None if there are none.

    Call it before reading `source.kind`, which would otherwise build an environment in this
    process.

    Args:
        config: The run's settings.
        source: Builds the environments.
        num_envs: The number of environments.
        cleanup: Closes the pool on exit.
        replay: Whether to log actions for a resume, if `config.resume_replay` allows it.
    """
    if not config.env_workers:
        return None
    pool = _open_pool(config, source, num_envs, int(config.env_workers), replay)
    cleanup.callback(pool.close)
    return pool


def open_batch(
    config: PPOConfig,
    source: EnvironmentSource,
    num_envs: int,
    pool: Pool | None = None,
    replay: bool = True,
) -> Any:
    """Returns a batched environment, which the caller closes.

    Args:
        config: The run's settings.
        source: Builds the environments.
        num_envs: The batch size.
        pool: The result of `start_workers`; with None, the environments run in this process.
        replay: Whether to log actions for a resume, if `config.resume_replay` allows it.
    """
    if pool:
        return source._wrap_pool(pool)
    replay = replay and config.resume_replay
    return source.batched(num_envs, timeout=config.env_timeout, replay=replay)


def open_multi_agent_batch(
    config: PPOConfig,
    source: EnvironmentSource,
    num_envs: int,
    form_groups: AgentGroupingFn,
    pool: Pool | None = None,
    replay: bool = True,
) -> MultiAgentBatch:
    """Returns a batch of multi-agent environments, which the caller closes.

    Args:
        config: The run's settings.
        source: Builds the environments.
        num_envs: The batch size.
        form_groups: Assigns the agents to groups that share a policy.
        pool: The result of `start_workers`; with None, the environments run in this process.
        replay: Whether to log actions for a resume, if `config.resume_replay` allows it.
    """
    return MultiAgentBatch.open(
        pool or _open_pool(config, source, num_envs, 0, replay), form_groups
    )


def create_array_splitter(config: PPOConfig) -> MaskSplitter | None:
    """Returns `config.mask_splitter` adapted to NumPy observations, or None if there is none.

    The splitter receives tensors, as in training.
    """
    splitter = config.mask_splitter
    stored_names.check_setting("mask_splitter", splitter)
    if isinstance(splitter, str):
        splitter = importing.load_object(splitter)

    def split(observation: ValueNest) -> tuple[ValueNest, ValueNest]:
        import tensorflow as tf

        with messages.wrap_user_errors("mask_splitter failed on a batch of observations"):
            inputs, mask = splitter(tf.nest.map_structure(tf.constant, observation))
        return inputs, mask

    return split if splitter else None


def validate_wrappers(
    config: PPOConfig, reports: Iterable[env_wrappers.WrapperReport]
) -> list[str]:
    """Rejects wrappers with running statistics, and returns those that may change rewards.

    Args:
        config: The run's settings. With `allow_running_statistics`, the error is a warning.
        reports: The wrappers found in each environment.
    """
    report = env_wrappers.WrapperReport.merge(reports)
    if report.learn_statistics:
        message = env_wrappers.format_statistics_error(report.learn_statistics)
        if not config._options.task.allow_running_statistics:
            raise UserError(f"{message}.")
        logging.getLogger(__name__).warning("%s.", message)
    return report.change_rewards


def describe_preprocessing(config: PPOConfig) -> list[dict[str, object]]:
    """Describes the preprocessing that the backend or `atari_preprocessing` applies first."""
    if config.env_backend in backends.BATCHED_BACKEND_MODULES:
        factory = EnvFactory(config.env, config.env_kwargs)
        return backends.load_backend(config.env_backend).preprocessing(factory)
    return [{"step": "atari_preprocessing"}] if config.atari_preprocessing else []


def _open_pool(
    config: PPOConfig, source: EnvironmentSource, size: int, workers: int, replay: bool
) -> Pool:
    """Opens `size` environments of `source` in `workers` processes, or with 0 in this one."""
    multi_agent_options = MultiAgentOptions(with_state=config.centralized_critic)
    replay = replay and config.resume_replay
    return source._open_pool(size, workers, config.env_timeout, replay, multi_agent_options)


def _create_source(
    config: PPOConfig, kwargs: dict[str, object], seed: int, first_index: int
) -> EnvironmentSource:
    """Returns the source of `config.env`, with `kwargs` and indices from `first_index`."""
    stored_names.check_environment(config.env, config.wrappers, kwargs)
    # A copy, so that an environment which mutates a container does not change `config`.
    env, wrappers, kwargs = stored_text.copy_unmarked((config.env, config.wrappers, kwargs))
    source = EnvironmentSource(
        env,
        backend=config.env_backend,
        env_kwargs=kwargs,
        max_episode_steps=config.max_episode_steps,
        wrappers=wrappers,
        frame_stack=config.frame_stack,
        atari_preprocessing=config.atari_preprocessing,
        seed=seed,
        first_index=first_index,
        max_entities=config.max_entities,
        max_edges=config.max_edges,
    )
    task = config._options.task
    source.factory.keep_factory_time_limit = task.keep_factory_time_limit
    source.factory.keep_nested_max_cycles = task.keep_nested_max_cycles
    may_normalize = config.normalize_observations or bool(config.group_settings)
    source.factory.keep_float64 = may_normalize and not task.round_float64_observations
    source.factory.close_timeout = config.env_timeout
    source.factory.entity_fields = _merge_group_values(config, "entity_fields")
    source.factory.entity_actions = _merge_group_values(config, "entity_actions")
    return source


def _merge_group_values(config: PPOConfig, name: str) -> tuple[str, ...]:
    """Returns the items of the list setting `name`, in `config` and in all its groups."""
    values = list(getattr(config, name))
    for overrides in config.group_settings.values():
        if isinstance(overrides, Mapping) and name in overrides:
            values += getattr(dataclasses.replace(config, **{name: overrides[name]}), name)
    return tuple(dict.fromkeys(values))


def _find_gymnasium_equivalent(factory: EnvFactory) -> EnvironmentSource | None:
    """Returns the Gymnasium environment that a graph environment reproduces, or None if unsure.

    A factory, an instance or a subclass may have changed the task that the class declares.
    """
    dynamics = factory.get_first_env()
    is_declared = factory.resolve_target() is type(dynamics) and "gymnasium_id" in vars(
        type(dynamics)
    )
    if not (is_declared and dynamics.gymnasium_id):
        return None
    spec = registries.find_spec(dynamics.gymnasium_id)
    limit = factory.max_episode_steps or dynamics.max_episode_steps
    takes_arguments = all(registries.accepts_keyword(spec, name) for name in factory.env_kwargs)
    if not takes_arguments or (spec.max_episode_steps and not limit):
        return None
    return EnvironmentSource(
        dynamics.gymnasium_id,
        env_kwargs=factory.env_kwargs,
        max_episode_steps=limit,
        seed=factory.seed,
        first_index=factory.first_index,
    )
