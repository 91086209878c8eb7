"""Runs a Keras 2 or Keras 3 recurrent cell over time, and resets its state between episodes."""

import itertools
from collections.abc import Callable

import keras
import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.utils import common, nest_utils


def promote_to_float32(tensor: tf.Tensor) -> tf.Tensor:
    """Casts a float16 or bfloat16 tensor to float32, and returns other tensors unchanged."""
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor


def get_state_spec(cell: keras.layers.Layer, dtype: tf.DType = tf.float32) -> SpecNest:
    """Returns the spec of the state of `cell`, with the structure of its `state_size`."""
    counter = itertools.count()

    def create_spec(size: Nest) -> Nest:
        if isinstance(size, list | tuple):
            specs = [create_spec(child) for child in size]
            return type(size)(*specs) if hasattr(size, "_fields") else specs
        return tf.TensorSpec(tf.TensorShape(size), dtype, f"network_state_{next(counter)}")

    if hasattr(cell, "cells"):
        return tuple(create_spec(inner.state_size) for inner in cell.cells)
    return create_spec(cell.state_size)


def create_zero_state(spec: SpecNest, batch_size: int | tf.Tensor | None) -> ValueNest:
    """Returns zeros for `spec`, with a batch dimension unless `batch_size` is None."""
    outer = [] if batch_size is None else [batch_size]
    return tf.nest.map_structure(lambda leaf: tf.zeros([*outer, *leaf.shape], leaf.dtype), spec)


def is_empty(state: ValueNest) -> bool:
    """Whether `state` is None or a nest without leaves."""
    return state is None or not tf.nest.flatten(state)


def has_time_axis(inputs: ValueNest) -> bool:
    """Returns whether a leaf of `inputs` has a rank above 2, as `[B, T, features]` does."""
    return any(len(leaf.shape) > 2 for leaf in tf.nest.flatten(inputs))


def unroll_cell(
    cell: keras.layers.Layer,
    inputs: ValueNest,
    state: ValueNest,
    reset_mask: tf.Tensor | None,
    training: bool,
    wrap_single_state: bool = True,
    **loop_options: int,
) -> tuple[tf.Tensor, ValueNest]:
    """Runs `cell` over the steps of `inputs`.

    Args:
      cell: A cell whose output is one tensor.
      inputs: `[B, features]` for one step, which builds no loop, or `[B, T, ...]`.
      state: `[B, ...]` from before the first step; empty for zeros.
      reset_mask: Booleans `[B]` or `[B, T]`. The state is zeroed before each step that has True.
      training: Passed to the cell.
      wrap_single_state: Whether a state of one tensor is passed to the cell as a list, as in Keras.
      **loop_options: Passed to `tf.while_loop`.

    Returns:
      The outputs, `[B, units]` or `[B, T, units]`, and the state after the last step.
    """
    spec, inputs = get_state_spec(cell), tf.nest.map_structure(promote_to_float32, inputs)
    if is_empty(state):
        state = create_zero_state(spec, tf.shape(tf.nest.flatten(inputs)[0])[0])
    flat_state = [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(state)]
    if len(flat_state) != len(tf.nest.flatten(spec)):
        raise UserError(f"The network state has {len(flat_state)} arrays; it must match {spec}.")

    def run_step(
        step_inputs: ValueNest, should_reset: tf.Tensor | None, flat_state: list[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        if should_reset is not None:
            flat_state = nest_utils.where(
                should_reset, [tf.zeros((), leaf.dtype) for leaf in flat_state], flat_state
            )
        as_list = wrap_single_state and not tf.nest.is_nested(spec)
        cell_state = flat_state if as_list else tf.nest.pack_sequence_as(spec, flat_state)
        output, next_state = cell(step_inputs, cell_state, training=training)
        if tf.nest.is_nested(output):
            raise UserError(f"The cell {cell.name} outputs a nest; concatenate it into one tensor.")
        return promote_to_float32(output), [*map(promote_to_float32, tf.nest.flatten(next_state))]

    if not has_time_axis(inputs):
        outputs, flat_state = run_step(inputs, reset_mask, flat_state)
    else:
        if not cell.built:  # Weights cannot be created inside a graph loop.
            run_step(
                tf.nest.map_structure(lambda step_inputs: step_inputs[:, 0], inputs),
                None,
                flat_state,
            )
        outputs, flat_state = _scan_time_steps(
            run_step, inputs, reset_mask, flat_state, loop_options
        )
    return outputs, tf.nest.pack_sequence_as(state, flat_state)


def _scan_time_steps(
    run_step: Callable[..., tuple[tf.Tensor, list[tf.Tensor]]],
    inputs: ValueNest,
    reset_mask: tf.Tensor | None,
    flat_state: list[tf.Tensor],
    loop_options: dict[str, int],
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Calls `run_step` for each time step in a `tf.while_loop`.

    Returns:
      The stacked `[B, T, ...]` outputs, and the flattened final state.
    """
    first_input = tf.nest.flatten(inputs)[0]
    length = first_input.shape[1] or tf.shape(first_input)[1]
    # Reading a TensorArray has a cheap gradient; slicing a tensor would pad to full size each step.
    input_arrays = tf.nest.map_structure(
        lambda x: tf.TensorArray(x.dtype, length).unstack(common.transpose_batch_time(x)), inputs
    )
    output_shapes = []

    def run_loop_body(
        t: tf.Tensor, outputs: tf.TensorArray, flat_state: list[tf.Tensor]
    ) -> ValueNest:
        should_reset = None if reset_mask is None else tf.gather(reset_mask, t, axis=1)
        x = tf.nest.map_structure(lambda array: array.read(t), input_arrays)
        output, next_flat_state = run_step(x, should_reset, flat_state)
        output_shapes.append(output.shape)
        next_flat_state = [
            tf.ensure_shape(updated, previous.shape)
            for updated, previous in zip(next_flat_state, flat_state, strict=True)
        ]
        return t + 1, outputs.write(t, output), next_flat_state

    _, outputs, flat_state = tf.while_loop(
        lambda t, *_: t < length,
        run_loop_body,
        (0, tf.TensorArray(flat_state[0].dtype, length), flat_state),
        maximum_iterations=length,  # XLA needs this bound to differentiate the loop.
        **loop_options,
    )
    inner_shape = output_shapes[0][1:]
    stacked = tf.transpose(outputs.stack(), [1, 0, *range(2, 2 + inner_shape.rank)])
    return tf.ensure_shape(stacked, first_input.shape[:2].concatenate(inner_shape)), flat_state
