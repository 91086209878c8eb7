"""Checkpoint retention, file permissions and validation on restore."""

import os
import shutil
import stat
import tempfile
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.reverb.helpers import drain_table, sample_item
from tfa_ppo import reverb
from tfa_ppo.errors import UserError
from tfa_ppo.reverb import _snapshots
from tfa_ppo.reverb.checkpointers import DefaultCheckpointer


def test_save_keeps_only_latest_checkpoint_across_restarts(start_server, tmp_path):
    directory = tmp_path / "run[0]*"
    for value in range(3):
        table, client = start_server(
            checkpointer=DefaultCheckpointer(directory), max_times_sampled=1
        )
        client.insert(value, {"t": 1})
        client.checkpoint()
        latest_path = Path(client.checkpoint())
        assert list(directory.iterdir()) == [latest_path]
    assert drain_table(table, client) == [[0], [1], [2]]


def test_save_deletes_only_files_that_save_wrote(start_server, tmp_path):
    _, client = start_server(checkpointer=DefaultCheckpointer(tmp_path))
    original_path = client.checkpoint()
    for name in ("000002.tables", "3.tables", "000008.tables", "000009.tables", "best.tables"):
        shutil.copy(original_path, tmp_path / name)
    (tmp_path / "000004.tables").write_text("a user's file")
    (tmp_path / "000005.tables").symlink_to("best.tables")
    checkpointer = DefaultCheckpointer(tmp_path, "", str(tmp_path / "000002.tables"))
    start_server(checkpointer=checkpointer)[1].checkpoint()
    expected = {"000002", "3", "000004", "000005", "best", "000010"}
    assert {path.stem for path in tmp_path.iterdir()} == expected


def test_failed_save_keeps_previous_checkpoint(start_server, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    _, client = start_server(checkpointer=DefaultCheckpointer(tmp_path))
    path = Path(client.checkpoint())
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        client.checkpoint()
    assert list(tmp_path.iterdir()) == [path]


def test_concurrent_servers_each_keep_their_latest_checkpoint(start_server, tmp_path):
    clients = [start_server(checkpointer=DefaultCheckpointer(tmp_path))[1] for _ in range(2)]
    with futures.ThreadPoolExecutor(4) as executor:
        paths = list(executor.map(reverb.Client.checkpoint, clients * 8))
    assert len(set(paths)) == 16
    assert set(map(str, tmp_path.iterdir())) == {max(paths[0::2]), max(paths[1::2])}


def test_save_ignores_later_chdir(start_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, client = start_server(checkpointer=DefaultCheckpointer("tables"))
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    assert Path(client.checkpoint()).parent == tmp_path / "tables"


def test_default_checkpoint_is_private(start_server, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = Path(start_server()[1].checkpoint())
    assert [stat.S_IMODE(element.stat().st_mode) for element in (path.parent, path)] == [
        0o700,
        0o600,
    ]


@pytest.mark.parametrize("sampler", [reverb.selectors.Uniform(), reverb.selectors.MaxHeap()])
def test_restored_table_draws_same_samples(start_server, tmp_path, monkeypatch, sampler):
    monkeypatch.setattr(_snapshots, "_CHUNK_BYTES", 24)
    _, client = start_server(
        sampler, max_size=8, checkpointer=DefaultCheckpointer(tmp_path), seed=0
    )
    for value in range(13):
        client.insert(value, {"t": 1})
    client.mutate_priorities("t", {sample_item(client).info.key: 1})
    client.checkpoint()
    _, restored = start_server(
        sampler, max_size=8, checkpointer=DefaultCheckpointer(tmp_path), seed=0
    )
    actual, expected = (
        [sample_item(element).data[0] for _ in range(9)] for element in (restored, client)
    )
    np.testing.assert_array_equal(actual, expected)


def create_signature(name="a", shape=(2,), dtype=tf.float32):
    return {name: tf.TensorSpec(shape, dtype)}


@pytest.mark.parametrize(
    ("saved", "restored", "message"),
    [
        (None, create_signature(shape=[3]), "shape"),
        (create_signature(), create_signature(dtype=tf.float64), "float64"),
        (create_signature(), create_signature("b"), "fields"),
        (None, create_signature() | create_signature("b"), "leaves"),
        (None, create_signature(), None),
        (create_signature(), create_signature(shape=[None, 2]), None),
    ],
)
def test_restore_validates_signature(start_server, tmp_path, saved, restored, message):
    _, client = start_server(checkpointer=DefaultCheckpointer(tmp_path), signature=saved)
    client.insert({"a": np.zeros(2, np.float32)}, {"t": 1})
    client.checkpoint()
    options = {"checkpointer": DefaultCheckpointer(tmp_path), "signature": restored}
    if message is None:
        assert start_server(**options)[0].info.current_size == 1
    else:
        with pytest.raises(UserError, match=message):
            start_server(**options)
