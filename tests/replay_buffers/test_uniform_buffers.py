"""Behavior that the NumPy and TensorFlow uniform buffers share."""

import collections
import threading

import numpy as np
import pytest
import tensorflow as tf
import tree

from specs import atari
from tests.replay_buffers import helpers
from tests.replay_buffers.helpers import (
    assert_nests_equal,
    create_buffer,
    create_counter_block,
    create_filled_buffer,
    get_data,
    read_single_pass,
)
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _datasets
from tfa_ppo.specs import ArraySpec, array_spec

pytestmark = pytest.mark.parametrize("backend", ["py", "tf"])

NESTED = {
    "pos": ArraySpec((3,), np.float32),
    "more": (ArraySpec((2, 2), np.uint8), (), [ArraySpec((), bool), ArraySpec((0,), np.float64)]),
}
EPISODES = {"observation": helpers.SCALAR, "step_type": ArraySpec((), np.int32)}
EXPECTED_ERRORS = (UserError, tf.errors.InvalidArgumentError)


def sample_items(spec, *outer_shape, seed=0):
    return array_spec.sample_spec_nest(spec, np.random.default_rng(seed), outer_shape)


def test_random_operations_match_list_model(backend):
    rng = np.random.default_rng(0)
    buffer, history = create_buffer(backend, NESTED, 2, 5), sample_items(NESTED, 2, 0)
    for _ in range(60):
        choice = rng.random()
        block = sample_items(NESTED, 2, 1 if choice < 0.5 else rng.integers(13), seed=rng)
        history = tree.map_structure(lambda *leaves: np.concatenate(leaves, 1), history, block)
        if choice < 0.5:
            buffer.add_batch(tree.map_structure(lambda leaf: leaf[:, 0], block))
        elif choice < 0.8:
            buffer.add_block(block)
        else:
            buffer.clear()
            history = sample_items(NESTED, 2, 0)
        assert_nests_equal(buffer.gather_all(), tree.map_structure(lambda x: x[:, -5:], history))
        assert buffer.num_frames() == 2 * min(history["pos"].shape[1], 5)


def test_gather_all_is_chronological_after_wraparound(backend):
    buffer = create_buffer(backend)
    for value in range(1, 6):
        buffer.add_batch([value])
    assert np.array_equal(buffer.gather_all(), [[3, 4, 5]])
    assert np.array_equal(buffer.gather_all(length=2), [[4, 5]])


def test_gather_all_raises_if_length_exceeds_stored_steps(backend):
    with pytest.raises(EXPECTED_ERRORS, match="length=3 exceeds"):
        create_filled_buffer(backend, 1, 4, 2).gather_all(length=3)


def test_gather_all_equals_one_deterministic_pass(backend):
    buffer = create_filled_buffer(backend, 2, 5, 3)
    assert read_single_pass(buffer, 2, 3) == [np.asarray(buffer.gather_all()).tolist()]


@pytest.mark.parametrize("shape", [(None, None), (None, 2), (2, None), (2, 2), (4, 5)])
def test_single_pass_separates_environments_after_wraparound(backend, shape):
    expected = helpers.compute_reference_pass(create_counter_block(3, 2, 7), *shape)
    assert (
        read_single_pass(create_filled_buffer(backend, 3, 5, 7), *shape, num_parallel_calls=2)
        == expected
    )


def test_single_pass_of_steps_is_complete_across_several_reads(backend):
    expected = helpers.compute_reference_pass(create_counter_block(2, 10, 80), 2, None)
    assert read_single_pass(create_filled_buffer(backend, 2, 70, 80), 2) == expected


def test_single_pass_reads_contents_at_iteration_start(backend):
    buffer = create_buffer(backend)
    dataset = buffer.as_dataset(single_deterministic_pass=True)
    for count in (1, 2):
        buffer.add_batch([count])
        assert [get_data(buffer, element) for element in dataset] == [1, 2][:count]


def test_single_pass_raises_if_rows_are_overwritten(backend):
    buffer = create_filled_buffer(backend, 200, 2, 2)
    elements = iter(buffer.as_dataset(num_steps=2, single_deterministic_pass=True))
    next(elements)
    buffer.add_batch(np.arange(200))
    with pytest.raises(tf.errors.InvalidArgumentError, match="overwritten"):
        list(elements)


