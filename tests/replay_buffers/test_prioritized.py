"""Prioritized buffers beyond the small model test: deep sum trees, weights and validation."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.replay_buffers import episodes
from tests.replay_buffers.helpers import SCALAR
from tfa_ppo import replay_buffers as buffers
from tfa_ppo._storage import state_file
from tfa_ppo.errors import UserError

parametrize_backend = pytest.mark.parametrize("backend", ["py", "tf"])


def create_buffer(backend, length, exponent=1.0):
    if backend == "py":
        return buffers.PyPrioritizedReplayBuffer(SCALAR, length, priority_exponent=exponent, seed=0)
    return buffers.TFPrioritizedReplayBuffer(SCALAR, 1, length, priority_exponent=exponent, seed=0)


get_cached_buffer = functools.cache(create_buffer)


def fill_with_priorities(backend, priorities):
    """Returns a buffer that holds the items 0, 1 and 2 with `priorities`, and their ids."""
    buffer = get_cached_buffer(backend, 3)
    buffer.clear()
    buffer.add_block(np.arange(3)[None])
    ids = np.unique(buffer.get_next(200)[1].ids)
    buffer.update_priorities(ids, priorities)
    return buffer, ids


def sample_probabilities(buffer):
    items, info = buffer.get_next(200)
    return dict(zip(np.asarray(items).tolist(), np.asarray(info.probabilities), strict=True))


@pytest.mark.parametrize("backend", ["py", pytest.param("tf", marks=pytest.mark.slow)])
def test_deep_sum_tree_samples_by_priority_after_wraparound(backend):
    buffer, rng = create_buffer(backend, 70_001, exponent=0.5), np.random.default_rng(0)
    buffer.add_block(np.arange(100_000)[None])
    priorities = np.zeros(100_000)
    nonzero_ids = [29_999, 70_000, 70_001, 99_999, *rng.integers(30_000, 99_999, 30)]
    priorities[nonzero_ids] = rng.uniform(1, 50, len(nonzero_ids))
    roots = np.sqrt(priorities)
    priorities[:29_999] = 1e9  # These rows are overwritten.
    buffer.update_priorities(np.arange(100_000), priorities)
    items, info = buffer.get_next(20_000)
    np.testing.assert_array_equal(items, info.ids)
    np.testing.assert_allclose(info.probabilities, roots[items] / roots.sum(), 1e-5)
    episodes.assert_frequencies(np.asarray(items), {i: roots[i] / roots.sum() for i in nonzero_ids})


@parametrize_backend
def test_importance_weights_are_inverse_to_priorities(backend):
    items, info = fill_with_priorities(backend, [1, 4, 16])[0].get_next(200)
    np.testing.assert_allclose(info.importance_weights(0.5), np.take([1, 0.5, 0.25], items), 1e-6)
    np.testing.assert_array_equal(info.importance_weights(0), 1)
    with pytest.raises(UserError, match="beta"):
        info.importance_weights(-1)


@parametrize_backend
@pytest.mark.parametrize(
    ("change", "priorities", "message"),
    [
        (lambda ids: ids, [9, 9], "one priority per id"),
        (lambda ids: ids, [9, 9, 1e300], "priorities must be"),
        (lambda ids: ids + 1, [9, 9, 9], "never assigned to a row"),
        (lambda ids: ids * [1, 1, -1], [9, 9, 9], "never assigned to a row"),
        (lambda ids: ids + 0.5, [9, 9, 9], "integers"),
    ],
)
def test_invalid_update_raises_and_leaves_priorities_unchanged(
    backend, change, priorities, message
):
    buffer, ids = fill_with_priorities(backend, [1, 1, 2])
    with pytest.raises(UserError, match=message):
        buffer.update_priorities(change(ids), priorities)
    buffer.add_batch(np.array([3]))
    assert sample_probabilities(buffer) == pytest.approx({1: 0.2, 2: 0.4, 3: 0.4})


@parametrize_backend
def test_dataset_uses_updated_priorities_and_all_zeros_raise(backend):
    buffer, _ = fill_with_priorities(backend, [0, 1, 0])
    samples = iter(buffer.as_dataset(200))
    items, info = next(samples)
    assert set(items.numpy()) == {1}
    buffer.update_priorities(info.ids[:3], tf.zeros(3))
    with pytest.raises((UserError, tf.errors.InvalidArgumentError), match="priority 0"):
        buffer.get_next(200)


def test_checkpoint_restore_uses_exponent_of_target_buffer(tmp_path):
    buffer, other = fill_with_priorities("tf", [1, 4, 25])[0], create_buffer("tf", 3, exponent=0.5)
    path = tf.train.Checkpoint(buffer=buffer).write(tmp_path / "checkpoint")
    tf.train.Checkpoint(buffer=other).read(path)
    assert sample_probabilities(other) == pytest.approx({0: 1 / 8, 1: 2 / 8, 2: 5 / 8})


def test_file_restores_after_priority_increase_during_save(tmp_path, monkeypatch):
    (buffer, ids), save = fill_with_priorities("tf", [1, 1, 1]), state_file.save

    def update_then_save(*arguments, **keywords):
        buffer.update_priorities(ids, [1, 1, 2])
        save(*arguments, **keywords)

    monkeypatch.setattr(state_file, "save", update_then_save)
    buffer.save(tmp_path / "saved")
    other = create_buffer("py", 3)
    other.restore(tmp_path / "saved")
    other.add_batch(np.array([3]))
    assert sample_probabilities(other) == pytest.approx({1: 0.2, 2: 0.4, 3: 0.4})
