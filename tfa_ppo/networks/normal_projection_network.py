"""Projects features to a Gaussian distribution over a float action."""

from collections.abc import Callable

import keras
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability.python.distributions import Distribution

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions.utils import scale_distribution_to_spec, tanh_squash_to_spec
from tfa_ppo.networks import _layers, _projection
from tfa_ppo.networks._layers import KerasOption, SeedStreamClass
from tfa_ppo.networks.network import DistributionNetwork

__all__ = ["NormalProjectionNetwork", "tanh_squash_to_spec"]


class NormalProjectionNetwork(DistributionNetwork):
    """A dense layer of means, and a standard deviation that is a variable or a second layer.

    Args:
      sample_spec: The spec of the action.
      activation_fn: Follows the dense layers.
      init_means_output_factor: The variance of the initial kernels, times their fan-in.
      std_bias_initializer_value: The initial standard deviation, before `std_transform`.
      mean_transform: Called with the means and the spec, unless `scale_distribution` is set.
      std_transform: Makes the standard deviation positive.
      state_dependent_std: Whether a dense layer computes the standard deviation. Otherwise it is
        a variable along the action's last axis.
      scale_distribution: Whether the whole Gaussian is squashed into the bounds, not just its mean.
      seed: Seeds the initial weights.
      seed_stream_class: Derives their seed from `seed`.
      name: The name of the network.
    """

    def __init__(
        self,
        sample_spec: SpecNest,
        activation_fn: KerasOption = None,
        init_means_output_factor: float = 0.1,
        std_bias_initializer_value: float = 0.0,
        mean_transform: Callable[[tf.Tensor, tf.TensorSpec], tf.Tensor]
        | None = tanh_squash_to_spec,
        std_transform: Callable[[tf.Tensor], tf.Tensor] | None = tf.nn.softplus,
        state_dependent_std: bool = False,
        scale_distribution: bool = False,
        seed: int | None = None,
        seed_stream_class: SeedStreamClass = tfp.util.SeedStream,
        name: str = "NormalProjectionNetwork",
    ) -> None:
        spec = _projection.get_single_spec(sample_spec, name)

        def build_distribution(loc: tf.Tensor, scale: tf.Tensor) -> Distribution:
            gaussian = _projection.create_gaussian(spec, loc, scale)
            return scale_distribution_to_spec(gaussian, spec) if scale_distribution else gaussian

        output_spec = _projection.create_output_spec(
            build_distribution, spec, spec.shape, ["loc", "scale"], name
        )
        super().__init__(None, (), output_spec, name)
        self._mean_transform = None if scale_distribution else mean_transform
        self._std_transform = std_transform

        def create_dense_layer(bias: float) -> keras.layers.Dense:
            return keras.layers.Dense(
                spec.shape.num_elements(),
                activation_fn,
                kernel_initializer=keras.initializers.VarianceScaling(init_means_output_factor),
                bias_initializer=keras.initializers.Constant(bias),
            )

        initial_std_bias = float(std_bias_initializer_value)
        with _layers.seed_initializers(_layers.derive_weight_seed(seed, seed_stream_class)):
            self.means = create_dense_layer(0.0)
            self.std = (
                create_dense_layer(initial_std_bias)
                if state_dependent_std
                else tf.Variable(
                    tf.fill(spec.shape.as_list()[-1:] or [1], initial_std_bias), name="std_bias"
                )
            )

    def call(
        self,
        inputs: tf.Tensor,
        outer_rank: int | None = None,
        training: bool = False,
        mask: ValueNest = None,
    ) -> tuple[Distribution, tuple[()]]:
        _projection.reject_mask(mask, self.name)
        spec = self.output_spec.sample_spec
        loc = _projection.project_features(self.means, inputs, outer_rank, spec.shape)
        if self._mean_transform is not None:
            loc = self._mean_transform(loc, spec)
        if callable(self.std):
            scale = _projection.project_features(self.std, inputs, outer_rank, spec.shape)
        else:
            scale = tf.reshape(self.std, spec.shape[-1:])
        if self._std_transform is not None:
            scale = self._std_transform(scale)
        return self.output_spec.build_distribution(loc=loc, scale=scale), ()
