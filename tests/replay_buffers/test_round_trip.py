"""Accepted items survive reads, saves and checkpoints unchanged. Other items raise at the add."""

import contextlib
import io
import re
import threading

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import tree
from hypothesis import given
from hypothesis import strategies as st

from tests.replay_buffers.helpers import (
    SCALAR,
    assert_nests_equal,
    create_buffer,
    create_counter_block,
    create_filled_buffer,
    get_data,
)
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import PPOBuffer
from tfa_ppo.specs import ArraySpec

parametrize_backend = pytest.mark.parametrize("backend", ["py", "tf"])
TEXT = tf.TensorSpec((), tf.string)


def copy_through_checkpoint(source, target, directory):
    path = tf.train.Checkpoint(buffer=source, step=tf.Variable(1)).write(
        str(directory / "checkpoint")
    )
    tf.train.Checkpoint(buffer=target, step=tf.Variable(0)).read(path).assert_consumed()
    return target


def copy_through_file(source, target, directory):
    source.save(directory / "buffer")
    target.restore(directory / "buffer")
    return target


def flatten_to_values(nest):
    def get_leaf_values(leaf):
        values = np.asarray(leaf).ravel().tolist()
        return tuple(
            element.encode() if isinstance(element, str) else element for element in values
        )

    return [get_leaf_values(leaf) for leaf in tree.flatten(nest)]


@parametrize_backend
def test_restore_preserves_string_bfloat16_and_uint64_fields(backend, tmp_path):
    bfloat16_values = np.array([[1.5, -3e30]], ml_dtypes.bfloat16)
    fields = {
        2: (TEXT, np.array([[b"a\0\0", "grüße"]], object)),
        10: (ArraySpec((), str), np.array([["hello world", "ü"]])),
        11: (ArraySpec((), "U4"), np.array([["größ", ""]])),
        12: (ArraySpec((), bytes), np.array([[b"\xff\0", b"long enough"]], object)),
        13: (tf.TensorSpec((), tf.bfloat16), bfloat16_values),
        14: (ArraySpec((), np.uint64), np.array([[2**64 - 1, 0]], np.uint64)),
    }
    spec, block = ({"a/b": {key: pair[i] for key, pair in fields.items()}} for i in (0, 1))
    buffer = create_buffer(backend, spec)
    buffer.add_block(block)
    other_backend = "tf" if backend == "py" else "py"
    results = [
        buffer.gather_all(),
        next(iter(buffer.as_dataset(1, 2))),
        next(iter(buffer.as_dataset(1, 2, single_deterministic_pass=True))),
    ]
    results[1:] = [get_data(buffer, element) for element in results[1:]]
    results += [
        copy_through_checkpoint(buffer, create_buffer(backend, spec), tmp_path).gather_all(),
        copy_through_file(buffer, create_buffer(backend, spec), tmp_path).gather_all(),
        copy_through_file(buffer, create_buffer(other_backend, spec), tmp_path).gather_all(),
    ]
    for result in results:
        assert list(result["a/b"]) == list(fields)
        assert flatten_to_values(result) == flatten_to_values(block)


@parametrize_backend
def test_floats_are_cast_to_and_from_bfloat16(backend, tmp_path):
    spec = {1: tf.TensorSpec((), tf.bfloat16), 2: tf.TensorSpec((), tf.float32)}
    buffer = create_buffer(backend, spec)
    buffer.add_batch({1: [1.001], 2: np.array([1.5], ml_dtypes.bfloat16)})
    assert flatten_to_values(
        copy_through_checkpoint(buffer, create_buffer(backend, spec), tmp_path).gather_all()
    ) == [
        (1.0,),
        (1.5,),
    ]


def test_ppo_buffer_rounds_observations_to_bfloat16():
    buffer = PPOBuffer(1, (), 2, obs_dtype=tf.bfloat16)
    buffer.insert([1.001], 0, 0, 0, 0, 0)
    assert (buffer.obs_buf.dtype, float(buffer.obs_buf[0, 0])) == (tf.bfloat16, 1.0)


