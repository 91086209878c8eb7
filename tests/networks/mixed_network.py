"""A network with Keras 2, Keras 3 and raw weights. As a script, it runs its own checks."""

import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

from tfa_ppo.distributions import ops
from tfa_ppo.networks import network


class Keras3AroundKeras2(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.inner = tf_keras.layers.Dense(3)

    def call(self, x):
        return self.inner(x)


class Mixed(network.Network):
    def __init__(self):
        super().__init__({"pos": tf.TensorSpec([4])})
        self.new = keras.Sequential([keras.layers.Dense(3), keras.layers.Dropout(0.1)])
        self.parts = {"old": tf_keras.layers.Dense(3), "both": Keras3AroundKeras2()}
        self.log_std = tf.Variable(tf.random.normal([3]))

    def call(self, observation, network_state=(), training=False):
        x = self.new(observation["pos"], training=training)
        means = self.parts["both"](self.parts["old"](x))
        return tfp.distributions.Normal(means, tf.exp(self.log_std)), network_state


def check(directory):
    x = tf.ones([2, 4])

    def compute_log_prob(model, x, training=False):
        return ops.log_prob(model({"pos": x}, training=training)[0], tf.ones([2, 3]), 1)

    model = Mixed()
    model.create_variables()
    before = [v.numpy() for v in model.trainable_variables]
    assert len(before) == 7
    with tf.GradientTape() as tape:
        loss = compute_log_prob(model, x, training=True)
    gradients = tape.gradient(loss, model.trainable_variables)
    keras.optimizers.Adam().apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    assert all(np.any(a != b) for a, b in zip(before, model.trainable_variables, strict=True))

    path = tf.train.Checkpoint(net=model).save(f"{directory}/checkpoint")
    for is_built_before_restore in (True, False):
        restored = Mixed()
        if is_built_before_restore:
            restored.create_variables()
        tf.train.Checkpoint(net=restored).restore(path)
        np.testing.assert_array_equal(compute_log_prob(restored, x), compute_log_prob(model, x))

    module = tf.Module()
    module.net = model
    signature = [tf.TensorSpec([2, 4])]
    module.score = tf.function(lambda x: compute_log_prob(model, x), signature, autograph=False)
    module.noisy = tf.function(
        lambda x: compute_log_prob(model, x, True), signature, autograph=False
    )
    tf.saved_model.save(module, f"{directory}/model")
    loaded = tf.saved_model.load(f"{directory}/model")
    np.testing.assert_allclose(loaded.score(x), compute_log_prob(model, x), rtol=1e-5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        check(temporary_directory)
    sys.stdout.write(tf.keras.layers.Dense.__module__.split(".")[0])
