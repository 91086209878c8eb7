"""Blocking waits for a table to change, with timeouts and deadlock detection."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from tfa_ppo.reverb import _threads
from tfa_ppo.reverb.errors import DeadlineExceededError, DeadlockError

# Deadlock detection starts after this many seconds of waiting, and polls for twice as long.
DEADLOCK_CHECK_DELAY = 1.0
_POLL_COUNT = 40
# A waiter returns at this interval, so that tf.data can cancel it. The interval grows with the
# wait.
_MIN_SLEEP_SECONDS, _MAX_SLEEP_SECONDS = 0.005, 0.1
# Above this fraction of a core, native code such as a tf.data pipeline is making progress.
_MAX_IDLE_CPU_FRACTION = 0.05


class _BlockedThread(NamedTuple):
    waiter: Waiter
    wake_event: threading.Event


_blocked_threads: dict[int, _BlockedThread] = {}  # By thread id.


def wake_all() -> None:
    """Wakes every blocked thread, so that it retries."""
    for blocked_thread in _blocked_threads.copy().values():
        blocked_thread.wake_event.set()


class Waiter:
    """One blocking wait, implemented as a series of short polls.

    Args:
        describe_wait: Returns what is awaited and why it is blocked, for error messages.
        timeout_ms: The timeout. None or a negative number means no timeout.
        in_dataset: Whether this may be a prefetch, whose result no caller is waiting for yet.
    """

    def __init__(
        self, describe_wait: Callable[[], str], timeout_ms: float | None, in_dataset: bool = False
    ) -> None:
        self._describe, self.in_dataset = describe_wait, in_dataset
        self.timeout = None if timeout_ms is None or timeout_ms < 0 else timeout_ms / 1000
        self._start = time.monotonic()

    def wait_until[Result](self, attempt: Callable[[], Result]) -> Result:
        """Calls `attempt` until its result is truthy, and returns that result."""
        while not (result := self.poll_once(attempt)):
            pass
        return result

    def poll_once[Result](self, attempt: Callable[[], Result]) -> Result:
        """Returns `attempt()`. If that is falsy, first sleeps briefly or until a table changes."""
        wake_event = threading.Event()
        _blocked_threads[threading.get_ident()] = _BlockedThread(self, wake_event)
        try:
            if not (result := attempt()):
                self._sleep(wake_event)
            return result
        finally:
            del _blocked_threads[threading.get_ident()]

    def _sleep(self, wake_event: threading.Event) -> None:
        """Sleeps for one poll interval. Raises if the timeout expired or there is a deadlock."""
        elapsed_seconds = time.monotonic() - self._start
        sleep_seconds = min(max(elapsed_seconds / 10, _MIN_SLEEP_SECONDS), _MAX_SLEEP_SECONDS)
        if self.timeout is not None:
            if elapsed_seconds >= self.timeout:
                raise DeadlineExceededError(f"After {self.timeout:g} s: {self._describe()}.")
            sleep_seconds = min(sleep_seconds, self.timeout - elapsed_seconds)
        elif elapsed_seconds > DEADLOCK_CHECK_DELAY and self._detect_deadlock(wake_event):
            raise DeadlockError(f"No thread can end this wait: {self._describe()}.")
        wake_event.wait(sleep_seconds)

    def _detect_deadlock(self, wake_event: threading.Event) -> bool:
        """Returns whether every thread is blocked at each poll, and the process is idle.

        One poll is insufficient: a thread that was just notified is still at its blocking call.
        Polls are counted, not timed, so that suspending the process does not shorten the check.
        """
        start, cpu_start = time.monotonic(), _get_cpu_seconds_of_other_threads()
        for _ in range(_POLL_COUNT):
            if not self._are_all_threads_blocked():
                return False
            if wake_event.wait(2 * DEADLOCK_CHECK_DELAY / _POLL_COUNT):
                return False
        cpu_seconds = _get_cpu_seconds_of_other_threads() - cpu_start
        return cpu_seconds < _MAX_IDLE_CPU_FRACTION * (time.monotonic() - start)

    def _are_all_threads_blocked(self) -> bool:
        """Returns whether all threads are blocked with no timeout, and this waiter should raise."""
        blocked_threads = _blocked_threads.copy()
        for other_waiter, _ in blocked_threads.values():
            # A dataset may be prefetching, so a direct call takes precedence in raising the error.
            if other_waiter.timeout is not None or (
                self.in_dataset and not other_waiter.in_dataset
            ):
                return False
        return _threads.are_other_threads_blocked(blocked_threads)


def _get_cpu_seconds_of_other_threads() -> float:
    return time.process_time() - time.thread_time()
