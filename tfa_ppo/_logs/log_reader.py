"""The public reader of logs, which fills replay buffers and tf.data datasets."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tree

from tfa_ppo._core import entities
from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo._logs import sources
from tfa_ppo._logs.batches import concatenate_rows, select_rows
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories.trajectory import Trajectory

if TYPE_CHECKING:
    import tensorflow as tf

    from tfa_ppo.replay_buffers.replay_buffer import ReplayBuffer

_LOG = logging.getLogger(__name__)


class LogReader:
    """Streams the `Trajectory` rows of TFRecord logs, CSV or Parquet tables, or Minari datasets.

    Iterating yields batches of consecutive rows as NumPy arrays. Every episode starts with FIRST
    and ends with a boundary row. If an episode did not terminate and its final observation is not
    logged, its last decision becomes the boundary row, with a warning.

    Args:
        source: A file, a directory that is searched recursively, or a local Minari dataset's id.
        data_spec: A `Trajectory` of array or tensor specs, without `policy_info`.
        columns: The columns of the fields whose names do not match, as in `--pretrain_columns`.
            `{"reward": None}` accepts a table without rewards, which are then 0.
        entity_fields: The padded fields, of which a table may have fewer rows than the spec.
        entity_actions: `ACTION:FIELD` for each action that selects an entity.

    Raises:
        UserError: If there are no logs or, while reading, if a column or a value is invalid.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        data_spec: Trajectory,
        *,
        columns: Mapping[str, object] | None = None,
        entity_fields: Sequence[str] = (),
        entity_actions: Sequence[str] = (),
    ) -> None:
        if getattr(data_spec, "_fields", None) != Trajectory._fields:
            raise UserError(
                f"data_spec is a {type(data_spec).__name__}; expected a Trajectory of specs, such "
                "as an agent's collect_data_spec"
            )
        if tree.flatten(data_spec.policy_info):
            raise UserError(
                "data_spec has a policy_info, which logs do not provide; pass "
                "data_spec._replace(policy_info=()) to the reader and to the buffer"
            )
        self._policy_info = data_spec.policy_info
        self._spec = array_spec.as_array_spec(Trajectory(*data_spec)._replace(policy_info=()))
        self._layout = entities.resolve_layout(
            self._spec.observation,
            self._spec.action,
            *([x] if isinstance(x, str) else x for x in (entity_fields, entity_actions)),
        )
        self._columns = dict(columns or {})
        self._files = sources.find_logs(Path(source).expanduser())

    def __iter__(self) -> Iterator[Trajectory]:
        for file in self._files:
            for rows in _close_episodes(self._read_rows(file), file):
                yield rows._replace(policy_info=self._policy_info)

    def as_dataset(self) -> "tf.data.Dataset":
        """Returns a dataset of single rows in order, which reads the logs again for each pass."""
        import tensorflow as tf

        from tfa_ppo._core.autotuning import disable_autotuning
        from tfa_ppo.replay_buffers._datasets import convert_lists_to_tuples

        next(iter(self), None)  # Raises a `UserError` for a bad header, which tf.data would wrap.
        signature = tree.map_structure(
            lambda leaf: tf.TensorSpec((None, *leaf.shape), leaf.dtype),
            self._spec._replace(policy_info=self._policy_info),
        )
        dataset = tf.data.Dataset.from_generator(
            lambda: map(convert_lists_to_tuples, self),
            output_signature=convert_lists_to_tuples(signature),
        )
        return disable_autotuning(dataset.unbatch())

    def fill_buffer(self, buffer: "ReplayBuffer") -> int:
        """Adds all rows to `buffer`, and returns their number.

        Args:
            buffer: A uniform or prioritized buffer with `batch_size=1`, or an
                `EpisodicReplayBuffer`. If it is too small, it keeps the last rows.
        """
        is_episodic = hasattr(buffer, "create_episode_ids")
        if not is_episodic and not hasattr(buffer, "add_block"):
            raise UserError(
                f"fill_buffer cannot fill a {type(buffer).__name__}; iterate over the reader, and "
                "add each batch of rows"
            )
        if not is_episodic and buffer.batch_size != 1:
            raise UserError(
                f"the buffer has batch_size={buffer.batch_size}, but logs are one sequence of "
                "rows; create it with batch_size=1"
            )
        row_count, episode_id = 0, buffer.create_episode_ids() if is_episodic else None
        for rows in self:
            if is_episodic:
                episode_id = buffer.add_sequence(rows, episode_id)
            else:
                buffer.add_block(tree.map_structure(lambda leaf: leaf[None], rows))
            row_count += len(rows.step_type)
        if (stored_count := int(buffer.num_frames())) < row_count:
            _LOG.warning("The buffer keeps the last %d of %d logged rows.", stored_count, row_count)
        return row_count

    def _read_rows(self, file: Path) -> Iterator[Trajectory]:
        """Yields the rows of `file`, and reports the values that it lacks."""
        empty_count = 0
        for batch in sources.read_batches(
            file, self._spec, columns=self._columns, entity_layout=self._layout, setting="columns"
        ):
            if not batch.has_rewards and self._columns.get("reward", "") is not None:
                raise UserError(
                    f"{file} has no reward column; name it with columns={{'reward': 'COLUMN'}}, or "
                    "pass columns={'reward': None} for rewards of 0"
                )
            is_complete = np.all(tree.flatten(batch.has_action), axis=0)
            empty_count += int(np.count_nonzero(~is_complete & (batch.rows.step_type != LAST)))
            yield batch.rows
        if empty_count:
            _LOG.warning(
                "%d rows of %s have an empty action cell, which is read as the value closest to 0 "
                "within its bounds.",
                empty_count,
                file,
            )


