"""Self-play with two groups on two real processes."""

import sys

import pytest

from tests.training import fakes
from tests.training.distributed import processes
from tfa_ppo.training.run_directory.checkpoints import Checkpoints

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="Needs POSIX.")]

COMMAND = (
    *(
        "-m",
        "tfa_ppo",
        "train",
        "--env=tests.multi_agent.fake_envs:Nim",
        '--env_kwargs={"stones": 7}',
    ),
    *('--groups={"first": ["A"], "second": ["B"]}', "--opponent_pool_size=2", "--snapshot_every=1"),
    *("--workers=2", "--num_envs=2", "--rollout_steps=20", "--hidden_sizes=8", "--epochs=1"),
    *("--total_steps=200", "--checkpoint_every=1", "--jit_compile=off", "--threads=1"),
)


def test_two_workers_share_self_play_and_resume_exactly(tmp_path):
    command = (*COMMAND, f"--root_dir={tmp_path}")
    checkpoints = Checkpoints(tmp_path)
    with processes.launcher() as start:
        status, output = processes.finish(start(*command))
        assert status == 0, output
        rows, state = fakes.read_untimed_metrics(tmp_path), checkpoints.load_newest()["learner"]
        checkpoints.path(checkpoints.steps()[-1]).unlink()
        status, output = processes.finish(start(*command))
    assert status == 0 and f"Continuing from step {rows[-2]['step']}" in output, output
    assert fakes.read_untimed_metrics(tmp_path) == rows
    [worker_state] = state["workers"]
    assert rows[-1]["step"] == state["arena"]["steps"] + worker_state["arena"]["steps"]
    assert worker_state["pool"]["random"] != state["pool"]["random"]
    assert len(state["snapshots"]) == 2 and "snapshots" not in worker_state
