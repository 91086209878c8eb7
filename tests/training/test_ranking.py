"""Tests the intervals of `info` metrics, and ranking by feasibility."""

import json

import gymnasium
import numpy as np
import pytest
from scipy import stats

import tfa_ppo
from tests.multi_agent.fake_envs import Shifts
from tests.training import evaluation_fakes, fakes
from tests.training.evaluation_fakes import QUICK, Walk
from tfa_ppo._rollout.stop_conditions import plan_episode_seeds
from tfa_ppo.cli import evaluate as evaluate_command
from tfa_ppo.cli.main import main
from tfa_ppo.errors import UserError
from tfa_ppo.training import ranking
from tfa_ppo.training.commands import scores
from tfa_ppo.training.config.constraints import parse_constraints
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.evaluation import evaluator, metric_statistics
from tfa_ppo.training.ranking import Score

FAKES_MODULE = "tests.training.evaluation_fakes"
RAN_SUM = "info/sum/legs/left/ran"


def compute_half_width(values):
    return stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)


def create_result(mean_return, cost, constraints="info/cost<=10", **labels):
    result = {"mean_return": mean_return, "ci95": 0.0, "episodes": 2, **labels}
    result |= metric_statistics.summarize_info([{"cost": [cost, 1]}] * 2, [1, 1], ())
    return metric_statistics.add_feasibility(result, parse_constraints(constraints))


def test_scores_order_feasible_by_return_then_infeasible_by_violation():
    expected = [Score(5), Score(-5), Score(9, 0.1), Score(8, 0.1), Score(100, 0.2)]
    assert sorted(expected) == expected[::-1]


def test_total_violation_is_relative_and_ignores_slack_and_rounding():
    constraints = parse_constraints("info/a>=0.5,info/b<=-200,info/c<=0,info/d<=0.3,info/e<=9")
    means = {"info/a": 0.4, "info/b": -100, "info/c": 3, "info/d": 0.1 + 0.2, "info/e": 0}
    assert ranking.compute_total_violation(constraints, means) == pytest.approx(0.2 + 0.5 + 3)
    assert ranking.compute_total_violation(constraints[3:], means) == 0


def test_episode_values_and_intervals_match_reference_episodes():
    result = tfa_ppo.evaluate(
        evaluation_fakes.run, 7, seed=3, env=Walk, num_envs=3, constraints=[f"{RAN_SUM}<=2"]
    )
    episodes = evaluation_fakes.run_reference_episodes(
        evaluation_fakes.run, plan_episode_seeds(7, 1, 3)[0]
    )
    starts, lengths = zip(*((infos[0]["start"], len(infos)) for _, infos in episodes), strict=True)
    assert result["lengths"] == result["episode_info"][RAN_SUM] == list(lengths)
    assert result["episode_info"]["info/final/start"] == list(starts)
    assert result["info_ci95"]["info/final/start"] == pytest.approx(
        compute_half_width(starts), rel=1e-4
    )
    assert result["violation"] == pytest.approx(np.mean(lengths) / 2 - 1) and not result["feasible"]
    assert result["constraints"][0]["ci95"] == pytest.approx(compute_half_width(lengths), rel=1e-4)


def test_interval_of_step_mean_has_nominal_coverage():
    # Episodes of 1 step report about 10 and those of 9 steps about 0, so the mean over steps is 1.
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        counts = rng.choice([1, 9], 100)
        sums = counts * (10 * (counts == 1) + rng.normal(size=100))
        totals = [{"x": [total, count]} for total, count in zip(sums, counts, strict=True)]
        result = metric_statistics.summarize_info(totals, [1] * 100, ())
        covered.append(abs(result["info/x"] - 1) <= result["info_ci95"]["info/x"])
    assert np.mean(covered) == pytest.approx(0.95, abs=0.035)


