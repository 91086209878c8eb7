"""Implements `tfa-ppo check`: random steps, then a one-iteration run.

The run exposes checkpoint, export and resume errors in seconds instead of after hours.
"""

import contextlib
import dataclasses
import logging.handlers
import tempfile
from collections.abc import Iterator

from tfa_ppo._core import messages
from tfa_ppo._env_runtime.env_types import is_batched_env
from tfa_ppo.environments.check import Finding, check
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training import restore
from tfa_ppo.training.components import environments
from tfa_ppo.training.config import PPOConfig, preflight
from tfa_ppo.training.engine import loop
from tfa_ppo.training.engine.callback_list import CallbackList

_ROLLOUT_STEPS = 16
_EVALUATION_STEPS = 20


def check_run(config: PPOConfig, steps: int) -> Iterator[Finding]:
    """Yields the findings of `steps` random steps and, if none is an error, of a short run."""
    findings = check(
        environments.create_training_source(config),
        steps=steps,
        timeout=config.env_timeout,
        mask_splitter=environments.create_array_splitter(config),
        replay=config.resume_replay,
    )
    yield from findings
    if all(finding.severity != "error" for finding in findings):
        with _capture_warnings() as records:
            outcome = _run_smoke_test(config)
        for warning in dict.fromkeys(record.getMessage() for record in records):
            yield Finding("note", f"a run will say: {warning}")
        yield outcome


@contextlib.contextmanager
def _capture_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collects the library's warnings, which the resumed run would otherwise print again."""
    logger, buffering_handler = (
        logging.getLogger("tfa_ppo"),
        logging.handlers.BufferingHandler(1000),
    )
    buffering_handler.setLevel(logging.WARNING)
    original_handlers, logger.handlers = logger.handlers, [buffering_handler]
    try:
        yield buffering_handler.buffer
    finally:
        logger.handlers = original_handlers


def _run_smoke_test(config: PPOConfig) -> Finding:
    """Trains, saves, exports, resumes and evaluates with `config`, in a temporary directory."""
    stage = "training, saving or exporting"
    with tempfile.TemporaryDirectory(prefix="tfa_ppo_check_") as run_directory:
        try:
            preflight.check_prerequisites(config)  # The smoke test omits these settings.
            CallbackList(config)  # Constructed but not called, since they may report to a tracker.
            smoke_test_config = _create_smoke_test_config(config, run_directory)
            first_run = loop.train(smoke_test_config, verbose=False)
            stage = "resuming"
            loop.train(
                dataclasses.replace(smoke_test_config, total_steps=first_run.step + 1),
                verbose=False,
            )
            stage = "evaluating"
            _evaluate_stored_run(config, run_directory)
        except (UserError, TrainingError) as error:
            return Finding("error", f"a one-iteration run failed in {stage}: {error}")
        except Exception as error:  # The user's own networks may raise anything.
            return Finding(
                "error",
                f"a one-iteration run failed in {stage}: "
                f"{messages.format_error_with_location(error)}",
            )
    return Finding("note", "a one-iteration run trained, saved, exported and resumed")


def _create_smoke_test_config(config: PPOConfig, run_directory: str) -> PPOConfig:
    """Returns `config` reduced to one short iteration in one process."""
    return dataclasses.replace(
        config,
        root_dir=run_directory,
        total_steps=1,
        num_envs=min(config.num_envs, 2),
        rollout_steps=max(_ROLLOUT_STEPS, config.sequence_length),
        epochs=1,
        pretrain_epochs=1 if config.pretrain_from else None,
        batch_size=None,
        eval_every=0,
        callbacks=(),
        stop_at_return=None,
        stop_patience=None,
        workers=1,
        devices=1,
    )


def _evaluate_stored_run(config: PPOConfig, run_directory: str) -> None:
    """Evaluates the stored run for a few steps, since a full episode may never end."""
    with contextlib.closing(environments.create_evaluation_source(config, config.seed)) as source:
        if source.backend == "gymnasium" and is_batched_env(source.factory.get_first_env()):
            return  # A vector environment does not support max_episode_steps.
    run = restore.load_run(run_directory, max_episode_steps=_EVALUATION_STEPS)
    run.config = PPOConfig.from_dict(run.config._to_json())  # The caller passed these names.
    run.evaluate(1)
