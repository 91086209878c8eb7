import math

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo._core import action_masks
from tfa_ppo.distributions import _categorical, masks, ops
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec
from tfa_ppo.specs.tensor_spec import BoundedTensorSpec

tfd = tfp.distributions
THREE_ACTIONS = BoundedTensorSpec([], tf.int32, 0, 2)
MIXED_ACTIONS = {
    "aim": BoundedTensorSpec([2], tf.float32, -1, 1),
    "keys": BoundedTensorSpec([2], tf.int32, 1, [2, 3]),
    "move": THREE_ACTIONS,
}


def create_masked(logits, mask):
    return masks.apply(tfd.Categorical(logits), tf.constant(mask), THREE_ACTIONS, 1)


@pytest.mark.parametrize(("mask", "expected"), [([1, 1, 0], math.log(2)), ([0, 1, 0], 0.0)])
def test_masked_entropy_is_exact_with_finite_gradients(mask, expected):
    logits = tf.Variable([[0.0, 0.0, 0.0]])
    with tf.GradientTape() as tape:
        entropy = ops.entropy(create_masked(logits, [mask]), 1)
    np.testing.assert_allclose(entropy, [expected], atol=1e-6)
    np.testing.assert_allclose(tape.gradient(entropy, logits), 0, atol=1e-6)


def test_mode_is_legal_action():
    assert ops.mode(create_masked([[5.0, 1.0, 0.0]], [[0, 1, 1]])).numpy() == [1]


def test_illegal_action_is_not_sampled_with_extreme_noise(monkeypatch):
    distribution = create_masked([[500.0, -500.0, 500.0]], [[0.0, 1.0, 0.0]])
    worst_noise = tf.constant([[1 - 2**-24, 0.0, 1 - 2**-24]])
    monkeypatch.setattr(tf.random, "stateless_uniform", lambda *_, **__: worst_noise)
    assert ops.sample(distribution, [0, 0]).numpy() == [1]


def test_stored_parameters_and_kl_include_mask():
    old = create_masked([[0.0, 0.0, 9.0]], [[1, 1, 0]])
    new = create_masked([[math.log(3), 0.0, -9.0]], [[1, 1, 0]])
    kl = ops.kl(ops.with_parameters(new, ops.parameters(old, 1)), new, 1)
    np.testing.assert_allclose(kl, [0.5 * math.log(4 / 3)], rtol=1e-5)


def test_row_without_legal_action_is_flagged_and_unmasked():
    mask, logits = [[0, 0, 0], [0, 0, 1]], [[1.0, 2.0, 3.0]] * 2
    np.testing.assert_array_equal(
        masks.has_no_legal_action(tf.constant(mask), THREE_ACTIONS, 1), [True, False]
    )
    np.testing.assert_array_equal(create_masked(logits, mask).logits[0], logits[0])


@pytest.mark.parametrize(
    "mask",
    [
        [0, 1, 0, 0, 1, 1, 0, 0],
        {"keys": [0, 1, 0, 0, 1], "move": [1, 0, 0]},
        {"keys": ([0, 1], [0, 0, 1]), "move": [1, 0, 0]},
    ],
    ids=["flat", "by_head", "by_element"],
)
def test_each_mask_layout_applies_to_every_head(mask):
    def to_batched_arrays(x):
        if isinstance(x, dict):
            return {key: to_batched_arrays(value) for key, value in x.items()}
        return (
            tuple(map(to_batched_arrays, x))
            if isinstance(x, tuple)
            else np.tile(np.int8(x), (4, 5, 1))
        )

    mask = to_batched_arrays(mask)
    masks.check_mask_spec(
        tf.nest.map_structure(lambda m: ArraySpec(m.shape[2:], m.dtype), mask), MIXED_ACTIONS
    )
    keys = _categorical.reshape_by_element(tf.zeros([4, 5, 5]), MIXED_ACTIONS["keys"])
    heads = {
        "aim": tfd.Normal(tf.zeros([4, 5, 2]), 1.0),
        "keys": _categorical.create_for_spec(keys, MIXED_ACTIONS["keys"]),
        "move": tfd.Categorical(tf.zeros([4, 5, 3])),
    }
    action = ops.sample(masks.apply(heads, mask, MIXED_ACTIONS, 2), [0, 0])
    assert np.all(action["keys"].numpy() == [2, 3]) and np.all(action["move"].numpy() == 0)
    np.testing.assert_array_equal(
        masks.has_no_legal_action(mask, MIXED_ACTIONS, 2), np.zeros((4, 5), bool)
    )


def test_element_without_legal_value_flags_row():
    assert masks.has_no_legal_action(
        tf.constant([[0, 0, 1, 1, 1, 1, 1, 1]]), MIXED_ACTIONS, 1
    ).numpy() == [True]


@pytest.mark.parametrize(
    ("mask_spec", "action_spec", "message"),
    [
        (ArraySpec([4], bool), THREE_ACTIONS, "has 4 entries; it needs 3"),
        ({"move": ArraySpec([3], bool)}, MIXED_ACTIONS, r"\['keys', 'move'\]"),
        (ArraySpec([2], bool), MIXED_ACTIONS["aim"], "no integer action"),
    ],
)
def test_mismatched_mask_spec_raises(mask_spec, action_spec, message):
    with pytest.raises(UserError, match=message):
        masks.check_mask_spec(mask_spec, action_spec)


def test_split_action_mask_unwraps_single_observation_key():
    assert masks.split_action_mask({"observation": 1, "action_mask": 2}) == (1, 2)
    assert masks.split_action_mask({"board": 1, "action_mask": 2}) == ({"board": 1}, 2)
    assert not action_masks.has_mask({"board": 1})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nonfinite_or_extreme_logits_never_select_illegal_action(dtype):
    rng, spec = np.random.default_rng(0), BoundedTensorSpec([], tf.int32, 0, 3)
    largest = np.finfo(dtype).max
    logits = rng.choice([np.nan, np.inf, -np.inf, largest, -largest, 0], (500, 4)).astype(dtype)
    legal = (rng.random((500, 4)) < 0.3) | np.eye(4, dtype=bool)[rng.integers(4, size=500)]
    distribution = masks.apply(tfp.distributions.Categorical(logits), legal, spec, 1)
    for action in (
        ops.mode(distribution),
        ops.sample(distribution, [0, 1]),
        distribution.sample(seed=[0, 1]),
    ):
        assert legal[np.arange(500), action].all()


def test_nan_logits_never_select_padding():
    spec = BoundedTensorSpec([2], tf.int32, 0, [1, 3])
    head = _categorical.create_for_spec(
        _categorical.reshape_by_element(tf.fill([50, 6], np.nan), spec), spec
    )
    assert np.all(ops.sample(head, [0, 1]) <= spec.maximum)
