"""The base class of graph environments' dynamics."""

import abc
from typing import Any

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.environments.graph.randomness import Random


class Dynamics(abc.ABC):
    """The dynamics of a task, as pure functions of tensors with a leading batch axis `[B]`.

    A state is a tensor or a nest of them. `GraphEnvironment` stores it, restarts finished
    episodes, applies the time limit and clips actions. It calls both `reset` and `step` on the
    whole batch at every step and keeps, for each environment, the result that applies.

    Attributes:
        gymnasium_id: The Gymnasium task that this one reproduces, if any. Policies are
            evaluated there.
        max_episode_steps: The default time limit, if any.
    """

    gymnasium_id: str | None = None
    max_episode_steps: int | None = None
    # Lets code that must not import TensorFlow recognize an instance.
    is_graph_dynamics = True

    @abc.abstractmethod
    def observation_spec(self) -> Nest:
        """Returns the nest of array or tensor specs of one environment's observation."""

    @abc.abstractmethod
    def action_spec(self) -> Nest:
        """Returns the nest of array or tensor specs of one environment's action."""

    @abc.abstractmethod
    def reset(self, random: Random) -> Nest:
        """Returns the initial state of an episode for each of `random.batch_size` environments."""

    @abc.abstractmethod
    def step(self, state: Nest, action: Nest, random: Random) -> tuple[Any, tf.Tensor, tf.Tensor]:
        """Returns the next state, the reward and whether the episode terminated.

        The reward and the flag are `[B]`, or scalars if they are the same in every environment.

        Args:
            state: The current state, with a leading `[B]` axis.
            action: The actions, clipped to their spec.
            random: The source of this step's random numbers.
        """

    def observe(self, state: ValueNest) -> Nest:
        """Returns the observation of `state`: by default, the state itself."""
        return state
