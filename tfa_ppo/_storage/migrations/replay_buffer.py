"""Migrations of a replay buffer's state."""

from tfa_ppo._storage.migrations.file_format import State

# For a `tf.train.Checkpoint` of TF-Agents or of 1.0.0, which records no sizes. Release 1.1.0
# restores one without validating its zero rows.
UNVERIFIABLE_SIZES_HINT = (
    "If those rows are data, restore it with tfa_ppo 1.1.0 and write a new checkpoint, which "
    "records the sizes"
)


def migrate_version_1(state: State) -> State:
    """Decodes the hexadecimal string fields. Version 2 otherwise only adds optional keys."""
    if not isinstance(state.get("items"), dict):
        return state
    return {**state, "items": {name: _decode_hex(field) for name, field in state["items"].items()}}


def migrate_unversioned(state: State) -> State:
    """Converts a result of `get_state`, which has no version, from any release."""
    return migrate_version_1(state)  # It changes no state of version 2.


def _decode_hex(field: State) -> State:
    """Converts a `{"hex": ..., "shape": ...}` field to an array of bytes; others are unchanged."""
    if not isinstance(field, dict) or "hex" not in field:
        return field
    import numpy as np  # `--help` imports the registry, and must stay fast.

    strings = [bytes.fromhex(text) for text in field["hex"]]
    return np.array(strings, object).reshape(field["shape"])
