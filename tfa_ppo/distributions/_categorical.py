"""Categorical distributions for integer actions, one for each element of the action.

Logits are `[outer..., *action_shape, max_choices]`. An element with fewer choices is padded with
`MASKED`, the logit of an illegal action.
"""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from numpy.typing import ArrayLike
from tensorflow_probability.python.distributions import Categorical

from tfa_ppo.errors import UserError
from tfa_ppo.utils._batch_squash import get_dimensions

# Finite, so that 0 * log(0) is 0 in entropies, divergences and their gradients.
MASKED = -1e9
_MAX_LOGIT = -MASKED / 2
_MIN_PROBABILITY = 1e-30
_MAX_CHOICES = 2**20


class ShiftedCategorical(Categorical):
    """A categorical over `minimum, minimum + 1, ...`, where `minimum` may differ by element."""

    def __init__(
        self,
        logits: tf.Tensor,
        minimum: ArrayLike,
        dtype: tf.DType = tf.int32,
        name: str = "ShiftedCategorical",
    ) -> None:
        super().__init__(logits=logits, dtype=dtype, name=name)
        self._minimum = minimum
        self._parameters = {"logits": logits, "minimum": minimum, "dtype": dtype, "name": name}

    @classmethod
    def _parameter_properties(
        cls, dtype: tf.DType, num_classes: int | None = None
    ) -> dict[str, Any]:
        return {"logits": tfp.util.ParameterProperties(event_ndims=1)}

    @property
    def minimum(self) -> ArrayLike:
        return self._minimum

    def _sample_n(self, n: tf.Tensor, seed: tf.Tensor | None = None) -> tf.Tensor:
        return _index_to_action(self, super()._sample_n(n, seed))

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        return log_prob(self, value)

    def _cdf(self, value: tf.Tensor) -> tf.Tensor:
        return super()._cdf(value - tf.cast(self.minimum, value.dtype))

    def _mode(self) -> tf.Tensor:
        return mode(self)


def count_choices(spec: tf.TensorSpec) -> np.ndarray:
    """Returns the number of values that each element of an integer action can take."""
    if not hasattr(spec, "maximum"):
        raise UserError(f"The integer action {spec} has no bounds; give it a bounded spec.")
    counts = np.asarray(spec.maximum, np.float64) - np.asarray(spec.minimum, np.float64) + 1
    if counts.max() > _MAX_CHOICES:
        raise UserError(
            f"An integer action from {np.min(spec.minimum)} to {np.max(spec.maximum)} has too many "
            f"values (the limit is {_MAX_CHOICES}); narrow it or make it a float."
        )
    return np.broadcast_to(counts.astype(np.int64), tuple(spec.shape))


def get_valid_mask(spec: tf.TensorSpec) -> np.ndarray:
    """Returns a bool array `[*spec.shape, max_choices]` that is False at the padding."""
    counts = count_choices(spec)
    return np.arange(counts.max()) < counts[..., None]


