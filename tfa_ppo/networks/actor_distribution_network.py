"""TF-Agents' built-in feed-forward actor."""

import math
from collections.abc import Sequence

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo._core.nests import NestOf
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.networks import _layers, _projection
from tfa_ppo.networks._layers import KerasOption, Layer, SeedStreamClass
from tfa_ppo.networks._stacks import ConvolutionParams, DropoutParams
from tfa_ppo.networks.categorical_projection_network import CategoricalProjectionNetwork
from tfa_ppo.networks.encoding_network import EncodingNetwork
from tfa_ppo.networks.normal_projection_network import NormalProjectionNetwork

__all__ = ["ActorDistributionNetwork"]


def _normal_projection_net(
    action_spec: tf.TensorSpec,
    init_action_stddev: float = 0.35,
    init_means_output_factor: float = 0.1,
) -> NormalProjectionNetwork:
    """Returns a Gaussian projection whose initial standard deviation is `init_action_stddev`."""
    inverse_softplus_stddev = math.log(math.expm1(init_action_stddev))
    return NormalProjectionNetwork(
        action_spec,
        init_means_output_factor=init_means_output_factor,
        std_bias_initializer_value=inverse_softplus_stddev,
    )


_categorical_projection_net = CategoricalProjectionNetwork  # Programs import both by these names.


class ActorDistributionNetwork(_projection.ProjectingActor):
    """Maps observations to a nest of distributions shaped like `output_tensor_spec`.

    See `EncodingNetwork` for the arguments that are not listed.

    Args:
      output_tensor_spec: The action spec.
      kernel_initializer: Defaults to Glorot uniform.
      seed_stream_class: Derives the seed of the initial weights from `seed`.
      seed: Seeds the initial weights.
      discrete_projection_net: Returns the projection network for an integer leaf of the action
        spec.
      continuous_projection_net: Returns the projection network for a float leaf. The default is a
        Gaussian whose mean is squashed into the bounds, with an initial standard deviation of 0.35.
    """

    def __init__(
        self,
        input_tensor_spec: SpecNest,
        output_tensor_spec: SpecNest,
        preprocessing_layers: NestOf[Layer] | None = None,
        preprocessing_combiner: Layer | None = None,
        conv_layer_params: Sequence[ConvolutionParams] | None = None,
        fc_layer_params: Sequence[int] | None = (200, 100),
        dropout_layer_params: Sequence[DropoutParams] | None = None,
        activation_fn: KerasOption = keras.activations.relu,
        kernel_initializer: KerasOption = None,
        seed_stream_class: SeedStreamClass = tfp.util.SeedStream,
        seed: int | None = None,
        batch_squash: bool = True,
        dtype: tf.DType = tf.float32,
        discrete_projection_net: _projection.ProjectionFactory = CategoricalProjectionNetwork,
        continuous_projection_net: _projection.ProjectionFactory = _normal_projection_net,
        name: str = "ActorDistributionNetwork",
    ) -> None:
        with _layers.seed_initializers(_layers.derive_weight_seed(seed, seed_stream_class)):
            encoder = EncodingNetwork(
                input_tensor_spec,
                preprocessing_layers,
                preprocessing_combiner,
                conv_layer_params,
                fc_layer_params,
                dropout_layer_params,
                activation_fn,
                kernel_initializer=kernel_initializer or "glorot_uniform",
                batch_squash=batch_squash,
                dtype=dtype,
            )
            super().__init__(
                encoder,
                output_tensor_spec,
                discrete_projection_net,
                continuous_projection_net,
                name,
            )
