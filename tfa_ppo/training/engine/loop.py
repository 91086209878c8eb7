"""The training loop: open the run, iterate until it is done or stopped, then save and export."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfa_ppo.errors import UserError
from tfa_ppo.training import restore
from tfa_ppo.training.callbacks import Callback
from tfa_ppo.training.components.trainer_protocol import Trainable
from tfa_ppo.training.config import PPOConfig, preflight, settings
from tfa_ppo.training.distributed import cluster_spec
from tfa_ppo.training.engine.callback_list import CallbackList
from tfa_ppo.training.engine.supervisor import Supervisor
from tfa_ppo.training.reporting import progress
from tfa_ppo.training.run_directory.directory import (
    DEFAULT_OVERWRITE_OPTIONS,
    OverwriteOptions,
    RunDirectory,
    RunStorage,
    format_change,
)
from tfa_ppo.training.runtime import process
from tfa_ppo.training.runtime.stop_signals import StopSignals
from tfa_ppo.training.warm_start import sources

MetricsCallback = Callable[[dict[str, Any]], object]

_LOG = logging.getLogger(__name__)
STOP_MESSAGE = "Stopping after this iteration, to save and export. Ctrl-C again quits at once."


def train(
    config: PPOConfig,
    callback: MetricsCallback | None = None,
    *,
    verbose: bool = True,
    callbacks: Sequence[object] = (),
    overwrite: bool = False,
    allow_changes: bool = False,
) -> restore.Run:
    """Trains until `config.total_steps`, continuing the run in `config.root_dir` if there is one.

    Ctrl-C and SIGTERM save and export first, then raise KeyboardInterrupt and SystemExit; so does
    an exception of a callback. The exception's attribute `run` holds the run so far.
    With several workers, only the chief calls callbacks and writes.

    A setting without an importable name is stored as a fingerprint, and a resume with a different
    object requires `allow_changes`. Callbacks are not compared. Other objects are compared by:

    - `functools.partial`: its function and arguments.
    - Function: its bytecode, defaults, and the globals and closure variables that it reads (of
      `options.g`, only that member).
    - Class: its name, bases, methods and attributes.
    - Instance: its class and attributes; for a Keras model, the layers' public attributes but no
      weights.
    - Absolute path: the whole path, or its last component if it moved with the working directory.
    - Importable class or function: its name.

    The comparison ignores values that change during training, timestamps of the last 24 hours (also
    inside strings), bytecode of another Python version, and the contents of files, tensors and
    extension types. It samples containers of over 10,000 items and arrays of over 16 million
    elements. Strings are stored as digests.

    Args:
        config: The settings. Without a `root_dir`, nothing is written.
        callback: Called with each iteration's metrics. Returning False stops the run, which is
            saved and can be continued.
        verbose: Whether to show progress on stderr.
        callbacks: `Callback`s, which follow those in `config.callbacks`.
        overwrite: Whether a run in `root_dir` is replaced, and not continued. It is removed once
            the first iteration has succeeded, or a callback has read `trainer.folder`. A directory
            that holds no run is never modified.
        allow_changes: Whether the run may resume with another learning rate, entropy weight,
            `env_kwargs` or similar. The run directory records the step of the change.
    """
    require_config(config, "train")
    is_class = isinstance(callback, type) and issubclass(callback, Callback)
    if callback is not None and (is_class or not callable(callback)):
        raise UserError(
            f"callback must be a function of an iteration's metrics, not {callback!r}; "
            "a tfa_ppo.Callback goes in callbacks=[...]."
        )
    extra_callbacks = settings.convert("callbacks", callbacks)
    config = dataclasses.replace(config, callbacks=config.callbacks + extra_callbacks)
    signals = StopSignals()
    display, overwrite_options = (
        progress.ProgressDisplay() if verbose else None,
        OverwriteOptions(overwrite, allow_changes),
    )
    result = run(
        config, callback, display=display, signals=signals, overwrite_options=overwrite_options
    )
    with _attach_run_to_exception(lambda: result):
        signals.raise_received()
    return result


def require_config(config: object, function_name: str) -> None:
    """Raises a `UserError` that names `function_name` unless `config` is a `PPOConfig`."""
    if not isinstance(config, PPOConfig):
        raise UserError(
            f"{function_name} takes a PPOConfig, such as PPOConfig(env=...), not {config!r}."
        )


def run(
    config: PPOConfig,
    callback: MetricsCallback | None = None,
    *,
    signals: StopSignals,
    display: progress.Reporter | None = None,
    create_trainer: Callable[[PPOConfig], Trainable] | None = None,
    overwrite_options: OverwriteOptions = DEFAULT_OVERWRITE_OPTIONS,
) -> restore.Run:
    """Implements `train`, with replaceable components.

    Args:
        config: The run's settings.
        callback: Called with each iteration's metrics. Returning False stops the run.
        signals: Defers stop signals. One that arrives is left in `signals.received`.
        display: Shows the progress, unless it is None.
        create_trainer: Replaces the default trainer factory. A distributed run ignores it.
        overwrite_options: What may be done to an existing run in `config.root_dir`.
    """
    if config.env is None:
        raise UserError("No environment was given. Name one, such as --env=CartPole-v1.")
    preflight.validate_config(config, 1 if cluster_spec.read_tf_config() else config.workers)
    workers = cluster_spec.resolve_cluster_spec(config)
    process.limit_threads(cluster_spec.get_thread_count(config))
    config = sources.detach_source(config)
    storage = RunDirectory(config.root_dir, overwrite_options) if config.root_dir else RunStorage()
    log_message = display.log_message if display else lambda text: None
    with signals, contextlib.ExitStack() as cleanup:
        if workers:
            from tfa_ppo.training.engine import coordinator

            config = dataclasses.replace(config, workers=workers.size)
            if workers.rank:
                log_message(f"This is {workers.name(workers.rank)}; the chief shows the progress.")
                return coordinator.Follower(config, workers, signals).run()
            chief = cleanup.enter_context(coordinator.Chief(config, workers, signals))
            create_trainer = chief.create_trainer
        cleanup.callback(storage.close)
        config, checkpoint = storage.open(config)
        if checkpoint and config.total_steps <= checkpoint["step"] == storage.exported_step:
            log_message(
                f"This run finished at step {checkpoint['step']:,}; raise --total_steps to extend."
            )
            finished = restore.load_run(str(config.root_dir))
            if storage.changed_settings:
                _LOG.warning("No step is left to train, so the run keeps its settings.")
                return finished
            return dataclasses.replace(finished, config=sources.apply_source_settings(None, config))
        callbacks = CallbackList(config)
        if checkpoint and "global_random" not in checkpoint:
            raise UserError(
                f"{config.root_dir} holds policies but no training to continue; start another "
                f"--root_dir with --init_from={config.root_dir}."
            )
        warm_start_source = sources.load(config) if config.init_from and not checkpoint else None
        config = sources.apply_source_settings(warm_start_source, config)
        trainer = (create_trainer or _create_trainer)(config)
        cleanup.callback(trainer.close)
        supervisor = Supervisor(trainer, storage, signals, callbacks)
        if checkpoint:
            log_message(f"Continuing from step {checkpoint['step']:,}.")
            for change in storage.changes[len(storage.changes) - len(storage.changed_settings) :]:
                log_message(format_change(change))
            supervisor.resume(checkpoint)
        elif warm_start_source:
            warm_start_source.assign_weights(trainer)
            log_message(f"Starting from the policy of {warm_start_source.name}.")
        initial_metrics: dict[str, float] = {}
        if config.pretrain_from and not checkpoint:
            from tfa_ppo.training.warm_start import pretraining  # It imports TensorFlow.

            initial_metrics = pretraining.pretrain(trainer, log_message)
        if trainer.step < config.total_steps:
            log_message(
                f"Training to step {config.total_steps:,}; the first iteration also compiles."
            )
        for warning in progress.format_reward_notices(trainer.describe()):
            log_message(warning)
        if display:
            cleanup.callback(display.close)
        signals.defer(lambda: log_message(STOP_MESSAGE))
        with _attach_run_to_exception(supervisor.create_run):
            supervisor.start(initial_metrics)
            while supervisor.is_running:
                if (row := supervisor.run_iteration()) is None:
                    continue
                if display:
                    display.update(row, config.total_steps)
                with supervisor.finish_on_error():
                    callback_result = callback(dict(row)) if callback else None
                if callback_result is False or callback_result is np.False_:
                    break
            supervisor.finish()
        return supervisor.create_run()


@contextlib.contextmanager
def _attach_run_to_exception(get_run: Callable[[], restore.Run]) -> Iterator[None]:
    """Sets `run` on an exception from the `with` body, since a run in memory is otherwise lost."""
    try:
        yield
    except BaseException as error:
        partial_run = get_run()
        if (
            partial_run.step
            and vars(error).setdefault("run", partial_run) is partial_run
            and not partial_run.root_dir
        ):
            error.add_note(
                "The run so far is this exception's attribute `run`: at a prompt, "
                "`run = sys.last_value.run`."
            )
        raise


def _create_trainer(config: PPOConfig) -> Trainable:
    # This imports TensorFlow, which a finished run does not need.
    from tfa_ppo.training.engine import trainer_factory

    return trainer_factory.create_trainer(config)


def create_trainer_for_process(config: PPOConfig) -> Trainable:
    """Creates the trainer of a dedicated process: loads TensorFlow quietly and may set threads."""
    process.load_tensorflow("tfa_ppo.training.engine.trainer_factory")
    from tfa_ppo.training.engine import trainer_factory

    return trainer_factory.create_trainer(config, owns_process=True)
