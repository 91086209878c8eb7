import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tfa_ppo._optimization.minibatches import Minibatches
from tfa_ppo.agents.ppo._types import LossInputs


def make_indexed_batch(weights):
    ids = tf.reshape(tf.range(weights.size), weights.shape)
    return LossInputs((), ids, (), (), (), (), (), tf.constant(weights, tf.float32), {"h": ids})


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 14), st.integers(3, 40), st.sampled_from([None, 4, 5]))
def test_epoch_contains_each_valid_row_once(seed, step_count, size, sequence_length):
    weights = np.random.default_rng(seed).random((3, step_count)) > 0.3
    recurrent = sequence_length is not None
    batch = (
        make_indexed_batch(weights) if recurrent else make_indexed_batch(weights)._replace(state=())
    )
    batches = Minibatches(batch, size, sequence_length, recurrent, 1, tf.constant([seed, 0]))
    row_ids = []
    for index in range(int(batches.count)):
        minibatch = batches.get_minibatch(0, index)
        row_ids.extend(minibatch.actions.numpy()[minibatch.weights.numpy() > 0])
        if recurrent:  # A sequence starts from the state of its own first row.
            np.testing.assert_array_equal(minibatch.state["h"], minibatch.actions[:, 0])
    assert sorted(row_ids) == list(np.flatnonzero(weights))


def test_row_pair_frequencies_match_uniform_shuffle():
    epochs, count, size = 2000, 4, 8
    batch = make_indexed_batch(np.ones((1, count * size)))._replace(state=())
    batches = Minibatches(batch, size, None, False, epochs, tf.constant([1, 2]))
    get_row_ids = tf.function(lambda epoch: batches.get_minibatch(epoch, epoch % count).actions)
    row_ids = tf.function(lambda: tf.map_fn(get_row_ids, tf.range(epochs)))()
    membership = np.eye(count * size)[row_ids.numpy()].sum(1)
    pair_counts = (membership.T @ membership)[np.triu_indices(count * size, 1)]
    expected = epochs * size * (size - 1) / (count * size * (count * size - 1))
    assert np.abs(pair_counts - expected).max() < 4.5 * np.sqrt(expected)
