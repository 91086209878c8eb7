"""Converts steps and policies between tensors and NumPy arrays."""

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import Nest, map_leaves
from tfa_ppo._numpy_inference.protocols import ActionFunction, Environment, Listener
from tfa_ppo.environments.tf_py_environment import TFPyEnvironment
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep


def is_tensor_spec(time_step_spec: TimeStep) -> bool:
    """Returns whether `time_step_spec` describes tensors rather than NumPy arrays."""
    return isinstance(time_step_spec.step_type, tf.TensorSpec)


def unwrap_python_environment(env: Environment) -> Environment | None:
    """Returns the Python environment inside a `TFPyEnvironment`, or None for any other `env`.

    The result is also None for a wrapper or a subclass that overrides `step` or `_step`, so that
    its code is never bypassed.
    """
    if not isinstance(env, TFPyEnvironment):
        return None
    has_default_step = (
        type(env).step is TFPyEnvironment.step and type(env)._step is TFPyEnvironment._step
    )
    return env.pyenv if has_default_step else None


def wrap_for_arrays(action_fn: ActionFunction) -> ActionFunction:
    """Wraps `action_fn`, which works on tensors, to take and return NumPy arrays."""
    return lambda time_step, state: as_arrays(action_fn(*as_tensors((time_step, state))))


def wrap_listener(listener: Listener) -> Listener:
    """Returns a listener that converts NumPy arguments to tensors for `listener`.

    It reuses each `next_time_step` as the next call's `time_step`, so create one for each run.
    """
    previous_time_step: TimeStep | None = None

    def call_with_tensors(
        time_step: TimeStep, action: PolicyStep, next_time_step: TimeStep
    ) -> None:
        nonlocal previous_time_step
        # Each step starts from the `next_time_step` of the one before, which is already converted.
        tensors = as_tensors(time_step) if previous_time_step is None else previous_time_step
        previous_time_step = next_tensors = as_tensors(next_time_step)
        listener(tensors, as_tensors(action), next_tensors)

    return call_with_tensors


def as_tensors(nest: object) -> Nest:
    return map_leaves(tf.constant, nest)


def as_arrays(nest: object) -> Nest:
    return tf.nest.map_structure(np.asarray, nest)
