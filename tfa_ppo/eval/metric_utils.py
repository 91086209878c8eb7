"""Computes metrics over a number of episodes of a policy."""

import collections
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import Nest
from tfa_ppo._numpy_inference.protocols import Environment, Policy
from tfa_ppo._rollout import evaluation, tensor_conversion
from tfa_ppo._rollout.observer_dispatch import BlockBuilder, Observers
from tfa_ppo.metrics._step_metric import Metric
from tfa_ppo.metrics._step_metric import log_metrics as log_metrics
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing import types
from tfa_ppo.utils import common, nest_utils

__all__ = ["MetricsGroup", "compute", "compute_summaries", "eager_compute", "log_metrics"]


class MetricsGroup(tf.Module):
    """Several metrics as one object for a checkpoint."""

    def __init__(self, metrics: Sequence[Metric], name: str | None = None) -> None:
        super().__init__(name)
        self.metrics = metrics

    def results(self) -> dict[str, Nest]:
        """Returns the result of each metric by its name."""
        return _get_results(self.metrics)


def compute(
    metrics: Sequence[Metric], environment: Environment, policy: Policy, num_episodes: int = 1
) -> dict[str, Nest]:
    """Resets `metrics`, updates them with exactly `num_episodes` episodes and returns the results.

    Args:
        metrics: Python or TensorFlow step metrics.
        environment: A Python or TensorFlow environment. Each environment of a batch has a fixed
            quota of episodes, after which the metrics receive its rows as boundary rows.
        policy: A Python or TensorFlow policy.
        num_episodes: The total number of episodes.
    """
    return _compute_metrics(metrics, environment, policy, num_episodes, eager=False)


def compute_summaries(
    metrics: Sequence[Metric],
    environment: Environment,
    policy: Policy,
    num_episodes: int = 1,
    global_step: types.Int | None = None,
    tf_summaries: bool = True,
    log: bool = False,
    callback: Callable[[dict[str, Nest], types.Int | None], None] | None = None,
) -> dict[str, Nest]:
    """Calls `compute`, reports the results and returns them.

    Args:
        metrics: As in `compute`.
        environment: As in `compute`.
        policy: As in `compute`.
        num_episodes: The total number of episodes.
        global_step: The step at which the results are reported.
        tf_summaries: Whether to write the results to the default summary writer.
        log: Whether to log the results.
        callback: Called with the results and `global_step`.
    """
    results = compute(metrics, environment, policy, num_episodes)
    if tf_summaries:
        for metric in metrics:
            metric.tf_summaries(global_step)
    if log:
        log_metrics(metrics, prefix=f"Step {global_step}:")
    if callback:
        callback(results, global_step)
    return results


def eager_compute(
    metrics: Sequence[Metric],
    environment: Environment,
    policy: Policy,
    num_episodes: int = 1,
    train_step: types.Int | None = None,
    summary_writer: tf.summary.SummaryWriter | None = None,
    summary_prefix: str = "",
    use_function: bool = True,
) -> dict[str, Nest]:
    """Computes `metrics` like `compute`, writes the results as summaries and returns them.

    Args:
        metrics: As in `compute`.
        environment: As in `compute`.
        policy: As in `compute`.
        num_episodes: The total number of episodes.
        train_step: The step of the summaries. If None, none are written.
        summary_writer: Receives the summaries. If None, none are written.
        summary_prefix: The name scope of the summaries.
        use_function: If False, the policy runs eagerly, for debugging.
    """
    results = _compute_metrics(metrics, environment, policy, num_episodes, eager=not use_function)
    if train_step is not None and summary_writer is not None:
        with summary_writer.as_default():
            for name, result in results.items():
                write = tf.summary.histogram if np.ndim(result) else tf.summary.scalar
                write(common.join_scope(summary_prefix, name), result, train_step)
    return results


def _compute_metrics(
    metrics: Sequence[Metric],
    environment: Environment,
    policy: Policy,
    num_episodes: int,
    *,
    eager: bool,
) -> dict[str, Nest]:
    """Implements `compute`. With `eager`, the policy runs without tracing."""
    for metric in metrics:
        metric.reset()
    observers = Observers.partition(metrics)
    block_builder = BlockBuilder(observers.blocks)
    is_tensor_env = tensor_conversion.is_tensor_spec(environment.time_step_spec())

    def update_metrics(time_step: TimeStep, action: PolicyStep, next_time_step: TimeStep) -> None:
        if observers.blocks:
            block_builder.add(time_step, action, next_time_step)
        if observers.rows:  # Row observers receive rows in the environment's own format.
            step = (time_step, action._replace(state=()), next_time_step)
            if not environment.batched:
                step = nest_utils.unbatch_nested_array(step)
            elif is_tensor_env:
                step = tensor_conversion.as_tensors(step)
            observers.notify_row_observers(*step)

    evaluation.run_episodes(environment, policy, num_episodes, update_metrics, eager=eager)
    block_builder.flush()
    return _get_results(metrics)


def _get_results(metrics: Sequence[Metric]) -> dict[str, Nest]:
    """Returns the result of each metric by its name."""
    return collections.OrderedDict((metric.name, metric.result()) for metric in metrics)
