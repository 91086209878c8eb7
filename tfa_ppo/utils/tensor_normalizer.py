"""Running means and variances of nests of tensors.

Statistics are float64, so counts stay exact past 2^24 samples. Before its first update a
normalizer only clips. Results are floats whatever the spec's dtype.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ReplicaSum, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs import tensor_spec as tensor_specs
from tfa_ppo.utils.common import create_variable as create_variable

__all__ = [
    "EMATensorNormalizer",
    "StreamingTensorNormalizer",
    "TensorNormalizer",
    "create_variable",
    "kahan_summation",
    "parallel_variance_calculation",
]


class TensorNormalizer(tf.Module):
    """The base class of normalizers, whose subclasses compute the mean and the variance."""

    def __init__(self, tensor_spec: SpecNest, scope: str = "normalize_tensor") -> None:
        super().__init__()
        # A namespace keeps tf.Module from wrapping the dicts of the spec.
        self._specs = SimpleNamespace(nest=tensor_specs.from_spec(tensor_spec), scope=scope)

    def _get_tracked_specs(self) -> dict[int, tf.TensorSpec]:
        """Returns the specs of the normalized leaves, by index in the flattened nest."""
        return dict(enumerate(tf.nest.flatten(self._specs.nest)))

    def _create_variables(self, name: str, value: float) -> list[tf.Variable]:
        """Returns a float64 variable filled with `value` for each tracked leaf."""
        name = f"{self._specs.scope}/{name}"
        return [
            tf.Variable(tf.constant(value, tf.float64, spec.shape), trainable=False, name=name)
            for spec in self._get_tracked_specs().values()
        ]

    def _pack_tracked_leaves(self, leaves: Sequence[tf.Tensor]) -> ValueNest:
        """Packs one value per tracked leaf like the spec, with None for other leaves."""
        flat: list[tf.Tensor | None] = [None] * len(tf.nest.flatten(self._specs.nest))
        for index, leaf in zip(self._get_tracked_specs(), leaves, strict=True):
            flat[index] = leaf
        return tf.nest.pack_sequence_as(self._specs.nest, flat)

    def _leaves(self, tensor: ValueNest) -> list[tf.Tensor]:
        """Returns the tracked leaves of `tensor`, validated against their specs."""
        tf.nest.assert_same_structure(self._specs.nest, tensor, check_types=False)
        flat = tf.nest.flatten(tensor)
        leaves = []
        for index, spec in self._get_tracked_specs().items():
            leaf = tf.convert_to_tensor(flat[index], dtype_hint=spec.dtype)
            inner = leaf.shape[max(leaf.shape.rank - spec.shape.rank, 0) :]
            has_valid_dtype = self._accepts_dtype(leaf.dtype, spec.dtype)
            if not (has_valid_dtype and inner.is_compatible_with(spec.shape)):
                raise UserError(
                    f"The normalizer got {leaf.dtype.name} {leaf.shape} for leaf {index}; pass "
                    f"{spec.dtype.name} with a shape that ends in {spec.shape}."
                )
            leaves.append(leaf)
        return leaves

    def _accepts_dtype(self, actual: tf.DType, expected: tf.DType) -> bool:
        return actual == expected

    def update(self, tensor: ValueNest, outer_dims: Sequence[int] = (0,)) -> tf.Operation:
        """Adds samples to the statistics."""
        raise NotImplementedError

    def _get_moments(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Returns the mean and the variance of each tracked leaf."""
        raise NotImplementedError

    def normalize(
        self,
        tensor: ValueNest,
        clip_value: float = 5.0,
        center_mean: bool = True,
        variance_epsilon: float | None = 1e-3,
    ) -> Nest:
        """Returns `(tensor - mean) / sqrt(variance + epsilon)`, clipped if `clip_value` > 0.

        Args:
          tensor: A nest with any outer dimensions.
          clip_value: The maximum absolute value of the result; 0 or less disables clipping.
          center_mean: Whether to subtract the mean.
          variance_epsilon: Added to the variance. With None, the result is float32 and invariant to
            the scale of the data.
        """
        flat = tf.nest.flatten(tensor)
        tracked = zip(
            self._get_tracked_specs(), self._leaves(tensor), self._get_moments(), strict=True
        )
        for index, leaf, (mean, variance) in tracked:
            mean = mean if center_mean else None
            if variance_epsilon is None:
                leaf = _standardize(leaf, mean, variance)
            else:
                leaf = _standardize_with_epsilon(leaf, mean, variance, variance_epsilon)
            if clip_value > 0:
                leaf = tf.maximum(tf.minimum(leaf, clip_value), -clip_value)
            flat[index] = leaf
        return tf.nest.pack_sequence_as(tensor, flat)


