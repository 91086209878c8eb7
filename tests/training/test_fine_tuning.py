"""Tests the critic warm-up that precedes fine-tuning."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from tests.training.production_env import PRICES, ProductionEnv
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.warm_start import fine_tuning
from tfa_ppo.trajectories import time_step as ts


@pytest.mark.parametrize(
    "settings",
    [
        {"constraints": "info/sum/cost<=-3"},
        {"shared_trunk": True, "desired_kl": 0, "optimizer": "adamw(weight_decay=0.1)"},
    ],
)
def test_warmup_trains_critic_and_leaves_policy_unchanged(settings):
    config = PPOConfig(
        env=ProductionEnv,
        critic_warmup_steps=30,
        num_envs=2,
        rollout_steps=10,
        hidden_sizes=(8,),
        jit_compile="off",
        **settings,
    )
    with contextlib.closing(trainer_factory.create_trainer(config)) as trainer:
        policy, steps = trainer.agents["policy"].collect_policy, ts.restart(PRICES, 2)

        def get_outputs():
            distribution = policy.distribution(tf.nest.map_structure(tf.constant, steps)).action
            return np.array([distribution.mean(), distribution.stddev()]), policy.value(steps)

        initial_parameters, initial_values = get_outputs()
        rows = [trainer.train_one_step() for _ in range(2)]
        assert not trainer.agents["policy"]._is_actor_frozen  # A `Run` may train it directly.
        parameters, values = get_outputs()
        np.testing.assert_equal(parameters, initial_parameters)
        assert np.all(values != initial_values)
        assert not any(v for row in rows for name, v in row.items() if "multiplier" in name)

        assert trainer.train_one_step()["approx_kl"] > 1e-7
        assert np.all(get_outputs()[0] != initial_parameters)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0),
        ({"pretrain_from": "logs"}, 10 * 512),
        ({"init_from": "run", "workers": 2, "total_steps": 25_000}, 2 * 1024),
        ({"init_from": "run", "total_steps": 5000}, 0),
        ({"init_from": "run", "critic_warmup_steps": 0}, 0),
    ],
)
def test_default_warmup_follows_warm_start_and_run_length(settings, expected):
    config = PPOConfig(num_envs=4, rollout_steps=128, **settings)
    assert fine_tuning.get_warmup_steps(config) == expected
