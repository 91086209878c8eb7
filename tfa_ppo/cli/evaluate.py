"""Evaluate a trained or scripted policy, and report the mean return with a 95% interval."""

import functools
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from absl import flags as absl_flags

from tfa_ppo._core import messages
from tfa_ppo.cli import console, flags, options
from tfa_ppo.training.commands import scores
from tfa_ppo.training.config import setting_types
from tfa_ppo.training.reporting import progress
from tfa_ppo.training.runtime import process

USAGE = "tfa-ppo evaluate (RUN | --env=ENV --policy=file.py:name) [--episodes=100] [--json]"
POSITIONAL = "root_dir"


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    options.define_policy_source_flags(flag_values)
    options.define_evaluation_flags(flag_values, "Number of episodes; 1 with --video.")
    define = functools.partial(flags.define, flag_values)
    define("video", None, setting_types.path, "Record to this .mp4 or .gif file.")
    define("json", False, setting_types.boolean, "Print the result as JSON.")
    options.define_constraints_flag(flag_values)
    options.define_environment_flags(flag_values)


def run(flag_values: absl_flags.FlagValues) -> None:
    """Evaluates the run or `--policy`, records any `--video`, and prints the result."""
    process.limit_threads(flag_values.threads)
    if flag_values.video:  # Recording needs no display, and pygame warns if it finds none.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        flag_values.set_default("episodes", 1)
    # An environment's output must not corrupt the JSON on stdout.
    with console.redirect_stdout_to_stderr():
        policy_source = options.load_policy_source(flag_values)
        result = policy_source.evaluate(
            video=flag_values.video,
            constraints=options.get_constraints(flag_values),
            **options.get_evaluation_options(flag_values),
        )
    print(format_json(result) if flag_values.json else format_result(result))
    if flag_values.video and not flag_values.json:
        print(messages.escape_line(f"Video: {flag_values.video}"))


def format_result(result: Mapping[str, Any], *, details: bool = True) -> str:
    """Formats an evaluation `result` as text; `details` adds its other numeric metrics."""
    mean = f"{result['mean_return']:,.2f}"
    if _to_json_value(result["ci95"]) is not None:
        mean += f" +/- {result['ci95']:,.2f} (95% interval)"
    if "seeds" in result:
        lines = [
            messages.escape_line(f"seed {seed_result['train_seed']}: ")
            + format_result(seed_result, details=details)
            for seed_result in result["seeds"]
        ]
        summary_line = f"Mean return {mean} over {_format_count(len(lines), 'seed')}."
        info = {name: result[name] for name in scores.compute_info_means([result])}
        lines += [summary_line, *_format_details(info, result), *_format_constraints(result)]
        if "constraints" in result:
            lines.append(_format_seed_ranking(result))
        return "\n".join([*lines, *progress.format_reward_notices(result["seeds"][0])])
    if "rule" in result:
        episodes_text = f"{_format_count(result['episodes'], 'episode')} of {result['rule']}"
    else:
        episode_noun = f"{'greedy' if result['greedy'] else 'sampled'} episode"
        episodes_text = (
            f"{_format_count(result['episodes'], episode_noun)}, at step {result['step']:,}"
        )
    lines = [messages.escape_line(f"Mean return {mean} over {episodes_text}.")]
    if not details:
        return "\n".join(lines + _format_constraints(result))
    reported_keys = (
        "mean_return",
        "ci95",
        "episodes",
        "greedy",
        "step",
        "train_seed",
        "feasible",
        "violation",
    )
    lines += progress.format_reward_notices(result)
    lines += _format_details({k: v for k, v in result.items() if k not in reported_keys}, result)
    return "\n".join(lines + _format_constraints(result))


def format_json(result: Mapping[str, object]) -> str:
    """Serializes `result` as strict JSON. The undefined interval of one episode becomes null."""
    return json.dumps(_to_json_value(result), allow_nan=False)


def _format_details(metrics: Mapping[str, object], result: Mapping[str, Any]) -> list[str]:
    """Formats the numeric `metrics` of `result`, with one line for each group or agent."""
    lines: dict[str, list[str]] = {}
    duplicate_keys = scores.find_duplicate_info_keys([result])
    for key, value in metrics.items():
        if isinstance(value, int | float) and key not in duplicate_keys:
            prefix, _, name = messages.escape_line(key).rpartition("/")
            estimate = scores.format_estimate(value, result.get("info_ci95", {}).get(key))
            lines.setdefault(prefix and f"{prefix}: ", []).append(f"{name} {estimate}")
    return [f"  {prefix}{', '.join(fields)}" for prefix, fields in lines.items()]


def _format_constraints(result: Mapping[str, Any]) -> list[str]:
    """Returns a line for each constraint that `result` was checked against."""
    return [
        messages.escape_line(
            f"  {entry['constraint']} is {'satisfied' if entry['satisfied'] else 'violated'}: "
            + scores.format_estimate(entry["value"], entry["ci95"])
        )
        for entry in result.get("constraints", ())
    ]


def _format_seed_ranking(summary: Mapping[str, Any]) -> str:
    feasible_count = sum(result["feasible"] for result in summary["seeds"])
    ranked_seeds = ", ".join(map(str, summary["ranked_seeds"]))
    if not feasible_count:
        return f"No seed is feasible. From the least violation: {ranked_seeds}."
    seed_count = len(summary["seeds"])
    return f"Feasible seeds: {feasible_count} of {seed_count}. From the best: {ranked_seeds}."


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _to_json_value(value: object) -> object:
    """Converts NumPy values to built-in types and non-finite floats to None, recursively."""
    import numpy as np  # Deferred, to keep `tfa-ppo --help` fast.

    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
