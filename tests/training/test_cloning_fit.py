"""Tests held-out episodes, the rows on which each head is fitted, and streaming, in cloning."""

import contextlib
import csv
import types
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tree
from gymnasium import spaces

import tfa_ppo
from tests.training import fakes
from tests.training.evaluation_fakes import QUICK
from tfa_ppo._core.entities import EntityAction
from tfa_ppo._core.step_types import FIRST, LAST, MID
from tfa_ppo._logs import sources
from tfa_ppo._logs.batches import LogBatch, concatenate_rows, select_rows
from tfa_ppo.agents.ppo import _cloning, _cloning_data
from tfa_ppo.agents.ppo._cloning_data import Labels, LogStore, Shards
from tfa_ppo.errors import UserError
from tfa_ppo.specs import ArraySpec, BoundedArraySpec
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.warm_start import log_validation, pretraining
from tfa_ppo.trajectories import Trajectory
from tfa_ppo.trajectories import time_step as ts

BINARY_SPEC = BoundedArraySpec((), np.int64, 0, 1)


def create_rows(step_type, observation, action, has_action=None):
    step_type, zeros = np.int32(step_type), np.zeros(len(step_type), np.float32)
    if has_action is None:
        has_action = (step_type != LAST)[:, None].repeat(len(tree.flatten(action)), 1)
    labels = Labels(has_action, np.ones(len(step_type), bool))
    return Trajectory(step_type, observation, action, labels, np.roll(step_type, -1), zeros, zeros)


@pytest.mark.parametrize("sequence_length", [None, 4])
@pytest.mark.parametrize("lengths", [[3001], [1, 2, 7, 30] * 10])
def test_shards_and_held_out_segments_partition_the_steps(lengths, sequence_length, monkeypatch):
    monkeypatch.setattr(_cloning_data, "_SHARD_BYTES", 5000)
    step_type = np.concatenate([[FIRST, *[MID] * (length - 1), LAST] for length in lengths])
    indices, rng = np.arange(len(step_type)), np.random.default_rng(0)
    rows = create_rows(step_type, indices, np.zeros_like(indices))
    with contextlib.closing(LogStore(BINARY_SPEC)) as store:
        for chunk in np.array_split(indices, 7):
            store.append(tree.map_structure(lambda leaf, chunk=chunk: leaf[chunk], rows))
        splits = store.split_segments(bool(sequence_length), rng)
        seen = []
        for segments in splits:
            shards = Shards(store, segments, store.max_shard_rows, sequence_length)
            rollouts = list(shards.iterate(rng))
            assert len({tuple(rollout.weights.shape) for rollout in rollouts}) == 1
            for rollout in rollouts:
                positions = rollout.rows.observation.numpy()
                seen += positions[rollout.weights.numpy() > 0].tolist()
                continues = rollout.rows.step_type.numpy() != FIRST
                assert (
                    not continues[:, 0].any() and (np.diff(positions)[continues[:, 1:]] == 1).all()
                )
    assert sorted(seen) == indices[step_type != LAST].tolist()
    assert len(splits[1].starts) == sum(len(segments.starts) for segments in splits) // 10 > 0
    if len(lengths) > 1:
        assert (step_type[splits[1].starts] == FIRST).all()


def test_head_is_skipped_under_options_where_it_is_constant_and_in_empty_cells():
    spec = {"item": BoundedArraySpec((), np.int64, -1, 3), "size": ArraySpec((), np.float32)}
    # The options are -1 and 0. Under 0, `size` varies only between the two batches.
    batches = [([-1, 0, 1, 2], [8, 1, 5, 5]), ([-1, 0, -1, 3], [8, 2, 0, 5])]
    has_action = np.ones((2, 4, 2), bool)
    has_action[1, 2, 1] = has_action[0, 3, 0] = False
    with contextlib.closing(LogStore(spec, [EntityAction(("item",), (), 2)])) as store:
        for (item, size), mask in zip(batches, has_action, strict=True):
            action = {"item": np.int64(item), "size": np.float32(size)}
            store.append(create_rows([FIRST] * 4, np.zeros(4), action, mask))
        fitted = store.read(np.arange(8)).policy_info.has_action
        scale = _cloning._compute_action_scales(store)[1]
    assert fitted.T.tolist() == [[1, 1, 1, 0, 1, 1, 1, 1], [0, 1, 1, 0, 0, 1, 0, 1]]
    assert scale == pytest.approx(np.std([1, 5, 2, 5]))


def test_overfitted_actor_is_restored_and_held_out_accuracy_is_chance():
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(400, 32)).astype(np.float32)
    actions = rng.integers(2, size=400)
    config = tfa_ppo.PPOConfig(hidden_sizes=(64, 64), batch_size=64, jit_compile="off")
    time_step_spec = ts.time_step_spec(ArraySpec((32,), np.float32))
    agent = agent_factory.build_agent(config, time_step_spec, BINARY_SPEC)
    with contextlib.closing(LogStore(BINARY_SPEC)) as store:
        store.append(create_rows([FIRST] * 400, observations, actions))
        result = _cloning.BehavioralCloning(agent, store, epochs=60, seed=0).run()
    assert result.held_out_steps == 40 and result.selected_epoch < 20
    assert result.accuracies["action"] == pytest.approx(0.5, abs=0.25)
    # The last epoch has memorized the 360 training labels.
    assert np.mean(agent.policy.action(ts.restart(observations, 400)).action == actions) < 0.85


