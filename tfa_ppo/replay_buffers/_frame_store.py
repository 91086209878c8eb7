"""A `HostStore` that stores one frame per step for fields that are stacks of frames.

Each stack is compared with the previous one, and frames that are not in the ring, such as the
padding at the start of an episode, are stored separately. Every stack therefore reads back bit for
bit, and only the memory saving depends on consecutive stacks overlapping.
"""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tfa_ppo._core import messages, spec_checks
from tfa_ppo._storage import state_file
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _state
from tfa_ppo.replay_buffers._host_store import HostStore
from tfa_ppo.replay_buffers._item_spec import ItemSpec
from tfa_ppo.replay_buffers._mapped_files import MappedFiles
from tfa_ppo.replay_buffers._ring import Ring

# The leading frames of a stack that are not in the ring. None repeats the next frame.
_Padding = tuple[np.ndarray | None, ...]

_NON_OVERLAP_WARNING_THRESHOLD = 1000


def get_stack_axes(items: ItemSpec, frame_stacks: Mapping[str, int]) -> dict[int, int]:
    """Validates `frame_stacks`, and returns the non-negative frame axis by leaf index."""
    if not isinstance(frame_stacks, Mapping):
        raise UserError(
            f"frame_stacks must map fields to axes, as in {{'observation': -1}}; "
            f"got {frame_stacks!r}"
        )
    axes = {}
    for name, axis in frame_stacks.items():
        if name not in items.names:
            hint = messages.format_suggestion(str(name), items.names)
            raise UserError(f"frame_stacks names {name!r}, not one of {items.names}.{hint}")
        index = items.names.index(name)
        shape, dtype = items.shapes[index], items.dtypes[index]
        if not isinstance(axis, int | np.integer) or not -len(shape) <= axis < len(shape):
            raise UserError(
                f"frame_stacks[{name!r}]={axis!r} is not a valid axis for shape {shape}"
            )
        if 0 in shape or not spec_checks.is_numeric(dtype):
            raise UserError(
                f"frame_stacks requires a non-empty numeric field, but {name!r} has dtype {dtype} "
                f"and shape {shape}"
            )
        axes[index] = int(axis) % len(shape)
    return axes