def _close_episodes(batches: Iterable[Trajectory], file: Path) -> Iterator[Trajectory]:
    """Yields the rows of `batches` with a boundary row after each run of consecutive steps."""
    pending: list[Trajectory] = []
    follows_decision, dropped_count = False, 0
    for batch in itertools.chain(batches, [None]):
        rows = concatenate_rows(pending if batch is None else [*pending, batch])
        is_decision = rows.step_type != LAST
        continues = is_decision & np.append(rows.next_step_type[:-1] == rows.step_type[1:], False)
        continues &= rows.next_step_type != FIRST
        has_previous = np.append(follows_decision, continues[:-1])
        is_open = is_decision & ~continues
        is_terminal = is_open & (rows.next_step_type == LAST) & (rows.discount == 0)
        is_dropped = is_open & ~is_terminal
        # Whether a row stays a decision depends on the next row, and its type on the one after it.
        count = len(continues) if batch is None else max(len(continues) - 2, 0)
        pending = [select_rows(rows, slice(count, None))]
        follows_decision = continues[count - 1] if count else follows_decision
        dropped_count += int(np.count_nonzero(is_dropped[:count]))

        is_kept = is_decision & ~is_dropped
        indices = np.repeat(
            np.arange(len(is_kept)), is_terminal.astype(int) + (is_kept | has_previous)
        )
        indices = indices[indices < count]
        if not len(indices):
            continue
        is_added = is_dropped[indices] | np.append(False, indices[1:] == indices[:-1])
        precedes_dropped = continues & np.append(is_dropped[1:], False)
        rows = select_rows(rows, indices)
        rows.step_type[~has_previous[indices]] = FIRST
        rows.next_step_type[precedes_dropped[indices]] = LAST
        rows.step_type[is_added], rows.next_step_type[is_added] = LAST, FIRST
        rows.discount[is_added] = 1
        for reward in tree.flatten(rows.reward):
            reward[is_added] = 0
        yield rows
    if dropped_count:
        _LOG.warning(
            "%d episodes of %s neither terminate nor have a final observation, so each ends as if "
            "at a time limit, without its last action and reward.",
            dropped_count,
            file,
        )
