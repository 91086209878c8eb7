"""The base class of Python and TensorFlow metrics: a name, a result and its summaries."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from absl import logging

from tfa_ppo._core.nests import Nest
from tfa_ppo.typing import types


class Metric:
    """A named statistic of trajectory rows."""

    name: str
    _prefix: str
    __call__: Callable[..., object]
    reset: Callable[[], None]

    @property
    def add_block(self) -> Any:
        """Takes `[B, T]` rows at once. Only the metrics that define it have this attribute."""
        raise AttributeError(f"{type(self).__name__} observes one row at a time.")

    @property
    def prefix(self) -> str:
        return self._prefix

    def result(self) -> Nest:
        raise NotImplementedError(f"{type(self).__name__} must define result().")

    def tf_summaries(
        self, train_step: types.Int | None = None, step_metrics: Iterable["Metric"] = ()
    ) -> list[tf.Tensor]:
        """Writes the result to the default summary writer.

        Args:
            train_step: If given, the result is written at this step with the tag `prefix/name`.
            step_metrics: For each, the result is also written at that metric's result, with the tag
                `prefix_vs_other/name`.
        """
        axes = [] if train_step is None else [(self._prefix, train_step)]
        for step_metric in step_metrics:
            if step_metric.name != self.name:
                axes.append((f"{self._prefix}_vs_{step_metric.name}", step_metric.result()))
        return [
            self._summarize(f"{group}/{name}".lstrip("/"), result, tf.cast(step, tf.int64))
            for name, result in self._get_named_results()
            for group, step in axes
        ]

    def _get_named_results(self) -> list[tuple[str, Nest]]:
        """Returns a `(name, value)` pair for each summary that `tf_summaries` writes."""
        return [(self.name, self.result())]

    def _summarize(self, tag: str, result: types.Float, step: tf.Tensor) -> tf.Tensor:
        """Writes `result` as a scalar summary with `tag` at `step`."""
        return tf.summary.scalar(tag, result, step)


def log_metrics(metrics: Iterable[Metric], prefix: str = "") -> None:
    """Logs each metric's name and result through absl."""
    results = ", ".join(f"{metric.name} = {metric.result()}" for metric in metrics)
    logging.info("%s", f"{prefix} {results}".strip())
