"""Counter-based random numbers that cost a few fused integer operations under XLA."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo.typing.types import Float, Int

# SplitMix64 (Steele, Lea and Flood, 2014): a counter with this odd stride, then a bit mixer.
_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_MIXER = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_FLOAT_BITS = 24

_Bound = Float | Sequence[float]


def create_counters(seed: int, indices: range) -> np.ndarray:
    """Returns one int64 counter per index, which depends on `seed` but not on the batch size."""
    sequences = [np.random.SeedSequence(seed, spawn_key=(index,)) for index in indices]
    return np.concatenate([sequence.generate_state(1, np.uint64) for sequence in sequences]).view(
        np.int64
    )


def advance_counters(counters: tf.Tensor) -> tf.Tensor:
    """Returns the int64 `counters` plus the SplitMix64 stride, modulo 2**64."""
    return tf.bitcast(tf.bitcast(counters, tf.uint64) + _STRIDE, tf.int64)


class Random:
    """The random numbers of one step. Each call returns new ones, as `[batch_size, *shape]`.

    They depend only on the environments' counters, so they are reproducible under XLA, which
    ignores `tf.random.set_seed`, and after a checkpoint is restored.
    """

    def __init__(self, counters: tf.Tensor) -> None:
        self._counters = tf.bitcast(counters, tf.uint64)
        # Gives each number of a step a fixed offset from the counter, far from the other offsets.
        self._offsets = np.random.PCG64(0)

    @property
    def batch_size(self) -> int:
        return self._counters.shape[0]

    def uniform(
        self, shape: Sequence[int] = (), low: _Bound = 0.0, high: _Bound = 1.0
    ) -> tf.Tensor:
        """Samples float32 values between `low` and `high`, which broadcast against `shape`."""
        integers = tf.cast(self._sample_bits(shape, _FLOAT_BITS), tf.int32)
        low, high = tf.cast(low, tf.float32), tf.cast(high, tf.float32)
        return low + tf.cast(integers, tf.float32) * ((high - low) * 2.0**-_FLOAT_BITS)

    def normal(self, shape: Sequence[int] = ()) -> tf.Tensor:
        """Samples standard normal float32 values."""
        radius = tf.sqrt(-2 * tf.math.log(1 - self.uniform(shape)))
        return radius * tf.cos(self.uniform(shape, 0, 2 * math.pi))

    def integers(self, shape: Sequence[int], count: Int) -> tf.Tensor:
        """Samples int32 values from 0 to `count - 1`."""
        scaled = self._sample_bits(shape, 32) * tf.cast(count, tf.uint64)
        return tf.cast(_shift_right(scaled, 32), tf.int32)

    def _sample_bits(self, shape: Sequence[int], width: int) -> tf.Tensor:
        """Returns uint64 values whose lowest `width` bits are random."""
        counters = tf.reshape(self._counters, [self.batch_size] + [1] * len(shape))
        bits = counters + self._offsets.random_raw((1, *shape))
        for shift, multiplier in _MIXER:
            bits = tf.bitwise.bitwise_xor(bits, _shift_right(bits, shift)) * np.uint64(multiplier)
        return _shift_right(bits, 64 - width)


def _shift_right(bits: tf.Tensor, bit_count: int) -> tf.Tensor:
    return tf.bitwise.right_shift(bits, tf.constant(bit_count, tf.uint64))
