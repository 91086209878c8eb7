"""Batched environments written in TensorFlow, which compile into one program with the policy."""

from tfa_ppo.environments.graph.dynamics import Dynamics
from tfa_ppo.environments.graph.environment import GraphEnvironment
from tfa_ppo.environments.graph.loading import load, make
from tfa_ppo.environments.graph.randomness import Random

__all__ = ["Dynamics", "GraphEnvironment", "Random", "load", "make"]
