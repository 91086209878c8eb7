"""Base classes of metrics that are kept in variables."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfa_ppo._core.nests import Nest
from tfa_ppo.metrics._step_metric import Metric
from tfa_ppo.typing import types

__all__ = ["TFHistogramStepMetric", "TFMultiMetricStepMetric", "TFStepMetric"]


class TFStepMetric(Metric, tf.Module):
    """A metric that observes trajectory rows eagerly or inside a graph."""

    def __init__(self, name: str, prefix: str = "Metrics") -> None:
        tf.Module.__init__(self, name)
        self._prefix = prefix

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.call(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Observes one `[B]` row and returns it: TF-Agents' drivers need a value in a graph."""
        raise NotImplementedError(f"{type(self).__name__} must define call().")

    def reset(self) -> None:
        """Clears the metric's state."""
        raise NotImplementedError(f"{type(self).__name__} must define reset().")

    def init_variables(self) -> None:
        """Does nothing, since variables are initialized on creation."""


class TFHistogramStepMetric(TFStepMetric):
    """A metric whose result is many values, summarized as a histogram."""

    def _summarize(self, tag: str, result: types.Float, step: tf.Tensor) -> tf.Tensor:
        """Writes `result` as a histogram summary with `tag` at `step`."""
        return tf.summary.histogram(tag, result, step)


class TFMultiMetricStepMetric(TFStepMetric):
    """A metric whose result is a nest of scalars or vectors, with one summary per element.

    `metric_names` has a name for each leaf, or for a vector a list with a name for each entry.
    """

    def __init__(
        self, name: str, prefix: str = "Metrics", metric_names: Sequence[Nest] = ()
    ) -> None:
        super().__init__(name, prefix)
        self._metric_names = metric_names

    @property
    def metric_names(self) -> Sequence[Nest]:
        return self._metric_names

    def _get_named_results(self) -> list[tuple[str, Nest]]:
        """Returns a `(name, scalar)` pair for each element of each leaf of the result."""
        named_results = []
        for index, leaf in enumerate(tf.nest.flatten(self.result())):
            leaf_name = self.metric_names[index] if index < len(self.metric_names) else index
            if not leaf.shape.rank:
                named_results.append((f"{self.name}/{leaf_name}", leaf))
                continue
            entries = tf.unstack(tf.reshape(leaf, [-1]))
            indexed_names = [f"{leaf_name}/{entry_index}" for entry_index in range(len(entries))]
            names = leaf_name if isinstance(leaf_name, list | tuple) else indexed_names
            named_results += [(f"{self.name}/{n}", x) for n, x in zip(names, entries, strict=True)]
        return named_results
