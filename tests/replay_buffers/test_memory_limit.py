"""Sizes are checked against the memory limit before anything is allocated."""

import functools

import numpy as np
import pytest

from tests.replay_buffers.helpers import create_filled_buffer
from tfa_ppo import replay_buffers
from tfa_ppo._core import memory_limit
from tfa_ppo.errors import UserError
from tfa_ppo.specs import ArraySpec
from tfa_ppo.utils.numpy_storage import NumpyStorage

BYTE = ArraySpec((), np.uint8)
FACTORIES = {
    "prioritized": functools.partial(replay_buffers.PyPrioritizedReplayBuffer, BYTE),
    "tf_prioritized": functools.partial(replay_buffers.TFPrioritizedReplayBuffer, BYTE, 1),
    "frame_stacks": functools.partial(
        replay_buffers.PyUniformReplayBuffer, ArraySpec((2,), np.uint8), frame_stacks={"item": 0}
    ),
    "strings": functools.partial(replay_buffers.PyUniformReplayBuffer, ArraySpec((), str)),
    "episodic": functools.partial(replay_buffers.EpisodicReplayBuffer, BYTE),
    "ppo": lambda size: replay_buffers.PPOBuffer((), (), size // 8),
    "storage": functools.partial(NumpyStorage, ArraySpec((), np.int64)),
}


@pytest.fixture(autouse=True)
def _limit_memory(monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 5 * 10**6)


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("capacity", [10**6, 10**400], ids=["bookkeeping", "overflow"])
def test_constructor_rejects_capacity_above_memory_limit(name, capacity):
    with pytest.raises(UserError, match="of memory"):
        FACTORIES[name](capacity)


def test_directory_does_not_exempt_priorities_from_memory_limit(tmp_path):
    replay_buffers.PyUniformReplayBuffer(BYTE, 10**6, directory=tmp_path)
    with pytest.raises(UserError, match="of memory"):
        replay_buffers.PyPrioritizedReplayBuffer(BYTE, 10**6, directory=tmp_path)


@pytest.mark.parametrize("backend", ["py", "tf"])
def test_sampling_rejects_batch_size_above_memory_limit(backend):
    buffer = create_filled_buffer(backend, 1, 3, 3)
    for method in (buffer.get_next, buffer.as_dataset):
        with pytest.raises(UserError, match=f"sample_batch_size={10**30}"):
            method(10**30)
