"""Validation of a config alone, before any environment or network is built."""

import itertools
import logging
from collections.abc import Iterable

from tfa_ppo._core import memory_limit
from tfa_ppo.errors import UserError
from tfa_ppo.training.config.settings import SETTINGS, PPOConfig

_LOG = logging.getLogger(__name__)
# Lower bounds. A rollout is estimated again once the spaces are known.
_WORKER_BYTES, _ENV_WORKER_BYTES, _ENV_BYTES = 400_000_000, 30_000_000, 2000
_TRAINED_WEIGHT_BYTES = 16  # The weight, its gradient and Adam's two moments.
_FROZEN_WEIGHT_BYTES = 4
_ROW_BYTES, _FRAME_BYTES = 48, 4  # Summed over the copies that an update holds.
_EVALUATION_EPISODE_BYTES = 256
_GATE_COUNTS = {"gru": 3, "lstm": 4}


def validate_config(config: PPOConfig, local_workers: int = 1) -> None:
    """Rejects invalid settings and excessive sizes, and warns of settings that have no effect.

    Args:
        config: The requested settings.
        local_workers: The number of training workers on this machine.
    """
    for name in ("state_size", "action_size"):
        if getattr(config, name) is not None:
            raise UserError(
                f"{name} is for StepwiseAgent; leave it out, since the environment gives the sizes."
            )
    if config.root_dir and any("\ud800" <= character <= "\udfff" for character in config.root_dir):
        raise UserError(
            f"--root_dir={config.root_dir!a} is not UTF-8, which TensorFlow needs to write the "
            "policy. Choose another name."
        )
    check_prerequisites(config)
    _check_memory(config, local_workers)
    if config.group_settings:  # A group may have the memory or the network that the run lacks.
        return
    has_custom_network = config.actor_network is not None or config.critic_network is not None
    for name, is_used, prerequisite in (
        ("memory_size", config.memory != "none", "--memory=lstm or gru"),
        ("sequence_length", config.memory != "none" or has_custom_network, "--memory=lstm or gru"),
        ("actor_output", config.actor_network is not None, "--actor_network"),
    ):
        if not is_used and getattr(config, name) != SETTINGS[name]["default"]:
            _LOG.warning("--%s has no effect without %s.", name, prerequisite)


def check_prerequisites(config: PPOConfig) -> None:
    """Raises a `UserError` for a setting whose prerequisite setting is missing."""
    if config.stop_patience and not config.eval_every:
        raise UserError("--stop_patience counts evaluations; add --eval_every=STEPS.")
    if config.pretrain_epochs and not config.pretrain_from:
        raise UserError("--pretrain_epochs counts passes over logs; add --pretrain_from=DIR.")
    if config.pretrain_columns and not config.pretrain_from:
        raise UserError("--pretrain_columns names the columns of logs; add --pretrain_from=FILE.")


def check_memory_for_weights(
    networks: Iterable[tuple[int, int]], other_bytes: int = 0, process_count: int = 1
) -> None:
    """Raises a `UserError` unless the networks fit in memory together.

    Args:
        networks: For each network, its weight count and its number of frozen copies.
        other_bytes: The memory that is needed besides the networks.
        process_count: The number of processes that share this memory.
    """
    weight_count = nbytes = 0
    for count, copies in networks:
        weight_count += count
        nbytes += count * (_TRAINED_WEIGHT_BYTES + copies * _FROZEN_WEIGHT_BYTES)
    memory_limit.check_memory(
        nbytes + other_bytes,
        f"Training {weight_count:,} weights",
        "lower hidden_sizes or memory_size, or in self-play opponent_pool_size",
        process_count=process_count,
    )


def count_weights(config: PPOConfig, inputs: int = 1, outputs: int = 1) -> int:
    """Counts the dense and recurrent weights of the default actor and critic.

    Args:
        config: The settings that determine the hidden layers.
        inputs: The width of the networks' input.
        outputs: The width of the actor's output.
    """
    widths = (inputs, *(config.hidden_sizes or ()))
    trunk, width = sum(a * b for a, b in itertools.pairwise(widths)), widths[-1]
    if config.memory != "none":
        trunk += _GATE_COUNTS[config.memory] * (width + config.memory_size) * config.memory_size
        width = config.memory_size
    heads = [outputs] * (config.actor_network is None) + [1] * (config.critic_network is None)
    # Until the spaces decide `shared_trunk`, the lower estimate applies.
    trunks = len(heads) if config.shared_trunk is False else min(len(heads), 1)
    return trunks * trunk + width * sum(heads)


def _check_memory(config: PPOConfig, local_workers: int) -> None:
    """Raises a `UserError` if the processes, environments or weights cannot fit in memory."""
    env_workers = 0 if config.env_workers == "auto" else config.env_workers
    process_count = local_workers * (1 + min(env_workers, config.num_envs))
    process_bytes = _WORKER_BYTES + min(env_workers, config.num_envs) * _ENV_WORKER_BYTES
    memory_limit.check_memory(
        local_workers * process_bytes,
        "Starting the processes",
        "lower workers or env_workers",
        process_count=process_count,
    )
    rollout_bytes = (config.rollout_steps or 128) * (_ROW_BYTES + _FRAME_BYTES * config.frame_stack)
    env_bytes = _ENV_BYTES if config.env_backend == "gymnasium" else 0
    memory_limit.check_memory(
        local_workers * config.num_envs * (rollout_bytes + env_bytes),
        f"Training on {config.num_envs:,} environments",
        "lower num_envs, rollout_steps or frame_stack",
        process_count=process_count,
    )
    memory_limit.check_memory(
        config.eval_episodes * _EVALUATION_EPISODE_BYTES,
        f"eval_episodes={config.eval_episodes}",
        "lower eval_episodes",
    )
    if not config.group_settings:
        check_memory_for_weights(
            [(count_weights(config), 0)] * local_workers, process_count=local_workers
        )
