"""Displays training progress: a bar per run on a terminal or in a notebook, else log lines."""

import contextlib
import datetime
import math
import re
import sys
import time
from collections.abc import Mapping
from typing import Any, Protocol

from tfa_ppo._core import messages
from tfa_ppo.training.reporting import progress_bars

_BAR_INTERVAL_SECONDS = 0.2
_LINE_INTERVAL_SECONDS = 5.0


class Reporter(Protocol):
    """Receives the training loop's messages and metrics. `Display` implements it."""

    def log_message(self, text: str) -> None: ...

    def update(self, metrics: Mapping[str, object], total_steps: int) -> None: ...

    def close(self) -> None: ...


def format_reward_notices(result: Mapping[str, Any]) -> list[str]:
    """Returns a one-line notice if wrappers change the rewards, else an empty list.

    Args:
        result: A run's description or an evaluation result.
    """
    if "reward_wrappers" not in result:
        return []
    from tfa_ppo._env_runtime import (
        env_wrappers,  # Deferred: it imports Gymnasium, which slows `--help`.
    )

    return [messages.escape_line(env_wrappers.format_reward_warning(result["reward_wrappers"]))]


def get_episode_return(metrics: Mapping[str, Any]) -> float | None:
    """Returns the mean episode return in `metrics`, averaged over groups if there are several."""
    if metrics.get("episode_return") is not None:
        return metrics["episode_return"]
    returns = [
        value
        for key, value in metrics.items()
        if key.endswith("/episode_return") and value is not None
        if not key.startswith(("info/", "eval_info/"))
    ]
    return sum(returns) / len(returns) if returns else None


def _format_self_play_results(metrics: Mapping[str, Any]) -> list[str]:
    """Returns a line of win, draw and loss rates for each opponent type in `metrics`."""
    rates_by_opponent: dict[str, list[str]] = {}
    for key in metrics:
        if match := re.fullmatch(r"(eval_vs_(\w+)/(.*))/games", key):
            rates = (
                f"{100 * metrics[f'{match[1]}/{outcome}']:.0f}"
                for outcome in ("win", "draw", "loss")
            )
            rates_by_opponent.setdefault(match[2], []).append(f"{match[3]} {'/'.join(rates)}")
    return [
        f"win/draw/loss % against {opponent}: {', '.join(agent_rates)}"
        for opponent, agent_rates in rates_by_opponent.items()
    ]


class _RunProgress:
    """One run's progress. The displayed return is the mean since the previous display."""

    def __init__(self) -> None:
        self.first_metrics: Mapping[str, Any] = {}
        self.last_metrics: Mapping[str, Any] = {}
        self.total_steps = 0
        self.shown_at = -math.inf
        self.shown_step = -1
        self._returns: list[float] = []
        self._formatted_values = {"return": "-"}

    def add(self, metrics: Mapping[str, Any], total_steps: int) -> None:
        """Records the return, evaluation score and constrained values in `metrics`."""
        self.first_metrics, self.last_metrics, self.total_steps = (
            self.first_metrics or metrics,
            metrics,
            total_steps,
        )
        if (value := get_episode_return(metrics)) is not None:
            self._returns.append(value)
        if metrics.get("eval_return") is not None:
            self._formatted_values["eval"] = format_return(metrics["eval_return"])
            if metrics.get("eval_violation"):
                self._formatted_values["eval"] += " (infeasible)"
        for key in metrics:
            match = re.fullmatch(r"multiplier/(.+)[<>]=.+", key)
            if match and metrics.get(match[1]) is not None:
                name = re.sub(r"^info/(final/)?", "", match[1])
                self._formatted_values[name] = f"{metrics[match[1]]:.4g}"

    def format_status(self) -> str:
        """Formats the step, scores, speed and remaining time, and resets the mean return."""
        if self._returns:
            self._formatted_values["return"] = format_return(
                sum(self._returns) / len(self._returns)
            )
            self._returns.clear()
        fields = [f"{name} {value}" for name, value in self._formatted_values.items()]
        # Measured from the first metrics row, which excludes compilation time.
        steps, seconds = (
            self.last_metrics[key] - self.first_metrics[key] for key in ("step", "wall_s")
        )
        if steps > 0 and seconds > 0:
            remaining_seconds = round(
                max(0, self.total_steps - self.last_metrics["step"]) * seconds / steps
            )
            remaining_time = datetime.timedelta(seconds=min(remaining_seconds, 10**12))
            fields += [f"{steps / seconds:,.0f} steps/s", f"{remaining_time} left"]
        return "  ".join([f"step {self.last_metrics['step']:,}/{self.total_steps:,}", *fields])


class ProgressDisplay:
    """Writes progress to stderr, rate-limited so that its cost is negligible.

    Args:
        line_seconds: The interval between progress lines when there are no progress bars.
    """

    def __init__(self, line_seconds: float = _LINE_INTERVAL_SECONDS) -> None:
        self._line_seconds = line_seconds
        self._progress_by_label: dict[str, _RunProgress] = {}
        self._bars = progress_bars.create_progress_bars()

    def log_message(self, text: str) -> None:
        text = messages.escape_controls(text)
        # A closed terminal or pipe must not stop training.
        with contextlib.suppress(OSError):
            if self._bars:
                self._bars.log_message(text)
            else:
                print(text, file=sys.stderr, flush=True)

    def update(self, metrics: Mapping[str, Any], total_steps: int, label: str = "") -> None:
        """Records an iteration's `metrics` for the run `label`, which ends at `total_steps`."""
        if label not in self._progress_by_label:
            self._progress_by_label[label] = _RunProgress()
        run_progress = self._progress_by_label[label]
        run_progress.add(metrics, total_steps)
        interval_seconds = _BAR_INTERVAL_SECONDS if self._bars else self._line_seconds
        for line in (
            _format_self_play_results(metrics) if "eval_self_play_return" in metrics else ()
        ):
            self.log_message(f"{label}  step {metrics['step']:,}  {line}".strip())
        if (
            metrics["step"] >= total_steps
            or time.monotonic() - run_progress.shown_at >= interval_seconds
        ):
            self._render_progress(run_progress, label)

    def remove(self, label: str) -> None:
        """Removes the progress bar of the finished run `label`."""
        if self._progress_by_label.pop(label, None) and self._bars:
            with contextlib.suppress(OSError):
                self._bars.remove(label)

    def close(self) -> None:
        """Shows each run's last step if it has not been shown, and closes the progress bars."""
        for label, run_progress in self._progress_by_label.items():
            if run_progress.shown_step != run_progress.last_metrics["step"]:
                self._render_progress(run_progress, label)
        if self._bars:
            with contextlib.suppress(OSError):
                self._bars.close()

    def _render_progress(self, run_progress: _RunProgress, label: str) -> None:
        """Shows the status of the run `label` as a bar or a log line, and records when it did."""
        run_progress.shown_at, run_progress.shown_step = (
            time.monotonic(),
            run_progress.last_metrics["step"],
        )
        text = messages.escape_line(f"{label}  {run_progress.format_status()}".strip())
        if not self._bars:
            self.log_message(text)
            return
        with contextlib.suppress(OSError):
            self._bars.show(label, run_progress.shown_step, run_progress.total_steps, text)


def format_return(value: float, sign: str = "") -> str:
    """Formats `value` with one decimal place, or three significant digits if it is below 10.

    Args:
        value: An episode return.
        sign: The sign option of the format specification, such as "+".
    """
    return f"{value:{sign},.1f}" if abs(value) >= 10 else f"{value:{sign}.3g}"
