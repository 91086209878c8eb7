"""Estimates, from the specs, whether a run's rollouts and networks fit in memory."""

import math

import tree

from tfa_ppo._core import action_masks, entities, memory_limit
from tfa_ppo.networks import actor_critic
from tfa_ppo.training.config import preflight
from tfa_ppo.training.config.constraints import parse_constraints
from tfa_ppo.training.engine.rollouts.protocol import GroupSpec, Rollouts

_SHUFFLE_INDEX_BYTES = 4
# For an `info/final/KEY` constraint: the episode buffer, its packed batch, and that as tensors.
_COST_MODEL_ROLLOUT_COPIES = 8
_FLOAT_BYTES = 4
# How many tensors of an entity layer's size exist at once, in a forward and in a backward pass.
_FORWARD_COPIES, _BACKWARD_COPIES = 2, 8
# The `[entity_size, entity_size]` kernels of both networks, with gradients and optimizer slots.
_ENTITY_KERNEL_COPIES = 8


def check_memory(rollouts: Rollouts) -> None:
    """Raises a `UserError` if the estimate exceeds the limit. Call it before allocating."""
    config, groups = rollouts.config, rollouts.groups.values()
    constraints = parse_constraints(config.constraints)
    cost_model_count = sum(constraint.aggregation == "final" for constraint in constraints)
    copy_count = rollouts.rollout_copy_count + _COST_MODEL_ROLLOUT_COPIES * cost_model_count
    rollout_bytes = copy_count * sum(
        group.rows * memory_limit.get_spec_bytes(group.time_step_spec) for group in groups
    )
    memory_limit.check_memory(
        rollout_bytes,
        f"Training on {config.num_envs} x {config.rollout_steps} steps",
        "lower num_envs or rollout_steps",
    )
    for group in groups:  # An update shuffles for all its epochs at once.
        epochs = group.config.epochs
        nbytes = epochs * group.rows * _SHUFFLE_INDEX_BYTES
        memory_limit.check_memory(nbytes, f"Shuffling for {epochs:,} epochs", "lower epochs")
        _check_entity_layers(group)
    best_copies = 1 if config.eval_every else 0
    networks = [(_count_weights(group), group.frozen_copies + best_copies) for group in groups]
    # A cost network has the size of a critic, which is about half of a group's weights.
    networks += [(networks[0][0] // 2, 0)] * (len(constraints) + cost_model_count)
    preflight.check_memory_for_weights(networks, rollout_bytes)


def _check_entity_layers(group: GroupSpec) -> None:
    """Raises a `UserError` if the activations and weights of the entity layers exceed the limit."""
    config, observation_spec = group.config, group.time_step_spec.observation
    layout = entities.resolve_layout(
        observation_spec, group.action_spec, config.entity_fields, config.entity_actions
    )
    fields = layout.fields
    if not fields or (config.actor_network is not None and config.critic_network is not None):
        return
    specs = dict(tree.flatten_with_path(observation_spec))
    row_count = sum(specs[path].shape[-2] for field in fields for path in field.feature_paths)
    activation_count = row_count * config.entity_size
    hint = "lower entity_size, the number of entities, num_envs or rollout_steps"
    if config.entity_encoder == "attention":
        activation_count += sum(specs[field.path].shape[-2] ** 2 for field in fields)
        hint += ", or use entity_encoder=pooling"
    if len(layout.actions) > 1 and config.actor_network is None:
        # Each later head has a table over the choices of the first two entity actions.
        sizes = {head.path: head.size for head in action_masks.list_heads(group.action_spec)}
        first, *later = (sizes[action.action_path] for action in layout.actions)
        other_size = actor_critic.get_output_size(group.action_spec) - first - sum(later)
        activation_count += first * (sum(later) + later[0] * other_size)
    # The critic runs on a whole rollout at once.
    batch_size = min(config.batch_size or group.rows, group.rows)
    copy_count = max(_FORWARD_COPIES * group.rows, _BACKWARD_COPIES * batch_size)
    weight_count = _ENTITY_KERNEL_COPIES * len(fields) * config.entity_size**2
    memory_limit.check_memory(
        _FLOAT_BYTES * (copy_count * activation_count + weight_count),
        f"Encoding {row_count:,} entity rows with entity_size={config.entity_size:,}",
        hint,
    )


def _count_weights(group: GroupSpec) -> int:
    """Returns an estimate of the number of weights in the networks of `group`."""
    # Convolutions output at least one feature per four pixels, for any number of channels.
    input_size = sum(
        math.prod(sorted(spec.shape)[-2:]) // 4
        if actor_critic.is_image(spec)
        else math.prod(spec.shape)
        for spec in tree.flatten(group.time_step_spec.observation)
    )
    output_size = actor_critic.get_output_size(group.action_spec)
    return preflight.count_weights(group.config, input_size, output_size)
