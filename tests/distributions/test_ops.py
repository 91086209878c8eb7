import math

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from hypothesis import given
from hypothesis import strategies as st

from tfa_ppo.distributions import _categorical, ops
from tfa_ppo.distributions.utils import SquashToSpecNormal
from tfa_ppo.errors import UserError
from tfa_ppo.specs.tensor_spec import BoundedTensorSpec

tfd, tfb = tfp.distributions, tfp.bijectors
SEED = tf.constant([1, 2])
BOX = BoundedTensorSpec([2], tf.float32, [-1, 0], [3, 1])


def create_categorical(logits, spec):
    logits = _categorical.reshape_by_element(tf.cast(logits, tf.float32), spec)
    return _categorical.create_for_spec(logits, spec)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(1, 5)), min_size=1, max_size=4))
def test_integer_actions_match_numpy_reference(elements):
    low, counts = np.array(elements).T
    spec = BoundedTensorSpec([len(low)], tf.int32, low, low + counts - 1)
    old, new = np.random.default_rng(0).normal(0, 2, (2, 2, 3, counts.sum()))
    p, q = create_categorical(old, spec), create_categorical(new, spec)
    action = ops.sample(p, SEED).numpy()
    assert np.all((action >= low) & (action < low + counts))

    log_prob = entropy = kl = 0
    element_logits = [np.split(x, np.cumsum(counts)[:-1], -1) for x in (old, new)]
    for i, (a, b) in enumerate(zip(*element_logits, strict=True)):
        a, b = log_softmax(a), log_softmax(b)
        log_prob += np.take_along_axis(a, action[..., i : i + 1] - low[i], -1)[..., 0]
        entropy -= (np.exp(a) * a).sum(-1)
        kl += (np.exp(a) * (a - b)).sum(-1)
        np.testing.assert_array_equal(ops.mode(p)[..., i], a.argmax(-1) + low[i])
    np.testing.assert_allclose(ops.log_prob(p, action, 2), log_prob, atol=1e-4)
    np.testing.assert_allclose(ops.entropy(p, 2), entropy, atol=1e-4)
    np.testing.assert_allclose(ops.kl(p, q, 2), kl, atol=1e-4)


def test_multi_discrete_action_has_one_log_probability_per_row():
    uniform = create_categorical(np.zeros((5, 9)), BoundedTensorSpec([3], tf.int32, 0, [1, 2, 3]))
    log_prob = ops.log_prob(uniform, ops.sample(uniform, SEED), 1)
    np.testing.assert_allclose(log_prob, np.full(5, -math.log(24)), rtol=1e-6)


def test_shifted_categorical_methods_use_action_values():
    shifted = create_categorical([[0.0, 30.0, 0.0]], BoundedTensorSpec([], tf.int64, -5, -3))
    assert shifted.sample(seed=SEED).numpy() == shifted.mode().numpy() == [-4]
    np.testing.assert_allclose(shifted.prob([-4]), [1.0])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("new", [[0.0, -120.0], [0.0, -np.inf]])
def test_underflowed_probabilities_keep_losses_and_gradients_finite(new, compiled):
    @tf.function(jit_compile=compiled, autograph=False)
    def compute_terms(logits):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            old, current = tfd.Categorical([[0.0, -80.0], [0.0, 0.0]]), tfd.Categorical(logits)
            kl = ops.kl(old, current, 1)
            loss = kl + ops.entropy(current, 1) + ops.log_prob(current, tf.constant([0, 0]), 1)
        return kl, loss, tape.gradient(loss, logits)

    kl, loss, gradient = compute_terms(tf.constant([new, [0.0, 0.0]]))
    np.testing.assert_allclose(kl, 0, atol=1e-6)
    assert np.isfinite(loss).all() and np.isfinite(gradient).all()


def test_samples_follow_distribution_and_heads_are_independent():
    rows, probabilities = 20_000, np.array([0.1, 0.6, 0.3], np.float32)
    logits = np.tile(np.log(probabilities), (rows, 1))
    normal = tfd.Normal(tf.fill([rows], 2.0), 0.5)
    a, b, c = ops.sample((tfd.Categorical(logits), tfd.Categorical(logits), normal), SEED)
    joint = np.bincount(3 * a + b) / rows
    np.testing.assert_allclose(joint, np.outer(probabilities, probabilities).ravel(), atol=0.015)
    np.testing.assert_allclose([np.mean(c), np.std(c)], [2, 0.5], atol=0.02)


