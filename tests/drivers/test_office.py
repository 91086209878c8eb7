"""Follows docs/tutorial.md, command by command, with few steps."""

import inspect
import json
import pathlib
import re
import shlex

import numpy as np
import pytest

import tfa_ppo
from drivers import office, office_env
from tfa_ppo.cli.main import main

ROOT = pathlib.Path(__file__).parents[2]
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
BLOCKS = re.findall(r"^```py\n(.*?)^```", TUTORIAL, re.M | re.S)

SHORT_TRAINING_FLAGS = (
    "--total_steps=500 --num_envs=2 --rollout_steps=160 --epochs=1 --pretrain_epochs=1"
)
# The flags that are added to each command with this argument.
EXTRA_FLAGS = {
    "check": "--steps=200 --jit_compile=off",
    "evaluate": "--episodes=4",
    "collect": "--episodes=16",
    "compare": "--episodes=8 --json",
    "train": "--jit_compile=off",
    "--total_steps=0": "--pretrain_epochs=90",
    "--total_steps=200000": SHORT_TRAINING_FLAGS,
    "tune": "--trials=1 --confirm_seeds=0 --eval_episodes=2 --jit_compile=off",
    "--seeds=0,1,2": f"{SHORT_TRAINING_FLAGS} --seeds=0 --eval_episodes=2",
}


def test_tutorial_code_blocks_match_source():
    source = inspect.getsource(office) + inspect.getsource(office_env)
    assert len(BLOCKS) == 4 and all(block in source for block in BLOCKS[:-1])


def test_office_env_conserves_energy():
    env = office_env.Office()
    env.reset(seed=0)
    stored = office_env.AIR * env._air + office_env.WALLS * env._walls
    for step in range(6):  # At night, with no sun and no people.
        loss = office_env.AIR_TO_OUTSIDE * (env._air - env._outdoor[step])
        stored += (0.5 * office_env.PUMP - loss) / 2
        assert env.observation_space.contains(env.step(np.float32([0.5]))[0])
    assert office_env.AIR * env._air + office_env.WALLS * env._walls == pytest.approx(stored)


@pytest.mark.slow
def test_tutorial_commands_produce_equivalent_onnx_policy(tmp_path, monkeypatch, capsys):
    for extra in ("optuna", "onnxruntime", "tf2onnx", "matplotlib"):
        pytest.importorskip(extra)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    comparisons = []
    for line in re.findall(r"^    tfa-ppo (.*)", TUTORIAL, re.M):
        arguments = shlex.split(line)
        extra_flags = [
            flag for argument in arguments for flag in EXTRA_FLAGS.get(argument, "").split()
        ]
        assert main(arguments + extra_flags) == 0, line
        out = capsys.readouterr().out
        if arguments[0] == "compare":
            comparisons.append(json.loads(out)["rows"])

    scripted_return, random_return, cloned_return = (row["mean_return"] for row in comparisons[0])
    assert abs(cloned_return - scripted_return) < 0.03 * (scripted_return - random_return)
    final = tfa_ppo.load_run("runs/office/final/seed_0")
    assert final.metrics["change_loss"] > 0 and "coldest" in final.metrics

    namespace = {}
    exec(BLOCKS[-1].replace("episodes=500", "episodes=4"), namespace)
    exported_returns = namespace["comparison"].rows[1]["results"][0]["returns"]
    assert exported_returns == pytest.approx(final.evaluate(4, seed=1)["returns"], rel=1e-4)
