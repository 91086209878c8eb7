import errno
import json
import os
import pickle
import shutil
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import tfa_ppo
from tests.training import fakes
from tfa_ppo._rollout.episode_length_monitor import MAX_EPISODE_LENGTH, check_episode_length
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training import export
from tfa_ppo.training.engine import supervisor, trainer_factory
from tfa_ppo.training.evaluation import evaluator
from tfa_ppo.training.run_directory.checkpoints import Checkpoints


class Crash(Exception):
    pass


@pytest.fixture(autouse=True)
def _install_fakes(monkeypatch, tmp_path):
    fakes.install(monkeypatch)
    monkeypatch.chdir(tmp_path)


def train(root_dir="run", callback=None, **settings):
    settings = {"env": "Fake", "total_steps": 100, "checkpoint_every": 30, **settings}
    return tfa_ppo.train(tfa_ppo.PPOConfig(root_dir=root_dir, **settings), callback, verbose=False)


def train_until_crash(step, root_dir="run", **settings):
    """Aborts the run after the iteration that reaches `step`, without a final checkpoint."""

    def raise_crash(*_):
        raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(supervisor.Supervisor, "finish", raise_crash)
        train(root_dir, lambda record: record["step"] != step, **settings)


def assert_matches_uninterrupted_run(directory="run", **settings):
    train("unbroken", **settings)
    assert fakes.read_untimed_metrics(directory) == fakes.read_untimed_metrics("unbroken")
    assert fakes.read_weights(directory) == fakes.read_weights("unbroken")


def test_run_directory_has_strict_json_metrics_rotated_checkpoints_and_model(tmp_path):
    callback_rows = []
    result = train(callback=callback_rows.append, keep_checkpoints=2)
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert rows == callback_rows == result.history()
    assert [row["step"] for row in rows] == list(range(10, 101, 10))
    assert (rows[0]["kl"], rows[0]["loss"], rows[0]["workers"]) == (None, 0.5, 1)
    assert Checkpoints(tmp_path / "run").steps() == [90, 100]
    assert (tmp_path / "run/saved_model/step").read_text() == "100"
    assert "--epochs=4\n" in (tmp_path / "run/flags.txt").read_text()
    assert (result.step, result.finished, result.metrics) == (100, True, rows[-1])


def test_train_without_root_dir_writes_no_files(tmp_path):
    assert train(None).evaluate(2)["episodes"] == 2
    assert not fakes.read_contents(tmp_path)


@pytest.mark.parametrize("step", [10, 30, 50, 100])
def test_resume_after_crash_matches_uninterrupted_run(tmp_path, step):
    train_until_crash(step)
    for log in [tmp_path / "run/metrics.jsonl", *tmp_path.glob("run/events.*")]:
        log.write_bytes(log.read_bytes() + b'{"step": 1')
    (tmp_path / "run/checkpoints").mkdir(exist_ok=True)
    (tmp_path / "run/checkpoints/.step-000000000060.ckpt.1.partial").write_bytes(b"PK")
    wall_times = [row["wall_s"] for row in train().history()]
    assert_matches_uninterrupted_run()
    assert wall_times == sorted(wall_times)
    assert not list(tmp_path.rglob("*.partial"))
    points = [
        (event.step, value.simple_value)
        for path in sorted(tmp_path.glob("run/events.*"))
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
        if value.tag == "Episodes/episode_return"
    ]
    assert points == [
        (r["step"], np.float32(r["episode_return"])) for r in fakes.read_untimed_metrics("run")
    ]


def test_corrupt_newest_checkpoint_falls_back_with_warning(tmp_path, caplog):
    train_until_crash(70)
    newest = Checkpoints(tmp_path / "run").path(60)
    newest.write_bytes(newest.read_bytes()[:-40])
    train(keep_checkpoints=1)
    assert "step-000000000060.ckpt is damaged; using step 30" in caplog.text
    assert_matches_uninterrupted_run()


def test_run_without_valid_checkpoint_raises_instead_of_restarting(tmp_path):
    train()
    for path in tmp_path.glob("run/checkpoints/*"):
        path.write_bytes(b"")
    before = fakes.read_contents(tmp_path)
    with pytest.raises(UserError, match="Every checkpoint"):
        train()
    assert fakes.read_contents(tmp_path) == before
    for path in tmp_path.glob("run/checkpoints/*"):
        path.unlink()
    with pytest.raises(UserError, match="trained model but no checkpoint"):
        train()


