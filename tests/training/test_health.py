import logging
import types

import numpy as np
import pytest
import tensorflow as tf

import tfa_ppo
from tfa_ppo._storage import state_file
from tfa_ppo.training.engine import health_checks

NOISE = np.random.default_rng(0).normal(size=40)
HEALTHY_METRICS = {
    "episode_return": np.linspace(20, 500, 40) + 10 * NOISE,
    "episode_length": 100,
    "approx_kl": 0.01,
    "entropy": 0.5,
    "explained_variance": 0.9,
    "rewarded_fraction": 1.0,
}
DECREASING_RETURNS = np.r_[20, 12, np.full(38, 9.0)]
CONSTANT_RETURNS = 500 + NOISE


def collect_warnings(caplog, columns, continuous=False, groups=("policy",), **settings):
    """Returns a HealthMonitor's warnings for 40 records, with a save and restore halfway."""
    spec = tf.TensorSpec([], tf.float32 if continuous else tf.int32)
    trainer = types.SimpleNamespace(
        config=tfa_ppo.PPOConfig(**{"total_steps": 40, **settings}),
        agents=dict.fromkeys(groups, types.SimpleNamespace(action_spec=spec)),
    )
    monitor = health_checks.HealthMonitor()
    for step in range(40):
        row = {name: np.broadcast_to(values, 40).tolist()[step] for name, values in columns.items()}
        monitor.on_iteration(trainer, {"step": step + 1, **row})
        if step == 20:
            state, monitor = monitor.get_state(), health_checks.HealthMonitor()
            state_file.check_serializable(state)
            monitor.set_state(state)
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("changes", "options", "expected_message"),
    [
        ({"approx_kl": 3.0}, {}, "At step 2, the KL is exploding"),
        ({"approx_kl": None}, {}, "--target_kl"),
        (
            {"entropy": 1e-4, "episode_return": DECREASING_RETURNS},
            {},
            "entropy has collapsed (0.0001 nats)",
        ),
        (
            {"entropy": 1e-4, "episode_return": np.r_[[20] * 3, [400] * 15, [60] * 22]},
            {},
            "Raise --entropy_coef",
        ),
        (
            {"action_std": np.r_[0.5, [0.01] * 39], "episode_return": DECREASING_RETURNS},
            {"continuous": True},
            "action_std 0.01, from 0.5",
        ),
        ({"rewarded_fraction": 0.0, "episode_return": None}, {}, "At step 20, no step has had a"),
        ({"episode_return": -200.0}, {"total_steps": 120}, "At step 30, the return has never been"),
        ({"explained_variance": 0.02 * NOISE}, {}, "critic explains nothing"),
        ({"explained_variance": -1}, {"normalize_rewards": False}, "Turn --normalize_rewards on"),
        ({"explained_variance": -1, "approx_kl": 3.0}, {}, "the KL is exploding"),
    ],
)
def test_problem_is_reported_once_across_resume(caplog, changes, options, expected_message):
    (warning,) = collect_warnings(caplog, HEALTHY_METRICS | changes, **options)
    assert expected_message in warning


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        pytest.param({"approx_kl": np.r_[[0.3] * 20, 50, [0.3] * 19]}, {}, id="one spike"),
        pytest.param({"entropy": 0.0}, {}, id="solved and certain"),
        pytest.param(
            {"entropy": -3.0, "episode_return": DECREASING_RETURNS}, {"continuous": True}, id="nats"
        ),
        pytest.param({"explained_variance": np.r_[[0.8] * 10, [-2] * 30]}, {}, id="nothing left"),
        pytest.param({"explained_variance": 0.0, "episode_length": 1}, {}, id="a noisy bandit"),
        pytest.param({"rewarded_fraction": np.r_[[0] * 19, 0.001, [0] * 20]}, {}, id="sparse"),
        pytest.param(
            {"episode_return": 1e-16 * NOISE, "entropy": 0.0, "explained_variance": 0.0},
            {},
            id="zero-sum",
        ),
        pytest.param({"episode_return": 500.0}, {"init_from": "run"}, id="perfect from the start"),
        pytest.param(
            {"episode_return": CONSTANT_RETURNS, "entropy": 0.0, "explained_variance": 0.0},
            {"pretrain_from": "logs"},
            id="cloned",
        ),
    ],
)
def test_healthy_run_logs_no_warning(caplog, changes, options):
    assert collect_warnings(caplog, HEALTHY_METRICS | changes, **options) == []


def test_each_group_is_checked_against_its_own_metrics(caplog):
    columns = {
        f"{group}/{name}": values for group in "ab" for name, values in HEALTHY_METRICS.items()
    }
    (warning,) = collect_warnings(caplog, columns | {"b/approx_kl": 9.0}, groups=("a", "b", "idle"))
    assert "in group b, the KL" in warning


def test_return_that_falls_under_constraint_is_not_reported(caplog):
    columns = HEALTHY_METRICS | {"entropy": 1e-4, "episode_return": DECREASING_RETURNS}
    assert not collect_warnings(caplog, columns, constraints="info/sum/cost<=1")
