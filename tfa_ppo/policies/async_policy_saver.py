"""Saves policies without blocking training."""

import collections
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tfa_ppo.errors import UserError
from tfa_ppo.policies.policy_saver import PolicySaver

__all__ = ["AsyncPolicySaver"]

_Path = str | os.PathLike[str]


class AsyncPolicySaver:
    """Runs `policy_saver` in a thread, and delegates other attributes to it.

    A save writes the weights as they are when it is requested. One save can wait behind the
    running one. A further request replaces it if both are for one directory, and otherwise blocks
    until the running save ends. A failed save raises at the next call.
    """

    def __init__(self, policy_saver: PolicySaver) -> None:
        self._policy_saver = policy_saver
        self._executor: ThreadPoolExecutor | None = ThreadPoolExecutor(1)
        self._saves: collections.deque[Future[None]] = collections.deque()
        self._last_request: tuple[Callable[..., None], str] | None = None

    def save(self, export_dir: _Path, blocking: bool = False) -> None:
        """Writes a SavedModel to `export_dir` in the background, or waits for it if `blocking`."""
        self._submit_save(self._policy_saver.save, export_dir, blocking)

    def save_checkpoint(self, export_dir: _Path, blocking: bool = False) -> None:
        """Writes the variables to `export_dir` in the background, or waits for it if `blocking`."""
        self._submit_save(self._policy_saver.save_checkpoint, export_dir, blocking)

    def flush(self) -> None:
        """Waits for the requested saves."""
        while self._saves:
            self._saves.popleft().result()

    def close(self) -> None:
        """Waits for the requested saves, and ends the thread."""
        if self._executor is not None:
            self._executor.shutdown()
        self._executor = None
        self.flush()

    def __getattr__(self, name: str) -> Any:
        if name == "_policy_saver":  # Not set yet, as in a copy.
            raise AttributeError(name)
        return getattr(self._policy_saver, name)

    def _submit_save(self, save: Callable[[Any], None], export_dir: _Path, blocking: bool) -> None:
        """Queues `save(export_dir)` with a snapshot of the current weights."""
        if self._executor is None:
            raise UserError("This AsyncPolicySaver is closed; make a new one.")
        request = save, os.fspath(export_dir)
        if len(self._saves) > 1 and request == self._last_request and self._saves[-1].cancel():
            self._saves.pop()
        while self._saves and (len(self._saves) > 1 or self._saves[0].done()):
            self._saves.popleft().result()
        context = contextvars.Context()
        if isinstance(self._policy_saver, PolicySaver):
            context = self._policy_saver._create_snapshot_context()
        self._saves.append(self._executor.submit(lambda: context.run(save, export_dir)))
        self._last_request = request
        if blocking:
            self.flush()