def _standardize_with_epsilon(
    leaf: tf.Tensor, mean: tf.Tensor | None, variance: tf.Tensor, epsilon: float
) -> tf.Tensor:
    """Applies TF-Agents' formula in the leaf's float dtype, or in float32 for integers."""
    dtype = leaf.dtype if leaf.dtype.is_floating else tf.float32
    leaf = tf.cast(leaf, dtype)
    if mean is not None:
        leaf -= tf.cast(mean, dtype)
    return leaf * tf.math.rsqrt(tf.cast(variance, dtype) + epsilon)


def _standardize(leaf: tf.Tensor, mean: tf.Tensor | None, variance: tf.Tensor) -> tf.Tensor:
    """Returns the standardized `leaf` as float32, subtracting `mean` first to preserve precision.

    An element with zero variance is only centered.
    """
    if mean is not None and leaf.dtype in (tf.int32, tf.uint32, tf.int64):
        # In integers, because LiteRT has no float64 arithmetic.
        integer_mean = tf.cast(mean, tf.int64)
        leaf, mean = (
            tf.cast(leaf, tf.int64) - integer_mean,
            mean - tf.cast(integer_mean, tf.float64),
        )
    dtype = tf.float64 if leaf.dtype in (tf.float64, tf.uint64) else tf.float32
    leaf = tf.cast(leaf, dtype)
    if mean is not None:
        leaf -= tf.cast(mean, dtype)
    deviation = tf.cast(tf.sqrt(variance), dtype)
    return tf.cast(leaf / tf.where(deviation > 0, deviation, tf.ones([], dtype)), tf.float32)


