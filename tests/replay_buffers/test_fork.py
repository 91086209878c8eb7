"""A forked child and its parent each see their own contents of a memory-mapped buffer."""

import multiprocessing

import numpy as np
import pytest

from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import PyUniformReplayBuffer
from tfa_ppo.specs import ArraySpec

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


def make_block(start, stop):
    return np.arange(start, stop)[None, :, None] + np.arange(2)


@pytest.fixture(params=[None, {"item": 0}])
def buffer(request, tmp_path):
    buffer = PyUniformReplayBuffer(
        ArraySpec((2,), np.int64), 4, directory=tmp_path, frame_stacks=request.param
    )
    buffer.add_block(make_block(0, 3))
    return buffer


def run_in_child(function, after_fork=lambda: None):
    """Forks, calls `after_fork` in the parent, and then `function` in the child."""
    context = multiprocessing.get_context("fork")
    is_ready = context.Event()
    child = context.Process(target=lambda: is_ready.wait(60) and function(), daemon=True)
    child.start()
    after_fork()
    is_ready.set()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("clear", [False, True])
def test_child_writes_to_its_own_files(buffer, clear):
    def write():
        if clear:
            buffer.clear()
        buffer.add_batch(make_block(3, 4)[:, 0])
        buffer.add_block(make_block(4, 6))
        np.testing.assert_array_equal(buffer.gather_all(), make_block(3 if clear else 2, 6))

    run_in_child(write)
    np.testing.assert_array_equal(buffer.gather_all(), make_block(0, 3))


def test_child_reads_rows_that_parent_has_not_overwritten(buffer):
    run_in_child(
        lambda: np.testing.assert_array_equal(buffer.gather_all(), make_block(0, 3)),
        after_fork=lambda: buffer.add_block(make_block(3, 4)),
    )


@pytest.mark.parametrize("clear", [False, True])
def test_child_rejects_rows_that_parent_has_overwritten(buffer, clear):
    def overwrite():
        if clear:
            buffer.clear()
        buffer.add_block(make_block(10, 12))

    def read():
        for call in (buffer.gather_all, buffer.get_next, buffer.get_state):
            with pytest.raises(UserError, match="forked"):
                call()
        with pytest.raises(UserError, match="forked"):
            buffer.add_block(make_block(3, 4))

    run_in_child(read, after_fork=overwrite)
