import itertools

import numpy as np
import tensorflow as tf

from tfa_ppo._optimization import differentiation


def test_row_major_matmul_gradient_equals_tensorflow_gradient():
    rng = np.random.default_rng(0)
    cases = itertools.product((5, 2048), (3, 40), (False, True), (False, True))
    for row_count, width, transpose_left, transpose_right in cases:
        left, right = rng.normal(size=(row_count, 33)), rng.normal(size=(33, width))
        weights = [
            tf.Variable(left.T if transpose_left else left),
            tf.Variable(right.T if transpose_right else right),
            tf.Variable(1.0),  # Unconnected.
        ]

        def compute_loss(weights=weights, transposes=(transpose_left, transpose_right)):
            return (tf.reduce_sum(tf.sin(tf.matmul(*weights[:2], *transposes))), None)

        traced = tf.function(differentiation.compute_gradients, autograph=False)
        actual_gradients = traced(compute_loss, weights, True)[1]
        expected_gradients = differentiation.compute_gradients(compute_loss, weights, False)[1]
        assert actual_gradients[2] is None and expected_gradients[2] is None
        for actual, expected in zip(actual_gradients[:2], expected_gradients[:2], strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-10)
