"""The callbacks that implement `stop_at_return`, `stop_patience` and `stop_after_seconds`."""

import time
from typing import Any

from tfa_ppo.training import ranking
from tfa_ppo.training.callbacks import Callback, Controls
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.config.constraints import parse_constraints
from tfa_ppo.training.run_directory.metrics_log import MetricsRow
from tfa_ppo.training.warm_start import fine_tuning

_WINDOW_EPISODES = 100

type _Window = list[tuple[int, float]]  # The episode count and the mean of recent iterations.


def create_stop_callbacks(config: PPOConfig) -> dict[str, Callback]:
    """Returns a callback for each `stop_` setting in `config`, keyed by its flag."""
    classes = {
        "stop_at_return": _StopAtReturn,
        "stop_patience": _StopWithoutImprovement,
        "stop_after_seconds": _StopAfterSeconds,
    }
    limits = {name: getattr(config, name) for name in classes}
    return {
        f"--{name}": classes[name](limit) for name, limit in limits.items() if limit is not None
    }


class _StopAtReturn(Callback):
    """Stops when a feasible evaluation, or else recent training, has a return of `threshold`."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._score: ranking.Score | None = None
        self._recent_returns: _Window = []
        self._recent_metrics: dict[str, _Window] = {}  # For each constrained metric.

    def on_start(self, trainer: Controls) -> None:
        self._stop_if_due(trainer)

    def on_iteration(self, trainer: Controls, row: MetricsRow) -> None:
        if trainer.config.eval_every:
            self._score = ranking.get_logged_score(row) or self._score
        elif row["episode_return"] is not None:
            self._score = self._compute_training_score(trainer.config, row)
        self._stop_if_due(trainer)

    def get_state(self) -> dict[str, object]:
        return {
            "score": self._score and self._score.mean_return,
            "violation": self._score and self._score.violation,
            "latest": self._recent_returns,
            "latest_metrics": self._recent_metrics,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._score = _restore_score(state["score"], state)
        self._recent_returns = state["latest"]
        self._recent_metrics = state.get("latest_metrics", {})

    def _compute_training_score(
        self, config: PPOConfig, row: dict[str, Any]
    ) -> ranking.Score | None:
        """Adds `row` to the windows. Returns their score, or None until all of them are full."""
        constraints = parse_constraints(config.constraints)
        mean_return = _update_window(self._recent_returns, row["episodes"], row["episode_return"])
        means = {}
        for name in dict.fromkeys(constraint.metric for constraint in constraints):
            window = self._recent_metrics.setdefault(name, [])
            means[name] = _update_window(window, row["episodes"], row.get(name))
        full_means = {name: mean for name, mean in means.items() if mean is not None}
        if mean_return is None or len(full_means) < len(means):
            return None
        return ranking.Score(mean_return, ranking.compute_total_violation(constraints, full_means))

    def _stop_if_due(self, trainer: Controls) -> None:
        """Requests a stop if the latest score is feasible and its return reaches the threshold."""
        if self._score and self._score.is_feasible and self._score.mean_return >= self._threshold:
            trainer.stop(
                f"the mean return of {self._score.mean_return:.6g} reached "
                f"--stop_at_return={self._threshold:g}"
            )


class _StopWithoutImprovement(Callback):
    """Stops after `patience` consecutive evaluations without a new best score."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._best_score: ranking.Score | None = None
        self._evaluations_since_best = 0

    def on_start(self, trainer: Controls) -> None:
        self._stop_if_due(trainer)

    def on_iteration(self, trainer: Controls, row: dict[str, Any]) -> None:
        """Counts evaluations since the best score, and requests a stop at the limit."""
        if score := ranking.get_logged_score(row):
            # The actor cannot improve while only the critic trains.
            if row["step"] > fine_tuning.get_warmup_steps(trainer.config):
                self._evaluations_since_best += 1
            if self._best_score is None or score > self._best_score:
                self._best_score, self._evaluations_since_best = score, 0
            self._stop_if_due(trainer)

    def get_state(self) -> dict[str, object]:
        return {
            "best": self._best_score and self._best_score.mean_return,
            "violation": self._best_score and self._best_score.violation,
            "since_best": self._evaluations_since_best,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._best_score = _restore_score(state["best"], state)
        self._evaluations_since_best = state["since_best"]

    def _stop_if_due(self, trainer: Controls) -> None:
        best = self._best_score
        if best and self._evaluations_since_best >= self._patience:
            outcome = (
                f"beat {best.mean_return:.6g}"
                if best.is_feasible
                else "was feasible, and none reduced the violation"
            )
            trainer.stop(f"no evaluation {outcome} within --stop_patience={self._patience}")


def _update_window(window: _Window, episode_count: int, mean: float | None) -> float | None:
    """Adds an iteration to `window`, and returns its mean; None if it has too few episodes."""
    if mean is not None:
        window.append((episode_count, mean))
    total_count = sum(count for count, _ in window)
    if total_count < _WINDOW_EPISODES:
        return None
    while total_count - window[0][0] >= _WINDOW_EPISODES:
        total_count -= window.pop(0)[0]
    return sum(count * value for count, value in window) / total_count


def _restore_score(mean_return: float | None, state: dict[str, Any]) -> ranking.Score | None:
    return None if mean_return is None else ranking.Score(mean_return, state.get("violation", 0.0))


class _StopAfterSeconds(Callback):
    """Stops `seconds` after construction, so start-up counts and each resume starts at zero."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._start_time = seconds, time.monotonic()

    def on_iteration(self, trainer: Controls, row: MetricsRow) -> None:
        if time.monotonic() - self._start_time >= self._seconds:
            trainer.stop(f"--stop_after_seconds={self._seconds:g} had passed")
