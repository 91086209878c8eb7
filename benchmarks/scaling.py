"""Measures the steps/s of one and two workers, with 1 ms of CPU time per environment step.

    python -m benchmarks.scaling

Each worker has the default 8 environments, networks and update, and one thread, as in the CLI.
Needs an idle machine with a core for each worker. Exits with 1 if two workers reach less than 1.6
times the speed of one.
"""

import argparse
import functools
import json
import math
import pathlib
import sys
from typing import Any

import tfa_ppo
from benchmarks import timing

_WARM_UP_ITERATIONS = 2  # The first compiles, and the second fills the caches.
_MIN_SPEEDUP = 1.6


def _read_loopback_bytes() -> float:
    """Returns the loopback interface's byte count, including headers. NaN except on Linux."""
    table = pathlib.Path("/proc/net/dev")
    for line in table.read_text().splitlines() if table.exists() else ():
        name, _, counters = line.partition(":")
        if name.strip() == "lo":
            return int(counters.split()[0])
    return math.nan


def measure_training(workers: int, iterations: int) -> dict[str, float]:
    """Times `iterations` with `workers` workers. Must run in a new process."""
    rows = []

    def record_metrics(row: dict[str, Any]) -> bool:
        rows.append({**row, "bytes": _read_loopback_bytes()})
        return len(rows) < _WARM_UP_ITERATIONS + iterations

    config = tfa_ppo.PPOConfig(
        env="benchmarks.simulators:Burner", workers=workers, threads=1, total_steps=10**9
    )
    tfa_ppo.train(config, record_metrics, verbose=False)
    steps, seconds, sent = (
        rows[-1][key] - rows[_WARM_UP_ITERATIONS - 1][key] for key in ("step", "wall_s", "bytes")
    )
    means = {
        key: sum(row[key] for row in rows[_WARM_UP_ITERATIONS:]) / iterations
        for key in ("collect_s", "update_s", "gradient_steps")
    }
    return {"steps_per_s": steps / seconds, "bytes": sent / iterations / workers, **means}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=12, help="timed iterations of each run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure_training(options.measure, options.iterations)))
        return 0
    run = functools.partial(
        timing.run_module, sys.executable, "scaling", "--iterations", options.iterations
    )
    measurements = {n: functools.partial(run, "--measure", n) for n in ("1", "2")}
    runs = timing.run_interleaved(measurements, options.repeats)
    print("| Workers | Steps/s | Collecting, s an iteration | Updating and waiting, s |")
    for workers, results in runs.items():
        times = " | ".join(
            f"{timing.compute_median(results, key):.3f}" for key in ("collect_s", "update_s")
        )
        print(f"| {workers} | {timing.format_median_range(results, 'steps_per_s')} | {times} |")
    ratio = timing.compute_median(runs["2"], "steps_per_s") / timing.compute_median(
        runs["1"], "steps_per_s"
    )
    print(f"ratio {ratio:.2f} (must reach {_MIN_SPEEDUP})")
    sent, steps = (timing.compute_median(runs["2"], key) for key in ("bytes", "gradient_steps"))
    print(f"each of two workers sends {sent:,.0f} bytes an iteration ({steps:g} gradient steps)")
    return int(ratio < _MIN_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
