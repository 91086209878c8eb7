import contextlib
import decimal
import functools
import time

import numpy as np
import pytest
import tree
from gymnasium import spaces
from mpe2 import simple_spread_v4
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import wrappers

from tests.multi_agent.fake_envs import FIRST, LAST, MID, Nim, Shifts, open_env_batch
from tfa_ppo._env_runtime import step_info
from tfa_ppo._env_runtime.multi_agent.pettingzoo_adapters import ParallelEnvAdapter
from tfa_ppo._env_runtime.pools.pool import InlinePool
from tfa_ppo._env_runtime.pools.process_pool import ProcessPool, ShardConfig
from tfa_ppo._storage import state_file
from tfa_ppo._storage.migrations import FileFormat
from tfa_ppo.errors import TrainingError, UserError


def collect_sequences(env_batch, actions):
    """Applies `actions`, and returns each agent's (step type, reward, discount, first feature)s."""
    turns_by_agent = {agent_slot.name: [] for agent_slot in env_batch.agent_slots}
    for action in actions:
        rows, present, step = env_batch.batches["policy"]
        numbers = tree.flatten(step.observation)[-1]
        for slot in np.flatnonzero(present):
            turn = (*(leaf[slot] for leaf in step[:3]), numbers[slot].flat[0])
            turns_by_agent[env_batch.agent_slots[rows[slot]].name].append(turn)
        env_batch.step({"policy": np.array([action] * len(rows))})
    return turns_by_agent


def step_randomly(env_batch, steps, seed):
    random, spec = np.random.default_rng(seed), env_batch.groups["policy"].action_spec
    for _ in range(steps):
        step = env_batch.batches["policy"].time_step
        masks = [None] * len(step.reward)
        if isinstance(step.observation, dict):
            masks = [mask if mask.any() else None for mask in step.observation["action_mask"]]
        env_batch.step(
            {"policy": np.array([step_info.sample_legal_action(spec, m, random) for m in masks])}
        )
    return tree.flatten(env_batch.batches)


def test_loser_receives_final_reward_on_last_turn():
    with open_env_batch(Nim, env_kwargs={"first": "A"}) as env_batch:
        turns_by_agent = collect_sequences(env_batch, [0, 0, 0, 0])
    assert [turn[:3] for turn in turns_by_agent["A"]] == [(FIRST, 0, 1), (LAST, -1, 0)]
    assert [turn[:3] for turn in turns_by_agent["B"]] == [(FIRST, 0, 1), (LAST, 1, 0)]
    assert env_batch.steps == 2


def test_agent_without_turn_has_return():
    with open_env_batch(Nim, env_kwargs={"first": "A"}) as env_batch:
        turns_by_agent = collect_sequences(env_batch, [1])
        finished = [item for _ in range(2) for item in env_batch.step({"policy": np.array([0])})]
    assert turns_by_agent["B"] == []
    assert [item.episode.returns for item in finished] == [{0: 1, 1: -1}]


def test_info_mask_is_added_to_observation():
    with open_env_batch(Nim) as env_batch:
        env_batch.step({"policy": np.array([0])})
        observation = env_batch.batches["policy"].time_step.observation
    assert observation["action_mask"].tolist() == [[1, 0]]
    assert observation["observation"][0, 0] == 1


def test_rejoining_agent_starts_new_sequence():
    with open_env_batch(
        Shifts, env_kwargs={"shifts": {"a": [0, 3], "b": [0, 1, 2, 3]}}
    ) as env_batch:
        turns_by_agent = collect_sequences(
            env_batch, [[5.0, -5.0]] * 5
        )  # The environment checks the clipping.
    assert [turn[:2] for turn in turns_by_agent["a"]] == [
        (FIRST, 0),
        (LAST, 1),
        (FIRST, 0),
        (LAST, 4),
    ]
    assert [turn[0] for turn in turns_by_agent["b"]] == [FIRST, MID, MID, MID, LAST]


