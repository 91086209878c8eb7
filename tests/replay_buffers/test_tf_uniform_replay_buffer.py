import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from specs import control
from tests.replay_buffers.helpers import (
    SCALAR,
    compute_reference_pass,
    create_buffer,
    create_counter_block,
    create_filled_buffer,
    read_single_pass,
)
from tfa_ppo._core import memory_limit
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _device_store
from tfa_ppo.replay_buffers.table import Table
from tfa_ppo.specs import ArraySpec

parametrize_jit = pytest.mark.parametrize("jit", [False, True])


@parametrize_jit
def test_traced_add_sample_and_gather_are_correct_across_wraparound(jit):
    buffer = create_buffer("tf", SCALAR, 2, 5, seed=0)

    @tf.function(jit_compile=jit)
    def step(block, batch):
        buffer.add_block(block)
        buffer.add_batch(batch)
        return buffer.gather_all(length=3), buffer.get_next(64, 2), buffer.num_frames()

    for end in range(3, 16, 3):
        items = create_counter_block(2, end - 3, end)
        newest, (windows, info), frame_count = step(items[:, :2], items[:, 2])
        size = min(end, 5)
        assert np.array_equal(newest, items)
        assert frame_count == 2 * size
        assert set(np.ravel(windows)) == set(create_counter_block(2, end - size, end).flat)
        assert np.array_equal(info.ids, windows % 1000)
        np.testing.assert_allclose(info.probabilities, 1 / (2 * (size - 1)))


@parametrize_jit
def test_one_trace_accepts_blocks_of_any_length(jit):
    buffer, count = create_buffer("tf", SCALAR, 2, 5), 0
    add = tf.function(buffer.add_block, [tf.TensorSpec((2, None), tf.int64)], jit_compile=jit)
    gather = tf.function(buffer.gather_all)
    for step_count in (3, 0, 3, 12, 1):
        add(create_counter_block(2, count, count + step_count))
        count += step_count
        assert np.array_equal(gather(), create_counter_block(2, max(count - 5, 0), count))


def test_rollout_loop_compiles_with_xla():
    buffer = create_filled_buffer("tf", 2, 4, 3)

    @tf.function(jit_compile=True)
    def collect_rollout():
        buffer.clear()
        for step_index in tf.range(6, dtype=tf.int64):
            buffer.add_batch(np.array([0, 1000]) + step_index)
        rows = buffer.gather_all(length=4)
        assert rows.shape == (2, 4)
        return rows

    assert np.array_equal(collect_rollout(), create_counter_block(2, 2, 6))


def test_xla_sample_of_empty_buffer_has_probability_zero():
    buffer = create_buffer("tf")
    _, info = tf.function(lambda: buffer.get_next(2), jit_compile=True)()
    assert info.probabilities.numpy().tolist() == [0, 0]


def test_dynamic_batch_size_is_validated_before_write():
    buffer = create_filled_buffer("tf", 2, 2, 2)
    add = tf.function(buffer.add_batch, [tf.TensorSpec([None], tf.int64)])
    with pytest.raises(tf.errors.InvalidArgumentError):
        add([1, 2, 3])
    assert np.array_equal(buffer.gather_all(), create_counter_block(2, 0, 2))


def test_add_rejects_tensor_of_other_dtype():
    with pytest.raises(UserError, match="holds float32, expected int64"):
        create_buffer("tf").add_batch(tf.zeros([1]))


def test_window_shift_of_one_yields_overlapping_windows():
    assert read_single_pass(create_filled_buffer("tf", 1, 9, 4), None, 2) == [[0, 1], [2, 3]]
    shifted = create_filled_buffer(
        "tf", 1, 9, 4, dataset_window_shift=1, dataset_drop_remainder=True
    )
    assert read_single_pass(shifted, None, 2) == [[0, 1], [1, 2], [2, 3]]


@pytest.mark.parametrize(("window_shift", "drop_remainder"), [(1, False), (3, True)])
def test_single_pass_options_match_reference(window_shift, drop_remainder):
    buffer = create_filled_buffer(
        "tf", 3, 6, 8, dataset_window_shift=window_shift, dataset_drop_remainder=drop_remainder
    )
    for shape in [(None, 4), (2, 2), (2, None)]:
        assert read_single_pass(buffer, *shape) == compute_reference_pass(
            create_counter_block(3, 2, 8), *shape, window_shift, drop_remainder
        )