def test_seed_determines_sample():
    normal = tfd.Normal(tf.zeros([8]), 1.0)
    np.testing.assert_array_equal(ops.sample(normal, SEED), ops.sample(normal, SEED))
    assert np.all(ops.sample(normal, SEED) != ops.sample(normal, [1, 3]))


FAMILIES = {
    "normal": lambda x, s: tfd.Normal(x, s),
    "diagonal": lambda x, s: tfd.MultivariateNormalDiag(x, s),
    "independent": lambda x, s: tfd.Independent(tfd.Normal(x, s), 1),
    "beta": lambda x, s: tfd.Beta(1 + tf.exp(x), 1 + s),
    "probabilities": lambda x, s: tfd.Categorical(probs=tf.nn.softmax(x * s)),
    "full_covariance": lambda x, s: tfd.MultivariateNormalTriL(x, tf.linalg.diag(s)),
    "squashed": lambda x, s: SquashToSpecNormal(tfd.MultivariateNormalDiag(x, s), BOX),
    "transformed": lambda x, s: tfb.Chain([tfb.Tanh(), tfb.Shift(x)])(tfd.Normal(0 * x, s)),
}


def create_old_and_new(family):
    old, new = tf.cast(np.random.default_rng(0).normal(0, 0.5, (2, 3, 4, 2)), tf.float32)
    create_distribution = FAMILIES[family]
    return create_distribution(old, tf.constant([0.5, 0.7])), create_distribution(
        new, tf.constant([0.9, 0.3])
    )


def sum_per_row(x):
    return np.reshape(x, (3, 4, -1)).sum(-1)


@pytest.mark.parametrize("family", FAMILIES)
def test_stored_parameters_rebuild_old_distribution(family):
    old, new = ({"head": (d,)} for d in create_old_and_new(family))
    stored = ops.parameters(old, 2)
    assert all(leaf.shape[:2] == (3, 4) for leaf in tf.nest.flatten(stored))
    action = ops.sample(old, SEED)
    expected = sum_per_row(old["head"][0].log_prob(action["head"][0]))
    rebuilt = ops.with_parameters(new, stored)
    np.testing.assert_allclose(ops.log_prob(rebuilt, action, 2), expected, atol=1e-4)
    assert tf.nest.flatten(ops.mode(old))[0].shape == action["head"][0].shape


@pytest.mark.parametrize("family", list(FAMILIES)[:6])
def test_entropy_and_kl_match_tfp(family):
    old, new = create_old_and_new(family)
    np.testing.assert_allclose(ops.entropy(old, 2), sum_per_row(old.entropy()), atol=1e-5)
    np.testing.assert_allclose(ops.kl(old, new, 2), sum_per_row(old.kl_divergence(new)), atol=1e-5)


@pytest.mark.parametrize("use_squash_to_spec", [True, False])
def test_entropy_without_closed_form_is_estimated(use_squash_to_spec):
    x = np.linspace(-8, 8, 4001)
    density = np.exp(-0.5 * (x - 0.5) ** 2) / math.sqrt(2 * math.pi)
    exact = np.sum(density * (np.log(1 - np.tanh(x) ** 2) - np.log(density))) * (x[1] - x[0])
    base = tfd.Normal(tf.fill([20_000], 0.5), 1.0)
    spec = BoundedTensorSpec([], tf.float32, -1, 1)
    squashed = SquashToSpecNormal(base, spec) if use_squash_to_spec else tfb.Tanh()(base)
    assert np.mean(ops.entropy(squashed, 1, SEED)) == pytest.approx(exact, abs=0.03)


def test_squashed_action_on_bound_has_finite_log_probability():
    squashed, _ = create_old_and_new("squashed")
    assert np.isfinite(ops.log_prob(squashed, tf.constant([3.0, 0.0]), 2)).all()


def test_kl_without_closed_form_raises():
    with pytest.raises(UserError, match="no closed-form KL"):
        ops.kl(*create_old_and_new("transformed"), 2)
