"""Trains with variables on two logical devices. Run it as a program, before any other op."""

import keras
import numpy as np
import tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

from tests.agents.ppo import fakes  # noqa: E402
from tfa_ppo.utils import common, tensor_normalizer  # noqa: E402

ROWS, FINAL = fakes.make_random_rollout(np.random.default_rng(0), 2, 6)


def train_and_flatten_state(agent_device, other_device, jit_compile, wrap=lambda train: train):
    """Returns the state after two updates.

    The step counter, the optimizer and the entropy coefficient are on `other_device`.
    """
    with tf.device(other_device):
        step, entropy = tf.Variable(0, dtype=tf.int64), tf.Variable(0.5)
        optimizer = keras.optimizers.Adam(lambda: 0.1 / tf.cast(step + 1, tf.float32))
    with tf.device(agent_device):
        agent = fakes.make_agent(
            optimizer=optimizer,
            train_step_counter=step,
            entropy_regularization=entropy,
            normalize_observations=True,
            normalize_rewards=True,
            jit_compile=jit_compile,
        )
    train = wrap(agent.train)
    for _ in range(2):
        train(ROWS, final_time_step=FINAL)
    assert optimizer.iterations.numpy() == 2
    assert agent.compile_boundary == {"auto": "loop"}.get(jit_compile, jit_compile)
    agent.policy.action(FINAL)
    return np.concatenate([np.ravel(leaf) for leaf in tf.nest.flatten(agent.get_state())])


def update_and_normalize(normalizer):
    normalizer.update(tf.constant([1.0, 3.0]))
    return normalizer.normalize(tf.constant([4.0]))


expected = train_and_flatten_state("CPU:0", "CPU:0", "off")
for case in (
    ("CPU:0", "CPU:1", "auto"),
    ("CPU:1", "CPU:0", "auto", common.function),
    ("CPU:1", "CPU:0", "gradient"),
):
    np.testing.assert_allclose(
        train_and_flatten_state(*case), expected, rtol=1e-4, atol=1e-6, err_msg=str(case)
    )

with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    mirrored = fakes.make_agent(optimizer=tf.compat.v1.train.AdamOptimizer(0.1), jit_compile="auto")
mirrored.train(ROWS, final_time_step=FINAL)
first, second = (copy.numpy() for copy in mirrored.actor_net.logits.values)
assert first.all() and np.array_equal(first, second), (first, second)

for cls in (tensor_normalizer.StreamingTensorNormalizer, tensor_normalizer.EMATensorNormalizer):
    results = []
    for device in ("CPU:0", "CPU:1"):
        with tf.device(device):
            normalizer = cls(tf.TensorSpec([]))
        results.append(common.function(update_and_normalize)(normalizer))
    np.testing.assert_array_equal(*results)
