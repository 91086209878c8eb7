"""Passes the host loop's steps to observers, as `[B, T]` blocks where they support that."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import tree

from tfa_ppo._core.nests import Layout, ValueNest
from tfa_ppo._numpy_inference.protocols import Observer, TransitionObserver
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory, from_transition

# Limits on the steps buffered for block observers, so that a large rollout is not stored twice.
_MAX_BLOCK_BYTES = 8 << 20
_MAX_BLOCK_LENGTH = 4096
# The methods that a subclass of a buffer or a metric can override to change how a row is added.
_ROW_METHODS = {"add_batch", "_add_batch", "__call__", "call", "_batched_call"}


class Observers(NamedTuple):
    """Observers grouped by argument: `blocks` take `[B, T]` rows, `rows` one row per step."""

    blocks: Sequence[Observer] = ()
    rows: Sequence[Observer] = ()

    @classmethod
    def partition(
        cls, observers: Sequence[Observer], transition_observers: Sequence[TransitionObserver] = ()
    ) -> "Observers":
        """Splits `observers` into block observers and row observers.

        Each metric, and each buffer's `add_batch`, is replaced by its `add_block`. If user code
        also runs at each step, it may read those buffers and metrics, so every callable observer
        stays a row observer, in its original order.

        Args:
            observers: A driver's trajectory observers.
            transition_observers: The driver's transition observers; only inspected for user code.
        """
        blocks: list[Observer] = []
        rows = []
        for observer in observers:
            owner: Any = get_method_owner(observer)
            is_default_call = owner is observer or observer == getattr(owner, "add_batch", None)
            if is_default_call and _supports_blocks(type(owner)):
                blocks.append(owner.add_block)
            else:
                rows.append(observer)
        if any(map(runs_user_code, [*rows, *transition_observers])):
            blocks = [
                cast(Any, observer).add_block for observer in observers if not callable(observer)
            ]
            rows = [observer for observer in observers if callable(observer)]
        return cls(blocks, rows)

    def notify_row_observers(
        self, time_step: TimeStep, action: PolicyStep, next_time_step: TimeStep
    ) -> None:
        """Converts one step to a `Trajectory` row, and passes it to each observer in `rows`."""
        row = from_transition(time_step, action, next_time_step)
        for observer in self.rows:
            observer(row)


def runs_user_code(observer: object) -> bool:
    """Returns False for built-ins such as `list.append`, and for our buffers and metrics."""
    module = type(get_method_owner(observer)).__module__
    is_buffer_or_metric = module.startswith(("tfa_ppo.replay_buffers.", "tfa_ppo.metrics."))
    return not (is_buffer_or_metric or inspect.isbuiltin(observer))


def get_method_owner(observer: object) -> object:
    """Returns the instance that `observer` is bound to, or `observer` if it is not a method."""
    return observer.__self__ if inspect.ismethod(observer) else observer


def _supports_blocks(cls: type) -> bool:
    """Returns whether `cls` has an `add_block` method that bypasses no user's override."""
    for base in cls.__mro__:
        if "add_block" in vars(base):
            return not isinstance(vars(base)["add_block"], property)
        if _ROW_METHODS & vars(base).keys() and not base.__module__.startswith("tfa_ppo."):
            return False
    return False


class BlockBuilder:
    """Buffers batched steps, and passes them to `observers` as `[B, T]` trajectories.

    Args:
        observers: The block observers.
        block_length: T. If 0, it is derived from the size of the first step in bytes.
    """

    def __init__(self, observers: Sequence[Observer], block_length: int = 0) -> None:
        self._observers = observers
        self._steps: list[tuple[TimeStep, PolicyStep, TimeStep]] = []
        self._block_length = block_length

    def add(self, time_step: TimeStep, action: PolicyStep, next_time_step: TimeStep) -> None:
        """Buffers one batched step, and flushes the block once it has `block_length` steps."""
        if not self._block_length:
            step_bytes = sum(
                np.asarray(leaf).nbytes for leaf in tree.flatten((next_time_step, action))
            )
            self._block_length = min(max(_MAX_BLOCK_BYTES // step_bytes, 1), _MAX_BLOCK_LENGTH)
        self._steps.append((time_step, action, next_time_step))
        if len(self._steps) == self._block_length:
            self.flush()

    def flush(self) -> None:
        """Passes the buffered steps to the observers as one block."""
        if not self._steps:
            return
        time_steps, actions, next_time_steps = zip(*self._steps, strict=True)
        self._steps = []
        step_type, _, _, observation = zip(*time_steps, strict=True)
        action, _, info = zip(*actions, strict=True)
        next_step_type, reward, discount, _ = zip(*next_time_steps, strict=True)
        fields = (step_type, observation, action, info, next_step_type, reward, discount)
        block = Trajectory(*map(_stack_over_time, fields))
        for observer in self._observers:
            observer(block)


def _stack_over_time(nests: Sequence[ValueNest]) -> ValueNest:
    """Stacks T `nests` of `[B, ...]` leaves into one nest of `[B, T, ...]` leaves."""
    if not tree.is_nested(nests[0]):
        return np.array(nests).swapaxes(0, 1)
    return Layout(nests[0]).stack(nests, axis=1) if nests[0] else nests[0]
