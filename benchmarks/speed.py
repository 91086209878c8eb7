"""Times tfa_ppo against other libraries, and prints the tables of docs/speed.md.

    python -m benchmarks.speed [--only=small,buffers] [--repeats=3] [--chart=docs/speed.png]

Each peer library is installed in its own virtual environment. Its runs alternate with tfa_ppo's,
on the same workload, each in a new process. Use an idle machine.
"""

import argparse
import compileall
import functools
import json
import pathlib
import statistics
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks import peers, timing
from benchmarks.timing import Runs
from benchmarks.workloads import WORKLOADS

PACKAGE = "tfa_ppo"
# These share Stable-Baselines3's environment and script. The values are their packages.
SB3_FAMILY = {"sb3": "stable_baselines3", "sb3_contrib": "sb3_contrib", "sbx": "sbx"}
PEER_NAMES = {
    "sb3": "Stable-Baselines3",
    "sb3_contrib": "SB3-Contrib",
    "sbx": "SBX",
    "rejax": "rejax",
    "tf_agents": "TF-Agents",
}


class Comparison(NamedTuple):
    title: str
    peer: str
    workload: str = ""
    iterations: tuple[int, int] = (0, 0)  # For tfa_ppo and the peer: up to ten seconds each.


COMPARISONS = {
    "small": Comparison("small, Gymnasium", "sb3", "small", (200, 45)),
    "small-sbx": Comparison("small, Gymnasium", "sbx", "small", (200, 60)),
    "recurrent": Comparison("recurrent, Gymnasium", "sb3_contrib", "recurrent", (60, 5)),
    "mujoco": Comparison("mujoco, Gymnasium", "sb3", "mujoco", (12, 2)),
    "wide-graph": Comparison("wide, in-graph", "rejax", "wide", (280, 160)),
    "small-graph": Comparison("small, in-graph", "rejax", "small", (1100, 1100)),
    "ported": Comparison("TF-Agents script", "tf_agents"),
    "256x256": Comparison("256x256 network", "sb3", "256x256", (8, 3)),
    "atari": Comparison("Atari CNN", "sb3", "atari", (2, 1)),
}
_LEGACY_KERAS = {"TF_USE_LEGACY_KERAS": "1"}


def create_measurements(name: str, get_interpreter: Callable[[str], str]) -> dict[str, Any]:
    """Returns, by library, a function that runs the benchmark `name` once."""
    partial = functools.partial
    if name == "buffers":
        pythons = {PACKAGE: sys.executable} | {
            p: get_interpreter(p) for p in ("tf_agents", "cpprb", "flashbax")
        }
        return {
            library: partial(
                timing.run_module, python, "buffers", f"--library={library}", **_LEGACY_KERAS
            )
            for library, python in pythons.items()
        }
    if name == "actions":
        return {
            PACKAGE: partial(
                timing.run_module, sys.executable, "eager_action", f"--package={PACKAGE}"
            ),
            "tf_agents": partial(
                timing.run_module,
                get_interpreter("tf_agents"),
                "eager_action",
                "--package=tf_agents",
                **_LEGACY_KERAS,
            ),
        }
    if name == "start":
        compileall.compile_dir(peers.ROOT / PACKAGE, quiet=1)  # As pip does on installation.
        return {
            PACKAGE: time_one_iteration,
            "import": partial(timing.time_python_process, "-c", "import tensorflow"),
        }
    comparison = COMPARISONS[name]
    python = get_interpreter("sb3" if comparison.peer in SB3_FAMILY else comparison.peer)
    if name == "ported":
        return {
            PACKAGE: partial(
                timing.run_module, sys.executable, "ported_script", f"--package={PACKAGE}"
            ),
            comparison.peer: partial(
                timing.run_module, python, "ported_script", "--package=tf_agents", **_LEGACY_KERAS
            ),
        }
    backend, script_name = (
        ("graph", "rejax_ppo") if comparison.peer == "rejax" else ("gymnasium", "sb3")
    )
    package = [SB3_FAMILY[comparison.peer]] if comparison.peer in SB3_FAMILY else []
    return {
        PACKAGE: partial(
            timing.time_workload, WORKLOADS[comparison.workload], backend, comparison.iterations[0]
        ),
        comparison.peer: partial(
            timing.run_module,
            python,
            f"peers.{script_name}",
            comparison.workload,
            comparison.iterations[1],
            *package,
        ),
    }


def time_one_iteration() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        flags = ("--env=CartPole-v1", "--total_steps=1", f"--root_dir={directory}/run")
        return timing.time_python_process("-m", PACKAGE, "train", *flags)


def compute_speedup(runs: Runs, peer: str) -> float:
    return timing.compute_median(runs[PACKAGE], "steps_per_s") / timing.compute_median(
        runs[peer], "steps_per_s"
    )


