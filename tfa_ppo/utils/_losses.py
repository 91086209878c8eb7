"""Loss aggregation and summary functions, exported by `utils.common`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tfa_ppo._core.step_types import LAST
from tfa_ppo.errors import UserError


class AggregatedLosses(NamedTuple):
    """A scalar loss and its two components. A component that was not passed is None."""

    total_loss: tf.Tensor
    weighted: tf.Tensor
    regularization: tf.Tensor


class _HasStepType(Protocol):
    @property
    def step_type(self) -> tf.Tensor: ...


def aggregate_losses(
    per_example_loss: tf.Tensor | None = None,
    sample_weight: float | np.ndarray | tf.Tensor | None = None,
    global_batch_size: int | tf.Tensor | None = None,
    regularization_loss: tf.Tensor | Sequence[tf.Tensor] | None = None,
) -> AggregatedLosses:
    """Returns the weighted mean of `[B, ...]` losses plus the regularization loss.

    Inside `strategy.run` the result is scaled so that its sum over the replicas is the loss.

    Args:
        per_example_loss: The losses.
        sample_weight: A scalar, or shaped like the first axes of the losses. 0 also masks a NaN.
        global_batch_size: The divisor. By default it is B times the number of replicas.
        regularization_loss: A scalar or a list of them.
    """
    replica_count = tf.distribute.get_strategy().num_replicas_in_sync
    weighted = regularization = None
    if per_example_loss is not None:
        losses = tf.convert_to_tensor(per_example_loss)
        if losses.shape.rank == 0 and replica_count > 1:
            raise UserError(
                f"The loss function gave a scalar as per_example_loss, but {replica_count} "
                "replicas require one loss per example."
            )
        if sample_weight is not None:
            weights = _align_weights(tf.cast(sample_weight, losses.dtype), losses.shape)
            losses = tf.where(tf.equal(weights, 0), tf.zeros_like(losses), losses) * weights
        scale = 1 / replica_count
        if global_batch_size is not None:
            local_batch_size = tf.shape(losses)[0] if losses.shape.rank else 1
            scale = tf.cast(local_batch_size, losses.dtype) / tf.cast(
                global_batch_size, losses.dtype
            )
        weighted = tf.reduce_mean(losses) * scale
    if regularization_loss is not None:
        regularization = tf.reduce_sum(regularization_loss) / replica_count
    components = [component for component in (weighted, regularization) if component is not None]
    return AggregatedLosses(
        sum(components[1:], components[0]) if components else None, weighted, regularization
    )


def _align_weights(weights: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Reshapes `weights` to broadcast against the leading axes of losses of `shape`."""
    rank = max(shape.rank, 1)  # A scalar loss is weighted by the mean weight.
    extra_shape = weights.shape[rank:]
    if extra_shape.num_elements() != 1:
        raise UserError(
            f"The weights have shape {weights.shape} and the losses {shape}; pass one weight for "
            "each example."
        )
    if extra_shape.rank:
        return tf.squeeze(weights, list(range(rank, weights.shape.rank)))
    return weights[(..., *[None] * (shape.rank - weights.shape.rank))]


def index_with_actions(
    q_values: tf.Tensor, actions: tf.Tensor, multi_dim_actions: bool = False
) -> tf.Tensor:
    """Returns the Q-value of each action, with shape `[outer...]`.

    Args:
      q_values: `[outer..., action_count]`, or several action axes with `multi_dim_actions`.
      actions: `[outer...]` integer indices.
      multi_dim_actions: Whether `actions` has a last axis with one index per action axis.
    """
    indices = tf.cast(actions, tf.int32)
    indices = indices if multi_dim_actions else indices[..., None]
    return tf.gather_nd(q_values, indices, batch_dims=indices.shape.rank - 1)


def get_episode_mask(time_steps: _HasStepType) -> tf.Tensor:
    """Returns 0.0 for LAST steps, whose action has no effect, and 1.0 for other steps."""
    return tf.cast(tf.not_equal(time_steps.step_type, LAST), tf.float32)


def summarize_scalar_dict(
    name_data: Mapping[str, tf.Tensor | None] | None,
    step: tf.Variable | tf.Tensor | int,
    name_scope: str = "Losses/",
) -> None:
    """Writes a scalar summary of each value that is not None."""
    with tf.name_scope(name_scope):
        for name, value in (name_data or {}).items():
            if value is not None:
                tf.summary.scalar(name, value, tf.cast(step, tf.int64))


def generate_tensor_summaries(
    tag: str, tensor: tf.Tensor, step: tf.Variable | tf.Tensor | int
) -> None:
    """Writes a histogram of `tensor`, and its mean, mean absolute value, extrema and stddev."""
    values = tf.cast(tensor, tf.float32)
    statistics = {
        "mean": tf.reduce_mean(values),
        "mean_abs": tf.reduce_mean(tf.abs(values)),
        "max": tf.reduce_max(values),
        "min": tf.reduce_min(values),
        "std": tf.math.reduce_std(values),
    }
    with tf.name_scope(tag):  # Opened once: a graph would number a second scope of this name.
        tf.summary.histogram("histogram", values, tf.cast(step, tf.int64))
        for name, value in statistics.items():
            tf.summary.scalar(name, value, tf.cast(step, tf.int64))


def summarize_tensor_dict(
    tensor_dict: Mapping[str, tf.Tensor], step: tf.Variable | tf.Tensor | int
) -> None:
    """Calls `generate_tensor_summaries` for each tag and tensor of `tensor_dict`."""
    for tag, tensor in tensor_dict.items():
        generate_tensor_summaries(tag, tensor, step)
