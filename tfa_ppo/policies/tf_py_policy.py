"""Runs a Python policy where a TensorFlow one is expected."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.policies.py_policy import PyPolicy
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed
from tfa_ppo.utils import nest_utils

__all__ = ["TFPyPolicy", "map_tensor_spec_to_dtypes_list"]


def map_tensor_spec_to_dtypes_list(t_spec: SpecNest) -> list[tf.DType]:
    """Returns the dtype of each leaf of the spec nest `t_spec`."""
    return [spec.dtype for spec in tf.nest.flatten(t_spec)]


class TFPyPolicy(TFPolicy):
    """Calls `policy` on the host, from a graph too. It has no distribution and cannot be exported.

    Args:
        policy: The Python policy to wrap.
        py_policy_is_batched: Whether `policy` takes batches. If False, time steps must have a batch
            size of 1, and are unbatched for it.
        name: The module's name.
    """

    calls_user_code = True  # So eager drivers do not trace it.

    def __init__(
        self, policy: PyPolicy, py_policy_is_batched: bool = False, name: str | None = None
    ) -> None:
        if isinstance(policy, tf.Module) and not isinstance(policy, PyPolicy):
            raise TypeError(f"{type(policy).__name__} is not a PyPolicy; use it as it is.")
        super().__init__(
            policy.time_step_spec,
            policy.action_spec,
            policy.policy_state_spec,
            policy.info_spec,
            automatic_state_reset=False,
            name=name,
            seed=0,
        )
        self._py_policy = policy
        self._is_batched = py_policy_is_batched

    def _variables(self) -> list[tf.Variable]:
        return []

    def _get_initial_state(self, batch_size: int | tf.Tensor | None) -> ValueNest:
        def get_state(*size: np.ndarray) -> ValueNest:
            return self._py_policy.get_initial_state(int(size[0]) if size else None)

        size = [] if batch_size is None else [tf.convert_to_tensor(batch_size)]
        return _call_on_host(get_state, size, self.policy_state_spec)

    def _action(
        self, time_step: TimeStep, policy_state: Nest, seed: Seed | None = None
    ) -> PolicyStep:
        if seed is not None:
            raise NotImplementedError("TFPyPolicy takes no seed; seed the Python policy.")

        def compute_action(time_step: TimeStep, state: ValueNest) -> PolicyStep:
            if not self._is_batched:
                time_step = nest_utils.unbatch_nested_array(time_step)
            step = self._py_policy.action(time_step=time_step, policy_state=state)
            if self._is_batched:
                return step
            action, info = nest_utils.batch_nested_array((step.action, step.info))
            return PolicyStep(action, step.state, info)

        step = _call_on_host(compute_action, [time_step, policy_state], self.policy_step_spec)
        outer_shape = time_step.step_type.shape
        action, info = tf.nest.map_structure(
            lambda leaf, spec: tf.reshape(
                leaf, [*(size or -1 for size in outer_shape), *spec.shape]
            ),
            (step.action, step.info),
            (self.action_spec, self.info_spec),
        )
        # A `tf.while_loop` requires the state to keep its static shape.
        for next_leaf, previous_leaf in zip(
            *map(tf.nest.flatten, (step.state, policy_state)), strict=False
        ):
            next_leaf.set_shape(tf.convert_to_tensor(previous_leaf).shape)
        return PolicyStep(action, step.state, info)


def _call_on_host(
    function: Callable[..., ValueNest], arguments: list[Nest], spec: SpecNest
) -> Nest:
    """Calls the NumPy `function` on `arguments`, and returns a nest of tensors like `spec`."""
    dtypes = map_tensor_spec_to_dtypes_list(spec)

    def call_with_leaves(*leaves: np.ndarray) -> list[np.ndarray]:
        results = tf.nest.flatten(function(*tf.nest.pack_sequence_as(arguments, leaves)))
        if len(results) != len(dtypes):
            raise UserError(
                f"The Python policy returned {len(results)} arrays, but its specs have "
                f"{len(dtypes)}; declare its policy_state_spec and info_spec."
            )
        return [np.array(x, dtype.as_numpy_dtype) for x, dtype in zip(results, dtypes, strict=True)]

    leaves = tf.nest.flatten(arguments)
    if tf.executing_eagerly():
        results = [tf.constant(x) for x in call_with_leaves(*map(np.asarray, leaves))]
    else:
        results = (
            tf.nest.flatten(tf.numpy_function(call_with_leaves, leaves, dtypes)) if dtypes else []
        )
    return tf.nest.pack_sequence_as(spec, results)
