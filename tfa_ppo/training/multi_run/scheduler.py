"""Trains several runs concurrently, one process per run, within the available CPU cores."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from tfa_ppo._core import memory_limit, messages
from tfa_ppo._multiprocessing import worker_process
from tfa_ppo.errors import TrainingError
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.engine import loop
from tfa_ppo.training.reporting import progress
from tfa_ppo.training.restore import Run
from tfa_ppo.training.run_directory.directory import DEFAULT_OVERWRITE_OPTIONS, OverwriteOptions
from tfa_ppo.training.run_directory.metrics_log import MetricsRow
from tfa_ppo.training.runtime import process
from tfa_ppo.training.runtime.stop_signals import StopSignals

_TRAINING_PROCESS_BYTES, _ENV_WORKER_BYTES = 400_000_000, 30_000_000  # Low estimates.
_MEMORY_HEADROOM_FACTOR = 2  # Leaves room for each run's rollouts and networks.


@dataclasses.dataclass(frozen=True)
class Job:
    """One run.

    Attributes:
        name: The label in progress output and error messages.
        compute_result: Turns the trained run into a result, in the run's process.
        on_result: Receives that result, in this process. A run that a signal stops has none.
        on_error: Receives the error that ended the run, in this process.
        should_continue: Receives each metrics row, in the run's process; False stops the run.
        verbosity: "progress" includes warnings, but no other log messages.
        overwrite_options: Whether an existing run in the directory may be overwritten or changed.
    """

    name: str
    config: PPOConfig
    compute_result: Callable[[Run], object]
    on_result: Callable[[Any], object]
    on_error: Callable[[Exception], object]
    should_continue: Callable[[MetricsRow], bool] | None = None
    verbosity: Literal["everything", "progress", "nothing"] = "everything"
    overwrite_options: OverwriteOptions = DEFAULT_OVERWRITE_OPTIONS


class _LogMessage(NamedTuple):
    text: str
    is_warning: bool = False


class _Result(NamedTuple):
    """A worker's last message."""

    value: object


def choose_parallel_count(config: PPOConfig, job_count: int, requested_count: int = 0) -> int:
    """Returns how many of `job_count` runs like `config` train at a time.

    With `requested_count=0`, that is as many as the cores and the memory allow. Raises a
    `UserError` if the processes cannot fit in memory.
    """
    # With "auto", a run takes no more than the share of the cores that it is given.
    env_workers = 0 if config.env_workers == "auto" else min(config.env_workers, config.num_envs)
    cores_per_run = max(config.threads, env_workers, 1) * config.workers
    bytes_per_run = (_TRAINING_PROCESS_BYTES + env_workers * _ENV_WORKER_BYTES) * config.workers
    available_count = min(
        process.get_core_count() // cores_per_run,
        memory_limit.get_memory_limit() // (bytes_per_run * _MEMORY_HEADROOM_FACTOR),
    )
    count = max(1, min(requested_count or available_count, job_count))
    memory_limit.check_memory(
        count * bytes_per_run,
        f"Training {count:,} runs at a time" if count > 1 else "Starting the processes",
        f"lower parallel={requested_count}" if count > 1 else "lower workers or env_workers",
        process_count=count * config.workers * (1 + env_workers),
    )
    return count


def format_failure(error: Exception) -> str:
    """Formats `error` as one sentence."""
    return messages.format_error_message(error).rstrip(".") + "."


