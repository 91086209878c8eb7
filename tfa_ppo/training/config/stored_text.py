"""Marks the setting values that were read from a run directory, and not passed by the caller.

The mark is a `str` subclass, so it survives `dataclasses.replace` and pickling, and disappears when
the caller replaces the setting. `stored_names` checks marked names before their use.
"""

import os
from collections.abc import Mapping
from typing import Any

from tfa_ppo._core.frozen_dict import FrozenDict

POLICY_REFERENCES = ("agent", "actor_network", "critic_network", "mask_splitter")
UPDATE_REFERENCES = (
    "optimizer",
    "learning_rate_schedule",
    "epsilon_clip_schedule",
    "entropy_schedule",
)
# The settings that can hold `module:name` or `file.py:name`.
REFERENCES = (
    *("env", "wrappers", "callbacks", "group_settings"),
    *POLICY_REFERENCES,
    *UPDATE_REFERENCES,
)
ENVIRONMENT_ARGUMENTS = ("env_kwargs", "eval_env_kwargs")


class StoredText(str):
    """Text that was read from a file in `directory`, which is absolute; None for a peer's text."""

    directory: str | None


def mark_setting(name: str, value: Any, directory: str | os.PathLike[str] | None) -> Any:
    """Returns the text or converted `value` of setting `name`, with every possible name marked."""
    if name not in (*REFERENCES, *ENVIRONMENT_ARGUMENTS):
        return value
    if isinstance(value, str) and (name in REFERENCES or ":" in value):
        text = StoredText(value)
        text.directory = None if directory is None else os.path.abspath(directory)
        return text
    if type(value) in (dict, FrozenDict):
        return {key: mark_setting(name, item, directory) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(mark_setting(name, item, directory) for item in value)
    return value


def mark_settings(
    settings: Mapping[str, object], directory: str | os.PathLike[str] | None
) -> dict[str, object]:
    """Applies `mark_setting` to each item of `settings`."""
    return {name: mark_setting(name, value, directory) for name, value in settings.items()}


def copy_unmarked(value: Any) -> Any:
    """Copies the built-in containers of `value`, with a plain `str` for each `StoredText`."""
    if isinstance(value, StoredText):
        return str(value)
    if type(value) in (dict, FrozenDict):
        return {key: copy_unmarked(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copy_unmarked, value))
    return value


def find_marked(value: object) -> list[StoredText]:
    """Returns each `StoredText` in `value` and in its built-in containers."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        return [text for item in value for text in find_marked(item)]
    return [value] if isinstance(value, StoredText) else []
