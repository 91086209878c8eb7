"""Tests `tfa-ppo evaluate` on a real run with a user-defined environment."""

import json
import os

import gymnasium
import imageio.v2 as imageio
import numpy as np
import pytest
from gymnasium import spaces

import tfa_ppo
from tfa_ppo.cli.main import main
from tfa_ppo.errors import UserError


class Simulator(gymnasium.Env):
    """An environment whose constructor has no `render_mode` parameter."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, size=1, choices=2, reward=1.0, chatter=False):
        self.observation_space = spaces.Box(0, 1, (size,))
        self.action_space = spaces.Discrete(choices)
        self.reward, self.chatter = reward, chatter

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.observation_space.low, {}

    def step(self, action):
        self.step_count += 1
        if self.chatter:
            os.write(1, b"as native code prints\n")
        return self.observation_space.low, float(self.reward), self.step_count == 2, False, {}

    def render(self):
        return np.full((4, 4, 3), 50 * self.step_count, np.uint8)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Returns a run directory whose name TensorFlow would parse as a glob pattern."""
    directory = tmp_path_factory.mktemp("evaluate") / "hidden [4]"
    small_settings = {"num_envs": 1, "rollout_steps": 4, "hidden_sizes": (4,), "jit_compile": "off"}
    tfa_ppo.train(
        tfa_ppo.PPOConfig(env=Simulator, root_dir=directory, total_steps=1, **small_settings)
    )
    return str(directory)


def test_json_output_excludes_native_stdout(run_directory, capfd):
    assert main(["evaluate", run_directory, "--json", '--eval_env_kwargs={"chatter": true}']) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["mean_return"] == 2 and "as native code prints" in err


def test_video_records_one_episode_without_render_mode_parameter(run_directory, tmp_path):
    assert main(["evaluate", run_directory, f"--video={tmp_path}/film.gif"]) == 0
    assert len(imageio.mimread(tmp_path / "film.gif")) == 3


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ('--eval_env_kwargs={"size": 2}', 2, "float32 [2], but the policy's are float32 [1]"),
        ('--eval_env_kwargs={"choices": 3}', 2, "from 0 to 2, but the policy's are"),
        ('--eval_env_kwargs={"reward": "nan"}', 1, "Environment 0 gave nan in reward, 1 steps"),
        ("--env=tests.multi_agent.fake_envs:Nim", 2, "but the run has one agent"),
        ("--env=", 2, "env is empty"),
    ],
)
def test_incompatible_environment_reports_one_line_error(
    run_directory, capsys, flag, status, message
):
    assert main(["evaluate", run_directory, flag]) == status
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_export_warns_of_brackets_in_path(run_directory, capsys):
    assert main(["export", run_directory]) == 0
    out, err = capsys.readouterr()
    assert "agrees with the live policy" in out and "loads no model from a path with [" in err


def test_periodic_evaluation_rejects_shared_environment_instance():
    with pytest.raises(UserError, match="one instance, and eval_every needs another"):
        tfa_ppo.train(tfa_ppo.PPOConfig(env=Simulator(), num_envs=1, eval_every=1, total_steps=1))
