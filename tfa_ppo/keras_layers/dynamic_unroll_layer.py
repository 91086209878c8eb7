"""A recurrent layer whose state can be reset within a sequence."""

from typing import Any

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.keras_layers import _recurrence
from tfa_ppo.keras_layers._wrapper import Wrapper

__all__ = ["DynamicUnroll"]


@tf.keras.utils.register_keras_serializable("tfa_ppo")
class DynamicUnroll(Wrapper):
    """Runs a recurrent cell over `[B, T, ...]` inputs, or for one step of `[B, features]`.

    `parallel_iterations` and `swap_memory` are passed to `tf.while_loop`.
    """

    _wrapped_argument_name = "cell"

    def __init__(
        self,
        cell: tf.keras.layers.Layer,
        parallel_iterations: int = 20,
        swap_memory: bool | None = None,
        **kwargs: object,
    ) -> None:
        if not hasattr(cell, "state_size"):
            raise TypeError(
                f"{type(cell).__name__} has no state_size; pass a cell such as LSTMCell."
            )
        super().__init__(cell, **kwargs)
        self.parallel_iterations = parallel_iterations
        self.swap_memory = swap_memory

    @property
    def cell(self) -> tf.keras.layers.Layer:
        return self.inner

    @property
    def state_size(self) -> Nest:
        return self.cell.state_size

    def get_initial_state(
        self,
        inputs: ValueNest = None,
        batch_size: int | tf.Tensor | None = None,
        dtype: tf.DType | None = None,
    ) -> Nest:
        """Returns a zero state for the batch size of `inputs`, or else for `batch_size`."""
        if inputs is not None:
            batch_size = tf.shape(tf.nest.flatten(inputs)[0])[0]
        if batch_size is None:
            raise UserError("get_initial_state needs inputs or a batch_size.")
        spec = _recurrence.get_state_spec(self.cell, dtype or self.cell.dtype or self.dtype)
        return _recurrence.create_zero_state(spec, batch_size)

    def call(
        self,
        inputs: ValueNest,
        initial_state: ValueNest = None,
        reset_mask: tf.Tensor | None = None,
        training: bool = False,
    ) -> tuple[tf.Tensor, Nest]:
        """Returns the outputs and the last state, zeroing the state where `reset_mask` is true."""
        if _recurrence.is_empty(initial_state):
            initial_state = self.get_initial_state(inputs)
        if reset_mask is not None:
            outer_rank = 2 if _recurrence.has_time_axis(inputs) else 1
            outer_shape = tf.shape(tf.nest.flatten(inputs)[0])[:outer_rank]
            reset_mask = tf.reshape(tf.cast(reset_mask, tf.bool), outer_shape)
        return _recurrence.unroll_cell(
            self.cell,
            inputs,
            initial_state,
            reset_mask,
            training,
            wrap_single_state=False,
            parallel_iterations=self.parallel_iterations,
            swap_memory=bool(self.swap_memory),
        )

    def get_config(self) -> dict[str, Any]:
        options = {"parallel_iterations": self.parallel_iterations, "swap_memory": self.swap_memory}
        return {**super().get_config(), **options}
