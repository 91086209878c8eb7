"""`GradientStep` on a linear regression, without an agent. `Model.fit` is the reference."""

from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfa_ppo._optimization import numeric_checks, optimizers
from tfa_ppo._optimization.gradient_step import GradientStep
from tfa_ppo._optimization.kl_step_controller import KlStepController
from tfa_ppo._optimization.minibatches import Minibatches
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo._optimization.traced_functions import TraceCache
from tfa_ppo.errors import UserError

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
Y = X[:, :2] - 1
EPOCHS = 4


class RegressionBatch(NamedTuple):
    x: tf.Tensor
    weights: tf.Tensor
    state: tuple = ()


def make_model(library=keras, **options):
    initializer = library.initializers.Constant(np.arange(6.0).reshape(3, 2) / 4 - 0.5)
    layer = library.layers.Dense(
        2, kernel_initializer=initializer, bias_initializer="ones", **options
    )
    return library.Sequential([library.Input((3,)), layer])


def minimize_loss(network, optimizer, boundary="off", factor=1.0, **options):
    def compute_loss(rows, seed):
        errors = tf.cast(network(rows.x[0]), tf.float32) - Y
        return {"loss": factor * tf.reduce_mean(tf.square(errors))}

    wrapper = optimizers.wrap_optimizer(optimizer, [network])
    step = GradientStep(compute_loss, {"actor": network}, wrapper, Replicas(), **options)

    def run_epochs(rows):
        seed = tf.constant([0, 0])
        return step.run_epochs(
            Minibatches(rows, None, None, False, EPOCHS, seed), seed, 0, boundary
        )

    return TraceCache(run_epochs, boundary == "loop", step.device)(
        RegressionBatch(tf.constant(X[None]), tf.ones([1, 8]))
    )


def assert_equals_fit(make_optimizer, boundary="off", **layer_options):
    actual_model, reference_model = make_model(**layer_options), make_model(**layer_options)
    minimize_loss(actual_model, make_optimizer(), boundary)
    reference_model.dtype_policy = reference_model.layers[
        0
    ].dtype_policy  # `compile` reads only this.
    reference_model.compile(make_optimizer(), "mse", run_eagerly=True)
    reference_model.fit(
        np.tile(X, (EPOCHS, 1)), np.tile(Y, (EPOCHS, 1)), len(X), shuffle=False, verbose=0
    )
    assert not np.array_equal(reference_model.get_weights()[0], make_model().get_weights()[0])
    for actual, expected in zip(
        actual_model.get_weights(), reference_model.get_weights(), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


BUILTIN_OPTIMIZERS = [
    cls
    for name, cls in sorted(vars(keras.optimizers).items())
    if isinstance(cls, type) and "Optimizer" not in name
]


@pytest.mark.parametrize("cls", BUILTIN_OPTIMIZERS)
def test_builtin_optimizer_matches_fit(cls):
    assert_equals_fit(lambda: cls(0.05), kernel_constraint=keras.constraints.NonNeg())


@pytest.mark.parametrize("cls", BUILTIN_OPTIMIZERS)
def test_builtin_optimizer_accepts_keras_2_weights(cls):
    network = make_model(tf_keras, kernel_constraint=tf_keras.constraints.NonNeg())
    optimizers.wrap_optimizer(cls(0.05), [network]).apply(
        [tf.ones([3, 2]), tf.ones([2])], network.weights
    )
    kernel, bias = network.get_weights()
    assert kernel.min() == 0 and (bias < 1).all()


def make_adamw_without_bias_decay():
    optimizer = keras.optimizers.AdamW(0.05, weight_decay=2.0)
    optimizer.exclude_from_weight_decay(var_names=["^bias$"])
    return optimizer


@pytest.mark.parametrize(
    ("make_optimizer", "boundary"),
    [
        (make_adamw_without_bias_decay, "off"),
        (lambda: keras.optimizers.SGD(0.1, loss_scale_factor=64.0), "off"),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)), "loop"),
        (lambda: keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "loop"),
        (lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=2), "gradient"),
    ],
)
def test_optimizer_options_match_fit(make_optimizer, boundary):
    assert_equals_fit(make_optimizer, boundary)


def test_mixed_float16_adds_loss_scale_and_skips_overflows_like_fit():
    assert_equals_fit(lambda: keras.optimizers.SGD(0.1), dtype="mixed_float16")
    network = make_model(dtype="mixed_float16")
    outcome = minimize_loss(network, keras.optimizers.SGD(1e7), factor=1e-8)  # Underflows unscaled.
    assert outcome.error_code == numeric_checks.NONE and (network.get_weights()[1] < 0.9).all()
    with pytest.raises(UserError, match="mixed_float16"):
        minimize_loss(network, tf.compat.v1.train.AdamOptimizer())


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: keras.optimizers.SGD(1.0, loss_scale_factor=64.0),
        lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.SGD(1.0)),
        lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.legacy.SGD(1.0)),
    ],
)
def test_clipping_applies_to_unscaled_gradient(make_optimizer):
    scaled, reference = make_model(), make_model()
    minimize_loss(scaled, make_optimizer(), max_norm=0.1)
    minimize_loss(reference, keras.optimizers.SGD(1.0), max_norm=0.1)
    np.testing.assert_allclose(scaled.get_weights()[0], reference.get_weights()[0], rtol=1e-5)


def test_v1_optimizer_applies_keras_3_constraint():
    network = make_model(kernel_constraint=keras.constraints.NonNeg())
    minimize_loss(network, tf.compat.v1.train.AdamOptimizer(0.01))
    assert network.get_weights()[0].min() >= 0


def test_max_norm_above_float32_range_disables_clipping():
    bounded, reference = make_model(), make_model()
    minimize_loss(bounded, keras.optimizers.SGD(0.1), max_norm=1e100)
    minimize_loss(reference, keras.optimizers.SGD(0.1))
    np.testing.assert_array_equal(bounded.get_weights()[0], reference.get_weights()[0])


@pytest.mark.parametrize("use_ema", [False, True])
def test_unit_norm_constraint_holds_after_scaled_steps(use_ema):
    network, step_controller = make_model(kernel_constraint="unit_norm"), KlStepController(1.0, 1.0)
    step_controller.share.assign(0.3)
    minimize_loss(
        network, keras.optimizers.SGD(0.5, use_ema=use_ema), step_controller=step_controller
    )
    np.testing.assert_allclose(np.linalg.norm(network.get_weights()[0], axis=0), 1, rtol=1e-5)


def test_moving_average_of_scaled_steps_equals_that_of_lower_learning_rate():
    actual, expected, step_controller = make_model(), make_model(), KlStepController(1.0, 1.0)
    step_controller.share.assign(0.1)
    options = {"use_ema": True, "ema_momentum": 0.5}
    minimize_loss(actual, keras.optimizers.SGD(0.5, **options), step_controller=step_controller)
    minimize_loss(expected, keras.optimizers.SGD(0.05, **options))
    np.testing.assert_allclose(actual.get_weights()[0], expected.get_weights()[0], atol=1e-6)
