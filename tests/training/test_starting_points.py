"""Tests `init_from`, zero-step runs, `Run.save`, setting changes on resume and `overwrite`."""

import dataclasses
import functools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfa_ppo
from tests.training import fakes, levels
from tests.training.test_loop import assert_matches_uninterrupted_run, train, train_until_crash
from tfa_ppo.agents import PPOClipAgent
from tfa_ppo.cli import main
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.sequential import Sequential
from tfa_ppo.specs import BoundedTensorSpec
from tfa_ppo.training import export
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.trajectories import time_step as ts

SMALL_CONFIG = tfa_ppo.PPOConfig(
    env=levels.Drift, total_steps=0, num_envs=2, rollout_steps=4, epochs=1, jit_compile="off"
)


@pytest.fixture(autouse=True)
def _use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(export, "export_agents", lambda *_: [])


@pytest.fixture
def fake_trainer(monkeypatch):
    fakes.install(monkeypatch)


def train_real_agent(**settings):
    return tfa_ppo.train(dataclasses.replace(SMALL_CONFIG, **settings), verbose=False)


def get_weights(run):
    return run.agents["policy"].weights.tolist()


def test_init_from_accepts_checkpoint_run_or_matching_seed(fake_trainer):
    source = train("all/seed_3", seed=3, eval_every=20, activation="relu")
    best, earlier = (tfa_ppo.load_run("all/seed_3", entry) for entry in ("best", 90))
    assert len({tuple(get_weights(run)) for run in (source, best, earlier)}) == 3
    for init_source, expected in [
        ("all/seed_3@best", best),
        ("all/seed_3@90", earlier),
        ("all/seed_3/checkpoints/step-000000000090.ckpt", earlier),
        ("all@best", best),
        (source, source),
        (tfa_ppo.load_run("all/seed_3", "best"), best),
    ]:
        initialized_run = train(None, init_from=init_source, total_steps=0, seed=3)
        assert (get_weights(initialized_run), initialized_run.config.activation) == (
            get_weights(expected),
            "relu",
        )


def test_run_initialized_from_object_resumes_with_or_without_object(fake_trainer):
    source = train(None)
    train_until_crash(50, init_from=source)
    train_until_crash(70, init_from=source)
    assert main.main(["train", "--root_dir=run"]) == 0
    assert_matches_uninterrupted_run(init_from=source)
    with pytest.raises(UserError, match="init_from was a Python object"):
        tfa_ppo.train(dataclasses.replace(tfa_ppo.load_run("run").config, root_dir="other"))


def test_zero_step_run_is_saved_and_extends_like_uninterrupted_run(fake_trainer, tmp_path, capsys):
    assert main.main(["train", "--env=Fake", "--root_dir=run", "--total_steps=0"]) == 0
    assert "Saved the run at step 0" in capsys.readouterr().out
    assert (tmp_path / "run/saved_model/step").read_text() == "0"
    zero_step_run = train(total_steps=0)
    assert (zero_step_run.step, zero_step_run.finished, zero_step_run.history()) == (0, True, [])
    train()
    assert_matches_uninterrupted_run()


def test_in_memory_run_has_history_and_can_be_saved_and_resumed(fake_trainer):
    callback_rows = []
    run = pickle.loads(pickle.dumps(train(None, callback_rows.append, total_steps=50)))
    run.history()[0].clear()
    assert run.history() == callback_rows
    with pytest.raises(UserError, match="name a directory"):
        run.save()
    run.save("run")
    train()
    assert_matches_uninterrupted_run()


def test_modified_weights_are_saved_in_place_or_to_new_directory(fake_trainer, tmp_path):
    train()
    run = tfa_ppo.load_run("run")
    run.agents["policy"].weights[:] = 7
    run.save("copy")
    assert fakes.read_weights("copy") == [7] * 3 != fakes.read_weights("run")
    run.save()
    assert [entry["step"] for entry in tfa_ppo.load_run("run").changes] == [100]
    for directory in ("run", "copy"):
        assert train(directory, total_steps=110).agents["policy"].updates == 11
    assert fakes.read_untimed_metrics("run") == fakes.read_untimed_metrics("copy")

    before = fakes.read_contents(tmp_path)
    with pytest.raises(UserError, match="not of this run's step, 100"):
        run.save()
    with pytest.raises(UserError, match="pass overwrite=True"):
        run.save("copy")
    run.agents["policy"].weights[0] = np.nan
    with pytest.raises(TrainingError, match="NaN"):
        run.save("copy", overwrite=True)
    assert fakes.read_contents(tmp_path) == before


