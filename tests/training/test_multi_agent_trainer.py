import copy
import dataclasses

import keras
import numpy as np
import pytest
import tree

import tfa_ppo
from tests.multi_agent.fake_envs import LAST, QUICK, Nim, Scramble, Shifts, record_blocks
from tfa_ppo import MultiAgentTrainer, PPOConfig
from tfa_ppo._storage import state_file
from tfa_ppo._storage.migrations import FileFormat
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.trajectories import time_step as ts


def test_training_uses_only_active_agent_steps_and_ignores_padding():
    config = PPOConfig(env=Shifts, rollout_steps=5, centralized_critic=True, **QUICK)
    with MultiAgentTrainer(config) as trainer:
        agent, blocks = trainer.agents["policy"], record_blocks(trainer)
        before = agent.get_state()
        metrics = trainer.train_one_step()
        rows, weights, final_time_step = blocks[0]
        assert metrics["agent_steps"] == weights.sum() == 7
        assert rows.reward[weights > 0].tolist() == [1, 2, 1, 2, 3, 4, 5]
        assert metrics["approx_kl"] < 1e-9  # Although the environment clips actions.

        after, corrupted_rows = agent.get_state()["policy"], copy.deepcopy(rows)
        for leaf in tree.flatten(
            [corrupted_rows.observation, corrupted_rows.action, corrupted_rows.reward]
        ):
            leaf[weights == 0] = 50
        agent.set_state(before)
        agent.train(corrupted_rows, weights, final_time_step)
        assert agent.statistics()["loss"] == metrics["loss"]
        np.testing.assert_equal(agent.get_state()["policy"], after)

        sample_observations = {"a": [1.0]}
        early_outputs, late_outputs = (
            trainer.get_actions(sample_observations, state=[t, 2], greedy=True) for t in (0, 4)
        )
        np.testing.assert_equal(early_outputs[:2], late_outputs[:2])
        assert early_outputs[2]["a"] != late_outputs[2]["a"]  # Only the critic reads the state.
        assert set(early_outputs[1]["a"]) == {"mean", "stddev"}
        with pytest.raises(UserError, match="pass state="):
            trainer.get_actions(sample_observations)


@pytest.mark.parametrize("agent", [None, "tfa_ppo.agents:PPOClipAgent"])  # Row layouts differ.
def test_pending_turns_train_once_with_accumulated_reward_and_unit_ratio(agent):
    env = Scramble()
    settings = {"memory": "lstm", "memory_size": 4, "opponent_pool_size": 0, "learning_rate": 0.05}
    settings["agent"] = agent
    with MultiAgentTrainer(PPOConfig(env=env, rollout_steps=5, **settings, **QUICK)) as trainer:
        blocks = record_blocks(trainer)
        updates = [trainer.train_one_step() for _ in range(12)]
    # With one minibatch per update, approx_kl is relative to the behavior policy.
    assert {update["gradient_steps"] for update in updates} == {1}
    assert max(update["approx_kl"] for update in updates) < 1e-9
    trained = [
        transition
        for rows, weights, _ in blocks
        for transition in zip(
            rows.observation["move"][weights > 0, 0],
            rows.action[weights > 0],
            rows.reward[weights > 0],
            strict=True,
        )
    ]
    moves = [move for move, _, _ in trained]
    assert len(moves) == len(set(moves)) > 30
    assert set(env.credit) - set(moves) <= set(env.open.values())
    assert trained == [(move, env.actions[move], env.credit[move]) for move in moves]


@pytest.fixture(scope="module")
def nim_run(tmp_path_factory):
    config = PPOConfig(
        env=Nim,
        root_dir=str(tmp_path_factory.mktemp("nim") / "run"),
        total_steps=1200,
        rollout_steps=16,
        learning_rate=0.05,
        opponent_pool_size=3,
        snapshot_every=2,
        eval_every=1200,
        **{**QUICK, "num_envs": 8},
    )
    return tfa_ppo.train(config, verbose=False)


def test_self_play_learns_winning_move_for_both_agents(nim_run):
    observations = {
        "observation": np.float32([[2, 0], [2, 1]]),
        "action_mask": np.ones((2, 2), np.int8),
    }
    step = ts.restart(observations, batch_size=2)
    distribution = nim_run.agents["policy"].sampling_policy.distribution(step).action
    assert np.all(distribution.probs_parameter().numpy()[:, 1] > 0.9)


