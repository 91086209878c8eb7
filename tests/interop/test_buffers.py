"""Tests that the buffers of TF-Agents and tfa_ppo exchange checkpoints and data."""

import numpy as np
import pytest
import tensorflow as tf
import tree
from tf_agents import specs, trajectories
from tf_agents.replay_buffers import py_uniform_replay_buffer, tf_uniform_replay_buffer

from tests.replay_buffers.helpers import assert_nests_equal
from tfa_ppo.replay_buffers import PyUniformReplayBuffer, TFUniformReplayBuffer
from tfa_ppo.specs import array_spec

STEP = trajectories.time_step_spec(
    {"pos": specs.ArraySpec((3,), np.float32), "pixels": specs.ArraySpec((2, 2), np.uint8)}
)
ACTION = trajectories.PolicyStep(specs.BoundedArraySpec((), np.int64, 0, 3, "action"))
SPEC = trajectories.from_transition(STEP, ACTION, STEP)


def add_random_batches(buffer, batch_size, seeds):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        buffer.add_batch(array_spec.sample_spec_nest(SPEC, rng, (batch_size,)))


def copy_through_checkpoint(source, target, directory):
    path = tf.train.Checkpoint(buffer=source).save(directory / "checkpoint")
    tf.train.Checkpoint(buffer=target).restore(path).assert_consumed()


@pytest.mark.parametrize("add_count", [3, 7])
@pytest.mark.parametrize("from_reference", [True, False])
def test_tf_checkpoints_restore_in_both_directions(add_count, from_reference, tmp_path):
    reference = tf_uniform_replay_buffer.TFUniformReplayBuffer(specs.from_spec(SPEC), 2, 5)
    actual = TFUniformReplayBuffer(SPEC, 2, 5)
    source, target = (reference, actual) if from_reference else (actual, reference)
    add_random_batches(source, 2, range(add_count))
    copy_through_checkpoint(source, target, tmp_path)
    for buffer in (reference, actual):
        add_random_batches(buffer, 2, [100])
    assert type(actual.gather_all()) is trajectories.Trajectory
    assert_nests_equal(actual.gather_all(), reference.gather_all())
    steps = min(add_count + 1, 5)
    infos = [buffer.get_next(1, steps)[1] for buffer in (actual, reference)]
    assert_nests_equal(*infos)


def test_py_buffer_restores_reference_checkpoint(tmp_path):
    reference = py_uniform_replay_buffer.PyUniformReplayBuffer(SPEC, 5)
    actual, expected = PyUniformReplayBuffer(SPEC, 5), PyUniformReplayBuffer(SPEC, 5)
    for buffer in (reference, expected):
        add_random_batches(buffer, 1, range(7))
    copy_through_checkpoint(reference, actual, tmp_path)
    assert_nests_equal(actual.gather_all(), expected.gather_all())


@pytest.mark.parametrize("shape", [(None, None), (None, 3), (2, None), (2, 2)])
def test_deterministic_pass_matches_reference_before_wraparound(shape):
    passes = []
    for buffer_class in (TFUniformReplayBuffer, tf_uniform_replay_buffer.TFUniformReplayBuffer):
        buffer = buffer_class(specs.from_spec(SPEC), 2, 5)
        add_random_batches(buffer, 2, range(4))
        passes.append(tree.flatten(list(buffer.as_dataset(*shape, single_deterministic_pass=True))))
    assert_nests_equal(*passes)