def reshape_by_element(flat: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    """Reshapes `flat` from `[outer..., total_choices]` to `[outer..., *spec.shape, max_choices]`.

    The padding repeats an element's last entry, so the caller must mask it.
    """
    valid_mask = get_valid_mask(spec)
    if valid_mask.ndim == 1:
        return flat
    if not valid_mask.all():
        flat = tf.gather(flat, np.cumsum(valid_mask, dtype=np.int32) - 1, axis=flat.shape.rank - 1)
    outer_shape = [-1] if flat.shape.rank == 2 else get_dimensions(flat)[:-1]
    return tf.reshape(flat, [*outer_shape, *valid_mask.shape])


def mask_logits(logits: tf.Tensor, allowed: tf.Tensor | np.ndarray) -> tf.Tensor:
    """Returns `MASKED` where `allowed` is False, and elsewhere `logits` clipped far above it.

    An allowed action therefore outranks every masked one, even if its logit is NaN or -inf.
    """
    if logits.dtype.size < 4:  # Half precision cannot hold MASKED.
        logits = tf.cast(logits, tf.float32)
    lowest, masked = (tf.constant(x, logits.dtype) for x in (-_MAX_LOGIT, MASKED))
    clipped = tf.maximum(tf.minimum(logits, _MAX_LOGIT), lowest)
    # tf2onnx implements `where` by multiplication, which propagates NaN, unless the condition is
    # exactly this NaN test.
    return tf.where(allowed, tf.where(tf.not_equal(logits, logits), lowest, clipped), masked)


def create_for_spec(logits: tf.Tensor, spec: tf.TensorSpec) -> Categorical:
    """Returns the categorical over `spec`; `logits` is `[outer..., *spec.shape, max_choices]`."""
    valid_mask = get_valid_mask(spec)
    if not valid_mask.all():
        logits = mask_logits(logits, valid_mask)
    if np.any(spec.minimum):
        return ShiftedCategorical(logits, np.asarray(spec.minimum).tolist(), spec.dtype)
    return Categorical(logits=logits, dtype=spec.dtype)


def with_logits(distribution: Categorical, logits: tf.Tensor) -> Categorical:
    """Returns a categorical with `logits`, over the same actions as `distribution`."""
    if isinstance(distribution, ShiftedCategorical):
        return ShiftedCategorical(logits, distribution.minimum, distribution.dtype)
    return Categorical(logits=logits, dtype=distribution.dtype)


def convert_probabilities_to_logits(probabilities: tf.Tensor) -> tf.Tensor:
    """Returns `log(probabilities)`, with a finite value and gradient where they underflow to 0."""
    return tf.math.log(tf.maximum(probabilities, _MIN_PROBABILITY))


def get_logits(distribution: Categorical) -> tf.Tensor:
    """Returns the logits of `distribution`, also if it was built from probabilities."""
    if distribution.logits is None:
        return convert_probabilities_to_logits(distribution.probs)
    return tf.convert_to_tensor(distribution.logits)


def log_prob(distribution: Categorical, action: tf.Tensor) -> tf.Tensor:
    """Returns the log-probability of each element of `action`.

    It uses a mask instead of a gather, whose gradient is a scatter that is slow under XLA.
    """
    log_probs = tf.nn.log_softmax(get_logits(distribution))
    action = tf.convert_to_tensor(action)
    if action.dtype not in (tf.int32, tf.int64):
        action = tf.cast(action, tf.int32)
    minimum = np.asarray(getattr(distribution, "minimum", 0))
    values = minimum[..., None] + np.arange(log_probs.shape[-1])
    is_selected = tf.equal(tf.expand_dims(action, -1), tf.constant(values, action.dtype))
    return tf.reduce_sum(tf.where(is_selected, log_probs, tf.zeros((), log_probs.dtype)), -1)


def entropy(distribution: Categorical) -> tf.Tensor:
    """Returns the entropy of each element, which is finite even with logits of -inf."""
    log_probs = _compute_finite_log_probs(distribution)
    return -tf.reduce_sum(tf.exp(log_probs) * log_probs, -1)


def kl(old: Categorical, new: Categorical) -> tf.Tensor:
    """Returns KL(`old` || `new`) for each element."""
    old_log_probs, new_log_probs = _compute_finite_log_probs(old), _compute_finite_log_probs(new)
    return tf.reduce_sum(tf.exp(old_log_probs) * (old_log_probs - new_log_probs), -1)


def sample(distribution: Categorical, seed: tf.Tensor) -> tf.Tensor:
    """Samples by the Gumbel-max trick. The noise is bounded, so a masked action never wins."""
    logits = get_logits(distribution)
    uniform = tf.random.stateless_uniform(tf.shape(logits), seed, dtype=logits.dtype)
    return _argmax_action(
        distribution, logits - tf.math.log(-tf.math.log(tf.maximum(uniform, _MIN_PROBABILITY)))
    )


def mode(distribution: Categorical) -> tf.Tensor:
    return _argmax_action(distribution, get_logits(distribution))


def _compute_finite_log_probs(distribution: Categorical) -> tf.Tensor:
    """Returns log-probabilities of at least `MASKED`; a user's network may output -inf."""
    return tf.maximum(tf.nn.log_softmax(get_logits(distribution)), MASKED)


def _argmax_action(distribution: Categorical, scores: tf.Tensor) -> tf.Tensor:
    """Returns the action value of `distribution` with the highest of `scores` on the last axis."""
    index_type = tf.int64 if distribution.dtype == tf.int64 else tf.int32
    return _index_to_action(distribution, tf.argmax(scores, -1, output_type=index_type))


def _index_to_action(distribution: Categorical, index: tf.Tensor) -> tf.Tensor:
    """Adds any `minimum` of `distribution` to `index`, and casts the sum to its dtype."""
    if isinstance(distribution, ShiftedCategorical):
        index += tf.constant(distribution.minimum, index.dtype)
    return tf.cast(index, distribution.dtype)
