"""The defaults that depend on the observation and action spaces, never on an environment's name."""

import dataclasses
import itertools
import math
from typing import Any, cast

import tree

from tfa_ppo._core import action_masks, entities, spec_checks
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.networks import actor_critic
from tfa_ppo.training.config import PPOConfig, ResolvedConfig

# The `auto` settings that the state of a `StepwiseAgent` or a `MultiAgentTrainer` stores. Where the
# caller left them unset, loading a state restores them.
STATE_SETTINGS = (
    *("layer_norm", "activation", "desired_kl"),
    *("observation_clip", "reward_clip", "advantage_decay"),
)
_COMMON_DEFAULTS: dict[str, Any] = {
    "rollout_steps": 128,
    "epochs": 10,
    "batch_size": 256,
    "learning_rate": 1e-3,
    "entropy_coef": 0.01,
    "hidden_sizes": (64, 64),
    "activation": "tanh",
    "layer_norm": False,
    "desired_kl": 0.0,
    "advantage_decay": 1.0,
    "log_std_init": -0.7,
    "shared_trunk": False,
    "observation_clip": 10.0,
    "reward_clip": 0.0,
}
_CONTINUOUS_DEFAULTS: dict[str, Any] = {
    "rollout_steps": 256,
    "learning_rate": 5e-4,
    "entropy_coef": 0.0,
    "log_std_init": -1.0,
}
_DESIRED_KL = 0.025
# With discrete actions and at most this many observation elements, layers without normalization
# suffice. Their inference is faster, and they drift less once the task is solved.
_MAX_SIZE_WITHOUT_LAYER_NORM = 4
_ENTITY_DEFAULTS: dict[str, Any] = {
    "rollout_steps": 256,
    "batch_size": 512,
    "learning_rate": 2e-3,
    "entropy_coef": 0.0,
    "desired_kl": 0.015,
    "log_std_init": -1.3,
}
_IMAGE_DEFAULTS: dict[str, Any] = {
    "epochs": 4,
    "learning_rate": 2.5e-4,
    "hidden_sizes": (512,),
    "activation": "relu",
    "shared_trunk": True,
}
# Multiplications in the widest layer, for one minibatch. Up to here, waking a thread costs more
# than it saves.
_MAX_SINGLE_THREAD_MULTIPLICATIONS = 256 * 128 * 128


def resolve(config: PPOConfig, observation_spec: SpecNest, action_spec: SpecNest) -> ResolvedConfig:
    """Returns `config` with a default for each `auto` setting that is None.

    Args:
        config: The requested settings. A resolved config is returned as it is.
        observation_spec: The observation specs.
        action_spec: The action specs.
    """
    unset_names = [name for name in _COMMON_DEFAULTS if getattr(config, name) is None]
    if not unset_names:
        return cast(ResolvedConfig, config)
    values = dict(_COMMON_DEFAULTS)
    action_specs = tree.flatten(action_spec)
    is_continuous = all(spec_checks.to_numpy_dtype(spec.dtype).kind == "f" for spec in action_specs)
    if is_continuous:
        values |= _CONTINUOUS_DEFAULTS
    plain_spec, entity_specs = _split_entity_specs(config, observation_spec, action_spec)
    if has_image(plain_spec):
        values |= _IMAGE_DEFAULTS
    else:
        if (
            is_continuous
            or entity_specs
            or _count_elements(plain_spec) > _MAX_SIZE_WITHOUT_LAYER_NORM
        ):
            values["layer_norm"] = config.actor_network is None or config.critic_network is None
        if is_continuous:
            values["desired_kl"] = _DESIRED_KL
        if is_continuous and config.agent is None:  # A custom agent may compute its own advantages.
            values["advantage_decay"] = _compute_advantage_decay(_count_elements(action_spec))
    if config._is_warm_start:  # Large first updates would undo a warm start.
        values["desired_kl"] = _DESIRED_KL
    if entity_specs and not has_image(plain_spec):
        values |= _ENTITY_DEFAULTS
    if values["layer_norm"] if config.layer_norm is None else config.layer_norm:
        values["activation"] = "swish"
    if config.noise_correlation:  # Small noise decays before it finds a sparse reward.
        values["log_std_init"] = 0.0
    has_custom_network = config.actor_network is not None or config.critic_network is not None
    if has_custom_network or config.critic_fields:
        values["shared_trunk"] = False
    resolved = {name: values[name] for name in unset_names}
    return cast(ResolvedConfig, dataclasses.replace(config, **resolved))


def _split_entity_specs(
    config: PPOConfig, observation_spec: SpecNest, action_spec: SpecNest
) -> tuple[Nest, list[Nest]]:
    """Returns the observation's specs without its entity fields, and their features' specs."""
    fields = entities.resolve_layout(
        observation_spec, action_spec, config.entity_fields, config.entity_actions
    ).fields
    if not fields:
        return observation_spec, []
    specs = dict(tree.flatten_with_path(observation_spec))
    entity_paths = {path for field in fields for path in field.leaf_paths}
    plain_specs = [
        spec
        for path, spec in specs.items()
        if path not in entity_paths and not action_masks.is_mask_path(path)
    ]
    return plain_specs, [specs[path] for field in fields for path in field.feature_paths]


def _count_elements(spec: SpecNest) -> int:
    return sum(math.prod(leaf.shape) for leaf in tree.flatten(spec))


def _compute_advantage_decay(action_size: int) -> float:
    """Returns a decay that falls with `action_size`, since later steps then add more variance."""
    return round(min(max(1 - 0.02 * (action_size - 3), 0.9), 1.0), 2)


def should_use_one_thread(
    config: PPOConfig, observation_spec: SpecNest, action_spec: SpecNest
) -> bool:
    """Returns whether the networks are dense and so small that more threads would be slower."""
    settings = resolve(config, observation_spec, action_spec)
    plain_spec, entity_specs = _split_entity_specs(config, observation_spec, action_spec)
    if config.actor_network or config.critic_network or has_image(plain_spec):
        return False
    memory = (config.memory_size, 4 * config.memory_size) if config.memory != "none" else ()
    input_size = _count_elements(plain_spec) + len(entity_specs) * (2 * config.entity_size + 1)
    layers = itertools.pairwise((input_size, *settings.hidden_sizes, *memory, 1))
    multiplications = [inputs * outputs for inputs, outputs in layers]
    multiplications += [spec.shape[-2] * config.entity_size**2 for spec in entity_specs]
    return settings.batch_size * max(multiplications) <= _MAX_SINGLE_THREAD_MULTIPLICATIONS


def should_store_dist_params(config: PPOConfig, action_spec: SpecNest) -> bool:
    """Returns whether storing the actor's few outputs is cheaper than computing a probability."""
    return config.actor_network is None and actor_critic.get_output_size(action_spec) <= 32


def has_image(observation_spec: SpecNest) -> bool:
    """Returns whether the default networks would have convolutions."""
    return any(
        not action_masks.is_mask_path(path) and actor_critic.is_image(spec)
        for path, spec in tree.flatten_with_path(observation_spec)
    )
