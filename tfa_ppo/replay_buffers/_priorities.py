"""Types and validation shared by the NumPy and TensorFlow prioritized buffers.

A *row number* is `step_index * batch_size + env_index`, and the row's priority is stored at that
number modulo the row count. A row's *id* is its row number plus the number of rows added before the
last clear.

An add does not modify priorities. The next sample or update *initializes* the new rows with the
maximum priority so far. A sample also updates the *valid-start mask* of the rows near the newest
step. Rows that cannot start a window have weight 0 in the sum tree, so probabilities are exact.
"""

import math
import numbers
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._storage import state_file
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _state
from tfa_ppo.replay_buffers._state import BufferState
from tfa_ppo.typing import types

# A float64 priority, a flag, and a float64 weight with its share of the sum tree.
BYTES_PER_ROW = 18


class PrioritizedInfo(NamedTuple):
    """The id of the first row, and the sampling probability, of each window of a sample."""

    ids: types.NestedTensorOrArray
    probabilities: types.NestedTensorOrArray

    def importance_weights(self, beta: types.Float) -> types.NestedTensorOrArray:
        """Returns `probabilities ** -beta`, scaled so that the largest in the sample is 1.

        Args:
            beta: The strength of the correction. 1 removes the sampling bias, and 0 leaves it.
        """
        if isinstance(beta, numbers.Real) and not 0 <= float(beta) < math.inf:
            raise UserError(f"beta must be finite and at least 0, got {beta}")
        if tf.is_tensor(self.probabilities):
            ratios = tf.math.divide_no_nan(tf.reduce_min(self.probabilities), self.probabilities)
            return ratios ** tf.cast(beta, tf.float32)
        return (self.probabilities.min() / self.probabilities) ** np.float32(beta)


class SavedPriorities(NamedTuple):
    """The saved `[B, T]` priorities, the maximum priority so far, and the id of row number 0.

    The field names are state keys.
    """

    values: state_file.SliceableArray
    highest: float
    first_id: int


def validate_exponent(exponent: float) -> float:
    """Returns `exponent` as a float. Raises `UserError` unless it is finite and at least 0."""
    if not isinstance(exponent, numbers.Real) or not 0 <= exponent < math.inf:
        raise UserError(f"priority_exponent must be finite and at least 0, got {exponent!r}")
    return float(exponent)


def get_max_priority(exponent: float) -> float:
    """Returns the largest priority for which the sum of `priority ** exponent` stays finite."""
    return 1e290 ** (1 / max(exponent, 1))


def describe_valid_range(exponent: float) -> str:
    """Returns the error message that states the range of valid priorities."""
    return f"priorities must be from 0 to {get_max_priority(exponent):.0e}, and not NaN"


def create_shape_error(ids_shape: object, priorities_shape: object) -> UserError:
    """Returns the error for `ids` and `priorities` of different shapes."""
    return UserError(
        f"ids has shape {ids_shape}, but priorities has shape {priorities_shape}; pass one "
        "priority per id"
    )


def decode_priorities(
    state: BufferState, outer_shape: tuple[int, ...], exponent: float
) -> SavedPriorities | None:
    """Returns the validated priorities of `state`, or None if it has none.

    Args:
        state: The saved state of a buffer.
        outer_shape: The expected `(B, T)` of the priorities.
        exponent: The `priority_exponent` of the buffer that is being restored.
    """
    if "priorities" not in state:
        return None
    saved = SavedPriorities(**state["priorities"])
    if saved.values.shape != outer_shape:
        raise UserError(f"the saved priorities have shape {saved.values.shape}, not {outer_shape}")
    # A concurrent update may have exceeded the saved maximum during the save.
    max_priority = saved.highest
    for _, [block] in _state.iterate_blocks([saved.values]):
        max_priority = max(max_priority, float(block.max()))
        if not (block.min() >= 0 and max_priority <= get_max_priority(exponent)):
            raise UserError(f"the saved {describe_valid_range(exponent)}")
    return saved._replace(highest=max_priority)
