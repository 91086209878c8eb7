"""Evaluates several policies on the same episodes, and compares each with the first."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfa_ppo._core import messages
from tfa_ppo._core.tables import format_table
from tfa_ppo.errors import UserError
from tfa_ppo.training import ranking
from tfa_ppo.training.commands import policy_sources, scores
from tfa_ppo.training.commands.policy_sources import PolicyLike, PolicySource
from tfa_ppo.training.config import SETTINGS, PPOConfig, fingerprints, literals
from tfa_ppo.training.config.constraints import Constraint, parse_constraints
from tfa_ppo.training.evaluation import metric_statistics
from tfa_ppo.training.reporting import progress

__all__ = ["Comparison"]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Printing it gives the table of `tfa-ppo compare`.

    Attributes:
        episodes: The number of episodes per scripted policy and per seed.
        rows: A dict for each policy: `name`, `mean_return`, `ci95`, its `difference` from the
            first policy, `difference_ci95`, a `verdict` ("better", "worse", "unclear", "same" or,
            for the first, "baseline"), its `rank` from 1, the `info/` means, and in `results` the
            evaluation of the scripted policy or of each seed. `info_ci95`, `info_difference` and
            `info_difference_ci95` are by `info/` metric. Under constraints, a row also has
            `feasible`, `violation` and `constraints`, as an evaluation does. A half-width is None
            if there is one episode.
        flags: For each setting in which the runs differ, its value by the name of the policy.
    """

    episodes: int
    rows: list[dict[str, Any]]
    flags: dict[str, dict[str, str]]

    def __str__(self) -> str:
        sections = [
            self._format_returns_table(),
            self._format_constraints_table(),
            self._format_info_table(),
            self._format_info_difference_table(),
            self._format_flags_table(),
            self._format_notes(),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _format_returns_table(self) -> list[str]:
        first = self.rows[0]
        half_widths = [row[key] for row in self.rows for key in ("ci95", "difference_ci95")]
        decimal_count = _choose_decimal_count(
            [width for width in half_widths if width] or [first["mean_return"] / 100]
        )

        def format_estimate(value: float, half_width: float | None, sign: str = "") -> list[str]:
            margin = "" if half_width is None else f"+/- {half_width:,.{decimal_count}f}"
            return [f"{value:{sign},.{decimal_count}f}", margin]

        table = [["policy", "return", "", "difference", "", ""]]
        for row in self.rows:
            seeds = len(row["results"])
            cells = [row["name"] + (f" ({seeds} seeds)" if seeds > 1 else "")]
            cells += format_estimate(row["mean_return"], row["ci95"])
            difference = format_estimate(row["difference"], row["difference_ci95"], "+")
            table.append([*cells, *(["", ""] if row is first else difference), row["verdict"]])
        return format_table(table, "<><><<")

    def _format_constraints_table(self) -> list[str]:
        if "constraints" not in self.rows[0]:
            return []
        constraints = [entry["constraint"] for entry in self.rows[0]["constraints"]]
        table = [["rank", "policy", "feasible", *constraints]]
        ranked_rows = sorted(self.rows, key=lambda row: row["rank"])
        for row in ranked_rows:
            cells = [str(row["rank"]), row["name"], "yes" if row["feasible"] else "no"]
            for entry in row["constraints"]:
                cells.append(scores.format_estimate(entry["value"], entry["ci95"], ",.5g"))
            table.append(cells)
        lines = format_table(table, "><<" + ">" * len(constraints))
        if not ranked_rows[0]["feasible"]:
            lines.append("No policy is feasible; they are ranked by their violation.")
        return lines

    def _format_info_table(self) -> list[str]:
        columns = [(row["name"], row, row["info_ci95"]) for row in self.rows]
        return self._format_info_columns("mean of", columns, ",.5g")

    def _format_info_difference_table(self) -> list[str]:
        columns = [
            (row["name"], row["info_difference"], row["info_difference_ci95"])
            for row in self.rows[1:]
        ]
        return self._format_info_columns("difference in", columns, "+,.3g")

    def _format_info_columns(
        self,
        title: str,
        columns: Sequence[tuple[str, Mapping[str, float], Mapping[str, float | None]]],
        value_format: str,
    ) -> list[str]:
        """Formats a row for each `info/` metric. A column is a name, values and half-widths."""
        names = sorted(
            scores.compute_info_means(self.rows).keys() - scores.find_duplicate_info_keys(self.rows)
        )
        table = [[title, *(policy_name for policy_name, _, _ in columns)]]
        for name in names:
            cells = (
                scores.format_estimate(values[name], half_widths[name], value_format)
                if name in values
                else "-"
                for _, values, half_widths in columns
            )
            table.append([name, *cells])
        return format_table(table, "<" + ">" * len(columns)) if names else []

    def _format_flags_table(self) -> list[str]:
        if not self.flags:
            return []
        table = [["flags that differ", *next(iter(self.flags.values()))]]
        table += [[f"--{name}", *values.values()] for name, values in self.flags.items()]
        return format_table(table, "<" * len(table[0]))

    def _format_notes(self) -> list[str]:
        episodes_text = f"{self.episodes:,} episode{'s' * (self.episodes > 1)}"
        if all(result.get("paired", True) for row in self.rows for result in row["results"]):
            lines = [
                f"Each ran the same {episodes_text}; differences are paired, with 95% intervals."
            ]
        else:
            lines = [
                f"Each ran {episodes_text}, but not all the same ones: this environment "
                "takes no seed",
                "for each episode. The 95% intervals hold, and are wider than paired ones.",
            ]
        if any(len(row["results"]) == 1 and "step" in row["results"][0] for row in self.rows):
            lines.append(
                "A single run's interval leaves out the luck of training; --seeds adds it."
            )
        if "self_play_return" in self.rows[0]["results"][0]:
            lines.append("Returns are against random players, over all agent slots.")
        for row in self.rows:
            lines += [
                f"{row['name']}: {note}"
                for note in progress.format_reward_notices(row["results"][0])
            ]
        return [messages.escape_line(line) for line in lines]


def compare(
    policies: Sequence[PolicyLike] | Mapping[str, PolicyLike],
    episodes: int = 100,
    *,
    greedy: bool = True,
    seed: int | None = None,
    checkpoint: str | int = "last",
    constraints: Sequence[str] | None = None,
    **settings: object,
) -> Comparison:
    """Evaluates each policy on the same `episodes`, and compares it with the first.

    Args:
        policies: Two or more policies that `tfa_ppo.evaluate` accepts, in a list or in a dict by
            name. Scripted policies use the environment of the first run.
        episodes: The number of episodes per scripted policy and per seed.
        greedy: Whether runs take their most probable actions, instead of sampling.
        seed: Seeds the episodes. The default is a constant.
        checkpoint: The checkpoint to load from each directory: "last", "best" or a retained step.
        constraints: Bounds that all policies are checked against, as in `PPOConfig`. The default
            is those of the first run that has any.
        **settings: Environment settings, as in `PPOConfig`, for all policies.
    """
    sources = load_comparable_policies(policies, checkpoint, settings)
    return evaluate_policy_sources(
        sources, episodes, greedy=greedy, seed=seed, constraints=constraints
    )


def load_comparable_policies(
    policies: Sequence[PolicyLike] | Mapping[str, PolicyLike],
    checkpoint: str | int,
    settings: Mapping[str, object],
) -> list[PolicySource]:
    """Loads `policies`, gives them unique names, and checks that they share a task.

    The arguments are those of `compare`.
    """
    if not isinstance(policies, list | tuple | Mapping) or len(policies) < 2:
        raise UserError("compare needs two or more policies, such as `random` and a run.")
    policy_list = list(policies.values() if isinstance(policies, Mapping) else policies)
    sources = policy_sources.load_policy_sources(policy_list, checkpoint, settings)
    names = [str(name) for name in policies] if isinstance(policies, Mapping) else []
    names = names or [source.name for source in sources]
    names = [name if names.count(name) == 1 else f"{name} #{n}" for n, name in enumerate(names, 1)]
    sources = [
        dataclasses.replace(source, name=name) for source, name in zip(sources, names, strict=True)
    ]
    tasks = [(source.name, _describe_task(run.config)) for source in sources for run in source.runs]
    for name, task in tasks[1:]:
        for flag, value in tasks[0][1].items():
            if task[flag] != value:
                raise UserError(
                    f"{tasks[0][0]} and {name} are evaluated on different tasks, with {flag} "
                    f"{value} and {task[flag]}. Choose one for all with --{flag}."
                )
    _check_task_objects(sources)
    return sources


def _check_task_objects(sources: Sequence[PolicySource]) -> None:
    """Raises a `UserError` if the runs' tasks differ in a Python object, which flag text omits."""
    tasks = []
    for source in sources:
        for config in (run.config for run in source.runs):
            arguments = {**config.env_kwargs, **(config.eval_env_kwargs or {})}
            task = PPOConfig(env=config.env, eval_env_kwargs=arguments)
            tasks.append((source.name, fingerprints.compute_fingerprints(task)))
    for name, task_fingerprints in tasks[1:]:
        for setting, first, other in fingerprints.find_differences(tasks[0][1], task_fingerprints):
            raise UserError(
                f"{tasks[0][0]} and {name} are evaluated on different tasks: {setting} is {first} "
                f"and {other}. Choose one for all with {setting}=."
            )


def evaluate_policy_sources(
    sources: Sequence[PolicySource],
    episodes: int,
    *,
    greedy: bool,
    seed: int | None,
    constraints: Sequence[str] | None = None,
    log_progress: Callable[[str], object] = lambda text: None,
) -> Comparison:
    """Evaluates and compares `sources`. The other arguments are those of `compare`.

    `log_progress` receives a message before each evaluation.
    """
    episodes, seed = policy_sources.validate_evaluation_arguments(episodes, seed, greedy, sources)
    constraints = policy_sources.resolve_constraints(constraints, sources)
    # A factory receives its index, which is offset by the number of training environments.
    batch_settings = {name: getattr(sources[0].config, name) for name in ("num_envs", "workers")}
    rows: list[dict[str, Any]] = []
    for source in sources:
        log_progress(messages.escape_line(f"Playing {source.name}."))
        results = source.with_settings(batch_settings).run_episodes(
            episodes, greedy, seed, paired=True, constraints=constraints
        )
        baseline = rows[0] if rows else None
        rows.append(
            {"name": source.name, **_create_row(results, baseline, parse_constraints(constraints))}
        )
    row_scores = [ranking.get_result_score(row) for row in rows]
    for row, score in zip(rows, row_scores, strict=True):
        row["rank"] = 1 + sum(other > score for other in row_scores)
    return Comparison(episodes, rows, _find_differing_flags(sources))


def _create_row(
    results: Sequence[Mapping[str, object]],
    baseline: Mapping[str, Any] | None,
    constraints: Sequence[Constraint],
) -> dict[str, object]:
    """Returns the row of one policy's `results`. `baseline` is the first policy's row, if any."""
    info = scores.compute_info_means(results)
    means, half_widths, differences, margins = {}, {}, {}, {}
    for name in ("mean_return", *info, *(constraint.metric for constraint in constraints)):
        samples = [result for result in results if name in result]
        means[name], half_widths[name] = metric_statistics.estimate_mean(samples, name)
        if baseline and (other := [result for result in baseline["results"] if name in result]):
            differences[name], margins[name] = metric_statistics.estimate_difference(
                samples, other, name
            )
    row = {
        "mean_return": means["mean_return"],
        "ci95": half_widths["mean_return"],
        "difference": differences.get("mean_return", 0.0),
        "difference_ci95": margins.get("mean_return"),
        "verdict": "baseline",
        **info,
        "info_ci95": {name: half_widths[name] for name in info},
        "info_difference": {name: differences[name] for name in info if name in differences},
        "info_difference_ci95": {name: margins[name] for name in info if name in margins},
        **metric_statistics.check_constraints(means, constraints, half_widths),
        "results": results,
    }
    if baseline:
        verdicts = {
            name: _classify_difference(differences[name], margins[name]) for name in margins
        }
        row["verdict"] = _choose_verdict(row, baseline, constraints, verdicts)
    return row


def _choose_verdict(
    row: Mapping[str, Any],
    baseline: Mapping[str, Any],
    constraints: Sequence[Constraint],
    verdicts: Mapping[str, str],
) -> str:
    """Compares by violation, and by return if those are equal.

    Different violations decide only if the policy that has the smaller one is significantly ahead
    in a metric whose constraint the other violates. `verdicts` classifies each metric's difference.
    """
    score, baseline_score = ranking.get_result_score(row), ranking.get_result_score(baseline)
    if score.violation == baseline_score.violation:
        return verdicts["mean_return"]
    is_better = score > baseline_score
    entries = (baseline if is_better else row)["constraints"]
    for constraint, entry in zip(constraints, entries, strict=True):
        expected = "better" if is_better == (constraint.operator == ">=") else "worse"
        if not entry["satisfied"] and verdicts[constraint.metric] == expected:
            return "better" if is_better else "worse"
    return "unclear"


def _classify_difference(difference: float, half_width: float | None) -> str:
    """Classifies a difference in a metric as if a higher value were better."""
    if difference == half_width == 0:
        return "same"
    if half_width is None or abs(difference) <= half_width:
        return "unclear"
    return "better" if difference > 0 else "worse"


def _describe_task(config: PPOConfig) -> dict[str, str]:
    """Returns the settings that determine an evaluation's episodes, by overriding flag."""
    file, colon, name = config.to_flags()["env"].rpartition(":")
    arguments = {**config.env_kwargs, **(config.eval_env_kwargs or {})}
    return {
        "env": (os.path.realpath(file) if file.endswith(".py") else file) + colon + name,
        "eval_env_kwargs": literals.write(dict(sorted(arguments.items()))),
        "max_episode_steps": str(config.max_episode_steps or "none"),
    }


def _find_differing_flags(sources: Sequence[PolicySource]) -> dict[str, dict[str, str]]:
    """Returns the values of each differing flag by policy, with all values among its seeds."""
    flags = {
        source.name: [run.config.to_flags() for run in source.runs]
        for source in sources
        if source.runs
    }
    table = {
        setting: {
            name: " ".join(dict.fromkeys(run_flags[setting] or "none" for run_flags in seed_flags))
            for name, seed_flags in flags.items()
        }
        for setting in SETTINGS
        if setting != "root_dir"
    }
    return {setting: values for setting, values in table.items() if len(set(values.values())) > 1}


def _choose_decimal_count(scales: Sequence[float]) -> int:
    """Returns the decimals (0 to 12) for two digits of the smallest scale, or 1% of the largest."""
    min_scale = max(min(map(abs, scales)), max(map(abs, scales)) / 100)
    return min(max(1 - math.floor(math.log10(min_scale)), 0), 12) if min_scale else 2
