"""Validates Keras layers, and reproduces the parts of `Model.fit` that training needs."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tfa_ppo._core import model_variables, tracing
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.private_api import keras_layers
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _call_scope


def validate_layers(*networks: object) -> None:
    """Raises `UserError` if a layer is stateful, or if the Keras backend is not TensorFlow."""
    # Innermost first, so that the error names the layer rather than its container.
    for layer in reversed(model_variables.get_layers(*networks)):
        if isinstance(layer, keras.layers.Layer) and keras.config.backend() != "tensorflow":
            raise UserError(
                f"Keras is running on {keras.config.backend()}, and the networks need TensorFlow; "
                "set the environment variable KERAS_BACKEND=tensorflow."
            )
        if getattr(layer, "stateful", False):
            raise UserError(
                f"The layer {layer.name} is stateful, so its state would cross episode boundaries; "
                "set stateful=False and use it in a tfa_ppo.networks.Sequential, which passes the "
                "state explicitly."
            )


def get_compute_dtypes(*networks: object) -> set[str]:
    """Returns the names of the layers' compute dtypes, such as "float16"."""
    return {layer.compute_dtype for layer in model_variables.get_layers(*networks)}


def get_batch_normalization_layers(*networks: object) -> list[keras.Layer]:
    """Returns the Keras 3 and Keras 2 layers that update moving statistics when training."""
    layers = model_variables.get_layers(*networks)
    return [layer for layer in layers if layer.trainable and hasattr(layer, "moving_variance")]


@contextlib.contextmanager
def use_moving_statistics(*networks: object) -> Iterator[None]:
    """Within the block, batch normalization in `networks` runs with `training=False`."""

    def call_for_inference(
        call: Callable[..., Nest], inputs: ValueNest, *_: object, **kwargs: object
    ) -> Nest:
        return call(inputs, **{**kwargs, "training": False})

    layers = get_batch_normalization_layers(*networks)
    for layer in layers:
        vars(layer)["call"] = functools.partial(call_for_inference, layer.call)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("call", None)


def may_use_training_argument(network: object) -> bool:
    """Whether any network or layer in `network` may compute differently with `training=True`."""
    return any(map(_may_use_training_argument, model_variables.get_modules(network)))


def _may_use_training_argument(module: object) -> bool:
    """Whether `module` itself may depend on `training`; forwarding it to layers does not count."""
    rates = [getattr(module, name, None) for name in ("rate", "dropout", "recurrent_dropout")]
    has_dropout = any(isinstance(rate, float) and rate > 0 for rate in rates)
    if has_dropout or callable(getattr(module, "_schedule", None)):
        return True
    call = getattr(type(module), "call", None) or vars(type(module)).get("__call__")
    if call is None or tracing.is_library_code(call):
        return False
    is_keras = call.__module__.startswith(("keras.", "tf_keras."))
    if is_keras and any(hasattr(module, name) for name in ("layers", "cell", "recurrent_dropout")):
        return False
    return bool(inspect.signature(call).parameters.keys() & {"training", "kwargs"})


@contextlib.contextmanager
def record_losses(*networks: object) -> Iterator[list[tf.Tensor]]:
    """Yields a list that, after the `with` body, has a float32 scalar for each `add_loss` call.

    Activity regularizers also call `add_loss`. `layer.losses` is insufficient: Keras clears it at
    each outermost call, so a layer that is called twice would count once.
    """
    values: list[tf.Tensor] = []
    with keras_layers.capture_losses(model_variables.get_layers(*networks)) as losses:
        yield values
    values += _call_scope.get_loss_values(losses, tf.compat.v1.get_default_graph())
