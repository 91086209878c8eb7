"""Operations that dispatch to TensorFlow or NumPy by the type of their input."""

import pprint
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tfa_ppo.utils import nest_utils

if TYPE_CHECKING:
    from tensorflow import Tensor
else:
    Tensor = Any

type Numbers = float | np.ndarray | Tensor
type Sizes = Sequence[Numbers] | Tensor


class _ArrayOps:
    shape = staticmethod(np.shape)
    concat = staticmethod(np.concatenate)
    where = staticmethod(np.where)

    @staticmethod
    def to_float(value: Numbers) -> Any:
        return np.asarray(value, np.float32)

    @staticmethod
    def fill(shape: Sequence[int], value: Numbers, dtype: npt.DTypeLike) -> np.ndarray:
        return np.full(shape, value, dtype)


class _TensorOps:
    def __init__(self) -> None:
        import tensorflow as tf

        self._tf = tf
        self.concat = tf.concat
        self.where = tf.where

    def shape(self, value: Tensor) -> list[Any]:
        """Returns each size of `value` as an int if it is static, or else as a tensor."""
        return [
            self._tf.shape(value)[axis] if size is None else size
            for axis, size in enumerate(value.shape)
        ]

    def to_float(self, value: Numbers) -> Any:
        """Returns a tensor unchanged, and converts any other `value` to a float32 tensor."""
        dtype = None if self._tf.is_tensor(value) else self._tf.float32
        return self._tf.convert_to_tensor(value, dtype)

    def fill(self, shape: Sizes, value: Numbers, dtype: npt.DTypeLike) -> Any:
        """Returns `value` as a `dtype` tensor broadcast to `shape`, which may hold tensors."""
        tf = self._tf
        value = tf.convert_to_tensor(value, dtype)
        if tf.is_tensor(shape):
            return tf.broadcast_to(value, shape)
        sizes = [tf.reshape(size, []) if tf.is_tensor(size) else size for size in shape]
        return tf.broadcast_to(value, sizes) if sizes else value


def get_ops(*nests: object) -> Any:
    """Returns the tensor operations if any leaf is a tensor, else the NumPy ones."""
    if len(nests) == 1 and type(nests[0]) is np.ndarray:  # As at most steps of an environment.
        return _ArrayOps
    return _TensorOps() if nest_utils.has_tensors(*nests) else _ArrayOps


def slice_time(leaf: Tensor, time_index: int | slice) -> Any:
    """Returns `leaf[:, time_index]`. For a sparse tensor, `time_index` must be an int."""
    if not hasattr(leaf, "dense_shape") or not isinstance(time_index, int):
        return leaf[:, time_index]
    import tensorflow as tf

    retained = tf.sparse.retain(leaf, leaf.indices[:, 1] == time_index)
    other_axes = [0, *range(2, leaf.shape.rank)]
    result = tf.SparseTensor(
        tf.gather(retained.indices, other_axes, axis=1),
        retained.values,
        tf.gather(leaf.dense_shape, other_axes),
    )
    result.set_shape([leaf.shape[axis] for axis in other_axes])
    return result


def format_namedtuple(row: NamedTuple) -> str:
    """Returns the repr of a namedtuple with a long field on a line of its own."""
    return f"{row.__class__.__name__}(\n{pprint.pformat(row._asdict(), sort_dicts=False)})"


def equal(value: Numbers, step_type: np.ndarray) -> Any:
    """Compares step types elementwise; `==` on tensors does not under TensorFlow 1 behavior."""
    if isinstance(value, np.ndarray) or not nest_utils.has_tensors(value):
        return np.equal(value, step_type)
    import tensorflow as tf

    return tf.equal(value, int(step_type))
