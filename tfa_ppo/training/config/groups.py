"""The settings of a multi-agent run, and of each of its groups."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfa_ppo._core import messages
from tfa_ppo.errors import UserError
from tfa_ppo.training.config.settings import SETTINGS, PPOConfig

# The loss, the optimizer and the networks. All groups share the rollout and the run.
_PER_GROUP_SETTINGS = [name for name, setting in SETTINGS.items() if setting.get("per_group")]
_SINGLE_AGENT_SETTINGS = ("env_backend", "frame_stack", "atari_preprocessing")
_SELF_PLAY_SETTINGS = ("opponent_pool_size", "snapshot_every", "pool_probability")
_MULTI_AGENT_SETTINGS = ("groups", "group_settings", "centralized_critic", *_SELF_PLAY_SETTINGS)


def reject_single_agent_settings(config: PPOConfig) -> None:
    """Raises a `UserError` if `config` has a setting that only a single-agent run uses."""
    _reject_non_defaults(config, _SINGLE_AGENT_SETTINGS, "does not work with several agents")


def reject_self_play_settings(config: PPOConfig) -> None:
    """Raises a `UserError` if `config` has a setting that only self-play uses."""
    _reject_non_defaults(
        config, _SELF_PLAY_SETTINGS, "needs a turn-based environment with two or more agents"
    )


def reject_multi_agent_settings(config: PPOConfig, env_name: str) -> None:
    """Raises a `UserError` if `config` has a multi-agent setting, which `env_name` cannot use."""
    _reject_non_defaults(
        config, _MULTI_AGENT_SETTINGS, f"needs a PettingZoo environment, and {env_name} is none"
    )


def create_group_configs(config: PPOConfig, groups: Sequence[str]) -> dict[str, PPOConfig]:
    """Returns a config for each of `groups`: `config` with that group's overrides applied."""
    for group, settings in config.group_settings.items():
        if group not in groups:
            raise UserError(f"group_settings names {group!r}; the groups are {list(groups)}.")
        if not isinstance(settings, Mapping):
            raise UserError(f"group_settings[{group!r}] must map settings to values.")
        for name in settings:
            if name not in SETTINGS:
                hint = messages.format_suggestion(str(name), _PER_GROUP_SETTINGS)
                raise UserError(f"Unknown setting {name!r} for group {group!r}.{hint}")
            if name not in _PER_GROUP_SETTINGS:
                raise UserError(f"{name} cannot differ by group; set it for the whole run.")
    return {
        group: dataclasses.replace(
            config,
            _options=config._options.select_group(group),
            **config.group_settings.get(group, {}),
        )
        for group in groups
    }


def inherit_unset_settings(
    config: PPOConfig, values_by_group: Mapping[str, Mapping[str, object]]
) -> PPOConfig:
    """Returns `config` with the given values for the `auto` settings that it leaves unset.

    Args:
        config: The requested settings.
        values_by_group: For every group, values by setting name. A value that all groups share is
            set for the run, and any other in `group_settings`.
    """
    shared: dict[str, Any] = {}
    overrides = {group: dict(settings) for group, settings in config.group_settings.items()}
    for group, values in values_by_group.items():
        for name, value in values.items():
            if overrides.get(group, {}).get(name, getattr(config, name)) is not None:
                continue
            is_shared = all(other.get(name) == value for other in values_by_group.values())
            if is_shared and name not in overrides.get(group, {}):
                shared[name] = value
            else:
                overrides.setdefault(group, {})[name] = value
    return dataclasses.replace(config, group_settings=overrides, **shared)


def get_stored_group_config(
    config: PPOConfig, description: Mapping[str, Any], group: str
) -> PPOConfig:
    """Returns the config of one group of a stored run.

    Args:
        config: The run's settings.
        description: The run's description, which holds each group's resolved defaults.
        group: The group's name.
    """
    stored = description["groups"][group].get("settings", {})
    resolved = {name: value for name, value in stored.items() if SETTINGS.get(name, {}).get("auto")}
    settings = {**config.group_settings.get(group, {}), **resolved}
    return dataclasses.replace(config, _options=config._options.select_group(group), **settings)


def _reject_non_defaults(config: PPOConfig, names: Iterable[str], reason: str) -> None:
    """Raises a `UserError` with `reason` if any of `names` differs from its default."""
    for name in names:
        if (value := getattr(config, name)) != SETTINGS[name]["default"]:
            raise UserError(f"{name}={value} {reason}; leave it out.")
