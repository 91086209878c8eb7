"""Tests `tune` with forked fake trainers whose return is a known function of the config."""

import dataclasses
import errno
import functools
import json
import math
import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import tfa_ppo
from tests.training import fakes
from tfa_ppo._multiprocessing import worker_process
from tfa_ppo._storage import state_file
from tfa_ppo.cli import main
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.specs import _serialization, array_spec
from tfa_ppo.training.components import defaults
from tfa_ppo.training.config.constraints import parse_constraints
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.evaluation import evaluator, metric_statistics
from tfa_ppo.training.multi_run import scheduler
from tfa_ppo.training.run_directory import metadata as run_metadata
from tfa_ppo.training.runtime import process

pytest.importorskip("optuna")
pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
TUNE = ["tune", "--env=Fake", "--total_steps=100", "--root_dir=search"]
CONFIG = tfa_ppo.PPOConfig(env="Fake", total_steps=100, root_dir="search")
EPOCHS = {"epochs": [1, 2, 3, 20]}


def compute_score(config):
    """Returns a score that increases with gamma and epochs, with an outlier at epochs=3, seed=0."""
    outlier_bonus = 100 * (config.epochs == 3 and config.seed == 0)
    return (
        -math.log10(1 - config.gamma) + config.epochs / 100 * (1 + config.seed / 10) + outlier_bonus
    )


def evaluate(config, *_, episodes, **__):
    return {"mean_return": compute_score(config), "returns": [compute_score(config)] * episodes}


class Trainer(fakes.FakeTrainer):
    def __init__(self, config, owns_process=False):
        if config.env == "Missing":
            raise UserError("No such environment.")
        dtype = np.float32 if config.env == "Continuous" else np.int32
        self.spec = array_spec.BoundedArraySpec((), dtype, 0, 1)
        super().__init__(defaults.resolve(config, self.spec, self.spec))

    def train_one_step(self):
        self.before_step()
        return super().train_one_step()

    def before_step(self):
        pass

    def describe(self):
        group = {"settings": {}, "action_spec": _serialization.to_json(self.spec)}
        return {"kind": "single", "groups": {"policy": group}}


@pytest.fixture(autouse=True)
def _install_fakes(monkeypatch, tmp_path):
    fakes.install(monkeypatch)
    monkeypatch.setattr(trainer_factory, "create_trainer", Trainer)
    monkeypatch.setattr(evaluator, "evaluate", evaluate)
    monkeypatch.chdir(tmp_path)
    context = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)
    monkeypatch.setattr(worker_process, "_CLOSE_TIMEOUT_SECONDS", 0.0)
    monkeypatch.setattr(process, "limit_threads", lambda threads: None)
    monkeypatch.setattr(process, "get_core_count", lambda: 2)


def tune(trials, space=EPOCHS, config=CONFIG, **options):
    return tfa_ppo.tune(config, trials, space, **{"confirm_seeds": 0, "verbose": False, **options})


def read_flags(directory):
    return run_metadata.read(directory)["flags"]


