"""Tests `collect` and `pretrain_from`."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tree

import tfa_ppo
from tests.multi_agent.fake_envs import Nim, Shifts
from tests.training import evaluation_fakes
from tests.training.evaluation_fakes import QUICK, Walk
from tests.training.quiz import Quiz
from tfa_ppo._logs.sources import find_logs
from tfa_ppo.cli.main import main
from tfa_ppo.drivers.py_driver import PyDriver
from tfa_ppo.environments.gym_wrapper import GymWrapper
from tfa_ppo.errors import UserError
from tfa_ppo.policies.random_py_policy import RandomPyPolicy
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.warm_start import pretraining
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.utils import example_encoding_dataset as records

FAKES_MODULE = "tests.training.evaluation_fakes"


def read_rows(file):
    dataset = records.load_tfrecord_dataset(file, as_trajectories=True, add_batch_dim=False)
    return tree.map_structure(np.asarray, next(iter(dataset.batch(10_000))))


def pretrain_run(logs, env=Walk, **settings):
    """Returns a run pretrained on `logs`, by default with no PPO steps."""
    settings = {"total_steps": 0, **QUICK, **settings}
    return tfa_ppo.train(tfa_ppo.PPOConfig(env=env, pretrain_from=logs, **settings), verbose=False)


@pytest.fixture(scope="module")
def walk_logs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logs") / "walks"
    tfa_ppo.collect(evaluation_fakes.walk, directory, 40, env=Walk, num_envs=3)
    return directory


def test_logs_contain_complete_episodes_distinct_from_evaluation(walk_logs):
    rows = read_rows(walk_logs / "policy.tfrecord")
    result = json.loads((walk_logs / "collection.json").read_text())["result"]
    starts = np.flatnonzero(rows.is_first())
    assert sorted(np.add.reduceat(rows.reward, starts)) == sorted(result["returns"])
    assert np.array_equal(rows.next_step_type, np.roll(rows.step_type, -1))
    displacements = np.diff(rows.observation[:, 0])[rows.step_type[:-1] != ts.StepType.LAST]
    assert displacements == pytest.approx(np.full(result["logged_steps"]["policy"], 0.5), abs=1e-5)
    assert np.array_equal(rows.discount == 0, rows.next_step_type == ts.StepType.LAST)
    evaluated = tfa_ppo.evaluate(evaluation_fakes.walk, 40, env=Walk)
    assert evaluated["info/final/start"] != result["info/final/start"]


def test_failed_collect_leaves_no_files_and_existing_logs_are_kept(walk_logs, tmp_path):
    actions = iter([0] * 100)
    with pytest.raises(UserError, match="StopIteration"):
        tfa_ppo.collect(lambda o: next(actions), tmp_path / "logs", env=Walk)
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="exists already"):
        tfa_ppo.collect(evaluation_fakes.walk, walk_logs, env=Walk)


@pytest.mark.slow
def test_find_logs_rejects_newer_format_for_any_path(walk_logs, tmp_path):
    copy = shutil.copytree(walk_logs, tmp_path / "copy")
    metadata_path = copy / "collection.json"
    assert find_logs(tmp_path) == [copy / "policy.tfrecord"]
    metadata_path.write_text(
        json.dumps(json.loads(metadata_path.read_text()) | {"version": 2, "tfa_ppo": "9.0"})
    )
    for source in (tmp_path, copy, copy / "policy.tfrecord"):
        with pytest.raises(UserError, match=r"collection\.json has .* format 2.*tfa_ppo 9\.0"):
            find_logs(source)
    metadata_path.write_text("{")
    with pytest.raises(UserError, match=r"Cannot read .*collection\.json"):
        find_logs(copy)


def test_pretraining_fits_normalizer_actor_and_critic(walk_logs):
    run = pretrain_run(
        walk_logs, gamma=0.9, normalize_rewards=False, batch_size=16, pretrain_epochs=150
    )
    policy, rows = run.agents["policy"].collect_policy, read_rows(walk_logs / "policy.tfrecord")
    observations = rows.observation[rows.step_type != ts.StepType.LAST]
    normalized = policy.observation_normalizer.normalize(observations).numpy()
    assert (normalized.mean(), normalized.std()) == pytest.approx((0, 1), abs=1e-3)
    steps = ts.restart(np.float32([[1.25], [2.75], [4.25]]), 3)  # 8, 5 and 2 steps from the end.
    expected = [-(1 - 0.9**n) / (1 - 0.9) for n in (8, 5, 2)]
    assert policy.value(steps).numpy() == pytest.approx(expected, abs=0.3)
    run_probabilities = policy.distribution(steps).action.probs_parameter()[:, 1].numpy()
    assert run_probabilities == pytest.approx(0.02, abs=0.01)  # PPO can still explore action 1.


class QuizPolicy:
    cue = None

    def __call__(self, observation):
        encoded_cue = observation["observation"]
        self.cue = (
            2 * encoded_cue["high"] + encoded_cue["low"][0][0] if self.cue is None else self.cue
        )
        choice = self.cue if observation["action_mask"][self.cue] else (self.cue + 1) % 3
        return {"choice": choice, "force": [0.5]}


class FixedMaskQuiz(Quiz):
    """Masks the same answer for every cue, so the policy need not observe the mask."""

    def _observe(self):
        observation, _ = super()._observe()
        self._legal[:] = [1, 1, 0]
        return observation, {"action_mask": self.get_flat_mask()}


@pytest.mark.slow
def test_cloned_policy_with_masks_nested_spaces_and_memory_persists_after_ppo(tmp_path):
    # Six steps, so that the cue is carried from one training sequence into the next.
    env_settings = {"env": FixedMaskQuiz}
    env_settings["env_kwargs"] = {
        "observation": "nested",
        "action": "dict",
        "mask": "info",
        "delay": 5,
    }
    assert tfa_ppo.collect(QuizPolicy, tmp_path / "logs", 30, **env_settings)["mean_return"] == 1
    network = {"memory": "gru", "memory_size": 16, "sequence_length": 4, "rollout_steps": 64}
    run = pretrain_run(
        tmp_path / "logs", **env_settings, **network, pretrain_epochs=300, total_steps=300
    )
    assert run.evaluate(30)["mean_return"] == 1
    state = run.agents["policy"].collect_policy.get_state()
    [log_std] = [value for name, value in state.items() if "log_std" in name]
    assert log_std == pytest.approx(run.config.log_std_init, abs=0.05)


@pytest.mark.slow
def test_turn_based_cloning_uses_only_scripted_policy_actions(tmp_path):
    env_settings = {"env": Nim, "env_kwargs": {"stones": 7, "first": "A"}}
    tfa_ppo.collect(evaluation_fakes.perfect_nim, tmp_path / "logs", 20, **env_settings)
    rows = read_rows(tmp_path / "logs" / "policy.tfrecord")
    valid_mask = rows.step_type != ts.StepType.LAST
    assert np.array_equal(
        rows.action[valid_mask], rows.observation["observation"][valid_mask, 0] % 3 == 2
    )
    assert np.count_nonzero(rows.is_first()) == 2 * 20 + 20
    run = pretrain_run(
        tmp_path / "logs", **env_settings, hidden_sizes=(64, 64), pretrain_epochs=900
    )
    assert tfa_ppo.compare([evaluation_fakes.perfect_nim, run], 40).rows[1]["verdict"] == "same"


@pytest.mark.slow
def test_each_group_is_pretrained_from_its_own_file(tmp_path, caplog):
    env_settings = {
        "env": Shifts,
        "groups": {"early": ["a"], "late": ["b"]},
        "centralized_critic": True,
    }
    scripted_policy = lambda observation, agent: [0.05, 0.05] if agent == "a" else [-0.05, 1]  # noqa: E731
    result = tfa_ppo.collect(scripted_policy, tmp_path, 3, **env_settings)
    assert result["logged_steps"] == {"early": 6, "late": 15}
    (tmp_path / "early.tfrecord.spec").unlink()
    run = pretrain_run(tmp_path, **env_settings, pretrain_epochs=600)
    assert "no logs of the group early" in caplog.text
    step = ts.restart({"observation": np.float32([[0]]), "global_state": np.float32([[0, 2]])}, 1)
    actions = [run.agents[name].policy.action(step).action[0] for name in ("early", "late")]
    assert np.array(actions) == pytest.approx(np.array([[0, 0], [-0.05, 0.1]]), abs=0.01)
    with pytest.raises(UserError, match=r"named after none of the groups \(x, y\)"):
        pretrain_run(tmp_path, **{**env_settings, "groups": {"x": ["a"], "y": ["b"]}})


@pytest.mark.slow
def test_pretrained_run_resumes_without_logs_and_supports_collect(walk_logs, tmp_path, capsys):
    logs = shutil.copytree(walk_logs, tmp_path / "logs")
    config = tfa_ppo.PPOConfig(
        env=f"{FAKES_MODULE}:Walk", pretrain_from=logs, pretrain_epochs=2, total_steps=40, **QUICK
    )
    reference_run = tfa_ppo.train(config, verbose=False)
    directory = tmp_path / "run"
    assert not tfa_ppo.train(
        dataclasses.replace(config, root_dir=directory), lambda _: False
    ).finished
    shutil.rmtree(logs)
    assert main(["train", f"--root_dir={directory}"]) == 0
    np.testing.assert_equal(
        *(
            run.agents["policy"].get_state()["policy"]
            for run in (reference_run, tfa_ppo.load_run(directory))
        )
    )
    assert main(["collect", str(directory), f"--output={logs}", "--episodes=9", "--nogreedy"]) == 0
    assert "over 9 sampled episodes" in capsys.readouterr().out
    assert set(read_rows(logs / "policy.tfrecord").action) == {0, 1}


def write_log(path, rows):
    spec = tree.map_structure(lambda leaf: tf.TensorSpec(leaf.shape[1:], leaf.dtype), rows)
    with records.TFRecordObserver(path, spec, py_mode=True) as observer:
        for row in range(len(tree.flatten(rows)[0])):
            observer(tree.map_structure(lambda leaf: leaf[row], rows))  # noqa: B023


@pytest.mark.slow
def test_pretraining_reads_driver_logs_with_partial_episodes(tmp_path, capsys):
    env = GymWrapper(Walk())
    policy = RandomPyPolicy(env.time_step_spec(), env.action_spec())
    with records.TFRecordObserver(tmp_path / "a", policy.trajectory_spec, py_mode=True) as observer:
        PyDriver(env, policy, [observer], max_steps=50).run(env.reset())
    rows = read_rows(tmp_path / "a")
    # No boundary rows, a start within an episode, other dtypes, and a policy's info.
    rows = tree.map_structure(lambda leaf: leaf[rows.step_type != ts.StepType.LAST][1:], rows)
    rows = rows._replace(action=np.int32(rows.action), observation=np.float64(rows.observation))
    write_log(tmp_path / "more" / "b", rows._replace(policy_info={"logit": rows.reward}))
    config = {"pretrain_from": tmp_path, "pretrain_epochs": 1, "total_steps": 0, **QUICK}
    tfa_ppo.train(tfa_ppo.PPOConfig(env=Walk, **config))
    assert "Cloning 99 logged steps" in capsys.readouterr().err


def test_incompatible_logs_raise_descriptive_error(walk_logs, tmp_path):
    trainer = trainer_factory.create_trainer(tfa_ppo.PPOConfig(env=Walk, **QUICK))
    rows = tree.map_structure(lambda leaf: leaf[:5], read_rows(walk_logs / "policy.tfrecord"))
    cases = {
        r"has observation \[2\] where this run has observation \[1\]": rows._replace(
            observation=np.tile(rows.observation, 2)
        ),
        r"Row 0 .* holds 3, which lies outside \[0, 1\]": rows._replace(action=rows.action + 3),
        "0.5, which the spec's int64 cannot hold": rows._replace(action=rows.action + 0.5),
        "Row 0 .* has nan in reward": rows._replace(reward=rows.reward * np.nan),
        "does not hold Trajectory rows": {"observation": rows.observation},
        "is empty": tree.map_structure(lambda leaf: leaf[:0], rows),
        "damaged": rows,
    }
    trainer.config = dataclasses.replace(trainer.config, pretrain_from=tmp_path)
    with pytest.raises(UserError, match="has no logs"):
        pretraining.pretrain(trainer, print)
    for message, invalid_rows in cases.items():
        write_log(file := tmp_path / "log", invalid_rows)
        if invalid_rows is rows:
            file.write_bytes(file.read_bytes()[:-5] + b"wrong")
        with pytest.raises(UserError, match=message):
            pretraining.pretrain(trainer, print)
    trainer.close()
