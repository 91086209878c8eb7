"""Validates the data of a `train` call, pads it to a reusable length and masks its rows.

Every padding row has weight 0, and so affects no loss and no statistic.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.time_step import StepType, TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory
from tfa_ppo.typing.types import Float
from tfa_ppo.utils import nest_utils

# A step driver's rollout has a round number of steps, such as 128 or 1,000, plus a few boundary
# rows. These lengths lie well above such numbers, so that those rollouts share one length.
_PADDED_LENGTHS = [size << n for n in range(24) for size in (40, 56)]


class CostAdvantages(NamedTuple):
    """The advantages of K constraints' costs, and their Lagrange multipliers."""

    advantages: tf.Tensor  # [K, B, T], each standardized.
    multipliers: tf.Tensor  # [K]


class Rollout(NamedTuple):
    """`[B, T]` rows, their weights and the time step after the last column."""

    rows: Trajectory
    weights: tf.Tensor | None  # [B, T]
    final: tuple[tf.Tensor, ValueNest] | None  # The [B] step types and observations after the rows.
    length: tf.Tensor | None = None  # The number of columns before any padding.
    costs: CostAdvantages | None = None


def read_rollout(
    experience: Nest,
    weights: Float | None,
    final_time_step: TimeStep | None,
    spec: Trajectory,
    optional_info: Collection[str] = (),
) -> Rollout:
    """Validates the arguments of `train` and converts them to tensors.

    Args:
        experience: A `[B, T]` `Trajectory` or `Transition`, of this package or of TF-Agents.
        weights: A scalar, `[B]` or `[B, T]` factors on the rows' losses, or None.
        final_time_step: The `[B]` time step after the last column, or None.
        spec: The spec of one row.
        optional_info: The keys of `policy_info` that `experience` may lack.
    """
    if hasattr(experience, "action_step"):
        step, action_step, next_time_step = experience
        final_time_step = tf.nest.map_structure(lambda leaf: leaf[:, -1], next_time_step)
        experience = Trajectory(
            step.step_type,
            step.observation,
            action_step.action,
            action_step.info,
            *next_time_step[:3],
        )
    elif not hasattr(experience, "next_step_type"):
        raise TypeError(
            f"train got a {type(experience).__name__}; pass a Trajectory or a Transition. A "
            "dataset from TFUniformReplayBuffer yields (trajectory, info) pairs."
        )
    outer_shape = spec_checks.get_static_shape(experience.step_type)
    if outer_shape is None or len(outer_shape) != 2 or 0 in outer_shape:
        raise UserError(
            f"train needs rows of shape [batch, time, ...], but step_type has shape {outer_shape}; "
            "use gather_all() after collecting, or as_dataset(sample_batch_size, num_steps)."
        )
    if missing := [key for key in optional_info if key not in experience.policy_info]:
        info_spec = {key: field for key, field in spec.policy_info.items() if key not in missing}
        spec = spec._replace(policy_info=info_spec)
    rows = convert_to_tensors(spec, Trajectory(*experience), outer_shape, "rollout")
    final = None
    if final_time_step is not None:
        fields = convert_to_tensors(
            {"step_type": spec.step_type, "observation": spec.observation},
            {"step_type": final_time_step.step_type, "observation": final_time_step.observation},
            outer_shape[:1],
            "final_time_step",
        )
        final = (fields["step_type"], fields["observation"])
    return Rollout(rows, None if weights is None else broadcast_weights(weights, rows), final)


def broadcast_weights(weights: Float, rows: Trajectory) -> tf.Tensor:
    """Broadcasts scalar, `[B]` or `[B, T]` `weights` to the outer shape of `rows`."""
    tensor, outer_shape = tf.cast(weights, tf.float32), tuple(rows.step_type.shape)
    shape = tuple(tensor.shape)
    if not spec_checks.are_shapes_compatible(shape, outer_shape[: len(shape)]):
        raise UserError(
            f"weights has shape {shape}; pass {outer_shape[:1]}, {outer_shape} or a scalar."
        )
    return tf.broadcast_to(tensor[:, None] if len(shape) == 1 else tensor, tf.shape(rows.step_type))


def convert_to_tensors(
    spec: SpecNest, values: ValueNest, outer_shape: tuple[int | None, ...], label: str
) -> Nest:
    """Validates `values` and returns them as tensors in the structure of `spec`.

    Args:
        spec: A nest of tensor specs.
        values: A nest of arrays or tensors. Dict keys that `spec` lacks are dropped.
        outer_shape: The expected leading dimensions; None matches any size.
        label: The name of `values` in error messages.
    """
    leaves = spec_checks.flatten_checked(
        spec,
        nest_utils.prune_extra_keys(spec, values),
        outer_shape,
        label=label,
        check_dtypes=False,
    )
    tensors = []
    for leaf, leaf_spec in zip(leaves, tf.nest.flatten(spec), strict=True):
        if isinstance(leaf, np.ndarray):  # Skips the two slow type checks below.
            tensors.append(tf.constant(leaf, leaf_spec.dtype))
        elif tf.is_tensor(leaf) and leaf.dtype != leaf_spec.dtype:
            raise TypeError(f"The {label} has {leaf.dtype.name} where the spec has {leaf_spec}.")
        elif isinstance(leaf, tf.SparseTensor):
            tensors.append(leaf)
        else:
            tensors.append(tf.convert_to_tensor(leaf, leaf_spec.dtype))
    return tf.nest.pack_sequence_as(spec, tensors)


