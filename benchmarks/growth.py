"""Measures how time and memory grow with the size of a run: `python -m benchmarks.growth`."""

import statistics
import tempfile
import time
from typing import Any

import psutil

import tfa_ppo
from benchmarks import timing
from benchmarks.workloads import WORKLOADS, Workload

SMALL = WORKLOADS["small"]


def measure_iteration_seconds(workload: Workload, backend: str) -> tuple[float, float]:
    """Returns the first iteration's time (mostly compilation) and the median of later ones."""
    from tfa_ppo.training.engine import trainer_factory

    trainer = trainer_factory.create_trainer(
        tfa_ppo.PPOConfig(**timing.get_workload_flags(workload, backend))
    )
    seconds = []
    for _ in range(12):
        start = time.perf_counter()
        trainer.train_one_step()
        seconds.append(time.perf_counter() - start)
    trainer.close()
    return seconds[0], statistics.median(seconds[1:])


def measure_resident_megabytes() -> tuple[float, float]:
    """Returns the resident memory at 1M and 10M steps of a run with logs and checkpoints."""
    readings: list[float] = []

    def record_memory(row: dict[str, Any]) -> None:
        if row["step"] >= 1_000_000:
            readings[1:] = [psutil.Process().memory_info().rss / 2**20]

    with tempfile.TemporaryDirectory() as directory:
        flags = timing.get_workload_flags(WORKLOADS["wide"], "graph")
        config = tfa_ppo.PPOConfig(**flags, root_dir=f"{directory}/run", total_steps=10_000_000)
        tfa_ppo.train(config, record_memory, verbose=False)
    return readings[0], readings[-1]


def main() -> None:
    early, late = measure_resident_megabytes()
    print(f"Resident: {early:.0f} MB at 1M steps, {late:.0f} MB at 10M ({late / early - 1:+.2%}).")
    for backend in ("gymnasium", "graph"):
        first, base = measure_iteration_seconds(SMALL, backend)
        for field in ("num_envs", "rollout_steps"):
            larger = SMALL._replace(**{field: 10 * getattr(SMALL, field)})
            growth = measure_iteration_seconds(larger, backend)[1] / base
            print(f"{backend}: 10 times {field} takes {growth:.1f} times as long.")
    first_40, base_40 = measure_iteration_seconds(SMALL._replace(epochs=40), "graph")
    print(f"Compiling: {first - base:.1f} s at 4 epochs, {first_40 - base_40:.1f} s at 40.")


if __name__ == "__main__":
    main()
