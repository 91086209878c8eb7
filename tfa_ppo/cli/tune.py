"""Search for better settings with Optuna, and confirm them on fresh seeds.

It also takes every setting of `tfa-ppo train`. A setting that you pass is not searched, unless
--space names it. The same command continues a search, and more --trials extend it.
"""

import functools
import os
import shlex
import sys
from typing import Any

from absl import flags as absl_flags

from tfa_ppo._core import messages
from tfa_ppo.cli import flags
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import SETTINGS, PPOConfig, setting_types

USAGE = "tfa-ppo tune --env=ENV --root_dir=DIR [--trials=20] [--total_steps=N] [--space=JSON]"
_TUNE_OPTIONS = (
    "trials",
    "space",
    "confirm_top",
    "confirm_seeds",
    "prune",
    "parallel",
    "storage",
    "study",
)
SHOWN = ("env", "root_dir", "total_steps", "eval_episodes", *_TUNE_OPTIONS)


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    define = functools.partial(flags.define, flag_values)
    positive_integer, nonnegative_integer = setting_types.integer(1), setting_types.integer(0)
    define("root_dir", None, setting_types.path, "The search's output directory.")
    define(
        "total_steps", SETTINGS["total_steps"]["default"], positive_integer, "Steps of each trial."
    )
    define(
        "eval_episodes",
        SETTINGS["eval_episodes"]["default"],
        positive_integer,
        "Episodes in each score.",
    )
    define(
        "trials", 20, positive_integer, "Total number of trials, including pruned and failed ones."
    )
    define(
        "space",
        None,
        str,
        """JSON, or a file of it: '{"epochs": [5, 10], "gamma": {"low": 0.9, "high": 0.999, """
        """"log": true}}'. By default, eight settings around their defaults.""",
    )
    define("confirm_top", 3, positive_integer, "Number of best trials to retrain for confirmation.")
    define(
        "confirm_seeds",
        3,
        nonnegative_integer,
        "Number of confirmation seeds; 0 ranks by the trial scores.",
    )
    define("prune", True, setting_types.boolean, "Stop trials that fall behind the median.")
    define(
        "parallel",
        0,
        nonnegative_integer,
        "Number of concurrent runs; 0 derives it from the core count.",
    )
    define("storage", None, str, "A database URL or a journal file that machines share.")
    define("study", "tfa_ppo", str, "The study's name in that storage.")
    define("seeds", None, str, "Not supported; use --confirm_seeds.")
    flags.define_flags(flag_values)


def run(flag_values: absl_flags.FlagValues) -> None:
    """Runs or resumes the search, and prints its tables and the command that trains the best."""
    if flag_values["seeds"].present:
        raise UserError(
            "--seeds does not work with tune. Trials train --seed, and the best are then trained "
            "on --confirm_seeds=N fresh ones."
        )
    from tfa_ppo.training.tuning import directory, tuner

    explicit_settings = {
        name: flag_values[name].value for name in SETTINGS if flag_values[name].present
    }
    options: dict[str, Any] = {name: flag_values[name].value for name in _TUNE_OPTIONS}
    try:
        tuning = tuner.tune(
            PPOConfig.from_dict(explicit_settings), fixed=explicit_settings, **options
        )
    except KeyboardInterrupt, SystemExit:
        print("Run the same command again to continue.", file=sys.stderr)
        raise
    print(tuning)
    if any(trial["state"] == "running" for trial in tuning.trials):
        return
    best_flagfile = os.path.join(flag_values.root_dir, directory.BEST_FLAGFILE_NAME)
    confirmation_directory = os.path.join(flag_values.root_dir, "confirm")
    lines = [
        f"Wrote {best_flagfile}. Next:",
        f"  tfa-ppo train --flagfile={shlex.quote(best_flagfile)} --root_dir=DIR",
    ]
    if os.path.isdir(confirmation_directory):
        lines.append(f"  tfa-ppo plot {shlex.quote(confirmation_directory)}")
    print("\n".join(map(messages.escape_line, lines)))
