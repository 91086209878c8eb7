"""The interface through which an update reduces values across workers and devices."""

from collections.abc import Callable

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import TrainingError


class PeerError(TrainingError):
    """The update stopped because of an error in another worker."""


class Replicas:
    """The reductions of one process on one device. Distributed training overrides them."""

    distributed = False

    def reduce_sum[Values](self, nest: Values) -> Values:
        """Sums each tensor over the workers."""
        return nest

    def reduce_max(self, value: tf.Tensor) -> tf.Tensor:
        """Returns the maximum of the scalar `value` over the workers."""
        return value

    def compute_gradients(
        self, compute: Callable[..., Nest], batch: ValueNest, seed: tf.Tensor
    ) -> Nest:
        """Returns `compute(batch, seed)`, reduced across the replicas.

        Args:
            compute: Returns gradients, metrics and a row count. The first two are means over the
                rows, so each replica's are weighted by its row count.
            batch: This worker's minibatch.
            seed: An int32[2] seed.
        """
        return compute(batch, seed)
