"""Tests `compare`, with SciPy and simulated experiments as oracles for its intervals."""

import functools
import json
import types

import numpy as np
import pytest

import tfa_ppo
from tests.training import evaluation_fakes
from tests.training.evaluation_fakes import QUICK, Walk
from tfa_ppo.cli.main import main
from tfa_ppo.errors import UserError
from tfa_ppo.training import comparison
from tfa_ppo.training.evaluation.metric_statistics import compute_paired_difference
from tfa_ppo.training.restore import Run

FAKES_MODULE = "tests.training.evaluation_fakes"


def approximate_half_width(test):
    low, high = test.confidence_interval(0.95)
    return pytest.approx((high - low) / 2, rel=1e-3)


@pytest.mark.parametrize("size", [2, 3, 10, 500])
def test_intervals_match_paired_t_for_single_runs_and_welch_for_seeds(size):
    stats = pytest.importorskip("scipy.stats")
    rng = np.random.default_rng(size)
    episode_noise = rng.normal(0, 50, size)
    first_returns, second_returns = (
        episode_noise + rng.normal(1, 1, size),
        episode_noise + rng.normal(0, 2, size),
    )
    assert compute_paired_difference(first_returns[None], second_returns[None]) == (
        pytest.approx(np.mean(first_returns - second_returns)),
        approximate_half_width(stats.ttest_rel(first_returns, second_returns)),
    )
    first_seed_means, second_seed_means = rng.normal(0, 1, size), rng.normal(0, 3, 4)
    margin = compute_paired_difference(
        first_seed_means[:, None] + episode_noise, second_seed_means[:, None] + episode_noise
    )[1]
    assert margin == approximate_half_width(
        stats.ttest_ind(first_seed_means, second_seed_means, equal_var=False)
    )


@pytest.mark.parametrize(
    ("seeds", "episodes", "noise"), [(1, 1, 1), (3, 0, 1), (0, 3, 1), (0, 0, 1)]
)
def test_interval_covers_true_difference_for_each_variance_source(seeds, episodes, noise):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        shared_noise = rng.normal(0, 20, 30)
        policy_returns = [
            shared_noise + rng.normal(0, seeds, (n, 1)) + rng.normal(0, episodes, 30)
            + rng.normal(0, noise, (n, 30))
            for n in (5, 4)
        ]  # fmt: skip
        difference, margin = compute_paired_difference(policy_returns[0] + 2, policy_returns[1])
        covered.append(abs(difference - 2) <= margin)
    assert np.mean(covered) >= 0.925  # Two standard errors under 95%.


def test_compare_uses_first_policy_as_baseline():
    result = tfa_ppo.compare(
        [evaluation_fakes.walk, evaluation_fakes.run, evaluation_fakes.walk], 30, env=Walk
    )
    assert [(row["name"], row["verdict"]) for row in result.rows] == [
        ("walk #1", "baseline"),
        ("run", "better"),
        ("walk #3", "same"),
    ]
    walk, run, _ = result.rows
    assert run["difference"] == pytest.approx(run["mean_return"] - walk["mean_return"])
    assert run["difference_ci95"] < walk["ci95"]  # Pairing cancels initial-state variance.
    by_name = tfa_ppo.compare(
        {"new": evaluation_fakes.run, "old": evaluation_fakes.walk}, 30, env=Walk
    )
    assert by_name.rows[1]["verdict"] == "worse" and "old" in str(by_name)
    single = tfa_ppo.compare([evaluation_fakes.walk, evaluation_fakes.run], 1, env=Walk)
    assert single.rows[1]["verdict"] == "unclear" and "+/-" not in str(single)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("compare")
    for directory, settings in {
        "seeds/seed_0": {},
        "seeds/seed_1": {"seed": 1},
        "other": {"frame_stack": 2, "num_envs": 3, "env_kwargs": {"toll": 1.0}},
    }.items():
        settings = {"env": f"{FAKES_MODULE}:Walk", "total_steps": 0, **QUICK, **settings}
        tfa_ppo.train(tfa_ppo.PPOConfig(root_dir=root / directory, **settings), verbose=False)
    return root


@pytest.mark.slow
def test_compare_command_accepts_scripted_policies_runs_and_seeds(
    runs_directory, monkeypatch, capsys
):
    monkeypatch.chdir(runs_directory)
    command = ["compare", f"{FAKES_MODULE}:walk", "seeds", "other", "--episodes=6"]
    assert main(command) == 2
    assert "different tasks, with eval_env_kwargs {} and" in capsys.readouterr().err
    command.append('--eval_env_kwargs={"toll": 0.0}')
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert len({round(row["info/final/start"], 9) for row in result["rows"]}) == 1
    assert result["flags"] == {
        "seed": {"seeds": "0 1", "other": "0"},
        "env_kwargs": {"seeds": "{}", "other": '{"toll": 1.0}'},
        "frame_stack": {"seeds": "1", "other": "2"},
        "num_envs": {"seeds": "2", "other": "3"},
    }
    assert result["rows"][1]["results"] == tfa_ppo.evaluate("seeds", 6)["seeds"]
    assert main(command) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[2][:3] == ["seeds", "(2", "seeds)"] and ["--frame_stack", "1", "2"] in lines


def test_compare_rejects_invalid_arguments(runs_directory):
    run = tfa_ppo.load_run(runs_directory / "other")
    for policies, settings, message in [
        ([run], {}, "two or more"),
        ("ab", {}, "two or more"),
        ([run, runs_directory / "nothing"], {}, "not a run directory"),
        ([run, "random"], {"checkpoint": "best"}, "requires a directory"),
        ([run, "random"], {"centralized_critic": True}, "applies only to scripted policies"),
    ]:
        with pytest.raises(UserError, match=message):
            tfa_ppo.compare(policies, **settings)


@pytest.mark.parametrize("setting", ["env", "env_kwargs"])
def test_compare_rejects_tasks_that_differ_in_python_object(setting):
    def create_run(size):
        settings = {"env": functools.partial(Walk, size=size)}
        if setting == "env_kwargs":
            settings = {"env": Walk, "env_kwargs": {"level": types.SimpleNamespace(size=size)}}
        return Run(config=tfa_ppo.PPOConfig(**settings), step=0, metrics={}, description={})

    assert len(comparison.load_comparable_policies([create_run(3), create_run(3)], "last", {})) == 2
    with pytest.raises(UserError, match=r"different tasks.*= 3 and .*= 4"):
        comparison.load_comparable_policies([create_run(3), create_run(4)], "last", {})
