"""Reshapes between `[B, T, ...]` and the single batch dimension that layers expect."""

import tensorflow as tf

from tfa_ppo.errors import UserError


class BatchSquash:
    """Merges the first `batch_dims` dimensions into one, and later restores them."""

    def __init__(self, batch_dims: int) -> None:
        if batch_dims < 0:
            raise UserError(f"batch_dims is {batch_dims}; it must be 0 or more.")
        self._batch_dims = batch_dims
        self._outer_shape: list[int | tf.Tensor] | None = None

    def flatten(self, tensor: tf.Tensor) -> tf.Tensor:
        """Reshapes `[d1, ..., dn, *inner]` to `[d1 * ... * dn, *inner]`."""
        if self._batch_dims == 1:
            return tensor
        sizes = get_dimensions(tensor)
        self._outer_shape = sizes[: self._batch_dims]
        return tf.reshape(tensor, [-1, *sizes[self._batch_dims :]])

    def unflatten(self, tensor: tf.Tensor) -> tf.Tensor:
        """Reshapes the first dimension to the outer shape of the last `flatten` input."""
        if self._batch_dims == 1:
            return tensor
        if self._outer_shape is None:
            raise UserError("BatchSquash.unflatten was called first; call flatten before it.")
        return tf.reshape(tensor, [*self._outer_shape, *get_dimensions(tensor)[1:]])


def get_dimensions(tensor: tf.Tensor) -> list[int | tf.Tensor]:
    """Returns each dimension as an int if it is static, and otherwise as a scalar tensor.

    A reshape to these dimensions preserves the static shape.
    """
    tensor = tf.convert_to_tensor(tensor)
    return [tf.shape(tensor)[i] if size is None else size for i, size in enumerate(tensor.shape)]
