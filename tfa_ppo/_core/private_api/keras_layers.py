"""Patches of Keras 3 and Keras 2, applied to their classes when this module is imported.

- `Normalization` caches its statistics as constants, which an assignment to its variables does not
  refresh. Patched, it reads the variables in each call, so every restore and target update takes
  effect, also in functions that are already traced.
- A `Network` is not a Keras layer, so Keras neither passes its `training` argument to the layers
  that it calls nor collects their losses. Patched, it does both inside a `call_scope`, and is
  unchanged outside one. `capture_losses` relies on the same patch of `add_loss`.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType, ModuleType

import keras
import tensorflow as tf
import tf_keras
from keras.src.backend.common import stateless_scope
from keras.src.layers import layer as keras_3_layer
from tf_keras.src.engine import base_layer_utils as keras_2_layer_utils

NORMALIZATION_CLASSES = (keras.layers.Normalization, tf_keras.layers.Normalization)


@dataclasses.dataclass(frozen=True)
class LayerLoss:
    """A float32 scalar that a layer passed to `add_loss`."""

    layer_name: str
    value: tf.Tensor


@dataclasses.dataclass(frozen=True)
class _CallScope:
    training: bool | tf.Tensor | None = None
    loss_lists: tuple[list[LayerLoss], ...] = ()  # One for each enclosing scope.


_OUTSIDE_SCOPE = _CallScope()
_scope = contextvars.ContextVar("call_scope", default=_OUTSIDE_SCOPE)
# The list of the innermost `capture_losses` of each layer, by the layer's `id`.
_captures: contextvars.ContextVar[Mapping[int, list[LayerLoss]]] = contextvars.ContextVar(
    "loss_captures", default=MappingProxyType({})
)


@contextlib.contextmanager
def call_scope(training: bool | tf.Tensor | None) -> Iterator[list[LayerLoss]]:
    """Makes `training` the default of the layers called inside, and yields their losses."""
    losses: list[LayerLoss] = []
    with _scope.set(_CallScope(training, (*_scope.get().loss_lists, losses))):
        yield losses


@contextlib.contextmanager
def capture_losses(layers: Iterable[keras.Layer]) -> Iterator[list[LayerLoss]]:
    """Yields the losses that `layers` add inside, and hides them from Keras and `call_scope`."""
    losses: list[LayerLoss] = []
    with _captures.set({**_captures.get(), **dict.fromkeys(map(id, layers), losses)}):
        yield losses


def get_default_training() -> bool | tf.Tensor | None:
    """Returns the `training` argument of the innermost `call_scope`, or None outside one."""
    return _scope.get().training


def add_activity_loss(layer: keras.Layer, outputs: tf.Tensor) -> None:
    """Adds the activity regularizer of a layer whose `__call__` was bypassed, as Keras would."""
    layer._clear_losses()
    loss = layer.activity_regularizer(outputs)
    # Keras 2 accepts a tensor only during a call.
    with keras_2_layer_utils.call_context().enter(layer, inputs=None, build_graph=False):
        layer.add_loss(loss / tf.cast(tf.shape(outputs)[0], loss.dtype))


class _Statistic:
    """A descriptor for `Normalization.mean` or `.variance`, backed by the layer's variable.

    A layer that is unbuilt, or was constructed with fixed statistics, has no such variable.
    """

    def __init__(self, name: str, ops: ModuleType) -> None:
        self._attribute, self._variable_attribute, self._ops = name, f"adapt_{name}", ops

    def __get__(self, layer: keras.Layer | None, owner: type | None = None) -> object:
        if layer is None:
            return self
        attributes = vars(layer)
        if (variable := attributes.get(self._variable_attribute)) is not None:
            value = self._ops.reshape(variable, layer._broadcast_shape)
            return self._ops.cast(value, layer.compute_dtype)
        if self._attribute not in attributes:
            raise AttributeError(self._attribute)
        return attributes[self._attribute]

    def __set__(self, layer: keras.Layer, value: object) -> None:
        variable = vars(layer).get(self._variable_attribute)
        if variable is None:
            vars(layer)[self._attribute] = value
            return
        value = self._ops.cast(self._ops.convert_to_tensor(value), variable.dtype)
        value = self._ops.broadcast_to(value, layer._broadcast_shape)
        variable.assign(self._ops.reshape(value, variable.shape))


def _patch_normalization(normalization_class: type[keras.Layer], ops: ModuleType) -> None:
    """Makes `mean` and `variance` of `normalization_class` read and write its variables."""
    normalization_class.mean = _Statistic("mean", ops)
    normalization_class.variance = _Statistic("variance", ops)
    # The original would round the variables to the compute dtype, through `__set__`.
    normalization_class.finalize_state = lambda self: None


def _wrap_add_loss(add_loss: Callable[..., None]) -> Callable[..., None]:
    """Returns an `add_loss` that also records tensor losses in each enclosing `call_scope`.

    For a layer under `capture_losses`, it records them only there.
    """

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(add_loss)
    def record_loss(layer: keras.Layer, *args: object, **kwargs: object) -> None:
        values = tf.nest.flatten(args or kwargs.get("loss", kwargs.get("losses")))
        # Keras 2 adds weight regularizers as functions.
        tensors = [value for value in values if isinstance(value, tf.Tensor | tf.Variable)]
        captured = _captures.get().get(id(layer))
        if captured is None or len(tensors) < len(values):
            add_loss(layer, *args, **kwargs)
        loss_lists = _scope.get().loss_lists if captured is None else (captured,)
        # Keras 3 infers output shapes in a stateless scope.
        if not loss_lists or stateless_scope.in_stateless_scope():
            return
        for tensor in tensors:
            record = LayerLoss(layer.name, tf.reduce_sum(tf.cast(tensor, tf.float32)))
            for losses in loss_lists:
                losses.append(record)

    return record_loss


def _wrap_context_getter(get_argument: Callable[..., object]) -> Callable[..., object]:
    """Returns a `get_argument` in which `training` defaults to that of the `call_scope`."""

    @functools.wraps(get_argument)
    def get_argument_or_default(context: object, arg_name: str, *args: object) -> object:
        value = get_argument(context, arg_name, *args)
        return _scope.get().training if value is None and arg_name == "training" else value

    return get_argument_or_default


def _patch_classes() -> None:
    """Patches `Normalization`, `Layer.add_loss` and `CallContext` of Keras 3 and Keras 2."""
    _patch_normalization(keras.layers.Normalization, keras.ops)
    _patch_normalization(tf_keras.layers.Normalization, tf)
    for layer_class in (keras.layers.Layer, tf_keras.layers.Layer):
        layer_class.add_loss = _wrap_add_loss(layer_class.add_loss)
    context_3, context_2 = keras_3_layer.CallContext, keras_2_layer_utils.CallContext
    context_3.get_value = _wrap_context_getter(context_3.get_value)
    context_2.get_call_context_arg = _wrap_context_getter(context_2.get_call_context_arg)


_patch_classes()
