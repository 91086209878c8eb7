"""Computes the gradients of a loss, with a MatMul gradient that is faster under XLA."""

from collections.abc import Callable

import tensorflow as tf

_ROW_MAJOR_GRADIENT = "TfaPpoRowMajorMatMul"
_MAX_TRANSPOSE_SIZE = 2**16  # A larger copy costs more than the fast kernel saves.


@tf.RegisterGradient(_ROW_MAJOR_GRADIENT)
def _compute_matmul_gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor]:
    """Returns MatMul's gradients, computing the right operand's by `_sum_outer_products`."""
    transpose_left, transpose_right = op.get_attr("transpose_a"), op.get_attr("transpose_b")
    left, right = op.inputs
    left_gradient = tf.matmul(upstream, right, transpose_b=not transpose_right)
    right_gradient = _sum_outer_products(tf.transpose(left) if transpose_left else left, upstream)
    return [
        tf.transpose(left_gradient) if transpose_left else left_gradient,
        tf.transpose(right_gradient) if transpose_right else right_gradient,
    ]


def _sum_outer_products(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Returns `transpose(x) @ y`, materializing the transpose of the narrower operand.

    XLA folds a transpose into the product, but its fast CPU kernel does not accept a transposed
    left operand. The fallback is slower, especially for a narrow operand. An extra row of zeros
    prevents the folding.
    """
    width, other_width = x.shape[1], y.shape[1]
    if width is None or other_width is None:
        return tf.matmul(x, y, transpose_a=True)
    if other_width < width:
        return tf.transpose(_sum_outer_products(y, x))
    if width * (x.shape[0] or 0) > _MAX_TRANSPOSE_SIZE:
        return tf.matmul(x, y, transpose_a=True)
    return tf.matmul(tf.pad(tf.transpose(x), [[0, 1], [0, 0]]), y)[:-1]


def compute_gradients[Extra](
    compute: Callable[[], tuple[tf.Tensor, Extra]], weights: list[tf.Variable], for_xla: bool
) -> tuple[Extra, list[tf.Tensor | None]]:
    """Differentiates a loss with respect to `weights`.

    Args:
        compute: Returns the scalar loss and an auxiliary result.
        weights: The variables to differentiate by.
        for_xla: Whether XLA compiles the graph, which selects the row-major MatMul gradient.

    Returns:
        The auxiliary result, and for each weight a dense gradient, or None if it is unconnected.
    """
    if tf.executing_eagerly():
        with tf.GradientTape() as tape:
            loss, extra = compute()
        gradients = tape.gradient(loss, weights)
    else:  # A tape would not see the override, and records nothing under `tf.init_scope`.
        overrides = {"MatMul": _ROW_MAJOR_GRADIENT} if for_xla else {}
        with tf.compat.v1.get_default_graph().gradient_override_map(overrides):
            loss, extra = compute()
        gradients = tf.gradients(loss, weights)
    return extra, [None if g is None else tf.convert_to_tensor(g) for g in gradients]
