"""Times one library's replay buffer, and prints microseconds per call as one JSON object.

    python -m benchmarks.buffers --library={tfa_ppo,tf_agents,cpprb,flashbax}

Only the selected library is imported, so each can run in its own virtual environment. Every buffer
holds 64 x 2048 items of 26 floats, is full and has wrapped. Each figure is the median of several
rounds after a warm-up. Host buffers receive NumPy arrays, and the others tensors.

    py_add                  add one item
    py_sample               sample 256 windows of 2 steps
    tf_add_eager            add one item of each of 64 environments
    tf_add_graph            the same, inside a `tf.function` loop
    tf_sample_eager         sample 256 windows of 2 steps
    tf_sample_dataset       the same, as the next element of `as_dataset`
    tf_gather_all           read everything, oldest first
    tf_deterministic_pass   one pass in windows of 64 x 128

A peer reports its nearest equivalent under these names. For tfa_ppo, `growth` holds ratios: the
time of an add at 16 times the capacity over that at 1, and storage over raw data.
"""

import argparse
import importlib
import json
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

ENVS, LENGTH = 64, 2048
CAPACITY = ENVS * LENGTH
SAMPLES, WINDOW, PASS_WINDOW = 256, 2, 128
LOOP_ADDS = 256
SHAPES = {"action": (6,), "discount": (), "observation": (17,), "reward": (), "value": ()}
ITEM_BYTES = 26 * 4
ROUNDS, ROUND_SECONDS = 7, 0.1


def measure_microseconds(
    call: Callable[[], Any], clock: Callable[[], float] = time.perf_counter
) -> float:
    """Returns the median, over rounds, of the mean time of `call`."""

    def measure_mean_seconds(repeats: int) -> float:
        start = clock()
        for _ in range(repeats):
            call()
        return (clock() - start) / repeats

    measure_mean_seconds(2)
    repeats = max(1, round(ROUND_SECONDS / measure_mean_seconds(3)))
    return 1e6 * statistics.median(measure_mean_seconds(repeats) for _ in range(ROUNDS))


