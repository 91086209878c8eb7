"""Q-learning's formulas, as pure functions. `[...]` is `[B]`, or `[B, T]` if recurrent."""

import numpy as np
import tensorflow as tf


def compute_td_targets(
    next_q_values: tf.Tensor, rewards: tf.Tensor, discounts: tf.Tensor
) -> tf.Tensor:
    """`y = r + d * Q'(s', a')`, all `[...]`, with no gradient (Mnih et al., 2015).

    `discounts` include gamma. They are 0 where the episode terminated, and not at a time limit.
    """
    return tf.stop_gradient(rewards + discounts * next_q_values)


def select_q_values(q_values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Returns `Q(s, a)` as `[...]`, from `[..., A]` values; NaN for an action out of range.

    It selects rather than gathers: the gradient of a gather is a scatter, slow under XLA.
    """
    action_mask = tf.equal(tf.cast(actions, tf.int32)[..., None], tf.range(q_values.shape[-1]))
    selected = tf.reduce_sum(tf.where(action_mask, q_values, 0.0), -1)
    return tf.where(tf.reduce_any(action_mask, -1), selected, np.nan)


def select_greedy_values(values: tf.Tensor, scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Returns the entry of `values` for the legal action with the highest score, as `[...]`.

    Args:
        values: `[..., A]`, the target network's Q-values.
        scores: `[..., A]`. DQN passes `values`, and double DQN the online network's Q-values (van
            Hasselt et al., 2016, equation 4).
        mask: `[..., A]`, true for the legal actions, or None.
    """
    if mask is not None:
        scores = tf.where(tf.cast(mask, tf.bool), scores, scores.dtype.min)
    return select_q_values(values, tf.argmax(scores, -1, tf.int32))