class JobScheduler:
    """Runs jobs in worker processes, and shows what the workers report.

    Args:
        parallel_count: The maximum number of concurrent jobs.
        display: Displays the progress, unless it is None.
        save_if_orphaned: Whether the workers save before exiting if this process is killed.
            Otherwise they exit immediately, which unlocks their directories.

    Attributes:
        signals: Records the stop signal that ended `run` early, if one did.
        stop_errors: By job name, why a run failed while it was being stopped and saved.
    """

    def __init__(
        self,
        parallel_count: int,
        display: progress.ProgressDisplay | None,
        save_if_orphaned: bool = True,
    ) -> None:
        self.signals = StopSignals()
        self.stop_errors: dict[str, str] = {}
        self._parallel_count, self._display, self._save_if_orphaned = (
            parallel_count,
            display,
            save_if_orphaned,
        )
        self._running: dict[worker_process.Worker, Job] = {}
        self._results: dict[str, object] = {}
        self._fatal_error: Exception | None = None

    @property
    def is_stopping(self) -> bool:
        return bool(self.signals.received or self._fatal_error)

    def log_message(self, text: str) -> None:
        if self._display:
            self._display.log_message(text)

    def report_outcome(self, name: str, outcome: str) -> None:
        """Replaces the progress bar of the job `name` with a line that reports `outcome`."""
        if self._display:
            self._display.remove(name)
        self.log_message(f"{name} {outcome}")

    def run(self, next_job: Callable[[], Job | None]) -> None:
        """Runs jobs from `next_job`, which is called again whenever a job has ended.

        If a job's `on_result` or `on_error` raises, the other runs are saved and stopped first.
        """
        with self.signals, contextlib.ExitStack() as cleanup:
            if self._display:
                cleanup.callback(self._display.close)
            cleanup.callback(self._kill_all)
            self.signals.defer(lambda: self.log_message(loop.STOP_MESSAGE))
            self._start_jobs(next_job)
            while self._running:
                if self.is_stopping:
                    for worker in self._running:
                        worker.request_stop()  # Repeated, since a starting worker ignores it.
                for worker in worker_process.wait_for_workers(list(self._running), 0.2):
                    try:
                        self._handle_job_exit(worker)
                        self._start_jobs(next_job)
                    except Exception as error:
                        self._fatal_error = self._fatal_error or error
        if self._fatal_error:
            raise self._fatal_error

    def _start_jobs(self, next_job: Callable[[], Job | None]) -> None:
        """Spawns a worker per job from `next_job`, up to the parallel limit, unless stopping."""
        while (
            len(self._running) < self._parallel_count
            and not self.is_stopping
            and (job := next_job())
        ):
            worker = worker_process.Worker(
                functools.partial(
                    _run_job,
                    job.config,
                    job.should_continue,
                    job.compute_result,
                    job.overwrite_options,
                ),
                job.name,
                on_message=functools.partial(self._handle_message, job),
                dies_with_parent=not self._save_if_orphaned,
            )
            self._running[worker] = job

    def _handle_message(self, job: Job, message: _LogMessage | MetricsRow | _Result) -> None:
        """Stores a result of `job`, or shows its message or progress, as its verbosity allows."""
        if isinstance(message, _Result):
            self._results[job.name] = message.value
        elif isinstance(message, _LogMessage):
            if job.verbosity == "everything" or (
                job.verbosity == "progress" and message.is_warning
            ):
                self.log_message(f"{job.name}: {message.text}")
        elif self._display and job.verbosity != "nothing":
            self._display.update(message, job.config.total_steps, job.name)

    def _handle_job_exit(self, worker: worker_process.Worker) -> None:
        """Closes the finished `worker`, and calls its job's `on_result` or `on_error`.

        While the scheduler is stopping, an error goes to `stop_errors` instead, unless a fatal
        error caused the stop.
        """
        job, error = self._running.pop(worker), None
        with contextlib.closing(worker):
            try:
                worker.receive()
            except Exception as worker_error:
                error = worker_error
        if job.name in self._results:
            job.on_result(self._results.pop(job.name))
        elif not self.is_stopping:
            job.on_error(error or TrainingError("it was stopped"))
        elif error and not self._fatal_error:
            self.stop_errors[job.name] = format_failure(error)
            self.log_message(f"{job.name} failed while stopping: {format_failure(error)}")

    def _kill_all(self) -> None:
        while self._running:
            self._running.popitem()[0].kill()


class _ParentReporter(logging.Handler):
    """A worker's `progress.Reporter` and log handler, which forwards to the parent process."""

    has_parent = True

    def log_message(self, text: str) -> None:
        if text != loop.STOP_MESSAGE:  # The parent logs it, and a signal may interrupt a send.
            self.has_parent = worker_process.send_to_parent(_LogMessage(text))

    def update(self, row: Mapping[str, object], total: int) -> None:
        self.has_parent = worker_process.send_to_parent(row)

    def emit(self, record: logging.LogRecord) -> None:
        self.has_parent = worker_process.send_to_parent(
            _LogMessage(f"warning: {record.getMessage()}", True)
        )


@contextlib.contextmanager
def _suppress_stop_exception(signals: StopSignals) -> Iterator[None]:
    """Suppresses a `SystemExit` or `KeyboardInterrupt` if `signals` has received a signal.

    A signal raises only where there is nothing to save, so the worker has not failed.
    """
    try:
        yield
    except SystemExit, KeyboardInterrupt:
        if not signals.received:
            raise


def _run_job(
    config: PPOConfig,
    should_continue: Callable[[MetricsRow], bool] | None,
    compute_result: Callable[[Run], object],
    overwrite_options: OverwriteOptions,
) -> None:
    """Trains `config` in a worker, and sends the parent `compute_result(run)` as a `_Result`.

    It sends no result if a signal interrupts the run or the parent has exited.
    """
    reporter, signals = _ParentReporter(), StopSignals()
    process.silence_tensorflow_import()
    with process.redirect_library_log(reporter), _suppress_stop_exception(signals):
        # If the parent is killed, the callback makes this worker save and stop.
        run = loop.run(
            config,
            lambda row: reporter.has_parent and (should_continue is None or should_continue(row)),
            signals=signals,
            display=reporter,
            create_trainer=loop.create_trainer_for_process,
            overwrite_options=overwrite_options,
        )
        if run.stop_reason:
            reporter.log_message(f"Stopped at step {run.step:,}: {run.stop_reason.rstrip('.')}.")
        if (run.finished or run.stop_reason or not signals.received) and reporter.has_parent:
            # The run is saved, so a signal may end this at once.
            with StopSignals() as late_signals, _suppress_stop_exception(late_signals):
                process.load_tensorflow()
                worker_process.send_to_parent(_Result(compute_result(run)))
