"""Adds absent entities to the action mask, so that every reader of masks excludes them."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tree

from tfa_ppo._core import action_masks
from tfa_ppo._core.action_masks import Array, Backend
from tfa_ppo._core.entities import EntityLayout
from tfa_ppo._core.nests import Nest, Path, ValueNest
from tfa_ppo._core.spec_checks import SpecNest

type Splitter = Callable[[Nest], tuple[Nest, Nest]]


def mask_absent_entities(
    splitter: Splitter | None,
    layout: EntityLayout,
    observation_spec: SpecNest,
    action_spec: SpecNest,
    backend: Backend = action_masks.NUMPY,
) -> Splitter | None:
    """Returns a splitter that also masks absent entities, or `splitter` without entity actions.

    Args:
        splitter: Splits an observation into the networks' input and a mask. With None, the input is
            the whole observation.
        layout: The entity actions, whose fields are paths in `observation_spec`.
        observation_spec: The spec of the whole observation.
        action_spec: The action spec.
        backend: The array functions that suit the observations.
    """
    if not layout.actions:
        return splitter
    fields = tree.flatten_with_path(observation_spec)
    field_ranks = {path: len(spec.shape) for path, spec in fields}
    return _EntitySplitter(splitter, layout, field_ranks, action_spec, backend)


def get_legal_choices(
    presence: Array, option_count: int, choice_count: int, backend: Backend
) -> Array:
    """Returns bool `[..., choice_count]`: True for each option and each entity that is present.

    Without options, an empty set allows every choice, since the environment still takes an action.

    Args:
        presence: Bool `[..., row_count]`.
        option_count: The number of leading choices that select no entity.
        choice_count: The number of choices. Those beyond the last row are illegal.
        backend: The array functions that suit `presence`.
    """
    rows, row_count = np.arange(choice_count, dtype=np.int32) - option_count, presence.shape[-1]
    legal = presence
    if option_count or choice_count != row_count:
        legal = backend.take(presence, np.clip(rows, 0, row_count - 1))
    if rows[-1] >= row_count:
        legal = legal & (rows < row_count)
    return legal | (rows < 0 if option_count else ~backend.any(legal)[..., None])


@dataclasses.dataclass(frozen=True, eq=False)
class _EntitySplitter:
    """Returns the networks' input, and a tuple with one mask for each integer action."""

    splitter: Splitter | None
    layout: EntityLayout
    field_ranks: dict[Path, int]
    action_spec: Nest
    backend: Backend

    def __call__(self, observation: ValueNest) -> tuple[Nest, tuple[Array, ...]]:
        inputs, mask = self.splitter(observation) if self.splitter else (observation, None)
        backend, heads = self.backend, action_masks.list_heads(self.action_spec)
        fields = dict(tree.flatten_with_path(observation))
        legal_by_path = {}
        for action in self.layout.actions:
            rows = fields[action.field_path]
            if self.field_ranks[action.field_path] == 3:  # A frame stack, newest last.
                rows = rows[..., -1, :, :]
            choice_count = next(head.size for head in heads if head.path == action.action_path)
            legal_by_path[action.action_path] = get_legal_choices(
                backend.any(backend.to_bool(rows)), action.option_count, choice_count, backend
            )
        example = next(iter(legal_by_path.values()))
        outer_rank = len(example.shape) - 1
        if mask is None:
            all_legal = example[..., :1] | np.True_
            return inputs, tuple(
                legal_by_path[head.path]
                if head.path in legal_by_path
                else all_legal & np.ones(head.size, bool)
                for head in heads
            )
        head_masks, _ = action_masks.split_by_head(mask, self.action_spec, outer_rank, backend)
        for index, head in enumerate(heads):
            if (legal := legal_by_path.get(head.path)) is not None:
                is_conditional = len(head_masks[index].shape) > outer_rank + 1
                legal = legal[..., None, :] if is_conditional else legal
                head_masks[index] = head_masks[index] & legal
        return inputs, tuple(head_masks)
