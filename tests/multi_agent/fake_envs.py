"""Small PettingZoo environments with known expected results."""

import contextlib
import functools
from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.multi_agent import _groups
from tfa_ppo.training.components import environments
from tfa_ppo.training.config import PPOConfig

FIRST, MID, LAST = 0, 1, 2
QUICK = {"hidden_sizes": (8,), "jit_compile": "off", "epochs": 1, "num_envs": 1}


def open_env_batch(env, num_envs=1, **settings):
    config = PPOConfig(env=env, **settings)
    source = EnvironmentSource(
        env, env_kwargs=config.env_kwargs, max_episode_steps=config.max_episode_steps
    )
    form_groups = functools.partial(_groups.form_groups, requested_groups=config.groups)
    env_batch = environments.open_multi_agent_batch(config, source, num_envs, form_groups)
    return contextlib.closing(env_batch)


def record_blocks(trainer, group="policy"):
    """Returns a list that records the arguments of each `train` call of the agent of `group`."""
    agent, blocks = trainer.agents[group], []
    train = agent.train

    def record_and_train(experience, weights, final_time_step):
        blocks.append((experience, weights, final_time_step))
        return train(experience, weights, final_time_step=final_time_step)

    agent.train = record_and_train
    return blocks


class _TurnBased(AECEnv):
    metadata: ClassVar = {}

    def _reset_agents(self, seed):
        self.random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            self._was_dead_step(action)
        else:
            self._move(self.agent_selection, action)
            self._accumulate_rewards()


class Nim(_TurnBased):
    """Action 0 takes one stone and action 1 two. The last stone wins. The mask is in `info`."""

    def __init__(self, stones=2, first=None):
        self.possible_agents = ["A", "B"]
        self._start, self._first = stones, first

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.stones, agent == "B"], np.float32)

    def reset(self, seed=None, options=None):
        self._reset_agents(seed)
        self.stones = self._start
        self._select_agent(self._first or "AB"[self.random.integers(2)])

    def _select_agent(self, agent):
        self.agent_selection = agent
        self.infos[agent] = {"action_mask": np.array([self.stones > 0, self.stones > 1])}

    def _move(self, agent, action):
        other = "B" if agent == "A" else "A"
        self.stones -= action + 1
        assert self.stones >= 0, "an illegal move"
        if not self.stones:
            self.rewards = {agent: 1, other: -1}
            self.terminations = dict.fromkeys(self.agents, True)
        self._select_agent(other)


class Stalemate(Nim):
    """In the environment with index 3, agent B has no legal move."""

    def __init__(self, index):
        super().__init__(stones=9, first="A")
        self._has_empty_mask = index == 3

    def _select_agent(self, agent):
        super()._select_agent(agent)
        if self._has_empty_mask and agent == "B":
            self.infos[agent] = {"action_mask": np.zeros(2, bool)}


class Scramble(_TurnBased):
    """Three agents move in a random order, and every move rewards all of them.

    The observation contains the move's index. `credit[move]` is the reward of its agent from that
    move to the agent's next one. `open` has each agent's latest move, whose credit may still grow.
    """

    def __init__(self):
        self.possible_agents = ["x", "y", "z"]
        self.credit, self.open, self.actions = {}, {}, {}

    def observation_space(self, agent):
        return spaces.Dict(move=spaces.Box(0, 1e6, (1,)), noise=spaces.Box(0, 1, (2,)))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return {"move": [len(self.credit)], "noise": self._noise}

    def reset(self, seed=None, options=None):
        self._reset_agents(seed)
        self.open = {}
        self._select_next_agent()

    def _select_next_agent(self):
        self._noise = self.random.random(2)
        self.agent_selection = self.possible_agents[self.random.integers(3)]

    def _move(self, agent, action):
        move = len(self.credit)
        self.open[agent], self.credit[move], self.actions[move] = move, 0, action
        self.rewards = {name: int(self.random.integers(-3, 4)) + action for name in self.agents}
        for name, latest_move in self.open.items():
            self.credit[latest_move] += self.rewards[name]
        if self.random.random() < 0.1:
            self.terminations = dict.fromkeys(self.agents, True)
        self._select_next_agent()


class Shifts(ParallelEnv):
    """Each agent acts at its times in `shifts`, observes the time, and gets time + 1 as reward."""

    metadata: ClassVar = {}

    def __init__(self, shifts=None, ending="terminated", fault=None):
        self._shifts = shifts or {"a": [0, 1], "b": [0, 1, 2, 3, 4]}
        self.possible_agents = list(self._shifts)
        self._ending, self._fault = ending, fault

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Box(-0.1, 0.1, (2,))

    def state(self):
        return np.array([self.time, len(self.agents)])

    def reset(self, seed=None, options=None):
        self.time = 0
        self._update_agents()
        return {agent: [0.0] for agent in self.agents}, {}

    def _update_agents(self):
        self.agents = [agent for agent, times in self._shifts.items() if self.time in times]

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(agent).contains(a) for agent, a in actions.items())
        self.time += 1
        self._update_agents()
        observations = {agent: [self.time] for agent in [*actions, *self.agents]}
        rewards = dict.fromkeys(actions, self.time)
        is_removed = {agent: agent not in self.agents for agent in actions}
        if self._fault:
            self._fault(observations, rewards)
        terminations = is_removed if self._ending == "terminated" else {}
        truncations = is_removed if self._ending == "truncated" else {}
        return observations, rewards, terminations, truncations, {}
