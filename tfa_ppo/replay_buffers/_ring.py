"""Index arithmetic of the ring buffers, for ints, arrays and tensors.

Storage has shape `[batch_size * length, ...]`. Adds are numbered from 0, and the number of an add
is its *step index*. Environment `b` stores step `t` in row `b * length + t % length`.

Sampling has two stages: a sampler's `_select_windows` selects the indices, and a store reads the
items at them. A new sampling strategy overrides `_select_windows`; a new storage backend overrides
`read`.
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

from tfa_ppo.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt
    import tensorflow as tf

# An int, an integer array or an integer tensor. Results have the type of the arguments.
type IntegerArray = int | npt.NDArray[np.integer] | tf.Tensor


class StoredRange(NamedTuple):
    """The half-open range `[oldest, end)` of the step indices that a ring stores."""

    oldest: IntegerArray
    end: IntegerArray
    clear_count: IntegerArray  # The number of clears and restores, which reset the step indices.

    @property
    def step_count(self) -> IntegerArray:
        return self.end - self.oldest


class ReadResult(NamedTuple):
    """The leaves that a read returned, and the stored range at the moment of that read."""

    leaves: list[Any]
    stored_range: StoredRange


class Ring(NamedTuple):
    """The sizes of a ring buffer: the newest `length` steps of `batch_size` environments."""

    batch_size: int
    length: int

    def get_rows(self, env_indices: IntegerArray, step_indices: IntegerArray) -> Any:
        """Returns the storage rows of `env_indices` at `step_indices`, which broadcast."""
        return env_indices * self.length + step_indices % self.length

    def get_oldest_index[Index: IntegerArray](
        self, add_count: Index, maximum: Callable[..., Any] = max
    ) -> Index:
        """Returns the oldest step index that is stored after `add_count` adds.

        Args:
            add_count: The number of steps added.
            maximum: `max`, or `tf.maximum` if `add_count` is a tensor.
        """
        return maximum(add_count, self.length) - self.length

    def split_at_wrap(self, start: int, step_count: int) -> list[tuple[slice, slice]]:
        """Splits a range of steps into contiguous slices at the end of the ring.

        Args:
            start: The first step index.
            step_count: The number of steps, at most `length`.

        Returns:
            One or two pairs of a slice of the ring's slots and a slice of offsets from `start`.
        """
        slot = start % self.length
        head_length = min(step_count, self.length - slot)
        spans = [(slice(slot, slot + head_length), slice(0, head_length))]
        if head_length < step_count:
            spans.append((slice(0, step_count - head_length), slice(head_length, step_count)))
        return spans

    def get_sample_shape(
        self, sample_batch_size: int | None, num_steps: int | None
    ) -> tuple[int, ...]:
        """Validates both sizes, and returns the outer shape of a sample, omitting any None."""
        sample_count = require_positive_or_none("sample_batch_size", sample_batch_size)
        step_count = require_positive_or_none("num_steps", num_steps)
        self.validate_num_steps(step_count)
        return tuple(dimension for dimension in (sample_count, step_count) if dimension is not None)

    def validate_num_steps(self, step_count: int | None) -> None:
        """Raises `UserError` if a window of `step_count` steps is longer than the ring."""
        if step_count is not None and step_count > self.length:
            raise UserError(
                f"num_steps={step_count} exceeds the {self.length} steps that the buffer "
                "stores per environment"
            )


def require_positive(name: str, value: SupportsIndex) -> int:
    """Returns the argument `name` as an int. Raises `UserError` unless `value` is positive."""
    try:
        if not isinstance(value, bool) and operator.index(value) > 0:
            return operator.index(value)
    except TypeError:
        pass
    raise UserError(f"{name} must be a positive integer, got {value!r}")


def require_positive_or_none(name: str, value: SupportsIndex | None) -> int | None:
    """Returns None if `value` is None, and otherwise `require_positive(name, value)`."""
    return (
        value
        if value is None or (type(value) is int and value > 0)
        else require_positive(name, value)
    )
