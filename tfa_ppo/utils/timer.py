"""Measures elapsed time."""

import time

__all__ = ["Timer"]


class Timer:
    """Accumulates the seconds spent in its `with` blocks, or between `start` and `stop`."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._start_time = time.perf_counter()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *args: object) -> None:
        self.stop()

    def start(self) -> None:
        self._start_time = time.perf_counter()

    def stop(self) -> None:
        """Adds the seconds since the last `start` to the total."""
        self._seconds += time.perf_counter() - self._start_time

    def value(self) -> float:
        """Returns the accumulated seconds, excluding an interval that is still running."""
        return self._seconds

    def reset(self) -> None:
        self._seconds = 0.0