def create_items(*outer_shape: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {name: rng.random((*outer_shape, *shape), np.float32) for name, shape in SHAPES.items()}


def create_py_buffer(capacity: int) -> Any:
    from tfa_ppo.replay_buffers import PyUniformReplayBuffer
    from tfa_ppo.specs import ArraySpec

    spec = {name: ArraySpec(shape, np.float32) for name, shape in SHAPES.items()}
    return PyUniformReplayBuffer(spec, capacity)


def create_tf_buffer(package: str, length: int) -> Any:
    import tensorflow as tf

    module = importlib.import_module(f"{package}.replay_buffers.tf_uniform_replay_buffer")
    spec = {name: tf.TensorSpec(shape) for name, shape in SHAPES.items()}
    return module.TFUniformReplayBuffer(spec, ENVS, length)


def measure_py() -> dict[str, float]:
    buffer, item = create_py_buffer(CAPACITY), create_items(1)
    for _ in range(CAPACITY + 1):
        buffer.add_batch(item)
    return {
        "py_add": measure_microseconds(lambda: buffer.add_batch(item)),
        "py_sample": measure_microseconds(lambda: buffer.get_next(SAMPLES, WINDOW)),
    }


def measure_tf(package: str) -> dict[str, float]:
    import tensorflow as tf

    buffer = create_tf_buffer(package, LENGTH)
    batch = {name: tf.constant(array) for name, array in create_items(ENVS).items()}

    @tf.function(autograph=False)
    def add_batches() -> None:
        def add(index: tf.Tensor) -> tuple[tf.Tensor]:
            buffer.add_batch(batch)
            return (index + 1,)

        tf.while_loop(lambda index: index < LOOP_ADDS, add, (tf.constant(0),))

    def run_deterministic_pass() -> None:
        for _ in buffer.as_dataset(ENVS, PASS_WINDOW, single_deterministic_pass=True):
            pass

    for _ in range(LENGTH // LOOP_ADDS + 1):
        add_batches()
    results = {
        "tf_add_eager": measure_microseconds(lambda: buffer.add_batch(batch)),
        "tf_add_graph": measure_microseconds(add_batches) / LOOP_ADDS,
        "tf_sample_eager": measure_microseconds(lambda: buffer.get_next(SAMPLES, WINDOW)),
        "tf_gather_all": measure_microseconds(buffer.gather_all),
        "tf_deterministic_pass": measure_microseconds(run_deterministic_pass),
    }
    samples = iter(buffer.as_dataset(SAMPLES, WINDOW))
    return results | {"tf_sample_dataset": measure_microseconds(lambda: next(samples))}


def measure_growth() -> dict[str, float]:
    import tensorflow as tf

    def measure_add_time_ratio(small: Any, large: Any, item: Any) -> float:
        return measure_microseconds(lambda: large.add_batch(item)) / measure_microseconds(
            lambda: small.add_batch(item)
        )

    tracemalloc.start()
    host_buffer = create_py_buffer(CAPACITY)
    host_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    device_buffer = create_tf_buffer("tfa_ppo", LENGTH)
    batch = {name: tf.constant(array) for name, array in create_items(ENVS).items()}
    raw_bytes = CAPACITY * ITEM_BYTES
    return {
        "py_add_16x_capacity": measure_add_time_ratio(
            host_buffer, create_py_buffer(16 * CAPACITY), create_items(1)
        ),
        "tf_add_16x_capacity": measure_add_time_ratio(
            device_buffer, create_tf_buffer("tfa_ppo", 16 * LENGTH), batch
        ),
        "py_storage": host_bytes / raw_bytes,
        "tf_storage": sum(variable.numpy().nbytes for variable in device_buffer.variables())
        / raw_bytes,
    }


def measure_tfa_ppo() -> dict[str, Any]:
    return {**measure_py(), **measure_tf("tfa_ppo"), "growth": measure_growth()}


def measure_tf_agents() -> dict[str, Any]:
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    return measure_tf("tf_agents")


def measure_cpprb() -> dict[str, Any]:
    """Times cpprb. It has no windows, so `next_of` pairs each step with its successor."""
    import cpprb

    fields = {name: {"shape": shape or 1, "dtype": np.float32} for name, shape in SHAPES.items()}
    single_step_buffer = cpprb.ReplayBuffer(CAPACITY, fields)
    single_step_buffer.add(**create_items(CAPACITY))
    transition_buffer = cpprb.ReplayBuffer(CAPACITY, fields, next_of=tuple(SHAPES))
    all_items = create_items(CAPACITY)
    transition_buffer.add(
        **all_items, **{f"next_{name}": array for name, array in all_items.items()}
    )
    item, batch = create_items(1), create_items(ENVS)
    return {
        "py_add": measure_microseconds(lambda: single_step_buffer.add(**item)),
        "py_sample": measure_microseconds(lambda: transition_buffer.sample(SAMPLES)),
        "tf_add_eager": measure_microseconds(lambda: single_step_buffer.add(**batch)),
    }


def measure_flashbax() -> dict[str, Any]:
    """Times flashbax's compiled calls, with the state donated, blocking on each result."""
    import flashbax
    import jax

    buffer = flashbax.make_trajectory_buffer(
        add_batch_size=ENVS,
        sample_batch_size=SAMPLES,
        sample_sequence_length=WINDOW,
        period=1,
        min_length_time_axis=WINDOW,
        max_length_time_axis=LENGTH,
    )
    state = buffer.add(buffer.init(jax.device_put(create_items())), create_items(ENVS, LENGTH))
    add, sample = jax.jit(buffer.add, donate_argnums=0), jax.jit(buffer.sample)
    batch, key = jax.device_put(create_items(ENVS, 1)), jax.random.PRNGKey(0)

    def add_batch() -> None:
        nonlocal state
        state = jax.block_until_ready(add(state, batch))

    return {
        "tf_add_eager": measure_microseconds(add_batch),
        "tf_sample_eager": measure_microseconds(lambda: jax.block_until_ready(sample(state, key))),
    }


LIBRARIES = {
    "tfa_ppo": measure_tfa_ppo,
    "tf_agents": measure_tf_agents,
    "cpprb": measure_cpprb,
    "flashbax": measure_flashbax,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--library", choices=LIBRARIES, required=True)
    library = parser.parse_args().library
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    print(json.dumps(LIBRARIES[library]()))


if __name__ == "__main__":
    main()