def test_loaded_run_evaluates_both_agents_against_random_and_snapshots(nim_run):
    run = tfa_ppo.load_run(nim_run.root_dir, eval_env_kwargs={"first": "A"})
    result = run.evaluate(200)
    assert len(run._snapshots) == 3
    for opponent in ("vs_random", "vs_snapshots"):
        assert result[f"{opponent}/A/win"] == 1
        assert result[f"{opponent}/B/win"] + result[f"{opponent}/B/loss"] == pytest.approx(1)
        assert result[f"{opponent}/A/games"] + result[f"{opponent}/B/games"] == 200
        assert f"eval_{opponent}/B/draw" in nim_run.history()[-1]
    # A random first player loses half its games; a trained one loses almost none.
    assert 0.35 < result["vs_random/B/win"] < 0.65
    assert result["vs_snapshots/B/win"] < 0.15
    assert result["mean_return"] == pytest.approx(result["vs_random/B/win"])
    assert (nim_run.root_dir / "saved_model" / "saved_model.pb").exists()
    with pytest.raises(UserError, match="video does not work with several agents"):
        run.evaluate(1, video="game.mp4")


SELF_PLAY = PPOConfig(
    env=Nim,
    env_kwargs={"stones": 9},
    rollout_steps=7,
    memory="gru",
    memory_size=4,
    learning_rate=0.05,
    snapshot_every=4,
    pool_probability=0.6,
    **{**QUICK, "num_envs": 4},
)


@pytest.fixture(scope="module")
def self_play_trainer():
    with MultiAgentTrainer(SELF_PLAY) as trainer:
        yield trainer


def test_snapshot_is_independent_of_current_weights(self_play_trainer):
    self_play_trainer.train_one_step()
    step = self_play_trainer._multi_agent_rollouts.env_batch.batches["policy"].time_step
    snapshot, opponents = (
        self_play_trainer.snapshots[0],
        self_play_trainer._multi_agent_rollouts._opponent_pool._opponent_networks,
    )

    def compute_logits(policy):
        return policy.distribution(step, policy.get_initial_state(4)).action.logits.numpy()

    opponents.load(snapshot, 0)
    frozen, live = (
        opponents.players["policy"].policy,
        self_play_trainer.agents["policy"].sampling_policy,
    )
    before = compute_logits(frozen), compute_logits(live)
    for _ in range(3):
        self_play_trainer.train_one_step()
    opponents.load(snapshot, 0)
    np.testing.assert_equal(compute_logits(frozen), before[0])
    assert not np.allclose(compute_logits(live), before[1])


def test_frozen_opponent_actions_are_excluded_from_training(self_play_trainer):
    first = self_play_trainer.step
    trained = sum(self_play_trainer.train_one_step()["agent_steps"] for _ in range(30))
    # Half the moves of 60% of the games are the opponent's.
    assert 0.6 < trained / (self_play_trainer.step - first) < 0.8


def test_opponent_pool_memory_and_unfinished_episodes_resume_exactly(self_play_trainer, tmp_path):
    def continue_training(trainer):
        rows = [trainer.train_one_step() for _ in range(5)]
        untimed_rows = [{k: v for k, v in row.items() if not k.endswith("_s")} for row in rows]
        return untimed_rows, trainer.get_state()

    for _ in range(6):
        self_play_trainer.train_one_step()
    state = self_play_trainer.get_state()
    assert state["waiting"] and state["pool"]["is_rival"].any() and len(state["snapshots"]) > 1
    state_file.save(tmp_path / "state", state, FileFormat("test"))
    with MultiAgentTrainer(self_play_trainer.config) as resumed:
        assert resumed.set_state(state_file.load(tmp_path / "state", FileFormat("test"))) == []
        resumed.get_actions({"A": [3, 0]}, infos={"A": {}})  # Must not affect training.
        np.testing.assert_equal(continue_training(resumed), continue_training(self_play_trainer))


def test_get_actions_applies_masks_keeps_state_and_reports_invalid_input(self_play_trainer):
    sample_observations, infos = {"A": [5, 0], "B": [1, 1]}, {"A": {}, "B": {"action_mask": [1, 0]}}
    actions, first, values = self_play_trainer.get_actions(
        sample_observations, infos=infos, first=True
    )
    assert (actions["B"], first["B"].tolist(), set(values)) == (0, [1, 0], {"A", "B"})
    assert self_play_trainer.get_actions(sample_observations, infos=infos)[2] != values
    assert self_play_trainer.get_actions(sample_observations, infos=infos, first=True)[2] == values
    for observations, case_infos, message in [
        ({"C": [1, 1]}, infos, "Unknown agent 'C'"),
        (sample_observations, None, "pass infos"),
        ({"A": [np.nan, 0]}, infos, "agent A holds NaN"),
        (sample_observations, {**infos, "B": {"action_mask": [0, 0]}}, "agent B allows no action"),
    ]:
        with pytest.raises(UserError, match=message):
            self_play_trainer.get_actions(observations, infos=case_infos)


