import dataclasses
import time

import numpy as np
import pytest

import tfa_ppo
from tests.training import fakes, levels
from tests.training.test_loop import (
    Crash,
    assert_matches_uninterrupted_run,
    train,
    train_until_crash,
)
from tfa_ppo._env_runtime.state import episode_restore
from tfa_ppo.cli import main
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training.components import environments
from tfa_ppo.training.run_directory.checkpoints import Checkpoints


@pytest.fixture(autouse=True)
def _use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fake_trainer(monkeypatch):
    fakes.install(monkeypatch)


def make_callback(**methods):
    """Returns a callback with `methods` as static methods."""
    return type("Hook", (tfa_ppo.Callback,), {k: staticmethod(f) for k, f in methods.items()})()


class Sum(tfa_ppo.Callback):
    def __init__(self, start=0.0):
        self.total = start

    def on_start(self, trainer):
        np.random.random()

    def on_iteration(self, trainer, row):
        self.total += row["episode_return"] + np.random.random()
        row["total"] = np.float32(self.total)

    def get_state(self):
        return self.total

    def set_state(self, state):
        self.total = state


def test_callback_methods_run_in_order_with_trainer_access(fake_trainer, tmp_path):
    observed = []

    def on_evaluation(trainer, result):
        observed.append(("evaluation", trainer.step))
        assert result["mean_return"] == trainer.agents["policy"].weights.sum()

    callback = make_callback(
        on_start=lambda trainer: observed.append(("start", trainer.resumed)),
        on_evaluation=on_evaluation,
        on_iteration=lambda trainer, row: observed.append((row["step"], "eval_return" in row)),
        on_end=lambda trainer: observed.append((trainer.folder / "saved_model/step").read_text()),
    )
    train(callbacks=[callback], total_steps=20, eval_every=20)
    assert observed == [("start", False), (10, False), ("evaluation", 20), (20, True), "20"]
    observed.clear()
    train(callbacks=[callback], total_steps=30)
    assert observed == [("start", True), (30, False), "30"]


def test_named_callbacks_with_arguments_resume_exactly(fake_trainer):
    names = f"{__name__}:Sum,{__name__}:Sum(start=5)"
    train_until_crash(50, callbacks=names)
    assert main.main(["train", "--root_dir=run"]) == 0
    assert_matches_uninterrupted_run(callbacks=names)
    first, second = Checkpoints(tfa_ppo.load_run("run").root_dir).load(100)["callbacks"].values()
    assert fakes.read_untimed_metrics("run")[-1]["total"] == np.float32(second) != np.float32(first)


def test_resume_warns_of_missing_stateful_callback(fake_trainer, caplog):
    train_until_crash(50, callbacks=[Sum])
    train()
    assert caplog.messages == ["The run had the callback Sum, and goes on without it."]


def test_save_checkpoints_state_of_later_callbacks(fake_trainer, tmp_path):
    saver = make_callback(
        on_iteration=lambda trainer, row: trainer.save() if row["step"] == 20 else None
    )
    rows = train(callbacks=[saver, Sum()], keep_checkpoints=9).history()
    checkpoints = Checkpoints(tmp_path / "run")
    assert checkpoints.steps() == [20, 30, 60, 90, 100]
    assert np.float32(checkpoints.load(20)["callbacks"]["Sum"]) == rows[1]["total"]


def test_stop_persists_across_crash_before_export_and_is_resumable(fake_trainer):
    stopper = make_callback(
        on_iteration=lambda trainer, row: row["step"] == 30 and trainer.stop("enough")
    )
    train_until_crash(None, callbacks=[stopper])
    stopped = train(callbacks=[stopper])
    assert (stopped.step, stopped.stop_reason, stopped.finished) == (30, "enough", False)
    assert tfa_ppo.load_run("run").stop_reason == "enough"
    assert train(callbacks=[stopper]).stop_reason is None
    assert_matches_uninterrupted_run()


def test_file_written_in_on_start_does_not_prevent_restart(fake_trainer):
    def on_start(trainer):
        (trainer.folder / "notes.txt").touch()
        raise Crash

    with pytest.raises(Crash):
        train(callbacks=[make_callback(on_start=on_start)])
    assert train().finished


