"""Tests that rollouts in worker processes are bitwise identical to those in one process."""

import contextlib
import functools
import os
import tempfile

import numpy as np
import pytest
import tensorflow as tf
import tree

from tests.drivers import worker_fakes
from tests.environments import fake_envs
from tfa_ppo._env_runtime.pools.process_pool import ProcessPool
from tfa_ppo._multiprocessing.shared_memory_buffer import SharedMemoryBuffer
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo._rollout import worker_dispatch
from tfa_ppo._rollout.stop_conditions import plan_episode_seeds
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.drivers.py_driver import PyDriver
from tfa_ppo.drivers.rollout_driver import RolloutDriver
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.environments.parallel_py_environment import ParallelPyEnvironment
from tfa_ppo.environments.tf_py_environment import TFPyEnvironment
from tfa_ppo.errors import TrainingError
from tfa_ppo.eval.episodes import evaluate_policy
from tfa_ppo.policies.py_tf_eager_policy import PyTFEagerPolicy
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer
from tfa_ppo.specs import array_spec
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.trajectories.policy_step import PolicyStep


class ScriptedPolicy(TFPolicy):
    def __init__(self, env, script):
        super().__init__(env.time_step_spec(), env.action_spec())
        self._script = script

    def _action(self, time_step, policy_state, seed):
        action = self._script(time_step.observation[:, 0])
        return PolicyStep(tf.cast(action, self.action_spec.dtype), policy_state)


@pytest.fixture
def round_trips(monkeypatch):
    """Returns a list that gains an item on each call of `ProcessPool.step`."""
    trips, step = [], ProcessPool.step
    monkeypatch.setattr(ProcessPool, "step", lambda *args: trips.append(1) or step(*args))
    return trips


def create_agent(env, **settings):
    config = PPOConfig(**{"hidden_sizes": (8,), **settings})
    return agent_factory.build_agent(config, env.time_step_spec(), env.action_spec())


def create_buffer(policy, env):
    spec = array_spec.as_array_spec(policy.trajectory_spec)
    return PyUniformReplayBuffer(spec, 400, batch_size=env.batch_size)


def assert_nests_equal(first, *others):
    for other in others:
        tree.map_structure(
            lambda a, b: np.testing.assert_array_equal(a, b, strict=True), first, other
        )


@pytest.mark.slow
def test_evaluation_runs_in_workers(round_trips):
    results, agent = [], None
    for workers in (0, 2):
        with EnvironmentSource(worker_fakes.NestedSpacesEnv).batched(3, workers=workers) as env:
            agent = agent or create_agent(env, memory="lstm", memory_size=4)
            agent.sampling_policy.random_stream.reseed(5, "test")
            env.plan_episodes(plan_episode_seeds(20, 3, seed=1))
            results.append(evaluate_policy(env, agent.sampling_policy, 20).summary())
    assert results[0] == results[1] and results[0]["std_return"] > 0
    assert not round_trips


@pytest.mark.slow
@pytest.mark.usefixtures("memfd_create")
def test_masked_recurrent_nested_rollout_is_independent_of_worker_count(round_trips, monkeypatch):
    # Each run of 70 steps then consists of two worker jobs and two single steps in the parent.
    monkeypatch.setattr(worker_dispatch, "_MAX_JOB_BYTES", 34 * 7 * 1630)
    results, agent = [], None
    for workers in (0, 1, 3):
        with EnvironmentSource(worker_fakes.NestedSpacesEnv, seed=2).batched(
            7, workers=workers
        ) as env:
            agent = agent or create_agent(env, hidden_sizes=(256,), memory="lstm", memory_size=4)
            policy = agent.collect_policy
            policy.random_stream.reseed(5, "test")
            buffer = create_buffer(policy, env)
            driver = RolloutDriver(env, policy, [buffer.add_batch], 70)
            last = driver.run(*driver.run())
            assert env.pop_info_scalars()["tensorflow"] == (not workers)
            results.append((buffer.gather_all(), last, env.current_time_step()))
    assert len(round_trips) == 2 * 2 * 2
    assert results[0][0].reward.shape == (7, 140) and results[0][0].is_boundary().any()
    assert_nests_equal(*results)


@pytest.mark.slow
def test_tf_agents_drivers_stop_at_same_step_with_workers(round_trips):
    results, agent = [], None
    for python_env in (
        BatchedPyEnvironment([fake_envs.PyCounter() for _ in range(2)]),
        ParallelPyEnvironment([fake_envs.PyCounter] * 2, start_serially=False),
    ):
        with contextlib.closing(TFPyEnvironment(python_env)) as env:
            agent = agent or create_agent(python_env)
            agent.collect_policy.random_stream.reseed(5, "test")
            buffer = create_buffer(agent.collect_policy, env)
            driver = DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=201)
            last = driver.run()[0]
            assert buffer.gather_all().reward.shape == (2, 134)
            policy = PyTFEagerPolicy(agent.collect_policy)
            driver = PyDriver(python_env, policy, [buffer.add_batch], max_steps=201)
            results.append((last, driver.run(python_env.reset()), buffer.gather_all()))
    assert 0 < len(round_trips) < 20
    assert_nests_equal(*results)


