"""The saved state of a ring buffer: its stored rows, oldest first, in one format for all classes.

Saving and restoring work in chunks, so neither needs memory for a second copy of the data.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from tfa_ppo._core import spec_checks
from tfa_ppo._storage import migrations, state_file
from tfa_ppo._storage.state_file import ChunkedArray, SliceableArray
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers._item_spec import ItemSpec
from tfa_ppo.replay_buffers._ring import Ring

MISMATCH_HINT = "build it with the same spec, batch size and capacity"

# Special values of `sources`. Any other value is an index into the padding frames.
IN_RING, REPEATS_NEXT = -1, -2

_CHUNK_BYTES = 2**19
_INDEX_BYTES = 32  # The size of the indices that are computed for one row.


class SavedStackedField(TypedDict):
    """The saved form of a field in `frame_stacks`. `SavedStacks` documents the keys."""

    axis: int
    frames: SliceableArray
    sources: SliceableArray
    spare: SliceableArray


class BufferState(TypedDict, total=False):
    """The state of a replay buffer. Which keys are present depends on the buffer's class.

    Attributes:
        items: The `[B, T, ...]` rows of each field, oldest first. In an episodic buffer B is 1,
            and the episodes are concatenated.
        count: The number of adds to a ring buffer.
        priorities: The fields of a prioritized buffer's `SavedPriorities`.
        generator: The state of a seeded buffer's NumPy generator.
        stream: The state of a seeded TensorFlow ring buffer's `RandomStream`.
        recipe: The class name and the constructor arguments, which only `save` writes.
        episodes: The number of episodes that an episodic buffer has ever begun.
        writes: The `num_writes` of an episodic buffer.
        lengths: The length of each stored episode.
        completed: Whether each stored episode is complete.
        ids: The `episode_ids` of a `StatefulEpisodicReplayBuffer`.
    """

    items: dict[str, Any]
    count: int
    priorities: dict[str, Any]
    generator: Mapping[str, object]
    stream: list[int]
    recipe: dict[str, object]
    episodes: int
    writes: int
    lengths: np.ndarray
    completed: np.ndarray
    ids: np.ndarray


def encode_ring(
    items: ItemSpec, ring: Ring, step_indices: range, leaves: Sequence[object]
) -> BufferState:
    """Returns the state of a ring buffer.

    Args:
        items: The spec of one item.
        ring: The buffer's sizes.
        step_indices: The range of the stored step indices.
        leaves: The `[B, T, ...]` rows of each leaf, as arrays or lazy fields.
    """
    # A full ring that was read during an add lacks one step, which only an unwrapped count can
    # describe.
    add_count = step_indices.stop if len(step_indices) == ring.length else len(step_indices)
    return {"count": add_count, "items": dict(zip(items.names, leaves, strict=True))}


def decode_ring(
    items: ItemSpec, ring: Ring, state: BufferState
) -> tuple[int, list[SliceableArray]]:
    """Validates `state` against `items` and `ring`, and returns its add count and its leaves."""
    state = migrations.replay_buffer.migrate_unversioned(state)
    add_count, saved_items = state.get("count"), state.get("items")
    if not isinstance(add_count, int) or add_count < 0 or not isinstance(saved_items, dict):
        raise UserError("this is not the state of a replay buffer: it needs 'count' and 'items'")
    if set(saved_items) != set(items.names):
        raise UserError(
            f"the saved buffer has fields {sorted(saved_items)}, this one {sorted(items.names)}"
        )
    leaves = [_decode_leaf(saved_items[name]) for name in items.names]
    return add_count, validate_leaves(
        items, leaves, (ring.batch_size, add_count - ring.get_oldest_index(add_count))
    )


def decode_generator(state: BufferState) -> np.random.Generator | None:
    """Returns the generator in `state`, or None if the saved buffer had no `seed`."""
    if "generator" not in state:
        return None
    generator = np.random.default_rng()
    generator.bit_generator.state = state["generator"]
    return generator


def validate_leaves(
    items: ItemSpec, leaves: Sequence[SliceableArray], outer_shape: tuple[int, ...]
) -> list[SliceableArray]:
    """Returns the saved `leaves`, with strings cast to the storage dtype of `items`.

    Raises:
        UserError: If a leaf's dtype, or its shape after `outer_shape`, does not match `items`.
    """
    validated = list(leaves)
    for index, (leaf, shape) in enumerate(
        zip(leaves, items.get_batched_shapes(*outer_shape), strict=True)
    ):
        dtype = items.dtypes[index]
        are_both_text = spec_checks.is_string_dtype(leaf.dtype) and spec_checks.is_string_dtype(
            dtype
        )
        if leaf.shape != shape or not (leaf.dtype == dtype or are_both_text):
            raise UserError(
                f"the saved field '{items.names[index]}' is {leaf.dtype} {leaf.shape}, but this "
                f"buffer needs {dtype} {shape}; {MISMATCH_HINT}"
            )
        if are_both_text and (leaf.dtype != dtype or dtype.kind == "O"):
            validated[index] = items.as_array(index, leaf[:, :] if len(shape) > 1 else leaf)
    return validated


def restore_from_file(
    path: str | os.PathLike[str], set_state: Callable[[BufferState], None]
) -> None:
    """Calls `set_state` with the state in the file `path`, whose arrays are read when sliced."""
    with state_file.open_lazily(path, migrations.REPLAY_BUFFER) as state:
        set_state(state)


def stream_field(
    read: Callable[[np.ndarray, np.ndarray], np.ndarray], batch_size: int, step_indices: range
) -> ChunkedArray:
    """Returns a lazy `[B, T, ...]` field that is read in chunks while it is written.

    Args:
        read: Takes environment indices and step indices, and returns those rows.
        batch_size: B.
        step_indices: The range of the T step indices.
    """
    empty_rows = read(np.zeros(0, np.int64), np.zeros(0, np.int64))
    row_count = batch_size * len(step_indices)
    row_bytes = math.prod(empty_rows.shape[1:]) * empty_rows.itemsize
    chunk_length = max(_CHUNK_BYTES // (row_bytes + _INDEX_BYTES), 1)

    def read_chunks() -> Iterator[np.ndarray]:
        for start in range(0, row_count, chunk_length):
            env_indices, offsets = np.divmod(
                np.arange(start, min(start + chunk_length, row_count)), len(step_indices)
            )
            yield read(env_indices, offsets + step_indices.start)

    return ChunkedArray(
        (batch_size, len(step_indices), *empty_rows.shape[1:]), empty_rows.dtype, read_chunks()
    )


def iterate_blocks(leaves: Sequence[SliceableArray]) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Splits `[B, T, ...]` leaves along T, and yields the offset and the leaves of each block."""
    step_bytes = sum(math.prod(leaf.shape[2:]) * leaf.dtype.itemsize for leaf in leaves)
    block_length = max(_CHUNK_BYTES // max(step_bytes * leaves[0].shape[0], 1), 1)
    for offset in range(0, leaves[0].shape[1], block_length):
        yield offset, [leaf[:, offset : offset + block_length] for leaf in leaves]


class SavedStacks:
    """Reconstructs `[B, T, ...]` stacks of K frames from their saved form when it is sliced.

    The parameter names are state keys.

    Args:
        axis: The frame axis of one stack.
        frames: `[B, K - 1 + T, ...]`, the newest frame of each step.
        sources: `[B, T, K]`, the location of each frame: `IN_RING`, `REPEATS_NEXT` or an index into
            `spare`.
        spare: `[1, N, ...]`, the padding frames, which are not the newest frame of any step.
    """

    def __init__(
        self, axis: int, frames: SliceableArray, sources: SliceableArray, spare: SliceableArray
    ) -> None:
        self._axis, self._frames, self._sources, self._padding_frames = (
            axis + 2,
            frames,
            sources,
            spare,
        )
        *outer_shape, self._depth = sources.shape
        self.shape = (
            *outer_shape,
            *frames.shape[2 : 2 + axis],
            self._depth,
            *frames.shape[2 + axis :],
        )
        self.dtype = frames.dtype

    def __getitem__(self, key: tuple[slice, slice]) -> np.ndarray:
        start, stop, _ = key[1].indices(self.shape[1])
        frames, sources = self._frames[:, start : stop + self._depth - 1], self._sources[key]
        stacks = frames.take(np.arange(stop - start)[:, None] + np.arange(self._depth), 1)
        for env_index, step, frame_index in np.argwhere(sources != IN_RING)[::-1]:
            source, stack = sources[env_index, step, frame_index], stacks[env_index, step]
            is_repeated = source == REPEATS_NEXT
            stack[frame_index] = (
                stack[frame_index + 1]
                if is_repeated
                else self._padding_frames[:, source : source + 1][0, 0]
            )
        return np.moveaxis(stacks, 2, self._axis)


def _decode_leaf(saved_leaf: SliceableArray | SavedStackedField) -> SliceableArray:
    """Returns a saved leaf as an object that can be sliced like a `[B, T, ...]` array."""
    if not isinstance(saved_leaf, dict):
        return saved_leaf if isinstance(saved_leaf, SliceableArray) else np.asarray(saved_leaf)
    return SavedStacks(**saved_leaf)
