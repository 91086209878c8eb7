"""Calls the buffers from a device other than their own. Run it as a separate process."""

import tempfile

import numpy as np
import tensorflow as tf

from tfa_ppo.replay_buffers import (
    PPOBuffer,
    PyUniformReplayBuffer,
    TFPrioritizedReplayBuffer,
    TFUniformReplayBuffer,
)
from tfa_ppo.replay_buffers.table import Table
from tfa_ppo.specs import tensor_spec

STEP_TYPE = tf.TensorSpec((), tf.int32)


def check_buffer_methods(buffer, directory):
    spec = buffer.data_spec
    item, block = (tensor_spec.zero_spec_nest(spec, outer_shape) for outer_shape in ([1], [1, 2]))
    item["step_type"] += 1
    buffer.add_block(block)
    buffer.add_batch(item)
    tf.function(lambda: (buffer.add_batch(item), buffer.add_block(block)))()
    for gather in (buffer.gather_all, tf.function(buffer.gather_all)):
        assert gather()["step_type"].numpy().tolist() == [[1, 1, 0, 0]]
    assert buffer.num_frames() == 4
    assert buffer.get_next(1, 2, within_episodes=True)[0]["step_type"].numpy().tolist() == [[1, 1]]
    assert next(iter(buffer.as_dataset(1, 4)))[0]["step_type"].numpy().tolist() == [[1, 1, 0, 0]]
    assert len(list(buffer.as_dataset(1, 2, single_deterministic_pass=True))) == 2
    assert len(list(buffer.as_minibatches(2))) == 2
    buffer.save(f"{directory}/buffer")
    path = tf.train.Checkpoint(buffer=buffer).write(f"{directory}/checkpoint")
    for restore in (
        lambda: buffer.restore(f"{directory}/buffer"),
        lambda: tf.train.Checkpoint(buffer=buffer).read(path),
    ):
        buffer.clear()
        restore()
        assert buffer.gather_all(length=3)["step_type"].numpy().tolist() == [[1, 0, 0]]


def main():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    for storage_device, caller_device, extra_fields, seed in (
        ("CPU:1", "CPU:0", {}, 0),
        ("cpu:*", "CPU:1", {}, None),
        ("CPU:1", "CPU:0", {"text": tf.TensorSpec((), tf.string)}, None),
    ):
        spec = {"step_type": STEP_TYPE, **extra_fields}
        buffer = TFUniformReplayBuffer(spec, 1, 4, device=storage_device, seed=seed)
        with tf.device(caller_device), tempfile.TemporaryDirectory() as directory:
            check_buffer_methods(buffer, directory)
        assert not any(variable.device.endswith(caller_device) for variable in buffer.variables())

    buffer = TFPrioritizedReplayBuffer(STEP_TYPE, 1, 2, device="CPU:1", seed=0)
    with tf.device("CPU:0"), tempfile.TemporaryDirectory() as directory:
        buffer.add_block([[5, 6]])
        tf.function(buffer.update_priorities, autograph=False)([0], [0.0])
        buffer.save(f"{directory}/buffer")
        buffer.restore(f"{directory}/buffer")
        assert buffer.get_next(9)[0].numpy().tolist() == [6] * 9
    assert all(variable.device.endswith("CPU:1") for variable in buffer.variables())

    with tf.device("CPU:1"):
        table, numpy_buffer = Table(STEP_TYPE, 2), PyUniformReplayBuffer(STEP_TYPE, 2)
        numpy_buffer.add_batch(tf.constant([3]))
        assert next(iter(numpy_buffer.as_dataset())) == 3
    with tf.device("CPU:0"):
        table.write([0], [5])
        assert tf.function(lambda: (table.write([1], [6]), table.read(1))[1])() == 6
        assert np.array_equal(table.read([0, 1]), [5, 6])

    rollout = PPOBuffer(1, (), 1, "cpu:1")
    rollout.insert([0], 0, 2, 0, 0, 0)
    rollout.compute_returns_and_advantage()
    assert rollout.adv_buf.device.endswith("CPU:1") and rollout.adv_buf == 2


if __name__ == "__main__":
    main()
