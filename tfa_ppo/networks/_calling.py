"""Calls networks on `[B, T]` sequences, and casts their outputs to full precision."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow_probability.python.distributions import Distribution

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.distributions import _parameters
from tfa_ppo.networks._layers import NetworkLike, promote_to_float32
from tfa_ppo.networks.utils import BatchSquash


def call_network(
    network: NetworkLike,
    inputs: ValueNest,
    step_type: tf.Tensor | None,
    state: ValueNest,
    training: bool,
) -> tuple[Nest, Nest]:
    """Returns the network's output, in full precision, and its next state.

    A Keras 3 model rejects inputs of another rank than its first input, whereas Keras 2 only warns.
    So if a stateless network rejects `[B, T]` inputs, it is called again with `[B * T]`.

    Args:
      network: The network to call.
      inputs: A nest of `[B, ...]` or `[B, T, ...]` tensors.
      step_type: The `[B]` or `[B, T]` step types, or None.
      state: The network state; `()` for a stateless network.
      training: Passed to the network.
    """
    try:
        output, state = network(inputs, step_type=step_type, network_state=state, training=training)
    except ValueError as sequence_error:
        if step_type is None or len(step_type.shape) != 2 or tf.nest.flatten(state):
            raise
        squash = BatchSquash(2)
        try:
            flat_inputs, flat_step_type = tf.nest.map_structure(squash.flatten, (inputs, step_type))
            output, state = network(
                flat_inputs, step_type=flat_step_type, network_state=state, training=training
            )
        except ValueError:
            raise sequence_error from None
        output = map_outputs(squash.unflatten, output)
    return cast_to_full_precision(output), state


def map_outputs(
    function: Callable[[tf.Tensor], tf.Tensor], outputs: ValueNest, outer_rank: int = 1
) -> Nest:
    """Applies `function` to each tensor of `outputs`, and to each distribution's parameters.

    Args:
      function: Maps one tensor to another.
      outputs: A nest of tensors and distributions.
      outer_rank: The number of batch dimensions of each distribution.
    """

    def map_output(output: tf.Tensor | Distribution) -> tf.Tensor | Distribution:
        if isinstance(output, Distribution):
            return _parameters.map_parameters(function, output, outer_rank)
        return function(output)

    return tf.nest.map_structure(map_output, outputs)


def cast_to_full_precision(outputs: ValueNest) -> Nest:
    """Casts the half-precision outputs of mixed-precision layers, since losses need float32."""

    def upcast_output(output: tf.Tensor | Distribution) -> tf.Tensor | Distribution:
        parameters = output.parameters if isinstance(output, Distribution) else {}
        components = [output, *tf.nest.flatten(parameters)]
        if any(
            getattr(component, "dtype", None) in (tf.float16, tf.bfloat16)
            for component in components
        ):
            return map_outputs(promote_to_float32, output, outer_rank=0)
        return output

    return tf.nest.map_structure(upcast_output, outputs)
