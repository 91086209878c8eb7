"""Returns and advantages, as pure functions (Schulman et al., 2016, arXiv:1506.02438).

Rewards and discounts are `[B, T]`: those that followed step t. Discounts include gamma. Values are
`[B, T + 1]`: V(s[t]), and last the value of the state after the rollout.
"""

import tensorflow as tf

from tfa_ppo._core.nests import ReplicaSum
from tfa_ppo.utils import value_ops


def cut_returns_at_episode_ends(
    *,
    rewards: tf.Tensor,
    discounts: tf.Tensor,
    values: tf.Tensor,
    is_episode_end: tf.Tensor,
    valid_mask: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns rewards and discounts whose discounted sum never crosses an episode's end.

    An episode's last step gets discount 0, and `discount * V(s[t + 1])` is added to its reward:
    0 at a terminal state, and the bootstrap value at a time limit. An invalid row gets discount 0
    and its own value as its reward, so its advantage is 0 and the previous step bootstraps from it.

    Args:
        rewards: `[B, T]`.
        discounts: `[B, T]`.
        values: `[B, T + 1]`.
        is_episode_end: `[B, T]`, whether the step ended its episode.
        valid_mask: `[B, T]`, false for boundary rows, padding and steps with no known outcome.
    """
    rewards = tf.where(is_episode_end, rewards + discounts * values[:, 1:], rewards)
    return tf.where(valid_mask, rewards, values[:, :-1]), tf.where(
        valid_mask & ~is_episode_end, discounts, 0.0
    )


def compute_gae(
    *, rewards: tf.Tensor, discounts: tf.Tensor, values: tf.Tensor, td_lambda: float
) -> tf.Tensor:
    """Returns the `[B, T]` generalized advantage estimates (equation 16).

    delta[t] = rewards[t] + discounts[t] * values[t + 1] - values[t]
    A[t] = delta[t] + td_lambda * discounts[t] * A[t + 1]
    """
    return value_ops.generalized_advantage_estimation(
        values[:, :-1], values[:, -1], discounts, rewards, td_lambda, time_major=False
    )


def compute_monte_carlo_returns(
    *, rewards: tf.Tensor, discounts: tf.Tensor, values: tf.Tensor
) -> tf.Tensor:
    """Returns the `[B, T]` returns `R[t] = rewards[t] + discounts[t] * R[t + 1]`.

    `R[T]` is `values[T]`. By equation 18, R equals V plus GAE with a lambda of 1.
    """
    return values[:, :-1] + compute_gae(
        rewards=rewards, discounts=discounts, values=values, td_lambda=1.0
    )


def standardize_advantages(
    *, advantages: tf.Tensor, weights: tf.Tensor, total: ReplicaSum
) -> tf.Tensor:
    """Returns `(A - mean(A)) / std(A)`, or `advantages` if only one row has weight.

    Args:
        advantages: `[B, T]`, A.
        weights: `[B, T]`. The moments exclude the rows of weight 0.
        total: Sums a nest of tensors over the workers of a distributed run.
    """
    count, mean, variance = compute_moments(series=advantages[None], weights=weights, total=total)
    standardized = (advantages - mean[0]) * tf.math.rsqrt(variance[0] + 1e-8)
    return tf.where(count > 1, standardized, advantages)


def combine_advantages(
    *, advantages: tf.Tensor, cost_advantages: tf.Tensor, multipliers: tf.Tensor
) -> tf.Tensor:
    """Returns the Lagrangian's `(A - sum(m[k] * C[k])) / (1 + sum(m[k]))`.

    The divisor keeps the step size independent of the multipliers (Stooke et al., 2020,
    arXiv:2007.03964).

    Args:
        advantages: `[B, T]`, A.
        cost_advantages: `[K, B, T]`, C, on the scale of A.
        multipliers: `[K]`, m.
    """
    penalties = tf.reduce_sum(multipliers[:, None, None] * cost_advantages, 0)
    return (advantages - penalties) / (1 + tf.reduce_sum(multipliers))


def compute_moments(
    *, series: tf.Tensor, weights: tf.Tensor, total: ReplicaSum
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the count of rows of non-zero weight, and each series' mean and variance there.

    Args:
        series: `[K, B, T]`, K series.
        weights: `[B, T]`.
        total: Sums a nest of tensors over the workers of a distributed run.
    """
    valid_mask = tf.not_equal(weights, 0)
    series = tf.where(valid_mask, tf.cast(series, tf.float64), tf.zeros([], tf.float64))
    row_count = tf.reduce_sum(tf.cast(valid_mask, tf.float64))
    count, sums, squares = total(
        (row_count, tf.reduce_sum(series, [1, 2]), tf.reduce_sum(series * series, [1, 2]))
    )
    count = tf.maximum(count, 1)
    mean = sums / count
    variance = tf.maximum(squares / count - mean * mean, 0)
    return count, tf.cast(mean, tf.float32), tf.cast(variance, tf.float32)