def test_episodes_without_metric_are_excluded_from_mean_but_not_from_sum():
    totals = [{"x": [1.0, 1], "y": [1.0, 1]}, {}, {"x": [2.0, 1]}, {"x": [6.0, 1]}]
    result = metric_statistics.summarize_info(totals, [1] * 4, parse_constraints("info/sum/x<=1"))
    assert result["episode_info"]["info/x"] == [1, None, 2, 6]
    assert (result["info/x"], result["info/sum/x"]) == (3, 2.25)
    assert result["info_ci95"]["info/x"] == pytest.approx(compute_half_width([1, 2, 6]), rel=1e-4)
    assert result["info_ci95"]["info/y"] is None


def test_vector_environment_reports_info_by_episode():
    class CountingWalk(Walk):
        def reset(self, *, seed=None, options=None):
            self._toll += 1
            self.start = self.position = self._toll
            return np.float32([self.position]), {}

    class CustomVectorEnv(gymnasium.vector.SyncVectorEnv):  # A subclass is not split into envs.
        def __init__(self):
            super().__init__([lambda: CountingWalk(-1.0), lambda: CountingWalk(2.0)])

    result = tfa_ppo.evaluate(evaluation_fakes.walk, 3, env=CustomVectorEnv)
    assert result["episode_info"]["info/final/start"] == [0, 3, 1]


def test_multi_agent_sum_is_averaged_over_agents():
    class CostlyShifts(Shifts):
        def step(self, actions):
            *outputs, _ = super().step(actions)
            return *outputs, {agent: {"cost": 1.0} for agent in actions}

    result = tfa_ppo.evaluate("random", 3, env=CostlyShifts, constraints=["info/sum/cost<=4"])
    # One agent acts for 2 steps, and the other for 5.
    assert result["episode_info"]["info/sum/cost"] == [3.5] * 3 and result["feasible"]


def test_unreported_metric_is_an_error_and_unreported_sum_a_warning(caplog):
    with pytest.raises(UserError, match=r"Did you mean info/final/start\?"):
        tfa_ppo.evaluate("random", 1, env=Walk, constraints=["info/final/strat>=1"])
    assert tfa_ppo.evaluate("random", 1, env=Walk, constraints=["info/sum/strat<=1"])["feasible"]
    assert "info/sum/strat is 0. Did you mean start?" in caplog.text


def test_compare_ranks_feasible_policy_above_higher_return():
    policies = [evaluation_fakes.walk, evaluation_fakes.run, "random"]
    comparison = tfa_ppo.compare(policies, 20, env=Walk, constraints=[f"{RAN_SUM}<=0.5"])
    walk, run, _ = comparison.rows
    assert [row["rank"] for row in comparison.rows] == [1, 3, 2]
    assert run["difference"] > run["difference_ci95"] and run["verdict"] == "worse"
    lengths = run["results"][0]["lengths"]
    assert run["info_difference"][RAN_SUM] == pytest.approx(np.mean(lengths))
    assert run["info_difference_ci95"][RAN_SUM] == pytest.approx(
        compute_half_width(lengths), rel=1e-4
    )
    assert run["info_difference_ci95"]["info/final/start"] == 0
    assert walk["feasible"] and "No policy is feasible" not in str(comparison)
    comparison = tfa_ppo.compare(policies[:2], 20, env=Walk, constraints=["mean_length<=1"])
    assert comparison.rows[1]["verdict"] == "better" and "No policy is feasible" in str(comparison)


def test_commands_use_stored_constraints_unless_overridden(tmp_path, capsys):
    config = tfa_ppo.PPOConfig(
        env=f"{FAKES_MODULE}:Walk",
        root_dir=tmp_path,
        total_steps=0,
        constraints="info/final/start>=5",
        **QUICK,
    )
    tfa_ppo.train(config, verbose=False)

    def run_command(*arguments):
        assert main([*arguments, str(tmp_path), "--episodes=2"]) == 0
        return capsys.readouterr().out

    assert "info/final/start>=5 is violated" in run_command("evaluate")
    assert "<=5 is satisfied" in run_command("evaluate", "--constraints=info/final/start<=5")
    assert "feasible" not in json.loads(run_command("evaluate", "--constraints=", "--json"))
    rows = json.loads(run_command("compare", "--json", "random"))["rows"]
    assert [row["feasible"] for row in rows] == [False, False]


