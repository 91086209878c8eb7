import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.metrics.rows import compute_reference_episodes, create_random_rows, slice_steps
from tfa_ppo._rollout.episode_tracker import EpisodeTracker
from tfa_ppo.errors import UserError


@given(st.integers(0, 999), st.integers(1, 4), st.lists(st.integers(0, 40), max_size=5))
def test_tracker_matches_reference_for_any_block_split(seed, batch_size, split_indices):
    rows = create_random_rows(seed, batch_size, 40)
    tracker = EpisodeTracker()
    edges = [0, *sorted(split_indices), 40]
    for start, stop in itertools.pairwise(edges):
        tracker.add_block(slice_steps(rows, start, stop))
        restored = EpisodeTracker()
        restored.set_state(tracker.get_state())
        tracker = restored
    returns, lengths = tracker.pop()
    expected_returns, expected_lengths = compute_reference_episodes(rows)
    np.testing.assert_allclose(returns, expected_returns, atol=1e-9)
    assert lengths.tolist() == expected_lengths
    assert tracker.pop()[0].size == 0


def test_huge_reward_does_not_affect_next_episode():
    tracker = EpisodeTracker()
    tracker.add_rows([[0, 2, 0]], [[2, 0, 2]], [[1e30, np.nan, 1.0]])
    assert tracker.pop()[0].tolist() == [1e30, 1.0]


def test_batch_size_change_mid_episode_raises():
    tracker = EpisodeTracker()
    tracker.add_rows([[0]], [[1]], [[1.0]])
    with pytest.raises(UserError, match="tracks 1 environments but got rows from 2"):
        tracker.add_rows([[1], [1]], [[1], [1]], [[1.0], [1.0]])


def test_vector_reward_raises():
    with pytest.raises(UserError, match=r"reward \(1, 1, 2\)"):
        EpisodeTracker().add_rows([[0]], [[1]], [[[1.0, 2.0]]])
