"""Evaluate runs and scripted policies on the same episodes, and compare each with the first."""

import dataclasses
import sys

from absl import flags as absl_flags

from tfa_ppo.cli import console, evaluate, flags, options
from tfa_ppo.training.config import setting_types
from tfa_ppo.training.runtime import process

USAGE = "tfa-ppo compare BASELINE OTHER... [--episodes=100] [--json]"
POSITIONAL = "policy"


def define_flags(flag_values: absl_flags.FlagValues) -> None:
    flags.define_repeated(
        flag_values,
        "policy",
        "A run, a directory of seeds, a scripted policy (file.py:name) or random. Repeat the "
        "flag, or pass positional arguments.",
    )
    options.define_checkpoint_flag(flag_values)
    options.define_evaluation_flags(flag_values, "Episodes per scripted policy and per seed.")
    flags.define(flag_values, "json", False, setting_types.boolean, "Print the result as JSON.")
    options.define_constraints_flag(flag_values)
    options.define_environment_flags(flag_values)


def run(flag_values: absl_flags.FlagValues) -> None:
    """Evaluates each `--policy` on the same episodes, and prints the comparison as text or JSON."""
    process.limit_threads(flag_values.threads)
    from tfa_ppo.training import comparison

    # An environment's output must not corrupt the JSON on stdout.
    with console.redirect_stdout_to_stderr():
        settings = options.get_environment_settings(flag_values)
        policy_sources = comparison.load_comparable_policies(
            flag_values.policy, flag_values.checkpoint, settings
        )
        process.load_tensorflow()
        result = comparison.evaluate_policy_sources(
            policy_sources,
            constraints=options.get_constraints(flag_values),
            log_progress=_print_to_stderr,
            **options.get_evaluation_options(flag_values),
        )
    print(evaluate.format_json(dataclasses.asdict(result)) if flag_values.json else result)


def _print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