@pytest.mark.parametrize(
    ("ending", "last"),
    [("terminated", (LAST, 2, 0, 0)), ("truncated", (LAST, 2, 1, 2)), ("silent", (LAST, 2, 0, 0))],
)
def test_only_truncated_agent_bootstraps(ending, last):
    with open_env_batch(Shifts, env_kwargs={"ending": ending}) as env_batch:
        assert collect_sequences(env_batch, [[0, 0]] * 3)["a"][-1] == last


def test_max_episode_steps_truncates_parallel_episode():
    with open_env_batch(Shifts, max_episode_steps=3) as env_batch:
        assert collect_sequences(env_batch, [[0, 0]] * 5)["b"][3:] == [
            (LAST, 3, 1, 3),
            (FIRST, 0, 1, 0),
        ]


def test_max_episode_steps_truncates_all_turn_based_agents():
    with open_env_batch(
        Nim, env_kwargs={"stones": 9, "first": "A"}, max_episode_steps=3
    ) as env_batch:
        turns_by_agent = collect_sequences(env_batch, [0] * 7)
    assert turns_by_agent["A"] == [
        (FIRST, 0, 1, 9),
        (MID, 0, 1, 7),
        (LAST, 0, 1, 6),
        (FIRST, 0, 1, 9),
    ]
    assert turns_by_agent["B"] == [(FIRST, 0, 1, 8), (LAST, 0, 1, 6)]


def test_parallel_and_turn_based_apis_give_equal_rewards():
    returns = []
    for make_env in (simple_spread_v4.parallel_env, simple_spread_v4.env):
        with open_env_batch(make_env, env_kwargs={"max_cycles": 4}) as env_batch:
            turns_by_agent = collect_sequences(env_batch, [1] * (15 if env_batch.turn_based else 5))
        returns.append(
            {agent: [turn[:3] for turn in turns] for agent, turns in turns_by_agent.items()}
        )
    assert returns[0] == returns[1]
    assert returns[0]["agent_0"][-1][::2] == (LAST, 1)