@pytest.mark.slow
def test_default_search_starts_at_defaults_prunes_and_optimizes_gamma():
    result = tune(16, None, dataclasses.replace(CONFIG, env="Continuous"), parallel=1)
    assert result.trials[0] == {
        **{"number": 0, "state": "complete", "settings": {}, "error": None},
        "return": pytest.approx(2.1),
        "violation": 0,
    }
    assert result.study.trials[0].params["1-gamma"] == 0.01
    horizons = [
        -math.log10(1 - float(trial_record["settings"]["gamma"]))
        for trial_record in result.trials[1:6]
    ]
    assert sorted((horizon - 1) // 0.6 for horizon in horizons) == [0, 1, 2, 3, 4]
    assert result.best.gamma > 0.999 and result.best.root_dir is None
    assert {"log_std_init", "entropy_coef"} & set(result.trials[1]["settings"]) == {"log_std_init"}
    scores = []
    for trial in result.trials:
        directory = f"search/trials/trial_{trial['number']}"
        assert read_flags(directory).items() >= trial["settings"].items()
        score = compute_score(tfa_ppo.PPOConfig.from_dict(read_flags(directory)))
        below_median = len(scores) >= 3 and score < np.median(scores)
        assert trial["state"] == ("pruned" if below_median else "complete")
        assert fakes.read_untimed_metrics(directory)[-1]["step"] == (40 if below_median else 100)
        scores += [] if below_median else [score]
    assert 3 < len(scores) < 16


def test_confirmation_rejects_outlier_trial_and_flagfile_reproduces_best(capsys):
    command = [
        *TUNE,
        f"--space={json.dumps(EPOCHS)}",
        "--noprune",
        "--confirm_top=2",
        "--gamma=0.9",
    ]
    assert main.main(command) == 0
    out, err = capsys.readouterr()
    assert "Trials: 5 complete." in out and "Every choice in the space has had its trial" in err
    assert "it beats the defaults" in out
    assert Path("search/best.flags").read_text().split() == [
        *("--env=Fake", "--total_steps=100", "--epochs=20", "--gamma=0.9")
    ]
    files = fakes.read_contents("search/confirm")
    result = tune(20, config=dataclasses.replace(CONFIG, gamma=0.9), confirm_top=2, confirm_seeds=3)
    assert fakes.read_contents("search/confirm") == files and str(result) in out
    best, baseline, outlier = result.finalists
    assert (baseline["name"], outlier["settings"]) == ("defaults", {"epochs": "3"})
    assert outlier["trial_return"] > best["trial_return"]
    np.testing.assert_allclose(np.mean(best["returns"], 1), [1.22, 1.24, 1.26])
    welch = stats.ttest_ind([1.22, 1.24, 1.26], [1.11, 1.12, 1.13], equal_var=False)
    margin = welch.confidence_interval().high - 0.12
    np.testing.assert_allclose([best["difference"], best["difference_ci95"]], [0.12, margin], 1e-3)
    assert main.main(["train", "--flagfile=search/best.flags", "--root_dir=again", "--seed=2"]) == 0
    assert fakes.read_untimed_metrics("again") == fakes.read_untimed_metrics(
        f"search/confirm/{best['name']}/seed_2"
    )


def evaluate_with_cost(config, *_, episodes, **__):
    """The return and the cost are `epochs`, but epochs=3 has that cost only with seed 0."""
    cost = 30 if config.epochs == 3 and config.seed else config.epochs
    result = {"mean_return": config.epochs, "returns": [config.epochs] * episodes}
    result |= {"info/cost": cost, "episode_info": {"info/cost": [cost] * episodes}}
    return metric_statistics.add_feasibility(result, parse_constraints(config.constraints))


def test_search_ranks_trials_and_confirmations_by_feasibility(monkeypatch):
    monkeypatch.setattr(evaluator, "evaluate", evaluate_with_cost)
    config = dataclasses.replace(CONFIG, constraints="info/cost<=3", epochs=10)
    found = tune(5, config=config, prune=False)
    assert [row["settings"]["epochs"] for row in found.finalists] == ["3", "2", "1", "10"]
    assert found.study.best_trial.value == 3 and "the defaults are not" in str(found)
    found = tune(5, config=config, confirm_seeds=1, confirm_top=2)
    assert [row["settings"]["epochs"] for row in found.finalists] == ["2", "10", "3"]
    assert [row["violation"] for row in found.finalists] == pytest.approx([0, 7 / 3, 9])
    assert found.best.epochs == 2 and found.best.constraints == ("info/cost<=3",)


def test_search_reports_that_no_finalist_is_feasible(monkeypatch):
    monkeypatch.setattr(evaluator, "evaluate", evaluate_with_cost)
    config = dataclasses.replace(CONFIG, constraints="info/cost<=0", epochs=10)
    found = tune(2, {"epochs": [2]}, config)
    assert found.best.epochs == 2 and "No finalist satisfies info/cost<=0" in str(found)


def test_defaults_are_best_when_no_trial_scores_higher():
    result = tune(2, {"epochs": [1]}, confirm_seeds=1)
    assert result.best == dataclasses.replace(CONFIG, root_dir=None)
    assert "No trial did better than the defaults" in str(result)


def test_explicit_setting_is_not_searched_even_at_default_value(capsys):
    assert main.main([*TUNE, "--trials=2", "--confirm_seeds=0", "--gamma=0.99", "--epochs=7"]) == 0
    flags = read_flags("search/trials/trial_1")
    assert (flags["gamma"], flags["epochs"]) == ("0.99", "7") and flags["entropy_coef"] != "0.01"


def test_search_continues_after_trial_or_finalist_failure(monkeypatch):
    def inject_failure(self):
        if self.step == 30 and (self.config.epochs, self.config.seed) in ((1, 0), (20, 2)):
            raise TrainingError("The loss is NaN")
        if self.step == 30 and self.config.epochs == 2:
            os._exit(9)

    monkeypatch.setattr(Trainer, "before_step", inject_failure)
    result = tune(5, confirm_seeds=2, prune=False)
    errors = {
        trial_record["settings"]["epochs"]: trial_record["error"]
        for trial_record in result.trials
        if trial_record["state"] == "failed"
    }
    assert errors.keys() == {"1", "2"} and errors["1"] == "The loss is NaN."
    assert "exit code 9" in errors["2"]
    assert [finalist["settings"]["epochs"] for finalist in result.finalists] == ["10", "3", "20"]
    assert result.finalists[-1]["mean_return"] is None


def test_tune_raises_when_all_trials_fail(monkeypatch):
    monkeypatch.setattr(Trainer, "before_step", lambda self: 1 / (self.step - 30))
    with pytest.raises(TrainingError, match=r"No trial came to an end.*ZeroDivisionError"):
        tune(2)
    assert not Path("search/best.flags").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_interrupted_search_matches_uninterrupted_search(monkeypatch, signal_number):
    command = [*TUNE, "--trials=4", "--parallel=1", "--confirm_seeds=0", "--checkpoint_every=10"]
    assert main.main([*command, "--root_dir=unbroken"]) == 0

    def interrupt(self):
        if self.config.root_dir.endswith("trial_2") and self.step >= 50:
            if self.step == 50:
                os.kill(os.getppid(), signal_number)
            if signal_number == signal.SIGKILL:
                os._exit(1)
            time.sleep(0.2)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "before_step", interrupt)
        search = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(main.main(command))
        )
        search.start()
        search.join()
    assert search.exitcode == (143 if signal_number == signal.SIGTERM else -9)
    assert 50 <= fakes.read_untimed_metrics("search/trials/trial_2")[-1]["step"] < 100
    with open("search/study.log", "a") as journal:  # Simulates a kill during a write.
        journal.write('{"op_code":')
    Path("search/study.log.lock").touch()
    assert main.main(command) == 0
    for path in (f"trials/trial_{number}" for number in range(4)):
        assert fakes.read_untimed_metrics(f"search/{path}") == fakes.read_untimed_metrics(
            f"unbroken/{path}"
        )
    assert Path("search/best.flags").read_text() == Path("unbroken/best.flags").read_text()
    assert len(list(Path("search/trials").iterdir())) == 4


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["shared.log", "sqlite:///shared.db"])
def test_two_directories_share_study_and_last_search_confirms(monkeypatch, storage):
    other_config = dataclasses.replace(CONFIG, root_dir="other", threads=2)
    with monkeypatch.context() as patch:  # The first search leaves trial 1 running.
        original_method = scheduler.JobScheduler._handle_job_exit

        def interrupt_trial(pool, worker):
            if worker.name == "trial 1":
                raise KeyboardInterrupt
            original_method(pool, worker)

        patch.setattr(scheduler.JobScheduler, "_handle_job_exit", interrupt_trial)
        with pytest.raises(KeyboardInterrupt):
            tune(4, storage=storage, parallel=1)
    second_result = tune(4, config=other_config, storage=storage, prune=False)
    assert [trial["state"] == "running" for trial in second_result.trials] == [
        False,
        True,
        False,
        False,
    ]
    assert sorted(os.listdir("other/trials")) == ["trial_2", "trial_3"]
    assert "still run elsewhere" in str(second_result) and not Path("other/best.flags").exists()
    with monkeypatch.context() as patch:  # An unresponsive host's trial times out.
        patch.setattr("tfa_ppo.training.tuning.study._LOST_SECONDS", 0)
        assert len(tune(3, config=other_config, storage=storage).trials) == 3
        assert Path("other/best.flags").exists()
    first_result = tune(4, storage=storage, prune=False)
    assert (
        len(
            {
                str(trial_record["settings"])
                for trial_record in first_result.trials
                if trial_record["state"] == "complete"
            }
        )
        == 4
    )
    with pytest.raises(UserError, match="began with --storage"):
        tune(4)
    with pytest.raises(UserError, match="belong to another study"):
        tune(4, storage=storage, study="second")


