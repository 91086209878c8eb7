"""Routes the command line's log messages and other output to stderr."""

import contextlib
import ctypes
import logging
import os
import sys
from collections.abc import Iterator

from tfa_ppo._core import messages


class StderrHandler(logging.Handler):
    """Prints each log message to stderr, without a timestamp or logger name."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, since a progress bar replaces sys.stderr while it is shown.
        with contextlib.suppress(OSError):
            print(messages.escape_controls(f"{prefix}{record.getMessage()}"), file=sys.stderr)


@contextlib.contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirects the stdout of Python, native code and child processes to stderr."""
    sys.stdout.flush()
    original_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # Flushes the C library's separate buffer.
        os.dup2(original_stdout, 1)
        os.close(original_stdout)
