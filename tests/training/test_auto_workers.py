"""Tests `env_workers=auto`. A fake clock sets the step time."""

import types

import gymnasium
import numpy as np
import pytest

from tests.multi_agent.fake_envs import Nim
from tfa_ppo._env_runtime import env_checker
from tfa_ppo.errors import UserError
from tfa_ppo.training.components import auto_workers
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.runtime import global_random, process


class Dice(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        return self.env.step(np.random.randint(2))


@pytest.fixture(autouse=True)
def _mock_cores_and_clock(monkeypatch):
    timestamps = iter(np.arange(10_000) / 1000)
    monkeypatch.setattr(process, "get_core_count", lambda: 4)
    monkeypatch.setattr(
        env_checker, "time", types.SimpleNamespace(perf_counter=timestamps.__next__)
    )


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ({}, 100_000, 4),
        ({}, 1000, 0),
        ({"env": Nim}, 100_000, 4),
        ({"num_envs": 3}, 100_000, 3),
        ({"threads": 2}, 100_000, 2),
        ({"workers": 4}, 100_000, 0),
        ({"env": lambda: gymnasium.make_vec("CartPole-v1", 2, "sync")}, 100_000, 0),
        ({"env_backend": "graph"}, 100_000, 0),
    ],
)
def test_auto_uses_workers_when_speedup_exceeds_startup_cost(settings, steps, expected):
    config = PPOConfig(**{"env": "CartPole-v1", **settings}, env_workers="auto")
    assert auto_workers.resolve_env_workers(config, steps).env_workers == expected


class ImageObservationEnv(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.observation_space = gymnasium.spaces.Box(0, 255, (40, 40, 3), np.uint8)

    def observation(self, observation):
        return np.zeros((40, 40, 3), np.uint8)


@pytest.mark.parametrize(
    ("settings", "expects_workers"),
    [
        ({}, True),
        ({"frame_stack": 4}, False),
        ({"env": ImageObservationEnv}, False),
        ({"env": Nim}, True),
    ],
)
def test_auto_uses_no_workers_for_fast_steps_with_per_step_ipc(
    settings, expects_workers, monkeypatch
):
    config = PPOConfig(**{"env": "CartPole-v1", **settings}, env_workers="auto")
    assert auto_workers.resolve_env_workers(config, 10**7).env_workers == 4
    timestamps = iter(np.arange(10_000) * 50e-6)
    monkeypatch.setattr(env_checker.time, "perf_counter", timestamps.__next__)
    assert auto_workers.resolve_env_workers(config, 10**7).env_workers == 4 * expects_workers


def test_auto_uses_no_workers_when_env_uses_global_rng(caplog):
    before = repr(global_random.get_state())
    assert (
        auto_workers.resolve_env_workers(PPOConfig(env=Dice, env_workers="auto"), 10**6).env_workers
        == 0
    )
    assert "Dice draws from `random` or `np.random`" in caplog.text
    assert repr(global_random.get_state()) == before


def test_env_workers_rejects_unknown_string():
    with pytest.raises(UserError, match=r"'many' for env_workers.*or auto"):
        PPOConfig(env_workers="many")