@given(st.text(max_size=4) | st.binary(max_size=4), st.sampled_from([object, str, "U2", "S2"]))
def test_string_is_stored_exactly_or_raises(text, dtype):
    buffer = create_buffer("py", ArraySpec((), dtype))
    try:
        buffer.add_batch([text])
    except UserError:
        assert dtype in ("U2", "S2") and buffer.size == 0
    else:
        assert flatten_to_values(buffer.gather_all()) == flatten_to_values(np.array([text], object))


@parametrize_backend
@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        (str, 3, "type int, expected strings"),
        (str, None, "type NoneType"),
        (str, "\ud800", "not UTF-8"),
        (np.float16, 1e5, "too large"),
        (np.float32, 1e300, "too large"),
        (ml_dtypes.bfloat16, 1e300, "too large"),
    ],
)
def test_add_rejects_unrepresentable_value(backend, dtype, value, message):
    buffer = create_buffer(backend, ArraySpec((), dtype))
    with pytest.raises(UserError, match=message):
        buffer.add_batch(np.array([value], object if dtype is str else None))
    assert buffer.num_frames() == 0


def test_numpy_buffer_stores_objects_but_save_rejects_them(tmp_path):
    buffer, custom_object = create_buffer("py", ArraySpec((), object)), {"lives": 3}
    buffer.add_batch(np.array([custom_object]))
    assert buffer.get_next(1)[0] == custom_object
    with pytest.raises(UserError, match="objects of type dict"):
        buffer.save(tmp_path / "buffer")
    assert not list(tmp_path.iterdir())


def test_set_state_decodes_hexadecimal_strings_of_format_1():
    buffer = create_buffer("py", TEXT)
    buffer.set_state({"count": 1, "items": {"item": {"shape": [1, 1], "hex": ["6100"]}}})
    assert buffer.gather_all().tolist() == [[b"a\0"]]


@parametrize_backend
@pytest.mark.parametrize("add_count", [1, 3, 6])
def test_checkpoint_of_other_sizes_raises_and_leaves_buffer_unchanged(backend, add_count, tmp_path):
    source = create_filled_buffer(backend, 2, 4, add_count)
    for batch_size, length in [(4, 2), (1, 8), (2, 5)]:
        target = create_buffer(backend, SCALAR, batch_size, length)
        target.add_block(-1 - create_counter_block(batch_size, 0, 2))
        with pytest.raises(UserError, match="same spec, batch size and capacity"):
            copy_through_checkpoint(source, target, tmp_path)
        assert np.array_equal(target.gather_all(), -1 - create_counter_block(batch_size, 0, 2))


@parametrize_backend
def test_checkpoint_of_other_fields_raises_and_leaves_buffer_unchanged(backend, tmp_path):
    def create_buffer_with_value(value, backend=backend, **spec):
        buffer = create_buffer(backend, spec)
        buffer.add_batch({name: np.full((1, *leaf.shape), value) for name, leaf in spec.items()})
        return buffer

    target = create_buffer_with_value(1, a=SCALAR, b=SCALAR)
    for source in [
        create_buffer_with_value(2, a=SCALAR),
        create_buffer_with_value(2, a=SCALAR, c=SCALAR),
        create_buffer_with_value(2, a=SCALAR, b=SCALAR, c=SCALAR),
        create_buffer_with_value(2, a=SCALAR, b=ArraySpec((2,), np.int64)),
        create_buffer_with_value(2, a=SCALAR, b=ArraySpec((), np.int32)),
        create_buffer_with_value(2, "tf" if backend == "py" else "py", a=SCALAR, b=SCALAR),
    ]:
        with pytest.raises((UserError, tf.errors.InvalidArgumentError)):
            copy_through_checkpoint(source, target, tmp_path)
        assert flatten_to_values(target.gather_all()) == [(1,), (1,)]
    copy_through_checkpoint(create_buffer_with_value(3, a=SCALAR, b=SCALAR), target, tmp_path)
    assert flatten_to_values(target.gather_all()) == [(3,), (3,)]


@parametrize_backend
def test_each_checkpoint_saves_current_rows_and_random_state(backend, tmp_path):
    source = create_filled_buffer(backend, 2, 50, 20, seed=1)
    target = create_buffer(backend, SCALAR, 2, 50, seed=1)
    for step_index in (20, 21):
        source.get_next(8)
        source.add_batch(create_counter_block(2, step_index, step_index + 1)[:, 0])
        copy_through_checkpoint(source, target, tmp_path)
        assert_nests_equal(target.gather_all(), source.gather_all())
        assert_nests_equal(target.get_next(8), source.get_next(8))


