"""Converts SIGINT and SIGTERM into a stop request that a run handles at a safe point."""

import contextlib
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class StopSignals:
    """A context manager that records the first SIGINT or SIGTERM in `received`.

    Until `defer` is called, either signal also raises, so that cleanup runs; afterwards only a
    second SIGINT does. Outside the main thread, no handlers are installed.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferred = False
        self._interrupted = False
        self._on_signal: Callable[[], None] | None = None
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)

    def defer(self, on_signal: Callable[[], None] | None = None) -> None:
        """Stops raising on the first signal; the caller must poll `received` instead.

        Args:
            on_signal: Called from the signal handler when the first signal arrives.
        """
        self._deferred, self._on_signal = True, on_signal

    def raise_received(self) -> None:
        """Raises `KeyboardInterrupt` if SIGINT was received, or `SystemExit` if SIGTERM was."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received:
            raise SystemExit(128 + self.received)

    def _handle(self, signal_number: int, _: FrameType | None) -> None:
        """Records the first signal, and raises unless deferred; a second SIGINT always raises."""
        if signal_number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        if not self.received:
            self.received = signal_number
            if not self._deferred:
                self.raise_received()
            if self._on_signal:
                with contextlib.suppress(RuntimeError):  # A reentrant write to a stream.
                    self._on_signal()
