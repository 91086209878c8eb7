"""The result types of sampling."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import Nest


class SampleInfo(NamedTuple):
    """The state of an item and its table when it was sampled. `times_sampled` includes that."""

    key: int | np.ndarray | tf.Tensor
    probability: float | np.ndarray | tf.Tensor
    table_size: int | np.ndarray | tf.Tensor
    priority: float | np.ndarray | tf.Tensor
    times_sampled: int | np.ndarray | tf.Tensor

    @classmethod
    def tf_dtypes(cls) -> SampleInfo:
        """Returns the TensorFlow dtype of each field."""
        return cls(tf.uint64, tf.float64, tf.int64, tf.float64, tf.int32)

    @classmethod
    def tf_shapes(cls) -> SampleInfo:
        """Returns the shape of each field, all of which are scalars."""
        return cls._make(tf.TensorShape([]) for _ in cls._fields)

    @classmethod
    def zeros(cls) -> SampleInfo:
        """Returns an instance whose fields are all 0."""
        return cls(0, 0.0, 0, 0.0, 0)


class ReplaySample(NamedTuple):
    """The `SampleInfo` and the data of one sampled item."""

    info: SampleInfo
    data: Nest