@pytest.mark.parametrize(
    ("signal_number", "error_type"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)],
)
def test_stop_signal_saves_and_exports_before_exit(tmp_path, signal_number, error_type):
    handler = signal.getsignal(signal_number)
    with pytest.raises(error_type):
        train(
            callback=lambda row: signal.raise_signal(signal_number) if row["step"] == 40 else None
        )
    assert signal.getsignal(signal_number) is handler
    assert Checkpoints(tmp_path / "run").steps() == [30, 40]
    assert (tmp_path / "run/saved_model/step").read_text() == "40"
    train()
    assert_matches_uninterrupted_run()


def test_second_sigint_exits_immediately(tmp_path):
    def send_two_sigints(row):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(callback=send_two_sigints)
    assert not (tmp_path / "run/saved_model").exists()


def test_callback_returning_false_stops_resumable_run():
    result = train(callback=lambda row: np.int64(row["step"]) < 40)
    assert (result.step, result.finished) == (40, False)
    train()
    assert_matches_uninterrupted_run()


@pytest.mark.parametrize("patch_target", [(np, "save"), (os, "fsync"), (export, "export_agents")])
def test_full_disk_preserves_last_checkpoint(tmp_path, patch_target):
    def raise_enospc(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        message = r"No space left on device. The checkpoint at step (30|100) is whole"
        with pytest.raises(TrainingError, match=message):
            train(
                callback=lambda row: (
                    patch.setattr(*patch_target, raise_enospc) if row["step"] == 40 else None
                ),
                keep_checkpoints=1,
            )
    assert len(os.listdir("run/checkpoints")) == 1
    train()
    assert_matches_uninterrupted_run()
    assert (tmp_path / "run/saved_model/step").read_text() == "100"


def test_concurrent_trainer_in_same_directory_is_rejected():
    def start_second_trainer(row):
        with pytest.raises(UserError, match="in use by another"):
            train()

    train(callback=start_second_trainer)
    assert_matches_uninterrupted_run()


def test_conflicting_flags_are_reported_and_change_no_files(tmp_path):
    train_until_crash(50)
    before = fakes.read_contents(tmp_path)
    with pytest.raises(UserError) as error:
        train(gamma=0.9, epochs=7, total_steps=60, keep_checkpoints=9)
    assert "--epochs=7 (the run has 4); --gamma=0.9 (the run has 0.99)" in str(error.value)
    assert "--total_steps=60 (the run has 100)" in str(error.value)
    assert "keep_checkpoints" not in str(error.value)
    assert fakes.read_contents(tmp_path) == before


def test_equivalent_settings_do_not_conflict():
    train_until_crash(50, env_kwargs={"a": (1, 2), "b": 1}, wrappers=[lambda env: env])
    assert train(env_kwargs='{"b": 1, "a": (1,2,)}', wrappers=[lambda env: env]).finished


def test_run_without_checkpoint_restarts_with_different_flags():
    train_until_crash(20, seed=5)
    train()
    assert_matches_uninterrupted_run()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run/thesis.tex", "", r"something other than this run \(thesis.tex\)"),
        ("run", "", "is a file"),
        ("run/run.json", "[]", "not written by tfa_ppo"),
        ("run/run.json", "{", "Cannot read"),
        ("run/run.json", '{"format": "tfa_ppo run folder", "version": 99}', "format 99"),
    ],
)
def test_foreign_directory_is_rejected_and_unchanged(tmp_path, name, text, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    before = fakes.read_contents(tmp_path)
    with pytest.raises(UserError, match=message):
        train()
    assert fakes.read_contents(tmp_path) == before


def test_failure_in_first_iteration_leaves_no_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(fakes.FakeTrainer, "train_one_step", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("runs/deep/run")
    assert not fakes.read_contents(tmp_path)


def test_finished_run_is_returned_without_trainer_or_writes(tmp_path, monkeypatch):
    first = train()
    before = fakes.read_contents(tmp_path)
    monkeypatch.setattr(trainer_factory, "create_trainer", pytest.fail)
    second_run = train()
    assert fakes.read_contents(tmp_path) == before
    assert (second_run.config, second_run.metrics) == (first.config, first.metrics)
    assert second_run.evaluate(3) == first.evaluate(3)


def test_increasing_total_steps_extends_run(tmp_path):
    train()
    train(total_steps=150)
    assert_matches_uninterrupted_run(total_steps=150)
    assert "--total_steps=150\n" in (tmp_path / "run/flags.txt").read_text()
    assert (tmp_path / "run/saved_model/step").read_text() == "150"


def test_resume_rejects_incompatible_checkpoint(tmp_path, monkeypatch):
    train_until_crash(50)
    before = fakes.read_contents(tmp_path)
    monkeypatch.setattr(
        fakes, "FakeAgent", lambda size, agent_class=fakes.FakeAgent: agent_class(size + 1)
    )
    with pytest.raises(UserError, match=r"no longer fits .*weights has another shape"):
        train()
    assert fakes.read_contents(tmp_path) == before


def test_resume_logs_trainer_warnings(caplog):
    train_until_crash(50, env="Forgetful")
    train(env="Forgetful")
    assert caplog.messages == ["Episodes were restarted."]


def test_init_from_copies_policy_and_network_settings_but_not_optimizer():
    train("source", activation="relu")
    warm = train("warm", init_from="source", total_steps=10).agents["policy"]
    cold = train("cold", total_steps=10).agents["policy"]
    np.testing.assert_allclose(
        warm.weights - cold.weights, 0.9 * np.array(fakes.read_weights("source"))
    )
    assert warm.updates == 1
    assert tfa_ppo.load_run("warm").config.activation == "relu"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": "elu"}, r"--activation=elu \(the run has tanh\)"),
        ({"env_kwargs": {"size": 5}}, "does not fit"),
        ({"init_from": "nowhere"}, "nowhere is not a run directory"),
    ],
)
def test_init_from_rejects_incompatible_policy(settings, message):
    train("source")
    with pytest.raises(UserError, match=message):
        train(**{"init_from": "source", **settings})
    assert not os.path.exists("run")