@pytest.mark.slow
def test_aliased_state_and_env_blas_results_are_identical_with_workers():
    results, agent = [], None
    for workers in (0, 1):
        with EnvironmentSource(worker_fakes.BlasEnv).batched(2, workers=workers) as env:
            agent = agent or create_agent(env, memory="lstm", memory_size=4)
            policy, zeros = agent.collect_policy, np.zeros((2, 4), np.float32)
            policy.random_stream.reseed(5, "test")
            buffer = create_buffer(policy, env)
            state = tree.map_structure(lambda _, same=zeros: same, policy.policy_state_spec)
            RolloutDriver(env, policy, [buffer.add_batch], 8).run(env.reset(), state)
            results.append(buffer.gather_all())
    assert_nests_equal(*(rows.observation for rows in results))
    assert_nests_equal(*results)


def test_heartbeats_do_not_block_worker_while_parent_waits_for_another(tmp_path):
    with EnvironmentSource(fake_envs.Walk).batched(2, workers=2) as env:
        job = functools.partial(worker_fakes.send_heartbeats, tmp_path / "done")
        assert env._pool.run_in_workers(job) == [True, True]


def test_evaluation_error_in_worker_reports_env_and_step(round_trips):
    source = EnvironmentSource(worker_fakes.SlowOrNanEnv, env_kwargs={"nan_at": 21})
    with source.batched(2, workers=1) as env:
        env.plan_episodes(plan_episode_seeds(2, 2, seed=1))
        with pytest.raises(TrainingError, match=r"1 gave nan .* 21 steps into the evaluation"):
            evaluate_policy(env, ScriptedPolicy(env, lambda x: x > 0), 2)
    assert not round_trips


def test_row_observer_or_row_dependent_policy_disables_worker_rollouts(round_trips):
    with EnvironmentSource(fake_envs.Walk, seed=2).batched(4, workers=2) as env:
        independent, mixing = (
            ScriptedPolicy(env, lambda x: x > 0),
            ScriptedPolicy(env, lambda x: x > tf.reduce_mean(x)),
        )
        assert HostPolicy(mixing).uses_numpy(4)
        for policy, observers, trips in (
            (independent, [], 0),
            (independent, [id], 10),
            (mixing, [], 10),
        ):
            round_trips.clear()
            RolloutDriver(env, policy, observers, 10).run()
            assert len(round_trips) == trips


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x[::-1] > 0,
        lambda x: tf.reduce_any(x > 1e9) | (x > 0),  # No sample would show this one.
        lambda x: tf.nn.softmax(x[None])[0] > 0.25,
    ],
)
def test_row_dependent_policy_is_not_sent_to_workers(mix):
    with EnvironmentSource(fake_envs.Walk).batched(4) as env:
        host_policy = HostPolicy(ScriptedPolicy(env, mix))
    assert host_policy.uses_numpy(4) and host_policy.to_serializable(4) is None


@pytest.mark.parametrize(
    ("env_class", "kwargs", "message"),
    [
        (
            worker_fakes.SlowOrNanEnv,
            {"nan_at": 5},
            "Environment 1 gave nan in observation, 5 steps into",
        ),
        (fake_envs.Faulty, {"fault": "raise"}, "environment 1 failed in step: ZeroDivisionError"),
        (fake_envs.Faulty, {"fault": "die"}, r"worker of environment 1 died \(exit code 7\)"),
        pytest.param(fake_envs.Faulty, {"fault": "native"}, "1 hung: step", marks=pytest.mark.slow),
    ],
)
def test_rollout_error_in_worker_reports_env_index(round_trips, env_class, kwargs, message):
    with EnvironmentSource(env_class, env_kwargs=kwargs).batched(2, workers=2, timeout=0.5) as env:
        driver = RolloutDriver(env, ScriptedPolicy(env, lambda x: x > 0), [], 10)
        with pytest.raises(TrainingError, match=message):
            driver.run()
    assert not round_trips


@pytest.mark.slow
def test_timeout_applies_per_step(round_trips):
    source = EnvironmentSource(worker_fakes.SlowOrNanEnv, env_kwargs={"seconds": 0.1})
    with source.batched(2, workers=2, timeout=1) as env:
        time_step, _ = RolloutDriver(env, ScriptedPolicy(env, lambda x: x > 0), [], 40).run()
    assert time_step.observation.tolist() == [[40], [40]] and not round_trips


@pytest.fixture
def memfd_create(monkeypatch):
    """Emulates `os.memfd_create` with an unlinked file, if this Python lacks it."""

    def create_unlinked_file(name):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())

    if not hasattr(os, "memfd_create"):
        monkeypatch.setattr(os, "memfd_create", create_unlinked_file, raising=False)


@pytest.mark.usefixtures("memfd_create")
def test_shared_memory_transfers_large_arrays_and_receiver_copies_them():
    sender = SharedMemoryBuffer.create()
    receiver = SharedMemoryBuffer(os.dup(sender.descriptor))
    rng = np.random.default_rng(0)
    values = [[rng.random(size), rng.random((size, 3)).T, "text"] for size in (5001, 3, 70_000)]
    received = []
    for value in values:
        pickled, offsets = sender.put(value)
        assert len(pickled) < 1000
        received.append(receiver.take(pickled, offsets))
    assert os.fstat(sender.descriptor).st_nlink == 0
    for mailbox in (sender, receiver):
        mailbox.close()
    assert_nests_equal(values, received)


def test_large_arrays_use_pipe_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    value = [np.random.default_rng(0).random(70_000), "text"]
    pickled, offsets = SharedMemoryBuffer.create().put(value)
    assert not offsets
    assert_nests_equal(value, SharedMemoryBuffer(None).take(pickled, offsets))
