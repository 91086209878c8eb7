"""The package under which Reverb publishes its checkpointers."""

from tfa_ppo.reverb.platform import checkpointers_lib

__all__ = ["checkpointers_lib"]
