"""Ornstein-Uhlenbeck exploration noise, exported by `utils.common`."""

import tensorflow as tf

from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo.errors import UserError


class OUProcess(tf.Module):
    """Ornstein-Uhlenbeck noise: each call returns `x = (1 - damping) * x + N(0, stddev)`.

    Args:
      initial_value: The initial `x`, which determines the shape and dtype of the noise.
      damping: The rate of decay toward 0, between 0 and 1.
      stddev: The standard deviation of the Gaussian increment.
      seed: Seeds the increments.
      scope: The prefix of the variable's name, and the label of the random stream.
    """

    def __init__(
        self,
        initial_value: float | tf.Tensor,
        damping: float = 0.15,
        stddev: float = 0.2,
        seed: int | None = None,
        scope: str = "ornstein_uhlenbeck_noise",
    ) -> None:
        super().__init__()
        if not tf.is_tensor(damping) and not 0 <= damping <= 1:
            raise UserError(f"damping is {damping}; it must be between 0 and 1.")
        self._damping, self._stddev = damping, stddev
        self._stream = RandomStream(seed, scope)
        self._x = tf.Variable(initial_value, trainable=False, name=f"{scope}/x")

    def __call__(self) -> tf.Tensor:
        x = self._x
        noise = tf.random.stateless_normal(tf.shape(x), self._stream.next(), dtype=x.dtype)
        return tf.identity(x.assign((1 - self._damping) * x + self._stddev * noise))


def ornstein_uhlenbeck_process(
    initial_value: float | tf.Tensor,
    damping: float = 0.15,
    stddev: float = 0.2,
    seed: int | None = None,
    scope: str = "ornstein_uhlenbeck_noise",
) -> OUProcess:
    """Returns an `OUProcess` with these arguments; each call of it returns the next noise value."""
    return OUProcess(initial_value, damping, stddev, seed, scope)
