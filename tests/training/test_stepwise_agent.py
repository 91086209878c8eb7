import pathlib

import keras
import numpy as np
import pytest

from tfa_ppo import PPOConfig, StepwiseAgent
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories import time_step as ts

SMALL_SETTINGS = {"state_size": 2, "action_size": 2, "hidden_sizes": (8,), "jit_compile": "off"}
STATE = np.array([1.0, 0.0])


def spy_on_train(agent, monkeypatch):
    calls, train = [], agent.agent.train

    def record_train_call(rows, **options):
        calls.append((rows, options["final_time_step"]))
        return train(rows, **options)

    monkeypatch.setattr(agent.agent, "train", record_train_call)
    return calls


def run_steps(agent, steps, *, done=True, reward=float):
    actions = []
    for step in range(steps):
        state = np.array([step % 2, 1.0])
        actions.append(agent.select_action(state))
        agent.store_transition(state, actions[-1], reward(actions[-1]), done and step == steps - 1)
    return actions


@pytest.fixture(scope="module")
def shared_agent():
    return StepwiseAgent(PPOConfig(epochs=1), **SMALL_SETTINGS)


def test_first_minibatch_has_unit_ratio_and_reports_statistics(shared_agent):
    assert shared_agent.get_statistics() == {}
    for _ in range(2):
        assert all(type(action) is int for action in run_steps(shared_agent, 9))
        statistics = shared_agent.update()
        assert statistics["approx_kl"] == pytest.approx(0, abs=1e-7)
    assert {"policy_loss", "value_loss", "entropy"} <= statistics.keys()
    assert statistics == shared_agent.get_statistics()


def test_terminal_steps_and_time_limits_become_boundary_rows(shared_agent, monkeypatch):
    calls = spy_on_train(shared_agent, monkeypatch)
    shared_agent.store_transition([1, 1], 0, 1.0, True)
    shared_agent.store_transition([2, 2], 1, 2.0, True, truncated=True, next_state=[3, 3])
    shared_agent.update()
    rows = calls[0][0]
    assert rows.step_type.tolist() == [[0, 2, 0, 2]]
    assert rows.discount[0, ::2].tolist() == [0, 1]
    assert rows.observation[0, 3].tolist() == [3, 3]


def test_mid_episode_update_loses_no_transition(shared_agent, monkeypatch):
    calls = spy_on_train(shared_agent, monkeypatch)
    for reward in (1, 2, 3):
        shared_agent.store_transition([reward, 0], 0, reward, False)
    shared_agent.update()
    shared_agent.store_transition([4, 0], 0, 4, False, next_state=[5, 0])
    shared_agent.update()
    shared_agent.store_transition([5, 0], 0, 5, True)
    shared_agent.update()
    assert [rows.reward[0].tolist() for rows, _ in calls] == [[1, 2], [3, 4], [5, 0]]
    assert [final_time_step.observation[0, 0] for _, final_time_step in calls[:2]] == [3, 5]
    assert [final_time_step.step_type[0] for _, final_time_step in calls] == [1, 1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.select_action([0, 0, 0]), r"state has shape \(3,\); the agent needs \(2,\)"),
        (lambda a: a.store_transition(STATE, 2, 0, False), "action is 2"),
        (lambda a: a.store_transition(STATE, 0.5, 0, False), "action is 0.5"),
        (lambda a: a.store_transition(STATE, 0, np.nan, False), "reward"),
        (lambda a: a.store_transition(STATE, 0, 1e300, False), "reward .* finite float32"),
        (lambda a: a.store_transition(STATE, 0, 0, True, truncated=True), "next_state"),
        (lambda a: a.select_action((STATE, {})), "state is a ragged tuple"),
        (lambda a: a.store_transition(STATE, 0, 0, [True, False]), "done has shape"),
        (lambda a: StepwiseAgent(**SMALL_SETTINGS, frame_stack=2), "frame_stack"),
        (lambda a: a.update(progress=2), "progress is 2"),
        (lambda a: StepwiseAgent(state_size=2), "action_size"),
        (lambda a: StepwiseAgent(**SMALL_SETTINGS, memory="lstm"), "memory"),
        (lambda a: StepwiseAgent(**SMALL_SETTINGS, learning_rat=1), "learning_rate"),
    ],
)
def test_invalid_input_raises_and_stores_nothing(shared_agent, call, message):
    with pytest.raises(UserError, match=message):
        call(shared_agent)
    with pytest.raises(UserError, match="nothing to learn from"):
        shared_agent.update()