def test_strings_are_stored_sampled_and_saved(tmp_path):
    buffer, restored = (
        create_buffer("tf", tf.TensorSpec((), tf.string), length=4) for _ in range(2)
    )
    buffer.add_block([[b"a", b"b", b"c\0"]])
    tf.function(buffer.add_batch)(tf.constant(["d"]))
    buffer.add_batch(np.array(["e"]))
    buffer.save(tmp_path / "buffer")
    restored.restore(tmp_path / "buffer")
    window, _ = next(iter(restored.as_dataset(num_steps=4)))
    assert window.numpy().tolist() == [b"b", b"c\0", b"d", b"e"]


def test_table_fn_overrides_storage():
    class Doubling(Table):
        def write(self, rows, values, slots=None):
            return super().write(rows, 2 * values, slots)

    buffer = create_buffer("tf", table_fn=Doubling)
    buffer.add_block([[1, 2, 3]])
    buffer.add_batch([4])
    assert np.array_equal(buffer.gather_all(), [[4, 6, 8]])


def test_storage_has_no_overhead_and_is_on_requested_device():
    buffer = create_buffer("tf", control.CARTPOLE, 4, 100, device="/cpu:0")
    stored = sum(variable.numpy().nbytes for variable in buffer.variables())
    assert stored < 1.01 * int(buffer.capacity) * memory_limit.get_spec_bytes(control.CARTPOLE)
    assert all(variable.device.endswith("CPU:0") for variable in buffer.variables())


def test_saved_model_exports_buffer(tmp_path):
    module = tf.Module()
    module.buffer = buffer = create_filled_buffer("tf", 1, 3, 2)
    module.add = tf.function(buffer.add_batch, [tf.TensorSpec([1], tf.int64)])
    module.gather = tf.function(lambda: buffer.gather_all(), [])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.add([7])
    assert np.array_equal(loaded.gather(), [[0, 1, 7]])


def test_table_reads_and_writes_by_slot():
    table = Table([ArraySpec((), np.int32, "a"), ArraySpec((2,), np.float32, "a")], 3)
    assert table.slots == ["a", "a_1"]
    table.write([2], [[5, 6]], slots="a_1")
    first, second = table.read(2)
    assert (first.numpy(), second.numpy().tolist()) == (0, [5, 6])
    with pytest.raises(UserError, match="no slot 'b'"):
        table.read(0, "b")


def test_bucketed_window_lengths_share_programs_and_return_exact_rows(monkeypatch):
    reference = create_filled_buffer("tf", 2, 9, 12).get_next(20, 6, seed=1)
    monkeypatch.setattr(_device_store, "_MAX_EXACT_LENGTHS", 0)
    buffer = create_filled_buffer("tf", 2, 9, 12)
    tf.nest.map_structure(np.testing.assert_array_equal, buffer.get_next(20, 6, seed=1), reference)
    for step_count in (6, 7, 8):
        windows = buffer.get_next(20, step_count)[0].numpy() % 1000
        assert (windows == windows[:, :1] + np.arange(step_count)).all()
        assert windows.min() >= 3 and windows.max() <= 11
        assert read_single_pass(buffer, 2, step_count) == compute_reference_pass(
            create_counter_block(2, 3, 12), 2, step_count
        )
    assert buffer.get_next(None, 7)[0].shape == [7]
    assert len(buffer._sampler._atomic_sample._concrete_functions) == 2
    assert buffer._store._atomic_read._traced.experimental_get_tracing_count() == 1


def test_within_episodes_uses_unpadded_window_length(monkeypatch):
    monkeypatch.setattr(_device_store, "_MAX_EXACT_LENGTHS", 0)
    buffer = create_buffer("tf", {"step_type": ArraySpec((), np.int32)}, 1, 7)
    buffer.add_block({"step_type": [[0, 2, 0, 1, 2, 0, 1]]})
    for step_count, starts in ((2, {0, 2, 3, 5}), (3, {2})):
        info = buffer.get_next(64, step_count, within_episodes=True, seed=0)[1]
        assert set(info.ids.numpy()[:, 0]) == starts


@pytest.mark.slow
def test_methods_work_from_another_device():
    subprocess.run([sys.executable, "-m", "tests.replay_buffers.two_devices"], check=True)


def test_buffer_has_private_attributes_of_tf_agents():
    buffer = create_buffer("tf", batch_size=2, length=3)
    assert (buffer._data_spec, buffer._batch_size, buffer._max_length) == (buffer.data_spec, 2, 3)
