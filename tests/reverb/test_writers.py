"""`Writer`, `TrajectoryWriter`, shared step storage and checkpoints."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from tests.reverb.helpers import drain_table, sample_item
from tfa_ppo import reverb
from tfa_ppo.errors import UserError


def test_sample_returns_copies_with_inserted_values_and_dtypes(start_server):
    _, client = start_server()
    array = np.arange(3, dtype=ml_dtypes.bfloat16)
    client.insert({"b": array, "a": [1, 0.5, True, "é", b"x\0", tf.constant([1, 2])]}, {"t": 1})
    array[:] = 9
    sample_item(client).data[-1][:] = 9
    data = sample_item(client).data
    assert [leaf.tolist() for leaf in data] == [
        [1], [0.5], [True], ["é".encode()], [b"x\0"], [[1, 2]], [[0, 1, 2]],
    ]  # fmt: skip
    names = ["int64", "float64", "bool", "object", "object", "int32", "bfloat16"]
    assert [leaf.dtype.name for leaf in data] == names


def test_overlapping_items_of_two_tables_share_and_free_steps():
    fifo, limiter = reverb.selectors.Fifo(), reverb.rate_limiters.MinSize(1)
    tables = [reverb.Table(name, fifo, fifo, 20, limiter, 1) for name in "tu"]
    server = reverb.Server(tables)
    writer = server.localhost_client().trajectory_writer(10)
    for step in range(500):
        writer.append(step)
        for name in "tu" if step >= 9 else "":
            writer.create_item(name, 1, writer.history[-10:])
    assert len(writer.history[-1].column.values) == 32  # The 29 steps in use, rounded up.
    expected = [list(range(start, start + 10)) for start in range(471, 491)]
    assert drain_table(tables[0], server.localhost_client()) == expected


def test_writer_supports_new_leaves_partial_steps_and_per_leaf_slices(start_server):
    _, client = start_server()
    writer = client.trajectory_writer(3)
    writer.append({"seen": 1}, partial_step=True)
    with pytest.raises(UserError, match="'seen' was already set"):
        writer.append({"seen": 5})
    writer.append({"done": 2.0})
    writer.append({"seen": 3, "done": None}, partial_step=True)
    history = writer.history
    assert (writer.episode_steps, len(history["done"])) == (1, 2)
    with pytest.raises(UserError, match="'done' was absent"):
        history["done"][-2:]
    reversed_column = reverb.TrajectoryColumn(list(history["seen"])[::-1])
    assert (reversed_column.shape, reversed_column.numpy().tolist()) == ((2,), [3, 1])
    writer.create_item("t", 1, [history["seen"][:], history["done"][0], reversed_column])
    assert [leaf.tolist() for leaf in sample_item(client).data] == [[1, 3], 2.0, [3, 1]]
    with pytest.raises(UserError, match="emit_timesteps=False"):
        next(client.sample("t"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda writer: writer.history["x"][-4:], UserError, "has 3 steps"),
        (lambda writer: writer.history["x"][:], UserError, "num_keep_alive_refs"),
        (lambda writer: writer.history["x"][3], UserError, "has 3 steps"),
        (lambda writer: writer.append({"x": 1.0}), UserError, "'x' is float64"),
        (lambda writer: writer.append({"x": np.array([1])}), UserError, r"shape \(1,\)"),
        (lambda writer: writer.append({"x": object()}), UserError, "numbers or strings"),
        (lambda writer: writer.append([1]), UserError, "structure"),
        (lambda writer: writer.create_item("t", 1, writer.history), TypeError, "TrajectoryColumn"),
        (
            lambda writer: writer.create_item("t", 1, writer.history["x"][-1:]),
            UserError,
            "signature",
        ),
        (
            lambda writer: writer.create_item("t", 1, [writer.history["x"][-2:]] * 2),
            UserError,
            "2 leaves",
        ),
        (
            lambda writer: writer.create_item("u", 1, writer.history["x"][-2:]),
            UserError,
            "no table 'u'",
        ),
    ],
)
def test_invalid_call_raises_and_leaves_writer_unchanged(start_server, call, error, message):
    table, client = start_server(signature=tf.TensorSpec([2], tf.int64), max_times_sampled=1)
    writer = client.trajectory_writer(2)
    for step in range(3):
        writer.append({"x": step})
    with pytest.raises(error, match=message):
        call(writer)
    writer.create_item("t", 1, writer.history["x"][-2:])
    assert drain_table(table, client) == [[1, 2]]


def test_end_episode_counts_episode_and_optionally_clears_history(start_server):
    table, client = start_server(max_size=2)
    writer = client.trajectory_writer(5)
    for clear, length in [(False, 1), (False, 2), (True, 0)]:
        writer.append(0)
        writer.create_item("t", 1, writer.history[:])
        writer.end_episode(clear_buffers=clear)
        assert (len(writer.history), writer.episode_steps) == (length, 0)
    assert (table.info.num_episodes, table.info.num_deleted_episodes) == (2, 1)


def test_legacy_writer_inserts_newest_steps_and_validates_step_signature(start_server):
    _, client = start_server(signature={"x": tf.TensorSpec([], tf.int64)})
    with client.writer(3) as writer:
        writer.append_sequence({"x": np.arange(4)})
        writer.create_item("t", 3, priority=2)
    (steps,) = client.sample("t", unpack_as_table_signature=True)
    assert [step.data for step in steps] == [{"x": 1}, {"x": 2}, {"x": 3}]
    with pytest.raises(RuntimeError, match="closed"):
        writer.append({"x": 1})
    with pytest.raises(UserError, match="signature"):
        client.insert({"x": 0.5}, {"t": 1})


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_tf_client_inserts_samples_and_updates_eagerly_and_in_graph(start_server, wrap):
    _, client = start_server()
    tf_client = reverb.TFClient(client.server_address)

    @wrap
    def run_round_trip():
        tf_client.insert([tf.constant([1, 2]), tf.constant("é")], ["t"], [2.0])
        info, data = tf_client.sample("t", {"a": tf.int32, "b": tf.string})
        tf_client.update_priorities("t", info.key[None], info.priority[None] + 1)
        return data

    data = run_round_trip()
    assert (data["a"].numpy().tolist(), data["b"].numpy()) == ([1, 2], "é".encode())
    assert sample_item(client).info.priority == 3


def test_new_server_resumes_from_newest_checkpoint(start_server, tmp_path):
    def start_from_checkpoint(**options):
        checkpointer = reverb.checkpointers.DefaultCheckpointer(tmp_path)
        return start_server(reverb.selectors.MaxHeap(), checkpointer=checkpointer, **options)

    def insert_and_sample_all(table, client):
        client.insert([0, "new"], {"t": 0})
        samples = [sample_item(client) for _ in range(9)]
        return table.info, [(info, [leaf.tolist() for leaf in data]) for info, data in samples]

    table, client = start_from_checkpoint(max_times_sampled=2)
    client.checkpoint()
    writer = client.trajectory_writer(2)
    writer.append({"x": np.zeros(2, np.float32)})
    for step in range(1, 4):
        writer.append({"x": np.full(2, step, np.float32), "late": str(step)})
        writer.create_item("t", step % 3, [writer.history["x"][-2:], writer.history["late"][-1]])
    client.insert([7, "other"], {"t": 1.5})
    sample_item(client)
    assert client.checkpoint().startswith(str(tmp_path))
    assert insert_and_sample_all(
        *start_from_checkpoint(max_times_sampled=2)
    ) == insert_and_sample_all(table, client)
    with pytest.raises(UserError, match="max_size"):
        start_from_checkpoint(max_size=3)
    checkpointer = reverb.checkpointers.DefaultCheckpointer(tmp_path)
    with pytest.raises(UserError, match="a table 't'"):
        reverb.Server([reverb.Table.queue("u", 1)], checkpointer=checkpointer)


def test_directory_with_dm_reverb_checkpoints_raises(start_server, tmp_path):
    (tmp_path / "2023-01-01").mkdir()
    (tmp_path / "2023-01-01" / "tables.tfrecord").touch()
    with pytest.raises(UserError, match="dm-reverb's format"):
        start_server(checkpointer=reverb.checkpointers.DefaultCheckpointer(tmp_path))
