"""The files of earlier releases load completely."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import tfa_ppo
from tests.release import store
from tests.release.stored_files import (
    RELEASES,
    approx_after_training,
    enter_release_copy,
    read_expected_values,
)
from tfa_ppo.policies import policy_loader
from tfa_ppo.trajectories import time_step
from tfa_ppo.utils import common


@pytest.fixture(params=RELEASES)
def expected(request, tmp_path, monkeypatch):
    return enter_release_copy(request.param, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("release", "name"),
    [
        (release, name)
        for release in RELEASES
        for name in store.RUNS
        if name in read_expected_values(release)
    ],
)
def test_run_loads_and_resumes_from_its_flagfile(release, name, tmp_path, monkeypatch):
    expected = enter_release_copy(release, tmp_path, monkeypatch)
    run = tfa_ppo.load_run(name)
    assert run.step == expected[name]["step"]
    assert store.compute_distribution_parameters(run.agents["policy"]) == pytest.approx(
        expected[name]["answers"], rel=1e-4, abs=1e-6
    )

    initial_history = run.history()
    resumed = store.extend_run(name)
    # These values depend on the optimizer, the random streams and the unfinished episodes.
    # Release 1.0.0 sampled an opponent at each episode's start, so its self-play games differ.
    if (release, name) != ("1.0.0", "self_play"):
        assert store.compute_distribution_parameters(
            resumed.agents["policy"]
        ) == approx_after_training(expected[name]["later"])
    assert resumed.step >= 192 and resumed.history()[: len(initial_history)] == initial_history
    assert resumed.config == dataclasses.replace(run.config, total_steps=192)
    for key in ("observation_spec", "action_spec"):
        expected_spec = run.description["groups"]["policy"][key]
        assert resumed.description["groups"]["policy"][key] == expected_spec


def test_best_policy_and_saved_model_load(expected):
    best = tfa_ppo.load_run("recurrent", "best")
    assert store.compute_distribution_parameters(best.agents["policy"]) == pytest.approx(
        expected["best"], abs=1e-6
    )
    saved = policy_loader.load("recurrent/saved_model")
    step = time_step.restart(np.ones((2, 3), np.float32), 2)
    action = saved.action(step, saved.get_initial_state(2)).action
    assert action.ravel() == pytest.approx(expected["recurrent"]["answers"][:2], abs=1e-6)


@pytest.mark.parametrize("name", ["py", "tf"])
def test_buffer_restores_from_file_and_tensorflow_checkpoint(expected, name):
    from_file, from_checkpoint = store.create_buffers()[name], store.create_buffers()[name]
    from_file.restore(f"{name}.buffer")
    tf.train.Checkpoint(buffer=from_checkpoint).read(f"{name}_checkpoint/buffer").assert_consumed()
    for buffer in (from_file, from_checkpoint):
        for field, rows in buffer.gather_all().items():
            np.testing.assert_array_equal(rows, store.ROWS[field][:, 2:])


def test_stepwise_agent_loads_with_stored_transitions(expected):
    agent = store.create_stepwise_agent(seed=2)
    agent.load("stepwise.agent")
    action = agent.select_action(np.ones(3), greedy=True)
    assert action == pytest.approx(expected["stepwise"], abs=1e-6)
    assert agent.update()["gradient_steps"] > 0
    assert agent.select_action(np.ones(3), greedy=True) == approx_after_training(
        expected["stepwise_later"]
    )


def test_ported_agent_resumes_from_tensorflow_checkpoint(expected):
    agent = store.create_ported_agent(seed=2)
    common.Checkpointer("ported_checkpoint", agent=agent).initialize_or_restore().assert_consumed()
    store.train_ported_agent(agent)
    assert store.compute_distribution_parameters(agent) == approx_after_training(
        expected["ported_later"]
    )
    assert int(agent.train_step_counter) == 4
