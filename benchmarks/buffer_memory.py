"""Measures the memory of a full buffer of Atari observations, and of saving and restoring it.

    python -m benchmarks.buffer_memory [--buffer={frames,tf}] [--steps=1000000] [--directory=DIR]

A recording of Breakout is added repeatedly, until the ring buffer has wrapped. After the restore,
every stored observation is compared with the recording. `frames` is the NumPy buffer with
`frame_stacks`; `tf` stores whole stacks, so give it fewer steps. A million steps take a few
minutes, and 8 GB of both RAM and disk. Needs Linux and the `atari` extra.
"""

import argparse
import pathlib
import re
import tempfile
from collections.abc import Callable

import ale_py
import gymnasium
import numpy as np

from tfa_ppo.replay_buffers import PyUniformReplayBuffer, TFUniformReplayBuffer
from tfa_ppo.specs import ArraySpec

SPEC = {"observation": ArraySpec((84, 84, 4), np.uint8), "time": ArraySpec((), np.int64)}
RECORDED_STEPS, CHECK_BATCH_SIZE = 1999, 250


def record_frame_stacks() -> np.ndarray:
    """Returns the frame stacks of about ten Breakout episodes with random actions."""
    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Breakout-v5", frameskip=1))
    env = gymnasium.wrappers.FrameStackObservation(env, 4)
    env.action_space.seed(0)
    stacks, terminated = [env.reset(seed=0)[0]], False
    while len(stacks) < RECORDED_STEPS:
        if terminated:
            stack, terminated = env.reset()[0], False
        else:
            stack, _, terminated, _, _ = env.step(env.action_space.sample())
        stacks.append(stack)
    return np.ascontiguousarray(np.moveaxis(stacks, 1, -1))


def get_resident_gigabytes(key: str = "VmRSS") -> float:
    """Returns the memory field `key` of /proc/self/status, in GB."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{key}:\s*(\d+)", status)[0]) * 1024 / 1e9


def measure_peak_increase(function: Callable[[], object]) -> float:
    """Calls `function` and returns the peak increase of resident memory, in GB."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    baseline_gigabytes = get_resident_gigabytes()
    function()
    return get_resident_gigabytes("VmHWM") - baseline_gigabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--buffer", choices=["frames", "tf"], default="frames")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--directory", help="where to save; by default the temporary directory")
    options = parser.parse_args()
    stacks, steps, baseline_gigabytes = (
        record_frame_stacks(),
        options.steps,
        get_resident_gigabytes(),
    )
    if options.buffer == "tf":
        buffer = TFUniformReplayBuffer(SPEC, 1, steps)
    else:
        buffer = PyUniformReplayBuffer(SPEC, steps, frame_stacks={"observation": -1})
    add_count = steps + steps // 50
    for step_index in range(add_count):
        buffer.add_batch(
            {"observation": stacks[step_index % len(stacks)][None], "time": np.array([step_index])}
        )
    size = get_resident_gigabytes() - baseline_gigabytes
    print(f"{steps:,} observations: {size:.3f} GB", flush=True)

    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        path = pathlib.Path(directory, "buffer")
        peak_increase = measure_peak_increase(lambda: buffer.save(path))
        print(
            f"save: {peak_increase / size:.2%} more; {path.stat().st_size / 1e9:.3f} GB file",
            flush=True,
        )
        buffer.clear()
        print(
            f"restore: {measure_peak_increase(lambda: buffer.restore(path)) / size:.2%} more",
            flush=True,
        )

    step_index = add_count - steps
    for element in buffer.as_dataset(num_steps=CHECK_BATCH_SIZE, single_deterministic_pass=True):
        rows = element[0] if options.buffer == "tf" else element
        step_indices = step_index + np.arange(len(rows["time"]))
        if not np.array_equal(rows["observation"], stacks[step_indices % len(stacks)]):
            raise SystemExit(f"an observation from time {step_index} on came back changed")
        step_index += len(step_indices)
    print(f"{step_index - (add_count - steps):,} observations came back exactly")


if __name__ == "__main__":
    main()
