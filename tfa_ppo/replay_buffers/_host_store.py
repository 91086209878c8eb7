"""Ring storage in NumPy arrays, accessed as flat lists of leaves."""

from collections.abc import Callable, Container, Sequence

import numpy as np

from tfa_ppo._core import interrupts
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _state
from tfa_ppo.replay_buffers._item_spec import ItemSpec
from tfa_ppo.replay_buffers._mapped_files import MappedFiles
from tfa_ppo.replay_buffers._ring import Ring, StoredRange


class HostStore:
    """Stores leaves that `items` has validated.

    An add that is interrupted, as by Ctrl-C, is completed before the exception propagates. With
    `files`, a forked child reads its parent's files until its first write, which copies them.

    Args:
        items: The spec of one item.
        ring: The batch size and the length.
        files: The allocator of memory-mapped arrays, or None to use RAM.
        excluded_indices: The indices of the leaves that a subclass stores.

    Attributes:
        tables: One `[B * L, ...]` array per leaf.
        step_count: The number of steps added, which is the step index of the next add.
        lock: Acquired by writes and `read_newest`. Hold it around other reads, and to make several
            calls atomic.
    """

    def __init__(
        self,
        items: ItemSpec,
        ring: Ring,
        files: MappedFiles | None = None,
        excluded_indices: Container[int] = (),
    ) -> None:
        self.items, self.ring, self._files = items, ring, files
        allocate = np.zeros if files is None else files.allocate
        self.lock = interrupts.InterruptSafeLock()
        self.step_count = self._clear_count = 0
        self.env_indices = np.arange(ring.batch_size)
        self._leaf_indices = [
            index for index in range(len(items.shapes)) if index not in excluded_indices
        ]
        fields = [
            ((*ring, *items.shapes[index]), items.dtypes[index]) for index in self._leaf_indices
        ]
        self._set_arrays(
            [
                np.full(shape, b"", object) if dtype.kind == "O" else allocate(shape, dtype)
                for shape, dtype in fields
            ]
        )

    def get_stored_range(self) -> StoredRange:
        with self.lock:
            return StoredRange(
                self.ring.get_oldest_index(self.step_count), self.step_count, self._clear_count
            )

    def get_step_indices(self) -> range:
        """Returns the range of the stored step indices."""
        return range(self.ring.get_oldest_index(self.step_count), self.step_count)

    def reset(self, next_index: int) -> None:
        """Releases stored objects, and sets the step index of the next add to `next_index`."""
        with self.lock:
            if self._files is not None and self._files.is_inherited():
                self._detach_files(copy_contents=False)
            self.step_count = next_index
            self._clear_count += 1
            for table in self.tables:
                if table.dtype.hasobject:
                    table.fill(b"")

    def add(self, leaves: Sequence[np.ndarray]) -> None:
        """Appends `[B, ...]` leaves."""
        with self.lock:
            step_index = self.step_count
            if self._files is not None:
                self._prepare_files(step_index + 1)
            try:  # `interrupts.run_to_completion`, inlined for speed.
                self._write_step(step_index, leaves)
            except BaseException:
                self._write_step(step_index, leaves)
                raise

    def add_block(self, leaves: Sequence[np.ndarray]) -> None:
        """Appends `[B, T, ...]` leaves."""
        with self.lock:
            step_index = self.step_count
            if self._files is not None:
                self._prepare_files(step_index + leaves[0].shape[1])
            interrupts.run_to_completion(lambda: self._write_block(step_index, leaves))

    def replace_tables(self, next_index: int, tables: Sequence[np.ndarray]) -> None:
        """Overwrites all `tables`, and sets the step index of the next add. Idempotent."""
        with self.lock:
            self.reset(next_index)
            if self._files is not None:
                self._prepare_files(next_index)
            for table, values in zip(self.tables, tables, strict=True):
                table[...] = values

    def read_newest(self, step_count: int | None = None) -> list[np.ndarray]:
        """Returns a `[B, T, ...]` copy of the newest `step_count` steps, or of all if None."""
        with self.lock:
            step_count = self._validate_length(step_count)
            spans = self.ring.split_at_wrap(self.step_count - step_count, step_count)
            leaves = [
                np.concatenate([array[:, slots] for slots, _ in spans], 1)
                for array in self._env_major_arrays
            ]
            self.check_not_overwritten()
            return leaves

    def read(self, env_indices: np.ndarray, step_indices: np.ndarray) -> list[np.ndarray]:
        """Returns a copy of the leaves of `env_indices` at `step_indices`, which broadcast."""
        rows = self.ring.get_rows(env_indices, step_indices)
        leaves = [table.take(rows, 0) for table in self.tables]
        self.check_not_overwritten()
        return leaves

    def check_not_overwritten(self) -> None:
        """Raises in a forked child whose parent has overwritten its rows. Call it after a read."""
        if self._files is not None and self.step_count and self._files.is_inherited():
            self._files.check_not_overwritten(
                self._clear_count, max(self.step_count, self.ring.length)
            )

    def read_leaf(
        self, index: int, env_indices: np.ndarray, step_indices: np.ndarray
    ) -> np.ndarray:
        """Returns a copy of leaf `index` of `env_indices` at `step_indices`, which broadcast."""
        leaf = self.tables[self._leaf_indices.index(index)].take(
            self.ring.get_rows(env_indices, step_indices), 0
        )
        self.check_not_overwritten()
        return leaf

    def serialize_leaf(self, index: int) -> object:
        """Returns the state of leaf `index`, which is read lazily during a save."""

        def read(env_indices: np.ndarray, step_indices: np.ndarray) -> np.ndarray:
            return self.items.require_serializable(
                index, self.read_leaf(index, env_indices, step_indices)
            )

        return _state.stream_field(read, self.ring.batch_size, self.get_step_indices())

    def _write_step(self, step_index: int, leaves: Sequence[np.ndarray]) -> None:
        """Writes `[B, ...]` leaves at `step_index`, which becomes the newest. Idempotent."""
        slot = step_index % self.ring.length
        for array, leaf in zip(self._time_major_arrays, leaves):  # noqa: B905 (strict costs 5%)
            array[slot] = leaf
        self.step_count = step_index + 1

    def _write_block(self, step_index: int, leaves: Sequence[np.ndarray]) -> None:
        """Writes `[B, T, ...]` leaves from `step_index` on, as the newest steps. Idempotent."""
        step_count = leaves[0].shape[1]
        # A block longer than the ring would overwrite its own first steps.
        skipped_count = self.ring.get_oldest_index(step_count)
        for slots, offsets in self.ring.split_at_wrap(
            step_index + skipped_count, step_count - skipped_count
        ):
            for array, leaf in zip(self._env_major_arrays, leaves, strict=True):
                array[:, slots] = leaf[
                    :, skipped_count + offsets.start : skipped_count + offsets.stop
                ]
        self.step_count = step_index + step_count

    def _prepare_files(self, end_index: int) -> None:
        """Copies any inherited files, and publishes a write of the steps before `end_index`."""
        assert self._files is not None
        if self._files.is_inherited():
            self._detach_files(copy_contents=self.step_count > 0)
        self._files.publish_write(self._clear_count, end_index)

    def _detach_files(self, copy_contents: bool) -> None:
        """Replaces inherited files with ones that this process owns."""
        assert self._files is not None
        files = MappedFiles(self._files.directory, self._files.nbytes)

        def reallocate(array: np.ndarray) -> np.ndarray:
            if array.dtype.hasobject:
                return array
            new_array = files.allocate(array.shape, array.dtype)
            if copy_contents:
                new_array[...] = array
                self.check_not_overwritten()
            return new_array

        self._reallocate_arrays(reallocate)
        files.publish_write(self._clear_count, self.step_count)
        self._files = files

    def _reallocate_arrays(self, reallocate: Callable[[np.ndarray], np.ndarray]) -> None:
        """Replaces each storage array with `reallocate(array)`."""
        self._set_arrays(list(map(reallocate, self._env_major_arrays)))

    def _set_arrays(self, arrays: list[np.ndarray]) -> None:
        """Uses one `[B, L, ...]` array per leaf as the storage, and creates the views of it."""
        self._env_major_arrays = arrays
        self._time_major_arrays = [array.swapaxes(0, 1) for array in arrays]
        row_count = self.ring.batch_size * self.ring.length
        self.tables = [array.reshape(row_count, *array.shape[2:]) for array in arrays]

    def _validate_length(self, step_count: int | None) -> int:
        """Returns `step_count`, or the stored count if None. Raises if fewer steps are stored."""
        stored_count = min(self.step_count, self.ring.length)
        if step_count is not None and step_count > stored_count:
            raise UserError(f"length={step_count} exceeds the {stored_count} steps stored")
        return stored_count if step_count is None else step_count
