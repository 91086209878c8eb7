"""Times prioritized and frame-stacked NumPy buffers against cpprb's, and prints a table.

    python -m benchmarks.large_buffers [--repeats=3] [--peer_python=PATH]

Runs alternate, each in a fresh process. Figures are microseconds of CPU time for one call.

    prioritized_add      add one row to a full ring of a million, of 26 floats each
    prioritized_sample   sample 256 rows with importance weights, and update their priorities
    prioritized_loop     one add and one sample, because tfa_ppo defers sum updates to the sample
    atari_add            add one step with an 84x84x4 observation
    atari_sample         sample 32 such observations, each with its successor
"""

import argparse
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks import buffers, peers, timing

ROWS, SAMPLES, EXPONENT, BETA = 1_000_000, 256, 0.6, 0.4
ATARI_STEPS, ATARI_SAMPLES, EPISODE_STEPS, STACK = 20_000, 32, 500, (84, 84, 4)

Calls = dict[str, Callable[[], object]]


def create_atari_episode() -> list[np.ndarray]:
    """Returns the frame stacks of one episode. The initial stack repeats the first frame."""
    frames = np.random.default_rng(0).integers(0, 256, (EPISODE_STEPS + 1, *STACK[:2]), np.uint8)
    return [
        np.stack([frames[max(step - age, 0)] for age in (3, 2, 1, 0)], -1)
        for step in range(len(frames))
    ]


def create_priority_sampler(size: int) -> Callable[[], np.ndarray]:
    return itertools.cycle(np.random.default_rng(0).exponential(size=(4, size))).__next__


def create_tfa_ppo_calls() -> Calls:
    from tfa_ppo.replay_buffers import PyPrioritizedReplayBuffer, PyUniformReplayBuffer
    from tfa_ppo.specs import ArraySpec

    spec = {name: ArraySpec(shape, np.float32) for name, shape in buffers.SHAPES.items()}
    prioritized = PyPrioritizedReplayBuffer(spec, ROWS, priority_exponent=EXPONENT, seed=0)
    prioritized.add_block(buffers.create_items(1, ROWS))
    prioritized.update_priorities(np.arange(ROWS), create_priority_sampler(ROWS)())
    item, priorities = buffers.create_items(1), create_priority_sampler(SAMPLES)

    def sample_and_update() -> None:
        _, info = prioritized.get_next(SAMPLES)
        info.importance_weights(BETA)
        prioritized.update_priorities(info.ids, priorities())

    spec = {"observation": ArraySpec(STACK, np.uint8), "reward": ArraySpec((), np.float32)}
    atari = PyUniformReplayBuffer(spec, ATARI_STEPS, seed=0, frame_stacks={"observation": -1})
    reward = np.zeros(1, np.float32)
    steps = itertools.cycle(
        {"observation": x[None], "reward": reward} for x in create_atari_episode()
    )
    return {
        "prioritized_add": lambda: prioritized.add_batch(item),
        "prioritized_sample": sample_and_update,
        "atari_add": lambda: atari.add_batch(next(steps)),
        "atari_sample": lambda: atari.get_next(ATARI_SAMPLES, 2),
    }


def create_cpprb_calls() -> Calls:
    import cpprb

    fields = {
        name: {"shape": shape or 1, "dtype": np.float32} for name, shape in buffers.SHAPES.items()
    }
    prioritized = cpprb.PrioritizedReplayBuffer(ROWS, fields, alpha=EXPONENT)
    prioritized.add(**buffers.create_items(ROWS), priorities=create_priority_sampler(ROWS)())
    item, priorities = buffers.create_items(1), create_priority_sampler(SAMPLES)

    def sample_and_update() -> None:
        prioritized.update_priorities(prioritized.sample(SAMPLES, BETA)["indexes"], priorities())

    fields = {"obs": {"shape": STACK, "dtype": np.uint8}, "reward": {"dtype": np.float32}}
    atari = cpprb.ReplayBuffer(ATARI_STEPS, fields, next_of="obs", stack_compress="obs")
    episode, reward = create_atari_episode(), np.zeros(1, np.float32)
    steps = itertools.cycle(range(EPISODE_STEPS))

    def add_atari_step() -> None:
        step = next(steps)
        atari.add(obs=episode[step], next_obs=episode[step + 1], reward=reward)
        if step == EPISODE_STEPS - 1:
            atari.on_episode_end()

    return {
        "prioritized_add": lambda: prioritized.add(**item),
        "prioritized_sample": sample_and_update,
        "atari_add": add_atari_step,
        "atari_sample": lambda: atari.sample(ATARI_SAMPLES),
    }


def measure_calls(calls: Calls) -> dict[str, float]:
    add, sample = calls["prioritized_add"], calls["prioritized_sample"]
    calls = {**calls, "prioritized_loop": lambda: (add(), sample())}
    for _ in range(ATARI_STEPS + 1):
        calls["atari_add"]()
    # Reverse order times sampling before adding, which would overwrite the random priorities.
    names = sorted(calls, reverse=True)
    return {name: buffers.measure_microseconds(calls[name], time.process_time) for name in names}


def main() -> None:
    libraries = {"tfa_ppo": create_tfa_ppo_calls, "cpprb": create_cpprb_calls}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer_python", help="a Python that has cpprb; by default one is set up")
    parser.add_argument("--library", choices=libraries, help="time only this one, as JSON")
    options = parser.parse_args()
    if options.library:
        print(json.dumps(measure_calls(libraries[options.library]())))
        return
    peer = options.peer_python or peers.ensure_interpreter("cpprb")
    measurements = {
        name: functools.partial(timing.run_module, python, "large_buffers", f"--library={name}")
        for name, python in (("tfa_ppo", sys.executable), ("cpprb", peer))
    }
    actual_runs, reference_runs = timing.run_interleaved(measurements, options.repeats).values()
    print("| Call, microseconds | tfa_ppo | cpprb | Ratio |\n|---|---|---|---|")
    for call in sorted(actual_runs[0].keys() - {"peak_mb"}):
        ratio = timing.compute_median(reference_runs, call) / timing.compute_median(
            actual_runs, call
        )
        cells = [
            f"`{call}`",
            timing.format_median_range(actual_runs, call),
            timing.format_median_range(reference_runs, call),
        ]
        print("|", " | ".join(cells), f"| {ratio:.1f}x |")


if __name__ == "__main__":
    main()
