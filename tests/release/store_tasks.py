"""Writes runs whose task or observation encoding depends on the release that began them.

It uses only what release 1.0.0 has, so any release can run it from this checkout:

    PYTHONPATH=RELEASE:. python -P tests/release/store_tasks.py
"""

import contextlib
import json
import pathlib
import shutil
import tempfile

import numpy as np
import tree

import tfa_ppo
from tests.release.stored_files import STORED
from tfa_ppo.trajectories import time_step

_SETTINGS = {"total_steps": 64, "num_envs": 2, "rollout_steps": 16, "epochs": 2}
_SETTINGS |= {"hidden_sizes": (4,), "jit_compile": "off", "keep_checkpoints": 1}
RUNS = {
    "encodings": {"env": "tests.release.task_envs:MixedFields"},
    "wrapped": {
        "env": "tests.release.task_envs:create_limited_env",
        "env_kwargs": {"reward_terms": (1, 2)},
        "max_episode_steps": 7,
        "wrappers": ("ClipReward(-2, 2)",),
    },
    "groups": {
        "env": "mpe2.simple_speaker_listener_v4:parallel_env",
        "max_episode_steps": 4,
        "group_settings": {"speaker": {"hidden_sizes": [3]}},
    },
}


def get_settings(name, release):
    settings = _SETTINGS | RUNS[name]
    if (name, release) == ("wrapped", "1.0.0"):  # Later releases reject it in a new run.
        settings["wrappers"] += ("NormalizeObservation",)
    return settings


def compute_policy_outputs(run):
    """Returns each group's distribution parameters, for 4 observations that span their bounds."""

    def create_observations(spec):
        low, high = (np.clip(bound, -(10**6), 10**6) for bound in (spec.minimum, spec.maximum))
        if np.max(high) == 10**6 and spec.dtype.is_floating:
            low, high = -1, 1
        fractions = np.arange(4 * spec.shape.num_elements()).reshape(4, *spec.shape) * 0.37 % 1
        return np.asarray(low + fractions * (high - low), spec.dtype.as_numpy_dtype)

    outputs = {}
    for group, agent in run.agents.items():
        policy = agent.collect_policy
        observation = tree.map_structure(create_observations, policy.time_step_spec.observation)
        step = time_step.restart(observation, 4)
        parameters = policy.distribution(step, policy.get_initial_state(4)).action.parameters
        values = [parameters[name] for name in ("loc", "scale", "logits") if name in parameters]
        outputs[group] = np.concatenate([np.ravel(value) for value in values]).tolist()
    return outputs


def resume(name, release):
    """Continues the run in the directory `name` with its original settings, for more steps."""
    settings = get_settings(name, release) | {"total_steps": 128}
    return tfa_ppo.train(tfa_ppo.PPOConfig(root_dir=name, **settings), verbose=False)


def main():
    release = tfa_ppo.__version__
    directory = STORED / release / "tasks"
    directory.mkdir()
    expected = {}
    for name in RUNS:
        with contextlib.chdir(directory):
            config = tfa_ppo.PPOConfig(root_dir=name, **get_settings(name, release))
            run = tfa_ppo.train(config, verbose=False)
            expected[name] = {"step": run.step, "outputs": compute_policy_outputs(run)}
        with tempfile.TemporaryDirectory() as copy, contextlib.chdir(copy):
            shutil.copytree(directory / name, name)
            resumed = resume(name, release)
            expected[name]["resumed_outputs"] = compute_policy_outputs(resumed)
            expected[name]["resumed_metrics"] = {
                key: resumed.metrics[key] for key in ("episode_length", "episode_return")
            }
    for lock in directory.rglob(".lock"):
        lock.unlink()
    pathlib.Path(directory, "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
