"""The per-table state of each selector. The table's lock guards it."""

import collections
import heapq
import itertools
import math
from typing import Protocol

import numpy as np

from tfa_ppo._core.sum_tree import SumTree
from tfa_ppo.reverb._storage import Item


class SelectorState(Protocol):
    """An index of a table's items, from which a selector selects."""

    def add(self, item: Item) -> None: ...

    def remove(self, item: Item) -> None: ...

    def update(self, items: list[Item]) -> None:
        """Records that the priorities of `items` were set, in that order."""

    def select_items(self, count: int) -> tuple[list[Item], list[float]]:
        """Returns `count` independently selected items, and the probability of each."""

    def list_items(self) -> list[Item]:
        """Returns the items in an order that recreates this state when added to an empty one."""


class InsertionOrderState:
    """Selects the newest item if `newest`, and otherwise the oldest."""

    def __init__(self, newest: bool) -> None:
        self._newest = newest
        # Finding the first key of a plain dict gets slow if the first key is repeatedly removed.
        self._items: collections.OrderedDict[Item, None] = collections.OrderedDict()

    def add(self, item: Item) -> None:
        self._items[item] = None

    def remove(self, item: Item) -> None:
        del self._items[item]

    def update(self, items: list[Item]) -> None:
        pass

    def select_items(self, count: int) -> tuple[list[Item], list[float]]:
        item = next(reversed(self._items) if self._newest else iter(self._items))
        return [item] * count, [1.0] * count

    def list_items(self) -> list[Item]:
        return list(self._items)


class HeapState:
    """Selects the lowest priority if `lowest`, else the highest. The oldest update wins a tie."""

    def __init__(self, lowest: bool) -> None:
        self._sign, self._sequence_numbers = 1 if lowest else -1, itertools.count()
        # Lazy deletion: the entry of a removed or updated item is discarded when it reaches the
        # top.
        self._heap: list[tuple[float, int]] = []
        self._entries: dict[Item, tuple[float, int]] = {}
        self._items: dict[tuple[float, int], Item] = {}

    def add(self, item: Item) -> None:
        entry = self._entries[item] = self._sign * item.priority, next(self._sequence_numbers)
        self._items[entry] = item
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._items):
            self._heap = sorted(self._items)

    def remove(self, item: Item) -> None:
        del self._items[self._entries.pop(item)]

    def update(self, items: list[Item]) -> None:
        for item in items:
            self.remove(item)
            self.add(item)

    def select_items(self, count: int) -> tuple[list[Item], list[float]]:
        while self._heap[0] not in self._items:
            heapq.heappop(self._heap)
        return [self._items[self._heap[0]]] * count, [1.0] * count

    def list_items(self) -> list[Item]:
        return list(self._entries)


class UniformState:
    """Selects uniformly. The list stays dense: the last item moves to a removed item's index."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator
        self._items: list[Item] = []
        self._index_by_item: dict[Item, int] = {}

    def add(self, item: Item) -> None:
        self._index_by_item[item] = len(self._items)
        self._items.append(item)

    def remove(self, item: Item) -> None:
        index, last_item = self._index_by_item.pop(item), self._items.pop()
        if last_item is not item:
            self._items[index], self._index_by_item[last_item] = last_item, index

    def update(self, items: list[Item]) -> None:
        pass

    def select_items(self, count: int) -> tuple[list[Item], list[float]]:
        size = len(self._items)
        indices = self._generator.integers(size, size=count).tolist()
        return [self._items[index] for index in indices], [1 / size] * count

    def list_items(self) -> list[Item]:
        return self._items.copy()


class PrioritizedState(UniformState):
    """Selects in proportion to `priority ** exponent`, or uniformly if all priorities are 0."""

    def __init__(self, generator: np.random.Generator, exponent: float) -> None:
        super().__init__(generator)
        self._exponent, self._tree = exponent, SumTree(1)

    def add(self, item: Item) -> None:
        index = len(self._items)
        if index == len(self._tree.weights):
            weights, self._tree = self._tree.weights, SumTree(2 * index)
            self._tree.set(np.arange(index), weights)
        super().add(item)
        self._tree.set(index, self._compute_weight(item))

    def remove(self, item: Item) -> None:
        last_index = len(self._items) - 1
        self._tree.set(self._index_by_item[item], self._tree.weights[last_index])
        self._tree.set(last_index, 0.0)
        super().remove(item)

    def update(self, items: list[Item]) -> None:
        indices = np.array([self._index_by_item[item] for item in items], int)
        self._tree.set(indices, np.array([self._compute_weight(item) for item in items]))

    def select_items(self, count: int) -> tuple[list[Item], list[float]]:
        total = self._tree.total()
        if not total:
            return super().select_items(count)
        indices = self._tree.draw(self._generator.random, count)
        probabilities = self._tree.weights[indices] / total
        return [self._items[index] for index in indices.tolist()], probabilities.tolist()

    def _compute_weight(self, item: Item) -> float:
        """Returns `item.priority ** exponent`, or 0 if the priority is 0."""
        # A positive priority keeps a positive weight, even if the power underflows.
        return (item.priority**self._exponent or math.ulp(0.0)) if item.priority else 0.0
