import numpy as np
import pytest

from tfa_ppo._core.sum_tree import SumTree


@pytest.mark.parametrize("size", [7, 4097, 70_001])
def test_draw_is_proportional_to_weights_and_skips_zeros(size):
    tree, rng = SumTree(size), np.random.default_rng(0)
    indices = np.array([0, 1, 3, size // 2 + 1, size - 1])
    tree.set(np.arange(size), rng.random(size) * 1e30)
    tree.set(np.arange(size), 0.0)
    tree.set(indices, np.array([1.0, 2.0, 3.0, 4.0, 5.0]))
    tree.set(size - 1, 10.0)
    assert tree.total() == 20
    drawn, counts = np.unique(tree.draw(rng.random, 20_000), return_counts=True)
    assert drawn.tolist() == indices.tolist()
    expected = 1000 * np.array([1, 2, 3, 4, 10])
    assert np.all(np.abs(counts - expected) < 4.5 * np.sqrt(expected))
    for extreme, index in [(0.0, 0), (np.nextafter(1, 0), size - 1)]:
        assert tree.draw(lambda n, extreme=extreme: np.full(n, extreme), 1) == index


@pytest.mark.parametrize("size", [3, 5000])
def test_draw_is_proportional_for_subnormal_weights(size):
    tree = SumTree(size)
    tree.set(np.array([1, 2]), np.array([1, 3]) * np.nextafter(0, 1))
    counts = np.bincount(tree.draw(np.random.default_rng(0).random, 10_000))
    np.testing.assert_allclose(counts / 10_000, [0, 0.25, 0.75], rtol=0.06)
