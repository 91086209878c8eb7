"""Stateless rules that determine when a table blocks an insert or a sample."""

import dataclasses
import sys

from tfa_ppo.errors import UserError
from tfa_ppo.reverb import _arguments

__all__ = ["MinSize", "Queue", "RateLimiter", "SampleToInsertRatio", "Stack"]


@dataclasses.dataclass
class RateLimiter:
    """Keeps `inserts * samples_per_insert - samples` between `min_diff` and `max_diff`.

    A table with fewer than `min_size_to_sample` items allows every insert and blocks every sample.
    """

    samples_per_insert: float
    min_size_to_sample: int
    min_diff: float
    max_diff: float

    def __post_init__(self) -> None:
        _arguments.require_at_least(1, "min_size_to_sample", self.min_size_to_sample)
        if not self.samples_per_insert > 0:
            raise UserError(f"samples_per_insert must be positive, got {self.samples_per_insert}")


class MinSize(RateLimiter):
    """Blocks samples while the table has fewer than `min_size_to_sample` items."""

    def __init__(self, min_size_to_sample: int) -> None:
        super().__init__(1.0, min_size_to_sample, -sys.float_info.max, sys.float_info.max)


class SampleToInsertRatio(RateLimiter):
    """Maintains `samples_per_insert` samples per insert after the first `min_size_to_sample`.

    Args:
        samples_per_insert: The target ratio.
        min_size_to_sample: Samples are blocked while the table has fewer items than this.
        error_buffer: The allowed deviation from the ratio in samples, or `(min_diff, max_diff)`.
    """

    def __init__(
        self,
        samples_per_insert: float,
        min_size_to_sample: int,
        error_buffer: float | tuple[float, float],
    ) -> None:
        initial_diff = samples_per_insert * min_size_to_sample
        if isinstance(error_buffer, tuple | list):
            min_diff, max_diff = error_buffer
        else:
            min_diff, max_diff = initial_diff - error_buffer, initial_diff + error_buffer
        super().__init__(samples_per_insert, min_size_to_sample, min_diff, max_diff)
        min_width = 2 * max(1.0, samples_per_insert)
        if not max_diff - min_diff >= min_width:
            raise UserError(
                f"error_buffer={error_buffer} could block inserts and samples at once; "
                f"it must span at least {min_width:g}"
            )
        if min_diff > initial_diff:
            raise UserError(
                f"error_buffer={error_buffer} must not start above "
                f"samples_per_insert * min_size_to_sample, which is {initial_diff:g}"
            )


class Queue(RateLimiter):
    """Allows one sample per insert, and at most `size` more inserts than samples."""

    def __init__(self, size: int) -> None:
        super().__init__(1.0, 1, 0.0, _arguments.require_at_least(1, "size", size))


class Stack(Queue):
    """The same limits as `Queue`. A table's selectors determine whether it is a stack."""
