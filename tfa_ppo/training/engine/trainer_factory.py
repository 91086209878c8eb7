"""Opens the environments of a `PPOConfig`, and creates the trainer for their type."""

import contextlib
import functools

import numpy as np

from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime import env_wrappers
from tfa_ppo._env_runtime.env_types import EnvType
from tfa_ppo._env_runtime.pools.pool import Pool
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import UserError
from tfa_ppo.multi_agent import _groups
from tfa_ppo.training.components import auto_workers, defaults, environments
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.config import groups as group_settings
from tfa_ppo.training.distributed.replicas import DistributedReplicas
from tfa_ppo.training.engine.rollouts.multi_agent import MultiAgentRollouts
from tfa_ppo.training.engine.rollouts.protocol import SINGLE_WORKER, WorkerGroup
from tfa_ppo.training.engine.rollouts.single_agent import SingleAgentRollouts
from tfa_ppo.training.engine.trainer import Trainer
from tfa_ppo.training.runtime import global_random, process
from tfa_ppo.training.warm_start import sources


def create_trainer(
    config: PPOConfig, *, worker_group: WorkerGroup | None = None, owns_process: bool = False
) -> Trainer:
    """Seeds the global generators, opens the environments and returns their trainer.

    Args:
        config: The run's settings.
        worker_group: This process's worker group, in a distributed run.
        owns_process: Whether TensorFlow's thread count may be set, which is irreversible.
    """
    config = auto_workers.resolve_env_workers(config, config.total_steps // config.workers)
    # Seeding must follow the import of Keras, which draws from `random`.
    seeds = np.random.SeedSequence([config.seed, worker_group.rank]) if worker_group else None
    global_random.set_seed(int(seeds.generate_state(1)[0]) if seeds else config.seed)
    replicas = worker_group.replicas if worker_group else None
    if (
        not worker_group and config.devices > 1
    ):  # Before an environment starts TensorFlow with one device.
        replicas = DistributedReplicas(devices=config.devices)
    source = environments.create_training_source(config, worker_group.rank if worker_group else 0)
    with contextlib.closing(source), contextlib.ExitStack() as cleanup_on_error:
        pool = environments.start_workers(config, source, config.num_envs, cleanup_on_error)
        if (env_type := source.kind).is_multi_agent:
            rollouts, reward_wrappers = open_multi_agent_rollouts(
                config, source, pool, cleanup_on_error, worker_group or SINGLE_WORKER
            )
            trainer = Trainer(rollouts, replicas, reward_wrappers)
        else:
            group_settings.reject_multi_agent_settings(config, source.name)
            if config.constraints and env_type is EnvType.GRAPH:
                raise UserError(
                    f"constraints={','.join(config.constraints)} cannot apply to {source.name}, "
                    "an in-graph environment (env_backend=graph); use a Gymnasium one."
                )
            if (
                owns_process and env_type is EnvType.GRAPH
            ):  # The batch's variables start TensorFlow.
                dynamics = source.factory.get_first_env()
                _configure_threads(config, dynamics.observation_spec(), dynamics.action_spec())
            env = environments.open_batch(config, source, config.num_envs, pool)
            cleanup_on_error.callback(env.close)
            if owns_process and env_type is not EnvType.GRAPH:
                _configure_threads(config, env.observation_spec(), env.action_spec())
            if worker_group and env.batch_size > config.num_envs:
                raise UserError(
                    f"{source.name} is a batch of {env.batch_size}; set num_envs={env.batch_size}, "
                    "or workers would share seeds."
                )
            wrapper_reports = (
                [] if env_type is EnvType.GRAPH else env.map_envs(env_wrappers.inspect_wrappers)
            )
            batch = SingleAgentRollouts(config, env, worker_group or SINGLE_WORKER)
            trainer = Trainer(
                batch, replicas, environments.validate_wrappers(config, wrapper_reports)
            )
        trainer.config = sources.clear_unused_defaults(trainer.config, config)
        cleanup_on_error.pop_all()
        return trainer


def open_multi_agent_rollouts(
    config: PPOConfig,
    source: EnvironmentSource,
    pool: Pool | None,
    cleanup: contextlib.ExitStack,
    worker_group: WorkerGroup = SINGLE_WORKER,
) -> tuple[MultiAgentRollouts, list[str]]:
    """Opens multi-agent environments, and returns their rollouts and reward wrappers' names.

    Args:
        config: The run's settings.
        source: Creates the environments.
        pool: The worker processes that run them, if any.
        cleanup: Receives the callback that closes them.
        worker_group: This process's worker group.
    """
    group_settings.reject_single_agent_settings(config)
    if config.constraints:
        raise UserError(
            f"constraints={','.join(config.constraints)} does not work with several agents, which "
            f"{source.name} has; subtract the cost from their rewards instead."
        )
    form_groups = functools.partial(_groups.form_groups, requested_groups=config.groups)
    env_batch = environments.open_multi_agent_batch(
        config, source, config.num_envs, form_groups, pool
    )
    cleanup.callback(env_batch.close)
    reward_wrappers = environments.validate_wrappers(
        config, env_batch.map_envs(env_wrappers.inspect_wrappers)
    )
    return MultiAgentRollouts(config, env_batch, worker_group), reward_wrappers


def _configure_threads(
    config: PPOConfig, observation_spec: SpecNest, action_spec: SpecNest
) -> None:
    """Limits TensorFlow to one thread if that is faster for these specs."""
    if defaults.should_use_one_thread(config, observation_spec, action_spec):
        process.prefer_one_thread()
