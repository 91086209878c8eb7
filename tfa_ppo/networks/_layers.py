"""A uniform interface to Keras 3 layers, Keras 2 layers, cells, networks and functions."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Protocol, Self, TypeGuard

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tfa_ppo._core import layer_state, private_api
from tfa_ppo._core.nests import Nest, NestOf, ValueNest
from tfa_ppo._core.private_api import keras_layers
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import FIRST
from tfa_ppo.errors import UserError
from tfa_ppo.keras_layers import _recurrence
from tfa_ppo.keras_layers._recurrence import create_zero_state as create_zero_state
from tfa_ppo.keras_layers._recurrence import is_empty as is_empty
from tfa_ppo.keras_layers._recurrence import promote_to_float32 as promote_to_float32
from tfa_ppo.keras_layers.dynamic_unroll_layer import DynamicUnroll
from tfa_ppo.typing import types

# A Keras layer, a recurrent cell, a network, or a plain function of tensors.
type Layer = Callable[..., NestOf[tf.Tensor | types.Distribution]]
# The name of a Keras activation or initializer, or the callable itself.
type KerasOption = str | Callable[..., tf.Tensor] | None
type SeedStreamClass = Callable[..., Callable[[], int]]

_CALLABLE_OPTION_SUFFIXES = ("activation", "constraint", "initializer", "regularizer")


class NetworkLike(Protocol):
    """A network of this package or of TF-Agents."""

    @property
    def state_spec(self) -> Nest: ...
    @property
    def name(self) -> str: ...
    @property
    def losses(self) -> list[tf.Tensor]: ...
    @property
    def variables(self) -> list[tf.Variable]: ...
    @property
    def trainable_weights(self) -> list[tf.Variable]: ...
    def create_variables(
        self, input_tensor_spec: SpecNest | None = None, **kwargs: object
    ) -> Nest: ...
    def copy(self, **kwargs: object) -> Self: ...
    def __call__(self, inputs: ValueNest, *args: object, **kwargs: object) -> tuple[Nest, Nest]: ...


def is_network(layer: object) -> TypeGuard[NetworkLike]:
    """Whether `layer` is a network of this package or of TF-Agents."""
    return hasattr(layer, "state_spec") and hasattr(layer, "create_variables")


def is_layer(value: object) -> TypeGuard[keras.layers.Layer]:
    """Whether `value` is a Keras 2 layer, a Keras 3 layer or a network."""
    return callable(value) and hasattr(type(value), "weights")


def copy_layer(layer: Layer) -> Layer:
    """Returns a layer with the same settings and adapted state, and new trainable weights."""
    if layer_state.is_adapted_encoder(layer):
        return layer
    if is_network(layer):
        return layer.copy()
    if not is_layer(layer) or isinstance(layer, keras.layers.Lambda | tf_keras.layers.Lambda):
        return layer
    if isinstance(layer, keras.Sequential | keras.Function):
        return keras.models.clone_model(layer, clone_function=copy_layer)
    if isinstance(layer, tf_keras.Sequential) or private_api.is_keras_2_graph(layer):
        return tf_keras.models.clone_model(layer, clone_function=copy_layer)
    try:
        config = layer.get_config()
        # Keras deserializes only its built-in options, not those of TensorFlow or of the user.
        for name in config:
            if name.endswith(_CALLABLE_OPTION_SUFFIXES) and callable(
                option := getattr(layer, name, None)
            ):
                config[name] = _copy_option(option)
        copy = type(layer).from_config(config)
    except (NotImplementedError, TypeError) as error:
        raise UserError(
            f"The layer {layer.name} cannot be copied; implement a get_config that returns its "
            "constructor's arguments."
        ) from error
    layer_state.copy_statistics(layer, copy)
    return copy


def _copy_option(option: Layer) -> Layer:
    """Copies an activation, constraint, initializer or regularizer.

    An unseeded Keras initializer repeats its values, so layers must not share one.
    """
    if is_layer(option) or not hasattr(option, "from_config"):
        return copy_layer(option)
    try:
        return option.from_config(option.get_config())  # type: ignore[attr-defined]
    except NotImplementedError, TypeError:
        return option


@contextlib.contextmanager
def seed_initializers(seed: int | None) -> Iterator[None]:
    """Seeds the initial weights of Keras 3 layers created in the `with` body with `seed`, if set.

    An unseeded initializer draws its seed from Python's global generator, whose state is restored
    on exit.
    """
    if seed is None:
        yield
        return
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def derive_weight_seed(seed: int | None, seed_stream_class: SeedStreamClass) -> int | None:
    """Returns the weight initialization seed that `seed_stream_class` derives from `seed`."""
    return None if seed is None else int(seed_stream_class(seed, salt="weights")()) % 2**31


def _get_recurrent_cell(layer: Layer) -> keras.layers.Layer | None:
    """Returns the cell of a recurrent layer, `layer` if it is a cell, and otherwise None."""
    cell = getattr(layer, "cell", layer)
    return cell if hasattr(cell, "state_size") else None


def get_state_spec(layer: Layer) -> SpecNest:
    """Returns the state spec of a network, recurrent layer or cell, and `()` for other layers."""
    if is_network(layer):
        return layer.state_spec
    cell = _get_recurrent_cell(layer)
    if cell is None:
        return ()
    if getattr(layer, "go_backwards", False) or getattr(layer, "stateful", False):
        name = getattr(layer, "name", cell.name)
        raise UserError(
            f"The layer {name} is stateful or runs backwards; set stateful=False and "
            "go_backwards=False."
        )
    return _recurrence.get_state_spec(cell)


def call_layer(
    layer: Layer,
    inputs: ValueNest,
    state: ValueNest,
    step_type: tf.Tensor | None = None,
    training: bool = False,
    **kwargs: object,
) -> tuple[Nest, Nest]:
    """Calls any layer and returns `(outputs, next_state)`; a stateless layer's state is `()`.

    Args:
      layer: A Keras layer, a recurrent cell, a network or a function.
      inputs: A nest of `[B, ...]` or `[B, T, ...]` tensors.
      state: The state before the first step; empty for zeros.
      step_type: The `[B]` or `[B, T]` step types. The state is zeroed before each FIRST step.
      training: Passed to a layer that accepts it.
      **kwargs: Passed to a network, and ignored for other layers.
    """
    if is_network(layer):
        return layer(inputs, step_type=step_type, network_state=state, training=training, **kwargs)
    if isinstance(layer, DynamicUnroll):
        reset_mask = None if step_type is None else tf.equal(step_type, FIRST)
        state = None if is_empty(state) else state
        return layer(inputs, initial_state=state, reset_mask=reset_mask, training=training)
    cell = _get_recurrent_cell(layer)
    if cell is not None:
        outputs, state = unroll_cell(cell, inputs, state, step_type, training)
        if layer is not cell and getattr(layer, "activity_regularizer", None) is not None:
            keras_layers.add_activity_loss(layer, outputs)
        return outputs, state
    return call_stateless_layer(layer, inputs, training), ()


def call_stateless_layer(layer: Layer, inputs: ValueNest, training: bool) -> Nest:
    """Calls a stateless Keras layer or function, passing `training` if it accepts it."""
    accepts_training = is_layer(layer)
    if not accepts_training and not inspect.isbuiltin(layer):
        accepts_training = "training" in inspect.signature(layer).parameters
    return layer(inputs, training=training) if accepts_training else layer(inputs)


def unroll_cell(
    cell: keras.layers.Layer,
    inputs: tf.Tensor,
    state: ValueNest,
    step_type: tf.Tensor | None,
    training: bool,
) -> tuple[tf.Tensor, Nest]:
    """Runs a recurrent cell over time, and returns its outputs and final state.

    Args:
      cell: A Keras 2 or Keras 3 recurrent cell.
      inputs: `[B, features]` for one step, or `[B, T, features]`.
      state: The state before the first step; empty for zeros.
      step_type: The `[B]` or `[B, T]` step types. The state is zeroed before each FIRST step.
      training: Passed to the cell.
    """
    if inputs.shape.rank not in (2, 3):
        raise UserError(
            f"A recurrent layer got inputs of shape {tuple(inputs.shape)}; expected [B, features] "
            "or [B, T, features]."
        )
    reset_mask = None if step_type is None else tf.equal(step_type, FIRST)
    return _recurrence.unroll_cell(cell, inputs, state, reset_mask, training)
