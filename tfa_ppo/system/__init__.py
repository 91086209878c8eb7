"""Worker processes."""

from typing import Any

from tfa_ppo import _lazy as lazy

_load = lazy.exports(__name__)


def __getattr__(name: str) -> Any:
    return _load("system_multiprocessing" if name == "multiprocessing" else name)
