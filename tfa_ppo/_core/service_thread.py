"""The class of every background thread that the library starts for its own use."""

import threading
from collections.abc import Callable


class ServiceThread(threading.Thread):
    """A daemon thread that runs no user code, so Reverb's deadlock detection ignores it."""

    def __init__(self, target: Callable[..., object], *args: object) -> None:
        super().__init__(target=target, args=args, daemon=True)
