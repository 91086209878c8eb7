import numpy as np
import pytest
import tensorflow as tf
import tree
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from tests.metrics.rows import (
    LAST,
    compute_reference_episodes,
    create_random_rows,
    get_step,
    slice_steps,
)
from tfa_ppo._rollout.observer_dispatch import Observers
from tfa_ppo.errors import UserError
from tfa_ppo.metrics import py_metrics, tf_metrics
from tfa_ppo.utils import common

BATCH_SIZE, STEP_COUNT, BUFFER_SIZE = 3, 30, 4
ROWS = create_random_rows(0, BATCH_SIZE, STEP_COUNT)


def make_metrics(module, batch_size=BATCH_SIZE):
    sizes = {"batch_size": batch_size, "buffer_size": BUFFER_SIZE}
    return [
        module.AverageReturnMetric(**sizes),
        module.AverageEpisodeLengthMetric(**sizes),
        module.EnvironmentSteps(),
        module.NumberOfEpisodes(),
    ]


def assert_results_match_reference(metrics, rows):
    returns, lengths = compute_reference_episodes(rows)
    means = [np.mean(values[-BUFFER_SIZE:] or 0) for values in (returns, lengths)]
    expected = [*means, np.sum(rows.step_type != LAST), len(returns)]
    np.testing.assert_allclose([metric.result() for metric in metrics], expected, atol=1e-5)


@pytest.mark.parametrize("module", [py_metrics, tf_metrics])
def test_results_match_reference_after_each_row_and_after_reset(module):
    metrics = make_metrics(module)
    for _ in range(2):
        for t in range(STEP_COUNT):
            assert_results_match_reference(metrics, slice_steps(ROWS, 0, t))
            for metric in metrics:
                metric(get_step(ROWS, t))
        for metric in metrics:
            metric.reset()


@pytest.mark.parametrize("mode", ["numpy", "eager", "unknown_length", "xla"])
def test_add_block_matches_reference_for_any_length(mode):
    metrics = make_metrics(py_metrics if mode == "numpy" else tf_metrics)

    def add(rows):
        for metric in metrics:
            metric.add_block(rows)

    if mode == "unknown_length":
        signature = tree.map_structure(lambda x: tf.TensorSpec([None, None], x.dtype), ROWS)
        add = tf.function(add, input_signature=[signature])
    elif mode == "xla":
        add = tf.function(add, jit_compile=True)
    for start, stop in [(0, 1), (1, 1), (1, 2), (2, 16), (16, STEP_COUNT)]:
        add(slice_steps(ROWS, start, stop))
        assert_results_match_reference(metrics, slice_steps(ROWS, 0, stop))


def test_python_metrics_accept_unbatched_rows():
    metrics, rows = make_metrics(py_metrics, batch_size=None), create_random_rows(1, 1, STEP_COUNT)
    for t in range(STEP_COUNT):
        for metric in metrics:
            metric(tree.map_structure(lambda x: x[0], get_step(rows, t)))
    assert_results_match_reference(metrics, rows)


def test_max_min_and_action_histogram_cover_only_buffer():
    sizes = {"batch_size": BATCH_SIZE, "buffer_size": BUFFER_SIZE}
    max_return, min_return = (
        tf_metrics.MaxReturnMetric(**sizes),
        tf_metrics.MinReturnMetric(**sizes),
    )
    actions = tf_metrics.ChosenActionHistogram(buffer_size=7)
    assert max_return.result() == tf.float32.min
    for metric in (max_return, min_return, actions):
        metric.add_block(ROWS)
    returns = compute_reference_episodes(ROWS)[0][-BUFFER_SIZE:]
    np.testing.assert_allclose(
        [max_return.result(), min_return.result()], [max(returns), min(returns)], atol=1e-5
    )
    assert sorted(actions.result()) == sorted(ROWS.action.T[ROWS.step_type.T != LAST][-7:])


@pytest.mark.parametrize("module", [py_metrics, tf_metrics])
@pytest.mark.parametrize("stop", [0, STEP_COUNT - 3])
def test_checkpoint_restores_buffer_and_unfinished_episodes(module, stop, tmp_path):
    saved, restored = make_metrics(module), make_metrics(module)
    for metric in saved:
        metric.add_block(slice_steps(ROWS, 0, stop))
    common.Checkpointer(tmp_path, metrics=saved).save(1)
    common.Checkpointer(tmp_path, metrics=restored)
    for metric in restored:
        metric.add_block(slice_steps(ROWS, stop, STEP_COUNT))
    assert_results_match_reference(restored, ROWS)


@pytest.mark.parametrize("module", [py_metrics, tf_metrics])
def test_summaries_use_train_step_and_step_metrics(module, tmp_path):
    _, _, steps, episodes = make_metrics(module)
    steps.add_block(ROWS)
    episodes.add_block(ROWS)
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        episodes.tf_summaries(train_step=7, step_metrics=[steps, episodes])
    written = {
        (value.tag, event.step, float(tf.make_ndarray(value.tensor)))
        for event in EventFileLoader(str(next(tmp_path.iterdir()))).Load()
        for value in event.summary.value
    }
    count = float(episodes.result())
    assert written == {
        ("Metrics/NumberOfEpisodes", 7, count),
        ("Metrics_vs_EnvironmentSteps/NumberOfEpisodes", int(steps.result()), count),
    }


@pytest.mark.parametrize("module", [py_metrics, tf_metrics])
def test_subclass_that_overrides_call_is_row_observer(module):
    class RewardDoublingMetric(module.AverageReturnMetric):
        def call(self, trajectory):
            return super().call(trajectory._replace(reward=2 * trajectory.reward))

    builtin, doubled = module.AverageReturnMetric(), RewardDoublingMetric()
    assert Observers.partition([builtin]) == ([builtin.add_block], [])
    assert Observers.partition([doubled]) == ([], [doubled])
    # The subclass is user code, which may read the built-in metric at each step.
    assert Observers.partition([builtin, doubled]) == ([], [builtin, doubled])


def test_batch_size_mismatch_raises():
    with pytest.raises(UserError, match=r"batch_size=1 but got rows of shape \(3,\)"):
        tf_metrics.AverageReturnMetric()(get_step(ROWS, 0))
