"""Scales down the actor's optimizer steps while updates change the policy too much.

The policy change for a given learning rate depends on the number of actions, their noise and the
observations, and varies during training. The KL divergence measures that change directly. It does
not describe the critic, whose steps are not scaled.
"""

import tensorflow as tf

from tfa_ppo.typing.types import FloatOrReturningFloat

# One update's KL is noisy, so the step scale follows it with a low gain and a bounded factor.
_GAIN, _MIN_FACTOR, _MAX_FACTOR = 0.15, 0.7, 1.2
_MIN_STEP_SCALE = 0.01
_KL_EPSILON = 1e-9


class KlStepController(tf.Module):
    """Adapts a scale on the actor's steps to a desired KL divergence, for any optimizer.

    Args:
        learning_rate: The optimizer's learning rate, or a function that returns it.
        kl_per_rate: The desired KL divided by the learning rate, so that both decay together.
        initial_step_scale: The scale of the first update, before any KL has been measured.

    Attributes:
        share: The step scale, at most 1. Checkpoints store it under this name.
    """

    def __init__(
        self,
        learning_rate: FloatOrReturningFloat,
        kl_per_rate: float,
        initial_step_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self._rate = learning_rate if callable(learning_rate) else lambda: learning_rate
        self._kl_per_rate = kl_per_rate
        self.share = tf.Variable(initial_step_scale, trainable=False, name="rate_share")

    def update_step_scale(self, kl: tf.Tensor, is_valid: tf.Tensor) -> None:
        """Adjusts the step scale for the `kl` of one update, unless `is_valid` is false."""
        desired_kl = self._kl_per_rate * self._rate()
        factor = ((desired_kl + _KL_EPSILON) / (tf.maximum(kl, 0.0) + _KL_EPSILON)) ** _GAIN
        step_scale = self.share * tf.clip_by_value(factor, _MIN_FACTOR, _MAX_FACTOR)
        self.share.assign(
            tf.where(is_valid, tf.clip_by_value(step_scale, _MIN_STEP_SCALE, 1.0), self.share)
        )
