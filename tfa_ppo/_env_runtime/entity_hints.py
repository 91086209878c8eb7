"""Detects padded entity fields and entity actions in sampled observations, for `check`."""

from collections.abc import Iterator

import numpy as np
import tree

from tfa_ppo._core import action_masks, entities, entity_masks, spec_checks
from tfa_ppo._core.nests import Nest, Path
from tfa_ppo._env_runtime.adapter_options import EntityOptions
from tfa_ppo.specs.array_spec import ArraySpec, is_bounded

_MAX_OPTION_COUNT = 3  # Choices that select no entity, such as "no order".
_MIN_IMAGE_WIDTH = 32
_MAX_BOARD_VALUE_COUNT = 3  # An empty cell, and a piece of either player.
_MAX_SAMPLE_COUNT = 2000


class EntityDetector:
    """Collects one agent's observations, and suggests `--entity_fields` and `--entity_actions`.

    Args:
        observation_spec: The agent's observation specs, with any action mask.
        action_spec: Its action specs.
        options: The flags that are already set.
        layout: What `options` selects in these specs.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        options: EntityOptions,
        layout: entities.EntityLayout,
    ) -> None:
        self._options, self._layout, self._action_spec = options, layout, action_spec
        known_paths = {path for field in layout.fields for path in field.leaf_paths}
        self._fields = [*layout.fields] + [
            entities.EntityField(path)
            for path, spec in tree.flatten_with_path(observation_spec)
            if path not in known_paths and _may_hold_entities(path, spec)
        ]
        self._samples: dict[Path, list[np.ndarray]] = {field.path: [] for field in self._fields}
        self._masks: list[np.ndarray] = []
        self._sample_count = 0

    def add_observations(self, observations: Nest, active_mask: np.ndarray) -> None:
        """Records the rows of the batch `observations` that `active_mask` selects."""
        if not self._fields or self._sample_count >= _MAX_SAMPLE_COUNT:
            return
        self._sample_count += int(np.count_nonzero(active_mask))
        for path, leaf in tree.flatten_with_path(observations):
            if path in self._samples:
                self._samples[path].append(leaf[active_mask])
        if action_masks.has_mask(observations):
            leaves = [x.reshape(len(x), -1) for x in tree.flatten(observations[action_masks.KEY])]
            self._masks.append(np.hstack(leaves)[active_mask] != 0)

    def format_suggestion(self) -> str | None:
        """Returns a message with the flags to add, or None if there are none."""
        if not self._sample_count:
            return None
        assigned_paths = {action.action_path for action in self._layout.actions}
        new_fields, new_actions, reasons = [], [], []
        for field in self._fields:
            samples = self._get_samples(field.path)
            presence = samples.any(-1)
            is_new = field not in self._layout.fields
            if is_new and not _has_padded_rows(samples, presence):
                continue
            action_paths = [
                p for p in self._find_actions(field, presence) if p not in assigned_paths
            ]
            if is_new and not action_paths and (presence == presence[0]).all():
                continue  # Rows that are always zero may be a border.
            if is_new:
                new_fields.append(field.name)
                reasons.append(f"{field.name} has all-zero rows, like a padded set of entities")
            if field.path in {action.field_path for action in self._layout.actions}:
                continue
            for path in action_paths:
                name = spec_checks.join_path(path) or "action"
                assigned_paths.add(path)
                new_actions.append(f"{name}:{field.name}")
                reasons.append(f"{name} has a choice for each entity of {field.name}")
        flags = [
            f"--{setting}={','.join([*getattr(self._options, setting), *values])}"
            for setting, values in (("entity_fields", new_fields), ("entity_actions", new_actions))
            if values
        ]
        if not flags:
            return None
        benefit = (
            "to score each entity and mask absent ones"
            if new_actions
            else "to share weights among entities"
        )
        return f"{', and '.join(reasons)}; {benefit}, try {' '.join(flags)}"

    def describe_misaligned_masks(self) -> Iterator[str]:
        """Yields a warning for each entity action whose mask suggests another order of choices.

        Such a mask forbids some choices of absent entities and allows others, for example because
        an option such as "wait" is the last choice.
        """
        masks = self._get_masks_by_action()
        field_names = {field.path: field.name for field in self._layout.fields}
        for action in self._layout.actions if masks else ():
            presence = self._get_samples(action.field_path).any(-1)
            allowed = masks[action.action_path]
            legal = entity_masks.get_legal_choices(
                presence, action.option_count, allowed.shape[1], action_masks.NUMPY
            )
            if (allowed & ~legal).any() and (~allowed & ~legal).any():
                choice = int((allowed & ~legal).sum(0).argmax())
                yield (
                    f"the mask of {spec_checks.join_path(action.action_path) or 'action'} allows "
                    f"choice {choice} while row {choice - action.option_count} of "
                    f"{field_names[action.field_path]} is absent, so entity_actions forbids it. "
                    'Options such as "wait" must be the first choices, and need a padded Box'
                )

    def _get_samples(self, path: Path) -> np.ndarray:
        """Returns the `[sample_count, N, F]` samples of a field; of a frame stack, the newest."""
        samples = np.concatenate(self._samples[path])
        return samples[:, -1] if samples.ndim == 4 else samples

    def _get_masks_by_action(self) -> dict[Path, np.ndarray]:
        """Returns each action's `[sample_count, size]` masks; none if absent or conditional."""
        heads = action_masks.list_heads(self._action_spec)
        stops = np.cumsum([0, *(head.size for head in heads)])
        if not self._masks or self._masks[0].shape[1] != stops[-1]:
            return {}
        masks = np.split(np.concatenate(self._masks), stops[1:-1], 1)
        return {head.path: mask for head, mask in zip(heads, masks, strict=False)}

    def _find_actions(self, field: entities.EntityField, presence: np.ndarray) -> Iterator[Path]:
        """Yields the path of each action that may select from `field`.

        Args:
            field: A set of entities.
            presence: `[sample_count, row_count]` booleans, false for its padding rows.
        """
        masks = self._get_masks_by_action()
        row_count, max_count = presence.shape[1], presence.sum(1).max()
        for path, spec, choice_count in action_masks.list_heads(self._action_spec):
            option_count = 0
            if field.space_type == "padded":
                option_count = choice_count - row_count
                is_match = 0 <= option_count <= _MAX_OPTION_COUNT
            else:
                is_match = max(max_count, 3) <= choice_count <= 2 * max_count
            if is_match and masks:  # A mask never allows an absent entity.
                legal = masks[path][:, option_count : option_count + row_count]
                is_match = not np.any(legal & ~presence[:, : legal.shape[1]])
            if is_match and not spec.shape:
                yield path


def _may_hold_entities(path: Path, spec: ArraySpec) -> bool:
    """Whether `spec` is a numeric matrix that is neither an action mask nor a grayscale image."""
    if len(spec.shape) != 2 or min(spec.shape) < 2 or action_masks.is_mask_path(path):
        return False
    has_pixel_bounds = spec.dtype == np.uint8 or (
        is_bounded(spec) and np.all(spec.minimum == 0) and np.all(np.isin(spec.maximum, (1, 255)))
    )
    is_image = has_pixel_bounds and spec.shape[1] >= _MIN_IMAGE_WIDTH
    return spec_checks.is_numeric(spec.dtype) and not is_image


def _has_padded_rows(samples: np.ndarray, presence: np.ndarray) -> bool:
    """Whether `[sample_count, N, F]` `samples` look like padded entities, not a board or an image.

    Entities have a feature that is never zero, since padding would otherwise be ambiguous. No
    column of a board or an image is set in each of its nonempty rows.
    """
    rows = samples[presence]
    return bool(
        not presence.all() and len(np.unique(rows)) > _MAX_BOARD_VALUE_COUNT and rows.all(0).any()
    )
