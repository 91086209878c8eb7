"""Samples indices in proportion to mutable weights. Imports no TensorFlow."""

from collections.abc import Callable

import numpy as np

# A NumPy call costs more than a few thousand additions, so the tree is wide and shallow.
_FANOUT = 16
_MAX_ROOT_COUNT = 4096
# A matrix product with these sums short rows several times faster than `sum` and `cumsum`.
_SUM_VECTOR = np.ones(_FANOUT)
_CUMSUM_MATRIX = np.triu(np.ones((_FANOUT, _FANOUT)))
# Below this total, a significant weight may be subnormal and therefore imprecise.
MIN_PRECISE_TOTAL = 1e-280
_SUBNORMAL_SCALE = 2.0**600


class SumTree:
    """`size` weights, initially 0, with O(log size) updates and sampling. Not thread-safe.

    Each sum is recomputed from its children, so rounding errors do not accumulate.

    Attributes:
        weights: The weight of each index, possibly padded with zeros. Read-only.
    """

    def __init__(self, size: int) -> None:
        # For each level, starting at the leaves: its rows of siblings, and the sum of each row.
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []
        depth = 0
        while size > _MAX_ROOT_COUNT:
            size, depth = -(-size // _FANOUT), depth + 1
        self.weights = self._roots = np.zeros(size * _FANOUT**depth)
        for _ in range(depth):
            siblings = self._roots.reshape(-1, _FANOUT)
            self._roots = np.zeros(len(siblings))
            self._levels.append((siblings, self._roots))

    def total(self) -> float:
        """Returns the sum of all weights."""
        return float(self._roots.sum())

    def set(self, indices: np.ndarray | int, weights: np.ndarray | float) -> None:
        """Updates weights and their ancestors' sums.

        Args:
            indices: The indices to update. For a repeated index the last weight applies.
            weights: Finite, non-negative weights.
        """
        self.weights[indices] = weights
        for siblings, sums in self._levels:
            indices = indices // _FANOUT
            sums[indices] = siblings.take(indices, 0).dot(_SUM_VECTOR)

    def draw(self, random: Callable[[int], np.ndarray], size: int) -> np.ndarray:
        """Returns `size` independently sampled indices. The total weight must be positive.

        Args:
            random: Returns the requested count of uniform numbers in [0, 1). Each level uses new
                ones, so that rounding cannot select an index of weight 0.
            size: The number of indices to sample.
        """
        cumulative = self._roots.cumsum()
        # A fraction of a subnormal total can round up to the total. A power of 2 scales exactly.
        needs_scaling = cumulative[-1] < MIN_PRECISE_TOTAL
        if needs_scaling:
            cumulative *= _SUBNORMAL_SCALE
        indices = cumulative.searchsorted(random(size) * cumulative[-1], "right")
        for siblings, _ in reversed(self._levels):
            cumulative = siblings.take(indices, 0).dot(_CUMSUM_MATRIX)
            if needs_scaling:
                cumulative *= _SUBNORMAL_SCALE
            targets = random(size) * cumulative[:, -1]
            indices = indices * _FANOUT + (cumulative > targets[:, None]).argmax(1)
        return indices
