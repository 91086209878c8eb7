import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.utils import common


def test_function_wraps_with_or_without_arguments_and_relaxes_shapes():
    total = common.function(lambda x: tf.reduce_sum(x))
    assert [int(total(tf.ones(n))) for n in range(1, 6)] == [1, 2, 3, 4, 5]
    assert total.experimental_get_tracing_count() == 2

    @common.function(autograph=True)
    def sign(x):
        return 1 if x > 0 else -1

    assert sign(tf.constant(-3)) == -1


def test_create_variable_fills_shape_or_calls_initializer():
    counter = common.create_variable("counter")
    assert (counter.dtype, counter.trainable, counter.numpy()) == (tf.int64, False, 0)
    assert common.create_variable("v", 3, (2,)).numpy().tolist() == [3, 3]
    ones = common.create_variable("v", shape=(2,), dtype=tf.float32, initializer=tf.ones)
    assert ones.numpy().tolist() == [1, 1]


def test_soft_update_uses_separate_rate_for_non_trainable_variables():
    sources = [tf.Variable(10.0), tf.Variable(10.0, trainable=False)]
    targets = [tf.Variable(2.0), tf.Variable(2.0, trainable=False)]
    common.soft_variables_update(sources, targets, tau=0.25, tau_non_trainable=1.0)
    assert [target.numpy() for target in targets] == [4, 10]
    with pytest.raises(UserError, match="shapes"):
        common.soft_variables_update(sources, targets[:1])


@pytest.mark.parametrize("wrap", [lambda function: function, common.function])
def test_periodically_runs_on_every_third_call(wrap):
    runs = tf.Variable(0)
    periodically = common.Periodically(lambda: runs.assign_add(1), 3)
    call = wrap(lambda: periodically())
    run_counts = []
    for _ in range(7):
        call()
        run_counts.append(int(runs))
    assert run_counts == [0, 0, 1, 1, 1, 2, 2]


def test_values_are_scaled_and_clipped_to_a_spec():
    spec = BoundedArraySpec((2,), np.float32, [0, -4], [2, 0])
    assert common.scale_to_spec([[-1.0, 0.5]], spec).numpy().tolist() == [[0, -1]]
    matrix = common.scale_to_spec(tf.ones([3, 4]), BoundedArraySpec((2, 2), np.float64, 0, 4))
    np.testing.assert_array_equal(matrix.numpy(), np.full((3, 2, 2), 4.0), strict=True)
    assert common.clip_to_spec([[3.0, -5.0]], spec).numpy().tolist() == [[2, -4]]


def test_log_probability_and_entropy_sum_over_heads_and_action_axes():
    spec = {"force": ArraySpec((2,), np.float32), "gear": ArraySpec((), np.int32)}
    distributions = {
        "force": tfp.distributions.Normal(tf.zeros([5, 3, 2]), 1.0),
        "gear": tfp.distributions.Categorical(tf.zeros([5, 3, 4])),
    }
    actions = {"force": tf.zeros([5, 3, 2]), "gear": tf.zeros([5, 3], tf.int32)}
    expected = np.full([5, 3], np.log(2 * np.pi * 4))
    log_probability = tf.function(lambda: common.log_probability(distributions, actions, spec))()
    np.testing.assert_allclose(log_probability, -expected, rtol=1e-6)
    np.testing.assert_allclose(common.entropy(distributions, spec), expected + 1, rtol=1e-6)


def test_element_wise_losses_and_reshaping():
    assert common.element_wise_squared_loss([0, 3], [0.5, 0]).numpy().tolist() == [0.25, 9]
    assert common.element_wise_huber_loss([0, 3], [0.5, 0]).numpy().tolist() == [0.125, 2.5]
    assert common.replicate([1, 2], [2, 1]).numpy().tolist() == [[[1, 2]], [[1, 2]]]
    assert common.transpose_batch_time([[[1], [2]]]).numpy().tolist() == [[[1]], [[2]]]
