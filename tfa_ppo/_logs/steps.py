"""Converts a stream of logged steps to `Trajectory` rows with boundary rows."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tree

from tfa_ppo._core.nests import Nest
from tfa_ppo._core.step_types import FIRST, LAST, MID
from tfa_ppo._logs.batches import LogBatch, concatenate_rows, select_rows
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.trajectory import Trajectory


class Steps(NamedTuple):
    """`[N]` steps in order. A step without any action holds its episode's final observation.

    Attributes:
        row_number: Where the log has the step.
        episode: A number that differs from the previous step's if the episode does.
        observation: Arrays of the observation spec.
        action: Arrays of the action spec.
        has_action: Booleans for each leaf of `action`.
        reward: The reward that followed the action.
        discount: The discount that followed the action, unless the episode terminated.
        is_terminated: Whether the episode terminated with this step.
        is_truncated: Whether it ended otherwise with this step.
        next_observation: Like `observation`, or `()` if the log has none.
        has_next_observation: Whether `next_observation` has a value.
    """

    row_number: np.ndarray
    episode: np.ndarray
    observation: Nest
    action: Nest
    has_action: Nest
    reward: np.ndarray
    discount: np.ndarray
    is_terminated: np.ndarray
    is_truncated: np.ndarray
    next_observation: Nest
    has_next_observation: np.ndarray


def convert_steps(
    chunks: Iterable[Steps], spec: Trajectory, has_rewards: bool, path: Path
) -> Iterator[LogBatch]:
    """Yields the rows of the steps in `chunks`.

    Args:
        chunks: The consecutive steps of one log.
        spec: The array specs of a row.
        has_rewards: Whether the log has rewards.
        path: The log, which error messages name.
    """
    pending, starts_episode = None, True
    for chunk in chunks:
        steps = chunk if pending is None else concatenate_rows([pending, chunk])
        is_final = _find_final_observations(steps, path)
        # The step types of the last decision depend on the next chunk.
        count = int(np.flatnonzero(~is_final)[-1])
        pending = select_rows(steps, slice(count, None))
        if count:
            batch = _create_batch(steps, is_final, count, starts_episode, spec, has_rewards)
            starts_episode = batch.rows.next_step_type[-1] != MID
            yield batch
    if pending is None:
        raise UserError(f"{path} has no rows of data.")
    is_final = _find_final_observations(pending, path)
    yield _create_batch(pending, is_final, len(is_final), starts_episode, spec, has_rewards)


def _find_final_observations(steps: Steps, path: Path) -> np.ndarray:
    """Returns whether each step has no action, and raises unless those end their episodes."""
    is_final = ~np.any(tree.flatten(steps.has_action), axis=0)
    continues = steps.episode[1:] == steps.episode[:-1]
    has_flag = steps.is_terminated | steps.is_truncated
    follows_decision = np.append(False, continues & ~is_final[:-1])
    ends_episode = has_flag | np.append(~continues, True) | np.append(False, has_flag[:-1])
    for number in steps.row_number[is_final & ~(follows_decision & ends_episode)][:1]:
        raise UserError(
            f"Row {number} of {path} has no action, which only the final observation of an episode "
            "may lack. If an empty cell is a choice, such as 0, map the action to "
            '{"labels": {"": 0}}.'
        )
    return is_final


def _create_batch(
    steps: Steps,
    is_final: np.ndarray,
    count: int,
    starts_episode: bool,
    spec: Trajectory,
    has_rewards: bool,
) -> LogBatch:
    """Returns the rows of the first `count` steps. Any later step only shows what follows them."""
    precedes_final = np.append(is_final[1:], False)
    is_terminated = steps.is_terminated | (precedes_final & np.roll(steps.is_terminated, -1))
    ends_episode = np.append(steps.episode[1:] != steps.episode[:-1], True)
    ends_episode |= precedes_final | is_terminated | steps.is_truncated
    # Nothing bootstraps from a terminal observation, so the previous one can stand in for it.
    has_boundary = ends_episode & (precedes_final | is_terminated | steps.has_next_observation)
    decisions = np.flatnonzero(~is_final[:count])
    indices = np.repeat(decisions, 1 + has_boundary[decisions])
    is_boundary = np.append(False, indices[1:] == indices[:-1])
    observation_indices = indices + (is_boundary & precedes_final[indices])
    observation = select_rows(steps.observation, observation_indices)
    uses_next = is_boundary & (steps.has_next_observation & ~precedes_final)[indices]
    if uses_next.any():
        leaves = zip(tree.flatten(observation), tree.flatten(steps.next_observation), strict=True)
        for leaf, next_leaf in leaves:
            leaf[uses_next] = next_leaf[indices[uses_next]]
    is_first = np.append(starts_episode, ends_episode[indices[:-1]])
    step_type = np.where(is_boundary, LAST, np.where(is_first, FIRST, MID))
    next_step_type = np.where(is_boundary, FIRST, np.where(ends_episode[indices], LAST, MID))
    discount = np.where(is_boundary, 1, np.where(is_terminated, 0, steps.discount)[indices])
    rows = Trajectory(
        step_type=step_type.astype(spec.step_type.dtype),
        observation=observation,
        action=select_rows(steps.action, indices),
        policy_info=(),
        next_step_type=next_step_type.astype(spec.next_step_type.dtype),
        reward=np.where(is_boundary, 0, steps.reward[indices]).astype(spec.reward.dtype),
        discount=discount.astype(spec.discount.dtype),
    )
    has_action = tree.map_structure(lambda leaf: leaf[indices] & ~is_boundary, steps.has_action)
    return LogBatch(rows, has_action, has_rewards, steps.row_number[observation_indices])
