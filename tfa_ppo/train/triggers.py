"""Triggers that a `Learner` calls at intervals of the train step."""

import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import Nest
from tfa_ppo._optimization import strategies
from tfa_ppo.agents.tf_agent import TFAgent
from tfa_ppo.metrics.py_metric import PyMetric
from tfa_ppo.policies import async_policy_saver, greedy_policy, policy_saver
from tfa_ppo.reverb import Client
from tfa_ppo.train import interval_trigger, learner, step_per_second_tracker

__all__ = [
    "ENV_STEP_METADATA_KEY",
    "PolicySavedModelTrigger",
    "ReverbCheckpointTrigger",
    "StepPerSecondLogTrigger",
]

ENV_STEP_METADATA_KEY = "env_step"


class PolicySavedModelTrigger(interval_trigger.IntervalTrigger):
    """Saves an agent's policies once, and then a checkpoint of their weights at each interval.

    The models are `policy`, `collect_policy` and `greedy_policy`; an existing one is kept. A loaded
    model reads `checkpoints/policy_checkpoint_<step>` through `update_from_checkpoint`.

    Args:
        saved_model_dir: The directory of the models and the checkpoints.
        agent: The agent whose policies are saved.
        train_step: Saved with them, and names each checkpoint.
        interval: The minimum train steps between checkpoints.
        async_saving: Whether another thread writes a copy of the weights.
        metadata_metrics: By name, the metrics whose results are saved as the models' metadata.
        start: The train step that the first interval is measured from.
        extra_concrete_functions: Pairs of a name and a traced function to save in each model.
        batch_size: As for `PolicySaver`.
        use_nest_path_signatures: As for `PolicySaver`.
        save_greedy_policy: Set it to False for distributions that have no mode.
        save_collect_policy: Whether `collect_policy` is saved.
        input_fn_and_spec: As for `PolicySaver`.
    """

    def __init__(
        self,
        saved_model_dir: str | os.PathLike[str],
        agent: TFAgent,
        train_step: tf.Variable,
        interval: int,
        async_saving: bool = False,
        metadata_metrics: Mapping[str, PyMetric] | None = None,
        start: int = 0,
        extra_concrete_functions: Sequence[tuple[str, Callable[..., Nest]]] | None = None,
        batch_size: int | None = None,
        use_nest_path_signatures: bool = True,
        save_greedy_policy: bool = True,
        save_collect_policy: bool = True,
        input_fn_and_spec: tuple[Callable[[Nest], Nest], Nest] | None = None,
    ) -> None:
        if async_saving and metadata_metrics:
            raise NotImplementedError(
                "async_saving cannot save metadata_metrics; omit one of them."
            )
        super().__init__(interval, self._save_checkpoint, start)
        self._agent, self._train_step = agent, train_step
        is_mirrored = isinstance(train_step, tf.distribute.DistributedValues)
        strategy = train_step.distribute_strategy if is_mirrored else None
        self._output_directory = strategies.get_worker_directory(strategy, saved_model_dir)
        self._metrics = dict(metadata_metrics or {})

        is_greedy = isinstance(agent.policy, greedy_policy.GreedyPolicy)
        raw_policy = agent.policy.wrapped_policy if is_greedy else agent.policy
        policies = {learner.RAW_POLICY_SAVED_MODEL_DIR: raw_policy}
        if save_collect_policy:
            policies[learner.COLLECT_POLICY_SAVED_MODEL_DIR] = agent.collect_policy
        if save_greedy_policy:
            greedy = agent.policy if is_greedy else greedy_policy.GreedyPolicy(raw_policy)
            policies[learner.GREEDY_POLICY_SAVED_MODEL_DIR] = greedy

        savers = {}
        with private_api.suspend_strategy():
            self._metadata = {
                name: tf.Variable(np.zeros_like(metric.result()), trainable=False)
                for name, metric in self._metrics.items()
            }
            for name, policy in policies.items():
                savers[name] = saver = policy_saver.PolicySaver(
                    policy,
                    batch_size,
                    use_nest_path_signatures,
                    train_step=train_step,
                    input_fn_and_spec=input_fn_and_spec,
                    metadata=self._metadata,
                )
                for function_name, function in extra_concrete_functions or ():
                    saver.register_concrete_function(function_name, function)
                if not tf.saved_model.contains_saved_model(
                    path := os.path.join(self._output_directory, name)
                ):
                    saver.save(path)
        saver = savers[learner.RAW_POLICY_SAVED_MODEL_DIR]
        self._saver = async_policy_saver.AsyncPolicySaver(saver) if async_saving else saver

    def _save_checkpoint(self) -> None:
        """Post-processes the policy, updates the metadata, and saves a policy checkpoint."""
        self._agent.post_process_policy()
        for name, metric in self._metrics.items():
            self._metadata[name].assign(metric.result())
        name = f"policy_checkpoint_{self._train_step.numpy():010d}"
        self._saver.save_checkpoint(
            os.path.join(self._output_directory, learner.POLICY_CHECKPOINT_DIR, name)
        )


class StepPerSecondLogTrigger(interval_trigger.IntervalTrigger):
    """Writes the train steps per second as a summary, and with `log_to_terminal` logs them."""

    def __init__(
        self, train_step: tf.Variable, interval: int, log_to_terminal: bool = True
    ) -> None:
        super().__init__(interval, self._report_step_rate)
        self._tracker = step_per_second_tracker.StepPerSecondTracker(train_step)
        self._log_to_terminal = log_to_terminal

    def set_start(self, start: int) -> None:
        """Also restarts the clock, so that restored steps do not count as taken."""
        super().set_start(start)
        self._tracker.restart()

    def _report_step_rate(self) -> None:
        """Writes the steps per second as a summary, optionally logs it, and restarts the clock."""
        rate, step = self._tracker.steps_per_second(), self._tracker.step.numpy()
        self._tracker.restart()
        if self._log_to_terminal:
            logging.info("Step: %d, %.3f steps/sec", step, rate)
        with tf.summary.record_if(True):
            tf.summary.scalar("RunTime/train_steps_per_sec", rate, int(step))


class ReverbCheckpointTrigger(interval_trigger.IntervalTrigger):
    """Requests a checkpoint of the tables of the server of `reverb_client` at each interval."""

    def __init__(self, train_step: tf.Variable, interval: int, reverb_client: Client) -> None:
        def save_tables() -> None:
            path = reverb_client.checkpoint()
            logging.info("Saved Reverb's tables at step %d to %s", train_step.numpy(), path)

        super().__init__(interval, save_tables)
