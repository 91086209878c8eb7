"""A relaxed categorical distribution with differentiable samples."""

import tensorflow as tf
import tensorflow_probability as tfp

__all__ = ["GumbelSoftmax"]

_EPSILON = 1e-10  # A sample may round to 0, where the density has no logarithm.


class GumbelSoftmax(tfp.distributions.RelaxedOneHotCategorical):
    """Samples are soft one-hot vectors. The mode is a hard one, of `dtype`.

    `log_prob` gives the relaxed density of a soft vector, and the categorical's probability of a
    hard one.
    """

    def __init__(
        self,
        temperature: float | tf.Tensor,
        logits: tf.Tensor | None = None,
        probs: tf.Tensor | None = None,
        dtype: tf.DType = tf.int32,
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        name: str = "GumbelSoftmax",
    ) -> None:
        super().__init__(temperature, logits, probs, validate_args, allow_nan_stats, name)
        self._output_dtype = dtype
        self._parameters = {**self.parameters, "dtype": dtype}

    def convert_to_one_hot(self, samples: tf.Tensor) -> tf.Tensor:
        """Returns the one-hot vector of the largest entry of each of `samples`."""
        return tf.one_hot(tf.argmax(samples, -1), tf.shape(samples)[-1], dtype=self._output_dtype)

    def _mode(self) -> tf.Tensor:
        return self.convert_to_one_hot(self.logits_parameter())

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        if value.dtype == self.dtype:
            return super()._log_prob(value + _EPSILON)
        log_probabilities = tf.nn.log_softmax(self.logits_parameter())
        selected_log_probabilities = tf.math.multiply_no_nan(
            log_probabilities, tf.cast(value, self.dtype)
        )
        return tf.reduce_sum(selected_log_probabilities, -1)