def test_search_keeps_omitted_critic_warmup_steps():
    tune(1, config=dataclasses.replace(CONFIG, critic_warmup_steps=0))
    result = tune(2)
    assert result.best.critic_warmup_steps == 0
    assert read_flags("search/trials/trial_1")["critic_warmup_steps"] == "0"


def test_search_accepts_more_trials_but_rejects_changed_settings(capsys):
    tune(1)
    assert len(tune(2, None).trials) == 2
    before = fakes.read_contents("search")
    assert main.main([*TUNE, "--total_steps=200", '--space={"epochs": [5]}']) == 2
    error = capsys.readouterr().err
    assert "--total_steps=200 (the search has 100); the space (the search has" in error
    assert fakes.read_contents("search") == before


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("--env=Missing", "No such environment"),
        ("--seeds=0,1", "--seeds does not work with tune"),
        ("--callbacks=nowhere.py:Name", "there is no file 'nowhere.py'"),
        ("--space=nowhere.json", "Cannot read the space"),
        ("--space={", "must be a JSON object"),
        ('--space={"gama": [0.9]}', "Did you mean gamma?"),
        ('--space={"total_steps": [1, 2]}', "total_steps cannot be searched"),
        ('--space={"gamma": [2]}', "Bad value 2 for gamma"),
        ('--space={"gamma": (0.9, 0.99)}', "give a list of choices, or a range"),
        ('--space={"gamma": {"low": 0.9, "high": 1, "log": true}}', "needs high below 1"),
        ('--space={"entropy_coef": {"low": 0, "high": 1, "log": true}}', "needs low above 0"),
        ('--space={"epochs": {"low": 5, "high": 2}}', "needs low below high"),
        ('--space={"activation": {"low": "elu", "high": "relu"}}', "has no range"),
        ("--storage=nowhere/study.log", "Cannot open --storage=nowhere/study.log"),
        ("--storage=nodriver://me:secret@/db", "Cannot open --storage=nodriver://me:***@"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_directory(
    tmp_path, capsys, flag, expected_message
):
    assert main.main([*TUNE, flag]) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert expected_message in error and "secret" not in error
    assert not fakes.read_contents(tmp_path)


def test_choices_and_ranges_of_each_type_reach_trial_config(tmp_path):
    space = {
        "hidden_sizes": [[8, 8]],
        "target_kl": [None],
        "normalize_rewards": [False],
        "epochs": {"low": 4, "high": 8, "log": True},
        "gae_lambda": {"low": 0.12341, "high": 0.12342},
    }
    (tmp_path / "space.json").write_text(json.dumps(space))
    tune(2, tmp_path / "space.json")
    config = tfa_ppo.PPOConfig.from_dict(read_flags("search/trials/trial_1"))
    assert (config.hidden_sizes, config.target_kl, config.normalize_rewards) == (
        (8, 8),
        None,
        False,
    )
    assert 4 <= config.epochs <= 8 and 0.12341 <= config.gae_lambda <= 0.12342


@pytest.mark.parametrize("directory", ["trials/trial_1", "confirm/trial_1"])
def test_write_error_leaves_run_unfinished(monkeypatch, directory):
    save = state_file.save

    def save_or_raise_enospc(path, *arguments, **options):
        if directory in Path(path).as_posix():
            raise OSError(errno.ENOSPC, "No space left on device")
        save(path, *arguments, **options)

    options = {"space": {"epochs": [20]}, "confirm_seeds": 1, "parallel": 1}
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="No space left"):
        patch.setattr(state_file, "save", save_or_raise_enospc)
        tune(2, **options)
    assert not Path("search/best.flags").exists()
    result = tune(2, **options)
    assert [trial["state"] for trial in result.trials] == ["complete"] * 2
    assert result.best.epochs == 20


