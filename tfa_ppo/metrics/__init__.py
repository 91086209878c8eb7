"""Observers that count steps and episodes and average their returns and lengths."""

from tfa_ppo import _lazy as lazy

__getattr__ = lazy.exports(__name__)
