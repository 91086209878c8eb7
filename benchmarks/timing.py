"""Times subprocesses (the `tfa-ppo` command or a benchmark module), and summarizes the runs."""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.peers import ROOT
from benchmarks.workloads import Workload

Runs = dict[str, list[dict[str, Any]]]
_WARM_UP_ITERATIONS = 2  # The first compiles, and the second fills the caches.


def _run_command(command: Sequence[str], **environment: str) -> tuple[str, float]:
    """Returns the stdout of `command`, and its peak resident memory in MB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=output, stderr=errors, env={**os.environ, **environment}
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-2000:]}")
        return output.read(), usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def time_python_process(*arguments: str) -> dict[str, Any]:
    """Times a Python process with `arguments`, from start to exit."""
    start_time = time.perf_counter()
    _run_command([sys.executable, *arguments])
    return {"seconds": time.perf_counter() - start_time}


def run_module(python: str, name: str, *arguments: Any, **environment: str) -> dict[str, Any]:
    """Runs `benchmarks.<name>`, and returns the JSON of its last output line plus `peak_mb`."""
    command = [python, "-m", f"benchmarks.{name}", *map(str, arguments)]
    output, peak_mb = _run_command(command, **environment)
    return {**json.loads(output.splitlines()[-1]), "peak_mb": peak_mb}


def get_workload_flags(workload: Workload, backend: str) -> dict[str, Any]:
    """Returns the flags for `workload`. Logging and normalization keep their defaults."""
    names = ("env", "num_envs", "rollout_steps", "epochs", "batch_size")
    flags = {name: getattr(workload, name) for name in names}
    flags |= {"hidden_sizes": ",".join(map(str, workload.hidden_sizes)), "env_backend": backend}
    flags["layer_norm"] = False  # The peers have no layer normalization.
    if workload.memory_size:
        flags |= {"memory": "lstm", "memory_size": workload.memory_size}
    return flags | ({"atari_preprocessing": True, "frame_stack": 4} if workload.is_atari else {})


def time_workload(workload: Workload, backend: str, iterations: int) -> dict[str, Any]:
    return time_train_command(
        get_workload_flags(workload, backend)
        | {"total_steps": (iterations + _WARM_UP_ITERATIONS) * workload.rows}
    )


def time_train_command(flags: dict[str, Any]) -> dict[str, Any]:
    """Times `tfa-ppo train` by its own `metrics.jsonl`. Boundary rows do not count as steps."""
    with tempfile.TemporaryDirectory() as directory:
        flags = flags | {"root_dir": f"{directory}/run"}
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        _, peak_mb = _run_command([sys.executable, "-m", "tfa_ppo", "train", *arguments])
        lines = pathlib.Path(directory, "run", "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    start, timed_rows = rows[_WARM_UP_ITERATIONS - 1], rows[_WARM_UP_ITERATIONS:]
    seconds = rows[-1]["wall_s"] - start["wall_s"]
    result = {
        "steps_per_s": (rows[-1]["step"] - start["step"]) / seconds,
        "first_s": rows[0]["wall_s"],
        "peak_mb": peak_mb,
    }
    for phase in ("collect", "update"):
        if f"{phase}_s" in start:
            result[f"{phase}_share"] = sum(row[f"{phase}_s"] for row in timed_rows) / seconds
    return result


def run_interleaved(measurements: dict[str, Callable[[], dict[str, Any]]], repeats: int) -> Runs:
    """Calls each of `measurements` in turn, `repeats` times, and returns the results by name."""
    runs: Runs = {name: [] for name in measurements}
    for _ in range(repeats):
        for name, measure in measurements.items():
            runs[name].append(measure())
            print(name, runs[name][-1], file=sys.stderr)
    return runs


def compute_median(runs: Sequence[dict[str, Any]], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def format_median_range(runs: Sequence[dict[str, Any]], key: str) -> str:
    """Formats the values of `key` in `runs` as "median (min-max)"."""
    values = [run[key] for run in runs]
    digits = 1 if compute_median(runs, key) < 100 else 0
    low, middle, high = (
        f"{x:,.{digits}f}" for x in (min(values), compute_median(runs, key), max(values))
    )
    return f"{middle} ({low}-{high})"