def get_padded_length(length: int, batch_size: int | None) -> int:
    """Returns the first of 40, 56, 80, 112, ... that is at least `length`.

    XLA compiles once per length. The result also gives at least 256 rows at `batch_size`.
    """
    # Below a few hundred rows an update costs the same whatever its size.
    return min(
        size for size in _PADDED_LENGTHS if size >= length and size * (batch_size or size) >= 256
    )


def pad_rollout(rollout: Rollout) -> Rollout:
    """Pads `rollout` to the next reusable length with columns of weight 0.

    The padding repeats the rollout, so that batch normalization sees the same distribution.
    """
    rows, costs = rollout.rows, rollout.costs
    weights = (
        tf.ones_like(rows.step_type, tf.float32) if rollout.weights is None else rollout.weights
    )
    batch_size, length = rows.step_type.shape
    if length is None:
        length = tf.shape(rows.step_type)[1]
        size = tf.reduce_min(
            tf.boolean_mask(_PADDED_LENGTHS, tf.constant(_PADDED_LENGTHS) >= length)
        )
    else:
        size = get_padded_length(length, batch_size)
    if tf.is_tensor(size) or size != length:
        columns = tf.range(size) % length
        rows = tf.nest.map_structure(lambda leaf: tf.gather(leaf, columns, axis=1), rows)
        weights = tf.pad(weights, [[0, 0], [0, size - length]])
        if costs is not None:
            costs = costs._replace(advantages=tf.gather(costs.advantages, columns, axis=2))
    return Rollout(rows, weights, rollout.final, tf.convert_to_tensor(length), costs)


def get_time_steps(rollout: Rollout) -> TimeStep:
    """Returns the `[B, T + 1]` step types and observations of the rows and the final time step.

    Without a final time step, the extra column is FIRST, so that no row bootstraps from it.
    """
    rows = rollout.rows
    final = rollout.final
    if final is None:
        last = tf.nest.map_structure(lambda leaf: leaf[:, -1], rows.observation)
        final = (tf.zeros_like(rows.step_type[:, -1]) + StepType.FIRST, last)

    def append_final_step(leaf: tf.Tensor, final_leaf: tf.Tensor) -> tf.Tensor:
        extended = tf.concat([leaf, final_leaf[:, None]], 1)
        if rollout.length is None:
            return extended
        is_unpadded = tf.range(tf.shape(extended)[1]) < rollout.length
        is_unpadded = tf.reshape(is_unpadded, [1, -1] + [1] * (leaf.shape.rank - 2))
        return tf.ensure_shape(tf.where(is_unpadded, extended, final_leaf[:, None]), extended.shape)

    step_type, observation = tf.nest.map_structure(
        append_final_step, (rows.step_type, rows.observation), tuple(final)
    )
    return TimeStep(step_type, (), (), observation)


def get_valid_mask(rollout: Rollout) -> tf.Tensor:
    """Returns a `[B, T]` mask that is false for boundary rows and rows of weight 0."""
    valid_mask = tf.not_equal(rollout.rows.step_type, StepType.LAST)
    if rollout.weights is not None:
        valid_mask &= tf.not_equal(rollout.weights, 0)
    return valid_mask


def get_target_mask(rows: Trajectory, next_column_step_type: tf.Tensor) -> tf.Tensor:
    """Returns a mask of the rows whose return can be estimated.

    Such a row is terminal, or its entry of `next_column_step_type` continues the episode.
    """
    terminal = tf.equal(rows.discount, 0)
    return terminal | tf.not_equal(next_column_step_type, StepType.FIRST)


def count_rows(weights: tf.Tensor) -> tf.Tensor:
    """Returns the number of rows of non-zero weight, as float32."""
    return tf.reduce_sum(tf.cast(tf.not_equal(weights, 0), tf.float32))


def compute_masked_mean(values: tf.Tensor, weights: Float) -> tf.Tensor:
    """Returns the mean of `values * weights` over the rows of non-zero weight."""
    values = tf.cast(values, tf.float32)
    weights = tf.cast(weights, tf.float32) + tf.zeros_like(values)
    total = tf.reduce_sum(tf.where(tf.not_equal(weights, 0), values * weights, 0.0))
    return total / tf.maximum(count_rows(weights), 1.0)
