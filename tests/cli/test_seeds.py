"""Tests multi-seed training. Forked children inherit the fake trainer and skip TensorFlow."""

import dataclasses
import functools
import json
import multiprocessing
import os
import signal
import time

import pytest

import tfa_ppo
from tests.training import fakes
from tfa_ppo._core import memory_limit
from tfa_ppo._multiprocessing import worker_process
from tfa_ppo.cli import main
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.run_directory import metadata as run_metadata
from tfa_ppo.training.run_directory.directory import RunDirectory
from tfa_ppo.training.runtime import process

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
TRAIN = ["train", "--env=Fake", "--total_steps=100"]
SEEDS = [*TRAIN, "--root_dir=runs/all", "--seeds=0,1,2"]
ORIGINAL_TRAIN_ONE_STEP = fakes.FakeTrainer.train_one_step


@pytest.fixture(autouse=True)
def _install_fakes(monkeypatch, tmp_path):
    fakes.install(monkeypatch)
    monkeypatch.chdir(tmp_path)
    context = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)
    # A forked child inherits both ends of its pipe, so it gets no EOF when the parent closes.
    monkeypatch.setattr(worker_process, "_CLOSE_TIMEOUT_SECONDS", 0.0)
    monkeypatch.setattr(process, "limit_threads", lambda threads: None)
    monkeypatch.setattr(process, "get_core_count", lambda: 2)


def install_step_hook(monkeypatch, action):
    def step_with_hook(self):
        action(self.config.seed, self.step)
        return ORIGINAL_TRAIN_ONE_STEP(self)

    monkeypatch.setattr(fakes.FakeTrainer, "train_one_step", step_with_hook)


def test_seeds_match_single_runs_and_summary_reports_mean(tmp_path, capsys):
    assert main.main(SEEDS) == 0
    assert "over 3 seeds" in capsys.readouterr().out
    returns = []
    for seed in range(3):
        main.main([*TRAIN, f"--root_dir=alone{seed}", f"--seed={seed}"])
        assert fakes.read_untimed_metrics(f"runs/all/seed_{seed}") == fakes.read_untimed_metrics(
            f"alone{seed}"
        )
        returns.append(sum(fakes.read_weights(f"alone{seed}")))
    summary = json.loads((tmp_path / "runs/all/summary.json").read_text())
    assert summary["mean_return"] == pytest.approx(sum(returns) / 3) and summary["version"] == 1
    assert "--threads=1\n" in (tmp_path / "runs/all/seed_2/flags.txt").read_text()


@pytest.mark.parametrize("is_cleanup_interrupted", [False, True])
def test_invalid_input_prints_one_line_and_creates_no_directory(
    tmp_path, monkeypatch, capsys, is_cleanup_interrupted
):
    if is_cleanup_interrupted:
        monkeypatch.setattr(RunDirectory, "close", lambda self: None)

    def raise_user_error(config, owns_process):
        raise UserError("No such environment.")

    monkeypatch.setattr(trainer_factory, "create_trainer", raise_user_error)
    assert main.main(SEEDS) == 2
    assert capsys.readouterr().err == "error: No such environment.\n"
    assert not fakes.read_contents(tmp_path)


def test_failed_seeds_are_reported_and_other_seeds_finish(tmp_path, monkeypatch, capsys):
    def inject_failure(seed, step):
        if (seed, step) == (0, 50):
            raise TrainingError("The loss is NaN.")
        if (seed, step) == (1, 50):
            os._exit(9)

    install_step_hook(monkeypatch, inject_failure)
    assert main.main(SEEDS) == 1
    out, err = capsys.readouterr()
    assert "Seed 0: The loss is NaN. Seed 1: the worker of seed 1 died (exit code 9)." in err
    assert not out and not (tmp_path / "runs/all/summary.json").exists()
    assert len(fakes.read_untimed_metrics("runs/all/seed_2")) == 10


def test_sigterm_to_parent_checkpoints_child_processes(tmp_path, monkeypatch):
    process_class = multiprocessing.process.BaseProcess
    monkeypatch.setattr(process_class, "terminate", process_class.kill)  # As on Windows.

    def terminate_parent(seed, step):
        if (seed, step) == (0, 20):
            # A forked child initially inherits the parent's handler, which would discard SIGTERM.
            while not (tmp_path / "runs/all/seed_1/metrics.jsonl").exists():
                time.sleep(0.01)
            os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.01)

    install_step_hook(monkeypatch, terminate_parent)
    assert main.main([*SEEDS, "--total_steps=100000"]) == 143
    assert not multiprocessing.active_children()
    last_step = fakes.read_untimed_metrics("runs/all/seed_0")[-1]["step"]
    assert (tmp_path / "runs/all/seed_0/saved_model/step").read_text() == str(last_step)
    assert not (tmp_path / "runs/all/seed_2").exists()


