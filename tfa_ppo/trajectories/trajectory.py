"""The rows that buffers store. On NumPy inputs nothing here imports TensorFlow."""

from typing import Any, NamedTuple

import numpy as np
import tree

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories import _backend
from tfa_ppo.trajectories._backend import Numbers, Tensor
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import StepType, TimeStep

__all__ = [
    "Trajectory",
    "Transition",
    "boundary",
    "experience_to_transitions",
    "first",
    "from_episode",
    "from_transition",
    "last",
    "mid",
    "single_step",
    "to_n_step_transition",
    "to_transition",
    "to_transition_spec",
]


class Trajectory(NamedTuple):
    """An observation, the action taken on it, and the reward and discount that followed.

    After each episode comes one boundary row, from LAST to FIRST. It holds the true final
    observation; its action and reward are placeholders.
    """

    step_type: Any
    observation: Nest
    action: Nest
    policy_info: Nest
    next_step_type: Any
    reward: Nest
    discount: Any

    def is_first(self) -> Any:
        return _backend.equal(self.step_type, StepType.FIRST)

    def is_mid(self) -> Any:
        """Whether both `step_type` and `next_step_type` are MID."""
        return _backend.equal(self.step_type, StepType.MID) & _backend.equal(
            self.next_step_type, StepType.MID
        )

    def is_last(self) -> Any:
        """Whether this row's action ended the episode."""
        return _backend.equal(self.next_step_type, StepType.LAST)

    def is_boundary(self) -> Any:
        """Whether this row lies between two episodes."""
        return _backend.equal(self.step_type, StepType.LAST)

    def replace(self, **kwargs: ValueNest) -> "Trajectory":
        return self._replace(**kwargs)

    def __repr__(self) -> str:
        return _backend.format_namedtuple(self)


class Transition(NamedTuple):
    """A time step, the policy step for it, and the next time step."""

    time_step: TimeStep
    action_step: PolicyStep
    next_time_step: TimeStep

    def replace(self, **kwargs: Nest) -> "Transition":
        return self._replace(**kwargs)

    def __repr__(self) -> str:
        return _backend.format_namedtuple(self)


def first(
    observation: ValueNest,
    action: ValueNest,
    policy_info: ValueNest,
    reward: ValueNest,
    discount: Numbers,
) -> Trajectory:
    """Returns rows from FIRST to MID.

    Args:
        observation: A nest of arrays or tensors.
        action: A nest of arrays or tensors.
        policy_info: The policy's side information.
        reward: A reward, or a nest of rewards.
        discount: The discount. Its shape is the outer shape of the rows.
    """
    return _create_rows(
        StepType.FIRST, StepType.MID, observation, action, policy_info, reward, discount
    )


def mid(
    observation: ValueNest,
    action: ValueNest,
    policy_info: ValueNest,
    reward: ValueNest,
    discount: Numbers,
) -> Trajectory:
    """Returns rows from MID to MID. The arguments are as in `first`."""
    return _create_rows(
        StepType.MID, StepType.MID, observation, action, policy_info, reward, discount
    )


def last(
    observation: ValueNest,
    action: ValueNest,
    policy_info: ValueNest,
    reward: ValueNest,
    discount: Numbers,
) -> Trajectory:
    """Returns rows from MID to LAST. The arguments are as in `first`."""
    return _create_rows(
        StepType.MID, StepType.LAST, observation, action, policy_info, reward, discount
    )


def single_step(
    observation: ValueNest,
    action: ValueNest,
    policy_info: ValueNest,
    reward: ValueNest,
    discount: Numbers,
) -> Trajectory:
    """Returns rows from FIRST to LAST: episodes of one step. The arguments are as in `first`."""
    return _create_rows(
        StepType.FIRST, StepType.LAST, observation, action, policy_info, reward, discount
    )


