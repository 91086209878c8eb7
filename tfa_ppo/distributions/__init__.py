"""Action distributions, legal-action masks and the operations PPO needs on nests of them."""

from tfa_ppo import _lazy as lazy

__getattr__ = lazy.exports(__name__)
