import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from specs import control
from tests.replay_buffers.helpers import SCALAR, create_buffer, create_counter_block
from tfa_ppo._core import memory_limit
from tfa_ppo.replay_buffers import PyUniformReplayBuffer
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories import Trajectory


@given(st.integers(1, 3), st.integers(1, 7), st.lists(st.integers(0, 16), min_size=1, max_size=6))
def test_add_block_retains_and_samples_only_newest_steps(batch_size, length, blocks):
    buffer, count = create_buffer("py", SCALAR, batch_size, length, seed=0), 0
    for step_count in blocks:
        buffer.add_block(create_counter_block(batch_size, count, count + step_count))
        count += step_count
        stored = create_counter_block(batch_size, max(count - length, 0), count)
        assert np.array_equal(buffer.gather_all(), stored)
        assert buffer.size == stored.shape[1]
        for window in range(1, buffer.size + 1):
            samples = buffer.get_next(16, window)
            assert np.isin(samples, stored).all()
            assert np.all(np.diff(samples) == 1)


def test_storage_has_no_overhead_and_add_does_not_allocate():
    item = array_spec.sample_spec_nest(control.CARTPOLE, np.random.default_rng(0), (1,))
    tracemalloc.start()
    try:
        buffer = PyUniformReplayBuffer(control.CARTPOLE, 50_000)
        initial_bytes, _ = tracemalloc.get_traced_memory()
        for _ in range(20_000):
            buffer.add_batch(item)
        final_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert initial_bytes < 1.1 * 50_000 * memory_limit.get_spec_bytes(control.CARTPOLE)
    assert final_bytes - initial_bytes < 20_000
    assert type(buffer.get_next()) is Trajectory


def test_encoding_hook_raises():
    class Compressed(PyUniformReplayBuffer):
        def _encode(self, item):
            return item

    with pytest.raises(NotImplementedError, match="_encode"):
        Compressed(SCALAR, 3)


@pytest.mark.parametrize("call", ["get_next", "gather_all", "clear"])
def test_call_inside_tf_function_warns(call, recwarn):
    buffer = PyUniformReplayBuffer(tf.TensorSpec([]), capacity=4)
    buffer.add_block(np.ones((1, 4)))
    buffer.get_next()
    next(iter(buffer.as_dataset()))
    assert not [warning for warning in recwarn if warning.category is UserWarning]
    with pytest.warns(UserWarning, match=f"{call} runs once"):
        tf.function(getattr(buffer, call), autograph=False).get_concrete_function()
