"""Projects features to a Gaussian that is squashed into the bounds of a float action."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tfa_ppo.distributions.utils import scale_distribution_to_spec
from tfa_ppo.networks import _projection
from tfa_ppo.networks._layers import KerasOption
from tfa_ppo.networks.network import DistributionNetwork
from tfa_ppo.typing import types

__all__ = ["TanhNormalProjectionNetwork"]


class TanhNormalProjectionNetwork(DistributionNetwork):
    """Projects features to a tanh-squashed Gaussian with one dense layer.

    Args:
        sample_spec: The bounded spec of one float action.
        activation_fn: The activation of the dense layer.
        std_transform: Maps the second half of the layer's output to standard deviations.
        name: The network's name.
    """

    def __init__(
        self,
        sample_spec: types.BoundedTensorSpec,
        activation_fn: KerasOption = None,
        std_transform: Callable[[tf.Tensor], tf.Tensor] | None = tf.exp,
        name: str = "TanhNormalProjectionNetwork",
    ) -> None:
        spec = _projection.get_single_spec(sample_spec, name)

        def build_distribution(loc: tf.Tensor, scale_diag: tf.Tensor) -> types.Distribution:
            return scale_distribution_to_spec(
                _projection.create_gaussian(spec, loc, scale_diag), spec
            )

        names = ["loc", "scale_diag"]
        super().__init__(
            None,
            (),
            _projection.create_output_spec(build_distribution, spec, spec.shape, names, name),
            name,
        )
        self._std_transform = std_transform
        self.projection = keras.layers.Dense(2 * spec.shape.num_elements(), activation_fn)

    def call(
        self,
        inputs: tf.Tensor,
        outer_rank: int | None = None,
        training: bool = False,
        mask: tf.Tensor | None = None,
    ) -> tuple[types.Distribution, tuple[()]]:
        _projection.reject_mask(mask, self.name)
        shape = self.output_spec.sample_spec.shape
        parameters = _projection.project_features(self.projection, inputs, outer_rank, [2, *shape])
        loc, scale = tf.unstack(parameters, axis=-1 - shape.rank)
        if self._std_transform is not None:
            scale = self._std_transform(scale)
        return self.output_spec.build_distribution(loc=loc, scale_diag=scale), ()
