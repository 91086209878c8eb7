"""Strategies that select which item a table samples (`sampler`) or evicts (`remover`).

A selector is stateless, so several tables may share one.
"""

import abc
import dataclasses
import math
import sys
from typing import ClassVar

import numpy as np

from tfa_ppo.errors import UserError
from tfa_ppo.reverb import _selector_states

# The sum of this many of the largest weights is still finite.
_MAX_ITEM_COUNT = 2**40


@dataclasses.dataclass(frozen=True)
class Selector(abc.ABC):
    """The base class of the selectors. Only `Table` calls its methods."""

    is_deterministic: ClassVar[bool] = True

    @abc.abstractmethod
    def create_state(self, random: np.random.Generator) -> _selector_states.SelectorState:
        """Returns this selector's empty state for one table, which samples from `random`."""

    def check_priority(self, priority: float) -> None:
        """Raises `UserError` if this selector does not support `priority`."""
        if math.isnan(priority):
            raise UserError("A priority must be a number, got nan")


class Fifo(Selector):
    """Selects the oldest item."""

    def create_state(self, random: np.random.Generator) -> _selector_states.SelectorState:
        return _selector_states.InsertionOrderState(newest=False)


class Lifo(Selector):
    """Selects the newest item."""

    def create_state(self, random: np.random.Generator) -> _selector_states.SelectorState:
        return _selector_states.InsertionOrderState(newest=True)


class MinHeap(Selector):
    """Selects the item of lowest priority. On a tie, the least recently updated one."""

    def create_state(self, random: np.random.Generator) -> _selector_states.SelectorState:
        return _selector_states.HeapState(lowest=True)


class MaxHeap(Selector):
    """Selects the item of highest priority. On a tie, the least recently updated one."""

    def create_state(self, random: np.random.Generator) -> _selector_states.SelectorState:
        return _selector_states.HeapState(lowest=False)


class Uniform(Selector):
    """Selects an item uniformly at random."""

    is_deterministic = False

    def create_state(self, random: np.random.Generator) -> _selector_states.SelectorState:
        return _selector_states.UniformState(random)


@dataclasses.dataclass(frozen=True)
class Prioritized(Selector):
    """Selects in proportion to `priority ** priority_exponent`, or uniformly if all are 0."""

    priority_exponent: float
    is_deterministic = False

    def __post_init__(self) -> None:
        if not 0 <= self.priority_exponent < math.inf:
            raise UserError(f"priority_exponent must be 0 or more, got {self.priority_exponent!r}")

    def create_state(self, random: np.random.Generator) -> _selector_states.SelectorState:
        return _selector_states.PrioritizedState(random, float(self.priority_exponent))

    def check_priority(self, priority: float) -> None:
        max_priority = (sys.float_info.max / _MAX_ITEM_COUNT) ** (
            1 / max(self.priority_exponent, 1)
        )
        if not 0 <= priority <= max_priority:
            raise UserError(f"{self} needs priorities from 0 to {max_priority:.3g}, got {priority}")
