import errno
import json
import sys

import numpy as np
import pytest
import tensorflow as tf

import tfa_ppo
from tfa_ppo._core import importing
from tfa_ppo.cli.main import main
from tfa_ppo.training.export import _writer
from tfa_ppo.trajectories import time_step as ts

ENV_SOURCE = """
import gymnasium

def make():
    return gymnasium.make("Pendulum-v1", max_episode_steps=8)
"""


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Returns the directory of a finished run whose environment module was deleted."""
    directory = tmp_path_factory.mktemp("export")
    (directory / "simulator.py").write_text(ENV_SOURCE)
    config = tfa_ppo.PPOConfig(
        env=f"{directory / 'simulator.py'}:make",
        root_dir=directory / "run",
        total_steps=48,
        num_envs=1,
        rollout_steps=18,
        hidden_sizes=(4,),
        frame_stack=2,
        checkpoint_every=1,
        eval_every=1,
        eval_episodes=1,
        jit_compile="off",
    )
    tfa_ppo.train(config)
    (directory / "simulator.py").unlink()
    for module in importing.get_modules_imported_by_path():
        if module.__file__ == str(directory / "simulator.py"):
            del sys.modules[module.__name__]
    return directory / "run"


@pytest.mark.parametrize("checkpoint", ["last", "best", "16"])
def test_export_of_selected_checkpoint_needs_no_environment(run_directory, checkpoint, capsys):
    assert main(["export", str(run_directory), f"--checkpoint={checkpoint}", "--versioned"]) == 0
    run = tfa_ppo.load_run(run_directory, checkpoint)
    directory = run_directory / "export" / "saved_model" / str(run.step)
    output = "".join(capsys.readouterr())
    assert f"{directory}: saved_model of step {run.step}" in output
    assert "frame_stack 2" in output
    assert json.loads((directory / "manifest.json").read_text())["step"] == run.step
    observation = tf.ones([1, *run.policy.time_step_spec.observation.shape])
    model = tf.saved_model.load(directory)
    served_action = model.signatures["serving_default"](observation=observation)["action"]
    np.testing.assert_allclose(
        served_action, run.policy.action(ts.restart(observation, 1)).action, 1e-5
    )


def test_missing_extra_or_unknown_format_reports_one_line_error(
    run_directory, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    for name, message in (("onnx", "tfa-ppo[onnx]"), ("torch", "'torch'")):
        assert (
            main(["export", str(run_directory), f"--format={name}", f"--output_dir={tmp_path}"])
            == 2
        )
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert not list(tmp_path.iterdir())


def test_failed_export_leaves_no_empty_directory(run_directory, tmp_path, monkeypatch):
    def raise_enospc(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(_writer, "_write", raise_enospc)
    assert main(["export", str(run_directory), f"--output_dir={tmp_path}/a/b"]) == 1
    assert not list(tmp_path.iterdir())
