import functools
import json

import numpy as np
import pytest
import tensorflow as tf

import tfa_ppo
from tests.eval.fakes import ConstantPolicy, CountdownEnv, create_countdown_batch
from tfa_ppo._core.intervals import compute_mean_interval
from tfa_ppo._rollout import episode_length_monitor
from tfa_ppo.drivers.py_driver import PyDriver
from tfa_ppo.environments import graph
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.tf_py_environment import TFPyEnvironment
from tfa_ppo.environments.wrappers import TimeLimit
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.eval import metric_utils
from tfa_ppo.eval.episodes import evaluate_policy
from tfa_ppo.metrics import py_metrics, tf_metric, tf_metrics
from tfa_ppo.policies import PyTFEagerPolicy, policy_loader, policy_saver
from tfa_ppo.policies.py_policy import PyPolicy
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.trajectories.policy_step import PolicyStep


class CountingPolicy(TFPolicy):
    """Returns the actions 1, 2, 3, ... in each episode, using its policy state."""

    def __init__(self, env):
        super().__init__(env.time_step_spec(), env.action_spec(), tf.TensorSpec((), tf.int32))
        self.ran_eagerly = False

    def _action(self, time_step, policy_state, seed=None):
        self.ran_eagerly |= tf.executing_eagerly()
        count = tf.where(time_step.is_first(), 0, policy_state) + 1
        return PolicyStep(tf.cast(count, self.action_spec.dtype), count)


def test_batched_evaluation_is_not_biased_toward_short_episodes():
    result = evaluate_policy(create_countdown_batch(1, 10), ConstantPolicy(), 4)
    assert result.summary()["mean_return"] == 5.5
    assert sorted(result.lengths) == [1, 1, 10, 10]


@pytest.mark.parametrize(("episodes", "lengths"), [(1, [4]), (4, [2, 3, 4, 4])])
def test_evaluate_policy_runs_exact_episode_count(episodes, lengths):
    assert (
        sorted(evaluate_policy(create_countdown_batch(4, 2, 3), ConstantPolicy(), episodes).lengths)
        == lengths
    )


def test_tf_policy_state_persists_on_python_and_tf_environments():
    tf_env = TFPyEnvironment(CountdownEnv(3))
    for env in (tf_env, CountdownEnv(3)):
        assert evaluate_policy(env, CountingPolicy(tf_env), 2).returns.tolist() == [6, 6]


def test_evaluate_policy_supports_graph_environment():
    env = graph.make("CartPole-v1", 2, max_episode_steps=5)
    assert evaluate_policy(env, ConstantPolicy(), 3).returns.tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    ("count", "t_quantile"), [(2, 12.7062), (3, 4.3027), (10, 2.2622), (101, 1.9840), (10**5, 1.96)]
)
def test_mean_interval_uses_students_t(count, t_quantile):
    values = np.arange(count)
    mean, half_width = compute_mean_interval(values)
    assert mean == (count - 1) / 2
    assert half_width == pytest.approx(t_quantile * values.std(ddof=1) / count**0.5, rel=1e-4)


def test_single_episode_summary_has_null_ci95():
    summary = evaluate_policy(CountdownEnv(2), ConstantPolicy(), 1).summary()
    assert json.loads(json.dumps(summary, allow_nan=False))["ci95"] is None


def test_zero_episodes_raises():
    with pytest.raises(UserError, match="at least 1, not 0"):
        evaluate_policy(CountdownEnv(2), ConstantPolicy(), 0)


def test_compute_resets_metrics_and_is_not_biased_toward_short_episodes():
    metrics = [py_metrics.AverageReturnMetric(), py_metrics.NumberOfEpisodes()]
    for _ in range(2):
        results = metric_utils.compute(
            metrics, create_countdown_batch(1, 100), ConstantPolicy(), num_episodes=4
        )
        assert results == {"AverageReturn": 50.5, "NumberOfEpisodes": 4}


def test_compute_summaries_calls_callback():
    calls = []
    metric_utils.compute_summaries(
        [py_metrics.EnvironmentSteps()],
        CountdownEnv(3),
        ConstantPolicy(),
        num_episodes=2,
        global_step=9,
        callback=lambda *arguments: calls.append(arguments),
    )
    assert calls == [({"EnvironmentSteps": 6}, 9)]


@pytest.mark.parametrize("use_function", [True, False])
def test_eager_compute_updates_custom_metrics_and_writes_summaries(use_function, tmp_path):
    class RewardSum(tf_metric.TFStepMetric):
        def reset(self):
            self.total = 0.0

        def call(self, trajectory):
            self.total += trajectory.reward.numpy().sum()

        def result(self):
            return self.total

    env = TFPyEnvironment(CountdownEnv(3))
    policy, writer = CountingPolicy(env), tf.summary.create_file_writer(str(tmp_path))
    metrics = [tf_metrics.AverageReturnMetric(), RewardSum("RewardSum")]
    results = metric_utils.eager_compute(metrics, env, policy, 2, 0, writer, "Eval", use_function)
    assert results == {"AverageReturn": 6, "RewardSum": 12}
    assert policy.ran_eagerly != use_function
    assert b"Eval/AverageReturn" in next(tmp_path.iterdir()).read_bytes()


def test_episode_over_max_length_raises_unless_env_has_time_limit(monkeypatch):
    monkeypatch.setattr(episode_length_monitor, "MAX_EPISODE_LENGTH", 4)
    assert (
        evaluate_policy(create_countdown_batch(3), ConstantPolicy(), 5).lengths.tolist() == [3] * 5
    )
    with pytest.raises(TrainingError, match=r"within 4 steps.*max_episode_steps"):
        evaluate_policy(create_countdown_batch(9), ConstantPolicy(), 2)
    limited = BatchedPyEnvironment([TimeLimit(CountdownEnv(9), 7)])
    for env in (limited, TFPyEnvironment(limited)):
        assert evaluate_policy(env, ConstantPolicy(), 2).lengths.tolist() == [7, 7]