def test_store_transition_raises_at_capacity():
    agent = StepwiseAgent(**SMALL_SETTINGS, capacity=3)
    run_steps(agent, 2)
    with pytest.raises(UserError, match="capacity is 3"):
        run_steps(agent, 1)


def test_continuous_actions_are_clipped_but_trained_unclipped(monkeypatch):
    agent = StepwiseAgent(
        **SMALL_SETTINGS, action_bounds=(-0.1, 0.1), log_std_init=0.0, learning_rate=0.01
    )
    calls = spy_on_train(agent, monkeypatch)
    for _ in range(8):
        for _ in range(64):
            action = agent.select_action(STATE)
            assert np.abs(action).max() <= np.float32(0.1)
            agent.store_transition(STATE, action, action[0] - action[1], True)
        agent.update()
    assert np.abs(calls[0][0].action).max() > 0.11
    np.testing.assert_allclose(agent.select_action(STATE, greedy=True), [0.1, -0.1])


def test_actor_class_receives_sizes_and_is_trained():
    class Actor(keras.Model):
        def __init__(self, state_size, action_size):
            super().__init__()
            instances.append(self)
            self.sizes, self.layer = (state_size, action_size), keras.layers.Dense(action_size)

        def call(self, states):
            return self.layer(states)

    instances = []
    agent = StepwiseAgent(
        **SMALL_SETTINGS | {"action_size": 3}, actor_network=Actor, learning_rate=0.05
    )
    for _ in range(5):
        for _ in range(32):
            action = agent.select_action(STATE)
            agent.store_transition(STATE, action, float(action == 2), True)
        agent.update()
    assert [actor.sizes for actor in instances] == [(2, 3)]
    assert np.argmax(instances[0].layer.bias) == agent.select_action(STATE, greedy=True) == 2


def test_loaded_agent_continues_identically_to_saved_agent(tmp_path, shared_agent):
    first, second = shared_agent, StepwiseAgent(**SMALL_SETTINGS, epochs=1, seed=1)
    run_steps(first, 6)
    first.update(progress=0.9)
    run_steps(first, 3, done=False)
    first.save(tmp_path / "agent")
    second.load(tmp_path / "agent")
    assert run_steps(first, 20) == run_steps(second, 20)
    assert first.update() == second.update()
    np.testing.assert_equal(first.agent.get_state(), second.agent.get_state())

    other = StepwiseAgent(**SMALL_SETTINGS | {"hidden_sizes": (4,)})
    with pytest.raises(UserError, match="does not fit"):
        other.load(tmp_path / "agent")
    with pytest.raises(UserError, match="Cannot read"):
        other.load(tmp_path / "missing")


def test_action_selected_before_save_is_stored_unclipped_after_load(tmp_path):
    first, second = (
        StepwiseAgent(**SMALL_SETTINGS, action_bounds=(-1e-4, 1e-4), log_std_init=3.0)
        for _ in range(2)
    )
    action = first.select_action(STATE)
    first.save(tmp_path / "agent")
    second.load(tmp_path / "agent")
    for agent in (first, second):
        agent.store_transition(STATE, action, 1.0, True)
    stored = [agent._transitions.buffer.gather_all().action for agent in (first, second)]
    assert np.array_equal(*stored) and np.abs(stored[1]).max() > 2e-4