class StreamingTensorNormalizer(TensorNormalizer):
    """Normalizes by the mean and variance of everything seen so far."""

    def __init__(self, tensor_spec: SpecNest, scope: str = "normalize_tensor") -> None:
        super().__init__(tensor_spec, scope)
        self._count = self._create_variables("count", 0.0)
        self._avg = self._create_variables("avg", 0.0)
        self._m2 = self._create_variables("m2", 0.0)

    @property
    def variables(self) -> tuple[Nest, ...]:
        """Nests of count, mean, summed squared deviations and their carry (0 in float64)."""
        carry = [tf.zeros_like(m2) for m2 in self._m2]
        return tuple(
            self._pack_tracked_leaves(leaves)
            for leaves in (self._count, self._avg, self._m2, carry)
        )

    def _get_moments(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Returns each leaf's mean and population variance, which is 1 below two samples."""
        # One sample has zero variance, which would saturate the next input, so add 1.
        return [
            (avg, (m2 + tf.cast(count < 2, tf.float64)) / tf.maximum(count, 1))
            for count, avg, m2 in zip(self._count, self._avg, self._m2, strict=True)
        ]

    def update(
        self,
        tensor: ValueNest,
        outer_dims: Sequence[int] = (0,),
        *,
        valid: tf.Tensor | None = None,
        total: ReplicaSum | None = None,
    ) -> tf.Operation:
        """Adds the samples in `tensor` to the running count, mean and variance.

        Args:
            tensor: A nest with any outer dimensions.
            outer_dims: Unused: the outer dimensions follow from the spec.
            valid: Booleans shaped like the outer dimensions. False samples are excluded.
            total: Sums a nest of tensors over the workers of a distributed run.
        """
        leaves = self._leaves(tensor)
        if not leaves:
            return tf.no_op()
        total = total or (lambda nest: nest)
        samples = list(zip(leaves, self._get_sample_masks(leaves, valid), strict=True))
        # Two passes, the second about the new mean: one pass would lose the variance of data
        # whose mean is far larger than its standard deviation.
        sums = total(
            [
                _sum_central_moment(x, mean, 1, mask)
                for (x, mask), mean in zip(samples, self._avg, strict=True)
            ]
        )
        shifts = [
            deviations / tf.maximum(count + added_count, 1)
            for count, (added_count, deviations) in zip(self._count, sums, strict=True)
        ]
        means = [mean + shift for mean, shift in zip(self._avg, shifts, strict=True)]
        squares = total(
            [
                _sum_central_moment(x, mean, 2, mask)
                for (x, mask), mean in zip(samples, means, strict=True)
            ]
        )
        assign_ops = []
        for index, (added_count, square) in enumerate(squares):
            count, shift = self._count[index], shifts[index]
            assign_ops.append(self._m2[index].assign_add(square + count * shift * shift))
            assign_ops.append(self._avg[index].assign(means[index]))
            assign_ops.append(count.assign(count + added_count))
        return tf.group(assign_ops)

    def _get_sample_masks(
        self, leaves: Sequence[tf.Tensor], valid: tf.Tensor | None
    ) -> list[tf.Tensor | None]:
        """Returns, for each tracked leaf, the mask of the samples that count; None for all."""
        return [valid] * len(leaves)

    def reset(self) -> list[tf.Tensor]:
        """Resets the statistics to those of no samples."""
        return [v.assign(tf.zeros_like(v)) for v in (*self._count, *self._avg, *self._m2)]


def _sum_central_moment(
    leaf: tf.Tensor, center: tf.Tensor, power: int, valid: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the count of samples shaped like `center`, and their sum of `(x - center)^power`."""
    row_count = 1 if valid is None else tf.size(valid)
    samples = tf.reshape(tf.cast(leaf, tf.float64), [row_count, -1, *center.shape]) - center
    if valid is not None:
        valid_mask = tf.reshape(valid, [-1, 1] + [1] * center.shape.rank)
        samples = tf.where(valid_mask, samples, tf.zeros([], tf.float64))
        row_count = tf.reduce_sum(tf.cast(valid_mask, tf.int32))
    count = tf.cast(row_count, tf.float64) * tf.cast(tf.shape(samples)[1], tf.float64)
    return count, tf.reduce_sum(samples if power == 1 else tf.square(samples), [0, 1])


class EMATensorNormalizer(TensorNormalizer):
    """Normalizes by exponential moving averages of the mean and the variance."""

    def __init__(
        self,
        tensor_spec: SpecNest,
        scope: str = "normalize_tensor",
        norm_update_rate: float = 0.001,
    ) -> None:
        super().__init__(tensor_spec, scope)
        self._rate = norm_update_rate
        self._mean = self._create_variables("mean", 0.0)
        self._variance = self._create_variables("var", 1.0)

    @property
    def variables(self) -> tuple[Nest, ...]:
        """Nests of mean and variance."""
        return self._pack_tracked_leaves(self._mean), self._pack_tracked_leaves(self._variance)

    def _get_moments(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        return list(zip(self._mean, self._variance, strict=True))

    def update(self, tensor: ValueNest, outer_dims: Sequence[int] = (0,)) -> tf.Operation:
        """Moves the averages towards those of `tensor` over the axes `outer_dims`."""
        assign_ops = []
        for leaf, (mean, variance) in zip(self._leaves(tensor), self._get_moments(), strict=True):
            deviation = tf.cast(leaf, tf.float64) - mean
            batch_variance = tf.reduce_mean(tf.square(deviation), outer_dims)
            assign_ops.append(variance.assign_add(self._rate * (batch_variance - variance)))
            assign_ops.append(mean.assign_add(self._rate * tf.reduce_mean(deviation, outer_dims)))
        return tf.group(assign_ops)


def kahan_summation(
    accumulator: tf.Tensor, carry: tf.Tensor, value: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Adds `value`, and returns the sum and the new `carry`, which is its rounding error."""
    corrected = value - carry
    total = accumulator + corrected
    return total, (total - accumulator) - corrected


def parallel_variance_calculation(
    n_a: tf.Tensor,
    avg_a: tf.Tensor,
    m2_a: tf.Tensor,
    n_b: tf.Tensor,
    avg_b: tf.Tensor,
    m2_b: tf.Tensor,
    m2_b_c: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """Merges the count, mean and sum of squared deviations of two samples (Chan et al., 1979).

    `m2_b_c` and the last result are the `kahan_summation` carry of that sum.
    """
    count, mean_difference = n_a + n_b, avg_a - avg_b
    m2_increment = m2_a + mean_difference * mean_difference * n_a * n_b / count
    return (
        count,
        avg_b + mean_difference * n_a / count,
        *kahan_summation(m2_b, m2_b_c, m2_increment),
    )