@pytest.mark.parametrize("choice", [{"checkpoint": "best"}, {"num_envs": 3}])
def test_run_without_training_state_saves_only_policies(fake_trainer, choice):
    train(eval_every=20)
    run = tfa_ppo.load_run("run", **choice)
    run.save("copy")
    assert get_weights(tfa_ppo.load_run("copy")) == get_weights(run)
    with pytest.raises(UserError, match="no training to continue"):
        train("copy", total_steps=200, num_envs=run.config.num_envs)


def test_setting_change_requires_allow_changes_once_and_records_step(
    fake_trainer, tmp_path, caplog
):
    train(learning_rate=0.1, eval_every=20, stop_patience=9)
    resume_command = ["train", "--root_dir=run", "--total_steps=140", "--learning_rate=0.5"]
    with pytest.raises(UserError, match="add --allow_changes"):
        train(learning_rate=0.5)
    assert main.main([*resume_command, "--allow_changes", "--gamma=0.5"]) == 2
    assert main.main([*resume_command, "--allow_changes"]) == 0
    assert tfa_ppo.load_run("run", "best").step < 100
    assert main.main([*resume_command, "--total_steps=160", "--learning_rate=0.7"]) == 2
    assert (
        main.main(
            [*resume_command, "--total_steps=160", "--env_kwargs={'a': 1}", "--allow_changes"]
        )
        == 0
    )
    assert tfa_ppo.load_run("run", "best").step == 160
    assert [tuple(entry.values()) for entry in tfa_ppo.load_run("run").changes] == [
        (100, "learning_rate", "0.1", "0.5"),
        (140, "env_kwargs", "{}", '{"a": 1}'),
    ]
    text = (tmp_path / "run/flags.txt").read_text()
    assert "# At step 100, learning_rate changed from 0.1 to 0.5.\n" in text
    assert main.main(["train", "--flagfile=run/flags.txt", "--root_dir=repeated"]) == 0


def test_setting_change_applies_after_crash_before_checkpoint(fake_trainer, monkeypatch):
    changed_settings, set_state = [], fakes.FakeTrainer.set_state

    def record_set_state(trainer, state):
        changed_settings.append(state["changed"])
        return set_state(trainer, state)

    monkeypatch.setattr(fakes.FakeTrainer, "set_state", record_set_state)
    train_until_crash(30)
    with monkeypatch.context() as patch:
        patch.setattr(tfa_ppo, "train", functools.partial(tfa_ppo.train, allow_changes=True))
        train_until_crash(40, env_kwargs={"a": 1})
    train_until_crash(60, env_kwargs={"a": 1})
    assert [entry["step"] for entry in train(env_kwargs={"a": 1}).changes] == [30]
    assert changed_settings == [["env_kwargs"], ["env_kwargs"], []]


def test_only_changeable_group_settings_may_change(fake_trainer):
    config = train(group_settings={"policy": {"gamma": 0.5}}).config
    replace_config = functools.partial(dataclasses.replace, config, total_steps=110)
    with pytest.raises(UserError, match="or another --root_dir"):
        tfa_ppo.train(replace_config(group_settings={"policy": {"gamma": 0.6}}), allow_changes=True)
    config = replace_config(group_settings={"policy": {"gamma": 0.5, "epochs": 2}})
    assert tfa_ppo.train(config, allow_changes=True).changes[0]["setting"] == "group_settings"


@pytest.mark.parametrize("old_schedule", ["constant", "linear"])
@pytest.mark.parametrize("new_schedule", ["constant", "linear"])
def test_new_learning_rate_replaces_stored_rate_and_keeps_moments(old_schedule, new_schedule):
    def make_trainer(rate, schedule):
        settings = {"learning_rate": rate, "learning_rate_schedule": schedule, "hidden_sizes": ()}
        trainer_instance = trainer_factory.create_trainer(
            dataclasses.replace(SMALL_CONFIG, env=levels.SavingDrift, **settings)
        )
        return trainer_instance, trainer_instance.agents["policy"]._optimizer

    (old_trainer, old_optimizer), (resumed_trainer, new_optimizer) = (
        make_trainer(1, old_schedule),
        make_trainer(2, new_schedule),
    )
    old_optimizer.iterations.assign(5)
    old_optimizer.variables[-1].assign([[3], [3]])
    warnings = resumed_trainer.set_state(
        {**old_trainer.get_state(), "changed": ["learning_rate", "env_kwargs"]}
    )
    assert [
        float(x)
        for x in (
            new_optimizer.learning_rate,
            new_optimizer.iterations,
            new_optimizer.variables[-1][0, 0],
        )
    ] == [
        2,
        5,
        3,
    ]
    assert "env_kwargs changed" in warnings[0]
    old_trainer.close()
    resumed_trainer.close()


