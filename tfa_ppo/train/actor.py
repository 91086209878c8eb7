"""Runs a policy in a Python environment in resumable runs, and reports its metrics."""

import os
import posixpath
from collections.abc import Callable, Sequence

import tensorflow as tf
from absl import logging

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._numpy_inference.protocols import Environment, Observer, Policy, TransitionObserver
from tfa_ppo.drivers.py_driver import PyDriver
from tfa_ppo.environments.tf_environment import TFEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.metrics import py_metrics
from tfa_ppo.metrics.py_metric import PyMetric
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.trajectories.time_step import TimeStep

__all__ = ["Actor", "collect_metrics", "eval_metrics"]


class Actor:
    """A `PyDriver` that keeps its time step and policy state between runs, and reports metrics.

    Args:
        env: A Python environment. It is reset here.
        policy: A Python policy, such as `PyTFEagerPolicy(agent.collect_policy)`.
        train_step: The variable that summaries are plotted against.
        steps_per_run: A run ends after this many steps, excluding boundary rows.
        episodes_per_run: A run ends after this many episodes. Set at least one of the two.
        observers: Each is called with every `Trajectory` row.
        transition_observers: Each is called with `(time_step, policy_step, next_time_step)`.
        info_observers: Each is called with the environment's info after every step.
        metrics: Observers whose results are scalars.
        reference_metrics: Additional x-axes for `metrics`. They are not updated unless
            they are also among the observers or metrics.
        image_metrics: Observers whose results are batches of images.
        summary_dir: The summary directory. None disables summaries.
        summary_interval: The train steps between summaries; 0 disables them.
        end_episode_on_boundary: Whether an episode ends with its boundary row, or before it.
        name: A component of each summary's tag.
    """

    def __init__(
        self,
        env: Environment,
        policy: Policy,
        train_step: tf.Variable,
        steps_per_run: int | None = None,
        episodes_per_run: int | None = None,
        observers: Sequence[Observer] | None = None,
        transition_observers: Sequence[TransitionObserver] | None = None,
        info_observers: Sequence[Callable[[Nest], object]] | None = None,
        metrics: Sequence[PyMetric] | None = None,
        reference_metrics: Sequence[PyMetric] | None = None,
        image_metrics: Sequence[PyMetric] | None = None,
        summary_dir: str | os.PathLike[str] | None = None,
        summary_interval: int = 1000,
        end_episode_on_boundary: bool = True,
        name: str = "",
    ) -> None:
        if isinstance(env, TFEnvironment) or not hasattr(env, "time_step_spec"):
            raise UserError(
                f"Actor got a {type(env).__name__} as env; pass a PyEnvironment, such as "
                "suite_gym.load returns."
            )
        if isinstance(policy, TFPolicy):
            raise UserError(
                f"Actor got a {type(policy).__name__} as policy; wrap it in a PyTFEagerPolicy."
            )
        if not ((steps_per_run or 0) >= 1 or (episodes_per_run or 0) >= 1):
            raise UserError(
                f"steps_per_run is {steps_per_run} and episodes_per_run is {episodes_per_run}; "
                "set at least one of them to 1 or more."
            )
        self._env, self._policy, self._train_step, self._name = env, policy, train_step, name
        self._metrics = list(metrics or ())
        self._image_metrics = list(image_metrics or ())
        self._reference_metrics = list(reference_metrics or ())
        # An observer that is listed twice is still called once per row.
        all_observers: list[Observer] = [*(observers or ()), *self._metrics, *self._image_metrics]
        self._observers = list(dict.fromkeys(all_observers))
        self._driver = PyDriver(
            env,
            policy,
            self._observers,
            list(transition_observers or ()),
            list(info_observers or ()),
            steps_per_run,
            episodes_per_run,
            end_episode_on_boundary,
        )
        self._summary_writer = (
            tf.summary.create_file_writer(os.fspath(summary_dir))
            if summary_dir
            else tf.summary.create_noop_writer()
        )
        self._summary_interval = summary_interval if summary_dir else 0
        self._next_summary_step = 0
        self._time_step: TimeStep
        self._policy_state: ValueNest
        self.reset()

    @property
    def metrics(self) -> list[PyMetric]:
        return self._metrics

    @property
    def image_metrics(self) -> list[PyMetric]:
        return self._image_metrics

    @property
    def summary_writer(self) -> tf.summary.SummaryWriter:
        return self._summary_writer

    @property
    def train_step(self) -> tf.Variable:
        return self._train_step

    @property
    def policy(self) -> Policy:
        return self._policy

    def run(self) -> None:
        """Continues from where the last run stopped, and writes summaries if they are due."""
        self._time_step, self._policy_state = self._driver.run(self._time_step, self._policy_state)
        if (
            self._summary_interval > 0
            and (step := self._read_train_step()) >= self._next_summary_step
        ):
            self.write_metric_summaries()
            self._next_summary_step = step + self._summary_interval

    def run_and_log(self) -> None:
        """Calls `run`, and then `log_metrics`."""
        self.run()
        self.log_metrics()

    def write_metric_summaries(self) -> None:
        """Writes each metric against the train step, and against each reference metric."""
        step, name = self._read_train_step(), self._name
        with self._summary_writer.as_default(), tf.summary.record_if(True):
            for metric in self._metrics:
                _write_summary(
                    tf.summary.scalar, posixpath.join("Metrics", name, metric.name), metric, step
                )
                for reference_metric in self._reference_metrics:
                    tag = posixpath.join(name, "Metrics", metric.name, reference_metric.name)
                    _write_summary(tf.summary.scalar, tag, metric, int(reference_metric.result()))
            for metric in self._image_metrics:
                _write_summary(
                    tf.summary.image, posixpath.join("Metrics", name, metric.name), metric, step
                )
        self._summary_writer.flush()

    def log_metrics(self) -> None:
        """Logs each metric's result at absl's INFO level."""
        lines = [f"{metric.name} = {metric.result()}" for metric in self._metrics]
        logging.info("%s", "\n\t\t ".join([f"{self._name} ", *lines]))

    def reset(self) -> None:
        """Starts a new episode. The metrics keep their values."""
        self._time_step = self._env.reset()
        self._policy_state = self._policy.get_initial_state(self._env.batch_size or 1)

    def _read_train_step(self) -> int:
        return int(tf.convert_to_tensor(self._train_step))  # A mirrored variable has no `int`.


def _write_summary(
    summary_fn: Callable[..., object], tag: str, metric: PyMetric, step: int
) -> None:
    """Writes the result of `metric`; logs an error instead of raising if its shape is invalid."""
    try:
        summary_fn(tag, metric.result(), step)
    except ValueError as error:
        logging.error("The summary %s was not written: %s", tag, error)


def collect_metrics(buffer_size: int) -> list[PyMetric]:
    """Returns the episode count and step count metrics, followed by `eval_metrics`."""
    counts: list[PyMetric] = [py_metrics.NumberOfEpisodes(), py_metrics.EnvironmentSteps()]
    return counts + eval_metrics(buffer_size)


def eval_metrics(buffer_size: int) -> list[PyMetric]:
    """Returns metrics of the mean return and mean length of the last `buffer_size` episodes."""
    return [
        py_metrics.AverageReturnMetric(buffer_size=buffer_size),
        py_metrics.AverageEpisodeLengthMetric(buffer_size=buffer_size),
    ]