def test_numpy_checkpoint_counter_is_readable_despite_appended_metadata(tmp_path):
    path = tf.train.Checkpoint(buffer=create_filled_buffer("py", 1, 3, 7)).write(
        str(tmp_path / "checkpoint")
    )
    stored = tf.train.load_variable(path, "buffer/_np_state/item_count/.ATTRIBUTES/py_state")
    assert np.load(io.BytesIO(stored)) == 7


def test_traced_checkpoint_write_saves_current_contents(tmp_path):
    source = create_filled_buffer("tf", 2, 3, 2)
    target = create_buffer("tf", SCALAR, 2, 3)
    path = str(tmp_path / "c")
    checkpoint = tf.train.Checkpoint(buffer=source)
    write = tf.function(lambda: checkpoint.write(path))
    for step_index in (2, 3):
        source.add_batch(create_counter_block(2, step_index, step_index + 1)[:, 0])
        write()
        tf.train.Checkpoint(buffer=target).read(path).assert_consumed()
        assert_nests_equal(target.gather_all(), source.gather_all())


@pytest.mark.parametrize("transfer", [copy_through_file, copy_through_checkpoint])
@pytest.mark.parametrize("add_count", [2, 6])
def test_save_during_unlocked_add_excludes_that_step(transfer, add_count, tmp_path):
    source = create_filled_buffer("tf", 2, 4, add_count + 1)
    source._settled.assign(add_count - 1)  # The state during an unlocked add.
    target = transfer(source, create_buffer("tf", SCALAR, 2, 4), tmp_path)
    assert np.array_equal(
        target.gather_all(), create_counter_block(2, max(add_count - 3, 0), add_count)
    )


@contextlib.contextmanager
def repeat_in_thread(function):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            function()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("writer", ["py", "tf", "graph"])
def test_save_during_concurrent_adds_stores_complete_consecutive_rows(writer, tmp_path):
    backend = "py" if writer == "py" else "tf"
    spec = {"a": ArraySpec((4000,), np.int64), "b": SCALAR}
    source, target = create_buffer(backend, spec, 1, 4), create_buffer(backend, spec, 1, 4)
    step_counter = tf.Variable(0, dtype=tf.int64)

    def add():
        for _ in tf.range(10):
            step_index = step_counter.assign_add(1) + 0
            source.add_batch({"a": tf.fill([1, 4000], step_index), "b": step_index[None]})

    add = tf.function(add) if writer == "graph" else add
    add()
    with repeat_in_thread(add):
        for transfer in [copy_through_checkpoint, copy_through_file] * 4:
            rows = tree.map_structure(np.asarray, transfer(source, target, tmp_path).gather_all())
            assert rows["b"].shape[1] >= 3 and np.all(np.diff(rows["b"]) == 1)
            assert np.all(rows["a"] == rows["b"][..., None])


@parametrize_backend
@pytest.mark.parametrize("change", ["clear", "set_state"])
def test_single_pass_raises_if_buffer_is_refilled(backend, change):
    buffer = create_filled_buffer(backend, 1, 200, 200)
    windows = iter(buffer.as_dataset(1, 2, single_deterministic_pass=True))
    next(windows)
    if change == "clear":
        buffer.clear()
        buffer.add_block(create_counter_block(1, 500, 700))
    else:
        buffer.set_state(buffer.get_state())
    with pytest.raises(tf.errors.InvalidArgumentError, match="cleared"):
        list(windows)


def test_within_episodes_allocates_no_sample_count_by_capacity_tensor():
    buffer = create_buffer("tf", {"step_type": ArraySpec((), np.int32)}, 1, 1000)
    draw_sample = tf.function(
        lambda: buffer.get_next(77, 2, within_episodes=True), jit_compile=True
    )
    program = draw_sample.experimental_get_compiler_ir()("hlo")
    shapes = [sizes.split(",") for sizes in re.findall(r"\w\[([\d,]+)\]", program)]
    assert max(np.prod(list(map(int, shape))) for shape in shapes) in range(999, 2001)