def boundary(
    observation: ValueNest,
    action: ValueNest,
    policy_info: ValueNest,
    reward: ValueNest,
    discount: Numbers,
) -> Trajectory:
    """Returns rows from LAST to FIRST. The arguments are as in `first`."""
    return _create_rows(
        StepType.LAST, StepType.FIRST, observation, action, policy_info, reward, discount
    )


def from_episode(
    observation: ValueNest,
    action: ValueNest,
    policy_info: ValueNest,
    reward: ValueNest,
    discount: Numbers | None = None,
) -> Trajectory:
    """Returns the `[T, ...]` rows of one whole episode, from FIRST to LAST.

    Args:
        observation: A nest of `[T, ...]` arrays or tensors.
        action: A nest of `[T, ...]` arrays or tensors.
        policy_info: The policy's side information for each step.
        reward: A `[T, ...]` reward, or a nest of them.
        discount: `[T]` discounts. Defaults to ones.
    """
    fields = (observation, action, policy_info, reward)
    ops = _backend.get_ops(fields, discount)
    leaves = tree.flatten(fields if discount is None else (fields, discount))
    sizes = [ops.shape(leaf)[0] for leaf in leaves if hasattr(leaf, "shape")]
    static_sizes = {size for size in sizes if isinstance(size, int)}
    if len(static_sizes) > 1:
        raise UserError(
            f"the fields of an episode must have one length, got {sorted(static_sizes)}"
        )
    length = static_sizes.pop() if static_sizes else sizes[0]
    mid_step_types = ops.fill([length - 1], StepType.MID, np.int32)
    return Trajectory(
        step_type=ops.concat([ops.fill([1], StepType.FIRST, np.int32), mid_step_types], 0),
        observation=observation,
        action=action,
        policy_info=policy_info,
        next_step_type=ops.concat([mid_step_types, ops.fill([1], StepType.LAST, np.int32)], 0),
        reward=reward,
        discount=ops.fill([length], 1, np.float32) if discount is None else discount,
    )


def from_transition(
    time_step: TimeStep, action_step: PolicyStep, next_time_step: TimeStep
) -> Trajectory:
    """Returns the row for one step of an environment. It works on specs too."""
    return Trajectory(
        time_step.step_type,
        time_step.observation,
        action_step.action,
        action_step.info,
        next_time_step.step_type,
        next_time_step.reward,
        next_time_step.discount,
    )


def to_transition(trajectory: Trajectory, next_trajectory: Trajectory | None = None) -> Transition:
    """Pairs each row with the next: `[B, T, ...]` rows give `[B, T - 1, ...]` transitions.

    With `next_trajectory`, the two are paired as they are. Rows do not hold the reward and
    discount of the first time step, so those are zeros.
    """
    if next_trajectory is None:
        _check_batch_and_time_dims(trajectory)
        next_trajectory = _slice_time(trajectory, slice(1, None))
        trajectory = _slice_time(trajectory, slice(None, -1))
    return Transition(
        _create_first_time_step(trajectory, 0),
        PolicyStep(trajectory.action, (), trajectory.policy_info),
        TimeStep(
            trajectory.next_step_type,
            trajectory.reward,
            trajectory.discount,
            next_trajectory.observation,
        ),
    )


