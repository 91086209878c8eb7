"""The result of a hyperparameter search, and its text tables."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfa_ppo._core import tables
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.evaluation.metric_statistics import compute_paired_difference
from tfa_ppo.training.ranking import Score
from tfa_ppo.training.reporting.progress import format_return

if TYPE_CHECKING:
    import optuna

__all__ = ["Tuning"]

DEFAULTS_NAME = "defaults"


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """The result of `tune`. Printing it gives the tables of `tfa-ppo tune`.

    Attributes:
        best: The settings of the first finalist, with no `root_dir`.
        finalists: The best trials and the defaults, best first. Each has a `name`, its `settings`
            as flag text, its `trial_return`, and its `returns` by confirmation seed and episode.
            These determine `mean_return` and `ci95` and, relative to the defaults, `difference`
            and `difference_ci95`, as in `compare`; each is None without such returns. Feasible
            finalists come first: `trial_violation` and `violation` are 0 where the constraints
            hold, and the latter is that of `constrained_means`, the means over those seeds.
        trials: For each trial its `number`, `state` (complete, pruned, failed or running),
            `return`, `violation`, `settings` and `error`.
        study: Optuna's study, for its plots and importances.
    """

    best: PPOConfig
    finalists: list[dict[str, Any]]
    trials: list[dict[str, Any]]
    study: "optuna.Study"

    def __repr__(self) -> str:
        state_counts = collections.Counter(trial["state"] for trial in self.trials)
        states = ", ".join(f"{count} {state}" for state, count in sorted(state_counts.items()))
        sections = [
            [f"Trials: {states}."],
            self._format_returns_table(),
            self._format_constraints_table(),
            self._format_settings_table(),
            [self._format_conclusion()],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _format_returns_table(self) -> list[str]:
        seed_count = max(len(finalist["returns"]) for finalist in self.finalists)
        confirmation_header = f"on {seed_count} fresh seed{'s' * (seed_count > 1)}"
        table = [["return", "as a trial", confirmation_header, "", "against defaults", ""]]
        for finalist in self.finalists:
            cells = [finalist["name"], _format_estimate(finalist["trial_return"], None)[0]]
            cells += _format_estimate(finalist["mean_return"], finalist["ci95"])
            table.append(
                cells + _format_estimate(finalist["difference"], finalist["difference_ci95"], "+")
            )
        column_count = 6 if seed_count else 2
        return tables.format_table([row[:column_count] for row in table], "<>><><"[:column_count])

    def _format_constraints_table(self) -> list[str]:
        if not self.best.constraints:
            return []
        names = list(self.finalists[0]["constrained_means"])
        table = [["feasible", "as a trial", *(["on fresh seeds", *names] if names else [])]]
        for finalist in self.finalists:
            means = finalist["constrained_means"]
            cells = [finalist["name"], _format_feasibility(finalist["trial_violation"])]
            cells.append(_format_feasibility(finalist["violation"]))
            cells += [f"{means[name]:,.5g}" if means else "-" for name in names]
            table.append(cells[: len(table[0])])
        return tables.format_table(table, "<" + ">" * (len(table[0]) - 1))

    def _format_settings_table(self) -> list[str]:
        table = [["setting", *(finalist["name"] for finalist in self.finalists)]]
        for name in self.finalists[0]["settings"]:
            values = (finalist["settings"][name] or "none" for finalist in self.finalists)
            table.append([f"--{name}", *values])
        return tables.format_table(table, "<" * len(table[0]))

    def _format_conclusion(self) -> str:
        best = self.finalists[0]
        if any(trial["state"] == "running" for trial in self.trials):
            return "Trials still run elsewhere. The search that finishes last confirms the best."
        violation_key = "violation" if best["returns"] else "trial_violation"
        if best[violation_key]:
            return (
                f"No finalist satisfies {','.join(self.best.constraints)}; {best['name']} has the "
                "least violation. More --total_steps may help."
            )
        if any(row[violation_key] for row in self.finalists if row["name"] == DEFAULTS_NAME):
            return f"The best is {best['name']}, which is feasible; the defaults are not."
        if best["name"] == DEFAULTS_NAME:
            return "No trial did better than the defaults."
        if best["difference_ci95"] is None or len(best["returns"]) < 2:
            return f"The best is {best['name']}, which may be luck; --confirm_seeds=3 would tell."
        if best["difference"] > best["difference_ci95"]:
            return f"The best is {best['name']}, and it beats the defaults (95% intervals)."
        return (
            f"The best is {best['name']}, but its lead over the defaults is within the 95% "
            "interval; more --confirm_seeds would tell."
        )


def rank_finalists(finalists: Sequence[Mapping[str, object]]) -> list[dict[str, Any]]:
    """Adds the statistics of each finalist's `returns`, and sorts the finalists best first.

    Args:
        finalists: The first must be the defaults, which are the baseline and win a tie.
    """
    baseline_returns, rows = finalists[0]["returns"], []
    for finalist in finalists:
        returns = np.array(finalist["returns"])
        mean = ci95 = difference = difference_ci95 = None
        if returns.size:
            mean, ci95 = compute_paired_difference(returns, np.zeros_like(returns[:1]))
        if returns.size and baseline_returns and finalist["name"] != DEFAULTS_NAME:
            difference, difference_ci95 = compute_paired_difference(
                returns, np.array(baseline_returns)
            )
        statistics = {"mean_return": mean, "ci95": ci95}
        rows.append(
            {**finalist, **statistics, "difference": difference, "difference_ci95": difference_ci95}
        )
    is_confirmed = any(finalist["returns"] for finalist in rows)
    keys = ("mean_return", "violation") if is_confirmed else ("trial_return", "trial_violation")

    def get_score(row: Mapping[str, Any]) -> Score:
        mean_return, violation = (row[key] for key in keys)
        return Score(-math.inf, math.inf) if mean_return is None else Score(mean_return, violation)

    return sorted(rows, key=get_score, reverse=True)


def _format_feasibility(violation: float | None) -> str:
    return "-" if violation is None else "no" if violation else "yes"


def _format_estimate(value: float | None, half_width: float | None, sign: str = "") -> list[str]:
    margin = "" if half_width is None else f"+/- {format_return(half_width)}"
    return ["-" if value is None else format_return(value, sign), margin]