def print_comparisons(results: dict[str, Runs]) -> None:
    print(
        "| Work | Ours, steps/s | Peer | Peer's steps/s | Ratio "
        "| Warm-up, s | Peak MB | Collect, update, rest |"
    )
    print("|---" * 8 + "|")
    for name, runs in results.items():
        comparison, actual = COMPARISONS[name], runs[PACKAGE]
        paired_cells = [
            " / ".join(
                f"{timing.compute_median(r, key):,.{digits}f}" if key in r[0] else "-"
                for r in runs.values()
            )
            for key, digits in (("first_s", 1), ("peak_mb", 0))
        ]
        time_fractions = "-"
        if "collect_share" in actual[0]:
            phase_fractions = [
                timing.compute_median(actual, f"{phase}_share") for phase in ("collect", "update")
            ]
            time_fractions = ", ".join(
                f"{fraction:.0%}" for fraction in (*phase_fractions, 1 - sum(phase_fractions))
            )
        rates = [
            timing.format_median_range(case_runs, "steps_per_s") for case_runs in runs.values()
        ]
        cells = [
            comparison.title,
            rates[0],
            PEER_NAMES[comparison.peer],
            rates[1],
            f"{compute_speedup(runs, comparison.peer):.1f}x",
        ]
        print("|", " | ".join([*cells, *paired_cells, time_fractions]), "|")


def print_buffers(runs: Runs) -> None:
    print(
        "\n| Call, microseconds |", " | ".join(runs), "| Ratio |\n" + "|---" * (len(runs) + 2) + "|"
    )
    ratios = {}
    for call in (key for key in runs[PACKAGE][0] if key.startswith(("py_", "tf_"))):
        reference_library = "cpprb" if call.startswith("py_") else "tf_agents"
        ratios[call] = timing.compute_median(runs[reference_library], call) / timing.compute_median(
            runs[PACKAGE], call
        )
        cells = [
            timing.format_median_range(case_runs, call) if call in case_runs[0] else ""
            for case_runs in runs.values()
        ]
        print(f"| `{call}` |", " | ".join(cells), f"| {ratios[call]:.1f}x {reference_library} |")
    mean = statistics.geometric_mean(x for call, x in ratios.items() if call.startswith("tf_"))
    print(f"\nGeometric mean of the TF calls: {mean:.1f}x.")
    growth = [run["growth"] for run in runs[PACKAGE]]
    print("Growth:", {key: round(timing.compute_median(growth, key), 3) for key in growth[0]})


def print_actions(runs: Runs) -> None:
    print("\n| Call, microseconds | Ours | TF-Agents | Ratio |\n|---|---|---|---|")
    for call in (key for key in runs[PACKAGE][0] if key.endswith("action")):
        actual, reference = (timing.compute_median(case_runs, call) for case_runs in runs.values())
        cells = " | ".join(
            timing.format_median_range(case_runs, call) for case_runs in runs.values()
        )
        print(f"| `{call}` | {cells} | {reference / actual:.1f}x |")


def print_startup_time(runs: Runs) -> None:
    actual, baseline = (
        timing.format_median_range(case_runs, "seconds") for case_runs in runs.values()
    )
    ratio = timing.compute_median(runs[PACKAGE], "seconds") / timing.compute_median(
        runs["import"], "seconds"
    )
    print(
        f"\nA run of one iteration: {actual} s. Importing TensorFlow: {baseline} s. "
        f"Ratio: {ratio:.2f}."
    )


OTHER_BENCHMARKS = {"buffers": print_buffers, "actions": print_actions, "start": print_startup_time}


def plot_speedups(results: dict[str, Runs], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    labels = [
        f"{COMPARISONS[name].title}\nagainst {PEER_NAMES[COMPARISONS[name].peer]}"
        for name in results
    ]
    ratios = [compute_speedup(runs, COMPARISONS[name].peer) for name, runs in results.items()]
    axes.bar_label(axes.barh(labels, ratios, color="#2a6fbb"), fmt="%.1fx", padding=3)
    axes.axvline(1, color="#555555", linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("tfa_ppo's steps/s over the peer's (dashed: equal)")
    figure.savefig(path, dpi=110)


def main() -> None:
    choices = [*COMPARISONS, *OTHER_BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default=",".join(choices), help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers_dir", type=pathlib.Path, default=peers.DEFAULT_DIRECTORY)
    parser.add_argument("--json", type=pathlib.Path, help="keep every measurement in this file")
    parser.add_argument("--chart", type=pathlib.Path, help="draw the ratios to this image")
    options = parser.parse_args()
    names = options.only.split(",")
    if unknown := set(names) - set(choices):
        parser.error(f"unknown work {sorted(unknown)}; choose from {choices}")
    get_interpreter = functools.partial(
        peers.ensure_interpreter, directory=options.peers_dir.resolve()
    )
    # Installs the peers before any timing.
    entries = {name: create_measurements(name, get_interpreter) for name in names}
    results = {
        name: timing.run_interleaved(measurements, options.repeats)
        for name, measurements in entries.items()
    }
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    other_results = {name: results.pop(name) for name in OTHER_BENCHMARKS if name in results}
    if results:
        print_comparisons(results)
    for name, runs in other_results.items():
        OTHER_BENCHMARKS[name](runs)
    if options.chart:
        plot_speedups(results, options.chart)


if __name__ == "__main__":
    main()
