"""Builds the `PPOAgent` that a `PPOConfig` describes."""

import dataclasses
import logging
from typing import Any, NamedTuple

import tensorflow as tf
import tree

from tfa_ppo._core import (
    action_masks,
    critic_fields,
    entities,
    entity_masks,
    importing,
    messages,
    spec_checks,
    tracing,
)
from tfa_ppo._core.critic_fields import CriticKeys
from tfa_ppo._core.nests import Nest
from tfa_ppo._optimization.kl_step_controller import KlStepController
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo.agents.ppo._normalizers import ObservationNormalizer
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.distributions import masks
from tfa_ppo.errors import UserError
from tfa_ppo.networks import actor_critic
from tfa_ppo.networks._default import field_encoding, user_models
from tfa_ppo.networks.network import Network
from tfa_ppo.specs import _serialization, tensor_spec
from tfa_ppo.training.components import (
    custom_components,
    defaults,
    entity_inputs,
    float64_observations,
    stored_names,
)
from tfa_ppo.training.components.schedules import Schedules
from tfa_ppo.training.config import SETTINGS, PPOConfig, groups, setting_types, stored_text
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.typing.types import Splitter

_LOG = logging.getLogger(__name__)
# A trained policy is sharp, and Adam's first steps after a critic warm-up are several times too
# large, so a first update at the full learning rate can have a KL near 1.
_WARM_START_STEP_SCALE = 0.1
# The settings that are arguments of `actor_critic.build`.
_NETWORK_SETTINGS = (
    "hidden_sizes",
    "activation",
    "layer_norm",
    "log_std_init",
    "shared_trunk",
    "memory",
    "memory_size",
    "actor_network",
    "critic_network",
    "actor_output",
    "seed",
)


class _NetworkInputs(NamedTuple):
    """How an observation becomes the input of the networks."""

    splitter: Splitter | None
    entity_layout: entities.EntityLayout  # With paths in the observation.
    spec: Nest  # Of the first result of `splitter`.
    encoding: field_encoding.Encoding  # With paths in `spec`.


def build_agent(
    config: PPOConfig,
    time_step_spec: ts.TimeStep,
    action_spec: Nest,
    *,
    progress: Schedules | None = None,
    critic_observation_key: CriticKeys = None,
    replicas: Replicas | None = None,
    store_dist_params: bool = False,
) -> PPOAgent:
    """Builds the networks, the optimizer and the agent.

    Args:
        config: The settings. Unset ones get the defaults for these specs.
        time_step_spec: The environment's time step specs.
        action_spec: The environment's action specs.
        progress: Drives the schedules. With None, they stay at their initial values.
        critic_observation_key: Keys that only the critic reads, besides `config.critic_fields`.
        replicas: The devices and workers of a distributed update.
        store_dist_params: Whether the collect policy records its distribution's parameters.
    """
    for name in (*stored_text.POLICY_REFERENCES, *stored_text.UPDATE_REFERENCES):
        stored_names.check_setting(name, getattr(config, name))
    time_step_spec, action_spec = tensor_spec.from_spec((time_step_spec, action_spec))
    observation_spec = time_step_spec.observation
    settings = defaults.resolve(config, observation_spec, action_spec)
    progress = progress or Schedules()
    inputs = _resolve_inputs(settings, observation_spec, action_spec)
    critic_keys = critic_fields.resolve_keys(
        observation_spec, settings.critic_fields, critic_observation_key
    )
    critic_fields.reject_entity_actions(inputs.entity_layout, critic_keys)
    network_keys = critic_fields.get_network_keys(observation_spec, critic_keys)
    actor_net, value_net = _build_networks(settings, inputs, action_spec, network_keys)
    normalizer, variance_epsilon = None, settings._options.encoding.variance_epsilon
    if settings.normalize_observations:
        is_float64 = float64_observations.is_enabled(settings, observation_spec)
        normalizer_class = (
            float64_observations.Float64Normalizer if is_float64 else ObservationNormalizer
        )
        normalizer = normalizer_class(
            observation_spec,
            inputs.splitter,
            select=inputs.encoding.should_standardize,
            is_pooled=field_encoding.is_picture,
            entity_fields=inputs.entity_layout.fields,
            select_entities=inputs.encoding.should_standardize_entities,
            clip_value=settings.observation_clip,
            variance_epsilon=variance_epsilon,
        )
    learning_rate = progress.schedule(settings, "learning_rate_schedule", settings.learning_rate)
    kl_controller = None
    if settings.desired_kl:
        kl_controller = KlStepController(
            learning_rate,
            settings.desired_kl / settings.learning_rate,
            _WARM_START_STEP_SCALE if settings._is_warm_start else 1.0,
        )
    agent = custom_components.make_agent(
        settings,
        time_step_spec,
        action_spec,
        optimizer=custom_components.make_optimizer(settings, learning_rate),
        _steering=kl_controller,
        actor_net=actor_net,
        value_net=value_net,
        importance_ratio_clipping=progress.schedule(
            settings, "epsilon_clip_schedule", settings.epsilon_clip
        ),
        lambda_value=settings.gae_lambda,
        advantage_decay=settings.advantage_decay,
        noise_correlation=settings.noise_correlation,
        discount_factor=settings.gamma,
        entropy_regularization=progress.schedule(
            settings, "entropy_schedule", settings.entropy_coef
        ),
        value_pred_loss_coef=settings.value_coef,
        num_epochs=settings.epochs,
        use_gae=True,
        use_td_lambda_return=True,
        normalize_rewards=settings.normalize_rewards,
        normalize_observations=settings.normalize_observations,
        reward_norm_clipping=settings.reward_clip,
        scale_free_normalizers=variance_epsilon is None,
        gradient_clipping=settings.max_grad_norm,
        value_clipping=settings.value_clip,
        train_step_counter=tf.Variable(0, dtype=tf.int64, trainable=False),
        minibatch_size=settings.batch_size,
        sequence_length=settings.sequence_length,
        normalize_advantages=settings.normalize_advantages,
        target_kl=settings.target_kl,
        observation_and_action_constraint_splitter=inputs.splitter,
        _observation_normalizer=normalizer,
        store_dist_params=store_dist_params,
        jit_compile=settings.jit_compile,
        _replicas=replicas,
        seed=settings.seed,
    )
    agent._built_from = settings
    return agent