def test_fit_is_logged_with_first_iteration_also_after_resume(tmp_path, monkeypatch):
    fakes.install(monkeypatch)
    monkeypatch.setattr(pretraining, "pretrain", lambda *_: {"pretrain/accuracy/action": 0.75})
    for total_steps in (0, 20):
        config = tfa_ppo.PPOConfig(
            env="Fake", root_dir=tmp_path, pretrain_from="logs", total_steps=total_steps
        )
        run = tfa_ppo.train(config, verbose=False)
    assert [row.get("pretrain/accuracy/action") for row in run.history()] == [0.75, None]


class Orders(gymnasium.Env):
    """Has two items with a level each. An action is no order, or an item and a size."""

    observation_space = spaces.Dict(items=spaces.Box(0, 2, (2, 1)))
    action_space = spaces.Dict(item=spaces.Discrete(3), size=spaces.Box(0, 10, (1,)))

    def reset(self, *, seed=None, options=None):
        return {"items": np.ones((2, 1), np.float32)}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def write_orders(path, idle_size):
    """Writes 90 episodes without rewards, in which each order has the size 2."""
    with open(path, "w", newline="") as file:
        header = ["episode", "items[0,0]", "items[1,0]", "item", "size"]
        rows = [[n, 1, 1, n % 3, 2 if n % 3 else idle_size] for n in range(90)]
        csv.writer(file).writerows([header, *rows])
    return path


def test_log_of_several_shards_is_fitted_without_its_empty_cells(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_cloning_data, "_SHARD_BYTES", 2000)
    settings = {**QUICK, "batch_size": 8, "pretrain_epochs": 20, "total_steps": 0}
    path = write_orders(tmp_path / "log.csv", idle_size="")
    run = tfa_ppo.train(tfa_ppo.PPOConfig(env=Orders, pretrain_from=path, **settings))
    # All rows have one observation, so a placeholder in the empty cells would shift the mean.
    assert run.predict(Orders().reset()[0])[0]["size"] == pytest.approx([2], abs=0.1)
    assert run.metrics["pretrain/relative_error/size"] < 0.05
    assert "pretrain/explained_variance" not in run.metrics
    assert "on 9 held-out steps: item has" in capsys.readouterr().err


def test_entity_actions_setting_excludes_constant_size_of_no_order(tmp_path):
    config = tfa_ppo.PPOConfig(env=Orders, entity_actions="item:items", **QUICK)
    with contextlib.ExitStack() as cleanup:
        trainer = cleanup.enter_context(contextlib.closing(trainer_factory.create_trainer(config)))
        files = [write_orders(tmp_path / "log.csv", idle_size=8)]
        store = pretraining._load_logs(files, trainer.agents["policy"], config, cleanup)
        [rows] = store.iterate_chunks(1000)
    assert rows.action["size"][rows.policy_info.has_action[:, 1], 0].tolist() == [2] * 60


def read_in_batches(monkeypatch, rows, has_action, action_spec, splitter=None):
    """Validates `rows` as a table whose reader yields one row at a time."""
    rows = rows._replace(policy_info=())
    spec = tree.map_structure(lambda leaf: ArraySpec(leaf.shape[1:], leaf.dtype), rows)
    agent = types.SimpleNamespace(
        collect_data_spec=spec._replace(action=action_spec),
        collect_policy=types.SimpleNamespace(observation_and_action_constraint_splitter=splitter),
    )
    batches = [
        LogBatch(*select_rows((rows, has_action), slice(n, n + 1)), True, np.array([n + 2]))
        for n in range(len(rows.step_type))
    ]
    monkeypatch.setattr(log_validation, "_CHUNK_BYTES", 1)
    monkeypatch.setattr(sources, "read_batches", lambda *_, **__: batches)
    chunks = log_validation.read_valid_rows(Path("log.csv"), agent, tfa_ppo.PPOConfig(), None)
    return concatenate_rows(list(chunks))


def test_episodes_continue_across_chunks(monkeypatch):
    rows = create_rows([MID, MID, LAST, LAST, FIRST, MID, MID], np.arange(7), np.zeros(7, int))
    rows.next_step_type[5] = FIRST  # A reset cuts the episode.
    rows = read_in_batches(monkeypatch, rows, np.ones(7, bool), BINARY_SPEC)
    assert rows.observation.tolist() == [0, 1, 2, 4, 5, 6]
    assert rows.step_type.tolist() == [FIRST, MID, LAST, FIRST, MID, FIRST]


def test_conditional_mask_rejects_logged_action_but_not_empty_cell(monkeypatch):
    spec = {"a": BINARY_SPEC, "b": BINARY_SPEC}
    masks = {"a": np.ones((3, 2), bool), "b": np.tile(np.eye(2, dtype=bool), (3, 1, 1))}  # b == a
    rows = create_rows([FIRST] * 3, masks, {"a": np.array([1, 1, 0]), "b": np.array([1, 0, 1])})

    def read(has_a, has_b):
        has_action = {"a": np.array(has_a, bool), "b": np.array(has_b, bool)}
        return read_in_batches(monkeypatch, rows, has_action, spec, lambda masks: ((), masks))

    assert read([1, 1, 0], [1, 0, 1]).policy_info.has_action.tolist() == [[1, 1], [1, 0], [0, 0]]
    with pytest.raises(UserError, match=r"Row 4 of log\.csv .* mask forbids"):
        read([1, 1, 1], [1, 0, 1])
