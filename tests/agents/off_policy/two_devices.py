"""Trains each agent on a second device, and on both. tests/drivers/two_devices.py calls it."""

import numpy as np
import tensorflow as tf

from tests.agents.off_policy import fakes
from tfa_ppo.utils import common


def make_seeded_agent(make_agent, scope, **settings):
    np.random.seed(0)
    tf.random.set_seed(0)
    with scope:
        return make_agent(**settings)


def assert_same_weights(agent, reference):
    assert agent.train_step_counter.numpy() == 1
    for pair in zip(agent.trainable_variables, reference.trainable_variables, strict=True):
        fakes.assert_close(*(weight.numpy() for weight in pair))


def check_agent(make_agent, strategy):
    reference = make_seeded_agent(make_agent, tf.device("CPU:0"), jit_compile="auto")
    rows = fakes.convert_to_tensors(fakes.make_rows_for(reference))
    reference.train(rows)
    # The step counter stays on the first device, as the global step does.
    settings = {"jit_compile": "auto", "train_step_counter": tf.Variable(0, dtype=tf.int64)}
    agent = make_seeded_agent(make_agent, tf.device("CPU:1"), **settings)
    assert agent.trainable_variables[0].device.endswith("CPU:1")
    agent.train(rows)
    assert_same_weights(agent, reference)

    mirrored = make_seeded_agent(make_agent, strategy.scope(), jit_compile="auto")
    shards = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.nest.map_structure(
            lambda leaf: tf.split(leaf, 2)[replica.replica_id_in_sync_group], rows
        )
    )
    common.function(lambda: strategy.run(mirrored.train, (shards,)))()
    for weight in mirrored.trainable_variables:
        np.testing.assert_array_equal(*strategy.experimental_local_results(weight))
    if make_agent is not fakes.make_sac_agent:  # Each SAC replica samples its own noise.
        assert_same_weights(mirrored, reference)


def main():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    check_agent(fakes.make_dqn_agent, strategy)
    check_agent(fakes.make_sac_agent, strategy)
    check_agent(
        lambda **settings: fakes.make_reinforce_agent(normalize_returns=False, **settings), strategy
    )
