"""The collection loop for environments that are stepped through TensorFlow."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import clipping
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.tracing import make_tf_function
from tfa_ppo._numpy_inference.protocols import (
    ActionFunction,
    BlockObserver,
    Environment,
    Listener,
    Observer,
    Policy,
    find_rows_without_legal_action,
    has_capability,
)
from tfa_ppo._rollout.observer_dispatch import get_method_owner
from tfa_ppo._rollout.stop_conditions import Limits
from tfa_ppo._tf_agents_compat import tf_agents_bridge
from tfa_ppo.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer
from tfa_ppo.trajectories.time_step import StepType, TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory, from_transition


def run(
    env: Environment,
    action_fn: ActionFunction,
    time_step: TimeStep,
    state: ValueNest,
    limits: Limits,
    block_observers: Sequence[Observer],
    listener: Listener,
) -> tuple[TimeStep, ValueNest]:
    """Collects like `HostLoop.collect`, in one `tf.while_loop`.

    Args:
        env: A TensorFlow environment.
        action_fn: Maps a time step and a policy state to a `PolicyStep`.
        time_step: The first time step.
        state: The first policy state.
        limits: When to stop.
        block_observers: Each receives all `[B, T]` rows after the loop. Must be empty unless
            `limits.has_fixed_length`.
        listener: Called in the loop with each time step, policy step and next time step.

    Returns:
        The last time step and policy state.
    """
    start = (time_step, state)
    is_bandit = tf_agents_bridge.is_bandit(env)
    arrays: list[tf.TensorArray] = []
    if block_observers:
        # Trace one step outside the loop to get the structure of a row.
        row_fn = make_tf_function(
            lambda: from_transition(time_step, action_fn(time_step, state), time_step)
        )
        row_structure = row_fn.get_concrete_function().structured_outputs
        arrays = [
            tf.TensorArray(leaf.dtype, limits.batch_steps, element_shape=leaf.shape)
            for leaf in tf.nest.flatten(row_structure)
        ]
    bounds = [
        None if limit is None else _to_int32_limit(limit)
        for limit in (limits.steps, limits.episodes, limits.batch_steps)
    ]

    def should_continue(counts: Nest, *_: object) -> tf.Tensor:
        pairs = zip(counts, bounds, strict=True)
        return tf.reduce_all([count < bound for count, bound in pairs if bound is not None])

    def step(counts: Nest, loop_leaves: list[tf.Tensor], arrays: list[tf.TensorArray]) -> ValueNest:
        time_step, state = tf.nest.pack_sequence_as(start, loop_leaves)
        if is_bandit:
            first = tf.zeros_like(time_step.step_type) + StepType.FIRST
            time_step = time_step._replace(step_type=first)
        action = action_fn(time_step, state)
        if has_capability(env, "clips_actions"):
            next_time_step = env.step(action.action)
        else:
            next_time_step = env.step(clipping.clip_tensors(action.action, env.action_spec()))
        listener(time_step, action, next_time_step)
        steps, episodes, batch_steps = counts
        if block_observers:
            leaves = tf.nest.flatten(from_transition(time_step, action, next_time_step))
            arrays = [array.write(batch_steps, x) for array, x in zip(arrays, leaves, strict=True)]
        is_boundary = tf.cast(tf.equal(time_step.step_type, StepType.LAST), tf.int32)
        if limits.steps is not None:
            steps += tf.reduce_sum(1 - is_boundary)
        if limits.episodes is not None:
            episodes += tf.size(is_boundary) if is_bandit else tf.reduce_sum(is_boundary)
        leaves = zip(tf.nest.flatten((next_time_step, action.state)), loop_leaves, strict=True)
        loop_leaves = [tf.ensure_shape(new, old.shape) for new, old in leaves]
        return (steps, episodes, batch_steps + 1), loop_leaves, arrays

    loop_leaves = [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(start)]
    counts = (tf.constant(0),) * 3
    _, loop_leaves, arrays = tf.while_loop(
        should_continue, step, (counts, loop_leaves, arrays), parallel_iterations=1
    )
    if block_observers:
        leaves = [tf.experimental.numpy.swapaxes(array.stack(), 0, 1) for array in arrays]
        for observer in block_observers:
            observer(tf.nest.pack_sequence_as(row_structure, leaves))
    return tf.nest.map_structure(tf.stop_gradient, tf.nest.pack_sequence_as(start, loop_leaves))


def _to_int32_limit(limit: float | tf.Tensor) -> tf.Tensor:
    """Rounds `limit` up and clips it to int32; programs pass infinity or `sys.maxsize`."""
    count = tf.math.ceil(tf.cast(limit, tf.float64))
    return tf.cast(tf.minimum(count, tf.int32.max), tf.int32)


def create_input_assertions(policy: Policy, time_step: TimeStep) -> list[tf.Operation]:
    """Returns assertions that observations are finite and non-final steps have a legal action."""

    def assert_none(is_invalid: tf.Tensor, message: str, *values: tf.Tensor) -> tf.Operation:
        env_index = tf.argmax(tf.cast(is_invalid, tf.int32))
        text = tf.strings.format(message, [env_index, *(tf.gather(v, env_index) for v in values)])
        return tf.Assert(~tf.reduce_any(is_invalid), [text])

    assertions = []
    for path, leaf in tree.flatten_with_path(time_step.observation):
        if leaf.dtype.is_floating:
            rows = tf.reshape(leaf, [tf.shape(leaf)[0], -1])
            nonfinite_sums = tf.reduce_sum(
                tf.where(tf.math.is_finite(rows), tf.zeros_like(rows), rows), 1
            )
            name = "/".join(map(str, ("observation", *path)))
            message = "Environment {} gave {} in " + name
            assertions.append(
                assert_none(~tf.math.is_finite(nonfinite_sums), message, nonfinite_sums)
            )
    has_no_legal_action = find_rows_without_legal_action(policy, time_step)
    if has_no_legal_action is not None:
        message = "The action mask of environment {} allows no action on a live step"
        assertions.append(assert_none(has_no_legal_action, message))
    return assertions


def wrap_host_observers(observers: Sequence[Observer]) -> list[Observer]:
    """Returns `observers`, with the NumPy buffers and metrics wrapped as TensorFlow ops."""
    return [
        _wrap_as_op(observer) if _is_on_host(get_method_owner(observer)) else observer
        for observer in observers
    ]


def _is_on_host(owner: object) -> bool:
    """Returns whether `owner` is a buffer or metric that takes NumPy arrays, not tensors."""
    if isinstance(owner, tf.Module):
        return isinstance(owner, PyUniformReplayBuffer)
    return isinstance(owner, BlockObserver | tf.train.experimental.PythonState)


def _wrap_as_op(observer: Observer) -> Observer:
    """Returns an observer of tensors that passes NumPy copies to `observer` from a graph op."""

    def observe(rows: Trajectory) -> None:
        def run(*leaves: np.ndarray) -> None:
            observer(tf.nest.pack_sequence_as(rows, [np.array(leaf) for leaf in leaves]))

        tf.numpy_function(run, tf.nest.flatten(rows), [])

    return observe
