"""A batch of agents' turns, and the players that select their actions. Imports no TensorFlow."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import tree

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep


class Turns(NamedTuple):
    """`[N]` time steps, with each one's agent row index and the policy's action and info."""

    row: np.ndarray
    time_step: TimeStep
    action: Nest
    info: Nest


class Player(Protocol):
    """Selects actions for the agents of one group."""

    def act(self, time_step: TimeStep, rows: np.ndarray, active_mask: np.ndarray, /) -> PolicyStep:
        """Returns the policy step for a batch of turns.

        Args:
            time_step: The `[N]` time steps.
            rows: The row index of each time step's agent, across all environments.
            active_mask: Marks the turns whose actions will be used.
        """


class StatefulPlayer:
    """A player that makes one batched policy call, and stores each row's recurrent state.

    Args:
        action: Maps a batch of time steps and states to a policy step.
        state: The initial state of all rows. It is updated in place.
    """

    def __init__(self, action: Callable[[TimeStep, ValueNest], PolicyStep], state: Nest) -> None:
        self._action, self.state = action, state
        self._is_recurrent = bool(tree.flatten(state))

    def act(self, time_step: TimeStep, rows: np.ndarray, active_mask: np.ndarray) -> PolicyStep:
        """Returns the policy step, and stores the new recurrent state of the active `rows`."""
        if not self._is_recurrent:
            return self._action(time_step, ())
        step = self._action(time_step, index_nest(self.state, rows))
        self.remember(rows[active_mask], index_nest(step.state, active_mask))
        return step

    def remember(self, rows: np.ndarray | slice, state: ValueNest) -> None:
        """Overwrites the recurrent state of `rows` with `state`."""
        for stored, leaf in zip(tree.flatten(self.state), tree.flatten(state), strict=True):
            stored[rows] = leaf


def index_nest[Values](nest: Values, index: object) -> Values:
    """Returns `leaf[index]` of every leaf."""
    return tree.map_structure(lambda leaf: leaf[index], nest)
