"""Decides whether a thread may still use a table without being woken by another thread.

Every thread may, unless it is a service thread or is at a known blocking call with no timeout.
A thread in an unknown state counts as runnable, so that a valid wait is not aborted.
"""

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Container, Mapping
from types import FrameType
from typing import Any

from tfa_ppo._core.private_api.datasets import (
    DATASET_WAIT_MODULE,
    GRAPH_WAIT_MODULE,
    SUMMARY_WRITER_MODULE,
)
from tfa_ppo._core.service_thread import ServiceThread

# The modules that define the class or the target of a thread that never runs user code.
_SERVICE_MODULES = {
    ServiceThread.__module__,
    "IPython.core.history",
    "ipykernel.control",
    "ipykernel.heartbeat",
    "ipykernel.iostream",
    "ipykernel.parentpoller",
    "ipykernel.shellchannel",
    "logging.handlers",
    "rich.live",
    "rich.progress",
    "tensorboard.summary.writer.event_file_writer",
    SUMMARY_WRITER_MODULE,
    "tqdm._monitor",
}

# The standard library's blocking calls -> whether only a Python thread can end the call, given the
# local variables of its frame.
_BLOCKING_CALLS: dict[str, Callable[[Mapping[str, Any]], bool]] = {
    "threading.Condition.wait": lambda frame_locals: (
        frame_locals["timeout"] is None
    ),  # Also queues and futures.
    "threading.Thread.join": lambda frame_locals: frame_locals["timeout"] is None,
    "threading._shutdown": lambda _: True,
    # A running task has its own frame.
    "concurrent.futures.thread._worker": lambda _: True,
    "concurrent.futures.process._ExecutorManagerThread.wait_result_broken_or_wakeup": (
        lambda frame_locals: not frame_locals["self"].pending_work_items
    ),
    "multiprocessing.pool.worker": lambda frame_locals: (
        "completed" in frame_locals and not frame_locals.get("task")
    ),
    "multiprocessing.pool.Pool._handle_tasks": lambda frame_locals: not frame_locals.get("taskseq"),
    "multiprocessing.pool.Pool._handle_results": (  # Only a process pool has a pipe as `outqueue`.
        lambda frame_locals: (
            not frame_locals["cache"] or isinstance(frame_locals["outqueue"], queue.SimpleQueue)
        )
    ),
    "multiprocessing.pool.Pool._wait_for_updates": lambda _: True,
}
# Frames of these modules are skipped, since their caller determines what the thread waits for.
_PIPE_MODULES = ("selectors", "multiprocessing.connection")


def are_other_threads_blocked(waiting_thread_ids: Container[int]) -> bool:
    """Returns whether no other thread can run, given that `waiting_thread_ids` are blocked."""
    frames = sys._current_frames()
    # `threading` also lists, as a `_DummyThread`, a native thread that called `current_thread`.
    threads = {
        thread.ident: thread
        for thread in threading.enumerate()
        if not isinstance(thread, threading._DummyThread)
    }
    tensorflow_call_count = 0
    for thread_id, frame in frames.items():
        if thread_id in waiting_thread_ids or _is_service_thread(threads.get(thread_id)):
            continue
        module = _get_module(frame)
        # In a cluster, a graph may be waiting for a peer.
        if module == DATASET_WAIT_MODULE or (
            module == GRAPH_WAIT_MODULE and "TF_CONFIG" not in os.environ
        ):
            tensorflow_call_count += 1
        elif not _is_at_blocking_call(frame):
            return False
    # A call into TensorFlow is blocked only through a Python callback that is blocked on one of
    # TensorFlow's threads. Any further call is waiting for I/O or a device.
    return tensorflow_call_count <= len(frames.keys() - threads.keys())


def _is_service_thread(thread: threading.Thread | None) -> bool:
    """Returns whether the class or the target of `thread` is from `_SERVICE_MODULES`."""
    entry_points = (type(thread), getattr(thread, "_target", None))
    return any(getattr(entry, "__module__", None) in _SERVICE_MODULES for entry in entry_points)


def _is_at_blocking_call(innermost_frame: FrameType) -> bool:
    """Returns whether the stack is in a known call that only a Python thread can end."""
    for frame, _ in traceback.walk_stack(innermost_frame):
        if (module := _get_module(frame)) not in _PIPE_MODULES:
            is_blocked = _BLOCKING_CALLS.get(f"{module}.{frame.f_code.co_qualname}")
            return is_blocked is not None and is_blocked(frame.f_locals)
    return False


def _get_module(frame: FrameType) -> str:
    """Returns the name of the module whose code `frame` runs."""
    return frame.f_globals.get("__name__", "")
