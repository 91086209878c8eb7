"""Calls environments with a timeout, and attributes each error to its environment."""

import contextlib
import ctypes
import logging
import signal
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tfa_ppo._core.messages import format_error_with_location
from tfa_ppo._core.service_thread import ServiceThread
from tfa_ppo.errors import TrainingError, UserError

# Polls are counted, not timed, so that a suspended process does not time out when it resumes.
_POLLS_PER_TIMEOUT = 10
# Ignored by default, so one that arrives late is harmless.
_SIGNAL = getattr(signal, "SIGURG", None)


class CallTimeout(BaseException):
    """Raised inside a call that exceeds its timeout. `except Exception` does not catch it."""


def wrap_error(
    env_name: str, method: str, error: BaseException, timeout: float | None = None
) -> Exception:
    """Returns the one-line error to raise for a failed call of an environment.

    Args:
        env_name: The environment's name in the message.
        method: The name of the method that failed.
        error: The original exception.
        timeout: The timeout in seconds, which is reported if `error` is a `CallTimeout`.
    """
    if isinstance(error, CallTimeout):
        return TrainingError(format_timeout_message(env_name, method, timeout))
    if isinstance(error, UserError):
        return UserError(f"{env_name}: {error}")
    return TrainingError(f"{env_name} failed in {method}: {format_error_with_location(error)}")


def format_timeout_message(env_name: str, method: str, timeout: float | None) -> str:
    return (
        f"{env_name} hung: {method} did not return within the timeout of {timeout:g} s; "
        "raise --env_timeout if it is only slow"
    )


def close_envs(envs: Iterable[object], timeout: float | None = 300) -> None:
    """Closes each of `envs` within `timeout` seconds.

    A failure or a timeout is only logged, so that it does not mask another error.
    """
    close_methods = [env.close for env in envs if hasattr(env, "close")]
    with contextlib.closing(Watchdog(timeout if close_methods else None)) as watchdog:
        for close in close_methods:
            try:
                watchdog.run("close", ["an environment"], [lambda call: call()], [close])
            except (UserError, TrainingError) as error:
                logging.getLogger(__name__).warning("%s", error)


def report_progress() -> None:
    """Restarts the timeout of a call that consists of many steps, such as a replay."""
    Watchdog.progress += 1


class Watchdog:
    """Runs calls, and interrupts any that lasts `timeout` seconds.

    A background thread polls a few attributes, so a call has no timer overhead.
    """

    progress = 0
    _has_timed_out = False  # A class attribute, because the signal handler is process-wide.

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._run_count = self._index = 0
        self._thread_id: int | None = None  # The thread that is inside `run`.
        self._closed = threading.Event()
        if timeout:
            if _SIGNAL and threading.current_thread() is threading.main_thread():
                signal.signal(_SIGNAL, Watchdog._handle_signal)
            ServiceThread(self._poll_progress, timeout).start()

    def run[Result](
        self,
        method: str,
        names: Sequence[str],
        functions: Sequence[Callable[[Any], Result]],
        arguments: Sequence[object],
    ) -> list[Result]:
        """Returns `functions[i](arguments[i])` for each `i`, in order.

        Args:
            method: The name of the operation in error messages.
            names: The name of each function's environment in error messages.
            functions: The functions to call.
            arguments: One argument per function.
        """
        results = []
        self._run_count += 1
        self._thread_id = threading.get_ident()
        try:
            for index, function in enumerate(functions):
                self._index = index
                results.append(function(arguments[index]))
        except (Exception, CallTimeout) as error:
            raise wrap_error(names[self._index], method, error, self._timeout) from error
        finally:
            self._thread_id = None
        return results

    def close(self) -> None:
        """Stops the polling thread."""
        self._closed.set()

    def _poll_progress(self, timeout: float) -> None:
        """Interrupts any call that makes no progress for `timeout` seconds, until `close`."""
        previous_marker, stalled_polls = None, 0
        while not self._closed.wait(timeout / _POLLS_PER_TIMEOUT):
            thread_id, marker = self._thread_id, (self._run_count, self._index, Watchdog.progress)
            stalled_polls = (
                stalled_polls + 1 if thread_id is not None and marker == previous_marker else 0
            )
            previous_marker = marker
            # Repeat after each further timeout, because the environment's cleanup may also hang.
            if thread_id is not None and stalled_polls and stalled_polls % _POLLS_PER_TIMEOUT == 0:
                self._interrupt_thread(thread_id)
            if stalled_polls == 3 * _POLLS_PER_TIMEOUT:
                logging.getLogger(__name__).error(
                    "an environment hangs in native code, where it cannot be interrupted; "
                    "stop this process and run it with --env_workers"
                )

    @staticmethod
    def _handle_signal(*_: object) -> None:
        """Raises `CallTimeout` if `_interrupt_thread` sent the signal; otherwise ignores it."""
        if Watchdog._has_timed_out:
            Watchdog._has_timed_out = False
            raise CallTimeout

    @staticmethod
    def _interrupt_thread(thread_id: int) -> None:
        """Raises `CallTimeout` in the thread `thread_id`."""
        is_main_thread = thread_id == threading.main_thread().ident
        if _SIGNAL and is_main_thread and signal.getsignal(_SIGNAL) is Watchdog._handle_signal:
            Watchdog._has_timed_out = True
            signal.pthread_kill(thread_id, _SIGNAL)  # Also interrupts a blocking call.
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread_id), ctypes.py_object(CallTimeout)
            )
