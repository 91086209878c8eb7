"""Discounted sums and shifts along the time axis, exported by `utils.common`."""

import tensorflow as tf

from tfa_ppo.errors import UserError
from tfa_ppo.utils import value_ops


def compute_returns(
    rewards: tf.Tensor, discounts: tf.Tensor, time_major: bool = False
) -> tf.Tensor:
    """Returns the discounted return from each step.

    Args:
      rewards: `[T]` or `[B, T]`; `[T, B]` if `time_major`.
      discounts: Shaped like `rewards`.
      time_major: Whether time is the first axis.
    """
    rewards = tf.convert_to_tensor(rewards, dtype_hint=tf.float32)
    discounts = tf.cast(discounts, rewards.dtype)
    rewards.shape.assert_is_compatible_with(discounts.shape)
    return value_ops.compute_suffix_sums(
        rewards, discounts, 0 if time_major or rewards.ndim < 2 else 1
    )


def discounted_future_sum(values: tf.Tensor, gamma: float, num_steps: int) -> tf.Tensor:
    """Sums `gamma**k * values[:, t + k]` over `k < num_steps`, with zeros past the end."""
    padded = tf.pad(_to_rank_2_tensor(values), [[0, 0], [0, num_steps - 1]])
    weights = tf.cast(gamma, padded.dtype) ** tf.range(num_steps, dtype=padded.dtype)
    return tf.nn.conv1d(padded[..., None], weights[:, None, None], 1, "VALID")[..., 0]


def discounted_future_sum_masked(
    values: tf.Tensor, gamma: float, num_steps: int, episode_lengths: tf.Tensor
) -> tf.Tensor:
    """Returns `discounted_future_sum` with `values[b, episode_lengths[b]:]` treated as zero."""
    values = _to_rank_2_tensor(values)
    episode_mask = tf.sequence_mask(episode_lengths, tf.shape(values)[1], values.dtype)
    return discounted_future_sum(values * episode_mask, gamma, num_steps)


def shift_values(
    values: tf.Tensor, gamma: float, num_steps: int, final_values: tf.Tensor | None = None
) -> tf.Tensor:
    """Returns `gamma**num_steps * values[:, t + num_steps]` for each step `t`.

    Args:
      values: `[B, T]`.
      gamma: The discount factor.
      num_steps: The shift, which is truncated at the end of the sequence.
      final_values: `[B]`, the values after the last step. Defaults to zeros.
    """
    values = _to_rank_2_tensor(values)
    final = tf.zeros_like(values[:, 0]) if final_values is None else final_values
    extended_values = tf.concat([values, tf.cast(final, values.dtype)[:, None]], axis=1)
    steps = tf.range(tf.shape(values)[1])
    shifted_indices = tf.minimum(steps + num_steps, tf.shape(values)[1])
    weights = tf.cast(gamma, values.dtype) ** tf.cast(shifted_indices - steps, values.dtype)
    return tf.ensure_shape(
        weights * tf.gather(extended_values, shifted_indices, axis=1), values.shape
    )


def get_contiguous_sub_episodes(next_time_steps_discount: tf.Tensor) -> tf.Tensor:
    """Returns a `[B, T]` mask that is 1.0 up to and including each row's first zero discount."""
    continuation_mask = tf.cast(tf.not_equal(next_time_steps_discount, 0), tf.float32)
    return tf.math.cumprod(continuation_mask, axis=1, exclusive=True)


def _to_rank_2_tensor(values: tf.Tensor) -> tf.Tensor:
    """Converts `values` to a tensor, and raises `UserError` unless its rank is 2."""
    values = tf.convert_to_tensor(values)
    if values.shape.rank != 2:
        raise UserError(f"values has shape {values.shape}; pass a rank 2 tensor, [B, T].")
    return values
