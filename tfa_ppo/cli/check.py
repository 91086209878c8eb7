"""Test an environment with random actions and a short training run, and report any problems."""

import os

from absl import flags as absl_flags

from tfa_ppo._core import messages
from tfa_ppo.cli import flags
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import PPOConfig, setting_types
from tfa_ppo.training.runtime import process

USAGE = "tfa-ppo check --env=ENV [--steps=1000]"
POSITIONAL = "env"
# Every training flag is accepted and applies to the test run. `--help` lists only these.
SHOWN = (
    "steps",
    "env",
    "seed",
    "env_backend",
    "env_kwargs",
    "max_episode_steps",
    "wrappers",
    "frame_stack",
    "atari_preprocessing",
    "entity_fields",
    "entity_actions",
    "max_entities",
    "max_edges",
    "env_timeout",
)


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    flags.define(flag_values, "steps", 1000, setting_types.integer(1), "Number of random steps.")
    flags.define_flags(flag_values)
    flag_values.set_default("env_timeout", 60)


def run(flag_values: absl_flags.FlagValues) -> int:
    """Prints the findings for `--env`, and returns exit status 1 if any is an error, else 0."""
    config = PPOConfig.from_flags(flag_values)
    if config.env is None:
        raise UserError(f"No environment was given. Usage: {USAGE}")
    os.environ.pop("TF_CONFIG", None)  # The test run must not join a cluster.
    process.load_tensorflow()
    from tfa_ppo.training.commands import check

    findings = []
    for finding in check.check_run(config, flag_values.steps):
        print(messages.escape_controls(str(finding)), flush=True)
        findings.append(finding)
    error_count = sum(finding.severity == "error" for finding in findings)
    warning_count = sum(finding.severity == "warning" for finding in findings)
    conclusion = "is not ready for training" if error_count else "is ready for training"
    print(
        f"{messages.escape_line(config.env)} {conclusion} "
        f"(errors: {error_count}, warnings: {warning_count})."
    )
    return int(error_count > 0)