class _StackedField:
    """The frames of one stacked field. Its ring also holds the oldest stack's earlier frames.

    Args:
        name: The field's name, for warnings.
        spec: The spec of one stack.
        axis: The frame axis of one stack.
        ring: The sizes of the buffer.
        files: The allocator of memory-mapped arrays, or None to use RAM.
    """

    def __init__(
        self, name: str, spec: spec_checks.Spec, axis: int, ring: Ring, files: MappedFiles | None
    ) -> None:
        self._name, self._axis, self._depth = name, axis, spec.shape[axis]
        self._ring = Ring(ring.batch_size, ring.length + self._depth - 1)
        row_count = ring.batch_size * self._ring.length
        frame_shape = np.delete(spec.shape, axis).tolist()
        allocate = np.zeros if files is None else files.allocate
        self._frames = allocate((row_count, *frame_shape), spec.dtype)
        self._padding = np.empty(row_count, object)
        self._frame_offsets = np.arange(1 - self._depth, 1)
        self.reset()

    def reset(self) -> None:
        """Discards the padding and the latest stacks. The frames stay allocated."""
        self._padding.fill(())
        # Keyed by step index, since an interrupted add is retried with the same index.
        self._latest_stacks: dict[int, np.ndarray] = {}
        self._padding_frame = np.zeros_like(self._frames[0, ...])
        self._non_overlap_count = 0

    def reallocate_frames(self, reallocate: Callable[[np.ndarray], np.ndarray]) -> None:
        self._frames = reallocate(self._frames)

    def add(self, step_index: int, leaf: np.ndarray) -> None:
        """Stores the newest frame of each `[B, ...]` stack, and any non-overlapping frames."""
        stacks = np.moveaxis(leaf, self._axis + 1, 1).copy()
        previous, self._latest_stacks = (
            self._latest_stacks.get(step_index - 1),
            {step_index: stacks},
        )
        for env_index, stack in enumerate(stacks):
            # Compares bytes, because NaN differs from itself and -0.0 equals 0.0.
            if previous is not None and stack[:-1].tobytes() == previous[env_index, 1:].tobytes():
                padding: _Padding = self._padding.item(
                    self._ring.get_rows(env_index, step_index - 1)
                )[1:]
                self._non_overlap_count = 0
            else:
                padding = self._extract_padding(stack)
            row = self._ring.get_rows(env_index, step_index)
            self._frames[row], self._padding[row] = stack[-1], padding

    def read(self, env_indices: np.ndarray, step_indices: np.ndarray) -> np.ndarray:
        """Returns copies of the stacks. Each frame is contiguous in memory, for any axis."""
        rows = self._ring.get_rows(
            env_indices[..., None], step_indices[..., None] + self._frame_offsets
        )
        stacks = self._frames.take(rows, 0)
        paddings = self._padding.take(rows[..., -1])
        for index in zip(*paddings.nonzero(), strict=True):
            stack = stacks[index]
            for frame_index, frame in reversed(list(enumerate(paddings[index]))):
                stack[frame_index] = stack[frame_index + 1] if frame is None else frame
        order = list(range(stacks.ndim))
        order.insert(paddings.ndim + self._axis, order.pop(paddings.ndim))
        return stacks.transpose(order)

    def serialize(
        self, step_indices: range, check_not_overwritten: Callable[[], None]
    ) -> dict[str, object]:
        """Returns the lazy state of `step_indices`, in the format of `_state.SavedStacks`.

        `check_not_overwritten` is called after each read of frames.
        """
        ring, index_by_frame_id = self._ring, {id(None): _state.REPEATS_NEXT}
        padding_frames: list[np.ndarray] = []
        for padding in filter(None, self._padding):
            for frame in padding:
                if index_by_frame_id.setdefault(id(frame), len(padding_frames)) == len(
                    padding_frames
                ):
                    padding_frames.append(frame)

        def read_sources(env_indices: np.ndarray, step_indices: np.ndarray) -> np.ndarray:
            paddings = self._padding.take(ring.get_rows(env_indices, step_indices))
            sources = np.full((len(paddings), self._depth), _state.IN_RING, np.int32)
            for row in np.flatnonzero(paddings):
                sources[row, : len(paddings[row])] = [
                    index_by_frame_id[id(frame)] for frame in paddings[row]
                ]
            return sources

        def read_frames(env_indices: np.ndarray, step_indices: np.ndarray) -> np.ndarray:
            frames = self._frames.take(ring.get_rows(env_indices, step_indices), 0)
            check_not_overwritten()
            return frames

        return {
            "axis": self._axis,
            "frames": _state.stream_field(
                read_frames,
                ring.batch_size,
                range(step_indices.start + 1 - self._depth, step_indices.stop),
            ),
            "sources": _state.stream_field(read_sources, ring.batch_size, step_indices),
            "spare": state_file.ChunkedArray(
                (1, len(padding_frames), *self._frames.shape[1:]),
                self._frames.dtype,
                padding_frames,
            ),
        }

    def _extract_padding(self, stack: np.ndarray) -> _Padding:
        """Returns all frames but the last of a `stack` that does not overlap its predecessor.

        A frame that equals the next one becomes None. Warns after many such stacks in a row.
        """
        self._non_overlap_count += 1
        if self._non_overlap_count == _NON_OVERLAP_WARNING_THRESHOLD * self._ring.batch_size:
            logging.getLogger(__name__).warning(
                "Consecutive stacks of %r do not overlap, so frame_stacks saves no memory. "
                "Check that axis %d holds the frames, oldest first.",
                self._name,
                self._axis,
            )
        frames, padding = [stack[frame_index, ...] for frame_index in range(self._depth)], []
        for frame, next_frame in itertools.pairwise(frames):
            is_repeated = frame.tobytes() == next_frame.tobytes()
            # Episodes that are padded with a constant share one copy of it.
            if not is_repeated and frame.tobytes() != self._padding_frame.tobytes():
                self._padding_frame = frame.copy()
            padding.append(None if is_repeated else self._padding_frame)
        return tuple(padding)


class FrameStore(HostStore):
    """Stores each leaf in `axes`, a map from leaf index to frame axis, in a `_StackedField`."""

    def __init__(
        self, items: ItemSpec, ring: Ring, files: MappedFiles | None, axes: Mapping[int, int]
    ) -> None:
        super().__init__(items, ring, files, excluded_indices=axes)
        self._stacked_fields = {
            index: _StackedField(items.names[index], items.leaves[index], axes[index], ring, files)
            for index in sorted(axes)
        }

    def reset(self, next_index: int) -> None:
        with self.lock:
            super().reset(next_index)
            for field in self._stacked_fields.values():
                field.reset()

    def read_newest(self, step_count: int | None = None) -> list[np.ndarray]:
        with self.lock:
            step_indices = np.arange(
                self.step_count - self._validate_length(step_count), self.step_count
            )
            return self.read(self.env_indices[:, None], step_indices)

    def read(self, env_indices: np.ndarray, step_indices: np.ndarray) -> list[np.ndarray]:
        leaves = super().read(env_indices, step_indices)
        for index, field in self._stacked_fields.items():
            leaves.insert(index, field.read(env_indices, step_indices))
        self.check_not_overwritten()
        return leaves

    def serialize_leaf(self, index: int) -> object:
        if index in self._stacked_fields:
            return self._stacked_fields[index].serialize(
                self.get_step_indices(), self.check_not_overwritten
            )
        return super().serialize_leaf(index)

    def _write_step(self, step_index: int, leaves: Sequence[np.ndarray]) -> None:
        for index, field in self._stacked_fields.items():
            field.add(step_index, leaves[index])
        super()._write_step(step_index, [leaves[index] for index in self._leaf_indices])

    def _write_block(self, step_index: int, leaves: Sequence[np.ndarray]) -> None:
        for step in range(leaves[0].shape[1]):
            self._write_step(step_index + step, [leaf[:, step] for leaf in leaves])

    def _reallocate_arrays(self, reallocate: Callable[[np.ndarray], np.ndarray]) -> None:
        super()._reallocate_arrays(reallocate)
        for field in self._stacked_fields.values():
            field.reallocate_frames(reallocate)
