import numpy as np
import pytest
import tensorflow as tf

from tests.replay_buffers.helpers import SCALAR, create_counter_block
from tfa_ppo import replay_buffers


@pytest.mark.parametrize(("scale", "exponent"), [(5e-324, 1), (1e-200, 2), (1e-162, 2), (1e289, 1)])
def test_numpy_probabilities_do_not_depend_on_priority_scale(scale, exponent):
    buffer = replay_buffers.PyPrioritizedReplayBuffer(SCALAR, 4, priority_exponent=exponent, seed=0)
    buffer.add_block(create_counter_block(1, 0, 3))
    buffer.update_priorities([0, 1, 2], scale * np.array([1, 0, 3]))
    rows, info = buffer.get_next(10_000)
    expected = np.array([1, 0, 3**exponent]) / (1 + 3**exponent)
    np.testing.assert_allclose(info.probabilities, expected[rows], rtol=1e-6)
    np.testing.assert_allclose(np.bincount(rows) / 10_000, expected, atol=0.015)


def test_tf_sampling_raises_if_weights_are_flushed_to_zero():
    buffer = replay_buffers.TFPrioritizedReplayBuffer(SCALAR, 1, 2, priority_exponent=1)
    buffer.add_block(create_counter_block(1, 0, 2))
    buffer.update_priorities([0, 1], [2e-308, 3e-308])  # Only the first is subnormal.
    with pytest.raises(tf.errors.InvalidArgumentError, match="underflows"):
        buffer.get_next()
