"""Tables and batches are checked against the memory limit."""

import numpy as np
import pytest
import tensorflow as tf

from tests.reverb.helpers import SPEC, sample_item
from tfa_ppo import reverb
from tfa_ppo._core import memory_limit
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers.reverb_replay_buffer import ReverbReplayBuffer
from tfa_ppo.reverb import _storage

LIMIT_BYTES = 2**20
STEP = np.ones(10_000, np.uint8)
SIGNATURE = tf.TensorSpec([None, *STEP.shape], tf.uint8)


@pytest.fixture(autouse=True)
def small_memory_limit(monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: LIMIT_BYTES)
    monkeypatch.setattr(_storage, "_live_stores", type(_storage._live_stores)())


def test_unreachable_min_size_raises_once_step_size_is_known(start_server):
    options = {"max_size": 200, "limiter": reverb.rate_limiters.MinSize(200)}
    with pytest.raises(UserError, match="min_size_to_sample=200"):
        start_server(signature=SIGNATURE, **options)
    _, client = start_server(**options)
    with pytest.raises(UserError, match="min_size_to_sample=200"):
        client.insert(STEP, {"t": 1})


def test_oversized_max_size_warns_once_step_size_is_known(start_server):
    with pytest.warns(UserWarning, match="max_size=200"):
        start_server(max_size=200, signature=SIGNATURE)
    _, client = start_server(max_size=200)
    with pytest.warns(UserWarning, match="max_size=200"):
        client.insert(STEP, {"t": 1})


@pytest.mark.parametrize(
    ("step", "step_bytes"), [(STEP, 10_000), (b"x" * 10_000, 10_000), (1, 400)], ids=range(3)
)
def test_insert_raises_before_table_exceeds_memory(start_server, step, step_bytes):
    table, client = start_server(max_size=10**12, max_times_sampled=1)
    with pytest.raises(UserError, match="max_size"):
        for _ in range(LIMIT_BYTES // step_bytes):
            client.insert(step, {"t": 1})
    assert table.info.current_size > LIMIT_BYTES // step_bytes // 3
    np.testing.assert_array_equal(sample_item(client).data[0][0], step)


def test_oversized_sample_batch_size_raises(start_server):
    _, client = start_server()
    buffer = ReverbReplayBuffer(SPEC, "t", 2, client.server_address)
    with pytest.raises(UserError, match="sample_batch_size=100000"):
        buffer.as_dataset(sample_batch_size=100_000)


def test_resource_limit_does_not_count_stored_steps_twice(start_server, monkeypatch):
    _, client = start_server(max_size=80)
    used_bytes = 0
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 10 * LIMIT_BYTES)
    monkeypatch.setattr(
        memory_limit,
        "_get_free_bytes_by_resource_limit",
        lambda: {"RLIMIT_AS": LIMIT_BYTES - used_bytes},
    )
    for index in range(80):  # Ten stores of 8 steps each, which use 80% of the limit.
        client.insert(np.ones(len(STEP) + index // 8, np.uint8), {"t": 1})
        used_bytes += STEP.nbytes
    assert client.server_info()["t"].current_size == 80
