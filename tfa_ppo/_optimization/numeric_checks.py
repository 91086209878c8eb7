"""Detects the numeric errors that stop an update, as int32 codes: XLA drops assertions."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf
import tree

from tfa_ppo._core.nests import Nest
from tfa_ppo._optimization import training_batch
from tfa_ppo._optimization.replicas import PeerError
from tfa_ppo.errors import TrainingError
from tfa_ppo.trajectories.trajectory import Trajectory

# The error codes. One more code follows for each float field of the data.
NONE, LOSS, GRADIENT, WEIGHTS, OTHER_WORKER, EMPTY_MASK = range(6)
MESSAGES = (
    "",
    "The loss is NaN or infinite; lower the learning rate or rescale the rewards",
    "A gradient is NaN or infinite; lower the learning rate or check the network",
    "The update left a weight NaN or infinite; lower the learning rate or check the optimizer",
    "Another worker met a NaN, an infinity or an empty action mask",
    "The action mask allows no action on a live step",
)
_MAX_FLOAT64 = 1e150  # The square of a larger value, and so a variance, could overflow.


class NumericError(NamedTuple):
    """An error code and, for an error in the data, its location, as three int32 scalars."""

    code: tf.Tensor
    environment: tf.Tensor
    column: tf.Tensor


def find_data_error(
    rollout: training_batch.Rollout, has_empty_mask: tf.Tensor | None
) -> NumericError:
    """Returns the earliest non-finite value or empty action mask in `rollout`.

    Args:
        rollout: The training data.
        has_empty_mask: `[B, T]`, true for the rows that have no legal action; None without a mask.

    Returns:
        The error, whose code is `NONE` if the data is valid.
    """
    steps, valid_mask = (
        training_batch.get_time_steps(rollout),
        training_batch.get_valid_mask(rollout),
    )
    codes = tf.zeros_like(steps.step_type, tf.int32)

    def record_error(has_error: tf.Tensor, code: int, valid_rows_only: bool) -> tf.Tensor:
        if valid_rows_only:
            has_error = tf.pad(has_error & valid_mask, [[0, 0], [0, 1]])
        return tf.where(has_error & tf.equal(codes, NONE), code, codes)

    fields = _get_float_fields(rollout.rows._replace(observation=steps.observation))
    for code, (path, leaf) in enumerate(fields, len(MESSAGES)):
        is_finite = (
            tf.abs(leaf) < _MAX_FLOAT64 if leaf.dtype == tf.float64 else tf.math.is_finite(leaf)
        )
        has_error = tf.reduce_any(~is_finite, list(range(2, leaf.shape.rank)))
        codes = record_error(has_error, code, valid_rows_only=path[0] != "observation")
    if has_empty_mask is not None:
        codes = record_error(has_empty_mask, EMPTY_MASK, valid_rows_only=True)
    env_count = tf.shape(codes)[0]
    time_major_codes = tf.reshape(tf.transpose(codes), [-1])
    size = tf.size(time_major_codes)
    index = tf.reduce_min(tf.where(time_major_codes > 0, tf.range(size), size - 1))
    return NumericError(tf.gather(time_major_codes, index), index % env_count, index // env_count)


def are_all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns whether every element of `tensors` is finite.

    The tensors are concatenated first, because XLA would compile three kernels for each.
    """
    by_dtype = collections.defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tf.reshape(tensor, [-1]))
    joined = [tf.concat(group, 0) for group in by_dtype.values()]
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(group)) for group in joined])


def get_error_messages(spec: Trajectory) -> list[str]:
    """Returns the message of each error code, for rows of `spec`."""
    messages = list(MESSAGES)
    for path, leaf in _get_float_fields(spec):
        is_float64 = leaf.dtype == tf.float64
        description = (
            f"A number beyond {_MAX_FLOAT64:g}, NaN or infinity"
            if is_float64
            else "NaN or infinity"
        )
        messages.append(f"{description} in {'/'.join(map(str, path))}")
    return messages


def create_exception(spec: Trajectory, code: int, environment: int, column: int) -> TrainingError:
    """Returns the exception for the error `code` at `[environment, column]` in rows of `spec`."""
    message = get_error_messages(spec)[code]
    if code >= EMPTY_MASK:
        message += f" of environment {environment}, {column} steps into the rollout"
    return PeerError(message) if code == OTHER_WORKER else TrainingError(message)


def _get_float_fields(rows: Trajectory) -> list[tuple[tuple[str | int, ...], Nest]]:
    """Returns the path and leaf of each float in the environment's data, or in its spec."""
    return [
        ((name, *path), leaf)
        for name in ("observation", "reward", "discount", "action")
        for path, leaf in tree.flatten_with_path(getattr(rows, name))
        if leaf.dtype.is_floating
    ]
