"""Recomputes the state that a user's Keras layer derives from its weights in `finalize_state`.

Keras calls that method only from its own loaders, and a trace would store the results as constants.
A `Network` runs it as part of each call, so every assignment to the weights takes effect.
"""

import contextlib
import weakref
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfa_ppo._core import layer_state, model_variables, tracing
from tfa_ppo.errors import UserError

_LAYERS_BY_NETWORK = weakref.WeakKeyDictionary[object, list[keras.Layer]]()
_MUST_FINALIZE_BY_LAYER = weakref.WeakKeyDictionary[keras.Layer, bool]()
_LIBRARY_PREFIXES = ("keras.", "tf_keras.", "tfa_ppo.")


@contextlib.contextmanager
def finalize_layers(network: object, is_built: bool) -> Iterator[None]:
    """Keeps the derived state of the layers of `network` up to date in the `with` body.

    Args:
      network: The network that is about to be called.
      is_built: Whether all its layers exist, so that the list of layers can be cached.
    """
    layers = _LAYERS_BY_NETWORK.get(network)
    if layers is None:
        layers = list(filter(_has_user_finalize_state, model_variables.get_layers(network)))
        if is_built:  # The first call may create layers.
            _LAYERS_BY_NETWORK[network] = layers
    layers = [layer for layer in layers if layer.built and _must_finalize_in_each_call(layer)]
    snapshots = [(layer, dict(vars(layer))) for layer in layers]
    try:
        for layer, attributes in snapshots:
            _finalize_layer(layer, attributes)
        yield
    finally:
        for layer, attributes in snapshots:
            _remove_symbolic_tensors(layer, attributes)


def _has_user_finalize_state(layer: keras.Layer) -> bool:
    """Returns whether user code defines `layer.finalize_state`; False for an adapted encoder."""
    method = getattr(type(layer), "finalize_state", None)
    if method is None or layer_state.is_adapted_encoder(layer):
        return False
    return not method.__module__.startswith(_LIBRARY_PREFIXES)


def _must_finalize_in_each_call(layer: keras.Layer) -> bool:
    """Whether `finalize_state` must run in each call. Traces it once, without running it.

    A method that only assigns variables need not run: variables are copied and restored as weights.
    """
    if layer in _MUST_FINALIZE_BY_LAYER:
        return _MUST_FINALIZE_BY_LAYER[layer]
    attributes = dict(vars(layer))
    new_values: list[object] = []

    def run_finalize_state() -> None:
        try:
            tracing.convert_user_function(layer.finalize_state)()
            new_values.extend(v for k, v in vars(layer).items() if v is not attributes.get(k))
        finally:
            _remove_symbolic_tensors(layer, attributes)

    message = (
        f"{type(layer).__name__}.finalize_state of the layer {layer.name} {{}}, so its results "
        "would be stale after a restore or a target update; {}."
    )
    try:
        with tf.init_scope():
            graph = tracing.make_tf_function(run_finalize_state).get_concrete_function().graph
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        hint = "compute them with TensorFlow operations, without NumPy or float()"
        raise UserError(message.format("cannot be traced", hint)) from error
    # A second assignment, such as `mean.assign(mean / count)`, could change the weights.
    assigns_variables = any(op.type.startswith("Assign") for op in graph.get_operations())
    if assigns_variables and any(map(tf.is_symbolic_tensor, tf.nest.flatten(new_values))):
        hint = "store all of them in variables, or assign no variable"
        raise UserError(message.format("assigns both variables and attributes", hint))
    _MUST_FINALIZE_BY_LAYER[layer] = not assigns_variables
    return not assigns_variables


def _finalize_layer(layer: keras.Layer, previous_attributes: dict[str, object]) -> None:
    """Runs `layer.finalize_state`, and stops gradients through the tensors that it stores."""
    tracing.convert_user_function(layer.finalize_state)()
    for name, value in list(vars(layer).items()):
        if isinstance(value, tf.Tensor) and value is not previous_attributes.get(name):
            vars(layer)[name] = tf.stop_gradient(value)  # In Keras, derived state is a constant.


def _remove_symbolic_tensors(layer: keras.Layer, previous_attributes: dict[str, object]) -> None:
    """Resets the attributes that hold tensors of a graph, which are invalid outside it."""
    if tf.executing_eagerly():
        return
    attributes = vars(layer)
    for name, value in list(attributes.items()):
        leaves = tf.nest.flatten(value) if value is not previous_attributes.get(name) else ()
        if any(map(tf.is_symbolic_tensor, leaves)):
            del attributes[name]
            if name in previous_attributes:
                attributes[name] = previous_attributes[name]