def test_callback_exception_saves_run_and_calls_on_end(fake_trainer):
    def raise_crash(trainer, result):
        raise Crash

    on_end_calls = []
    with pytest.raises(Crash) as caught:
        train(
            callbacks=[make_callback(on_evaluation=raise_crash, on_end=on_end_calls.append)],
            eval_every=20,
        )
    assert (
        caught.value.run.step == tfa_ppo.load_run("run", "best").step == 20
        and len(on_end_calls) == 1
    )
    train(eval_every=20)
    assert_matches_uninterrupted_run(eval_every=20)


@pytest.mark.parametrize("method", ["on_evaluation", "on_iteration"])
def test_callback_exception_does_not_skip_other_callbacks(fake_trainer, method, caplog):
    def raise_at_step_20(trainer, *_):
        if trainer.step == 20:
            raise Crash

    on_end_calls = []
    failing = make_callback(**{method: raise_at_step_20}, on_end=raise_at_step_20)
    also_failing = make_callback(on_iteration=lambda trainer, row: 1 / (trainer.step - 20))
    callbacks = [failing, also_failing, Sum, make_callback(on_end=on_end_calls.append)]
    with pytest.raises(Crash):
        train(callbacks=callbacks, eval_every=20)
    assert len(on_end_calls) == 1 and "failed too: ZeroDivisionError" in caplog.text
    train(callbacks=[Sum], eval_every=20)
    assert_matches_uninterrupted_run(callbacks=[Sum], eval_every=20)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda: 3, "is no tfa_ppo.Callback"),
        (lambda row: None, "Cannot create the callback"),
        (f"{__name__}:Sum(np.ones(2))", "must be literals"),
        (
            make_callback(on_iteration=lambda _, row: row.update(name="a")),
            r"row\['name'\] to a str",
        ),
        (make_callback(on_iteration=lambda _, row: row.update(x=np.ones(2))), "only one number"),
        (make_callback(on_iteration=lambda _, row: row.update(step=5)), r"set row\['step'\]"),
        (make_callback(get_state=lambda: 1), "add set_state"),
        (make_callback(get_state=lambda: [{1}], set_state=print), r"Hook's state\[0\] is a set"),
        (
            make_callback(on_start=lambda trainer: trainer.call_envs("f", print)),
            "arguments of call_envs",
        ),
        (make_callback(on_start=lambda trainer: trainer.save()), "give the run a root_dir"),
    ],
)
def test_invalid_callback_raises_descriptive_error(fake_trainer, callback, message):
    with pytest.raises(UserError, match=message):
        tfa_ppo.train(tfa_ppo.PPOConfig(env="Fake"), callbacks=[callback], verbose=False)


def test_early_stopping_persists_until_threshold_is_raised(fake_trainer, capsys):
    scores = [row["eval_return"] for row in train("all", eval_every=10).history()]
    best_index = int(np.argmax(scores))
    assert 0 < best_index < 8
    for _ in range(2):
        assert train(eval_every=10, stop_at_return=scores[best_index]).step == 10 * (best_index + 1)
    assert main.main(["train", "--root_dir=run"]) == 0
    assert f"reached --stop_at_return={scores[best_index]:g}." in capsys.readouterr().out
    assert train(eval_every=10, stop_at_return=scores[best_index] + 1).finished

    expected = next(i for i in range(2, 10) if np.argmax(scores[: i + 1]) <= i - 2)
    train_until_crash(10 * expected, "patient", eval_every=10, stop_patience=2, checkpoint_every=10)
    for _ in range(2):
        assert train("patient", eval_every=10, stop_patience=2).step == 10 * (expected + 1)
    with pytest.raises(UserError, match="add --eval_every"):
        train("other", stop_patience=2)


def test_stop_at_return_without_evaluation_uses_last_100_episodes(fake_trainer):
    def set_increasing_return(trainer, row):
        row.update(episodes=40, episode_return=trainer.step)

    # The last 100 episodes span three iterations, so their mean return is step - 10.
    assert (
        train(
            None, callbacks=[make_callback(on_iteration=set_increasing_return)], stop_at_return=5
        ).step
        == 30
    )
    assert (
        train(
            None, callbacks=[make_callback(on_iteration=set_increasing_return)], stop_at_return=55
        ).step
        == 70
    )


