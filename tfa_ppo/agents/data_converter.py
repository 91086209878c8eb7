"""Validates the data of a `train` call, and converts it to the form that an agent needs.

Each converter takes a `Trajectory` or a `Transition`, drops the dict keys that the specs lack, and
raises if a shape or a dtype does not match.
"""

import dataclasses

import tensorflow as tf

from tfa_ppo._core.nests import Nest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.agents import _conversion
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories import trajectory
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory, Transition
from tfa_ppo.typing.types import Float

__all__ = ["AsHalfTransition", "AsNStepTransition", "AsTrajectory", "AsTransition", "DataContext"]


class DataContext:
    """The specs of an agent's data, as `trajectory_spec` and as `transition_spec`.

    Args:
        time_step_spec: A `TimeStep` of tensor specs.
        action_spec: A nest of tensor specs.
        info_spec: The spec of the policy's info.
        policy_state_spec: The spec of the policy state in a transition.
        use_half_transition: Whether a transition has a scalar instead of the next observation.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: SpecNest,
        info_spec: SpecNest,
        policy_state_spec: SpecNest = (),
        use_half_transition: bool = False,
    ) -> None:
        for leaf in tf.nest.flatten((time_step_spec, action_spec, info_spec)):
            if not isinstance(leaf, tf.TypeSpec):
                raise TypeError(f"DataContext got {leaf!r}; convert it with tensor_spec.from_spec.")
        self.time_step_spec, self.action_spec = time_step_spec, action_spec
        self.info_spec, self.policy_state_spec = info_spec, policy_state_spec
        step = next_time_step = TimeStep(*time_step_spec)
        if use_half_transition:
            next_time_step = step._replace(observation=tf.TensorSpec((), tf.float32, "observation"))
        self.transition_spec = Transition(
            step, PolicyStep(action_spec, policy_state_spec, info_spec), next_time_step
        )
        self.trajectory_spec = trajectory.from_transition(*self.transition_spec)


@dataclasses.dataclass(eq=False)
class AsTrajectory:
    """Converts experience to a `Trajectory`.

    Args:
        data_context: Provides the specs.
        sequence_length: The required size of the time axis, or None for any.
        num_outer_dims: 2 for `[B, T]` rows, or 1 for `[B]`.
    """

    data_context: _conversion.DataSpecs
    sequence_length: int | None = None
    num_outer_dims: int = 2

    def __call__(self, value: Nest) -> Trajectory:
        if _conversion.is_transition(value):
            value = trajectory.from_transition(*value)
        return _conversion.read_trajectory(
            value, self.data_context, self.num_outer_dims, self.sequence_length
        )


@dataclasses.dataclass(eq=False)
class AsTransition:
    """Converts `[B, T]` rows to a `[B, T - 1]` `Transition`.

    Args:
        data_context: Provides the specs.
        squeeze_time_dim: Whether `[B, 2]` rows are required, and converted to `[B]` transitions.
        prepend_t0_to_next_time_step: Whether the next observations start with the first
            observation, so that a recurrent network sees the whole sequence.
    """

    data_context: _conversion.DataSpecs
    squeeze_time_dim: bool = False
    prepend_t0_to_next_time_step: bool = False

    def __call__(self, value: Nest) -> Transition:
        squeeze = self.squeeze_time_dim
        if not _conversion.is_transition(value):
            rows = _conversion.read_trajectory(value, self.data_context, 2, 2 if squeeze else None)
            if rows.step_type.shape[1] == 1:
                raise UserError("The experience is 1 step long; sample with num_steps=2 or more.")
            value = trajectory.experience_to_transitions(rows, squeeze)
        else:
            value = _conversion.read_transition(value, self.data_context, 1 if squeeze else 2)
        if not self.prepend_t0_to_next_time_step:
            return value
        step, _, next_time_step = value
        observations = tf.nest.map_structure(
            lambda first, rest: tf.concat([first[:, :1], rest], 1),
            step.observation,
            next_time_step.observation,
        )
        return value._replace(next_time_step=next_time_step._replace(observation=observations))


@dataclasses.dataclass(eq=False)
class AsHalfTransition:
    """Converts each row to a transition whose next observation is a scalar zero.

    Args:
        data_context: Provides the specs.
        squeeze_time_dim: Whether `[B, 1]` rows are required, and converted to `[B]` transitions.
    """

    data_context: _conversion.DataSpecs
    squeeze_time_dim: bool = False

    def __call__(self, value: Nest) -> Transition:
        squeeze = self.squeeze_time_dim
        if _conversion.is_transition(value):
            return _conversion.read_transition(value, self.data_context, 1 if squeeze else 2)
        rows = _conversion.read_trajectory(value, self.data_context, 2, 1 if squeeze else None)
        if squeeze:
            rows = tf.nest.map_structure(lambda leaf: leaf[:, 0], rows)
        next_rows = rows._replace(observation=tf.zeros_like(rows.discount))
        return trajectory.to_transition(rows, next_rows)


@dataclasses.dataclass(eq=False)
class AsNStepTransition:
    """Reduces `[B, n + 1]` rows to `[B]` transitions; see `trajectory.to_n_step_transition`.

    Args:
        data_context: Provides the specs.
        gamma: The discount factor.
        n: The required number of steps, or None for any.
    """

    data_context: _conversion.DataSpecs
    gamma: Float
    n: int | None = None

    def __call__(self, value: Nest) -> Transition:
        if _conversion.is_transition(value):
            return _conversion.read_transition(value, self.data_context, 1)
        rows = _conversion.read_trajectory(
            value, self.data_context, 2, None if self.n is None else self.n + 1
        )
        return trajectory.to_n_step_transition(rows, self.gamma)
