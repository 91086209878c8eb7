"""Episode boundaries within sampled windows, for arrays and tensors. Time is the last axis."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers._item_spec import ItemSpec

if TYPE_CHECKING:
    import tensorflow as tf

# A window may cross into the next episode, must lie within one episode, or is clipped at the
# episode's end and padded.
type BoundaryMode = Literal["cross", "within", "pad"]
type IndexArray = npt.NDArray[np.integer] | tf.Tensor
type BooleanArray = npt.NDArray[np.bool] | tf.Tensor
# Takes a leaf index, environment indices and step indices, and returns the values of that leaf.
type LeafReader = Callable[[int, IndexArray, IndexArray], IndexArray]


def get_boundary_mode(items: ItemSpec, within_episodes: bool, pad_episodes: bool) -> BoundaryMode:
    """Returns the mode that the arguments of `get_next` select.

    Raises:
        UserError: If both flags are set, or if one is set and `items` has no `step_type` field.
    """
    if not (within_episodes or pad_episodes):
        return "cross"
    if within_episodes and pad_episodes:
        raise UserError("within_episodes=True and pad_episodes=True are mutually exclusive")
    if items.step_type_index is None:
        keyword = "within_episodes" if within_episodes else "pad_episodes"
        raise UserError(
            f"{keyword}=True requires a scalar field named step_type in data_spec, as in a "
            "Trajectory"
        )
    return "within" if within_episodes else "pad"


class EpisodeBoundaries(NamedTuple):
    """Locates the episode boundaries in one store, with NumPy's or TensorFlow's operations.

    Attributes:
        items: The spec of the store's items.
        read: Reads one leaf from the store.
        shift_left: Returns `rows[..., i + offset]` for each i, clipping the index to the last one.
        exclusive_cumsum: Returns the number of true values before each element of a mask.
        where: `np.where` or `tf.where`.
    """

    items: ItemSpec
    read: LeafReader
    shift_left: Callable[[IndexArray, "int | tf.Tensor"], IndexArray]
    exclusive_cumsum: Callable[[BooleanArray], IndexArray]
    where: Callable[[BooleanArray, IndexArray, IndexArray], IndexArray]

    def get_valid_starts(
        self,
        boundary_mode: BoundaryMode,
        env_indices: IndexArray,
        step_indices: IndexArray,
        end: int | IndexArray,
        step_count: "int | tf.Tensor",
    ) -> BooleanArray:
        """Returns whether a window may start at each step index.

        Args:
            boundary_mode: How windows treat episode boundaries.
            env_indices: The environments. The result broadcasts with them.
            step_indices: Consecutive step indices. The result for an index is correct only if the
                following `step_count` indices are included.
            end: The step index of the next add.
            step_count: The window length.
        """
        is_stored = step_indices + step_count <= end
        if boundary_mode == "cross":
            return is_stored
        is_last, is_next_first = self._get_boundary_masks(env_indices, step_indices, end)
        boundary_count = self.exclusive_cumsum(is_last | is_next_first)
        crosses_boundary = self.shift_left(boundary_count, step_count - 1) > boundary_count
        if boundary_mode == "within":
            return is_stored & ~crosses_boundary
        return (is_stored | crosses_boundary) & self.get_transition_mask(
            env_indices, step_indices, end
        )

    def get_transition_mask(
        self, env_indices: IndexArray, step_indices: IndexArray, end: int | IndexArray
    ) -> BooleanArray:
        """Returns whether each row starts a transition.

        A boundary row does not, nor does the last row before a reset in mid-episode. `end` is the
        step index of the next add.
        """
        is_last, is_next_first = self._get_boundary_masks(env_indices, step_indices, end)
        if self.items.next_step_type_index is not None:
            is_last |= is_next_first & (
                self.read(self.items.next_step_type_index, env_indices, step_indices) != LAST
            )
        return ~is_last

    def clip_to_episode(
        self, env_indices: IndexArray, step_indices: IndexArray, end: int | IndexArray
    ) -> tuple[IndexArray, BooleanArray]:
        """Clips the step indices of each window to the last row of its episode.

        Returns:
            The clipped indices, and the mask of the rows that precede that last row.
        """
        is_last, is_next_first = self._get_boundary_masks(env_indices, step_indices, end)
        is_episode_end = is_last | is_next_first
        is_before_end = (self.exclusive_cumsum(is_episode_end) == 0) & ~is_episode_end
        return step_indices[..., :1] + self.exclusive_cumsum(is_before_end), is_before_end

    def truncate_resets(
        self, leaves: Sequence[IndexArray], is_before_end: BooleanArray
    ) -> list[IndexArray]:
        """Rewrites the step types of clipped windows so that a mid-episode reset is a truncation.

        Args:
            leaves: The leaves of the windows.
            is_before_end: The mask that `clip_to_episode` returned.
        """
        leaves = list(leaves)
        type_index = self.items.step_type_index
        next_type_index = self.items.next_step_type_index
        if type_index is None or next_type_index is None:
            return leaves
        step_types, next_step_types = leaves[type_index], leaves[next_type_index]
        is_reset = ~is_before_end & (step_types != LAST) & (next_step_types != LAST)
        # Adding to zeros keeps the field's dtype.
        leaves[type_index] = self.where(is_reset, step_types * 0 + LAST, step_types)
        next_step_types = self.where(
            is_before_end & self.shift_left(is_reset, 1),
            next_step_types * 0 + LAST,
            next_step_types,
        )
        leaves[next_type_index] = self.where(is_reset, next_step_types * 0 + FIRST, next_step_types)
        return leaves

    def _get_boundary_masks(
        self, env_indices: IndexArray, step_indices: IndexArray, end: int | IndexArray
    ) -> tuple[BooleanArray, BooleanArray]:
        """Returns whether each row is a boundary, and whether the next row starts an episode."""
        assert self.items.step_type_index is not None
        step_types = self.read(self.items.step_type_index, env_indices, step_indices)
        return (step_types == LAST) & (step_indices < end), (
            self.shift_left(step_types, 1) == FIRST
        ) & (step_indices + 1 < end)