class StatefulNim(Nim):
    def get_state(self):
        return {key: value for key, value in vars(self).items() if key != "random"}

    def set_state(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("initial_steps", [0, 6, 9, 27])
@pytest.mark.parametrize(
    ("env", "replay"),
    [(tictactoe.env, True), (simple_spread_v4.parallel_env, True), (StatefulNim, False)],
)
def test_episodes_in_progress_resume_exactly(env, replay, initial_steps, tmp_path):
    settings = {"num_envs": 2, "resume_replay": replay}
    with (
        open_env_batch(env, **settings) as uninterrupted,
        open_env_batch(env, **settings) as resumed,
    ):
        step_randomly(uninterrupted, initial_steps, seed=0)
        state_file.save(tmp_path / "state", uninterrupted.get_state(), FileFormat("test"))
        assert resumed.set_state(state_file.load(tmp_path / "state", FileFormat("test"))) is None
        for steps in (0, 12):
            np.testing.assert_equal(
                *(step_randomly(batch, steps, 1) for batch in (uninterrupted, resumed))
            )
        assert resumed.steps == uninterrupted.steps


class Unseeded(Nim):
    def observe(self, agent):
        return np.random.default_rng().random(2)


@pytest.mark.parametrize(
    ("env", "replay", "reason"),
    [(Unseeded, True, "differs from the checkpoint"), (Nim, False, "switched off")],
)
def test_unreplayable_episodes_restart_with_reason(env, replay, reason):
    with open_env_batch(env, env_kwargs={"stones": 9}, resume_replay=replay) as env_batch:
        step_randomly(env_batch, 3, seed=0)
        assert reason in env_batch.set_state(env_batch.get_state())
        assert env_batch.batches["policy"].time_step.step_type.tolist() == [FIRST]


@pytest.mark.parametrize(
    ("inject_fault", "error", "message"),
    [
        (
            lambda o, r: r.update(b=np.nan),
            TrainingError,
            "environment 0 .* agent b's reward is nan",
        ),
        (lambda o, r: o.update(b=[np.inf]), TrainingError, "agent b in environment 0 holds inf"),
        (lambda o, r: o.update(b=[1, 2]), UserError, r"agent b's observation has shape \(2,\)"),
        (lambda o, r: o.update(b=[1e39]), UserError, r"agent b's observation .* value 1e\+39"),
        (lambda o, r: r.update(b="1"), UserError, "agent b's reward holds '1'"),
        (lambda o, r: r.update(b=1e39), UserError, r"agent b's reward is 1e\+39"),
        (lambda o, r: r.update(c=1), UserError, "'c' is not among its possible_agents"),
        (lambda o, r: 1 / 0, TrainingError, "environment 0 failed in step: ZeroDivisionError"),
        (lambda o, r: time.sleep(30), TrainingError, "environment 0 hung"),
    ],
)
def test_error_names_environment_and_agent(inject_fault, error, message):
    env = functools.partial(Shifts, fault=inject_fault)
    timeout = 0.5 if "hung" in message else 300
    with open_env_batch(env, env_timeout=timeout) as env_batch, pytest.raises(error, match=message):
        collect_sequences(env_batch, [[0, 0]])


@pytest.mark.parametrize("reward", [np.ones(1), True, decimal.Decimal(1), np.float16(1)])
def test_reward_accepts_any_real_number_type(reward):
    env = functools.partial(Shifts, fault=lambda _, rewards: rewards.update(b=reward))
    with open_env_batch(env) as env_batch:
        assert [turn[1] for turn in collect_sequences(env_batch, [[0, 0]] * 3)["b"]] == [0, 1, 1]


def test_termination_flag_must_be_scalar_boolean():
    class Parallel(Shifts):
        def step(self, actions):
            observations, rewards, _, truncations, infos = super().step(actions)
            return observations, rewards, {"b": "no"}, truncations, infos

    class TurnBased(Nim):
        def _move(self, agent, action):
            super()._move(agent, action)
            self.truncations = dict.fromkeys(self.agents, (False, False))

    for env, action in ((Parallel, [0, 0]), (TurnBased, 0)):
        with (
            open_env_batch(env) as env_batch,
            pytest.raises(UserError, match=r"agent .'s t.* one truth"),
        ):
            collect_sequences(env_batch, [action])


def test_out_of_bounds_category_logs_warning(caplog):
    class NarrowSpaceEnv(Shifts):
        def observation_space(self, agent):
            return spaces.MultiDiscrete([2])

    with open_env_batch(NarrowSpaceEnv) as env_batch:
        collect_sequences(env_batch, [[0, 0]] * 2)
    assert "b's observation holds 2, outside its bounds" in caplog.text


class RewardingNim(StatefulNim):
    """Each move adds `direct_reward` to `last()`, and `step_reward` to `rewards`."""

    def __init__(self, direct_reward, step_reward, clears=True):
        super().__init__(stones=5, first="A")
        self.direct_reward, self.step_reward, self.clears = direct_reward, step_reward, clears

    def _move(self, agent, action):
        super()._move(agent, action)
        self.rewards = {item: self.step_reward * (item == agent) for item in self.agents}
        self._cumulative_rewards[agent] *= not self.clears
        self._cumulative_rewards[agent] += self.direct_reward


@pytest.mark.parametrize("step_limit", [None, 4])
@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("reward_options", [(3, 0, True), (0, 3, True), (0, 3, False)])
def test_reward_counts_once_from_rewards_or_last(reward_options, replay, step_limit, caplog):
    settings = {"max_episode_steps": step_limit, "resume_replay": replay}
    with open_env_batch(functools.partial(RewardingNim, *reward_options), **settings) as env_batch:
        before = collect_sequences(env_batch, [0] * 3)
        state = env_batch.get_state()
    with open_env_batch(functools.partial(RewardingNim, *reward_options), **settings) as env_batch:
        assert env_batch.set_state(state) is None
        after = collect_sequences(env_batch, [0] * (3 if step_limit else 4))
    assert [turn[1] for turn in before["A"] + after["A"]] == [0, 3, 3, 3][: 3 if step_limit else 4]
    assert [turn[1] for turn in before["B"] + after["B"]] == [0, 3, 3]
    assert not caplog.messages


def test_inconsistent_rewards_and_last_log_one_warning(caplog):
    with open_env_batch(functools.partial(RewardingNim, 3, 1)) as env_batch:
        collect_sequences(env_batch, [0] * 7)
    (message,) = caplog.messages
    assert "gives agent A a reward of 4, but its env.rewards sum to 1" in message


def test_wrapper_rewards_apply_inside_pettingzoo_wrapper():
    class Doubled(wrappers.BaseWrapper):
        rewards = property(lambda self: {k: 2 * v for k, v in self.env.rewards.items()})

    with open_env_batch(
        lambda: wrappers.OrderEnforcingWrapper(Doubled(Nim(first="A")))
    ) as env_batch:
        assert collect_sequences(env_batch, [1, 0])["A"][-1][:2] == (LAST, 2)


def test_illegal_move_ends_episode_in_pettingzoo_wrapper():
    with open_env_batch(tictactoe.env) as env_batch:
        assert collect_sequences(env_batch, [0] * 4)["player_2"][-1][:2] == (LAST, -1)


def test_incompatible_set_state_falls_back_to_replay():
    class TwoArgumentSetState(StatefulNim):
        def set_state(self, stones, player):
            raise AssertionError

    with open_env_batch(TwoArgumentSetState, env_kwargs={"stones": 9}) as env_batch:
        expected = step_randomly(env_batch, 3, seed=0)
        assert env_batch.set_state(env_batch.get_state()) is None
        np.testing.assert_equal(tree.flatten(env_batch.batches), expected)


def test_environments_run_in_worker_processes():
    def make_pool():
        adapter = ParallelEnvAdapter(Shifts(), 0, max_steps=None, replay=True, with_state=False)
        return InlinePool(lambda _: adapter, range(1), None)

    with contextlib.closing(ProcessPool([ShardConfig(make_pool, 1)])) as pool:
        pool.call("set_agent_slots", *pool.call("start", True))
        pool.call("reset")
        (position,) = pool.call("step", dict.fromkeys([0, 1], np.zeros(2)))
    assert position.turns[1][:2] == (MID, 1)


def test_unremoved_terminated_agent_raises():
    class NeverRemovesAgents(Nim):
        def _was_dead_step(self, action):
            pass

    with (
        open_env_batch(NeverRemovesAgents) as env_batch,
        pytest.raises(UserError, match="_was_dead_step"),
    ):
        collect_sequences(env_batch, [1])


def test_centralized_critic_requires_state():
    with pytest.raises(UserError, match="centralized_critic needs a state"):
        open_env_batch(Nim, centralized_critic=True)


class MixedSpacesEnv(Shifts):
    def action_space(self, agent):
        return spaces.Discrete(2 if agent.startswith("ant") else 3)


MIXED = {"shifts": {"ant_0": [0], "bee_0": [0], "ant_1": [0]}}


def test_agents_with_equal_spaces_share_group_by_default():
    with open_env_batch(MixedSpacesEnv, env_kwargs=MIXED) as env_batch:
        assert {name: g.agent_indices for name, g in env_batch.groups.items()} == {
            "ant": [0, 2],
            "bee": [1],
        }


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"g": ["ant_0", "ant_1"]}, r"\['bee_0'\] are in no group"),
        ({"g": ["ant_0", "ant_1", "bee_0"]}, "'ant_0' and 'bee_0' .* different spaces"),
        ({"g": ["ant_0"], "h": ["ant_0"]}, "'ant_0' is in groups 'g' and 'h'"),
        ({"g": ["wasp"]}, "lists 'wasp'"),
        ({"g": "ant_0"}, "list its agents"),
        ({"g/h": ["ant_0"]}, "not a valid directory name"),
    ],
)
def test_invalid_groups_raise(groups, message):
    with pytest.raises(UserError, match=message):
        open_env_batch(MixedSpacesEnv, env_kwargs=MIXED, groups=groups)
