import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo.agents.ppo._normalizers import ObservationNormalizer

SAMPLES = np.random.default_rng(0).integers(-50, 50, size=(40, 2))


def make_scale_free_normalizer(spec, **options):
    options = {"select": lambda spec: True, "clip_value": 0, "variance_epsilon": None, **options}
    return ObservationNormalizer(spec, **options)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("float32", 1e-12, 0),
        ("float32", 1e35, 0),
        ("float32", 1, 1e6),
        ("float16", 2**-14, 0),
        ("bfloat16", 2.0**80, 0),
        ("float64", 1e-3, 1.7e9),
        ("float64", 1e100, 0),
        ("int16", 100, 20000),
        ("int32", 1, 2 * 10**9),
        ("int64", 1, 10**13),
        ("uint64", 1, 10**13),
    ],
)
def test_normalized_float32_is_independent_of_scale_offset_and_dtype(dtype, scale, offset):
    data = (SAMPLES * scale + offset).astype(tf.as_dtype(dtype).as_numpy_dtype)
    normalizer = make_scale_free_normalizer(tf.TensorSpec([2], dtype))
    for chunk in np.split(data, [15]):
        normalizer.update(chunk)
    result = normalizer.normalize(data)
    assert result.dtype == normalizer.output_spec.dtype == tf.float32
    np.testing.assert_allclose(result, (SAMPLES - SAMPLES.mean(0)) / SAMPLES.std(0), atol=2e-3)


def test_constant_element_is_centered_but_not_scaled():
    normalizer = make_scale_free_normalizer(tf.TensorSpec([]))
    normalizer.update(tf.fill([9], 0.1))
    np.testing.assert_allclose(normalizer.normalize(tf.constant([0.1, 2.1])), [0, 2], atol=1e-6)


def test_pooled_leaf_has_one_mean_and_variance_over_valid_rows():
    data, valid = SAMPLES.astype(np.float32), np.arange(40) % 3 > 0
    normalizer = make_scale_free_normalizer(tf.TensorSpec([2]), is_pooled=lambda spec: True)
    normalizer.update(data, valid=valid)
    expected = (data - data[valid].mean()) / data[valid].std()
    np.testing.assert_allclose(normalizer.normalize(data), expected, atol=1e-5)
