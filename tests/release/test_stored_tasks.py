"""A stored run keeps its observation encoding, its time limit and its wrappers."""

import dataclasses
import json
import shutil

import pytest

import tfa_ppo
from tests.release import store_tasks
from tests.release.stored_files import RELEASES, STORED, approx_after_training


@pytest.mark.parametrize("name", store_tasks.RUNS)
@pytest.mark.parametrize("release", RELEASES)
def test_run_keeps_outputs_and_resumes_on_same_task(release, name, tmp_path, monkeypatch):
    directory = STORED / release / "tasks"
    expected = json.loads((directory / "expected.json").read_text())[name]
    shutil.copytree(directory / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)

    run = tfa_ppo.load_run(name)
    assert run.step == expected["step"]
    assert store_tasks.compute_policy_outputs(run) == {
        group: pytest.approx(outputs, rel=1e-4, abs=1e-6)
        for group, outputs in expected["outputs"].items()
    }

    resumed = store_tasks.resume(name, release)
    assert resumed.metrics["episode_length"] == expected["resumed_metrics"]["episode_length"]
    if (release, name) == ("1.0.0", "encodings"):
        # That release sampled a convolutional policy's actions from TensorFlow's random stream.
        assert tfa_ppo.load_run(name).config == dataclasses.replace(run.config, total_steps=128)
        return
    metrics = {key: resumed.metrics[key] for key in expected["resumed_metrics"]}
    assert metrics == approx_after_training(expected["resumed_metrics"])
    assert store_tasks.compute_policy_outputs(resumed) == {
        group: approx_after_training(outputs)
        for group, outputs in expected["resumed_outputs"].items()
    }
