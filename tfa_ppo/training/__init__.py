"""Settings, the training loop, run directories, checkpoints and export."""

from tfa_ppo import _lazy as lazy

__getattr__ = lazy.exports(__name__)
