"""The encoder of TF-Agents' built-in networks: preprocessing, convolutions and dense layers."""

from collections.abc import Sequence

import keras
import tensorflow as tf
import tf_keras

from tfa_ppo._core import model_variables
from tfa_ppo._core.nests import Layout, Nest, NestOf, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _arguments, _inputs, _layers, _stacks
from tfa_ppo.networks._layers import KerasOption, Layer
from tfa_ppo.networks._stacks import ConvolutionParams, DropoutParams
from tfa_ppo.networks.network import Network
from tfa_ppo.networks.utils import BatchSquash

__all__ = ["CONV_TYPE_1D", "CONV_TYPE_2D", "EncodingNetwork"]

CONV_TYPE_1D = "1d"
CONV_TYPE_2D = "2d"
_CONVOLUTION_CLASS_NAMES = {CONV_TYPE_1D: "Conv1D", CONV_TYPE_2D: "Conv2D"}
# The base class of merge layers such as Concatenate and Add, in Keras 3 and in Keras 2.
_MERGE_BASE_CLASSES = (keras.layers.Concatenate.__base__, tf_keras.layers.Concatenate.__base__)


class EncodingNetwork(Network):
    """Maps observations to features: preprocess, combine, convolve, flatten, dense layers.

    Args:
      input_tensor_spec: The observation spec.
      preprocessing_layers: A layer for each field, in a nest shaped like the observation or like
        its top levels. A layer with no weights yet is copied, so an actor and a critic that are
        given the same layers do not share them. A layer that has weights is used as it is,
        and unless it is frozen, a `copy` of the network has its own.
      preprocessing_combiner: Joins several fields into one tensor. It gets the list of
        preprocessed fields, or the observation itself if there are no preprocessing layers.
      conv_layer_params: `(filters, kernel_size, stride[, dilation_rate])` for each convolution.
      fc_layer_params: The units of each dense layer.
      dropout_layer_params: For each dense layer: None, a rate, or a dict of `Dropout` arguments,
        where `permanent=True` also applies dropout at inference.
      activation_fn: Follows each convolution and dense layer.
      weight_decay_params: For each dense layer: None or the L2 coefficient of its kernel.
      kernel_initializer: Defaults to variance scaling by 2 / fan-in.
      batch_squash: Whether `[B, T]` is merged into one batch dimension for the layers.
      dtype: The dtype of the layers.
      name: The name of the network.
      conv_type: "2d" or "1d".
    """

    def __init__(
        self,
        input_tensor_spec: SpecNest | None,
        preprocessing_layers: NestOf[Layer] | None = None,
        preprocessing_combiner: Layer | None = None,
        conv_layer_params: Sequence[ConvolutionParams] | None = None,
        fc_layer_params: Sequence[int] | None = None,
        dropout_layer_params: Sequence[DropoutParams] | None = None,
        activation_fn: KerasOption = keras.activations.relu,
        weight_decay_params: Sequence[float | None] | None = None,
        kernel_initializer: KerasOption = None,
        batch_squash: bool = True,
        dtype: tf.DType = tf.float32,
        name: str = "EncodingNetwork",
        conv_type: str = CONV_TYPE_2D,
    ) -> None:
        super().__init__(input_tensor_spec, (), name)
        if conv_type not in _CONVOLUTION_CLASS_NAMES:
            raise UserError(f"conv_type is {conv_type!r}; choose from '1d', '2d'.")
        fields = input_tensor_spec if preprocessing_layers is None else preprocessing_layers
        if preprocessing_combiner is None and len(tf.nest.flatten(fields)) > 1:
            raise UserError(
                "preprocessing_combiner layer is required when there is more than one input; "
                "pass one, such as keras.layers.Concatenate()."
            )
        self._batch_squash = batch_squash
        self._dtype = tf.as_dtype(dtype)
        self._layout: Layout | None = None
        self._preprocessing_layers = []
        if preprocessing_layers is not None:
            self._layout = Layout(tf.nest.map_structure(lambda _: 0, preprocessing_layers))
            self._preprocessing_layers = [
                _share_or_copy_layer(x) for x in tf.nest.flatten(preprocessing_layers)
            ]
            if self.input_tensor_spec is not None:
                _inputs.flatten_to_layout(
                    self._layout, self.input_tensor_spec, "preprocessing_layers"
                )
        self._combiner = (
            None if preprocessing_combiner is None else _share_or_copy_layer(preprocessing_combiner)
        )

        factory = _stacks.LayerFactory(keras, activation_fn, kernel_initializer, self._dtype.name)
        self.convolutions = factory.create_convolutions(
            conv_layer_params, _CONVOLUTION_CLASS_NAMES[conv_type]
        )
        self.dense = factory.create_dense_layers(fc_layer_params, weight_decay_params)
        self.dropout = factory.create_dropout_layers(fc_layer_params, dropout_layer_params)

    def call(
        self,
        observation: ValueNest,
        step_type: tf.Tensor | None = None,
        network_state: ValueNest = (),
        training: bool = False,
    ) -> tuple[tf.Tensor, Nest]:
        spec, outer_rank = self.input_tensor_spec, 1
        if spec is not None:
            observation = tf.nest.pack_sequence_as(spec, _inputs.flatten_inputs(observation, spec))
            outer_rank = _inputs.get_outer_rank(observation, spec) if self._batch_squash else 1
        squash = BatchSquash(outer_rank)
        features = self._preprocess(tf.nest.map_structure(squash.flatten, observation), training)
        features = tf.cast(features, self._dtype)
        for convolution in self.convolutions:
            features = convolution(features)
        if features.shape.rank != 2:
            features = tf.reshape(features, [-1, features.shape[1:].num_elements()])
        for dense, dropout in zip(self.dense, self.dropout, strict=True):
            features = (
                dense(features) if dropout is None else dropout(dense(features), training=training)
            )
        return squash.unflatten(features), network_state

    def _preprocess(self, observation: ValueNest, training: bool) -> tf.Tensor:
        """Applies the preprocessing layers and the combiner, and returns one tensor."""
        if self._layout is not None:
            fields = _inputs.flatten_to_layout(self._layout, observation, "preprocessing_layers")
            pairs = zip(self._preprocessing_layers, fields, strict=True)
            observation = [
                _layers.call_layer(layer, x, (), None, training)[0] for layer, x in pairs
            ]
        if self._combiner is None:
            return tf.nest.flatten(observation)[0]
        if isinstance(self._combiner, _MERGE_BASE_CLASSES):
            observation = tf.nest.flatten(observation)  # Merge layers accept only lists.
        return _layers.call_layer(self._combiner, observation, (), None, training)[0]


def _share_or_copy_layer(layer: Layer) -> Layer:
    """Returns `layer` if this network may use its existing weights, and otherwise a copy."""
    is_shareable = not (_arguments.is_copying.get() and getattr(layer, "trainable", True))
    return (
        layer
        if is_shareable and model_variables.collect_variables(layer)
        else _layers.copy_layer(layer)
    )
