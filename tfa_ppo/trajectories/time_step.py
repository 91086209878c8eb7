"""What an environment returns at each step. On NumPy inputs nothing here imports TensorFlow."""

from typing import Any, NamedTuple

import numpy as np
import tree

from tfa_ppo._core import spec_checks, step_types
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories import _backend
from tfa_ppo.trajectories._backend import Numbers, Sizes

__all__ = [
    "StepType",
    "TimeStep",
    "restart",
    "termination",
    "time_step_spec",
    "transition",
    "truncation",
]


def _create_read_only_scalar(value: int) -> np.ndarray:
    array = np.asarray(value, np.int32)
    array.setflags(write=False)
    return array


class StepType:
    """The position of a step in its episode. `StepType(1)` is `StepType.MID`."""

    FIRST = _create_read_only_scalar(step_types.FIRST)
    MID = _create_read_only_scalar(step_types.MID)
    LAST = _create_read_only_scalar(step_types.LAST)

    def __new__(cls, value: Numbers) -> Any:
        for step_type in (cls.FIRST, cls.MID, cls.LAST):
            if value == step_type:
                return step_type
        raise UserError(f"No known conversion for `{value!r}` into a StepType; use 0, 1 or 2")


class TimeStep(NamedTuple):
    """An observation, with the reward and discount that came with it.

    An episode that terminates ends on LAST with discount 0. A truncated one ends on LAST
    with its discount kept, so that learners bootstrap from the final observation.
    """

    step_type: Any
    reward: Nest
    discount: Any
    observation: Nest

    def is_first(self) -> Any:
        return _backend.equal(self.step_type, StepType.FIRST)

    def is_mid(self) -> Any:
        return _backend.equal(self.step_type, StepType.MID)

    def is_last(self) -> Any:
        return _backend.equal(self.step_type, StepType.LAST)

    def __hash__(self) -> int:
        return hash(tuple(tree.flatten(self)))

    def __repr__(self) -> str:
        return _backend.format_namedtuple(self)


def restart(
    observation: ValueNest, batch_size: Numbers | None = None, reward_spec: SpecNest | None = None
) -> TimeStep:
    """Returns a FIRST step with reward 0 and discount 1.

    Args:
        observation: A nest of arrays or tensors.
        batch_size: The outer shape is `[batch_size]`, or `[]` if this is None.
        reward_spec: The spec of the zero reward. Defaults to a float32 scalar.
    """
    ops = _backend.get_ops(observation)
    outer_shape = [] if batch_size is None else [batch_size]
    if reward_spec is None:
        reward = ops.fill(outer_shape, 0, np.float32)
    else:
        reward = tree.map_structure(
            lambda spec: ops.fill(
                [*outer_shape, *spec.shape], 0, spec_checks.to_numpy_dtype(spec.dtype)
            ),
            reward_spec,
        )
    step_type = ops.fill(outer_shape, StepType.FIRST, np.int32)
    return TimeStep(step_type, reward, ops.fill(outer_shape, 1, np.float32), observation)


def transition(
    observation: ValueNest,
    reward: ValueNest,
    discount: Numbers = 1.0,
    outer_dims: Sizes | None = None,
) -> TimeStep:
    """Returns a MID step.

    Args:
        observation: A nest of arrays or tensors.
        reward: A reward, or a nest of rewards.
        discount: A scalar, or one discount for each row.
        outer_dims: The outer shape. Defaults to the first dimension of `reward`, so pass it if one
            step's reward is a vector.
    """
    return _create_time_step(StepType.MID, observation, reward, discount, outer_dims)


def termination(
    observation: ValueNest, reward: ValueNest, outer_dims: Sizes | None = None
) -> TimeStep:
    """Returns a LAST step with discount 0. The arguments are as in `transition`."""
    return _create_time_step(StepType.LAST, observation, reward, 0.0, outer_dims)


def truncation(
    observation: ValueNest,
    reward: ValueNest,
    discount: Numbers = 1.0,
    outer_dims: Sizes | None = None,
) -> TimeStep:
    """Returns a LAST step that keeps its discount. The arguments are as in `transition`."""
    return _create_time_step(StepType.LAST, observation, reward, discount, outer_dims)


def time_step_spec(
    observation_spec: SpecNest | None = None, reward_spec: SpecNest | None = None
) -> TimeStep:
    """Returns the spec of a time step.

    Args:
        observation_spec: A nest of array specs or of tensor specs. The result uses the same type.
        reward_spec: A nest of specs of that type. Defaults to a float32 scalar.
    """
    if observation_spec is None:
        return TimeStep((), (), (), ())
    default_specs = (
        array_spec.ArraySpec((), np.int32, "step_type"),
        array_spec.ArraySpec((), np.float32, "reward"),
        array_spec.BoundedArraySpec((), np.float32, 0.0, 1.0, "discount"),
    )
    is_array_flags = {array_spec.is_array_spec(spec) for spec in tree.flatten(observation_spec)}
    reward_specs = [] if reward_spec is None else tree.flatten(reward_spec)
    if len(is_array_flags | {array_spec.is_array_spec(spec) for spec in reward_specs}) > 1:
        raise TypeError(
            "Expected observation and reward specs to both be either tensor or array specs"
        )
    if is_array_flags == {False}:
        from tfa_ppo.specs import tensor_spec

        default_specs = tensor_spec.from_spec(default_specs)
    step_type, reward, discount = default_specs
    return TimeStep(
        step_type, reward if reward_spec is None else reward_spec, discount, observation_spec
    )


def _create_time_step(
    step_type: np.ndarray,
    observation: ValueNest,
    reward: ValueNest,
    discount: Numbers,
    outer_dims: Sizes | None,
) -> TimeStep:
    """Returns a time step of `step_type`, with a scalar `discount` broadcast to the batch.

    `outer_dims` defaults to the first dimension of `reward`. NaN in a NumPy reward or discount
    raises `UserError`.
    """
    ops = _backend.get_ops(observation)

    def convert(value: Numbers) -> Any:
        converted = ops.to_float(value)
        if isinstance(converted, np.ndarray) and np.count_nonzero(np.isnan(converted)):
            raise UserError(f"Received a time_step input that converted to a nan array: {value!r}")
        return converted

    if tree.is_nested(reward):
        reward = tree.map_structure(convert, reward)
        first_reward = tree.flatten(reward)[0]
    else:
        first_reward = reward = convert(reward)
    outer_shape = ops.shape(first_reward)[:1] if outer_dims is None else outer_dims
    discounts = convert(discount)
    if len(discounts.shape) == 0:
        discounts = ops.fill(outer_shape, discounts, discounts.dtype)
    return TimeStep(ops.fill(outer_shape, step_type, np.int32), reward, discounts, observation)
