"""Adapts observers of unbatched trajectories to a batched environment."""

from collections.abc import Callable

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.utils import nest_utils

__all__ = ["BatchedObserverUnbatching"]


class BatchedObserverUnbatching:
    """Creates one observer per environment, and passes each its row of a batched trajectory."""

    def __init__(
        self, create_delegated_observer_fn: Callable[[], Callable[[Nest], object]], batch_size: int
    ) -> None:
        self._observers = [create_delegated_observer_fn() for _ in range(batch_size)]

    def __call__(self, batched_trajectory: ValueNest) -> None:
        rows = nest_utils.unstack_nested_arrays(batched_trajectory)
        if len(rows) != len(self._observers):
            raise UserError(
                f"batch_size is {len(self._observers)}, but batched_trajectory has {len(rows)} "
                "rows; pass the environment's batch size."
            )
        for observer, row in zip(self._observers, rows, strict=True):
            observer(row)
