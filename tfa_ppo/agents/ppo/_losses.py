"""The terms of PPO's loss, as pure functions (Schulman et al., 2017, arXiv:1707.06347).

`[N]` stands for the rows of a minibatch, which may be shaped `[B]` or `[B, T]`. Each "mean" is
weighted by `weights` and divides by the number of rows of non-zero weight, so padding changes no
loss. `PPOAgent.get_loss`, in `_methods.py`, adds the terms up.
"""

from collections.abc import Iterable

import tensorflow as tf

from tfa_ppo._optimization.training_batch import compute_masked_mean
from tfa_ppo.agents.ppo._settings import is_enabled
from tfa_ppo.typing.types import Float

# exp() of more than this could overflow, and an infinite ratio makes even a clipped term NaN.
_MAX_LOG_RATIO = 20.0
_BETA_FACTOR = 1.5
_BETA_RANGE = (1e-15, 1e17)


def compute_log_ratio(
    *, log_probs: tf.Tensor, old_log_probs: tf.Tensor, bound: float = 0.0
) -> tf.Tensor:
    """`log r = log pi(a|s) - log pi_old(a|s)`, shaped `[N]`.

    Args:
        log_probs: `[N]`, of the actions taken, under the policy that is being trained.
        old_log_probs: `[N]`, under the policy that took them.
        bound: Clips both to `[-bound, bound]` first; 0 for none.
    """
    new, old = tf.cast(log_probs, tf.float32), tf.cast(old_log_probs, tf.float32)
    if is_enabled(bound):
        new, old = (tf.clip_by_value(side, -bound, bound) for side in (new, old))
    return tf.minimum(new - old, _MAX_LOG_RATIO)


def compute_surrogate_loss(
    *, log_ratios: tf.Tensor, advantages: tf.Tensor, weights: Float, epsilon: Float | None
) -> tf.Tensor:
    """`-mean(min(r * A, clip(r, 1 - epsilon, 1 + epsilon) * A))`: equation 7, negated.

    Args:
        log_ratios: `[N]`, log r.
        advantages: `[N]`, A.
        weights: `[N]`.
        epsilon: A scalar. None gives the unclipped `-mean(r * A)` of equation 6.
    """
    ratios = tf.exp(log_ratios)
    objective = ratios * advantages
    if epsilon is not None:
        clipped = tf.clip_by_value(ratios, 1 - epsilon, 1 + epsilon)
        objective = tf.minimum(objective, clipped * advantages)
    return -compute_masked_mean(objective, weights)


def compute_clip_fraction(
    *, log_ratios: tf.Tensor, weights: Float, epsilon: Float | None
) -> tf.Tensor:
    """Returns the fraction of rows of non-zero weight with `|r - 1| > epsilon`.

    The arguments are those of `compute_surrogate_loss`.
    """
    if epsilon is None:
        return tf.zeros([])
    return compute_masked_mean(tf.abs(tf.exp(log_ratios) - 1) > epsilon, tf.not_equal(weights, 0))


def compute_value_loss(
    *,
    values: tf.Tensor,
    returns: tf.Tensor,
    weights: Float,
    old_values: tf.Tensor | None = None,
    bound: float | None = None,
) -> tf.Tensor:
    """`mean((V - R)^2)`: the value term of equation 9.

    Args:
        values: `[N]`, V, from the critic that is being trained.
        returns: `[N]`, R.
        weights: `[N]`.
        old_values: `[N]`, the critic's estimates before the update. Needed with `bound`.
        bound: If set, a row's error is the larger of V's and that of V clipped to within `bound`
            of its old estimate.
    """
    errors = tf.square(returns - values)
    if bound is not None and is_enabled(bound):
        clipped_change = tf.clip_by_value(values - old_values, -bound, bound)
        errors = tf.maximum(errors, tf.square(returns - old_values - clipped_change))
    return compute_masked_mean(errors, weights)


def compute_entropy_loss(*, entropies: tf.Tensor, weights: Float, coefficient: Float) -> tf.Tensor:
    """`-c2 * mean(S)`: the entropy bonus of equation 9, negated. `entropies` is `[N]`."""
    return -coefficient * compute_masked_mean(entropies, weights)


def compute_l2_loss(*, kernels: Iterable[tuple[float, tf.Tensor]]) -> tf.Tensor:
    """`sum(c * |W|^2)` over pairs of a coefficient c and a kernel W."""
    terms = (c * tf.reduce_sum(tf.square(kernel)) for c, kernel in kernels if is_enabled(c))
    return sum((tf.cast(term, tf.float32) for term in terms), tf.zeros([]))


def compute_kl_penalty(*, kl: tf.Tensor, beta: Float) -> tf.Tensor:
    """`beta * KL`: the penalty of equation 8. `kl` is the mean of KL(pi_old || pi), a scalar."""
    return beta * kl


def compute_kl_cutoff_penalty(*, kl: tf.Tensor, cutoff: float, coefficient: float) -> tf.Tensor:
    """`c * max(KL - cutoff, 0)^2` (Heess et al., 2017, arXiv:1707.02286). `kl` is a scalar."""
    return coefficient * tf.square(tf.maximum(kl - cutoff, 0.0))


def adapt_beta(*, beta: Float, kl: tf.Tensor, target: float, tolerance: float) -> tf.Tensor:
    """Returns the next `beta` for the scalar `kl`: section 4, with TF-Agents' factor and band.

    Beta grows by 1.5 if `KL > target * (1 + tolerance)`, and shrinks by 1.5 if
    `KL < target * (1 - tolerance)`.
    """
    factor = tf.where(kl > target * (1 + tolerance), _BETA_FACTOR, 1.0)
    factor = tf.where(kl < target * (1 - tolerance), 1 / _BETA_FACTOR, factor)
    return tf.clip_by_value(beta * factor, *_BETA_RANGE)
