import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tree
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from tests.environments import fake_envs
from tfa_ppo._multiprocessing import worker_process
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.environments.parallel_py_environment import ParallelPyEnvironment
from tfa_ppo.errors import TrainingError, UserError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def assert_no_leaked_processes():
    initial_children = multiprocessing.active_children()
    yield
    assert set(multiprocessing.active_children()) <= set(initial_children)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_workers_match_in_process_time_steps():
    time_steps = []
    for workers in (0, 2):
        with EnvironmentSource(fake_envs.Walk, seed=4).batched(3, workers=workers) as env:
            time_steps.append(fake_envs.collect_time_steps(env, 12, action=1))
    tree.map_structure(np.testing.assert_array_equal, *time_steps)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("construct", UserError, "environment 1 of Faulty: OSError: no license"),
        ("raise", TrainingError, "environment 1 failed in step: ZeroDivisionError"),
        ("die", TrainingError, r"worker of environment 1 died \(exit code 7\)"),
        pytest.param("native", TrainingError, "environment 1 hung: step", marks=linux_only),
    ],
)
def test_worker_failure_names_environment_and_closes_others(tmp_path, fault, error, message):
    source = EnvironmentSource(
        fake_envs.Faulty, env_kwargs={"fault": fault, "directory": str(tmp_path)}
    )
    with pytest.raises(error, match=message):
        fake_envs.collect_time_steps(source.batched(2, workers=2, timeout=1), 1)
    assert (tmp_path / "closed0").exists()


@linux_only
def test_workers_ignore_signals_and_close_environments(tmp_path):
    source = EnvironmentSource(fake_envs.Faulty, env_kwargs={"directory": str(tmp_path)})
    with source.batched(2, workers=1) as env:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            os.kill(int((tmp_path / "pid0").read_text()), signal_number)
        assert fake_envs.collect_time_steps(env, 1).reward.sum() == 4
    assert sorted(path.name for path in tmp_path.glob("closed*")) == ["closed0", "closed1"]


@linux_only
def test_idle_and_hung_workers_exit_when_parent_is_killed(tmp_path):
    program = (
        "import sys, numpy; from tests.environments import fake_envs\n"
        "from tfa_ppo.environments.loading import EnvironmentSource\n"
        "options = {'fault': 'native', 'directory': sys.argv[1]}\n"
        "source = EnvironmentSource(fake_envs.Faulty, env_kwargs=options)\n"
        "env = source.batched(2, workers=2)\n"
        "env.reset(), env.step(numpy.zeros(2, int))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path], env=fake_envs.get_subprocess_environ()
    ) as parent:
        has_stepped = wait_until((tmp_path / "stepping").exists)
        parent.kill()
    pids = [int(path.read_text()) for path in tmp_path.glob("pid*")]
    try:
        assert has_stepped
        assert wait_until(lambda: not any(map(is_running, pids)))
    finally:
        for pid in filter(is_running, pids):
            os.kill(pid, signal.SIGKILL)


def test_parallel_environment_matches_batched_environment():
    with ParallelPyEnvironment(
        [lambda: fake_envs.PyCounter()] * 2, start_serially=False
    ) as parallel:
        time_steps = fake_envs.collect_time_steps(parallel, 5)
        assert parallel.envs[1].count == 2
        assert parallel.envs[0].call("observe")()["b"] == 2
        with pytest.raises(NotImplementedError, match="seed"):
            parallel.seed([1, 2])
        assert parallel.step([0, 0]).observation["b"].tolist() == [3, 3]
    assert time_steps.observation["b"].T.tolist() == [[1, 2, 3, 4, 1, 2]] * 2
    for multithreading in (True, False):
        with BatchedPyEnvironment(
            [fake_envs.PyCounter(), fake_envs.PyCounter()], multithreading
        ) as batched:
            tree.map_structure(
                np.testing.assert_array_equal, time_steps, fake_envs.collect_time_steps(batched, 5)
            )
            with pytest.raises(UserError, match="leading dimension of 2"):
                batched.step(np.zeros(3, np.int32))


def test_parallel_environment_rejects_instances_and_reports_constructor_error():
    with pytest.raises(TypeError, match="not an instance"):
        ParallelPyEnvironment([fake_envs.PyCounter()])
    with pytest.raises(TrainingError, match=r"environment 1 .* ZeroDivisionError"):
        ParallelPyEnvironment([fake_envs.PyCounter, lambda: 1 / 0])


@pytest.mark.parametrize("workers", [0, 2])
def test_call_envs_reaches_every_environment_through_wrappers(workers):
    source = EnvironmentSource(fake_envs.Counter, max_episode_steps=9, frame_stack=2)
    with source.batched(3, workers=workers) as env:
        fake_envs.collect_time_steps(env, 1)
        assert np.ravel(env.call_envs("observe")).tolist() == [1, 1, 1]
        with pytest.raises(UserError, match="environment 0: Counter has no method 'jump'"):
            env.call_envs("jump", 1)
        assert env.map_envs(lambda inner_env: inner_env.unwrapped.length) == [2, 3, 4]


@pytest.mark.parametrize("mode", ["inline", "vector", "worker"])
def test_close_timeout_does_not_prevent_closing_other_environments(tmp_path, caplog, mode):
    make_env = functools.partial(fake_envs.Faulty, "close", str(tmp_path))
    if mode == "vector":
        make_env = VectorWrapper(
            SyncVectorEnv([functools.partial(make_env, index=i) for i in (0, 1)])
        )
    EnvironmentSource(make_env).batched(3, workers=int(mode == "worker"), timeout=0.5).close()
    closed = sorted(path.name for path in tmp_path.glob("closed*"))
    assert closed == (["closed0"] if mode == "vector" else ["closed0", "closed2"])
    assert mode == "worker" or "hung: close" in caplog.text


def test_worker_sends_messages_before_result():
    def send_messages_and_raise():
        for index in range(3):
            worker_process.send_to_parent(index)
        raise UserError("no more")

    messages = []
    worker = worker_process.Worker(send_messages_and_raise, "a job", on_message=messages.append)
    assert wait_until(lambda: worker_process.wait_for_workers([worker], 0.1))
    with pytest.raises(UserError, match="no more"):
        worker.receive()
    worker.close()
    assert messages == [0, 1, 2]
