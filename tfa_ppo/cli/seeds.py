"""`tfa-ppo train --seeds`: trains and evaluates each seed, and aggregates the results."""

import functools
import shlex
from collections.abc import Sequence
from pathlib import Path

from tfa_ppo._core import messages
from tfa_ppo._storage import atomic_files, migrations, versioned_json
from tfa_ppo.cli import evaluate
from tfa_ppo.errors import TrainingError
from tfa_ppo.training.commands.scores import aggregate_seed_results, evaluate_run
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.multi_run.seeds import SUMMARY_FILE_NAME, MultiSeedTrainer
from tfa_ppo.training.reporting import progress
from tfa_ppo.training.run_directory.directory import OverwriteOptions
from tfa_ppo.training.runtime import process


def train(config: PPOConfig, seeds: Sequence[int], overwrite_options: OverwriteOptions) -> int:
    """Trains and evaluates every seed, prints the summary and returns the exit status."""
    root = Path(str(config.root_dir))
    training = MultiSeedTrainer(config, seeds, overwrite_options, progress.ProgressDisplay())
    # The children inherit the limit, before their NumPy loads.
    process.limit_threads(training.config.threads)
    scores = training.run(functools.partial(evaluate_run, episodes=config.eval_episodes))
    if not scores:
        if training.is_overwrite_required:
            print("Stopped before any seed began. The previous runs are unchanged.")
        else:
            command = (
                "it again without --overwrite"
                if overwrite_options.overwrite
                else "the same command again"
            )
            print(f"Stopped and saved. Run {command} to continue.")
        return 128 + (training.signals.received or 0)
    summary, quoted_root = aggregate_seed_results(scores), shlex.quote(str(root))
    print(evaluate.format_result(summary, details=False))
    try:
        with atomic_files.write_atomically(root / SUMMARY_FILE_NAME) as file:
            header = versioned_json.create_header(migrations.SEEDS_SUMMARY)
            file.write(evaluate.format_json(header | summary).encode() + b"\n")
    except OSError as error:
        raise TrainingError(f"Cannot write {root / SUMMARY_FILE_NAME}: {error.strerror}.") from None
    paths = f"  runs     {root / 'seed_N'}\n  summary  {root / SUMMARY_FILE_NAME}"
    commands = f"  tfa-ppo plot {quoted_root}\n  tfa-ppo evaluate --root_dir={quoted_root}"
    print(messages.escape_controls(f"{paths}\nNext:\n{commands}"))
    return 0
