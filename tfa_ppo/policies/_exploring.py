"""The base class and utilities of the policies that add exploration to a wrapped policy."""

import copy
import numbers
from typing import Self

import tensorflow as tf

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import ValueNest
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.typing.types import FloatOrReturningFloat


class ExploringPolicy(TFPolicy):
    """A wrapper that shares the specs, state and variables of the policy it wraps.

    Args:
        policy: The policy to wrap.
        exploration_parameter: The epsilon, temperature or noise scale. If it is callable, eager
            drivers do not trace the policy.
        clip: Whether `action` clips to the bounds of the action spec.
        name: The module's name.
    """

    def __init__(
        self,
        policy: TFPolicy,
        exploration_parameter: FloatOrReturningFloat | None,
        clip: bool,
        name: str | None,
    ) -> None:
        super().__init__(
            policy.time_step_spec,
            policy.action_spec,
            policy.policy_state_spec,
            policy.info_spec,
            clip=clip,
            emit_log_probability=policy.emit_log_probability,
            automatic_state_reset=False,  # The wrapped policy resets it.
            observation_and_action_constraint_splitter=getattr(
                policy, "observation_and_action_constraint_splitter", None
            ),
            name=name,
        )
        self._wrapped_policy = policy
        # A function may read Python state, so eager drivers call it at each step, untraced.
        self.calls_user_code = callable(exploration_parameter)

    @property
    def wrapped_policy(self) -> TFPolicy:
        return self._wrapped_policy

    def _variables(self) -> list[tf.Variable]:
        return self._wrapped_policy.variables()

    def _get_initial_state(self, batch_size: int | tf.Tensor | None) -> ValueNest:
        return self._wrapped_policy.get_initial_state(batch_size)


class MutableHyperparameter:
    """A number, variable or function that a program may reassign, as in `policy._epsilon = 0.05`.

    Drivers cache their trace of a policy, so a number is passed to it through a variable.
    Checkpoints omit that variable: the number is a setting of the program, not policy state.
    """

    def __init__(self, name: str) -> None:
        self.value: FloatOrReturningFloat | None = None
        self._is_number = False
        with tf.init_scope():
            self._variable = tf.Variable(0.0, trainable=False, name=name)

    def update(self, value: FloatOrReturningFloat | None) -> Self:
        """Sets `value`. Returns `self` if traces see it, or else a copy to invalidate them."""
        is_tensor = isinstance(value, tf.Tensor) and value.shape == ()
        is_number = tf.executing_eagerly() and (is_tensor or isinstance(value, numbers.Real))
        result = self if is_number and self._is_number else copy.copy(self)
        result.value, result._is_number = value, is_number
        if is_number:
            self._variable.assign(tf.cast(value, tf.float32))
        return result

    def read(self) -> tf.Tensor:
        """Returns the current value as a float32 tensor."""
        # A SavedModel rejects untracked variables.
        if self._is_number and not private_api.in_save_context():
            return self._variable.read_value()
        return tf.cast(self.value() if callable(self.value) else self.value, tf.float32)


def validate_float_actions(policy: TFPolicy, noise_name: str) -> None:
    """Raises unless all actions of `policy` are floats. `noise_name` starts the message."""
    if not all(spec.dtype.is_floating for spec in tf.nest.flatten(policy.action_spec)):
        raise NotImplementedError(f"{noise_name} needs float actions, not {policy.action_spec}.")