def test_active_turn_without_legal_action_reports_agent(self_play_trainer):
    state, batch = (
        self_play_trainer.get_state(),
        self_play_trainer._multi_agent_rollouts.env_batch.batches["policy"],
    )
    slot = np.flatnonzero(batch.time_step.step_type != LAST)[-1]
    batch.time_step.observation["action_mask"][slot] = 0
    with pytest.raises(TrainingError, match=f"agent [AB] in environment {slot} allows no action"):
        self_play_trainer.train_one_step()
    self_play_trainer.set_state(state)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frame_stack": 2}, "frame_stack=2 does not work with several agents"),
        ({"devices": 2}, "does not take devices"),
        ({"workers": 2}, "does not take workers"),
        ({"env_backend": "envpool"}, "env_backend=envpool does not work"),
        ({"pool_probability": 0.5}, "pool_probability=0.5 needs a turn-based"),
        ({"group_settings": {"other": {}}}, "names 'other'"),
        ({"group_settings": {"policy": {"gama": 1}}}, "Unknown setting 'gama'.*gamma"),
        ({"group_settings": {"policy": {"rollout_steps": 4}}}, "rollout_steps cannot differ"),
        ({"group_settings": {"policy": {"gamma": 2}}}, "Bad value 2 for gamma"),
        ({"env": "CartPole-v1"}, "not a PettingZoo environment"),
        ({"init_from": "elsewhere"}, "does not take init_from"),
        ({"env": lambda env=Shifts(): env}, "the same object twice"),  # noqa: B008
        ({"group_settings": {"policy": {"hidden_sizes": [10**7] * 2}}}, "weights needs about"),
    ],
)
def test_invalid_settings_raise_descriptive_error(settings, message):
    with pytest.raises(UserError, match=message):
        MultiAgentTrainer(dataclasses.replace(PPOConfig(env=Shifts), **settings))


def test_groups_have_separate_weights_and_settings():
    groups, settings = {"one": ["a"], "two": ["b"]}, {"two": {"hidden_sizes": [3]}}
    trainer = trainer_factory.create_trainer(
        PPOConfig(env=Shifts, groups=groups, group_settings=settings, **QUICK)
    )
    trainer.close()
    for group, width in [("one", 8), ("two", 3)]:
        shapes = [leaf.shape for leaf in trainer.agents[group].get_state()["policy"].values()]
        assert (1, width) in shapes
        assert trainer.describe()["groups"][group]["settings"]["hidden_sizes"] == [width]


@pytest.mark.parametrize("has_settings", [True, False])
def test_set_state_restores_networks_of_state_with_other_defaults(has_settings):
    config = PPOConfig(env=Shifts, rollout_steps=5, groups={"one": ["a"], "two": ["b"]}, **QUICK)
    old_defaults = {"layer_norm": False, "desired_kl": 0}
    group_settings = {"one": old_defaults, "two": {} if has_settings else old_defaults}
    with (
        MultiAgentTrainer(dataclasses.replace(config, group_settings=group_settings)) as saved,
        MultiAgentTrainer(config) as loaded,
    ):
        assert loaded.config.layer_norm and loaded.config.desired_kl
        state = saved.get_state()
        if not has_settings:  # As release 1.1.0 returned it.
            del state["settings"], state["options"]
        assert loaded.set_state(state) == []
        np.testing.assert_equal(loaded.get_state(), saved.get_state())
        assert loaded.get_state()["settings"]["two"]["layer_norm"] == has_settings


def test_trainer_warns_that_root_dir_is_unused(caplog):
    MultiAgentTrainer(PPOConfig(env=Shifts, root_dir="unused", **QUICK)).close()
    assert "root_dir needs tfa_ppo.train" in caplog.text


class GlobalRngShifts(Shifts):
    """Samples rewards from NumPy's global RNG."""

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: np.random.random() for agent in rewards}, *rest


def test_seeded_trainer_is_isolated_from_global_rng():
    config = PPOConfig(env=GlobalRngShifts, rollout_steps=12, **QUICK)
    with MultiAgentTrainer(config) as first_trainer, MultiAgentTrainer(config) as second_trainer:
        before = np.random.get_state()
        first = first_trainer.train_one_step()["episode_return"]
        np.testing.assert_equal(np.random.get_state(), before)
        np.random.random()
        assert second_trainer.train_one_step()["episode_return"] == first
        assert first_trainer.train_one_step()["episode_return"] != first


class CustomActor(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(2)

    def call(self, observation):
        return self.dense(observation)


@pytest.mark.slow
def test_class_in_group_settings_is_stored_by_name(tmp_path):
    settings = {"policy": {"actor_network": CustomActor, "epochs": np.int64(1)}}
    config = PPOConfig(
        env=Nim, root_dir=tmp_path, total_steps=4, rollout_steps=4, group_settings=settings, **QUICK
    )
    trained, loaded = tfa_ppo.train(config, verbose=False), tfa_ppo.load_run(tmp_path)
    assert loaded.config.group_settings["policy"]["actor_network"] == f"{__name__}:CustomActor"
    assert loaded.evaluate(4) == trained.evaluate(4)
    assert tfa_ppo.train(config, verbose=False).finished
