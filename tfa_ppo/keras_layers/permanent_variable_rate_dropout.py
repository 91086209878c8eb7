"""Dropout with a variable rate, which can remain active at inference."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfa_ppo._core import per_call_values
from tfa_ppo._core.random_stream import RandomStream

__all__ = ["PermanentVariableRateDropout"]


@tf.keras.utils.register_keras_serializable("tfa_ppo")
class PermanentVariableRateDropout(tf.keras.layers.Dropout):
    """`Dropout` whose `rate` may be a function, and which is active at inference if `permanent`."""

    def __init__(
        self, rate: float | Callable[[], tf.Tensor], permanent: bool = False, **kwargs: object
    ) -> None:
        super().__init__(0.0 if callable(rate) else rate, **kwargs)
        self.permanent = permanent
        self._schedule = rate if callable(rate) else None
        self._stream = RandomStream(self.seed, "dropout") if callable(rate) else None

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        training = bool(self.permanent or training)
        if self._schedule is None or self._stream is None or not training:
            return super().call(inputs, training=training)
        rate = tf.cast(per_call_values.evaluate(self._schedule), inputs.dtype)
        return tf.nn.experimental.stateless_dropout(
            inputs, rate, self._stream.next(), noise_shape=self.noise_shape
        )

    def get_config(self) -> dict[str, Any]:
        config = {"rate": self._schedule or self.rate, "permanent": self.permanent}
        return {**super().get_config(), **config}
