"""Resolves `env_workers=auto`, by measuring whether worker processes would shorten the run."""

import contextlib
import dataclasses
import logging

from tfa_ppo._env_runtime.env_types import EnvType, is_batched_env
from tfa_ppo.environments import check
from tfa_ppo.training.components import defaults, environments
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.runtime import global_random, process

_TRIAL_SECONDS, _TRIAL_STEPS = 0.3, 300
_START_SECONDS = 3.0  # Well above what starting and closing workers takes.
# An environment step shorter than this saves less than transferring its data costs.
_MIN_STEP_SECONDS = 10e-6
# Roughly the same limit when the training process runs the policy, so that each step needs IPC.
_MIN_STEP_SECONDS_WITH_IPC = 200e-6


def resolve_env_workers(config: PPOConfig, steps: int, *, evaluating: bool = False) -> PPOConfig:
    """Returns `config` with `env_workers=auto` replaced by a worker count.

    Args:
        config: The requested settings.
        steps: The expected number of environment steps.
        evaluating: Whether the workers are for evaluation, not training.
    """
    if config.env_workers != "auto":
        return config
    inline_config = dataclasses.replace(config, env_workers=0)
    worker_count = _get_max_workers(config)
    if worker_count < 2:
        return inline_config
    saved_seconds = (
        steps * _measure_parallelizable_seconds(inline_config, evaluating) * (1 - 1 / worker_count)
    )
    return (
        dataclasses.replace(config, env_workers=worker_count)
        if saved_seconds > _START_SECONDS
        else inline_config
    )


def _get_max_workers(config: PPOConfig) -> int:
    """Returns the smaller of the thread budget and `num_envs`; 0 for a non-Gymnasium backend."""
    if config.env_backend != "gymnasium":
        return 0
    return min(config.threads or process.get_core_count() // config.workers, config.num_envs)


def _measure_parallelizable_seconds(config: PPOConfig, evaluating: bool) -> float:
    """Returns the measured seconds per environment step, minus the overhead of workers.

    The result is 0 if workers cannot run the environment, or would change its results.
    """
    splitter = environments.create_array_splitter(config)
    source = environments.create_probe_source(config)
    with contextlib.closing(source), global_random.use_seed(config.seed):
        factory = source.factory
        if (
            not factory.can_create_multiple
            or source.kind is EnvType.GRAPH
            or is_batched_env(factory.get_first_env())
        ):
            return 0
        random_rollout = check._create_checker(source, config.env_timeout, splitter, replay=False)
        timing, is_multi_agent = (
            random_rollout.time(_TRIAL_STEPS, _TRIAL_SECONDS),
            source.kind.is_multi_agent,
        )
    if timing.shares_generators:
        logging.getLogger(__name__).warning(
            "env_workers=auto takes none: %s draws from `random` or `np.random`, so its results "
            "would depend on the worker count. Set env_workers to a number to accept that.",
            source.name,
        )
        return 0
    requires_ipc_per_step = (
        config.frame_stack > 1
        or any(map(defaults.has_image, timing.observation_specs))
        or (is_multi_agent and evaluating)
    )
    return timing.seconds - (
        _MIN_STEP_SECONDS_WITH_IPC if requires_ipc_per_step else _MIN_STEP_SECONDS
    )
