"""An environment changes process-wide settings, or starts processes, without disturbing others."""

import logging
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from tfa_ppo.environments.loading import EnvironmentSource

SOURCE = """
import logging, logging.config, multiprocessing, os, pathlib, warnings
import gymnasium

{on_import}

class Plant(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, scale_file=None):
        self.scale = float(pathlib.Path(scale_file).read_text()) if scale_file else 1
        {in_constructor}

    def reset(self, *, seed=None, options=None):
        return 0, dict()

    def step(self, action):
        {in_step}
        return 0, self.scale * float(pathlib.Path("reward.txt").read_text()), False, False, dict()

def get_child_exit_code(start_method):
    child = multiprocessing.get_context(start_method).Process(target=Plant)
    child.start()
    child.join()
    return child.exitcode
"""
CHANGE_DIRECTORY = "os.chdir(pathlib.Path(__file__).parent / 'model')"


@pytest.fixture
def write_plant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model").mkdir()
    Path("model/reward.txt").write_text("3")
    Path("reward.txt").write_text("-1")
    Path("scale.txt").write_text("2")

    def write(on_import="", in_constructor="", in_step=""):
        parts = {"on_import": on_import, "in_constructor": in_constructor, "in_step": in_step}
        Path("my-plant.py").write_text(SOURCE.format(**parts))
        return "my-plant.py:Plant"

    return write


def step_twice(env):
    env.reset()
    return [env.step(np.zeros(env.batch_size, np.int64)).reward.tolist() for _ in range(2)]


@pytest.mark.parametrize(
    ("code", "scale_file"),
    [
        ({"on_import": CHANGE_DIRECTORY}, "../scale.txt"),
        ({"in_constructor": "os.chdir('model')"}, "scale.txt"),
        ({"in_step": CHANGE_DIRECTORY}, "scale.txt"),
    ],
)
def test_chdir_applies_only_inside_environment(write_plant, tmp_path, code, scale_file):
    Path("my-wrapper.py").write_text("from gymnasium import Wrapper")
    source = EnvironmentSource(
        write_plant(**code),
        env_kwargs={"scale_file": scale_file},
        max_episode_steps=9,
        wrappers=["my-wrapper.py:Wrapper"],
    )
    with source.batched(2) as env:
        assert step_twice(env) == [[6, 6], [6, 6]]
        assert Path.cwd() == tmp_path.resolve()
    assert Path.cwd() == tmp_path.resolve()


@pytest.mark.parametrize("location", ["on_import", "in_constructor", "in_step"])
def test_warning_filters_and_logging_apply_only_inside_environment(write_plant, caplog, location):
    code = (
        "warnings.simplefilter('error'); logging.disable(); "
        "logging.getLogger('tfa_ppo').disabled = True"  # As `logging.config.dictConfig` does.
    )
    with (
        warnings.catch_warnings(action="ignore"),
        EnvironmentSource(write_plant(**{location: code})).batched(1) as env,
    ):
        step_twice(env)
        assert env.map_envs(lambda _: warnings.filters[0][0]) == ["error"]
        warnings.warn("This must not raise.", stacklevel=1)
        logging.getLogger("tfa_ppo").warning("still logged")
    assert "still logged" in caplog.text


@pytest.mark.skipif(os.name != "posix", reason="needs forkserver")
def test_environment_from_file_starts_child_processes_in_worker(write_plant):
    with EnvironmentSource(write_plant()).batched(1, workers=1) as env:

        def start_children(plant):
            module = sys.modules[type(plant).__module__]
            return [module.get_child_exit_code(method) for method in ("spawn", "forkserver")]

        assert env.map_envs(start_children) == [[0, 0]]
        # An instance of the file's class arrives, although this process never loaded the file.
        assert env.map_envs(lambda plant: plant)[0].scale == 1
