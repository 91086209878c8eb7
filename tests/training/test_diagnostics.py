"""Tests the closed-form metrics and TensorBoard events of a real run with several heads."""

import logging
import math

import gymnasium as gym
import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.plugins.hparams import metadata

import tfa_ppo
from tfa_ppo.training.run_directory import tensorboard_tags


class MultiHeadEnv(gym.Env):
    """Episodes of 8 steps, of which every fourth is rewarded."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Dict(
        gears=gym.spaces.MultiDiscrete([2, 5]),
        push=gym.spaces.Box(-1, 1, (3,)),
        turn=gym.spaces.Box(-10, 10, (1,)),
    )

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), float(self.time % 4 == 0), self.time == 8, False, {}


@pytest.fixture(scope="module")
def run_and_warnings(tmp_path_factory):
    config = tfa_ppo.PPOConfig(
        env=MultiHeadEnv,
        root_dir=tmp_path_factory.mktemp("run"),
        total_steps=16 * 24,
        num_envs=2,
        rollout_steps=9,
        epochs=1,
        hidden_sizes=(4,),
        learning_rate=1e-9,  # Keeps the policy effectively constant.
        log_std_init=-1,
        epsilon_clip_schedule="cosine",
        entropy_coef=0.03,
        jit_compile="off",
    )
    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("tfa_ppo.training.engine.health_checks").addHandler(handler)
    yield tfa_ppo.train(config, verbose=False), warnings
    logging.getLogger("tfa_ppo.training.engine.health_checks").removeHandler(handler)


def test_schedules_action_std_and_per_head_entropy_are_logged(run_and_warnings):
    rows, action_std = run_and_warnings[0].history(), math.exp(-1)
    gaussian_entropy = math.log(action_std) + 0.5 * math.log(2 * math.pi * math.e)
    head_entropies = {
        "entropy/gears/0": math.log(2),
        "entropy/gears/1": math.log(5),
        "entropy/push": 3 * gaussian_entropy,
        "entropy/turn": gaussian_entropy + math.log(10),
    }
    for iteration, row in enumerate(rows):
        expected = head_entropies | {
            "entropy": sum(head_entropies.values()),
            "action_std": action_std * (3 + 10) / 4,
            "action_std/push": action_std,
            "action_std/turn": action_std * 10,
            "learning_rate": 1e-9 * (1 - iteration / 24),
            "epsilon_clip": 0.1 * (1 + math.cos(math.pi * iteration / 24)),
            "rewarded_fraction": 0.25,
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=0)
    assert len(rows) == 24 and rows[0]["entropy_coef"] == 0.03


def test_training_runs_health_checks(run_and_warnings):
    (warning,) = run_and_warnings[1]
    assert warning.startswith("At step 320, the return has never been other than 2")


def test_tensorboard_reads_sectioned_tags_and_hyperparameters(run_and_warnings):
    events = plugin_event_accumulator.EventAccumulator(str(run_and_warnings[0].root_dir))
    events.Reload()
    tags = set(events.PluginTagToContent("scalars"))
    assert {
        "Policy/approx_kl",
        "Policy/entropy/push",
        "Schedules/learning_rate",
    } < tags
    assert not [tag for tag in tags if tag.islower()]
    (content,) = events.PluginTagToContent("hparams").values()
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert settings["gamma"].number_value == 0.99 and settings["normalize_rewards"].bool_value
    assert settings["hidden_sizes"].string_value == "4" and "seed" not in settings


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("red/entropy", "Policy/red/entropy"),
        ("red/entropy/0", "Policy/red/entropy/0"),
        ("eval_return", "Evaluation/return"),
        ("info/loss", "info/loss"),
        ("level", "level"),
    ],
)
def test_get_tag_for_group_evaluation_and_custom_metrics(name, tag):
    assert tensorboard_tags.get_tag(name).decode() == tag