def test_samples_are_uniform_over_windows_and_never_cross_the_write_head(backend):
    buffer = create_filled_buffer(backend, 2, 5, 8, seed=0)
    windows = get_data(buffer, buffer.get_next(6000, 3))
    assert np.all(np.diff(windows) == 1)
    starts, counts = np.unique(windows[:, 0], return_counts=True)
    assert starts.tolist() == [3, 4, 5, 1003, 1004, 1005]
    assert np.all(np.abs(counts - 1000) < 120)  # Four standard deviations.


@pytest.mark.parametrize("size", [None, 4])
def test_sample_shapes(backend, size):
    buffer, outer_shape = create_filled_buffer(backend, 2, 5, 8), () if size is None else (size,)
    assert get_data(buffer, buffer.get_next(size)).shape == outer_shape
    first, second = get_data(buffer, buffer.get_next(size, 2, time_stacked=False))
    assert first.shape == outer_shape
    assert np.all(second == first + 1)


def test_sampling_raises_if_too_few_steps_are_stored(backend):
    buffer = create_buffer(backend)
    with pytest.raises(EXPECTED_ERRORS, match="add items"):
        buffer.get_next()
    buffer.add_batch([1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="add items"):
        next(iter(buffer.as_dataset(num_steps=2)))
    with pytest.raises(UserError, match="num_steps=4 exceeds the 3"):
        buffer.as_dataset(num_steps=4)


def test_within_episodes_windows_do_not_cross_boundaries(backend):
    buffer = create_buffer(backend, EPISODES, 1, 7)
    observations, step_types = [8, 9, 0, 1, 2, 10, 11, 12, 20], [0, 2, 0, 1, 2, 0, 1, 2, 0]
    buffer.add_block({"observation": [observations], "step_type": [step_types]})
    dataset = buffer.as_dataset(2000, 2, within_episodes=True, seed=0)
    pairs = collections.Counter(map(tuple, get_data(buffer, next(iter(dataset)))["observation"]))
    assert set(pairs) == {(0, 1), (1, 2), (10, 11), (11, 12)}
    assert all(abs(count - 500) < 80 for count in pairs.values())
    with pytest.raises(EXPECTED_ERRORS, match="episode"):
        buffer.get_next(1, 4, within_episodes=True)


def test_within_episodes_finds_single_valid_window(backend):
    buffer, step_types = create_buffer(backend, EPISODES, 2, 100), np.zeros((2, 100), np.int32)
    step_types[1, 41] = 1
    buffer.add_block({"observation": create_counter_block(2, 0, 100), "step_type": step_types})
    sample = get_data(buffer, buffer.get_next(8, 2, within_episodes=True))
    assert sample["observation"].tolist() == [[1040, 1041]] * 8


def test_within_episodes_requires_step_type_field(backend):
    with pytest.raises(UserError, match="step_type"):
        create_buffer(backend).as_dataset(1, 2, within_episodes=True)


def test_seed_determines_samples(backend):
    buffer = create_filled_buffer(backend, 2, 50, 50)

    def take_samples(seed):
        dataset = buffer.as_dataset(8, num_parallel_calls=2, seed=seed)
        return [get_data(buffer, element).tolist() for element in dataset.take(3)]

    first = take_samples(1)
    assert first == take_samples(1) != take_samples(2)
    assert first[0] != first[1]
    draws = [get_data(buffer, buffer.get_next(8, seed=seed)).tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


def test_global_seed_determines_unseeded_samples(backend):
    buffer = create_filled_buffer(backend, 2, 50, 50)

    def draw_samples(seed):
        np.random.seed(seed)
        tf.random.set_seed(seed)
        return [get_data(buffer, buffer.get_next(8)).tolist() for _ in range(2)]

    first = draw_samples(1)
    assert first == draw_samples(1) != draw_samples(2)
    assert first[0] != first[1]
    tf.random.set_seed(None)


def test_minibatches_yield_each_row_once_per_epoch(backend):
    buffer = create_filled_buffer(backend, 2, 5, 7)
    batches = [batch.tolist() for batch in buffer.as_minibatches(4, 2, seed=0).as_numpy_iterator()]
    assert [len(batch) for batch in batches] == [4, 4, 2, 4, 4, 2]
    rows = np.concatenate(batches).reshape(2, 10).tolist()
    assert sorted(rows[0]) == sorted(rows[1]) == create_counter_block(2, 2, 7).ravel().tolist()
    assert rows[0] != rows[1]
    assert [len(batch) for batch in buffer.as_minibatches(4, drop_remainder=True)] == [4, 4]


@pytest.mark.parametrize("container", [list, tuple, lambda pair: {"b": pair[0], "a": pair[1]}])
def test_list_tuple_and_dict_specs_pass_through_datasets(backend, container):
    spec = container([ArraySpec((2,), np.float32), ArraySpec((3,), np.float32)])
    buffer, item = create_buffer(backend, spec), sample_items(spec, 1)
    buffer.add_batch(item)
    assert type(buffer.gather_all()) is type(buffer.data_spec) is type(spec)
    expected = tuple(item) if container is list else item
    for single_pass in (False, True):
        dataset = buffer.as_dataset(1, single_deterministic_pass=single_pass)
        assert_nests_equal(get_data(buffer, next(iter(dataset))), expected)
    assert_nests_equal(next(iter(buffer.as_minibatches(1))), expected)


@pytest.mark.parametrize(("size", "is_small"), [(2, True), (64, False)])
def test_sampling_is_traced_once_and_inlined_only_if_small(backend, size, is_small, monkeypatch):
    traces, inline = [], []
    convert_lists_to_tuples, map_inline = _datasets.convert_lists_to_tuples, _datasets.map_inline

    def record_trace(nest):
        traces.extend([nest] if tf.is_tensor(nest) and nest.shape.rank == 3 else [])
        return convert_lists_to_tuples(nest)

    monkeypatch.setattr(_datasets, "convert_lists_to_tuples", record_trace)
    monkeypatch.setattr(_datasets, "map_inline", lambda *a: inline.append(a) or map_inline(*a))
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda: ["CPU"])
    create_buffer(backend, ArraySpec((512,), np.float32)).as_dataset(size, 2)
    assert (len(traces), bool(inline)) == (1, is_small)


def test_unbatched_item_error_reports_expected_shape(backend):
    with pytest.raises(UserError, match=r"has shape \(3,\), expected \(1, 3\)"):
        create_buffer(backend, ArraySpec((3,), np.float32)).add_batch(np.zeros(3, np.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pos": np.zeros((1, 4))}, r"'pos' has shape \(1, 4\), expected \(1, 3\)"),
        ({"pos": np.zeros((2, 3))}, r"'pos' has shape \(2, 3\), expected \(1, 3\)"),
        ({"pos": np.array([["a", "b", "c"]])}, "'pos' holds <U1 values"),
        ({"n": np.array([0.5])}, "'n' holds float64 values that do not convert exactly"),
        ({"extra": np.zeros(1)}, r"keys \['extra', 'n', 'pos'\], expected .* \['n', 'pos'\]"),
    ],
)
def test_invalid_item_raises_and_leaves_buffer_unchanged(backend, change, message):
    spec = {"n": helpers.SCALAR, "pos": ArraySpec((3,), np.float32)}
    buffer, block = create_buffer(backend, spec, length=1), sample_items(spec, 1, 1)
    buffer.add_block(block)
    with pytest.raises(UserError, match=message):
        buffer.add_batch(sample_items(spec, 1, seed=1) | change)
    assert_nests_equal(buffer.gather_all(), block)


def test_add_block_rejects_fields_of_different_lengths(backend):
    with pytest.raises(UserError, match=r"'step_type' has shape \(1, 3\), expected \(1, 2\)"):
        create_buffer(backend, EPISODES).add_block(
            {"observation": [[1, 2]], "step_type": [[0, 1, 1]]}
        )


def test_inputs_and_outputs_never_alias_storage(backend):
    buffer = create_buffer(backend, ArraySpec((16,), np.float32), length=1)
    item = np.ones((1, 16), np.float32)
    buffer.add_batch(item)
    item[:] = 2
    gathered, sample = buffer.gather_all(), buffer.get_next()
    buffer.add_batch(item)
    assert np.all(np.asarray(gathered) == 1)
    assert np.all(get_data(buffer, sample) == 1)


def test_restored_buffer_adds_and_samples_like_saved_buffer(backend, tmp_path):
    saved = create_filled_buffer(backend, 2, 5, 7, seed=0)
    restored = create_filled_buffer(backend, 2, 5, 1, seed=9)
    saved.get_next(8)
    saved.save(tmp_path / "buffer")
    restored.restore(tmp_path / "buffer")
    for buffer in (saved, restored):
        buffer.add_batch([7, 1007])
    assert np.array_equal(restored.gather_all(), create_counter_block(2, 3, 8))
    assert_nests_equal(restored.get_next(8), saved.get_next(8))


def test_state_transfers_between_backends(backend):
    other = create_buffer("tf" if backend == "py" else "py", batch_size=2, length=5)
    other.set_state(create_filled_buffer(backend, 2, 5, 7).get_state())
    assert np.array_equal(other.gather_all(), create_counter_block(2, 2, 7))


def test_incompatible_state_leaves_buffer_unchanged(backend):
    buffer = create_filled_buffer(backend, 2, 4, 2)
    with pytest.raises(UserError, match=r"\(2, 5\), but this buffer needs int64 \(2, 4\)"):
        buffer.set_state(create_filled_buffer("py", 2, 5, 7).get_state())
    assert np.array_equal(buffer.gather_all(), create_counter_block(2, 0, 2))


def test_tf_checkpoint_restores_contents(backend, tmp_path):
    path = tf.train.Checkpoint(buffer=create_filled_buffer(backend, 2, 5, 7)).save(
        tmp_path / "checkpoint"
    )
    buffer = create_buffer(backend, batch_size=2, length=5)
    tf.train.Checkpoint(buffer=buffer).restore(path).assert_consumed()
    buffer.add_batch([7, 1007])
    assert np.array_equal(buffer.gather_all(), create_counter_block(2, 3, 8))


def test_oversized_buffer_error_reports_memory_estimate(backend):
    with pytest.raises(UserError, match=r"needs about 28,248\.0 GB"):
        create_buffer(backend, atari.data_spec(), 1000, 1_000_000)


@pytest.mark.parametrize("length", [0, -1, 2.5, None])
def test_invalid_capacity_raises(backend, length):
    with pytest.raises(UserError, match="must be a positive integer"):
        create_buffer(backend, length=length)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_dataset_yields_no_torn_row_during_concurrent_adds(backend, mode):
    if backend == "py" and mode != "eager":
        pytest.skip("The NumPy buffer is not traced.")
    spec = {name: ArraySpec((2048,), np.int64) for name in "ab"}
    buffer, stop = create_buffer(backend, spec, 2, 4), threading.Event()

    def add(step_index):
        row = np.zeros((2, 2048), np.int64) + step_index
        buffer.add_batch({"a": row, "b": row})

    def add_twenty_steps(start):
        for offset in range(20) if mode == "eager" else tf.range(20, dtype=tf.int64):
            add(start + offset)

    if mode != "eager":
        add_twenty_steps = tf.function(
            add_twenty_steps, [tf.TensorSpec((), tf.int64)], jit_compile=mode == "xla"
        )

    def add_until_stopped():
        start = 20
        while not stop.is_set():
            add_twenty_steps(start)
            start += 20

    add_twenty_steps(0)
    writer = threading.Thread(target=add_until_stopped)
    writer.start()
    try:
        samples = [get_data(buffer, element) for element in buffer.as_dataset(4, 2).take(150)]
    finally:
        stop.set()
        writer.join()
    for sample in samples:
        expected = sample["a"][:, :1, :1] + np.arange(2)[:, None]
        assert np.all(sample["a"] == expected)
        assert np.all(sample["b"] == expected)
    assert samples[-1]["a"].min() > samples[0]["a"].max()


def test_concurrent_writers_store_every_item(backend):
    buffer = create_buffer(backend, length=400)
    add = tf.function(buffer.add_batch) if backend == "tf" else buffer.add_batch

    def write(add, start):
        for value in range(start, start + 100):
            add(tf.constant([value], tf.int64))

    add_functions = [add, add, buffer.add_batch, buffer.add_batch]
    threads = [
        threading.Thread(target=write, args=(f, 100 * i)) for i, f in enumerate(add_functions)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(np.ravel(buffer.gather_all())) == list(range(400))
