"""A categorical that does not start at 0."""

import numpy as np
import tensorflow as tf

from tfa_ppo.distributions import _categorical
from tfa_ppo.errors import UserError

__all__ = ["ShiftedCategorical"]


class ShiftedCategorical(_categorical.ShiftedCategorical):
    """A categorical over `shift, shift + 1, ...`, where `shift` is a constant."""

    def __init__(
        self,
        logits: tf.Tensor | None = None,
        probs: tf.Tensor | None = None,
        dtype: tf.DType = tf.int32,
        force_probs_to_zero_outside_support: bool = False,
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        shift: int | np.ndarray | None = None,
        name: str = "ShiftedCategorical",
    ) -> None:
        if shift is None or (logits is None) == (probs is None):
            raise UserError("ShiftedCategorical needs a shift, and either logits or probs.")
        if force_probs_to_zero_outside_support or validate_args:
            raise UserError(
                "ShiftedCategorical requires validate_args=False and "
                "force_probs_to_zero_outside_support=False."
            )
        if logits is None:
            logits = _categorical.convert_probabilities_to_logits(probs)
        super().__init__(logits, np.asarray(tf.get_static_value(shift)).tolist(), dtype, name)
        self._parameters = {"logits": logits, "dtype": dtype, "shift": shift, "name": name}

    @property
    def shift(self) -> int | np.ndarray:
        return self._parameters["shift"]
