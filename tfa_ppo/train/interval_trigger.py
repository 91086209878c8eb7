"""Calls a function at intervals of a counter."""

from collections.abc import Callable

__all__ = ["IntervalTrigger"]


class IntervalTrigger:
    """Calls `fn` when the value has advanced by at least `interval` since it last triggered.

    Args:
        interval: With 0 or less, `fn` is never called, even with `force_trigger`.
        fn: Takes no arguments.
        start: The value that the first interval is measured from.
    """

    def __init__(self, interval: int, fn: Callable[[], object], start: int = 0) -> None:
        self._interval = interval
        self._fn = fn
        self._start = self._last_trigger_value = start

    def __call__(self, value: int, force_trigger: bool = False) -> None:
        """Calls `fn` if `value` has advanced by at least `interval` since the last trigger.

        With `force_trigger`, any change of `value` suffices.
        """
        elapsed = value - self._last_trigger_value
        if self._interval > 0 and (elapsed >= self._interval or (force_trigger and elapsed != 0)):
            self._last_trigger_value = value
            self._fn()

    def reset(self) -> None:
        """Measures from the constructor's `start` again."""
        self.set_start(self._start)

    def set_start(self, start: int) -> None:
        """Measures the next interval from `start`."""
        self._last_trigger_value = start
