"""TF-Agents' utility modules: nests, checkpoints, normalizers, returns and TFRecord logs."""

from tfa_ppo import _lazy as lazy

__getattr__ = lazy.exports(__name__)
