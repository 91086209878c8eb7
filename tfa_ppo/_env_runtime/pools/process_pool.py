"""A pool whose environments run in worker processes."""

import functools
import logging
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfa_ppo._core import memory_limit, messages
from tfa_ppo._core.nests import Layout, ValueNest
from tfa_ppo._env_runtime import watchdog
from tfa_ppo._env_runtime.pools.pool import (
    Pool,
    PooledEnv,
    require_same_specs,
    validate_batched_actions,
)
from tfa_ppo._multiprocessing.worker_process import Worker, send_to_parent
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.trajectories.time_step import TimeStep

_WORKER_BYTES = 30_000_000  # A low estimate: Python, NumPy and Gymnasium.


class ShardConfig(NamedTuple):
    """Describes the shard of a pool that one worker process runs."""

    create_pool: Callable[[], Pool]  # Runs in the worker.
    size: int
    seed: int | None = None  # Seeds the worker's `random` and `np.random`.


class ProcessPool(Pool):
    """Combines the pools of several workers. A failed step, a hang or a crash stops them all.

    Args:
        shards: One per worker.
        first_index: The index of the first environment in error messages.
        timeout: Seconds after which one call of one environment counts as hung.
        start_serially: Whether each shard is created before the next worker starts.
        blocking: Whether the workers run sequentially instead of concurrently.
    """

    def __init__(
        self,
        shards: Sequence[ShardConfig],
        first_index: int = 0,
        timeout: float | None = None,
        *,
        start_serially: bool = False,
        blocking: bool = False,
    ) -> None:
        require_worker_memory(len(shards))
        self.size, self.first_index = 0, first_index
        self._timeout, self._blocking = timeout, blocking
        self._workers: dict[Worker, slice] = {}  # The indices of each worker's environments.
        with self.close_on_error():
            for create_pool, size, seed in shards:
                first, last = first_index + self.size, first_index + self.size + size - 1
                name = f"environments {first} to {last}" if size > 1 else f"environment {first}"
                initialize = functools.partial(_initialize_worker, create_pool, seed)
                worker = Worker(initialize, name, on_message=logging.getLogger(__name__).warning)
                self._workers[worker] = slice(self.size, self.size + size)
                self.size += size
                if start_serially:
                    self._receive(worker, "its constructor", slow=True)
            for worker in () if start_serially else self._workers:
                self._receive(worker, "its constructor", slow=True)
            specs = self._call_workers("specs", "specs", [()] * len(shards))
            require_same_specs(specs, [worker.name for worker in self._workers])
        self._specs = specs[0]
        self._time_step_layout, self._action_layout = map(Layout, self._specs)

    def run[Result](
        self, method: str, functions: Sequence[Callable[[PooledEnv], Result]], *, slow: bool = False
    ) -> list[Result]:
        calls = [(method, functions[indices]) for indices in self._workers.values()]
        responses = self._call_workers(method, "run", calls, slow=slow, survive_errors=True)
        return [result for results in responses for result in results]

    def gather(self, method: str) -> TimeStep:
        return self.join(self._call_workers(method, "gather", [(method,)] * len(self._workers)))

    def step(self, actions: ValueNest) -> TimeStep:
        layout = self._action_layout
        leaves = layout.flatten(validate_batched_actions(layout, actions, self.size))
        calls = [
            (layout.pack([leaf[indices] for leaf in leaves]),) for indices in self._workers.values()
        ]
        return self.join(self._call_workers("step", "step", calls))

    @property
    def shard_slices(self) -> list[slice]:
        """The indices of the environments in each worker."""
        return list(self._workers.values())

    def run_in_workers[Result](self, function: Callable[[Pool, slice], Result]) -> list[Result]:
        """Runs a multi-step function in every worker, and returns the results in worker order.

        Args:
            function: Receives the worker's pool and its slice of this pool's indices. It calls
                `send_heartbeat` at each step.
        """
        return self._call_workers("step", function, [(indices,) for indices in self.shard_slices])

    def close(self) -> None:
        for worker in self._workers:
            worker.request_close(self._get_receive_timeout(worker, slow=False))
        for worker in self._workers:
            worker.close()

    def join(self, time_steps: Sequence[TimeStep]) -> TimeStep:
        """Concatenates the time steps of the shards into one batch."""
        return self._time_step_layout.pack(
            map(np.concatenate, self._time_step_layout.columns(time_steps))
        )

    def _call_workers(
        self,
        method: str,
        pool_method: str | Callable[..., object],
        calls: Sequence[tuple[object, ...]],
        *,
        slow: bool = False,
        survive_errors: bool = False,
    ) -> list[Any]:
        """Calls a method of every worker's pool, and returns the results in worker order.

        Args:
            method: The name of the operation in error messages.
            pool_method: The method's name, or a function whose first argument is the pool.
            calls: The arguments for each worker.
            slow: Whether to use the longer timeout of a multi-step call.
            survive_errors: Whether the workers stay open after an environment raises.
        """
        results, errors = [], []

        def receive_result(worker: Worker) -> None:
            try:
                results.append(self._receive(worker, method, slow))
            except (UserError, TrainingError) as error:
                if worker.closed or not survive_errors:
                    raise
                errors.append(error)  # The other responses must still be read.

        with self.close_on_error():
            for worker, arguments in zip(self._workers, calls, strict=True):
                worker.send(pool_method, *arguments)
                if self._blocking:
                    receive_result(worker)
            for worker in () if self._blocking else self._workers:
                receive_result(worker)
        if errors:
            raise errors[0]
        return results

    def _receive(self, worker: Worker, method: str, slow: bool) -> object:
        """Returns the response of `worker` to `method`. A timeout raises `TrainingError`."""
        try:
            return worker.receive(self._get_receive_timeout(worker, slow), self._workers)
        except TimeoutError:
            raise TrainingError(
                watchdog.format_timeout_message(worker.name, method, self._timeout)
            ) from None

    def _get_receive_timeout(self, worker: Worker, slow: bool) -> float | None:
        """Returns the seconds to wait, which let the watchdog of `worker` report a hang first."""
        if not self._timeout:
            return None
        indices = self._workers[worker]
        env_timeout = 10 * max(self._timeout, 10) if slow else self._timeout
        return 1.2 * env_timeout * (indices.stop - indices.start) + 2


def require_worker_memory(worker_count: int) -> None:
    """Raises a `UserError` if that many worker processes cannot fit in memory."""
    memory_limit.check_memory(
        worker_count * _WORKER_BYTES,
        f"Starting {worker_count:,} worker processes",
        "lower env_workers or the number of env_constructors",
        process_count=worker_count,
    )


class _ParentLogHandler(logging.Handler):
    """Forwards a worker's warnings to the parent process, which has the user's log handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        if not send_to_parent(record.getMessage()):  # The pipe closes before the environments.
            print(messages.escape_controls(record.getMessage()), file=sys.stderr)


def _initialize_worker(create_pool: Callable[[], Pool], seed: int | None) -> Pool:
    """Sets up a worker's logging and global generators, and returns its pool."""
    logger = logging.getLogger("tfa_ppo")
    logger.setLevel(logging.WARNING)
    logger.handlers, logger.propagate = [_ParentLogHandler(logging.WARNING)], False
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed)
    return create_pool()
