import os
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf

from tests.agents.ppo import ported_loop
from tfa_ppo.trajectories import TimeStep
from tfa_ppo.utils import common


def test_mixed_weights_are_trained_checkpointed_and_exported(tmp_path):
    ported_loop.check_pipeline(tmp_path, tf.compat.v1.train.AdamOptimizer, "loop")


def test_ported_loop_runs_with_tf_use_legacy_keras():
    command = [sys.executable, "-m", "tests.agents.ppo.ported_loop"]
    environment = {**os.environ, "TF_USE_LEGACY_KERAS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout) == (0, "tf_keras"), result.stderr[-2000:]


def test_keras_model_with_one_batch_axis_accepts_sequences():
    policy = ported_loop.build_pipeline(None, "off")[1].collect_policy
    ones = tf.ones([2, 3])
    steps = TimeStep(tf.ones([2, 3], tf.int32), ones, ones, {"pos": tf.random.normal([2, 3, 4])})
    sequence_distribution = policy.distribution(steps).action
    for time in range(3):
        column = tf.nest.map_structure(lambda leaf, time=time: leaf[:, time], steps)
        step_distribution = policy.distribution(column).action
        np.testing.assert_allclose(
            sequence_distribution.mean()[:, time], step_distribution.mean(), atol=1e-5
        )
        np.testing.assert_allclose(
            sequence_distribution.stddev()[:, time], step_distribution.stddev(), atol=1e-5
        )


def test_episode_loop_in_tf_function_pads_to_few_shapes():
    _, agent, collect = ported_loop.build_pipeline(keras.optimizers.SGD(0.001), "off")
    update, update_shapes, collected_lengths = agent._get_update(), set(), set()
    run = update.run

    def record_and_run(rollout, *rest):
        tf.numpy_function(lambda x: update_shapes.add(x.shape), [rollout.rows.reward], [])
        return run(rollout, *rest)

    update.run = record_and_run
    collect, train = common.function(collect), common.function(agent.train)
    for _ in range(30):
        rows = collect()
        collected_lengths.add(rows.reward.shape[1])
        train(rows)
    assert len(collected_lengths) > 20
    assert len(update_shapes) <= 5
    assert train.experimental_get_tracing_count() <= 3
