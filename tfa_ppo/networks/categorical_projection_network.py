"""Projects features to a categorical distribution over an integer action."""

import keras
import tensorflow as tf
from tensorflow_probability.python.distributions import Distribution

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.distributions import _categorical, masks
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _projection
from tfa_ppo.networks._default import heads
from tfa_ppo.networks.network import DistributionNetwork

__all__ = ["CategoricalProjectionNetwork"]


class CategoricalProjectionNetwork(DistributionNetwork):
    """One dense layer of logits. The elements of the action may have different bounds.

    Args:
      sample_spec: The bounded integer spec of the action.
      logits_init_output_factor: The variance of the initial kernel, times its fan-in.
      name: The name of the network.
    """

    def __init__(
        self,
        sample_spec: SpecNest,
        logits_init_output_factor: float = 0.1,
        name: str = "CategoricalProjectionNetwork",
    ) -> None:
        spec = _projection.get_single_spec(sample_spec, name)
        if not spec.dtype.is_integer:
            raise UserError(
                f"{name} got a sample_spec of dtype {spec.dtype.name}; expected an integer dtype."
            )
        output_spec = _projection.create_output_spec(
            lambda logits: _categorical.create_for_spec(logits, spec),
            spec,
            [*spec.shape, int(_categorical.count_choices(spec).max())],
            ["logits"],
            name,
        )
        super().__init__(None, (), output_spec, name)
        self._head = heads.CategoricalHead(spec)
        self.logits = keras.layers.Dense(
            self._head.size,
            kernel_initializer=keras.initializers.VarianceScaling(logits_init_output_factor),
        )

    def call(
        self,
        inputs: tf.Tensor,
        outer_rank: int | None = None,
        training: bool = False,
        mask: ValueNest = None,
    ) -> tuple[Distribution, tuple[()]]:
        logits = _projection.project_features(self.logits, inputs, outer_rank, [self._head.size])
        distribution = self._head(logits)
        if mask is not None:
            distribution = masks.apply(distribution, mask, self._head.spec, logits.shape.rank - 1)
        return distribution, ()