def test_seed_summary_ranks_seeds_and_has_intervals_over_seeds():
    def summarize(costs):
        labels = {"greedy": True, "step": 0}
        return scores.aggregate_seed_results(
            [create_result(cost, cost, train_seed=n, **labels) for n, cost in enumerate(costs)]
        )

    summary = summarize([20, 1, 11, 4])
    assert summary["ranked_seeds"] == [3, 1, 2, 0] and summary["feasible"]
    assert summary["info_ci95"]["info/cost"] == pytest.approx(
        compute_half_width([20, 1, 11, 4]), rel=1e-4
    )
    assert "Feasible seeds: 2 of 4" in evaluate_command.format_result(summary)
    assert "No seed is feasible" in evaluate_command.format_result(summarize([12, 11]))


@pytest.fixture
def train_on_outcomes(monkeypatch, tmp_path):
    """Returns a function that trains a fake whose iterations have given returns and costs."""
    fakes.install(monkeypatch)

    def train(outcomes, callback=None, **settings):
        class Trainer(fakes.FakeTrainer):
            def train_one_step(self):
                super().train_one_step()
                mean_return, cost = outcomes[self.step // 10 - 1]
                return {"episode_return": mean_return, "episodes": 50, "info/cost": cost}

        def evaluate(config, description, agents, **_):
            return create_result(*outcomes[agents["policy"].updates - 1])

        monkeypatch.setattr(trainer_factory, "create_trainer", Trainer)
        monkeypatch.setattr(evaluator, "evaluate", evaluate)
        config = tfa_ppo.PPOConfig(
            env="Fake",
            root_dir=tmp_path,
            total_steps=10 * len(outcomes),
            constraints="info/cost<=10",
            **{"eval_every": 10, **settings},
        )
        return tfa_ppo.train(config, callback, verbose=False)

    return train


def test_best_checkpoint_is_feasible_with_highest_return(train_on_outcomes, caplog):
    run = train_on_outcomes([(9, 30), (1, 10), (2, 5), (8, 11), (0, 0)])
    assert tfa_ppo.load_run(run.root_dir, "best").step == 30 and not caplog.text


def test_best_checkpoint_without_feasible_policy_warns(train_on_outcomes, caplog):
    run = train_on_outcomes([(9, 30), (1, 12), (5, 15)])
    assert "No evaluated policy satisfies --constraints=info/cost<=10" in caplog.text
    caplog.clear()
    assert tfa_ppo.load_run(run.root_dir, "best").step == 20 and "is feasible" in caplog.text


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize(
    ("settings", "expected_step"),
    [
        ({"stop_at_return": 3}, 50),
        ({"stop_at_return": 3, "eval_every": 0}, 60),  # The mean of the last two iterations.
        ({"stop_patience": 2}, 70),
    ],
)
def test_stop_conditions_require_feasibility(
    train_on_outcomes, settings, expected_step, is_interrupted
):
    outcomes = [(9, 40), (8, 30), (9, 35), (4, 19), (3, 2), (3, 2), (9, 11), (1, 1)]
    if is_interrupted:
        train_on_outcomes(outcomes, lambda row: row["step"] < 40, **settings)
    assert train_on_outcomes(outcomes, **settings).step == expected_step


def test_stop_patience_ignores_evaluations_during_critic_warmup(train_on_outcomes):
    assert train_on_outcomes([(1, 1)] * 8, stop_patience=2, critic_warmup_steps=40).step == 60


def test_pruner_keeps_feasible_trial_with_lower_return():
    optuna = pytest.importorskip("optuna")
    from tfa_ppo.training.tuning import pruning

    study = optuna.create_study(direction="maximize", pruner=pruning.MedianScorePruner(0))

    def start_trial(score):
        trial = study.ask()
        pruning.report_score(trial, score, step=1)
        return trial

    for score in (Score(1), Score(5, 0.2), Score(6, 0.4)):
        study.tell(start_trial(score), score.mean_return)
    assert not start_trial(Score(0)).should_prune()
    assert not start_trial(Score(0, 0.1)).should_prune()
    assert start_trial(Score(100, 0.3)).should_prune()
