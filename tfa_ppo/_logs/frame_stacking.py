"""Stacks the frames of a log that has one observation in each row, as `frame_stack` does."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tree

from tfa_ppo._core import action_masks
from tfa_ppo._core.nests import Path
from tfa_ppo._core.step_types import FIRST
from tfa_ppo._logs.batches import LogBatch
from tfa_ppo.environments._frame_stack import _LeafStacker
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec
from tfa_ppo.trajectories.trajectory import Trajectory


def read_stacked(
    read: Callable[[Trajectory], Iterator[LogBatch]], spec: Trajectory, frame_count: int
) -> Iterator[LogBatch]:
    """Returns the batches of a log whose rows have either all frames or only the newest.

    Args:
        read: Returns the batches of the log, given the specs of its rows.
        spec: The array specs of a row, whose observation is stacked.
        frame_count: The `frame_stack` setting.
    """
    try:
        return _prefetch_batch(read(spec))
    except UserError as error:
        stacked_error = error
    frame_spec = tree.map_structure_with_path(
        lambda path, leaf: _find_frame_spec(path, leaf, frame_count), spec.observation
    )
    try:
        batches = _prefetch_batch(read(spec._replace(observation=frame_spec)))
    except UserError as error:
        if str(error) == str(stacked_error):
            raise
        raise UserError(
            f"{error} With all frame_stack={frame_count} frames in each row: {stacked_error}"
        ) from None
    stackers = [
        None if action_masks.is_mask_path(path) else _LeafStacker(leaf, frame_count)
        for path, leaf in tree.flatten_with_path(frame_spec)
    ]
    return _stack_batches(batches, stackers, frame_count)


def _prefetch_batch(batches: Iterator[LogBatch]) -> Iterator[LogBatch]:
    """Returns all of `batches` after reading the first, so that a shape mismatch raises here."""
    return itertools.chain([next(batches)], batches)


def _find_frame_spec(path: Path, spec: ArraySpec, frame_count: int) -> ArraySpec:
    """Returns the spec of one frame of the stacked leaf `spec`. Masks are not stacked."""
    if action_masks.is_mask_path(path):
        return spec
    first, *others = shape = spec.shape
    shapes = (others, shape[:-1], (first // frame_count, *others))
    candidates = (
        ArraySpec(tuple(frame_shape), spec.dtype, spec.name)
        for frame_shape in (*shapes, (*shape[:-1], shape[-1] // frame_count))
    )
    return next(x for x in candidates if _LeafStacker(x, frame_count).spec.shape == shape)


def _stack_batches(
    batches: Iterable[LogBatch], stackers: list[_LeafStacker | None], frame_count: int
) -> Iterator[LogBatch]:
    """Yields `batches` with the last `frame_count` frames in each row's observation.

    An episode's first frame pads its stacks. A leaf whose entry in `stackers` is None is unchanged.
    """
    history: list[np.ndarray] = []  # Each leaf's frames in the stack of the previous row.
    for batch in batches:
        leaves = tree.flatten(batch.rows.observation)
        history = history or [np.repeat(leaf[:1], frame_count, 0) for leaf in leaves]
        positions = frame_count + np.arange(len(batch.row_numbers))
        starts = np.maximum.accumulate(np.where(batch.rows.step_type == FIRST, positions, 0))
        indices = np.maximum(positions + np.arange(1 - frame_count, 1)[:, None], starts)
        for index, stacker in enumerate(stackers):
            if stacker:
                frames = np.concatenate([history[index], leaves[index]])
                history[index] = frames[indices[:, -1]]
                frames = frames.reshape(len(frames), *stacker.frame_shape)
                leaves[index] = np.concatenate(list(frames[indices]), stacker.axis)
        observation = tree.unflatten_as(batch.rows.observation, leaves)
        yield dataclasses.replace(batch, rows=batch.rows._replace(observation=observation))