def build_auxiliary_critic(agent: PPOAgent, seed: int) -> Network:
    """Returns a new default critic without memory, which takes the input of `agent`'s critic.

    Args:
        agent: A result of `build_agent`.
        seed: Determines the initial weights.
    """
    settings: Any = agent._built_from
    inputs = _resolve_inputs(settings, agent.time_step_spec.observation, agent.action_spec)
    return _build_networks(
        settings,
        inputs,
        agent.action_spec,
        critic_observation_key=None,
        seed=seed,
        memory="none",
        shared_trunk=False,
        actor_network=None,
        critic_network=None,
    )[1]


def _resolve_inputs(
    settings: PPOConfig, observation_spec: Nest, action_spec: Nest
) -> _NetworkInputs:
    """Returns the mask splitter, entity layout, input specs and encoding for `settings`."""
    layout = entities.resolve_layout(
        observation_spec,
        action_spec,
        settings.entity_fields,
        settings.entity_actions,
        frame_stack=settings.frame_stack,
    )
    for name in ("entity_encoder", "entity_size"):
        if not layout.fields and getattr(settings, name) != SETTINGS[name]["default"]:
            _LOG.warning("%s has no effect on a policy without entity_fields.", name)
    encoding = _create_encoding(settings, observation_spec, layout)
    splitter, spec = find_splitter(settings, observation_spec), observation_spec
    if float64_observations.is_enabled(settings, observation_spec):
        spec = float64_observations.round_specs(observation_spec)
        if splitter and settings.mask_splitter is not None:
            splitter = float64_observations.round_splitter_input(splitter)
    spec = entity_inputs.convert_specs(spec, layout, encoding)
    unmasked_spec = _get_unmasked_spec(spec, splitter) if splitter else spec
    encoding = dataclasses.replace(
        encoding, entity_layout=entity_inputs.relocate_layout(layout, spec, unmasked_spec)
    )
    splitter = entity_masks.mask_absent_entities(
        splitter, layout, observation_spec, action_spec, masks.TENSORFLOW
    )
    return _NetworkInputs(splitter, layout, unmasked_spec, encoding)


def _build_networks(
    settings: PPOConfig,
    inputs: _NetworkInputs,
    action_spec: Nest,
    critic_observation_key: CriticKeys,
    **overrides: object,
) -> tuple[Network, Network]:
    """Returns the actor and the critic. `overrides` replace the values of `_NETWORK_SETTINGS`."""
    arguments: dict[str, Any] = {name: getattr(settings, name) for name in _NETWORK_SETTINGS}
    arguments.update(overrides)
    return actor_critic.build(
        inputs.spec,
        action_spec,
        critic_observation_key=critic_observation_key,
        _encoding=inputs.encoding,
        **arguments,
    )