def test_stop_reports_seed_that_was_not_saved(monkeypatch, capsys):
    def terminate_parent_and_exit(seed, step):
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.1)
        os._exit(3)

    install_step_hook(monkeypatch, terminate_parent_and_exit)
    assert main.main([*SEEDS, "--seeds=0"]) == 1
    output = capsys.readouterr()
    assert "Stopped and saved" not in output.out and "not every seed was saved" in output.err


def test_train_seeds_rejects_too_many_seeds(monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 10**9)
    with pytest.raises(UserError, match="seeds has more than 10,000 items"):
        tfa_ppo.train_seeds(tfa_ppo.PPOConfig(env="Fake"), range(10**12))


def test_extending_seeds_preserves_user_files(tmp_path):
    assert main.main([*SEEDS, "--seeds=0"]) == 0
    (tmp_path / "runs/all/notes.md").write_text("mine")
    assert main.main([*SEEDS, "--seeds=0", "--total_steps=120"]) == 0
    assert (tmp_path / "runs/all/notes.md").read_text() == "mine"


@pytest.mark.parametrize("root_dir", [None, "runs/all"])
def test_train_seeds_returns_runs_with_python_objects(root_dir):
    config = tfa_ppo.PPOConfig(env=lambda: None, root_dir=root_dir, total_steps=50)
    config = dataclasses.replace(
        config, init_from=tfa_ppo.train(tfa_ppo.PPOConfig(env="Fake", total_steps=20))
    )
    for _ in range(2):  # With a root_dir, the second call finds finished runs.
        runs = tfa_ppo.train_seeds(config, [4, 2], verbose=False)
        for seed, run in zip((4, 2), runs, strict=True):
            single_run = tfa_ppo.train(dataclasses.replace(config, seed=seed, root_dir=None))
            assert run.evaluate() == single_run.evaluate() and len(run.history()) == 5


@pytest.mark.parametrize("flag", ["--overwrite", "--allow_changes"])
def test_overwrite_and_allow_changes_require_all_seeds(flag, capsys):
    assert main.main([*SEEDS, "--seeds=0,1", "--epochs=2"]) == 0
    changed_command = [*SEEDS, "--total_steps=120", "--epochs=3", flag]
    assert main.main([*changed_command, "--seeds=0"]) == 2
    assert "seed_1 would keep its old settings" in capsys.readouterr().err
    assert main.main([*changed_command, "--seeds=0,1"]) == 0
    run = tfa_ppo.load_run("runs/all/seed_1")
    assert (run.config.epochs, len(run.changes)) == (3, flag == "--allow_changes")


def test_interrupted_overwrite_does_not_mix_old_and_new_seeds(monkeypatch, tmp_path):
    assert main.main([*SEEDS, "--seeds=0,1", "--epochs=2"]) == 0
    monkeypatch.setattr(process, "get_core_count", lambda: 1)

    def send_sigterm(seed, step):
        if step == 20:
            os.kill(os.getppid(), signal.SIGTERM)

    command = [*SEEDS, "--seeds=0,1", "--epochs=3"]
    with monkeypatch.context() as patch:
        install_step_hook(patch, send_sigterm)
        assert main.main([*command, "--overwrite"]) == 143
    assert [path.name for path in run_metadata.list_seed_directories("runs/all")] == ["seed_0"]
    assert not (tmp_path / "runs/all/summary.json").exists()
    assert main.main(command) == 0
    runs = [tfa_ppo.load_run(path) for path in run_metadata.list_seed_directories("runs/all")]
    assert [(run.config.epochs, run.step) for run in runs] == [(3, 100), (3, 100)]


def test_overwrite_with_invalid_settings_keeps_seeds(monkeypatch, tmp_path):
    def reject_settings(*args, **kwargs):
        raise UserError("No such environment.")

    assert main.main([*SEEDS, "--seeds=0,1"]) == 0
    monkeypatch.setattr(trainer_factory, "create_trainer", reject_settings)
    assert main.main([*SEEDS, "--seeds=0,1", "--overwrite"]) == 2
    assert len(run_metadata.list_seed_directories("runs/all")) == 2
    assert (tmp_path / "runs/all/summary.json").exists()


def test_added_seed_rejects_other_object():
    def train_seed(seed, g):
        env = functools.partial(dict, g=g)
        config = tfa_ppo.PPOConfig(env=env, root_dir="runs/all", total_steps=20)
        return tfa_ppo.train_seeds(config, [seed], verbose=False)

    train_seed(0, g=10)
    with pytest.raises(UserError, match=r"\['g'\] = 2 \(the run has .* = 10\)"):
        train_seed(1, g=2)
    assert train_seed(1, g=10)[0].step == 20
