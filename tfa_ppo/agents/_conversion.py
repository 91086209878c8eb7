"""Validates an agent's training data, which is a `Trajectory` or a `Transition`."""

from typing import Protocol

from tfa_ppo._core import spec_checks
from tfa_ppo._core.nests import Nest
from tfa_ppo._optimization import training_batch
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory, Transition


class DataSpecs(Protocol):
    """The specs of an agent's data as a trajectory and as a transition."""

    @property
    def trajectory_spec(self) -> Trajectory: ...
    @property
    def transition_spec(self) -> Transition: ...


def is_transition(value: object) -> bool:
    """Returns whether `value` is a `Transition`, of any package.

    Raises:
        TypeError: If it is neither a `Transition` nor a `Trajectory`.
    """
    fields = getattr(value, "_fields", None)
    if fields not in (Transition._fields, Trajectory._fields):
        raise TypeError(
            f"The experience is a {type(value).__name__}; pass a Trajectory or a Transition. A "
            "replay buffer's dataset yields (experience, info) pairs."
        )
    return fields == Transition._fields


def read_experience(value: Nest, context: DataSpecs) -> Trajectory | Transition:
    """Validates `value` and converts its leaves to tensors, keeping its type and outer shape."""
    if is_transition(value):
        return read_transition(value, context, _get_outer_rank(value.time_step))
    return read_trajectory(value, context, _get_outer_rank(value))


def read_trajectory(
    value: Nest, context: DataSpecs, outer_rank: int, length: int | None = None
) -> Trajectory:
    """Validates a trajectory and converts its leaves to tensors.

    Args:
        value: The trajectory.
        context: Provides the expected spec.
        outer_rank: 1 for `[B]` rows, or 2 for `[B, T]`.
        length: The required size of the time axis, or None for any.
    """
    outer_shape = spec_checks.get_static_shape(value.step_type) or ()
    expected_shape = (None, length)[:outer_rank]
    if not spec_checks.are_shapes_compatible(outer_shape, expected_shape):
        shape = ", ".join(["batch", str(length or "time")][:outer_rank])
        hint = f"; sample with a sample_batch_size and num_steps={length}" if length else ""
        raise UserError(f"The experience has shape {outer_shape}, and must have [{shape}]{hint}.")
    return training_batch.convert_to_tensors(
        context.trajectory_spec, Trajectory(*value), outer_shape, "experience"
    )


def read_transition(value: Nest, context: DataSpecs, outer_rank: int) -> Transition:
    """Validates a transition with `outer_rank` leading axes and converts it to tensors.

    Its policy state has only a batch axis, and is kept if `context` has a spec for it.
    """
    step, (action, state, info), next_time_step = value
    spec = context.transition_spec
    stateless = training_batch.convert_to_tensors(
        spec._replace(action_step=spec.action_step._replace(state=())),
        Transition(TimeStep(*step), PolicyStep(action, (), info), TimeStep(*next_time_step)),
        (None,) * outer_rank,
        "experience",
    )
    state = training_batch.convert_to_tensors(
        spec.action_step.state, state, (None,), "policy state"
    )
    return stateless._replace(action_step=stateless.action_step._replace(state=state))


def _get_outer_rank(steps: TimeStep | Trajectory) -> int:
    """Returns the static rank of `steps.step_type`, or 0 if it is unknown."""
    return len(spec_checks.get_static_shape(steps.step_type) or ())
