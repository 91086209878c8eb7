"""Keeps float64 observations unrounded until the normalizer has subtracted their mean.

Networks and mask splitters receive float32. So does an exported model, for each field whose
standardized value does not depend on the digits that float32 lacks.
"""

from collections.abc import Container, Sequence

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core.nests import ReplicaSum, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime.adapters.env_adapter import convert_py_spec
from tfa_ppo.agents.ppo._normalizers import ObservationNormalizer
from tfa_ppo.specs import tensor_spec
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.typing.types import Splitter
from tfa_ppo.utils import tensor_normalizer

# A standard deviation up to this fraction of the mean is float64 rounding error, not a signal.
_NOISE_FLOOR = 8 * float(np.finfo(np.float64).eps)
# The largest acceptable error from rounding an input to float32, in standard deviations.
_MAX_ROUNDING_ERROR = 1e-3


def is_enabled(config: PPOConfig, observation_spec: SpecNest) -> bool:
    """Whether `observation_spec` has a float64 field, which the run does not round."""
    has_float64 = any(spec.dtype == tf.float64 for spec in tree.flatten(observation_spec))
    return has_float64 and not config._options.task.round_float64_observations


def round_specs(specs: SpecNest, excluded_indices: Container[int] = ()) -> SpecNest:
    """Replaces each float64 tensor spec by a float32 one, except at the flat `excluded_indices`."""
    leaves = [
        tensor_spec.from_spec(convert_py_spec(spec))
        if spec.dtype == tf.float64 and index not in excluded_indices
        else spec
        for index, spec in enumerate(tree.flatten(specs))
    ]
    return tree.unflatten_as(specs, leaves)


def round_splitter_input(splitter: Splitter) -> Splitter:
    """Returns `splitter` preceded by a cast of float64 fields to float32."""
    return lambda observation: splitter(_round_values(observation))


def _round_values(values: ValueNest) -> ValueNest:
    """Casts the float64 leaves of `values` to float32, and leaves the others unchanged."""
    return tf.nest.map_structure(
        lambda leaf: tf.cast(leaf, tf.float32) if tf.as_dtype(leaf.dtype) == tf.float64 else leaf,
        values,
    )


class Float64Normalizer(ObservationNormalizer):
    """Takes float64 or float32 for a float64 field, and returns float32 for it."""

    @property
    def output_spec(self) -> SpecNest:
        return round_specs(super().output_spec)

    def normalize(
        self,
        tensor: ValueNest,
        clip_value: float | None = None,
        center_mean: bool = True,
        variance_epsilon: float | None = None,
    ) -> ValueNest:
        return _round_values(super().normalize(tensor, clip_value, center_mean, variance_epsilon))

    def update(
        self,
        tensor: ValueNest,
        outer_dims: Sequence[int] = (0,),
        *,
        valid: tf.Tensor | None = None,
        total: ReplicaSum | None = None,
    ) -> tf.Operation:
        """Centers the first update on the batch mean, which cancels that mean's rounding error.

        A constant element would otherwise get this error as its standard deviation.
        """
        leaves = self._leaves(tensor)
        samples = zip(leaves, self._avg, self._get_sample_masks(leaves, valid), strict=True)
        sums = [
            tensor_normalizer._sum_central_moment(leaf, mean, 1, mask)
            for leaf, mean, mask in samples
        ]
        sums = total(sums) if total and sums else sums
        for mean, count, (sample_count, offset_sum) in zip(
            self._avg, self._count, sums, strict=True
        ):
            mean.assign(tf.where(count > 0, mean, mean + offset_sum / tf.maximum(sample_count, 1)))
        return super().update(tensor, outer_dims, valid=valid, total=total)

    def get_float64_indices(self) -> set[int]:
        """Returns the flat indices of the float64 fields that float32 inputs would distort."""
        indices = set()
        tracked = zip(self._get_tracked_specs().items(), self._get_moments(), strict=True)
        for (index, spec), (mean, variance) in tracked:
            magnitude, deviation = np.abs(mean.numpy()), np.sqrt(variance.numpy())
            error = magnitude * float(np.finfo(np.float32).eps) / 2
            is_distorted = (deviation > 0) & (error > _MAX_ROUNDING_ERROR * deviation)
            overflows = magnitude + deviation > float(np.finfo(np.float32).max) / 100
            underflows = (deviation > 0) & (deviation < float(np.finfo(np.float32).tiny) * 100)
            if spec.dtype == tf.float64 and np.any(is_distorted | overflows | underflows):
                indices.add(index)
        return indices

    def _accepts_dtype(self, actual: tf.DType, expected: tf.DType) -> bool:
        return actual == expected or (actual, expected) == (tf.float32, tf.float64)

    def _get_moments(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Returns each `(mean, variance)`; a float64 variance that is rounding error becomes 0."""
        return [
            (mean, variance * tf.cast(variance > tf.square(_NOISE_FLOOR * mean), tf.float64))
            if spec.dtype == tf.float64
            else (mean, variance)
            for spec, (mean, variance) in zip(
                self._get_tracked_specs().values(), super()._get_moments(), strict=True
            )
        ]
