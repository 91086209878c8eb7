"""Migrations of stored settings: `run.json`, flagfiles, studies and `StepwiseAgent` files."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tfa_ppo._storage.migrations.file_format import State

# A flag's name, its text (None for a bare `--name`), and its source location for messages.
type Flag = tuple[str, str | None, str]

# The flags that reproduce release 1.0.0, which did not have these settings.
_IMPLIED_BY_VERSION_1 = {
    "observation_clip": "10",
    "reward_clip": "10",
    "encoding_version": "1",
    "env_rules_version": "1",
    "layer_norm": "false",
    "desired_kl": "0",
    "advantage_decay": "1",
}
_DICT_SETTINGS_OF_VERSION_1 = ("env_kwargs", "eval_env_kwargs", "groups", "group_settings")
# Flags of release 1.1.0, which `options` replaces. There, both default to 2.
_DELETED_FLAGS = ("env_rules_version", "encoding_version")
# An item of one group's dict in the text of `group_settings`, with the comma that separates it.
_GROUP_ENCODING_ITEM = re.compile(
    r"""["']encoding_version["']\s*:[^,}]*,\s*|(?:,\s*)?["']encoding_version["']\s*:[^,}]*"""
)
_LOG = logging.getLogger(__name__)


def migrate_run_version_1(metadata: State) -> State:
    """Adds the implied flags, and lists the dict settings, which 1.0.0 stored as plain JSON."""
    if not isinstance(metadata.get("flags"), dict):
        return metadata  # The reader reports the damage.
    return {
        **metadata,
        "flags": _IMPLIED_BY_VERSION_1 | metadata["flags"],
        "untyped_settings": list(_DICT_SETTINGS_OF_VERSION_1),
    }


def migrate_run_version_2(metadata: State) -> State:
    """Replaces the deleted flags by `options`, and disables the critic warm-up of a warm start."""
    flags, description = metadata.get("flags"), metadata.get("description")
    if not (isinstance(flags, dict) and isinstance(description, dict)):
        return metadata  # The reader reports the damage.
    groups = {
        name: {**group, "settings": remove_deleted_flags(group.get("settings", {}))}
        for name, group in description.get("groups", {}).items()
    }
    flags = _disable_critic_warmup(flags)
    return {
        **metadata,
        "flags": remove_deleted_flags(flags),
        "options": _create_options(flags),
        "description": {**description, "groups": groups},
    }


def migrate_study_version_1(terms: State) -> State:
    """Replaces the deleted flags by `options`, so that new trials have the old trials' task.

    The trials of a warm start had no critic warm-up, so new ones have none either.
    """
    terms = {**terms, "flags": _disable_critic_warmup(terms["flags"])}
    settings = {key: remove_deleted_flags(terms[key]) for key in ("flags", "space", "defaults")}
    return {"fingerprints": {}, **terms, **settings, "options": _create_options(terms["flags"])}


def migrate_stepwise_version_1(state: State) -> State:
    """Adds the implied settings, the schedules' progress, and an empty set of unclipped actions."""
    return {**state, "settings": _IMPLIED_BY_VERSION_1, "progress": 0.0, "unclipped": ([], [])}


def migrate_stepwise_version_2(state: State) -> State:
    """Replaces `encoding_version` by `options`."""
    options = {"encoding": create_encoding(state["settings"].get("encoding_version"))}
    return {**state, "settings": remove_deleted_flags(state["settings"]), "options": options}


def migrate_flagfile(path: Path, flags: Sequence[Flag]) -> Sequence[Flag]:
    """Converts the flags of a flagfile, which has no version, from any release.

    Args:
        path: The flagfile. The `flags.txt` of a 1.0.0 run gets that release's implied flags.
        flags: Its flags in order, with `--flagfile` not expanded.
    """
    for name, text, location in flags:
        if name in _DELETED_FLAGS and text == "1":
            _LOG.warning(
                "%s--%s=1 is ignored: a stored run keeps its behavior without this flag, and a "
                "new run has the current behavior.",
                location,
                name,
            )
    if path.name == "flags.txt" and _is_version_1_run(path.parent):
        flags = [*((name, text, "") for name, text in _IMPLIED_BY_VERSION_1.items()), *flags]
    return [
        (name, _remove_group_encodings(name, text), location)
        for name, text, location in flags
        if name not in _DELETED_FLAGS
    ]


def remove_deleted_flags(settings: Mapping[str, State]) -> dict[str, State]:
    """Returns `settings`, which maps flag names to values, without the deleted flags."""
    return {
        name: _remove_group_encodings(name, value)
        for name, value in settings.items()
        if name not in _DELETED_FLAGS
    }


def _disable_critic_warmup(flags: Mapping[str, str]) -> dict[str, str]:
    """Returns a copy of `flags` in which a warm start defaults to `critic_warmup_steps=0`."""
    is_warm_start = flags.get("init_from") or flags.get("pretrain_from")
    return {"critic_warmup_steps": "0", **flags} if is_warm_start else dict(flags)


def _remove_group_encodings(name: str, value: State) -> State:
    """Returns the `value` of flag `name`, without any group's `encoding_version`."""
    is_group_text = name == "group_settings" and isinstance(value, str)
    return _GROUP_ENCODING_ITEM.sub("", value) if is_group_text else value


def _create_options(flags: Mapping[str, str]) -> State:
    """Returns the JSON of the `RunOptions` that the deleted flags in `flags` stand for."""
    rules_version = int(flags.get("env_rules_version") or 2)
    task = {
        "keep_factory_time_limit": rules_version == 1,
        "allow_running_statistics": rules_version == 1,
        "keep_nested_max_cycles": rules_version <= 2,
        "round_float64_observations": rules_version <= 2,
    }
    group_text = flags.get("group_settings", "")
    group_settings = json.loads(group_text) if _GROUP_ENCODING_ITEM.search(group_text) else {}
    return {
        "task": task,
        "encoding": create_encoding(flags.get("encoding_version")),
        "group_encodings": {
            group: create_encoding(settings["encoding_version"])
            for group, settings in group_settings.items()
            if "encoding_version" in settings
        },
    }


def create_encoding(encoding_version: str | int | None) -> State:
    """Returns the JSON of the `EncodingOptions` that `encoding_version` stands for."""
    if str(encoding_version) == "1":
        return {"standardize": "float_vectors", "ordinal_features": False, "variance_epsilon": 1e-8}
    return {"standardize": "numeric", "ordinal_features": True, "variance_epsilon": None}


def _is_version_1_run(directory: Path) -> bool:
    """Whether `directory` has a readable `run.json` of format version 1."""
    try:
        metadata = json.loads((directory / "run.json").read_bytes())
        return (metadata["format"], metadata["version"]) == ("tfa_ppo run folder", 1)
    except OSError, ValueError, TypeError, KeyError:
        return False
