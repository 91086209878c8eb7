"""Trains the flagfiles of docs/results.md on five seeds, and prints that page's table.

    python -m benchmarks.learning [--only=hopper,pendulum] [--root_dir=runs/results] [--chart=FILE]

Rerun it to resume. The score is the final greedy policy's mean return over 30 episodes.
"""

import argparse
import json
import pathlib
import subprocess
import sys
from typing import Any

from benchmarks.peers import ROOT

EXPERIMENTS = (
    *("halfcheetah", "hopper", "walker2d", "ant", "humanoid"),
    *("lunarlander", "mountaincar", "acrobot", "pendulum"),
)


def train_seeds(name: str, directory: pathlib.Path, seeds: str) -> None:
    flagfile = ROOT / "specs" / "experiments" / f"{name}.flags"
    flags = [
        f"--flagfile={flagfile}",
        f"--root_dir={directory}",
        f"--seeds={seeds}",
        "--eval_episodes=30",
    ]
    subprocess.run(
        [sys.executable, "-m", "tfa_ppo", "train", *flags], check=True, stdout=sys.stderr
    )


def read_histories(directory: pathlib.Path) -> list[list[dict[str, Any]]]:
    files = sorted(directory.glob("seed_*/metrics.jsonl"))
    return [[json.loads(line) for line in file.read_text().splitlines()] for file in files]


def format_table_row(directory: pathlib.Path) -> str:
    summary = json.loads((directory / "summary.json").read_text())
    minutes = min(rows[-1]["wall_s"] for rows in read_histories(directory)) / 60
    seed_returns = ", ".join(f"{seed['mean_return']:.0f}" for seed in summary["seeds"])
    mean = f"{summary['mean_return']:,.1f} ± {summary['ci95'] or 0:,.1f}"
    return f"| `{directory.name}.flags` | {mean} | {seed_returns} | {minutes:.1f} |"


def plot_curves(directories: list[pathlib.Path], path: pathlib.Path) -> None:
    from matplotlib import ticker
    from matplotlib.figure import Figure

    from tfa_ppo.training.reporting import curves

    columns = min(len(directories), 5)
    rows = -(-len(directories) // columns)
    figure = Figure(figsize=(2.8 * columns, 2.3 * rows), layout="constrained")
    for index, directory in enumerate(directories, 1):
        axes = figure.add_subplot(rows, columns, index, title=directory.name)
        for history in read_histories(directory):
            seed = curves.compute_curve([history], "episode_return", "step", 40)
            axes.plot(seed.x, seed.mean, color="#2a6fbb", alpha=0.3, linewidth=0.8)
        mean = curves.compute_curve(read_histories(directory), "episode_return", "step", 40)
        axes.plot(mean.x, mean.mean, color="#2a6fbb", linewidth=2)
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("steps")
    figure.supylabel("training return: each seed and the mean")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default=",".join(EXPERIMENTS), help="default: %(default)s")
    parser.add_argument("--seeds", default="0,1,2,3,4")
    parser.add_argument("--root_dir", type=pathlib.Path, default=pathlib.Path("runs/results"))
    parser.add_argument("--chart", type=pathlib.Path, help="draw the curves to this image")
    options = parser.parse_args()
    directories = [options.root_dir / name for name in options.only.split(",")]
    for directory in directories:
        if not (directory / "summary.json").exists():
            train_seeds(directory.name, directory, options.seeds)
    print(
        "| Flagfile | Mean ± 95% interval | Each seed | Minutes, fastest seed |\n|---|---|---|---|"
    )
    print("\n".join(map(format_table_row, directories)))
    if options.chart:
        plot_curves(directories, options.chart)


if __name__ == "__main__":
    main()
