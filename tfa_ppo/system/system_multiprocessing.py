"""TF-Agents' entry points for programs that start processes.

`ParallelPyEnvironment` needs none of them: its workers never import the main script. They are
here so that scripts which call them run unchanged.
"""

import multiprocessing
from collections.abc import Callable
from typing import Any

from absl import app

from tfa_ppo.errors import UserError

__all__ = ["enable_interactive_mode", "get_context", "handle_main", "handle_test_main"]


def handle_main(parent_main_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Parses absl flags, calls `parent_main_fn(argv)` and exits, as `absl.app.run` does."""
    enable_interactive_mode(kwargs.pop("extra_state_savers", None))
    return app.run(parent_main_fn, *args, **kwargs)


def handle_test_main(parent_main_fn: Callable[..., object], *args: object, **kwargs: object) -> Any:
    """Calls `parent_main_fn` with the other arguments."""
    enable_interactive_mode(kwargs.pop("extra_state_savers", None))
    return parent_main_fn(*args, **kwargs)


def enable_interactive_mode(extra_state_savers: Any = None) -> None:
    """Does nothing, since workers need no setup, but raises if `extra_state_savers` is set."""
    if extra_state_savers:
        raise UserError("extra_state_savers is not supported; set state up in the constructors")


def get_context(method: str | None = None) -> Any:
    """Returns a multiprocessing context, by default spawn: a fork of TensorFlow hangs."""
    return multiprocessing.get_context(method or "spawn")
