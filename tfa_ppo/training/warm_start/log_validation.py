"""Streams the rows of a log for cloning, and rejects those that no environment could produce."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import tree

from tfa_ppo._core import action_masks, clipping, spec_checks
from tfa_ppo._core.entities import EntityLayout
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.step_types import FIRST, LAST, MID
from tfa_ppo._env_runtime import spec_validator
from tfa_ppo._logs import formats, sources
from tfa_ppo._logs.batches import LogBatch, concatenate_batches, select_rows
from tfa_ppo.agents.ppo._cloning_data import Labels
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.evaluation import scripted_policies
from tfa_ppo.trajectories.trajectory import Trajectory
from tfa_ppo.typing.types import Splitter
from tfa_ppo.utils import example_encoding_dataset

_LOG = logging.getLogger(__name__)
_CHUNK_BYTES = 32 << 20
# The relative error of a bound that was logged as float16 or with four significant digits.
_ROUNDING_TOLERANCE = 1e-3
# A Gaussian whose mean is at a bound and whose deviation is half the range stays within these:
# the distance from the bound in multiples of the range, and the fraction of samples out of range.
_MAX_SAMPLE_EXCESS, _MAX_CLIPPED_FRACTION = 3.0, 0.75
_UNBOUNDED_RANGE = 1e30  # A missing bound is infinite, or the largest value of its dtype.


def read_valid_rows(
    file: Path, agent: PPOAgent, config: PPOConfig, entity_layout: EntityLayout
) -> Iterator[Trajectory]:
    """Yields the usable rows of `file` with `Labels`. Each contiguous segment begins with FIRST.

    Args:
        file: A log in any format.
        agent: Provides the specs and the action mask.
        config: Provides `pretrain_columns` and `frame_stack`.
        entity_layout: The entity fields and actions of `agent`.

    Raises:
        UserError: If a row is invalid, or no row has an action.
    """
    spec = array_spec.as_array_spec(agent.collect_data_spec._replace(policy_info=()))
    splitter = agent.collect_policy.observation_and_action_constraint_splitter
    batches = sources.read_batches(
        file,
        spec,
        columns=config.pretrain_columns,
        entity_layout=entity_layout,
        frame_stack=config.frame_stack,
    )
    expected_step_type, follows_step, has_any_action = -1, False, False
    for batch in _merge_batches(batches):
        rows = _validate_batch(batch, spec, splitter, file)
        has_any_action |= rows.policy_info.has_action.any()
        # A log may begin within an episode, leave out boundary rows, or be cut by a reset.
        is_step = rows.step_type != LAST
        continues = np.append(expected_step_type, rows.next_step_type[:-1]) == rows.step_type
        keep_mask = is_step | (continues & np.append(follows_step, is_step[:-1]))
        expected_step_type, follows_step = rows.next_step_type[-1], is_step[-1]
        step_type = np.where(continues | ~is_step, rows.step_type, np.int32(FIRST))
        if keep_mask.any():
            yield select_rows(rows._replace(step_type=step_type), keep_mask)
    if not has_any_action:
        raise UserError(f"{file} holds no step with an action; remove it.")


def _merge_batches(batches: Iterable[LogBatch]) -> Iterator[LogBatch]:
    """Yields chunks of at least `_CHUNK_BYTES`, or one, since some checks use fractions of rows."""
    ready: list[LogBatch] = []
    pending: list[LogBatch] = []
    pending_bytes = 0
    for batch in batches:
        pending.append(batch)
        pending_bytes += sum(leaf.nbytes for leaf in tree.flatten(batch.rows))
        if pending_bytes >= _CHUNK_BYTES:
            if ready:
                yield concatenate_batches(ready)
            ready, pending, pending_bytes = pending, [], 0
    if ready or pending:
        yield concatenate_batches(ready + pending)


def _validate_batch(
    batch: LogBatch, spec: Trajectory, splitter: Splitter | None, file: Path
) -> Trajectory:
    """Returns the rows of `batch`, with `Labels` and with the actions that were applied."""
    rows, row_numbers = batch.rows, batch.row_numbers
    is_step = rows.step_type != LAST
    for path, leaf in tree.flatten_with_path(rows._replace(action=())):
        for index in np.argwhere(~np.isfinite(leaf))[:1]:
            value, field = leaf[tuple(index)], spec_checks.join_path(path)
            raise UserError(f"Row {row_numbers[index[0]]} of {file} has {value} in {field}.")
    _check_step_fields(batch, file)
    _warn_of_unknown_categories(rows.observation, spec.observation, is_step, file)
    has_action = {path: mask & is_step for path, mask in tree.flatten_with_path(batch.has_action)}
    masks = splitter(rows.observation)[1] if splitter else None
    if masks is not None:
        masks = _unmask_empty_cells(masks, spec.action, has_action)
    if violation := scripted_policies.find_invalid_action(rows.action, spec.action, masks, is_step):
        index, reason = violation
        raise UserError(f"Row {row_numbers[index]} of {file} does not fit this run: {reason}.")
    if formats.is_tfrecord(file):
        rows = rows._replace(
            action=_recover_applied_actions(rows.action, spec.action, is_step, file)
        )
    _check_action_bounds(dataclasses.replace(batch, rows=rows), spec.action, file)
    # This changes only rounding errors, and the unused actions of boundary rows.
    clip = clipping.make_array_clipper(spec.action, integers=True)
    labels = Labels(np.stack([*has_action.values()], 1), np.full(len(is_step), batch.has_rewards))
    return rows._replace(
        action=clip(tree.map_structure(np.nan_to_num, rows.action)), policy_info=labels
    )


def _unmask_empty_cells(
    masks: Nest, action_spec: Nest, has_action: dict[tuple[str | int, ...], np.ndarray]
) -> tuple[np.ndarray, ...]:
    """Returns a mask for each integer head, which allows any placeholder of an empty cell.

    If a head's mask depends on an empty cell, its entry of `has_action` is cleared too.
    """
    heads = action_masks.list_heads(action_spec)
    head_masks, dependency = action_masks.split_by_head(
        tree.map_structure(np.asarray, masks), action_spec, 1
    )
    if dependency:
        for child in dependency.children:
            has_action[heads[child].path] &= has_action[heads[dependency.parent].path]
    return tuple(
        (mask.T | ~has_action[head.path]).T for head, mask in zip(heads, head_masks, strict=True)
    )


def _check_step_fields(batch: LogBatch, file: Path) -> None:
    """Raises a `UserError` for a row with an invalid step type or a discount outside [0, 1]."""
    rows, step_types = batch.rows, (FIRST, MID, LAST)
    for field, is_valid, expected in (
        ("step_type", np.isin(rows.step_type, step_types), "0, 1 or 2"),
        ("next_step_type", np.isin(rows.next_step_type, step_types), "0, 1 or 2"),
        ("discount", (rows.discount >= 0) & (rows.discount <= 1), "a value in [0, 1]"),
    ):
        for index in np.flatnonzero(~is_valid)[:1]:
            row, value = batch.row_numbers[index], getattr(rows, field)[index]
            raise UserError(f"Row {row} of {file} has {field}={value}; expected {expected}.")


def _warn_of_unknown_categories(
    observations: Nest, spec: Nest, is_step: np.ndarray, file: Path
) -> None:
    """Warns of integer `observations` outside the bounds of `spec`, in the rows of `is_step`.

    It is no error, since an environment may report such values to `collect` too.
    """
    leaves = zip(tree.flatten_with_path(spec), tree.flatten(observations), strict=True)
    for (path, leaf_spec), values in leaves:
        if leaf_spec.dtype.kind in "iu" and array_spec.is_bounded(leaf_spec):
            field, values = spec_checks.format_field_name("observation", path), values[is_step]
            if error := spec_validator.find_spec_mismatch(
                leaf_spec, values, field, outer=values.shape[:1], bounds=True
            ):
                _LOG.warning("In %s, %s; a network cannot distinguish such values.", file, error)


def _recover_applied_actions(actions: Nest, spec: Nest, is_step: np.ndarray, file: Path) -> Nest:
    """Returns the actions that the environment received.

    `collect` and drivers log a policy's samples, which the environment received clipped to the
    bounds in the log's spec file. Those need not be this run's bounds. Actions that cannot be such
    samples are returned unchanged.
    """
    logged_spec = example_encoding_dataset.parse_encoded_spec_from_file(f"{file}.spec")
    has_distribution = any(
        {"dist_params", "log_probability"}.intersection(path)
        for path, _ in tree.flatten_with_path(logged_spec.policy_info)
    )
    has_samples = has_distribution or file.with_name(formats.METADATA_FILE_NAME).is_file()
    leaf_specs = tree.flatten(array_spec.as_array_spec(logged_spec.action))
    leaves = []
    for leaf_spec, values in zip(leaf_specs, tree.flatten(actions), strict=True):
        clipped = clipping.make_array_clipper(leaf_spec)(values)
        if not has_samples and clipping.is_bounded_continuous(leaf_spec) and is_step.any():
            value_range = np.subtract(leaf_spec.maximum, leaf_spec.minimum, dtype=np.float64)
            value_range = np.where(value_range < _UNBOUNDED_RANGE, value_range, 1.0)
            excess = np.abs(values - clipped)[is_step]
            is_outside = excess > _ROUNDING_TOLERANCE * value_range
            clipped_fraction = is_outside.mean(0).max()
            is_too_far = (excess > _MAX_SAMPLE_EXCESS * value_range).any()
            if is_too_far or clipped_fraction > _MAX_CLIPPED_FRACTION:
                clipped = values
            elif clipped_fraction:
                _LOG.warning(
                    "In %s, %.1f%% of an action's values are outside the bounds of its spec. They "
                    "are clipped, as a stochastic policy's samples are; check their unit.",
                    file,
                    100 * clipped_fraction,
                )
        leaves.append(clipped)
    return tree.unflatten_as(spec, leaves)


def _check_action_bounds(batch: LogBatch, spec: Nest, file: Path) -> None:
    """Raises a `UserError` if a continuous action exceeds a bound by more than rounding error."""
    is_step = batch.rows.step_type != LAST
    leaves = zip(tree.flatten_with_path(spec), tree.flatten(batch.rows.action), strict=True)
    for (path, leaf_spec), values in leaves:
        if not clipping.is_bounded_continuous(leaf_spec):
            continue
        values = values.reshape(len(is_step), -1)
        limits = (leaf_spec.minimum, leaf_spec.maximum)
        bounds = np.array([np.broadcast_to(x, leaf_spec.shape).ravel() for x in limits], np.float64)
        magnitude = np.maximum(np.abs(np.nan_to_num(bounds, posinf=0, neginf=0)), 1)
        tolerance = _ROUNDING_TOLERANCE * np.minimum(magnitude, bounds[1] - bounds[0])
        is_outside = (values < bounds[0] - tolerance[0]) | (values > bounds[1] + tolerance[1])
        is_outside &= is_step[:, None]
        for row, column in np.argwhere(is_outside)[:1]:
            raise UserError(
                f"Row {batch.row_numbers[row]} of {file} has {values[row, column]:g} in "
                f"{spec_checks.format_field_name('action', path)}, outside this run's bounds "
                f"[{bounds[0, column]:g}, {bounds[1, column]:g}]; "
                f"{np.count_nonzero(is_outside.any(1)):,} of {np.count_nonzero(is_step):,} "
                "actions are out of range. Log the actions that the environment received, in the "
                "units of its action space and after any clipping."
            )
