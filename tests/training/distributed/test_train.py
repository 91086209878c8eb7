"""Tests a run on two real processes in which a worker is killed and the run is resumed."""

import signal
import sys
import time
import types

import pytest

from tests.training import fakes
from tests.training.distributed import processes
from tfa_ppo.training.run_directory.checkpoints import Checkpoints

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Needs POSIX signals.")

COMMAND = (
    *("-m", "tfa_ppo", "train", "--env=tests.training.distributed.simulator:Doomed"),
    *("--total_steps=150000", "--checkpoint_every=5000", "--eval_every=15000"),
    *("--jit_compile=off", "--threads=1"),
)


def is_solved(rows):
    return any(row.get("eval_return", 0) >= 475 for row in rows)


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """Kills worker 1 in iteration 5 under --workers, then resumes the run under TF_CONFIG."""
    base_directory = tmp_path_factory.mktemp("distributed")
    scenario = types.SimpleNamespace(
        run_directory=base_directory / "run", worker_directory=base_directory / "another machine"
    )
    with processes.launcher() as start:
        flags = ("--workers=2", f"--root_dir={scenario.run_directory}")
        scenario.killed = processes.finish(
            start(*COMMAND, *flags, DOOMED_INDEX="8", DOOMED_STEP="550", TF_CPP_MIN_LOG_LEVEL=None)
        )
        scenario.rows_before = fakes.read_untimed_metrics(scenario.run_directory)
        scenario.checkpoint = Checkpoints(scenario.run_directory).load_newest()
        assert scenario.checkpoint, scenario.killed

        chief, worker = (
            start(*COMMAND, f"--root_dir={directory}", TF_CONFIG=text)
            for directory, text in zip(
                (scenario.run_directory, scenario.worker_directory),
                processes.tf_configs(),
                strict=True,
            )
        )
        deadline = time.monotonic() + processes.TIMEOUT_SECONDS
        while chief.poll() is None and time.monotonic() < deadline:
            if is_solved(fakes.read_untimed_metrics(scenario.run_directory)):
                break
            time.sleep(0.1)
        worker.send_signal(signal.SIGTERM)
        scenario.stopped = [processes.finish(chief), processes.finish(worker)]
    scenario.rows = fakes.read_untimed_metrics(scenario.run_directory)
    return scenario


def test_killed_worker_ends_run_with_one_line_error(scenario):
    status, output = scenario.killed
    assert status == 1 and "Traceback" not in output and "StartAbort" not in output
    [line] = [line for line in output.splitlines() if line.startswith("error: ")]
    assert "Lost worker 1" in line and "signal 9" in line and "same command again" in line


def test_resume_reproduces_unsaved_iteration(scenario):
    assert scenario.checkpoint["step"] < scenario.rows_before[-1]["step"]
    assert f"Continuing from step {scenario.checkpoint['step']:,}" in scenario.stopped[0][1]
    assert scenario.rows[: len(scenario.rows_before)] == scenario.rows_before


def test_two_workers_solve_cartpole(scenario):
    assert is_solved(scenario.rows)


def test_metrics_count_both_workers(scenario):
    assert {row["workers"] for row in scenario.rows} == {2}
    first = scenario.rows[0]  # Of 2 x 8 x 128 rows, boundary rows do not count as steps.
    assert 0 <= first["step"] + first["episodes"] - 2048 <= 16


def test_workers_have_independent_environment_and_rng_states(scenario):
    chief = scenario.checkpoint["learner"]
    [worker] = chief["workers"]
    assert repr(worker["environment"]) != repr(chief["environment"])
    assert worker["global_random"]["python"] != scenario.checkpoint["global_random"]["python"]
    streams = worker["agents"]["policy"]["training"]
    assert len(streams) == 2
    for name, (key, _) in streams.items():
        assert key != chief["agents"]["policy"]["training"][name][0]


def test_signal_to_worker_stops_cluster_and_only_chief_saves(scenario):
    assert [status for status, _ in scenario.stopped] == [143, 143], scenario.stopped
    assert Checkpoints(scenario.run_directory).steps()[-1] == scenario.rows[-1]["step"]
    assert (scenario.run_directory / "saved_model").is_dir()
    assert not scenario.worker_directory.exists()
