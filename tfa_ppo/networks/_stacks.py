"""Creates Keras layers from TF-Agents' `*_layer_params` arguments."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from types import ModuleType

import keras
import tensorflow as tf

from tfa_ppo.errors import UserError
from tfa_ppo.keras_layers.permanent_variable_rate_dropout import PermanentVariableRateDropout
from tfa_ppo.networks._layers import KerasOption

# `(filters, kernel_size, stride[, dilation_rate])` of one convolution.
type ConvolutionParams = Sequence[int | Sequence[int]]
# No dropout, a rate, or the keyword arguments of a `Dropout` layer.
type DropoutParams = float | Mapping[str, object] | None


@dataclasses.dataclass(frozen=True)
class LayerFactory:
    """Creates layers with common settings. `library` is `keras` or `tf.keras`."""

    library: ModuleType
    activation: KerasOption
    initializer: KerasOption
    dtype: str | None = None
    name: str | None = None

    def create_convolutions(
        self, params: Sequence[ConvolutionParams] | None, class_name: str = "Conv2D"
    ) -> list[keras.layers.Layer]:
        """Returns a layer of the Keras class `class_name` for each entry of `params`."""
        layer_class = getattr(self.library.layers, class_name)
        return [
            layer_class(
                **_parse_convolution_params(layer_params),
                **self._get_common_arguments(f"conv{index}"),
            )
            for index, layer_params in enumerate(params or ())
        ]

    def create_dense_layers(
        self, units: Sequence[int] | None, weight_decays: Sequence[float | None] | None
    ) -> list[keras.layers.Layer]:
        """Returns a dense layer per entry of `units`, with L2 coefficients `weight_decays`."""
        pairs = zip(
            units or (),
            _get_per_layer_values("weight_decay_params", weight_decays, units),
            strict=True,
        )
        return [
            self.library.layers.Dense(
                size,
                kernel_regularizer=None if decay is None else self.library.regularizers.L2(decay),
                **self._get_common_arguments(f"dense{index}"),
            )
            for index, (size, decay) in enumerate(pairs)
        ]

    def create_dropout_layers(
        self, units: Sequence[int] | None, params: Sequence[DropoutParams] | None
    ) -> list[keras.layers.Layer | None]:
        """Returns the dropout layer, or None, that follows each dense layer of `units`."""
        per_layer_params = _get_per_layer_values("dropout_layer_params", params, units)
        return [
            None if layer_params is None else self._create_dropout(layer_params)
            for layer_params in per_layer_params
        ]

    def _create_dropout(self, params: float | Mapping[str, object]) -> keras.layers.Layer:
        """Returns a dropout layer for a rate, or for arguments that may include `permanent`."""
        arguments = dict(params) if isinstance(params, Mapping) else {"rate": params}
        is_tf_keras = self.library.layers.Layer is tf.keras.layers.Layer
        if callable(arguments.get("rate")) or (arguments.get("permanent") and is_tf_keras):
            return PermanentVariableRateDropout(**arguments)
        permanent = arguments.pop("permanent", False)
        return (_PermanentDropout if permanent else self.library.layers.Dropout)(**arguments)

    def _get_common_arguments(self, suffix: str) -> dict[str, object]:
        """Returns one layer's activation, new kernel initializer, dtype and name with `suffix`."""
        uses_default = self.initializer is None
        return {
            "activation": self.activation,
            "kernel_initializer": self.library.initializers.VarianceScaling(2.0)
            if uses_default
            else copy_initializer(self.initializer),
            "dtype": self.dtype,
            "name": self.name and f"{self.name}_{suffix}".replace("/", "_"),
        }


class _PermanentDropout(keras.layers.Dropout):
    """Keras 3 dropout that is always active, for use even where `tf.keras` is Keras 2."""

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        return super().call(inputs, training=True)


def copy_initializer(initializer: KerasOption) -> KerasOption:
    """Copies an initializer object, which would return the same values for every layer."""
    if hasattr(initializer, "get_config") and not inspect.isclass(initializer):
        return type(initializer).from_config(initializer.get_config())  # type: ignore[union-attr]
    return initializer


def _parse_convolution_params(params: ConvolutionParams) -> dict[str, object]:
    """Converts `(filters, kernel_size, stride[, dilation_rate])` to Keras keyword arguments."""
    if len(params) not in (3, 4):
        raise UserError(
            f"conv_layer_params has the entry {params}; expected (filters, kernel_size, stride) or "
            "(filters, kernel_size, stride, dilation_rate)."
        )
    return dict(zip(("filters", "kernel_size", "strides", "dilation_rate"), params, strict=False))


def _get_per_layer_values[Value](
    name: str, values: Sequence[Value] | None, units: Sequence[int] | None
) -> list[Value | None]:
    """Returns `values`, the argument `name`, with one entry per entry of `units`."""
    layer_count = len(units or ())
    if values is None:
        return [None] * layer_count
    if len(values) != layer_count:
        raise UserError(
            f"{name} has {len(values)} entries for {layer_count} dense layers; pass one per layer."
        )
    return list(values)
