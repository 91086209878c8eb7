"""Seeds for stateless random ops, from a counter that is checkpointed.

XLA ignores `tf.random.set_seed`, so nothing in the library uses TensorFlow's stateful ops.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

_seed_override: contextvars.ContextVar[Callable[["RandomStream"], tf.Tensor] | None]
_seed_override = contextvars.ContextVar("seed_override", default=None)


class RandomStream(tf.Module):
    """A sequence of seeds, stored as a key and a counter.

    Args:
        seed: Determines the sequence. If None, it is drawn from TensorFlow's global generator.
        label: Distinguishes streams that share a seed. It is hashed into the key, so changing it
            changes the sequence.
    """

    def __init__(self, seed: int | None = None, label: str = "") -> None:
        super().__init__()
        with tf.init_scope():
            if seed is None and tf.executing_eagerly():
                seed = int(tf.random.uniform([], maxval=2**31 - 1, dtype=tf.int64))
            self.state = tf.Variable(
                _make_initial_state(seed, label), trainable=False, name="random_stream"
            )

    def reseed(self, seed: int, label: str = "") -> None:
        """Resets the state to that of `RandomStream(seed, label)`."""
        self.state.assign(_make_initial_state(seed, label))

    def next(self) -> tf.Tensor:
        """Returns a new int32[2] seed, and increments the counter."""
        override = _seed_override.get()
        if override is not None:
            return override(self)
        return tf.cast(self.state.assign_add(np.array([0, 1], np.int64)), tf.int32)

    def create_next_generator(self) -> np.random.Generator:
        """Returns a new NumPy generator, and increments the counter. Eager only."""
        return np.random.default_rng(self.state.assign_add(np.array([0, 1], np.int64)).numpy())


def _make_initial_state(seed: int | None, label: str) -> np.ndarray:
    """Returns the int64 `[key, counter]` of a new stream."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(label.encode()))
    return np.array([sequence.generate_state(1)[0] >> 1, 0], np.int64)


@contextlib.contextmanager
def override_seeds(get_seed: Callable[[RandomStream], tf.Tensor]) -> Iterator[None]:
    """Makes `stream.next()` return `get_seed(stream)` in the `with` body. Counters stay fixed."""
    token = _seed_override.set(get_seed)
    try:
        yield
    finally:
        _seed_override.reset(token)
