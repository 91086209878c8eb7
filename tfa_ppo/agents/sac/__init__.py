"""Holds only the tanh projection network, at the path where TF-Agents keeps it."""

from tfa_ppo import _lazy as lazy

__getattr__ = lazy.exports(__name__)
