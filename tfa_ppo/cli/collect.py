"""Write the episodes of a scripted policy or a run as TFRecords or a table, for --pretrain_from."""

import shlex

from absl import flags as absl_flags

from tfa_ppo._core import messages
from tfa_ppo.cli import evaluate, flags, options
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import SETTINGS, setting_types
from tfa_ppo.training.runtime import process

USAGE = "tfa-ppo collect (RUN | --env=ENV --policy=file.py:name) --output=PATH [--episodes=100]"
POSITIONAL = "root_dir"


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    options.define_policy_source_flags(flag_values)
    flags.define(
        flag_values,
        "output",
        None,
        setting_types.path,
        "A new or empty directory, or a new .csv, .tsv or .parquet file.",
    )
    options.define_evaluation_flags(flag_values, "Episodes to write.")
    options.define_environment_flags(flag_values)


def run(flag_values: absl_flags.FlagValues) -> None:
    """Writes the policy's episodes to `--output`, and prints the command that pretrains on them."""
    if not flag_values.output:
        raise UserError(
            "--output is required. Set it to a directory, such as --output=logs/baseline."
        )
    process.limit_threads(flag_values.threads)
    from tfa_ppo.training.commands import collect

    policy_source, settings = (
        options.load_policy_source(flag_values),
        options.get_environment_settings(flag_values),
    )
    evaluation_options = options.get_evaluation_options(flag_values)
    result = collect.write_episodes(
        policy_source, flag_values.output, settings=settings, **evaluation_options
    )
    print(evaluate.format_result(result, details=False))
    step_count = sum(result["logged_steps"].values())
    print(messages.escape_line(f"Wrote {step_count:,} steps to {flag_values.output}."))
    config, flag_texts = policy_source.config, policy_source.config.to_flags()
    names = [name for name in options.ENVIRONMENT_SETTINGS if name != "eval_env_kwargs"]
    environment_flags = [
        f"--{name}={shlex.quote(flag_texts[name])}"
        for name in names
        if getattr(config, name) != SETTINGS[name]["default"]
    ]
    pretraining_flags = f"--pretrain_from={shlex.quote(flag_values.output)} --root_dir=runs/cloned"
    print(
        "Next:\n  "
        + messages.escape_line(f"tfa-ppo train {' '.join(environment_flags)} {pretraining_flags}")
    )