def to_n_step_transition(trajectory: Trajectory, gamma: Numbers) -> Transition:
    """Reduces `[B, N + 1, ...]` rows into one `[B, ...]` transition of up to N steps.

    A window stops at the end of its first episode, so after k steps the reward is
    `sum(gamma**t * d[0] * ... * d[t - 1] * r[t] for t < k)`, the discount is
    `gamma**(k - 1) * d[0] * ... * d[k - 1]` and the observation is that of row k. The learner
    supplies the last factor of gamma. The first time step's reward and discount are NaN.
    """
    _check_batch_and_time_dims(trajectory)
    length = trajectory.discount.shape[1]
    if length is None or length < 2:
        raise UserError(f"Trajectory frame count must be at least 2 and static, but saw {length}")
    ops = _backend.get_ops(trajectory)

    def get_next_time_step(time_index: int) -> TimeStep:
        row = _slice_time(trajectory, time_index)
        observation = _slice_time(trajectory.observation, time_index + 1)
        return TimeStep(row.next_step_type, row.reward, row.discount, observation)

    def expand_like(per_row: np.ndarray | Tensor, like: np.ndarray | Tensor) -> Any:
        return per_row[(..., *[None] * (len(like.shape) - 1))]

    def accumulate_step(accumulated: TimeStep, step: TimeStep) -> TimeStep:
        factor = gamma * accumulated.discount
        reward = tree.map_structure(
            lambda total, new: total + expand_like(factor, new) * new,
            accumulated.reward,
            step.reward,
        )
        extended = step._replace(reward=reward, discount=factor * step.discount)
        has_ended = ~accumulated.is_mid()
        return tree.map_structure(
            lambda old, new: ops.where(expand_like(has_ended, old), old, new), accumulated, extended
        )

    accumulated = get_next_time_step(0)
    for time_index in range(1, length - 1):
        accumulated = accumulate_step(accumulated, get_next_time_step(time_index))
    start = _slice_time(trajectory, 0)
    return Transition(
        _create_first_time_step(start, np.nan),
        PolicyStep(start.action, (), start.policy_info),
        accumulated,
    )


def to_transition_spec(trajectory_spec: Trajectory) -> Transition:
    """Returns the spec of the transitions that rows of `trajectory_spec` make."""
    spec = trajectory_spec
    step = TimeStep(spec.step_type, spec.reward, spec.discount, spec.observation)
    return Transition(step, PolicyStep(spec.action, (), spec.policy_info), step)


def experience_to_transitions(experience: Trajectory, squeeze_time_dim: bool) -> Transition:
    """As `to_transition`; `squeeze_time_dim` makes `[B, 2, ...]` rows `[B, ...]` transitions."""
    transitions = to_transition(experience)
    if not squeeze_time_dim:
        return transitions
    length = experience.discount.shape[1]
    if length not in (2, None):
        raise UserError(f"squeeze_time_dim needs windows of 2 steps, got {length}")
    return _slice_time(transitions, 0)


def _create_rows(
    step_type: np.ndarray,
    next_step_type: np.ndarray,
    observation: ValueNest,
    action: ValueNest,
    policy_info: ValueNest,
    reward: ValueNest,
    discount: Numbers,
) -> Trajectory:
    """Returns a `Trajectory` whose two step types are broadcast to the shape of `discount`."""
    ops = _backend.get_ops(observation, action, policy_info, reward, discount)
    discount = ops.to_float(discount)
    outer_shape = ops.shape(discount)
    return Trajectory(
        ops.fill(outer_shape, step_type, np.int32),
        observation,
        action,
        policy_info,
        ops.fill(outer_shape, next_step_type, np.int32),
        tree.map_structure(ops.to_float, reward),
        discount,
    )


def _slice_time[Values](nest: Values, time_index: int | slice) -> Values:
    """Returns `leaf[:, time_index]` of every leaf of `nest`."""
    return tree.map_structure(lambda leaf: _backend.slice_time(leaf, time_index), nest)


def _create_first_time_step(rows: Trajectory, fill_value: float) -> TimeStep:
    """Returns the time step at which `rows` start, with `fill_value` as reward and discount."""
    ops = _backend.get_ops(rows)
    reward, discount = tree.map_structure(
        lambda leaf: ops.fill(ops.shape(leaf), fill_value, leaf.dtype), (rows.reward, rows.discount)
    )
    return TimeStep(rows.step_type, reward, discount, rows.observation)


def _check_batch_and_time_dims(trajectory: Trajectory) -> None:
    shape = tuple(trajectory.discount.shape)
    if len(shape) != 2:
        raise UserError(f"expected rows with two outer dimensions [B, T], got discount {shape}")