def test_evaluation_saves_best_policy_and_does_not_affect_training():
    train_until_crash(70, eval_every=20)
    rows = [row for row in train(eval_every=20).history() if "eval_return" in row]
    assert_matches_uninterrupted_run(eval_every=20)
    train("plain")
    assert fakes.read_weights("run") == fakes.read_weights("plain")
    assert [row["step"] for row in rows] == [20, 40, 60, 80, 100]
    best_row = max(rows, key=lambda row: row["eval_return"])
    assert best_row["step"] != 100  # Distinguishes the best policy from the last.
    best = tfa_ppo.load_run("run", "best")
    assert (best.step, best.evaluate()["mean_return"]) == (
        best_row["step"],
        best_row["eval_return"],
    )


def test_load_run_selects_step_and_lists_available_checkpoints():
    rows = train().history()
    assert tfa_ppo.load_run("run", 60).evaluate()["mean_return"] == rows[5]["episode_return"]
    for checkpoint, message in [(30, "60, 90, 100"), ("best", "eval_every"), ("new", "last, best")]:
        with pytest.raises(UserError, match=message):
            tfa_ppo.load_run("run", checkpoint)


def test_load_run_requires_non_importable_object():
    config = train(env=lambda: None).config
    with pytest.raises(UserError, match=r"load_run\('run', env=...\)"):
        tfa_ppo.load_run("run").evaluate()
    assert tfa_ppo.load_run("run", env=config.env).config == config


@pytest.mark.parametrize(
    ("edit", "steps"),
    [
        (lambda text: text[: text.index(b"\n") + 9], [10, *range(40, 101, 10)]),
        (lambda text: text.replace(b"\n", b"\r\n"), list(range(10, 101, 10))),
    ],
)
def test_edited_metrics_are_truncated_to_complete_rows_with_warning(tmp_path, caplog, edit, steps):
    train_until_crash(50)
    path = tmp_path / "run/metrics.jsonl"
    path.write_bytes(edit(path.read_bytes()))
    assert [row["step"] for row in train().history()] == steps
    assert "metrics.jsonl was changed" in caplog.text


