"""Migrations of a Reverb server's checkpoint."""

from tfa_ppo._storage.migrations.file_format import State


def migrate_version_1(state: State) -> State:
    """Adds the fields that version 1 lacks. Its selectors receive the items in insertion order."""
    tables = {
        name: {
            **table,
            "signature": None,
            "random_state": None,
            "sampler_order": table["keys"],
            "remover_order": table["keys"],
        }
        for name, table in state["tables"].items()
    }
    return {**state, "tables": tables}
