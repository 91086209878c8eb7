"""A categorical with a mask of legal actions."""

from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability.python.distributions import Categorical

from tfa_ppo.distributions import _categorical
from tfa_ppo.errors import UserError

__all__ = ["MaskedCategorical"]


class MaskedCategorical(Categorical):
    """A categorical whose logits are `neg_inf` where `mask` is zero."""

    def __init__(
        self,
        logits: tf.Tensor,
        mask: tf.Tensor,
        probs: None = None,
        dtype: tf.DType = tf.int32,
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        neg_inf: float | None = -1e10,
        name: str = "MaskedCategorical",
    ) -> None:
        parameters = {key: value for key, value in locals().items() if key not in _NOT_PARAMETERS}
        if probs is not None:
            raise UserError("MaskedCategorical takes logits, not probs; pass their logarithm.")
        self._mask = tf.convert_to_tensor(mask)
        logits = tf.convert_to_tensor(logits, dtype_hint=tf.float32)
        lowest = tf.constant(logits.dtype.min if neg_inf is None else neg_inf, logits.dtype)
        logits = tf.where(tf.cast(self._mask, tf.bool), logits, lowest)
        super().__init__(
            logits,
            dtype=dtype,
            validate_args=validate_args,
            allow_nan_stats=allow_nan_stats,
            name=name,
        )
        self._parameters = parameters | {"logits": logits}

    @classmethod
    def _parameter_properties(
        cls, dtype: tf.DType, num_classes: int | None = None
    ) -> dict[str, Any]:
        return dict.fromkeys(("logits", "mask"), tfp.util.ParameterProperties(event_ndims=1))

    @property
    def mask(self) -> tf.Tensor:
        return self._mask

    def _entropy(self) -> tf.Tensor:
        return _categorical.entropy(self)


_NOT_PARAMETERS = ("self", "__class__")
