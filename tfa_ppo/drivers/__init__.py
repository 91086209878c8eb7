"""Loops that run a policy in an environment and pass the rows to observers."""

from tfa_ppo import _lazy as lazy

__getattr__ = lazy.exports(__name__)