def test_stop_after_seconds_applies_per_invocation(fake_trainer, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    clock_callback = make_callback(on_iteration=lambda trainer, row: now.__setitem__(0, now[0] + 1))
    steps = [train(callbacks=[clock_callback], stop_after_seconds=4).step for _ in range(3)]
    assert steps == [40, 80, 100]


@pytest.mark.parametrize(
    ("env", "worker_count"), [(levels.Drift, 0), (levels.SavingDrift, 0), (levels.Drift, 2)]
)
def test_env_calls_are_replayed_at_original_step_indices(env, worker_count):
    source = environments.create_training_source(tfa_ppo.PPOConfig(env=env))
    generator = np.random.default_rng(0)
    step_inputs = [
        (generator.integers(2, size=2), generator.choice(3, p=[0.6, 0.3, 0.1])) for _ in range(40)
    ]

    def run_steps(batch, step_inputs):
        for actions, call_count in step_inputs:
            for _ in range(call_count):
                batch._pool.change_envs(("harder", (), {"by": 1}))
            yield batch.step(actions).observation.tolist()

    reference_batch = source.batched(2)
    reference_batch.reset()
    expected = list(run_steps(reference_batch, step_inputs))
    # Each segment runs in new environments, restored from the previous segment's state.
    observed, state, changes = [], None, ()
    for start in range(0, 40, 20 if worker_count else 1):
        batch = source.batched(2, workers=worker_count if start else 0)
        batch._pool.changes = changes
        assert batch.set_state(state) is None if state else batch.reset()
        observed += run_steps(batch, step_inputs[start : start + (20 if worker_count else 1)])
        state, changes = batch.get_state(), batch._pool.changes
        batch.close()
    assert observed == expected and expected[-1][0][1] > 10


def test_restarted_episodes_keep_curriculum_level(monkeypatch):
    monkeypatch.setattr(episode_restore, "MAX_REPLAY_STEPS", 1)
    source = environments.create_training_source(tfa_ppo.PPOConfig(env=levels.Drift))
    first, second = source.batched(1), source.batched(1)
    first.reset()
    for _ in range(3):
        first.step([0])
        first._pool.change_envs(("harder", (2,), {}))
    second._pool.changes = first._pool.changes
    assert "Episodes restart" in second.set_state(first.get_state())
    assert second.current_time_step().observation[0, 1] == 7


SMALL_CONFIG = tfa_ppo.PPOConfig(
    env=levels.Drift,
    total_steps=90,
    num_envs=2,
    rollout_steps=8,
    epochs=1,
    hidden_sizes=(4,),
    jit_compile="off",
)


@pytest.mark.slow
def test_multi_agent_curriculum_resumes_exactly(monkeypatch, caplog):
    monkeypatch.setattr("tfa_ppo.training.export.export_agents", lambda *_: [])
    config = dataclasses.replace(SMALL_CONFIG, env=levels.DriftPair, callbacks=[levels.Curriculum])
    reference_run = tfa_ppo.train(dataclasses.replace(config, root_dir="whole"), verbose=False)
    config = dataclasses.replace(config, root_dir="broken")
    assert (
        tfa_ppo.train(config, lambda row: row["level"] < 3, verbose=False).step < reference_run.step
    )
    tfa_ppo.train(config, verbose=False)
    assert (
        fakes.read_untimed_metrics("broken") == fakes.read_untimed_metrics("whole")
        and not caplog.messages
    )
    assert reference_run.metrics["info/level"] >= 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no method 'easier'"),
        ({"env": "CartPole-v1", "env_backend": "graph"}, "cannot reach an in-graph"),
    ],
)
def test_unsupported_call_envs_reports_reason(settings, message):
    caller = make_callback(on_start=lambda trainer: trainer.call_envs("easier"))
    with pytest.raises((UserError, TrainingError), match=message):
        tfa_ppo.train(
            dataclasses.replace(SMALL_CONFIG, **settings), callbacks=[caller], verbose=False
        )


def test_final_evaluation_counts_toward_stop_patience_after_extension(fake_trainer):
    settings = {"eval_every": 30, "stop_patience": 2}
    reference_run = train("long", total_steps=200, **settings)
    assert reference_run.stop_reason
    assert train(total_steps=reference_run.step - 20, **settings).finished
    extended = train(total_steps=200, **settings)
    assert (extended.step, extended.stop_reason) == (
        reference_run.step - 20,
        reference_run.stop_reason,
    )
    assert [row["step"] for row in extended.history() if "eval_return" in row] == [30, 60, 90, 100]
