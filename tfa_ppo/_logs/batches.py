"""The batches of rows that the reader of every log format yields."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tree

from tfa_ppo._core.nests import Nest
from tfa_ppo.trajectories.trajectory import Trajectory


@dataclasses.dataclass(frozen=True)
class LogBatch:
    """Consecutive rows of one log. An episode may continue in the next batch.

    Attributes:
        rows: `[N]` arrays, without `policy_info`. An episode has no boundary row if it did not
            terminate and the log lacks its final observation.
        has_action: `[N]` booleans for each leaf of the action. They are false in boundary rows and
            for empty cells, where `rows.action` is a placeholder within the bounds.
        has_rewards: Whether the log has rewards. If not, `rows.reward` is 0.
        row_numbers: The `[N]` row numbers that error messages use.
    """

    rows: Trajectory
    has_action: Nest
    has_rewards: bool
    row_numbers: np.ndarray


def concatenate_batches(batches: Sequence[LogBatch]) -> LogBatch:
    """Returns the rows of one or more `batches` as one batch."""
    rows, has_action, row_numbers = concatenate_rows(
        [(batch.rows, batch.has_action, batch.row_numbers) for batch in batches]
    )
    return LogBatch(rows, has_action, all(batch.has_rewards for batch in batches), row_numbers)


def concatenate_rows(nests: Sequence[Nest]) -> Nest:
    """Concatenates the leaves of `nests` along their first axis."""
    return tree.map_structure(lambda *leaves: np.concatenate(leaves), *nests)


def select_rows(nest: object, indices: np.ndarray | slice) -> Nest:
    """Indexes the first axis of each leaf of `nest`."""
    return tree.map_structure(lambda leaf: leaf[indices], nest)
