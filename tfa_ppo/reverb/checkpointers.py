"""Reverb's public alias of `platform.checkpointers_lib`."""

from tfa_ppo.reverb.platform.checkpointers_lib import (
    CheckpointerBase,
    DefaultCheckpointer,
    TempDirCheckpointer,
)

__all__ = ["CheckpointerBase", "DefaultCheckpointer", "TempDirCheckpointer", "default_checkpointer"]


def default_checkpointer(group: str | None = None) -> CheckpointerBase:
    """Returns the checkpointer that a server uses by default. `group` is ignored, as in Reverb."""
    return TempDirCheckpointer()
