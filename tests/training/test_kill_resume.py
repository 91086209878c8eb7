"""A short version of benchmarks/kill_resume.py, with the real CLI and a real environment."""

import os
import pathlib
import random

import pytest

from benchmarks import kill_resume
from tfa_ppo.training.run_directory import metrics_log
from tfa_ppo.training.runtime import process


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL and fork")
def test_run_killed_during_checkpoint_write_matches_uninterrupted_run(tmp_path, monkeypatch):
    for name in process._THREAD_VARIABLES:
        monkeypatch.setenv(name, "1")
    results = list(kill_resume.run_kill_experiment(tmp_path, 1, ["gymnasium"]))
    assert results == [("gymnasium", ["checkpoint write"], [])]
    assert "Continuing from step" in "".join(log.read_text() for log in tmp_path.glob("*.log"))

    manual = (pathlib.Path(__file__).parents[2] / "docs/training.md").read_text()
    metric_names = {name for row in metrics_log.read(tmp_path / "gymnasium") for name in row}
    assert [name for name in metric_names if f"`{name}`" not in manual] == []

    reference = kill_resume.read_run_outputs(tmp_path / "gymnasium")
    max(tmp_path.glob("gymnasium/checkpoints/*")).unlink()
    differing_paths = kill_resume.list_differing_paths(
        reference, kill_resume.read_run_outputs(tmp_path / "gymnasium")
    )
    assert any("/policy/" in path for path in differing_paths)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL and fork")
def test_killed_run_with_callback_and_custom_agent_matches_uninterrupted_run(tmp_path, monkeypatch):
    for name in process._THREAD_VARIABLES:
        monkeypatch.setenv(name, "1")
    kill_resume.start_server()
    reference, killed = (
        kill_resume.Run("extended", tmp_path / name) for name in ("whole", "killed")
    )
    reference.finish()
    # The first checkpoint is at the fourth row, and the last ones leave nothing to resume.
    assert killed.kill_during("training", 10, random.Random(0), earliest=6)
    killed.finish()
    log = (tmp_path / "killed.log").read_text()
    assert "Continuing from step" in log and "warning" not in log

    expected = kill_resume.read_run_outputs(reference.directory)
    assert (
        kill_resume.list_differing_paths(expected, kill_resume.read_run_outputs(killed.directory))
        == []
    )
    assert "/checkpoint/learner/agents/policy/policy/agent/head/kernel" in expected
    last_row = metrics_log.read(killed.directory)[-1]
    assert last_row["level"] > 5 and last_row["prediction_loss"] > 0
