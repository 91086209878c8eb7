"""Validates a config against a stored run, the chief worker, or the source of `init_from`."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from tfa_ppo.errors import UserError
from tfa_ppo.training.config import fingerprints, literals, setting_types, stored_text
from tfa_ppo.training.config.settings import SETTINGS, PPOConfig, convert

_LOG = logging.getLogger(__name__)
_FIXED_SETTINGS = [name for name, setting in SETTINGS.items() if not setting.get("free")]
_DICT_SETTINGS = [
    name for name, setting in SETTINGS.items() if setting["convert"] is setting_types.mapping
]
# With any of these changed, the same weights would define a different policy.
_POLICY_SETTINGS = (
    "hidden_sizes",
    "activation",
    "layer_norm",
    "shared_trunk",
    "memory",
    "memory_size",
    "normalize_observations",
    "observation_clip",
    "frame_stack",
    "actor_output",
    "entity_fields",
    "entity_actions",
    "entity_encoder",
    "entity_size",
    "critic_fields",
)
# Only a new run reads these, so a resume may omit them.
_INITIALIZATION_SETTINGS = (
    "init_from",
    "pretrain_from",
    "pretrain_columns",
    "pretrain_epochs",
    "critic_warmup_steps",
)
# These may change, but they alter floating-point rounding.
_ROUNDING_SETTINGS = ("threads", "jit_compile")
# No stored state depends on these, so they may change with `allow_changes`.
_CHANGEABLE_SETTINGS = (
    *("learning_rate", "learning_rate_schedule", "entropy_coef", "entropy_schedule"),
    *("epsilon_clip", "epsilon_clip_schedule", "value_coef", "gae_lambda", "max_grad_norm"),
    *("advantage_decay", "target_kl", "epochs", "batch_size", "env_kwargs", "eval_env_kwargs"),
)
NETWORK_SETTINGS = ("actor_network", "critic_network")


def reconcile_for_resume(
    config: PPOConfig, metadata: Mapping[str, Any], allow_changes: bool
) -> tuple[PPOConfig, list[tuple[str, str, str]]]:
    """Reconciles `config` with a stored run, and warns of changes that can alter rounding.

    Args:
        config: The requested settings.
        metadata: The run's `run.json`, as read from its directory.
        allow_changes: Whether settings on which no stored state depends may differ.

    Returns:
        The config to resume with, and the name, old text and new text of each changed setting.
    """
    config = reconcile_with_run(config, metadata, allow_changes)
    stored = _load_stored_config(config, metadata)
    for change in _describe_conflicts(config, stored, _ROUNDING_SETTINGS):
        _LOG.warning("With %s, results may differ from those of an unbroken run.", change)
    changes = _find_differences(config, stored, _FIXED_SETTINGS)
    changed_names = {name for name, _, _ in changes}
    object_changes = _find_object_changes(config, metadata["fingerprints"])
    return config, changes + [change for change in object_changes if change[0] not in changed_names]


def reconcile_with_run(
    config: PPOConfig, metadata: Mapping[str, Any], allow_changes: bool
) -> PPOConfig:
    """Returns `config` with the stored run's options, and its values for the unset settings.

    Args:
        config: The requested settings.
        metadata: The run's `run.json`, as read from its directory.
        allow_changes: Whether settings on which no stored state depends may differ.

    Raises:
        UserError: A setting contradicts the stored run.
    """
    stored = _load_stored_config(config, metadata)
    config = _inherit_unset(config, stored, _FIXED_SETTINGS)
    config = dataclasses.replace(config, _options=metadata["options"])
    names = _FIXED_SETTINGS + ["total_steps"] * (config.total_steps < stored.total_steps)
    immutable_names = [name for name in names if name not in _CHANGEABLE_SETTINGS]
    problem, hint = f"contradict the run in {config.root_dir}", "Use the run's values, or "
    if _describe_conflicts(
        _remove_changeable_group_settings(config),
        _remove_changeable_group_settings(stored),
        immutable_names,
    ):
        reported_names = immutable_names if allow_changes else names
        return _inherit_and_validate(
            config, stored, reported_names, problem, hint + "another --root_dir"
        )
    if allow_changes:
        return config
    config = _inherit_and_validate(
        config, stored, names, problem, hint + "add --allow_changes if you mean it"
    )
    if changes := _find_object_changes(config, metadata["fingerprints"]):
        conflicts = "; ".join(f"{name} is {new} (the run has {old})" for name, old, new in changes)
        raise UserError(
            f"These settings {problem}: {conflicts}. Pass the run's objects, or allow_changes=True "
            "to continue with these, or overwrite=True to start again."
        )
    return config


def _find_object_changes(
    config: PPOConfig, stored: fingerprints.Fingerprints | None
) -> list[tuple[str, str, str]]:
    """Returns the name, old text and new text of each setting whose fingerprint has changed."""
    return fingerprints.find_differences(stored or {}, fingerprints.compute_fingerprints(config))


def can_resume(config: PPOConfig, stored_flags: Mapping[str, str]) -> bool:
    """Returns whether `config` can resume, unchanged, a checkpoint written with `stored_flags`."""
    return not _find_differences(config, PPOConfig.from_dict(stored_flags), _FIXED_SETTINGS)


def reconcile_with_chief(config: PPOConfig, chief_settings: Mapping[str, object]) -> PPOConfig:
    """Returns a worker's `config` with the chief's options, and its values for unset settings.

    Args:
        config: The settings that this worker was given.
        chief_settings: The chief's serialized config.

    Raises:
        UserError: A setting contradicts the chief's.
    """
    chief = PPOConfig.from_dict(stored_text.mark_settings(chief_settings, None))
    # The schedules follow total_steps, and compilation alters rounding: weights would diverge.
    config = dataclasses.replace(
        config,
        total_steps=chief.total_steps,
        jit_compile=chief.jit_compile,
        _options=chief._options,
    )
    hint = "Give every worker the same command"
    return _inherit_and_validate(config, chief, _FIXED_SETTINGS, "contradict the chief's", hint)


def reconcile_with_source(config: PPOConfig, source: PPOConfig) -> PPOConfig:
    """Returns `config` with the network settings and observation encoding of `source`.

    Args:
        config: The new run's settings.
        source: The settings of the run that `init_from` names.

    Raises:
        UserError: `config` requests networks that differ from those of `source`.
    """
    argument = "" if setting_types.is_placeholder(config.init_from) else f"={config.init_from}"
    problem = f"do not fit the policy in --init_from{argument}"
    config = _inherit_actor_output(config, source)
    # The weights depend on the encoding of `source`, but the task is the new run's.
    options = dataclasses.replace(source._options, task=config._options.task)
    config = dataclasses.replace(config, _options=options)
    return _inherit_and_validate(config, source, _POLICY_SETTINGS, problem, "Use that run's values")


def _inherit_actor_output(config: PPOConfig, source: PPOConfig) -> PPOConfig:
    """Returns `config`, with the `actor_output` of `source` if its own is "auto"."""
    if config.actor_output != "auto":
        return config
    return dataclasses.replace(config, actor_output=source.actor_output)


def _inherit_and_validate(
    config: PPOConfig, source: PPOConfig, names: Sequence[str], problem: str, hint: str
) -> PPOConfig:
    """Fills in unset settings from `source`, and raises a `UserError` if any other differs.

    Args:
        config: The requested settings.
        source: The settings to inherit and to compare with.
        names: The settings to consider.
        problem: The error message's predicate, such as "contradict the chief's".
        hint: The error message's last sentence.
    """
    config = _inherit_unset(config, source, names)
    if conflicts := _describe_conflicts(config, source, names):
        raise UserError(f"These flags {problem}: {'; '.join(conflicts)}. {hint}.")
    return config


def _inherit_unset(config: PPOConfig, source: PPOConfig, names: Sequence[str]) -> PPOConfig:
    """Returns `config` with the value from `source` for each inheritable, unset one of `names`."""
    inheritable_names = [name for name in SETTINGS if SETTINGS[name].get("auto")] + list(
        _INITIALIZATION_SETTINGS
    )
    if source.init_from:  # That run may have inherited its networks too.
        config = _inherit_actor_output(config, source)
        inheritable_names += [
            name
            for name in NETWORK_SETTINGS
            if not setting_types.is_placeholder(getattr(source, name))
        ]
    unset_names = [
        name for name in names if name in inheritable_names and getattr(config, name) in (None, {})
    ]
    return dataclasses.replace(config, **{name: getattr(source, name) for name in unset_names})


def _load_stored_config(config: PPOConfig, metadata: Mapping[str, Any]) -> PPOConfig:
    """Returns the config in `metadata`, with the types of `config` for its untyped settings."""
    flags = _restore_types(config, metadata["flags"], metadata["untyped_settings"])
    return PPOConfig.from_dict(flags)


def _remove_changeable_group_settings(config: PPOConfig) -> PPOConfig:
    """Returns `config` with only the immutable settings left in `group_settings`."""
    remaining = {
        group: {k: v for k, v in overrides.items() if k not in _CHANGEABLE_SETTINGS}
        if isinstance(overrides, Mapping)
        else overrides
        for group, overrides in config.group_settings.items()
    }
    return dataclasses.replace(config, group_settings={k: v for k, v in remaining.items() if v})


def _describe_conflicts(config: PPOConfig, stored: PPOConfig, names: Sequence[str]) -> list[str]:
    return [
        f"--{name}={new} (the run has {old})"
        for name, old, new in _find_differences(config, stored, names)
    ]


def _find_differences(
    config: PPOConfig, stored: PPOConfig, names: Sequence[str]
) -> list[tuple[str, str, str]]:
    """Returns the name, stored text and new text of each of `names` that differs.

    `fingerprints` compares the Python objects that flag text omits.
    """
    new, old = config.to_flags(), stored.to_flags()
    return [
        (name, old[name] or "none", new[name] or "none")
        for name in names
        if _canonicalize(name, new[name]) != _canonicalize(name, old[name])
    ]


def _canonicalize(name: str, text: str) -> object:
    """Returns a value that is equal for all equivalent texts of the setting `name`."""
    return (
        literals.canonicalize_text(text) if name in _DICT_SETTINGS and text else convert(name, text)
    )


def _restore_types(
    config: PPOConfig, flags: Mapping[str, str], names: Sequence[str]
) -> dict[str, str]:
    """Returns `flags` with `config`'s text for each dict setting in `names` that is equal as JSON.

    That text has the types, such as tuples, that the stored JSON lost.
    """
    requested_flags = config.to_flags()
    return dict(flags) | {
        name: requested_flags[name]
        for name in _DICT_SETTINGS
        if name in names
        and flags.get(name)
        and requested_flags[name]
        and literals.convert_to_plain_json(getattr(config, name)) == literals.read(flags[name])
    }
