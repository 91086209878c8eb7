"""Keeps a multi-step write consistent when a signal handler raises during it."""

import _thread
from collections.abc import Callable


class InterruptSafeLock(_thread.RLock):  # type: ignore[misc]
    """A `threading.RLock` that a `with` statement always releases.

    Python runs signal handlers after a built-in `__enter__` returns, before the `with` body is
    protected, so Ctrl-C can leave a plain lock held. It runs none after a Python `__enter__`
    returns. `__exit__` stays built-in, because handlers also run on entry to a Python function.
    """

    _recursion_count: Callable[[], int]

    def __enter__(self) -> bool:  # type: ignore[override]
        depth = self._recursion_count()
        try:
            return self.acquire()
        except BaseException:
            if self._recursion_count() > depth:  # Not if it was interrupted while waiting.
                self.release()
            raise


def run_to_completion(
    write: Callable[[], object], on_failure: Callable[[], object] | None = None
) -> None:
    """Calls `write`. If that raises, as on Ctrl-C, calls it once more and then re-raises.

    Args:
        write: An idempotent function whose inputs are already validated.
        on_failure: Restores consistency if the second call raises too.
    """
    try:
        write()
    except BaseException:
        try:
            write()
        except BaseException:
            if on_failure is not None:
                on_failure()
            raise
        raise
