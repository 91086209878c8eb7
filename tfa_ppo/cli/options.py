"""Flags shared by the subcommands that load a trained run or a scripted policy."""

import functools
import os
import pathlib
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags

from tfa_ppo.cli import flags
from tfa_ppo.errors import UserError
from tfa_ppo.training.commands.scores import ENVIRONMENT_SETTINGS
from tfa_ppo.training.config import SETTINGS, setting_types
from tfa_ppo.training.config.constraints import constraint_list
from tfa_ppo.training.runtime import process

if TYPE_CHECKING:
    from tfa_ppo.training.commands.policy_sources import PolicySource
    from tfa_ppo.training.restore import Run


def define_run_flags(flag_values: absl_flags.FlagValues) -> None:
    """Defines `--root_dir` and `--checkpoint`."""
    flags.define(flag_values, "root_dir", None, setting_types.path, "The run directory.")
    define_checkpoint_flag(flag_values)


def define_checkpoint_flag(flag_values: absl_flags.FlagValues) -> None:
    """Defines `--checkpoint`."""
    flags.define(
        flag_values,
        "checkpoint",
        "last",
        str,
        "Which policy: last, best (kept by --eval_every) or the step of a kept checkpoint.",
    )


def define_policy_source_flags(flag_values: absl_flags.FlagValues) -> None:
    """Defines `--root_dir`, `--checkpoint` and `--policy`."""
    define_run_flags(flag_values)
    policy_help = "Instead of a run: a scripted policy (file.py:name or module:name) or random."
    flags.define(flag_values, "policy", None, str, f"{policy_help} Requires --env.")


def define_evaluation_flags(flag_values: absl_flags.FlagValues, episodes_help: str) -> None:
    """Defines `--episodes`, with the help text `episodes_help`, `--greedy` and `--seed`."""
    define = functools.partial(flags.define, flag_values)
    define("episodes", 100, setting_types.integer(1), episodes_help)
    define(
        "greedy", True, setting_types.boolean, "Take the most probable action; --nogreedy samples."
    )
    define("seed", None, SETTINGS["seed"]["convert"], "Seeds the evaluation episodes.")


def define_environment_flags(flag_values: absl_flags.FlagValues) -> None:
    """Defines the flags that configure a scripted policy's environment, or override a run's."""
    flags.define_flags(flag_values, names=(*ENVIRONMENT_SETTINGS, "threads"))


def define_constraints_flag(flag_values: absl_flags.FlagValues) -> None:
    """Defines `--constraints`."""
    flags.define(
        flag_values,
        "constraints",
        None,
        constraint_list,
        "Bounds to check, such as 'info/final/fill_rate>=0.98'; by default those of the run.",
    )


def get_constraints(flag_values: absl_flags.FlagValues) -> tuple[str, ...] | None:
    """Returns `--constraints`, which may be empty, or None if it was not passed."""
    return (flag_values.constraints or ()) if flag_values["constraints"].present else None


def get_evaluation_options(flag_values: absl_flags.FlagValues) -> dict[str, Any]:
    """Returns `episodes`, `greedy` and `seed`, as keyword arguments of an evaluation."""
    return {name: flag_values[name].value for name in ("episodes", "greedy", "seed")}


def get_environment_settings(flag_values: absl_flags.FlagValues) -> dict[str, object]:
    """Returns the environment settings whose flags were passed explicitly."""
    present_names = (name for name in ENVIRONMENT_SETTINGS if flag_values[name].present)
    return {name: flag_values[name].value for name in present_names}


def load_policy_source(flag_values: absl_flags.FlagValues) -> "PolicySource":
    """Loads the run or scripted policy that the flags specify, then imports TensorFlow."""
    from tfa_ppo.training.commands import policy_sources

    if flag_values.policy and flag_values.root_dir:
        raise UserError(
            f"Both the run {flag_values.root_dir} and --policy were given; name one. To evaluate "
            "a scripted policy in a run's environment, use `tfa-ppo compare RUN file.py:name`."
        )
    if not flag_values.policy and not flag_values.root_dir:
        raise UserError(
            "No run was given. Name its directory: --root_dir=runs/NAME. Or name a scripted "
            "policy: --env=ENV --policy=file.py:name."
        )
    policy = flag_values.policy or pathlib.Path(flag_values.root_dir)
    [policy_source] = policy_sources.load_policy_sources(
        [policy], flag_values.checkpoint, get_environment_settings(flag_values)
    )
    process.load_tensorflow()
    return policy_source


def get_root_dir(flag_values: absl_flags.FlagValues) -> str:
    """Returns `--root_dir`, or raises a `UserError` if it is not set."""
    if not flag_values.root_dir:
        raise UserError("No run was given. Name its directory: --root_dir=runs/NAME.")
    return flag_values.root_dir


def load_run(
    flag_values: absl_flags.FlagValues,
    run_directory: str | os.PathLike[str] | None = None,
    **settings: object,
) -> "Run":
    """Loads the run in `run_directory` or `--root_dir`, then imports TensorFlow.

    Args:
        flag_values: The parsed flags, including `--checkpoint`.
        run_directory: Overrides `--root_dir`.
        **settings: Override the run's stored settings.
    """
    from tfa_ppo.training import restore

    run = restore.load_run(
        run_directory or get_root_dir(flag_values), flag_values.checkpoint, **settings
    )
    process.load_tensorflow()
    return run
