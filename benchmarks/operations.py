"""Trains the tasks of docs/operations.md on three seeds, and prints that page's table.

    python -m benchmarks.operations [--only=job_shop,routing] [--root_dir=runs/operations]

Rerun it to resume. Each final greedy policy runs the same 500 episodes as the scripted policy.
"""

import argparse
import dataclasses
import pathlib
import subprocess
import sys

import tfa_ppo
from benchmarks.peers import ROOT

EPISODE_COUNT = 500


@dataclasses.dataclass(frozen=True)
class Experiment:
    """How the flagfile of the same name in `specs/experiments/` is trained and compared.

    Attributes:
        baseline: The scripted policy.
        env_kwargs: The environment's arguments in each comparison.
        clones_baseline: Whether training starts from a CSV of the baseline's decisions.
    """

    baseline: str
    env_kwargs: tuple[dict[str, int], ...] = ({},)
    clones_baseline: bool = False


_SELECT_ORDER = "drivers.replenishment_env:select_order"
_DEFAULT_SIZE = {"slot_count": 16}
_LARGER_SIZE = {"slot_count": 16, "min_products": 10, "max_products": 12}
EXPERIMENTS = {
    "replenishment": Experiment(_SELECT_ORDER, (_DEFAULT_SIZE, _LARGER_SIZE)),
    "replenishment_clone": Experiment(_SELECT_ORDER, (_DEFAULT_SIZE,), clones_baseline=True),
    "job_shop": Experiment("drivers.job_shop_env:select_job"),
    "routing": Experiment("drivers.routing_env:select_nearest_customer"),
}


def run_command(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "tfa_ppo", *arguments], check=True, stdout=sys.stderr)


def train_seeds(experiment: Experiment, directory: pathlib.Path, seeds: str) -> None:
    flagfile = ROOT / "specs" / "experiments" / f"{directory.name}.flags"
    flags = [f"--flagfile={flagfile}", f"--root_dir={directory}", f"--seeds={seeds}"]
    if experiment.clones_baseline:
        table = directory.with_suffix(".csv")
        if not table.exists():
            env_flags = [
                line for line in flagfile.read_text().split("\n") if line.startswith("--env")
            ]
            run_command(
                "collect", *env_flags, f"--policy={experiment.baseline}", f"--output={table}"
            )
        flags.append(f"--pretrain_from={table}")
    run_command("train", *flags)


def format_table_row(baseline: str, directory: pathlib.Path, env_kwargs: dict[str, int]) -> str:
    scripted, trained = tfa_ppo.compare(
        [baseline, str(directory)], episodes=EPISODE_COUNT, env_kwargs=env_kwargs
    ).rows
    percent = 100 / abs(scripted["mean_return"])
    cells = [
        f"{directory.name} {env_kwargs or ''}",
        f"{scripted['mean_return']:,.5g}",
        f"{trained['mean_return']:,.5g}",
        f"{trained['difference'] * percent:+.1f}% ± {trained['difference_ci95'] * percent:.1f}",
        ", ".join(f"{seed['mean_return']:,.5g}" for seed in trained["results"]),
    ]
    if (key := "info/final/fill_rate") in trained:
        seed_values = ", ".join(f"{seed[key]:.4f}" for seed in trained["results"])
        cells.append(f"{trained[key]:.4f} ({seed_values}); scripted {scripted[key]:.4f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default=",".join(EXPERIMENTS), help="default: %(default)s")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--root_dir", type=pathlib.Path, default=pathlib.Path("runs/operations"))
    options = parser.parse_args()
    print("| Task | Scripted | PPO | Difference | Each seed | Fill rate |\n" + "|---" * 6 + "|")
    for name in options.only.split(","):
        experiment, directory = EXPERIMENTS[name], options.root_dir / name
        if not (directory / "summary.json").exists():
            train_seeds(experiment, directory, options.seeds)
        for env_kwargs in experiment.env_kwargs:
            print(format_table_row(experiment.baseline, directory, env_kwargs), flush=True)


if __name__ == "__main__":
    main()
