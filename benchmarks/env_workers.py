"""Times training with two worker processes and with none, and the serial fraction.

    python -m benchmarks.env_workers [--only=cartpole,serial] [--repeats=3]

Needs an idle machine with two cores or more.
"""

import argparse
import functools
import itertools
import statistics
import time

import tfa_ppo
from benchmarks import timing

_CONNECT_FOUR = {
    "flagfile": "specs/experiments/connect_four.flags",
    "total_steps": 36_000,
    "eval_every": 0,
}
WORKLOAD_FLAGS = {
    "halfcheetah": {"env": "HalfCheetah-v5", "total_steps": 50_000},
    "cartpole": {"env": "CartPole-v1", "total_steps": 100_000},
    "connect_four": _CONNECT_FOUR,  # Its flagfile limits the update to one thread.
    "connect_four_2_threads": _CONNECT_FOUR | {"threads": 2},
    "connect_four_cnn": {"env": "classic/connect_four-v3", "total_steps": 9_000},
    "uneven": {
        "env": "benchmarks.simulators:Burner",
        "env_kwargs": '{"uneven": true}',
        "total_steps": 8_000,
    },
}
_SLEEPING_WORKERS = (2, 4, 8, 16)
_STEP_SECONDS = 0.001


def print_worker_speedups(names: list[str], repeats: int) -> None:
    """Prints the steps/s of each workload in `names`, with 0 and 2 worker processes."""
    print("| Work | No workers, steps/s | 2 workers | Ratio |\n|---|---|---|---|")
    for name in names:
        measurements = {
            str(n): functools.partial(
                timing.time_train_command, WORKLOAD_FLAGS[name] | {"env_workers": n}
            )
            for n in (0, 2)
        }
        runs = timing.run_interleaved(measurements, repeats).values()
        serial_rate, parallel_rate = (
            timing.compute_median(case_runs, "steps_per_s") for case_runs in runs
        )
        rates = " | ".join(
            timing.format_median_range(case_runs, "steps_per_s") for case_runs in runs
        )
        print(f"| {name} | {rates} | {parallel_rate / serial_rate:.2f}x |", flush=True)


def print_serial_fraction() -> None:
    """Prints the parent's CPU time, which is serial, with one environment per worker."""
    print("\n| Workers | Iteration, ms | Parent, ms | Of that, the update | Parent's share |")
    print("|---" * 5 + "|")
    for workers in _SLEEPING_WORKERS:
        timestamps = []

        def record_timestamps(row: dict, timestamps: list = timestamps) -> None:
            timestamps.append((time.perf_counter(), time.process_time(), row["update_s"]))

        config = tfa_ppo.PPOConfig(
            env="benchmarks.simulators:Sleeper",
            env_kwargs={"seconds": _STEP_SECONDS},
            num_envs=workers,
            env_workers=workers,
            threads=1,
            total_steps=12 * 128 * workers,
        )
        tfa_ppo.train(config, record_timestamps, verbose=False)
        timestamp_pairs = itertools.pairwise(timestamps[1:])
        rows = [(b[0] - a[0], b[1] - a[1], b[2]) for a, b in timestamp_pairs]
        total, parent, update = (1000 * statistics.median(x) for x in zip(*rows, strict=True))
        print(f"| {workers} | {total:.0f} | {parent:.1f} | {update:.1f} | {parent / total:.0%} |")


def main() -> None:
    choices = [*WORKLOAD_FLAGS, "serial"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default=",".join(choices), help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    names = options.only.split(",")
    if unknown := set(names) - set(choices):
        parser.error(f"unknown work {sorted(unknown)}; choose from {choices}")
    print_worker_speedups([name for name in names if name in WORKLOAD_FLAGS], options.repeats)
    if "serial" in names:
        print_serial_fraction()


if __name__ == "__main__":
    main()
