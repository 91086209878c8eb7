"""Logs metrics."""

from collections.abc import Iterable
from typing import Protocol

from absl import logging

from tfa_ppo.metrics._step_metric import Metric

__all__ = ["export_metrics"]


class _LossInfo(Protocol):
    @property
    def loss(self) -> object: ...


def export_metrics(
    step: int, metrics: Iterable[Metric], loss_info: _LossInfo | None = None
) -> None:
    """Logs each metric's result, and the loss of a `LossInfo`, through absl.

    Args:
        step: The step number in each log line.
        metrics: The metrics to log.
        loss_info: An optional result of `agent.train`.
    """
    results = [(metric.name, metric.result()) for metric in metrics]
    for name, value in results + ([] if loss_info is None else [("loss", loss_info.loss)]):
        logging.info("[step=%s] %s = %s.", step, name, value)