def find_splitter(config: PPOConfig, observation_spec: Nest) -> Splitter | None:
    """Returns the function that splits an observation from its action mask, or None without one."""
    splitter = config.mask_splitter
    stored_names.check_setting("mask_splitter", splitter)
    if isinstance(splitter, str):
        return importing.load_object(splitter)
    if splitter is None and action_masks.has_mask(observation_spec):
        return masks.split_action_mask
    return splitter


def _create_encoding(
    settings: PPOConfig, observation_spec: Nest, layout: entities.EntityLayout
) -> field_encoding.Encoding:
    """Returns the observation encoding, and warns of wide integers that cannot be standardized."""
    models = {"actor_network": settings.actor_network, "critic_network": settings.critic_network}
    field_readers = [
        role
        for role, source in models.items()
        if source is not None and not user_models.takes_state_size(role, source)
    ]
    if settings.mask_splitter is not None:
        field_readers.append("mask_splitter")
    link_paths = {field.edge_links_path for field in layout.fields}
    wide_fields = [
        spec_checks.format_field_name("observation", path)
        for path, spec in tree.flatten_with_path(observation_spec)
        if field_encoding.is_wide_integer(spec)
        and not action_masks.is_mask_path(path)
        and path not in link_paths
    ]
    if settings.normalize_observations and field_readers and wide_fields:
        _LOG.warning(
            "The integers of %s are not normalized, since %s may need them as they are. If they "
            "are amounts and not labels, give them a float dtype.",
            ", ".join(wide_fields),
            field_readers[0],
        )
    options = settings._options.encoding
    return field_encoding.Encoding(
        options.standardize if settings.normalize_observations else "none",
        options.ordinal_features,
        bool(field_readers),
        entity_encoder=settings.entity_encoder,
        entity_size=settings.entity_size,
    )


def _get_unmasked_spec(observation_spec: Nest, splitter: Splitter) -> Nest:
    """Returns the specs of the network input that `splitter` extracts from an observation."""
    with messages.wrap_user_errors("mask_splitter failed on a batch of observations"):
        outputs = tracing.infer_output_specs(splitter, observation_spec)
    if not isinstance(outputs, tuple | list) or len(outputs) != 2:
        raise UserError("mask_splitter must return a pair: the networks' input and the mask.")
    return outputs[0]


def describe_group(
    agent: PPOAgent, settings: dict[str, Any] | None = None, critic_key: CriticKeys = None
) -> dict[str, Any]:
    """Returns the JSON from which a group's agent can be rebuilt without its environment.

    Args:
        agent: The group's agent.
        settings: The group's resolved `auto` settings.
        critic_key: Keys that only the critic reads, besides the agent's `critic_fields`.
    """
    names = agent._built_from.critic_fields
    return {
        "observation_spec": _serialization.to_json(agent.time_step_spec.observation),
        "action_spec": _serialization.to_json(agent.action_spec),
        "settings": settings or {},
        "critic_observation_key": critic_fields.resolve_keys(
            agent.time_step_spec.observation, names, critic_key
        ),
    }


def build_agents_from_description(
    config: PPOConfig, description: dict[str, Any], for_training: bool = False
) -> dict[str, PPOAgent]:
    """Builds a run's untrained agents, by group, without its environment.

    Args:
        config: The run's settings.
        description: The run's description, with each group's specs and settings.
        for_training: If False, a stored custom optimizer or schedule is replaced by the default.
    """
    agents = {}
    for name, group in description["groups"].items():
        group_config = groups.get_stored_group_config(config, description, name)
        defaults_by_name = {
            key: SETTINGS[key]["default"]
            for key in stored_text.UPDATE_REFERENCES
            if not for_training and _is_stored_code(getattr(group_config, key))
        }
        agents[name] = build_agent(
            dataclasses.replace(group_config, **defaults_by_name),
            ts.time_step_spec(_serialization.from_json(group["observation_spec"])),
            _serialization.from_json(group["action_spec"]),
            critic_observation_key=group["critic_observation_key"],
        )
    return agents


def _is_stored_code(value: object) -> bool:
    """Whether `value` is an import name read from a run directory, or an object's placeholder."""
    is_stored_name = isinstance(value, stored_text.StoredText) and ":" in value
    return is_stored_name or setting_types.is_placeholder(value)
