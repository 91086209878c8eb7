"""REINFORCE's formulas (Williams, 1992), as pure functions of `[B, T]` tensors."""

import numpy as np
import tensorflow as tf

from tfa_ppo.utils import value_ops


def compute_returns(
    rewards: tf.Tensor, discounts: tf.Tensor, is_episode_end: tf.Tensor
) -> tf.Tensor:
    """Returns `G[t] = r[t] + d[t] * G[t + 1]`, or `r[t]` where `is_episode_end`.

    `discounts` include gamma. Nothing is bootstrapped, so a time limit ends the sum too.
    """
    discounts = tf.where(is_episode_end, 0.0, discounts)
    return value_ops.discounted_return(tf.cast(rewards, tf.float32), discounts, time_major=False)


def get_complete_episode_mask(is_episode_end: tf.Tensor) -> tf.Tensor:
    """Returns 1.0 up to the last end of an episode, and 0.0 for the incomplete episode after it."""
    return tf.cast(
        tf.cumsum(tf.cast(is_episode_end, tf.int32), axis=1, reverse=True) > 0, tf.float32
    )


def standardize_advantages(advantages: tf.Tensor) -> tf.Tensor:
    """Returns `advantages` shifted to mean 0 and scaled to standard deviation 1."""
    deviation = tf.math.reduce_std(advantages) + np.finfo(np.float32).eps
    return (advantages - tf.reduce_mean(advantages)) / deviation


def compute_policy_gradient_loss(
    log_probs: tf.Tensor, advantages: tf.Tensor, episode_count: float | tf.Tensor
) -> tf.Tensor:
    """Returns `-sum(log pi(a|s) * A) / episode_count` (Sutton and Barto, 2018, section 13.4).

    The advantages are constants: a gradient through them would train the baseline to lower them.
    """
    return -tf.reduce_sum(log_probs * tf.stop_gradient(advantages)) / episode_count
