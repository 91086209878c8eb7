"""Actor, the triggers and `train.utils`, on a small environment and agent."""

import numpy as np
import pytest
import tensorflow as tf

from tests.train import fakes
from tfa_ppo._core import nests
from tfa_ppo.environments import suite_gym, tf_py_environment
from tfa_ppo.errors import UserError
from tfa_ppo.metrics import py_metrics
from tfa_ppo.policies import async_policy_saver, random_py_policy
from tfa_ppo.train import actor, interval_trigger, triggers
from tfa_ppo.train.utils import replay_buffer_utils, spec_utils, train_utils
from tfa_ppo.trajectories import time_step


@pytest.fixture
def env():
    return suite_gym.load("CartPole-v1", max_episode_steps=4)  # The pole cannot fall that soon.


@pytest.fixture
def policy(env):
    return random_py_policy.RandomPyPolicy(env.time_step_spec(), env.action_spec(), seed=0)


def test_actor_resumes_episode_and_calls_each_observer_once_per_row(env, policy):
    rows, metrics = [], actor.collect_metrics(5)
    observers = [rows.append, metrics[1]]
    collector = actor.Actor(env, policy, tf.Variable(0), 3, observers=observers, metrics=metrics)
    collector.run(), collector.run()
    assert [int(row.step_type) for row in rows] == [0, 1, 1, 1, 2, 0, 1]
    assert [metric.result() for metric in metrics] == [1, 6, 4, 4]
    collector.reset(), collector.run()
    assert rows[7].is_first()


def test_actor_writes_summaries_against_step_and_reference_metrics(env, policy, tmp_path):
    step, steps = tf.Variable(0), py_metrics.EnvironmentSteps()
    collector = actor.Actor(
        *(env, policy, step),
        episodes_per_run=1,
        observers=[steps],
        metrics=actor.eval_metrics(1)[:1],
        reference_metrics=[steps],
        summary_dir=tmp_path,
        summary_interval=10,
    )
    for value in (0, 9, 12):
        step.assign(value)
        collector.run()
    assert fakes.read_summary_steps(tmp_path) == {
        "Metrics/AverageReturn": [0, 12],
        "Metrics/AverageReturn/EnvironmentSteps": [4, 12],
    }


def test_actor_raises_for_invalid_env_policy_or_run_length(env, policy):
    step = tf.Variable(0)
    with pytest.raises(UserError, match="pass a PyEnvironment"):
        actor.Actor(tf_py_environment.TFPyEnvironment(env), policy, step, 1)
    with pytest.raises(UserError, match="wrap it in a PyTFEagerPolicy"):
        actor.Actor(env, fakes.MeanAgent().policy, step, 1)
    with pytest.raises(UserError, match="set at least one"):
        actor.Actor(env, policy, step)


def test_actor_fills_reverb_buffer(env, policy):
    spec = spec_utils.get_collect_data_spec_from_policy_and_env(env, policy)
    buffer, observer = replay_buffer_utils.get_reverb_buffer_and_observer(spec, 2)
    actor.Actor(env, policy, tf.Variable(0), episodes_per_run=1, observers=[observer]).run()
    observer.close()
    assert buffer.num_frames() == 4  # Each pair of consecutive rows among five rows.
    buffer.local_server.stop()


def test_interval_is_measured_from_last_trigger():
    calls = []
    trigger = interval_trigger.IntervalTrigger(3, lambda: calls.append(value), start=1)
    for value in (3, 5, 7, 8):
        trigger(value)
    for value in (8, 9):
        trigger(value, force_trigger=True)
    assert calls == [5, 8, 9]


@pytest.mark.slow
def test_saved_policy_updates_from_trigger_checkpoint(tmp_path):
    agent, steps = fakes.create_ppo_agent(), py_metrics.CounterMetric()
    step = agent.train_step_counter
    trigger = triggers.PolicySavedModelTrigger(
        tmp_path, agent, step, 5, metadata_metrics={"calls": steps}, save_collect_policy=False
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["greedy_policy", "policy"]
    loaded = train_utils.wait_for_policy(
        tmp_path / "greedy_policy", num_retries=1, load_specs_from_pbtxt=True
    )
    first = time_step.restart(np.float32(0))
    assert loaded.action(first).action == 0
    agent.actor_net.trainable_variables[0].assign([0.0, 1.0])
    steps(), step.assign(5), trigger(4), trigger(5)
    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    assert checkpoint.name == "policy_checkpoint_0000000005"
    loaded.update_from_checkpoint(str(checkpoint))
    assert loaded.action(first).action == 1
    assert (loaded.get_train_step(), loaded.get_metadata()["calls"].numpy()) == (5, 1)


def test_step_rate_trigger_writes_summary_at_interval(tmp_path):
    step = train_utils.create_train_step()
    trigger = triggers.StepPerSecondLogTrigger(step, 2)
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        for _ in range(5):
            trigger(step.assign_add(1).numpy())
    assert fakes.read_summary_steps(tmp_path) == {"RunTime/train_steps_per_sec": [2, 4]}


def test_async_save_error_is_raised_by_next_call():
    class Saver:
        def save(self, directory):
            raise OSError(directory)

    saver = async_policy_saver.AsyncPolicySaver(Saver())
    saver.save("first")
    with pytest.raises(OSError, match="first"):
        saver.save("second")
    saver.close()
    with pytest.raises(UserError, match="is closed"):
        saver.save("third")


def test_wait_for_file_times_out_until_file_is_not_empty(tmp_path):
    path = tmp_path / "file"
    path.touch()
    with pytest.raises(TimeoutError, match="after 2 tries"):
        train_utils.wait_for_file(str(path), 0, 2)
    path.write_text("x")
    assert train_utils.wait_for_file(str(path), 0, 1) == str(path)


def test_metrics_match_between_per_row_and_block_updates():
    block = fakes.create_trajectory(3, 1, 60)
    per_row_metrics, block_metrics = actor.eval_metrics(60), actor.eval_metrics(60)
    for metric, block_metric in zip(per_row_metrics, block_metrics, strict=True):
        for time in range(60):
            metric(nests.map_leaves(lambda leaf, time=time: leaf[0, time], block))
        block_metric.add_block(block)
        assert len(block_metric.data) > 2 and metric.data == pytest.approx(block_metric.data)
    assert block_metrics[1].data.max() > 2  # Some rows lie inside an episode.
