"""Measures the process CPU time of common operations on `tfa_ppo.reverb` or dm-reverb.

python -m benchmarks.reverb_tables
python -m benchmarks.reverb_tables --real    # Where dm-reverb and TF-Agents are installed.
"""

import argparse
import importlib
import itertools
import time

import numpy as np
import tensorflow as tf


def measure_cpu_microseconds(function, call_count):
    function()
    start_time = time.process_time()
    for _ in range(call_count):
        function()
    return (time.process_time() - start_time) / call_count * 1e6


def measure_operations(use_dm_reverb):
    """Yields the name and the CPU microseconds of each operation."""
    package = "tf_agents" if use_dm_reverb else "tfa_ppo"
    reverb = importlib.import_module("reverb" if use_dm_reverb else "tfa_ppo.reverb")
    buffers = importlib.import_module(f"{package}.replay_buffers.reverb_replay_buffer")
    observers = importlib.import_module(f"{package}.replay_buffers.reverb_utils")
    trajectory = importlib.import_module(f"{package}.trajectories.trajectory")

    rng, mid_step_type, one = np.random.default_rng(0), np.int32(1), np.float32(1)
    rows = [
        trajectory.Trajectory(mid_step_type, values[:17], values[17:], (), mid_step_type, one, one)
        for values in rng.standard_normal((1000, 23), np.float32)
    ]
    spec = tf.nest.map_structure(lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype), rows[0])
    rows = itertools.cycle(rows)

    def create_buffer(sampler, length, stride=1, max_times_sampled=0):
        limiter, fifo = reverb.rate_limiters.MinSize(1), reverb.selectors.Fifo()
        server = reverb.Server(
            [reverb.Table("t", sampler, fifo, 10**5, limiter, max_times_sampled)]
        )
        buffer = buffers.ReverbReplayBuffer(spec, "t", length, local_server=server)
        observer = observers.ReverbTrajectorySequenceObserver(buffer.py_client, "t", length, stride)

        def observe_steps(count):
            for row in itertools.islice(rows, count):
                observer(row)
            observer.flush()

        return buffer, observe_steps

    def measure_per_element(dataset, call_count):
        return measure_cpu_microseconds(iter(dataset).get_next, call_count)

    buffer, observe_steps = create_buffer(reverb.selectors.Uniform(), 2)
    yield (
        "observe a step, items of 2",
        measure_cpu_microseconds(lambda: observe_steps(1000), 3) / 1000,
    )
    yield "sample 64 x 2", measure_per_element(buffer.as_dataset(64, 2), 100)
    yield (
        "sample 256 x 2, prefetched",
        measure_per_element(buffer.as_dataset(256, 2).prefetch(3), 50),
    )
    yield "sample 64 x 1, cut from items of 2", measure_per_element(buffer.as_dataset(64, 1), 100)
    yield "sample one item", measure_per_element(buffer.as_dataset(), 1000)
    yield (
        "new dataset and a sample",
        measure_cpu_microseconds(lambda: next(iter(buffer.as_dataset(1))), 10),
    )
    dtypes = tf.nest.map_structure(lambda leaf: leaf.dtype, spec)
    shapes = tf.nest.map_structure(lambda leaf: tf.TensorShape([2, *leaf.shape]), spec)
    items = reverb.TrajectoryDataset(buffer.py_client.server_address, "t", dtypes, shapes, 10)
    yield "TrajectoryDataset.batch(64)", measure_per_element(items.batch(64), 100)

    buffer, observe_steps = create_buffer(reverb.selectors.Fifo(), 2048, 2048, max_times_sampled=1)
    rollouts = iter(buffer.as_dataset(1))

    def write_and_read_rollout():
        observe_steps(2048)
        next(rollouts)

    yield "observe and read a rollout of 2,048", measure_cpu_microseconds(write_and_read_rollout, 3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--real", action="store_true", help="time dm-reverb, which listens on every interface"
    )
    for name, microseconds in measure_operations(parser.parse_args().real):
        print(f"{name:40} {microseconds:10,.0f} us", flush=True)
