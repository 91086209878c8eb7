import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tfa_ppo.utils import value_ops


def compute_reference_gae(values, final_value, discounts, rewards, td_lambda):
    """Computes GAE for one sequence by the paper's forward sum."""
    deltas = rewards + discounts * np.append(values[1:], final_value) - values
    return [
        sum(np.prod(td_lambda * discounts[t:k]) * deltas[k] for k in range(t, len(values)))
        for t in range(len(values))
    ]


def create_random_inputs(seed, batch, time):
    rng = np.random.default_rng(seed)
    values, rewards = rng.normal(size=(2, batch, time)).astype(np.float32)
    discounts = (0.9 * (rng.random((batch, time)) > 0.2)).astype(np.float32)
    return values, rng.normal(size=batch).astype(np.float32), discounts, rewards


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 20), st.sampled_from([0, 0.7, 1]))
def test_gae_matches_its_definition_in_both_axis_orders(seed, batch, time, td_lambda):
    values, final_value, discounts, rewards = inputs = create_random_inputs(seed, batch, time)
    expected = [compute_reference_gae(*row, td_lambda) for row in zip(*inputs, strict=True)]
    gae = value_ops.generalized_advantage_estimation
    np.testing.assert_allclose(gae(*inputs, td_lambda, False), expected, atol=1e-5)
    time_major = gae(values.T, final_value, discounts.T, rewards.T, td_lambda)
    np.testing.assert_allclose(np.transpose(time_major), expected, atol=1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_compiled_gae_matches_its_definition_at_any_length(jit_compile):
    sequence_spec = tf.TensorSpec([None, None])
    gae = tf.function(
        lambda *inputs: value_ops.generalized_advantage_estimation(*inputs, 0.8, False),
        input_signature=[sequence_spec, tf.TensorSpec([None]), sequence_spec, sequence_spec],
        jit_compile=jit_compile,
    )
    for time in (1, 16, 37):
        inputs = create_random_inputs(time, 3, time)
        expected = [compute_reference_gae(*row, 0.8) for row in zip(*inputs, strict=True)]
        np.testing.assert_allclose(gae(*inputs), expected, atol=1e-5)


def test_returns_equal_gae_with_lambda_one_plus_the_values():
    values, final_value, discounts, rewards = inputs = create_random_inputs(0, 2, 9)
    expected = values + [compute_reference_gae(*row, 1) for row in zip(*inputs, strict=True)]
    returns = value_ops.discounted_return(rewards, discounts, final_value, time_major=False)
    np.testing.assert_allclose(returns, expected, atol=1e-5)
    first = value_ops.discounted_return(
        rewards.T, discounts.T, final_value, provide_all_returns=False
    )
    np.testing.assert_allclose(first, expected[:, 0], atol=1e-5)


def test_invalid_row_only_bootstraps_previous_step():
    advantages = value_ops.generalized_advantage_estimation(
        [2.0, 10.0, 100.0], 0.0, [0.9, 0.9, 0.0], [1.0, 7.0, 7.0], valid=[True, False, True]
    )
    np.testing.assert_allclose(advantages, [8, 0, -93])