def test_finished_run_exports_missing_model_again(tmp_path):
    train()
    shutil.rmtree(tmp_path / "run/saved_model")
    train()
    assert (tmp_path / "run/saved_model/step").read_text() == "100"
    assert_matches_uninterrupted_run()


def test_run_directory_may_contain_scheduler_logs(tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("job.out", "job.err"):
        (tmp_path / "run" / name).touch()
    assert train().finished


def test_training_continues_after_evaluation_episode_exceeds_max_length(monkeypatch, caplog):
    def evaluate(*_, **__):
        check_episode_length(MAX_EPISODE_LENGTH + 1, has_time_limit=False)

    monkeypatch.setattr(evaluator, "evaluate", evaluate)
    run = train(eval_every=20)
    assert run.finished and "eval_return" not in run.metrics
    assert "max_episode_steps" in caplog.text


def test_stop_signal_aborts_nonterminating_evaluation(monkeypatch):
    def evaluate_without_end(*_, **__):
        check_episode_length(MAX_EPISODE_LENGTH + 1, has_time_limit=True)
        signal.raise_signal(signal.SIGTERM)
        check_episode_length(MAX_EPISODE_LENGTH + 2, has_time_limit=True)
        raise AssertionError("The evaluation went on.")

    monkeypatch.setattr(evaluator, "evaluate", evaluate_without_end)
    with pytest.raises(SystemExit):
        train(eval_every=20)
    assert tfa_ppo.load_run("run").step == 20
    assert train().finished
    assert_matches_uninterrupted_run()


def test_stored_file_paths_resolve_from_another_directory(tmp_path, monkeypatch):
    (tmp_path / "my sim.py").touch()
    (tmp_path / "elsewhere").mkdir()
    train(env="my sim.py:Env", wrappers="ClipReward(-1, 1),my sim.py:Wrapper,gone.py:Other")
    monkeypatch.chdir("elsewhere")
    config = tfa_ppo.load_run("../run").config
    assert config.env == "../my sim.py:Env"
    assert config.wrappers == ("ClipReward(-1, 1)", "../my sim.py:Wrapper", "gone.py:Other")
    assert train("../run", env=config.env, wrappers=config.wrappers, total_steps=120).step == 120
    monkeypatch.chdir(tmp_path)
    assert tfa_ppo.load_run("run").config.env == "my sim.py:Env"


@pytest.mark.parametrize("error_type", [Crash, SystemExit, KeyboardInterrupt])
def test_callback_exception_saves_and_exports_before_propagating(tmp_path, error_type):
    def raise_at_step_40(record):
        if record["step"] == 40:
            raise error_type

    with pytest.raises(error_type):
        train(callback=raise_at_step_40)
    assert Checkpoints(tmp_path / "run").steps() == [30, 40]
    assert (tmp_path / "run/saved_model/step").read_text() == "40"
    train()
    assert_matches_uninterrupted_run()


def test_failed_evaluation_saves_preceding_iteration(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(evaluator, "evaluate", lambda *_, **__: 1 / 0)
        train(eval_every=50)
    assert tfa_ppo.load_run("run").step == 50
    train()
    assert_matches_uninterrupted_run()


@pytest.mark.parametrize("signal_count", [1, 2])
def test_sigint_without_root_dir_attaches_run_to_exception(signal_count):
    def send_sigints(record):
        for _ in range(signal_count * (record["step"] == 40)):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as stop:
        train(None, send_sigints)
    assert stop.value.run.evaluate() == train(None, total_steps=40).evaluate()
    assert "sys.last_value.run" in stop.value.__notes__[0]


def test_extending_run_preserves_user_files(tmp_path):
    train(keep_checkpoints=1)
    names = ["notes.md", ".draft.partial", "checkpoints/keep.ckpt", "checkpoints/.a.1.partial"]
    for name in names:
        (tmp_path / "run" / name).write_text(name)
    train(total_steps=200, keep_checkpoints=1)
    assert [(tmp_path / "run" / name).read_text() for name in names] == names


@pytest.mark.parametrize("final_steps", [[20], [30], [80], [10, 20, 80]])
def test_extended_run_keeps_final_evaluations_and_trains_like_a_longer_run(tmp_path, final_steps):
    for final_step in final_steps:
        assert "eval_return" in train(total_steps=final_step, eval_every=30).metrics
    train_until_crash(final_steps[-1] + 10, total_steps=110, eval_every=30, checkpoint_every=1000)
    train(total_steps=110, eval_every=30)
    train("unbroken", total_steps=110, eval_every=30)
    assert fakes.read_weights("run") == fakes.read_weights("unbroken")
    scores = {
        r["step"]: r["eval_return"] for r in fakes.read_untimed_metrics("run") if "eval_return" in r
    }
    assert tfa_ppo.load_run("run", "best").metrics["eval_return"] == max(scores.values())
    event_steps = [
        event.step
        for path in sorted(tmp_path.glob("run/events.*"))
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
        if value.tag == "Evaluation/return"
    ]
    assert event_steps == list(scores) == sorted({*final_steps, 30, 60, 90, 110})


@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_nonfinite_weights_are_neither_saved_nor_exported(tmp_path, monkeypatch, nonfinite_value):
    original_step = fakes.FakeTrainer.train_one_step

    def step_with_nonfinite_weight(trainer):
        metrics = original_step(trainer)
        trainer.agents["policy"].weights[1] += nonfinite_value if trainer.step == 100 else 0
        return metrics

    monkeypatch.setattr(fakes.FakeTrainer, "train_one_step", step_with_nonfinite_weight)
    with pytest.raises(TrainingError, match="policy/weights hold NaN or infinity at step 100"):
        train()
    assert Checkpoints(tmp_path / "run").steps()[-1] == 90
    assert not (tmp_path / "run/saved_model").exists()


def test_env_kwargs_keep_types_and_different_types_conflict():
    arguments = {"prices": {0: 5.0}, "shape": (2, 3), "weights": np.float32([0.1, 2])}
    train(env_kwargs=arguments)
    assert repr(tfa_ppo.load_run("run").config.env_kwargs) == repr(arguments)
    assert train(env_kwargs=arguments, total_steps=110).finished
    with pytest.raises(UserError, match="--env_kwargs="):
        train(env_kwargs={**arguments, "prices": {"0": 5.0}}, total_steps=120)


def test_unserializable_argument_must_be_passed_again():
    train(env_kwargs={"level": signal.SIGINT})  # JSON would convert this enum to a number.
    with pytest.raises(UserError, match="env_kwargs held a Python object"):
        tfa_ppo.load_run("run").evaluate()
    with pytest.raises(UserError, match="--env_kwargs="):
        train(env_kwargs={"level": signal.SIGTERM}, total_steps=110)
    assert train(env_kwargs={"level": signal.SIGINT}, total_steps=110).finished


def test_exception_with_attached_run_is_picklable():
    def abort_run(record):
        raise Crash

    with pytest.raises(Crash) as caught:
        train(None, abort_run, env=lambda: None)
    unpickled_run = pickle.loads(pickle.dumps(caught.value)).run
    assert unpickled_run.step == 10
    assert (
        unpickled_run.agents["policy"].weights == caught.value.run.agents["policy"].weights
    ).all()


def test_version_1_run_keeps_clips_and_options_and_restores_types(tmp_path):
    train(env_kwargs={"shape": [2, 3], "prices": {"0": 5}})
    record = json.loads((tmp_path / "run/run.json").read_text())
    for name in ("observation_clip", "reward_clip"):
        del record["flags"][name]
    record["flags"]["value_clip"] = "1e+100"
    (tmp_path / "run/run.json").write_text(json.dumps({**record, "version": 1}))
    arguments = {"env_kwargs": {"shape": (2, 3), "prices": {0: 5}}, "value_clip": 1e100}
    with pytest.raises(UserError, match=r"--reward_clip=0.0 \(the run has 10.0\)"):
        train(total_steps=110, reward_clip=0, **arguments)
    warm_start_config = train("warm", init_from="run").config
    assert warm_start_config._options.encoding.standardize == "float_vectors"
    assert (
        not warm_start_config._options.task.keep_factory_time_limit
        and warm_start_config.reward_clip != 10
    )
    train(total_steps=110, **arguments)
    config = tfa_ppo.load_run("run").config
    assert (config.observation_clip, config.reward_clip) == (10, 10)
    assert config._options.encoding == warm_start_config._options.encoding
    assert (
        config.env_kwargs == arguments["env_kwargs"]
        and config._options.task.keep_factory_time_limit
    )