def test_overwrite_replaces_run_only_after_successful_iteration(
    fake_trainer, tmp_path, monkeypatch
):
    train(total_steps=200, gamma=0.5)
    (tmp_path / "run/notes.md").write_text("mine")
    (tmp_path / "run/export/onnx").mkdir(parents=True)
    command = ["train", "--env=Fake", "--root_dir=run", "--total_steps=100", "--overwrite"]
    before = fakes.read_contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(fakes.FakeTrainer, "train_one_step", lambda self: 1 / 0)
        tfa_ppo.train(tfa_ppo.PPOConfig(env="Fake", root_dir="run"), overwrite=True)
    assert fakes.read_contents(tmp_path) == before
    assert main.main(command) == 0
    assert_matches_uninterrupted_run()
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-000000000100.ckpt"]
    assert (tmp_path / "run/notes.md").exists() and not (tmp_path / "run/export").exists()
    assert "overwrite" not in (tmp_path / "run/flags.txt").read_text()

    (tmp_path / "run/run.json").unlink()
    before = fakes.read_contents(tmp_path)
    assert main.main(command) == 2 and fakes.read_contents(tmp_path) == before


def make_time_steps(observations):
    return ts.restart(tf.constant(observations, tf.float32), batch_size=len(observations))


def assert_same_outputs(first, second):
    steps = make_time_steps(np.random.default_rng(0).normal(0, 0.05, (16, 2)))
    outputs = [
        (agent.collect_policy.distribution(steps).action.logits, agent.collect_policy.value(steps))
        for agent in (first, second)
    ]
    for actual, expected in zip(*outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def test_init_from_agent_inherits_network_settings():
    agent = train_real_agent(hidden_sizes=(3,), activation="elu", seed=1).agents["policy"]
    assert_same_outputs(train_real_agent(init_from=agent).agents["policy"], agent)
    with pytest.raises(UserError, match=r"--activation=tanh \(the run has elu\)"):
        train_real_agent(init_from=agent, activation="tanh")


def test_init_from_rejects_group_with_different_activation():
    pair_settings = {
        "env": levels.DriftPair,
        "hidden_sizes": (2,),
        "groups": {"a": ["left"], "b": ["right"]},
    }
    source = train_real_agent(**pair_settings, group_settings={"b": {"activation": "elu"}})
    with pytest.raises(UserError, match="the run has elu"):
        train_real_agent(**pair_settings, init_from=source)
    with pytest.raises(UserError, match="init_from is one agent"):
        train_real_agent(**pair_settings, init_from=source.agents["a"])


def test_init_from_user_built_agent_copies_policy_without_sharing_variables():
    spec, choice = tf.TensorSpec([2]), BoundedTensorSpec([], tf.int64, 0, 1)
    actor = ActorDistributionNetwork(spec, choice, fc_layer_params=[3], activation_fn=tf.nn.tanh)
    critic = Sequential([keras.layers.Dense(2, "relu"), keras.layers.Dense(1)])
    agent = PPOClipAgent(ts.time_step_spec(spec), choice, None, actor, critic, num_epochs=1)
    # With this small variance, the normalizer's epsilon and clip affect the output.
    agent.update_observation_normalizer(np.float32([[0.01, 0.2], [-0.01, 0.21], [0, 0.22]]))
    run = train_real_agent(init_from=agent, root_dir="run")
    assert_same_outputs(run.agents["policy"], agent)
    assert not {id(v) for v in run.agents["policy"].collect_policy.variables()} & {
        id(v) for v in agent.collect_policy.variables()
    }
    assert train_real_agent(init_from=agent, root_dir="run").finished
    # The run stores the built-in actor by name; the custom critic must be passed again.
    loaded = tfa_ppo.load_run("run", critic_network=critic.copy())
    assert_same_outputs(loaded.agents["policy"], agent)
    with pytest.raises(UserError, match=r"hidden_sizes=.* does not fit the given agent"):
        train_real_agent(init_from=agent, hidden_sizes=(4,))


def test_history_warns_when_run_directory_was_overwritten(fake_trainer, caplog):
    first = train(eval_every=30)
    train(eval_every=30, total_steps=120)
    assert len(first.history()) == 10 and not caplog.text
    tfa_ppo.train(dataclasses.replace(first.config, seed=1), overwrite=True, verbose=False)
    first.history()
    assert "no longer holds this run's metrics" in caplog.text