def test_scripted_policy_on_cliff_walking_raises_without_max_episode_steps(monkeypatch):
    monkeypatch.setattr(episode_length_monitor, "MAX_EPISODE_LENGTH", 20)
    evaluate = functools.partial(tfa_ppo.evaluate, lambda _: 0, episodes=1, env="CliffWalking-v1")
    with pytest.raises(TrainingError, match="max_episode_steps"):
        evaluate()
    assert evaluate(max_episode_steps=30)["returns"] == [-30]
    with pytest.raises(UserError, match=r"episodes=10+ needs"):
        evaluate(episodes=10**15)


class PyCountingPolicy(PyPolicy):
    """Returns the actions 1, 2, 3, ... and relies on the caller to reset its state."""

    def __init__(self, env):
        super().__init__(env.time_step_spec(), env.action_spec(), {"n": ArraySpec((), np.int32)})

    def _action(self, time_step, policy_state, seed=None):
        policy_state["n"] += 1  # In place, so the initial state cannot be kept and used again.
        return PolicyStep(policy_state["n"], policy_state)


@pytest.mark.parametrize(
    ("create_env", "returns"),
    [
        (lambda: CountdownEnv(3), [6] * 4),
        (lambda: create_countdown_batch(2, 3), [3, 6, 3, 6]),
        (lambda: TFPyEnvironment(create_countdown_batch(2, 3)), [3, 6, 3, 6]),
    ],
)
def test_python_policy_state_is_reset_each_episode(create_env, returns):
    env = create_env()
    assert evaluate_policy(env, PyCountingPolicy(env), 4).returns.tolist() == returns
    results = metric_utils.compute(
        [py_metrics.AverageReturnMetric()], env, PyCountingPolicy(env), 4
    )
    assert results["AverageReturn"] == np.mean(returns)


class BoundedActionEnv(CountdownEnv):
    def action_spec(self):
        return BoundedArraySpec((), np.float32, 0, 0.25)


@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: BatchedPyEnvironment([env]), TFPyEnvironment]
)
def test_evaluation_clips_actions_like_driver(wrap):
    metric, env = py_metrics.AverageReturnMetric(), BoundedActionEnv(4)
    PyDriver(env, ConstantPolicy(), [metric], max_episodes=1).run(env.reset())
    assert evaluate_policy(wrap(env), ConstantPolicy(), 1).returns == metric.result() == 1


def test_evaluation_calls_overridden_tf_environment_step():
    class RewardDoublingEnv(TFPyEnvironment):
        def _step(self, action):
            step = super()._step(action)
            return step._replace(reward=2 * step.reward)

    assert evaluate_policy(
        RewardDoublingEnv(CountdownEnv(3)), ConstantPolicy(), 2
    ).returns.tolist() == [6, 6]


@pytest.mark.parametrize("batch_size", [None, 1])
def test_evaluate_policy_supports_both_saved_policy_loaders(batch_size, tmp_path):
    policy = CountingPolicy(TFPyEnvironment(CountdownEnv(3)))
    policy_saver.PolicySaver(policy, batch_size).save(tmp_path)
    loaded = [policy_loader.load(tmp_path)]
    if batch_size is None:
        loaded.append(tf.saved_model.load(str(tmp_path)))
        assert evaluate_policy(create_countdown_batch(2, 3), loaded[0], 3).returns.tolist() == [
            3,
            6,
            3,
        ]
    for loaded_policy in loaded:
        for env in (CountdownEnv(3), TFPyEnvironment(CountdownEnv(3))):
            assert evaluate_policy(env, loaded_policy, 2).returns.tolist() == [6, 6]
            assert (
                metric_utils.compute([tf_metrics.MinReturnMetric()], env, loaded_policy, 2)[
                    "MinReturn"
                ]
                == 6
            )


def test_nonfinite_reward_reports_env_and_step():
    class NanRewardEnv(CountdownEnv):
        def _step(self, action):
            step = super()._step(action)
            return step._replace(reward=np.float32(np.nan)) if self._steps_left[0] == 1 else step

    env = BatchedPyEnvironment([CountdownEnv(1), NanRewardEnv(4)], multithreading=False)
    with pytest.raises(TrainingError, match="Environment 1 gave nan in reward, 3 steps into"):
        evaluate_policy(env, ConstantPolicy(), 2)


def test_tf_metrics_accept_unbatched_rows():
    class_names = "AverageReturnMetric MaxReturnMetric AverageEpisodeLengthMetric EnvironmentSteps"
    metrics = [getattr(tf_metrics, class_name)() for class_name in class_names.split()]
    episodes, actions = tf_metrics.NumberOfEpisodes(), tf_metrics.ChosenActionHistogram()
    env = CountdownEnv(3)
    policy = PyTFEagerPolicy(CountingPolicy(env))
    driver = PyDriver(env, policy, [*metrics, episodes, actions], max_episodes=2)
    driver.run(env.reset(), policy.get_initial_state())
    assert [metric.result() for metric in (*metrics, episodes)] == [6, 6, 3, 6, 2]
    assert actions.result().numpy().tolist() == [1, 2, 3] * 2
    with pytest.raises(UserError, match=r"batch_size=2 but got rows of shape \(\)"):
        PyDriver(
            env, ConstantPolicy(), [tf_metrics.MinReturnMetric(batch_size=2)], max_steps=1
        ).run(env.reset())
