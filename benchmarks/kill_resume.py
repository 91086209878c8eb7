"""Kills training runs at random times, and compares their results with uninterrupted runs.

    python -m benchmarks.kill_resume --runs=50

Each run receives SIGKILL once or twice and is restarted with the same command. Its last checkpoint
(weights, optimizer, normalizers, random streams, environments), its metrics except timings, and
its TensorBoard scalars must be bit-identical to those of an uninterrupted run. POSIX only.
"""

import argparse
import collections
import multiprocessing
import multiprocessing.forkserver
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfa_ppo.cli import main as cli
from tfa_ppo.training.run_directory import metadata as run_metadata
from tfa_ppo.training.run_directory import metrics_log
from tfa_ppo.training.run_directory.checkpoints import Checkpoints
from tfa_ppo.training.runtime import process

_COMMON_FLAGS = (
    "--total_steps=5000 --num_envs=4 --rollout_steps=32 --epochs=2 --batch_size=64 "
    "--hidden_sizes=16 --checkpoint_every=400 --threads=1"
)
CONFIGURATIONS = {
    "gymnasium": "--env=CartPole-v1 --eval_every=2500 --eval_episodes=2",
    "in-graph": "--env=CartPole-v1 --env_backend=graph",
    "recurrent": "--env=Pendulum-v1 --memory=lstm --memory_size=8 --sequence_length=8",
    "self-play": "--env=pettingzoo.classic.tictactoe_v3:env --snapshot_every=3",
    "workers": "--env=Pendulum-v1 --env_workers=2 --noise_correlation=0.5 --eval_every=2500",
    "game workers": "--env=pettingzoo.classic.tictactoe_v3:env --snapshot_every=3 --env_workers=2",
    "extended": "--env=tests.training.levels:Drift --callbacks=tests.training.levels:Curriculum "
    "--agent=tests.training.own_agent:Predicting --optimizer=adamw(weight_decay=0.01) "
    "--entropy_schedule=tests.training.own_agent:steps --jit_compile=off --total_steps=2000",
}
KILL_PHASES = ("checkpoint write", "training", "training", "start-up", "export")
# Importing these takes longer than a run, so runs are forked from a server that preloads them.
# Forking is safe because the server runs no TensorFlow operation.
_PRELOAD = ["tfa_ppo.training.engine.trainer_factory", "gymnasium"]
_TIMEOUT_SECONDS = 600


def read_run_outputs(directory: Path) -> dict[str, Any]:
    """Returns the run outputs in `directory` that interruptions must not change, by nest path."""
    process.load_tensorflow()  # Suppresses the log output of TensorBoard's TensorFlow import.
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    checkpoint = Checkpoints(directory).load_newest()
    assert checkpoint is not None
    del checkpoint["log_sizes"]
    points = [
        {"step": event.step, **{value.tag: value.simple_value for value in event.summary.value}}
        for path in sorted(directory.glob("events.*"))
        for event in LegacyEventFileLoader(str(path)).Load()
        # Skips the hyperparameter events, which every restart writes again.
        if any(value.HasField("simple_value") for value in event.summary.value)
    ]
    outputs = {
        "checkpoint": checkpoint,
        "metrics": metrics_log.read(directory),
        "events": points,
        "exported_step": run_metadata.read(directory)["exported_step"],
        "saved_model": any(directory.glob("saved_model/**/saved_model.pb")),
    }
    return dict(_flatten_with_paths(outputs, ""))


