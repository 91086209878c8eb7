"""Seeds, saves and isolates `random` and `np.random`, which many environments use."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np


def set_seed(value: int) -> None:
    """Seeds both global generators with `value`."""
    random.seed(value)
    np.random.seed(value % 2**32)


def get_state() -> dict[str, Any]:
    """Returns the states of both global generators."""
    return {"python": random.getstate(), "numpy": np.random.get_state()}


def set_state(state: dict[str, Any]) -> None:
    """Restores both global generators to `state`, a result of `get_state`."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


class IsolatedRandomState:
    """A state of both generators, initialized from `seed` and isolated from the global state."""

    def __init__(self, seed: int) -> None:
        self.state = {
            "python": random.Random(seed).getstate(),
            "numpy": np.random.RandomState(seed % 2**32).get_state(),
        }

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Installs this state in `random` and `np.random` for the duration of the `with` body."""
        previous_state = get_state()
        set_state(self.state)
        try:
            yield
        finally:
            self.state = get_state()
            set_state(previous_state)


def use_seed(value: int) -> contextlib.AbstractContextManager[None]:
    """Seeds both generators with `value` for the `with` body, then restores their states."""
    return IsolatedRandomState(value).activate()
