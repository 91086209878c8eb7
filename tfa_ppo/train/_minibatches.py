"""Rearranges the `[B, T]` samples of one `PPOLearner.run` into the batches that `train` takes.

A sample is a pair of experience and info, of NumPy arrays or tensors.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.time_step import StepType
from tfa_ppo.trajectories.trajectory import Trajectory


def get_trajectory(sample: ValueNest) -> Trajectory:
    """Returns the trajectory of a sample, whose experience may be a dict of `train` arguments."""
    trajectory = sample[0] if isinstance(sample, tuple | list) and len(sample) == 2 else None
    trajectory = trajectory.get("experience") if isinstance(trajectory, dict) else trajectory
    if trajectory is None or not hasattr(trajectory, "next_step_type"):
        raise UserError(
            f"A dataset yields a {type(sample).__name__} that is not a (Trajectory, info) pair; "
            "use a buffer's as_dataset, or map each Trajectory to (trajectory, ())."
        )
    return trajectory


def flatten_samples(samples: Sequence[ValueNest]) -> Nest:
    """Concatenates all steps of `samples` into one sample with outer shape `[step_count, 1]`."""

    def flatten_leaves(*leaves: np.ndarray) -> np.ndarray:
        return np.concatenate([x.reshape(x.shape[0] * x.shape[1], 1, *x.shape[2:]) for x in leaves])

    return tf.nest.map_structure(flatten_leaves, *map(_broadcast_to_steps, samples))


def stack_samples(samples: Sequence[ValueNest], length: int) -> ValueNest:
    """Concatenates `samples` along the batch axis, each padded to `length` with masked steps."""
    padded = [_pad_sample(_broadcast_to_steps(sample), length) for sample in samples]
    return tf.nest.map_structure(lambda *leaves: np.concatenate(leaves), *padded)


def _broadcast_to_steps(sample: ValueNest) -> ValueNest:
    """Broadcasts each leaf to `[B, T, ...]`; info is often per sequence, or a scalar."""
    outer_shape = tuple(get_trajectory(sample).step_type.shape)

    def broadcast_leaf(leaf: tf.Tensor) -> np.ndarray:
        array = np.asarray(leaf)
        return array if array.ndim > 1 else np.broadcast_to(array.reshape(-1, 1), outer_shape)

    return tf.nest.map_structure(broadcast_leaf, sample)


def _pad_sample(sample: ValueNest, length: int) -> ValueNest:
    """Pads the time axis to `length` with steps that the loss ignores."""
    original_length = get_trajectory(sample).step_type.shape[1]
    time_indices = np.minimum(np.arange(length), original_length - 1)
    sample = tf.nest.map_structure(lambda leaf: leaf[:, time_indices], sample)
    trajectory = get_trajectory(sample)
    if "advantage" in trajectory.policy_info:
        trajectory.step_type[:, original_length:] = StepType.LAST  # Boundary rows.
    else:  # The last valid step must not bootstrap from padding, so each padded step is FIRST.
        trajectory.step_type[:, original_length:], trajectory.discount[:, original_length:] = (
            StepType.FIRST,
            1,
        )
    return sample