def list_differing_paths(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [path for path in first | second if first.get(path) != second.get(path)]


def _flatten_with_paths(nest: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(nest, dict | list | tuple):
        for key, value in nest.items() if isinstance(nest, dict) else enumerate(nest):
            if not str(key).endswith("_s"):
                yield from _flatten_with_paths(value, f"{path}/{key}")
    elif isinstance(nest, np.ndarray):
        yield path, (nest.dtype, nest.shape, nest.tobytes())
    else:
        yield path, repr(nest)


def _build_command(name: str, directory: Path) -> list[str]:
    return [
        "train",
        f"--root_dir={directory}",
        *_COMMON_FLAGS.split(),
        *CONFIGURATIONS[name].split(),
    ]


def _run_child(command: list[str], log_path: Path) -> None:
    with open(log_path, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(cli.main(command))


class Run:
    """A run directory and its training process."""

    def __init__(self, name: str, directory: Path) -> None:
        self._name, self.directory, self._log_path = name, directory, directory.with_suffix(".log")

    def _start(self) -> Any:
        context = multiprocessing.get_context("forkserver")
        child = context.Process(
            target=_run_child, args=(_build_command(self._name, self.directory), self._log_path)
        )
        child.start()
        return child

    def kill_during(
        self, phase: str, row_count: int, generator: random.Random, earliest: int = 1
    ) -> bool:
        """Starts the run and kills it in `phase`. Returns False if it finished first.

        Args:
            phase: One of `KILL_PHASES`.
            row_count: The number of metric rows in a complete run.
            generator: Samples the row and the delay of the kill.
            earliest: The first row after which a kill during training may occur.
        """
        completed_rows = min(max(self._count_metric_rows(), earliest - 1), row_count - 1)
        target = {"start-up": 0, "export": row_count}.get(
            phase, generator.randint(completed_rows + 1, row_count)
        )
        delay = generator.uniform(0, {"start-up": 3.0, "export": 0.5}.get(phase, 0.01))
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        child = self._start()
        try:
            while (
                self._count_metric_rows() < target
                and child.is_alive()
                and time.monotonic() < deadline
            ):
                time.sleep(0.005)
            if phase != "checkpoint write":
                time.sleep(delay)
            else:
                while child.is_alive() and not self._stop_if_writing_checkpoint(child.pid):
                    time.sleep(0.0002)
        finally:
            child.kill()
            child.join()
        if child.exitcode != -signal.SIGKILL:
            self._check_exit_code(child)
        return child.exitcode == -signal.SIGKILL

    def finish(self) -> None:
        child = self._start()
        child.join(_TIMEOUT_SECONDS)
        child.kill()
        self._check_exit_code(child)

    def _check_exit_code(self, child: Any) -> None:
        if child.exitcode != 0:
            raise RuntimeError(f"Exit status {child.exitcode}:\n{self._log_path.read_text()}")

    def _count_metric_rows(self) -> int:
        path = self.directory / metrics_log.METRICS_FILE_NAME
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def _stop_if_writing_checkpoint(self, pid: int) -> bool:
        """Sends SIGSTOP to `pid` if it is writing a checkpoint, and returns whether it did."""
        partial = next(self.directory.glob("checkpoints/.*.partial"), None)
        if partial is None:
            return False
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.02)
        if partial.exists():
            return True
        os.kill(pid, signal.SIGCONT)
        return False


def start_server() -> None:
    multiprocessing.set_forkserver_preload(_PRELOAD)
    with process.capture_native_stderr():
        multiprocessing.forkserver.ensure_running()


def run_kill_experiment(
    directory: Path, runs: int, names: Sequence[str], seed: int = 0
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yields each run's configuration name, its kill phases, and the paths that differ."""
    start_server()
    generator = random.Random(seed)
    reference_outputs: dict[str, dict[str, Any]] = {}
    for run_index in range(runs):
        cycle, name_index = divmod(run_index, len(names))
        name = names[name_index]
        if name not in reference_outputs:
            # The reference runs in a new interpreter, as a user's run does.
            command = [sys.executable, "-m", "tfa_ppo", *_build_command(name, directory / name)]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                raise RuntimeError(f"The unbroken {name} run failed:\n{result.stderr}")
            reference_outputs[name] = read_run_outputs(directory / name)
        row_count = len(metrics_log.read(directory / name))
        # Successive cycles pair every configuration with every phase.
        phases = [KILL_PHASES[(cycle + name_index) % len(KILL_PHASES)]]
        if run_index % 3 == 2 and phases != ["export"]:
            phases.append(generator.choice(KILL_PHASES))
        for attempt in range(10):
            run = Run(name, directory / f"run-{run_index}-{attempt}")
            if kills := [
                kill_phase
                for kill_phase in phases
                if run.kill_during(kill_phase, row_count, generator)
            ]:
                break
        else:
            raise RuntimeError(f"The {name} run kept finishing before it could be killed.")
        run.finish()
        yield (
            name,
            kills,
            list_differing_paths(reference_outputs[name], read_run_outputs(run.directory)),
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="fixes the choice of moments")
    parser.add_argument("--only", nargs="+", choices=CONFIGURATIONS, default=list(CONFIGURATIONS))
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep the runs")
    arguments = parser.parse_args()
    process.limit_threads(1)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    identical, counts = 0, collections.Counter[str]()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.keep or Path(temporary_directory)
        for name, kills, paths in run_kill_experiment(
            directory, arguments.runs, arguments.only, arguments.seed
        ):
            summary = f"{len(paths)} values DIFFER, such as {paths[:3]}" if paths else "identical"
            print(f"{name:<12} killed in {' and '.join(kills)}: {summary}", flush=True)
            identical += not paths
            counts.update(kills)
    phases = ", ".join(f"{count} in {phase}" for phase, count in counts.items())
    print(f"{identical} of {arguments.runs} runs identical, after {counts.total()} kills: {phases}")
    return int(identical < arguments.runs)


if __name__ == "__main__":
    sys.exit(main())
