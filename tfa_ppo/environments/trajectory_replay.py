"""Runs a policy on the time steps of stored trajectories."""

from typing import Any

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory
from tfa_ppo.utils import common, nest_utils

__all__ = ["TrajectoryReplay"]


class TrajectoryReplay:
    """Computes the actions of a policy at each step of a batch of trajectories.

    Args:
        policy: A `TFPolicy`.
        time_major: Whether trajectories are `[T, B]` instead of `[B, T]`.
    """

    def __init__(self, policy: Any, time_major: bool = False) -> None:
        self._policy, self._time_major = policy, time_major

    def run(
        self, trajectory: Trajectory, policy_state: ValueNest = None
    ) -> tuple[Nest, Nest, Nest]:
        """Runs the policy over `trajectory`, from `policy_state` or else its initial state.

        Returns:
            The actions and the infos, with the outer dimensions of `trajectory`, and the final
            policy state.
        """
        policy = self._policy
        rank = nest_utils.get_outer_rank(trajectory.step_type, policy.time_step_spec.step_type)
        if rank != 2:
            raise UserError(f"Expected two outer dimensions, batch and time, but got {rank}.")
        steps = _to_time_steps(self._transpose_if_batch_major(trajectory))
        length, batch_size = tf.unstack(tf.shape(steps.step_type))
        if policy_state is None:
            policy_state = policy.get_initial_state(batch_size)

        def run_step(
            time: tf.Tensor, state: ValueNest, outputs: ValueNest
        ) -> tuple[tf.Tensor, ValueNest, ValueNest]:
            step = policy.action(tf.nest.map_structure(lambda x: x[time], steps), state)
            updated_outputs = tf.nest.map_structure(
                lambda array, value: array.write(time, value), outputs, (step.action, step.info)
            )
            return time + 1, step.state, updated_outputs

        specs = policy.action_spec, policy.info_spec
        empty_outputs = tf.nest.map_structure(
            lambda spec: tf.TensorArray(spec.dtype, length), specs
        )
        first_loop_vars = run_step(
            tf.constant(0), policy_state, empty_outputs
        )  # Variables cannot be made in the loop.
        _, state, outputs = tf.while_loop(lambda time, *_: time < length, run_step, first_loop_vars)
        actions, infos = self._transpose_if_batch_major(
            tf.nest.map_structure(lambda array: array.stack(), outputs)
        )
        return tf.nest.map_structure(tf.stop_gradient, (actions, infos, state))

    def _transpose_if_batch_major(self, nest: ValueNest) -> Any:
        """Swaps the batch and time axes of `nest`, unless `time_major` is set."""
        transpose = tf.convert_to_tensor if self._time_major else common.transpose_batch_time
        return tf.nest.map_structure(transpose, nest)


def _to_time_steps(trajectory: Trajectory) -> TimeStep:
    """Converts `[T, B]` trajectories to time steps.

    A step's reward and discount are in the previous row. The first step gets 0 and 1.
    """
    reward = tf.nest.map_structure(
        lambda x: tf.concat([tf.zeros_like(x[:1]), x[:-1]], 0), trajectory.reward
    )
    discount = tf.concat([tf.ones_like(trajectory.discount[:1]), trajectory.discount[:-1]], 0)
    return TimeStep(trajectory.step_type, reward, discount, trajectory.observation)