def test_load_adopts_clips_and_encoding_of_version_1_file(tmp_path, caplog):
    def get_normalizer_settings(agent):
        return (
            agent.config.observation_clip,
            agent.config.reward_clip,
            agent.config._options.encoding.variance_epsilon,
        )

    stored = pathlib.Path(__file__).parents[1] / "release/stored/1.0.0/stepwise.agent"
    sizes = {**SMALL_SETTINGS, "state_size": 3, "hidden_sizes": [4], "continuous": True}
    first, second = StepwiseAgent(**sizes), StepwiseAgent(**sizes, reward_clip=3)
    first.load(stored)
    assert get_normalizer_settings(first) == (10, 10, 1e-8)
    first.save(tmp_path / "agent")
    second.load(tmp_path / "agent")
    assert (
        get_normalizer_settings(second) == (10, 3, 1e-8)
        and "saved with reward_clip=10.0" in caplog.text
    )
    with pytest.raises(UserError, match="activation=tanh, not relu"):
        StepwiseAgent(**sizes, activation="relu").load(tmp_path / "agent")

    third = StepwiseAgent(**sizes)
    agent = third.agent
    with pytest.raises(UserError, match=r"reward_clip=10\.0.* requires a new PPOAgent"):
        third.load(stored)
    assert third.agent is agent
    fourth = StepwiseAgent(**sizes, reward_clip=10)
    agent = fourth.agent
    with pytest.raises(UserError, match=r"variance_epsilon=1e-08.*call load before"):
        fourth.load(stored)
    assert fourth.agent is agent


def test_load_adopts_networks_of_file_with_other_defaults(tmp_path):
    settings = {**SMALL_SETTINGS, "continuous": True}
    saved, loaded = (
        StepwiseAgent(**settings, layer_norm=False, desired_kl=0),
        StepwiseAgent(**settings, seed=1),
    )
    assert loaded.config.layer_norm and loaded.config.desired_kl
    saved.save(tmp_path / "agent")
    loaded.load(tmp_path / "agent")
    assert (loaded.config.layer_norm, loaded.config.activation, loaded.config.desired_kl) == (
        False,
        "tanh",
        0,
    )
    np.testing.assert_equal(*(agent.select_action(STATE, greedy=True) for agent in (saved, loaded)))


def test_truncation_bootstraps_value_but_termination_does_not():
    """One-step episodes with reward 1 have value 1 if terminated, 1 / (1 - gamma) if truncated."""
    agent = StepwiseAgent(**SMALL_SETTINGS, gamma=0.5, learning_rate=0.02, normalize_rewards=False)
    states = np.eye(2, dtype=np.float32)
    for _ in range(30):
        for state, truncated in zip(states, (False, True), strict=True):
            action = agent.select_action(state)
            agent.store_transition(state, action, 1.0, True, truncated=truncated, next_state=state)
        agent.update()
    values = agent.agent.collect_policy.value(ts.restart(states, 2))
    np.testing.assert_allclose(values, [1, 2], atol=0.15)


def test_seed_determines_actor_class_weights():
    class Actor(keras.Sequential):
        def __init__(self, inputs=1, outputs=1):
            super().__init__([keras.Input([inputs]), keras.layers.Dense(outputs)])

    first, repeated, other = (
        StepwiseAgent(3, 2, actor_network=Actor, seed=seed).agent.actor_net.get_weights()
        for seed in (0, 0, 1)
    )
    np.testing.assert_equal(first, repeated)
    assert any((a != b).any() for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize(
    "name", ["callbacks", "pretrain_from", "stop_at_return", "stop_patience", "stop_after_seconds"]
)
def test_constructor_rejects_training_loop_settings(name):
    with pytest.raises(UserError, match=name):
        StepwiseAgent(4, 2, **{name: "1"})


def test_constructor_rejects_init_from():
    with pytest.raises(UserError, match="does not support init_from='run'"):
        StepwiseAgent(4, 2, init_from="run")