def test_shared_journal_survives_partial_line():
    tune(1, storage="shared.log")
    with open("shared.log", "a") as journal:
        journal.write('{"op_code":' + " " * 100_000)
    assert len(tune(2, storage="shared.log").trials) == 2
    assert all(map(json.loads, Path("shared.log").read_text().splitlines()))


def test_tune_rejects_foreign_file_named_like_journal():
    Path("search").mkdir()
    Path("search/study.log").write_text("user data")
    with pytest.raises(UserError, match=r"study\.log exists"):
        tune(1)
    assert Path("search/study.log").read_text() == "user data"


@pytest.mark.parametrize(
    "sizes", [{"trials": 10**15}, {"confirm_seeds": 10**15}, {"parallel": 10**5, "trials": 10**5}]
)
def test_tune_rejects_oversized_search(sizes):
    with pytest.raises(UserError, match=rf"of memory.*lower {next(iter(sizes))}"):
        tune(**{"trials": 2, **sizes})
    assert not Path("search").exists()


def test_continued_search_rejects_other_object():
    def make_config(g):
        return dataclasses.replace(CONFIG, env=functools.partial(dict, g=g), total_steps=20)

    tune(1, EPOCHS, make_config(10))
    with pytest.raises(UserError, match=r"\['g'\] = 2 \(the search has .* = 10\)"):
        tune(2, EPOCHS, make_config(2))
    assert len(tune(2, EPOCHS, make_config(10)).trials) == 2
