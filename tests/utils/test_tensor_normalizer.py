import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo.utils.tensor_normalizer import EMATensorNormalizer, StreamingTensorNormalizer

SPEC = tf.TensorSpec([3])


def test_streaming_statistics_equal_numpy_over_uneven_batches_with_a_large_offset():
    rng = np.random.default_rng(0)
    data = (1e4 + rng.normal(size=(60, 3)) * [1, 5, 20]).astype(np.float32)
    valid = rng.random(60) > 0.3
    normalizer = StreamingTensorNormalizer({"x": SPEC})
    for batch_indices in np.split(np.arange(60), [1, 7, 30]):
        normalizer.update({"x": data[batch_indices]}, valid=valid[batch_indices])
    valid_data = data[valid].astype(np.float64)
    result = normalizer.normalize({"x": data}, clip_value=0, variance_epsilon=0)["x"]
    np.testing.assert_allclose(result, (data - valid_data.mean(0)) / valid_data.std(0), atol=2e-3)


def test_reset_normalizer_only_clips():
    normalizer = StreamingTensorNormalizer(SPEC)
    normalizer.update(np.full((4, 3), 7, np.float32))
    normalizer.reset()
    np.testing.assert_allclose(normalizer.normalize(tf.constant([0.5, -1, 9])), [0.5, -1, 5], 1e-3)


def test_integer_inputs_normalize_to_floats():
    normalizer = StreamingTensorNormalizer(tf.TensorSpec([], tf.uint8))
    normalizer.update(np.array([0, 200], np.uint8))
    np.testing.assert_allclose(normalizer.normalize(np.uint8([50])), [-0.5], atol=1e-4)


def test_counts_stay_exact_past_the_range_of_float32():
    normalizer = StreamingTensorNormalizer(tf.TensorSpec([]))
    normalizer.variables[0].assign(2.0**24)
    normalizer.update(tf.ones([1]))
    assert normalizer.variables[0].numpy() == 2**24 + 1


def test_ema_statistics_follow_update_rate():
    normalizer = EMATensorNormalizer(tf.TensorSpec([]), norm_update_rate=0.25)
    normalizer.update(tf.constant([1.0, 3.0]))
    assert [v.numpy() for v in normalizer.variables] == [0.5, 2.0]


def test_shape_mismatch_raises_with_both_shapes():
    with pytest.raises(ValueError, match=r"\(2, 4\).*\(3,\)"):
        StreamingTensorNormalizer(SPEC).update(tf.ones([2, 4]))


def test_single_sample_centers_without_scaling():
    normalizer = StreamingTensorNormalizer(SPEC)
    normalizer.update(tf.ones([1, 3]))
    result = normalizer.normalize(tf.constant([[1.0, 1.5, 3.0]]), variance_epsilon=1e-8)
    np.testing.assert_allclose(result, [[0, 0.5, 2]], atol=1e-6)
