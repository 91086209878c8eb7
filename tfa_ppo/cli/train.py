"""Train a policy, or continue the run in --root_dir."""

import os
import shlex
from typing import TYPE_CHECKING

from absl import flags as absl_flags

from tfa_ppo._core import messages
from tfa_ppo.cli import flags
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import SETTINGS, PPOConfig, setting_types
from tfa_ppo.training.distributed import cluster_spec
from tfa_ppo.training.reporting import progress
from tfa_ppo.training.run_directory import metadata as run_metadata
from tfa_ppo.training.runtime import process
from tfa_ppo.training.runtime.stop_signals import StopSignals

if TYPE_CHECKING:
    from tfa_ppo.training.restore import Run

USAGE = "tfa-ppo train --env=ENV --root_dir=DIR [--flag=value ...]"


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    flags.define(
        flag_values,
        "seeds",
        None,
        setting_types.sequence(SETTINGS["seed"]["convert"]),
        "Train each of these seeds (0,1,2) in ROOT_DIR/seed_N, concurrently, and summarize them.",
    )
    for name, help in (
        ("overwrite", "Replace the run in --root_dir. A directory with no run is never modified."),
        ("allow_changes", "Continue with another learning rate, entropy weight or --env_kwargs."),
    ):
        flags.define(flag_values, name, False, setting_types.boolean, help)
    flags.define_flags(flag_values)


def run(flag_values: absl_flags.FlagValues) -> int:
    """Trains or resumes the run, or each of `--seeds`; prints a summary, returns the exit code."""
    from tfa_ppo.training.run_directory.directory import OverwriteOptions

    config = _create_config(flag_values)
    overwrite_options = OverwriteOptions(flag_values.overwrite, flag_values.allow_changes)
    cluster = cluster_spec.read_tf_config()
    if flag_values.seeds is not None:
        if cluster and cluster.size > 1:
            raise UserError("--seeds does not work with TF_CONFIG; start one cluster a --seed.")
        from tfa_ppo.cli import seeds

        return seeds.train(config, flag_values.seeds, overwrite_options)
    process.limit_threads(cluster_spec.get_thread_count(config))
    from tfa_ppo.training.engine import loop

    signals = StopSignals()
    result = loop.run(
        config,
        signals=signals,
        overwrite_options=overwrite_options,
        display=progress.ProgressDisplay(),
        create_trainer=loop.create_trainer_for_process,
    )
    print(
        "This worker is done."
        if cluster and cluster.rank
        else messages.escape_controls(_format_summary(result))
    )
    return 0 if result.finished or not signals.received else 128 + signals.received


def _create_config(flag_values: absl_flags.FlagValues) -> PPOConfig:
    """Returns the config of the flags; without --env, they override the run in --root_dir."""
    settings = {name: flag_values[name].value for name in SETTINGS if flag_values[name].present}
    root_dir = settings.get("root_dir")
    if root_dir:
        seeds = run_metadata.list_seed_directories(root_dir)
        if seeds and flag_values.seeds is None and not run_metadata.is_run(root_dir):
            seed_list = ",".join(directory.name.removeprefix("seed_") for directory in seeds)
            raise UserError(
                f"{root_dir} holds several seeds. To continue them, add --seeds={seed_list}."
            )
        stored = seeds[0] if seeds and flag_values.seeds else root_dir
        if not settings.get("env") and run_metadata.is_run(stored):
            settings = {**run_metadata.read(stored)["flags"], **settings}
    if not settings.get("env"):
        raise UserError("No environment was given. Name one, such as --env=CartPole-v1.")
    if not root_dir:
        raise UserError("No run directory was given. Name one, such as --root_dir=runs/first.")
    for name, value in settings.items():
        if setting_types.OBJECT_PLACEHOLDER in str(value) and name != "init_from":
            raise UserError(f"This run's {name} holds a Python object; continue it from Python.")
    return PPOConfig.from_dict(settings)


def _format_summary(result: "Run") -> str:
    """Returns the closing message: the run's status, its output paths and the next commands."""
    if not result.step and result.config.total_steps:
        return "Stopped before the first iteration; nothing was written."
    directory = str(result.root_dir)
    quoted_directory = shlex.quote(directory)
    if not result.step:
        status_line = "Saved the run at step 0; raise --total_steps to train it."
    elif result.finished:
        status_line = f"Trained for {result.step:,} steps in {result.metrics['wall_s']:,.1f} s."
    else:
        status_line = f"Stopped and saved at step {result.step:,} of {result.config.total_steps:,}"
        status_line += f": {result.stop_reason.rstrip('.')}." if result.stop_reason else "."
    commands = [
        f"tfa-ppo evaluate --root_dir={quoted_directory}",
        f"tfa-ppo plot {quoted_directory}",
    ]
    if not result.step:
        commands.pop()
    if not result.finished and not result.stop_reason:
        commands = [f"tfa-ppo train --root_dir={quoted_directory}    # continues the run"]
    output_names = {
        "policy": "saved_model",
        "checkpoints": "checkpoints",
        "metrics": "metrics.jsonl",
        "flags": "flags.txt",
    }
    return "\n".join(
        [
            status_line,
            *progress.format_reward_notices(result.description),
            *(
                f"  {label:<13}{os.path.join(directory, name)}"
                for label, name in output_names.items()
            ),
            "Next:",
            *(
                f"  {command}"
                for command in [*commands, f"tensorboard --logdir={quoted_directory}"]
            ),
        ]
    )
