"""Discounted returns and generalized advantage estimation, in the graph.

`discounts` already include gamma. A zero discount ends the sum at that step.
"""

import tensorflow as tf

__all__ = ["discounted_return", "generalized_advantage_estimation"]


def compute_suffix_sums(terms: tf.Tensor, factors: tf.Tensor, axis: int) -> tf.Tensor:
    """Solves `y[t] = terms[t] + factors[t] * y[t + 1]` along `axis`, with 0 past the end.

    Each pass doubles the span that is summed, so T steps take log2(T) vectorized passes.
    """
    length = tf.shape(terms)[axis]
    steps = tf.range(length)
    shape = [-1 if index == axis else 1 for index in range(terms.shape.rank)]
    has_next_step = tf.reshape(steps < length - 1, shape)
    factors = tf.where(has_next_step, factors + tf.zeros_like(terms), tf.zeros_like(terms))
    factors.set_shape(terms.shape)

    def double_span(span: tf.Tensor, sums: tf.Tensor, products: tf.Tensor) -> tuple[tf.Tensor, ...]:
        shifted_indices = tf.minimum(steps + span, length - 1)
        sums = sums + products * tf.gather(sums, shifted_indices, axis=axis)
        products = products * tf.gather(products, shifted_indices, axis=axis)
        return 2 * span, tf.ensure_shape(sums, terms.shape), tf.ensure_shape(products, terms.shape)

    return tf.while_loop(lambda span, *_: span < length, double_span, (1, terms, factors))[1]


def _shift_to_next_step(values: tf.Tensor, final_value: float | tf.Tensor, axis: int) -> tf.Tensor:
    """Returns `values[t + 1]` along `axis`, with `final_value` at the last step."""
    leading_slices = (slice(None),) * axis
    final = tf.cast(final_value, values.dtype) + tf.zeros_like(values[(*leading_slices, 0)])
    return tf.concat([values[(*leading_slices, slice(1, None))], tf.expand_dims(final, axis)], axis)


def discounted_return(
    rewards: tf.Tensor,
    discounts: tf.Tensor,
    final_value: float | tf.Tensor | None = None,
    time_major: bool = True,
    provide_all_returns: bool = True,
) -> tf.Tensor:
    """Computes `G[t] = rewards[t] + discounts[t] * G[t + 1]`, with `G[T] = final_value`.

    Args:
        rewards: `[T, B]` or `[T]`; `[B, T]` if not `time_major`.
        discounts: Shaped like `rewards`.
        final_value: `[B]`, the value of the state after the last step. Zero if omitted.
        time_major: Whether time is the first axis.
        provide_all_returns: If false, only `G[0]` is returned.
    """
    rewards = tf.convert_to_tensor(rewards)
    discounts = tf.cast(discounts, rewards.dtype)
    axis = 0 if time_major else rewards.shape.rank - 1
    if final_value is not None:
        rewards += discounts * _shift_to_next_step(tf.zeros_like(rewards), final_value, axis)
    returns = tf.stop_gradient(compute_suffix_sums(rewards, discounts, axis))
    return returns if provide_all_returns else tf.gather(returns, 0, axis=axis)


def generalized_advantage_estimation(
    values: tf.Tensor,
    final_value: float | tf.Tensor,
    discounts: tf.Tensor,
    rewards: tf.Tensor,
    td_lambda: float | tf.Tensor = 1.0,
    time_major: bool = True,
    *,
    valid: tf.Tensor | None = None,
) -> tf.Tensor:
    """Computes GAE (Schulman et al., 2016, equation 16).

        delta[t] = rewards[t] + discounts[t] * values[t + 1] - values[t]
        A[t] = delta[t] + td_lambda * discounts[t] * A[t + 1]

    Args:
        values: `[T, B]`, V(s[t]); `[B, T]` if not `time_major`.
        final_value: `[B]`, V(s[T]).
        discounts: Shaped like `values`.
        rewards: Shaped like `values`.
        td_lambda: A scalar, or shaped like `values`. Zero at a step cuts the trace after it.
        time_major: Whether time is the first axis.
        valid: Optional booleans shaped like `values`. A false row has advantage 0, and only
            bootstraps the previous step, as the boundary row after a time limit must.
    """
    values = tf.convert_to_tensor(values)
    discounts, rewards = tf.cast(discounts, values.dtype), tf.cast(rewards, values.dtype)
    axis = 0 if time_major else values.shape.rank - 1
    deltas = rewards + discounts * _shift_to_next_step(values, final_value, axis) - values
    factors = tf.cast(td_lambda, values.dtype) * discounts
    if valid is not None:
        zero = tf.zeros_like(deltas)
        deltas, factors = tf.where(valid, deltas, zero), tf.where(valid, factors, zero)
    return tf.stop_gradient(compute_suffix_sums(deltas, factors, axis))
