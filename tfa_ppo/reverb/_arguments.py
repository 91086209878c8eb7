"""Argument validation for the Reverb classes."""

import operator
from typing import SupportsIndex

import tensorflow as tf

from tfa_ppo.errors import UserError


def require_at_least(minimum: int, name: str, value: SupportsIndex) -> int:
    """Returns the argument `name` as an int. Raises `UserError` if `value` is below `minimum`."""
    try:
        if not isinstance(value, bool) and operator.index(value) >= minimum:
            return operator.index(value)
    except TypeError:
        pass
    raise UserError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def parse_optional_limit(name: str, value: SupportsIndex) -> int | None:
    """Returns the positive `value` of the argument `name`, or None for Reverb's "no limit", -1."""
    return None if value == -1 else require_at_least(1, f"{name}, unless -1,", value)


def validate_chunk_length(name: str, value: SupportsIndex | None, history_length: int) -> None:
    """Raises unless `value` is None or from 1 to `history_length`, as Reverb does.

    The value is otherwise unused, since this implementation neither sends nor compresses chunks.
    """
    if value is not None and require_at_least(1, name, value) > history_length:
        raise UserError(f"{name}={value} exceeds the writer's history length, {history_length}")


def get_static_string(name: str, value: str | tf.Tensor) -> str:
    """Returns the argument `name`, a string or a constant string tensor, as a `str`."""
    static_value = tf.get_static_value(value) if tf.is_tensor(value) else value
    if not isinstance(static_value, str | bytes):
        raise UserError(f"{name} must be a string or a constant string tensor, got {value!r}")
    return tf.compat.as_str(static_value)
