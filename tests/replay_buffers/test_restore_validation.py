"""A restore gives the saved rows, or raises."""

import contextlib
import io
import re

import numpy as np
import pytest
import tensorflow as tf

from tests.replay_buffers.helpers import (
    SCALAR,
    create_buffer,
    create_counter_block,
    create_filled_buffer,
)
from tfa_ppo import replay_buffers
from tfa_ppo.errors import UserError
from tfa_ppo.utils.numpy_storage import NumpyStorage


class ArrayState(tf.train.experimental.PythonState):
    def __init__(self, value):
        self.value = np.asarray(value)

    def serialize(self):
        np.save(file := io.BytesIO(), self.value)
        return file.getvalue()

    def deserialize(self, data):
        raise NotImplementedError


def make_node(**children):
    node = tf.Module()
    for name, child in children.items():
        setattr(node, name, child)
    return node


def copy_through_checkpoint(source, target, directory):
    path = tf.train.Checkpoint(buffer=source).write(str(directory / "checkpoint"))
    tf.train.Checkpoint(buffer=target).read(path).expect_partial()
    return target


def test_restore_ignores_or_detects_flipped_bit_in_zip_directory(tmp_path):
    buffer, path = create_filled_buffer("py", 1, 10, 10), tmp_path / "buffer"
    buffer.save(path)
    content = path.read_bytes()
    for offset in range(re.search(b"PK\1\2", content).start(), len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 8]) + content[offset + 1 :])
        with contextlib.suppress(UserError):
            buffer.restore(path)
        np.testing.assert_array_equal(buffer.gather_all(), create_counter_block(1, 0, 10))


@pytest.mark.parametrize(
    ("table", "size", "add_count", "batch_size", "other_batch_size"),
    [
        ([1, 2, 3, 0, 0, 0, 0, 0], 3, 3, 1, 2),
        ([1, 2, 3, 4, 5, 6, 7, 8], 3, 11, 1, 2),  # After TF-Agents' clear().
        ([7, 0, 0, 0, 5, 0, 0, 0], 1, 6, 1, 2),  # Its stale rows resemble a second environment.
        ([1, 0, 0, 0, 5, 0, 0, 0], 1, 1, 2, 4),
        ([1, 0, 0, 0, 5, 0, 0, 0], 1, 1, 2, 1),
    ],
)
def test_numpy_checkpoint_without_sizes_rejects_other_batch_size(
    table, size, add_count, batch_size, other_batch_size, tmp_path
):
    state = {"size": size, "cur_id": size, "item_count": add_count}
    source = make_node(
        _np_state=make_node(**{name: ArrayState(value) for name, value in state.items()}),
        _storage=make_node(_np_state=make_node(buffer0=ArrayState(table))),
    )
    target = create_buffer("py", SCALAR, other_batch_size, 8 // other_batch_size)
    with pytest.raises(UserError, match="same spec, batch size and capacity"):
        copy_through_checkpoint(source, target, tmp_path)
    target = copy_through_checkpoint(
        source, create_buffer("py", SCALAR, batch_size, 8 // batch_size), tmp_path
    )
    assert target.gather_all().tolist() == np.reshape(table, (batch_size, -1))[:, :size].tolist()


def test_tf_agents_checkpoint_of_one_step_rejects_other_batch_size(tmp_path):
    source = make_node(
        _last_id=tf.Variable(np.int64(0)),
        _id_table=make_node(_storage=tf.Variable(np.zeros(8, np.int64))),
        _data_table=make_node(_storage=tf.Variable(np.int64([1, 0, 0, 0, 5, 0, 0, 0]))),
    )
    for batch_size in (1, 4):
        with pytest.raises(UserError, match="same spec, batch size and capacity"):
            copy_through_checkpoint(
                source, create_buffer("tf", SCALAR, batch_size, 8 // batch_size), tmp_path
            )
    target = copy_through_checkpoint(source, create_buffer("tf", SCALAR, 2, 4), tmp_path)
    assert target.gather_all().numpy().tolist() == [[1], [5]]


def test_checkpoint_rejects_missing_or_extra_stateful_wrapper(tmp_path):
    buffer = replay_buffers.EpisodicReplayBuffer(SCALAR)
    wrapper = replay_buffers.StatefulEpisodicReplayBuffer(
        replay_buffers.EpisodicReplayBuffer(SCALAR)
    )
    for source, target in [(buffer, wrapper), (wrapper, buffer)]:
        with pytest.raises(UserError, match="StatefulEpisodicReplayBuffer"):
            copy_through_checkpoint(source, target, tmp_path)


def test_numpy_storage_rejects_other_capacity(tmp_path):
    with pytest.raises((UserError, tf.errors.InvalidArgumentError), match="same data_spec"):
        copy_through_checkpoint(NumpyStorage(SCALAR, 3), NumpyStorage(SCALAR, 4), tmp_path)
