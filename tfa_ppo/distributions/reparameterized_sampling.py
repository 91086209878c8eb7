"""Differentiable sampling."""

import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability.python.distributions import Distribution

from tfa_ppo.distributions.gumbel_softmax import GumbelSoftmax
from tfa_ppo.errors import UserError

__all__ = ["sample"]


def sample(distribution: Distribution, reparam: bool = False, **kwargs: object) -> tf.Tensor:
    """Returns `distribution.sample(**kwargs)`.

    Args:
        distribution: A TFP distribution.
        reparam: If True, `distribution` must be fully reparameterized. If False, the samples of a
            `GumbelSoftmax` are converted to hard one-hot vectors.
        **kwargs: The arguments of `distribution.sample`.
    """
    reparameterized_type = tfp.distributions.FULLY_REPARAMETERIZED
    if reparam and distribution.reparameterization_type != reparameterized_type:
        raise UserError(f"{distribution.name} cannot be reparameterized; pass reparam=False.")
    samples = distribution.sample(**kwargs)
    is_hard = isinstance(distribution, GumbelSoftmax) and not reparam
    return distribution.convert_to_one_hot(samples) if is_hard else samples
