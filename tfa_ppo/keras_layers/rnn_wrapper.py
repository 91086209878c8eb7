"""A uniform interface for passing state to and from Keras' recurrent layers."""

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.keras_layers import _recurrence
from tfa_ppo.keras_layers._wrapper import Wrapper

__all__ = ["RNNWrapper"]


@tf.keras.utils.register_keras_serializable("tfa_ppo")
class RNNWrapper(Wrapper):
    """Makes an `RNN`, `LSTM` or `GRU` return `(outputs, state)`, for a sequence or one step."""

    _wrapped_argument_name = "layer"

    def __init__(self, layer: tf.keras.layers.RNN, **kwargs: object) -> None:
        if not (hasattr(layer, "cell") and hasattr(layer, "return_state")):
            raise TypeError(f"{type(layer).__name__} is not a Keras RNN; pass an RNN, LSTM or GRU.")
        for option in ("return_state", "return_sequences"):
            if not getattr(layer, option):
                raise NotImplementedError(f"Got a layer with {option}==False; set it to True.")
        super().__init__(layer, **{"dtype": layer.dtype, **kwargs})

    @property
    def wrapped_layer(self) -> tf.keras.layers.RNN:
        return self.inner

    @property
    def cell(self) -> tf.keras.layers.Layer:
        return self.inner.cell

    @property
    def state_size(self) -> Nest:
        return self.cell.state_size

    @property
    def go_backwards(self) -> bool:
        return self.inner.go_backwards

    def build(self, input_shape: Nest) -> None:
        is_single_shape = all(isinstance(size, int | None) for size in input_shape)
        if is_single_shape and not self.inner.built:
            batch_size, *inner_shape = input_shape
            self.inner.build(
                (batch_size, None, *inner_shape)
                if len(inner_shape) == 1
                else (batch_size, *inner_shape)
            )
        super().build(input_shape)

    def get_initial_state(self, inputs: ValueNest = None) -> Nest:
        """Returns a zero state for the batch size of `inputs`."""
        if inputs is None:
            raise UserError("get_initial_state needs inputs, for their batch size.")
        spec = _recurrence.get_state_spec(self.cell, self.dtype)
        return _recurrence.create_zero_state(spec, tf.shape(tf.nest.flatten(inputs)[0])[0])

    def call(
        self,
        inputs: ValueNest,
        initial_state: Nest = None,
        mask: tf.Tensor | None = None,
        training: bool = False,
    ) -> tuple[Nest, Nest]:
        is_one_step = not _recurrence.has_time_axis(inputs)
        if is_one_step:
            inputs = tf.nest.map_structure(lambda x: x[:, None], inputs)
        if _recurrence.is_empty(initial_state):
            initial_state = self.get_initial_state(inputs)
        state_list = list(initial_state) if tf.nest.is_nested(initial_state) else [initial_state]
        outputs, *state = self.inner(inputs, initial_state=state_list, mask=mask, training=training)
        if is_one_step:
            outputs = tf.nest.map_structure(lambda x: x[:, 0], outputs)
        return outputs, tf.nest.pack_sequence_as(initial_state, tf.nest.flatten(state))
