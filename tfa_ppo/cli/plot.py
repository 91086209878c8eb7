"""Draw learning curves, with a band across seeds."""

import functools
import os
from typing import Any

from absl import flags as absl_flags

from tfa_ppo._core import messages
from tfa_ppo.cli import flags
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import setting_types

USAGE = "tfa-ppo plot RUN... [--metric=NAME,...] [--log_y] [--baseline=N] [--output=FILE]"
POSITIONAL = "root_dir"
_PLOT_OPTIONS = ("metric", "x", "log_x", "log_y", "baseline", "points", "labels", "title")


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    flags.define_repeated(
        flag_values,
        "root_dir",
        "A run, a directory of seeds, or a parent of several. May be repeated.",
    )
    string_list = setting_types.sequence(str)
    axis_choice = setting_types.choice("steps", "step", "time")
    define = functools.partial(flags.define, flag_values)
    define(
        "metric",
        (),
        string_list,
        "Keys of metrics.jsonl, a panel each. Default: episode_return; in self-play, eval_return.",
    )
    define("x", "steps", axis_choice, "The horizontal axis: steps or time.")
    define("log_x", False, setting_types.boolean, "Make the x axis logarithmic.")
    define("log_y", False, setting_types.boolean, "Logarithmic y axis; values may be negative.")
    define(
        "baseline",
        None,
        _parse_baselines,
        "A reference line for the first metric: 200, or several by name: scripted=200,random=20.",
    )
    define(
        "points",
        100,
        setting_types.integer(2, 100_000),
        "Rows are averaged into this many points; fewer is smoother.",
    )
    define("labels", (), string_list, "Names for the legend, one per run.")
    define("title", None, str, "The figure's title.")
    define(
        "output",
        None,
        setting_types.path,
        "A .png, .svg or .pdf file. By default curves.png: in the run if there is one, else here.",
    )


def run(flag_values: absl_flags.FlagValues) -> None:
    """Writes the learning curves of the runs to `--output`, by default `curves.png`."""
    directories = [os.path.expanduser(directory) for directory in flag_values.root_dir]
    if not directories:
        raise UserError(f"Name at least one run. Usage: {USAGE}")
    from tfa_ppo.training.reporting import plotting

    output = flag_values.output or os.path.join(
        directories[0] if len(directories) == 1 else "", "curves.png"
    )
    options: dict[str, Any] = {name: flag_values[name].value for name in _PLOT_OPTIONS}
    plotting.plot(directories, output, **options)
    print(messages.escape_line(f"Wrote {output}"))


def _parse_baselines(text: object) -> dict[str, float]:
    """Parses `NAME=VALUE,...` into a dict; a value without a name gets the name "baseline"."""
    baselines = {}
    for item in setting_types.sequence(str)(text):
        name, _, value_text = item.rpartition("=")
        if (name or "baseline") in baselines:
            raise ValueError(
                "several baselines need different names, such as scripted=200,random=20"
            )
        baselines[name or "baseline"] = setting_types.real()(value_text)
    return baselines
