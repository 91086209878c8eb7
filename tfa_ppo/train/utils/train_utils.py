"""Creates the train step, writes staleness summaries, and waits for other processes' files."""

import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from absl import logging

from tfa_ppo._core.nests import Nest
from tfa_ppo.agents.tf_agent import LossInfo
from tfa_ppo.policies import policy_saver, py_tf_eager_policy

__all__ = [
    "create_staleness_metrics_after_train_step_fn",
    "create_train_step",
    "wait_for_file",
    "wait_for_policy",
    "wait_for_predicate",
]

_SECONDS_PER_DAY = 86400


def create_train_step() -> tf.Variable:
    """Returns an int64 counter that advances once per step, however many replicas increment it."""
    aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA
    return tf.Variable(0, trainable=False, dtype=tf.int64, aggregation=aggregation)


def create_staleness_metrics_after_train_step_fn(
    train_step: tf.Variable, train_steps_per_policy_update: int = 1
) -> Callable[[tuple[Nest, Nest], LossInfo], None]:
    """Returns an `after_train_strategy_step_fn` that writes each batch's lag behind the policy.

    Each item's priority must be the train step of the policy that collected it. A new policy is
    assumed to be published at each multiple of `train_steps_per_policy_update`.
    """
    period = train_steps_per_policy_update

    def write_staleness(experience: tuple[Nest, Nest], loss_info: LossInfo) -> None:
        latest_policy_step = tf.cast(train_step, tf.int64) // period * period
        lags = latest_policy_step - tf.cast(experience[1].priority, tf.int64)
        max_lag = tf.reduce_max(lags)
        statistics = {
            "max_train_step_delta": max_lag,
            "max_policy_update_delta": tf.truncatediv(max_lag, period),
            "num_stale_obserations": tf.math.count_nonzero(lags > 0),  # TF-Agents' spelling.
        }
        with tf.name_scope(""):  # Keeps the name of an enclosing loop out of the tags.
            for name, value in statistics.items():
                tf.summary.scalar(name=f"staleness/{name}_in_batch", data=value, step=train_step)

    return write_staleness


def wait_for_policy(
    policy_dir: str | os.PathLike[str],
    sleep_time_secs: float = 1,
    num_retries: int | None = _SECONDS_PER_DAY,
    **saved_model_policy_args: Any,
) -> py_tf_eager_policy.SavedModelPyTFEagerPolicy:
    """Loads the policy once a `PolicySaver` has written it. Waits as `wait_for_predicate` does."""
    # This package writes the graph last, and TF-Agents the specs.
    paths = [
        os.path.join(policy_dir, name)
        for name in (policy_saver.POLICY_SPECS_PBTXT, "saved_model.pb")
    ]
    _wait_while(
        lambda: any(map(_is_missing_or_empty, paths)), sleep_time_secs, num_retries, policy_dir
    )
    return py_tf_eager_policy.SavedModelPyTFEagerPolicy(policy_dir, **saved_model_policy_args)


def wait_for_file(
    file_path: str, sleep_time_secs: float = 1, num_retries: int | None = _SECONDS_PER_DAY
) -> str:
    """Returns `file_path` once it exists and is not empty. Waits as `wait_for_predicate` does."""
    _wait_while(lambda: _is_missing_or_empty(file_path), sleep_time_secs, num_retries, file_path)
    return file_path


def wait_for_predicate(
    wait_predicate_fn: Callable[[], bool],
    sleep_time_secs: float = 1,
    num_retries: int | None = _SECONDS_PER_DAY,
) -> None:
    """Sleeps while `wait_predicate_fn()` is true.

    Args:
      wait_predicate_fn: Returns whether to keep waiting.
      sleep_time_secs: The polling interval.
      num_retries: The maximum number of polls; None for no limit.

    Raises:
      TimeoutError: The predicate was true `num_retries` times.
    """
    _wait_while(
        wait_predicate_fn, sleep_time_secs, num_retries, "wait_predicate_fn to return False"
    )


def _wait_while(
    predicate: Callable[[], bool],
    interval_seconds: float,
    max_attempts: int | None,
    description: object,
) -> None:
    """Polls while `predicate()` is true. Raises `TimeoutError` after `max_attempts` polls."""
    for attempt in itertools.count() if max_attempts is None else range(max_attempts):
        if not predicate():
            return
        if attempt == 0:
            logging.info("Waiting for %s.", description)
        time.sleep(max(interval_seconds, 0))
    raise TimeoutError(
        f"Timed out waiting for {description} after {max_attempts} tries, {interval_seconds} s "
        "apart."
    )


def _is_missing_or_empty(path: str) -> bool:
    return not tf.io.gfile.exists(path) or tf.io.gfile.stat(path).length <= 0
