"""Environments with `Sequence`, `Graph` and padded observations."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Queue(gymnasium.Env):
    """Serves one job per step. The reward is its first feature, and its `hint` is their maximum."""

    def __init__(self, max_jobs=4, mask_in_info=False):
        self.max_jobs, self.mask_in_info = max_jobs, mask_in_info
        job_space = spaces.Dict(size=spaces.Box(0, 1, (2,)), type=spaces.Discrete(3, start=1))
        self.observation_space = spaces.Dict(
            jobs=spaces.Sequence(job_space), hint=spaces.Box(0, 1, (1,))
        )
        self.action_space = spaces.Discrete(max_jobs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self.jobs = [
            {"size": rng.random(2, np.float32), "type": rng.integers(1, 4)}
            for _ in range(rng.integers(self.max_jobs - 1, self.max_jobs + 1))
        ]
        return self._get_observation(), self._get_info()

    def step(self, action):
        job = self.jobs.pop(min(action, len(self.jobs) - 1))
        terminated = len(self.jobs) < 2
        return self._get_observation(), float(job["size"][0]), terminated, False, self._get_info()

    def _get_observation(self):
        hint = max(job["size"][:1] for job in self.jobs)
        return {"jobs": tuple(self.jobs), "hint": hint}

    def _get_info(self):
        mask = np.int8(np.arange(self.max_jobs) < len(self.jobs))
        return {"action_mask": mask} if self.mask_in_info else {}


class Network(gymnasium.Env):
    """Selects a node of a random graph. The reward is the node's first feature."""

    def __init__(self, max_nodes=4):
        self.observation_space = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2))
        self.action_space = spaces.Discrete(max_nodes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_graph(), {}

    def step(self, action):
        reward = float(self.graph.nodes[min(action, len(self.graph.nodes) - 1), 0])
        self.step_count += 1
        return self._sample_graph(), reward, False, self.step_count == 3, {}

    def _sample_graph(self):
        rng, max_nodes = self.np_random, int(self.action_space.n)
        node_count, edge_count = rng.integers(2, max_nodes + 1), rng.integers(1, 6)
        self.graph = spaces.GraphInstance(
            rng.random((node_count, 2), np.float32),
            rng.integers(2, size=edge_count),
            rng.integers(node_count, size=(edge_count, 2)),
        )
        return self.graph


class NetworkPair:
    """A parallel PettingZoo environment in which each agent has a `Network`."""

    possible_agents = ("left", "right")

    def __init__(self, max_nodes=4):
        self.envs = {agent: Network(max_nodes) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def state(self):
        return np.float32([env.step_count for env in self.envs.values()])

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        observations = {
            agent: env.reset(seed=seed + index)[0]
            for index, (agent, env) in enumerate(self.envs.items())
        }
        return observations, {agent: {} for agent in self.agents}

    def step(self, actions):
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        if results["left"][3]:
            self.agents = []
        return tuple({agent: result[i] for agent, result in results.items()} for i in range(5))


class Shelf(gymnasium.Env):
    """Selects no item or one row of a padded field, and an amount."""

    def __init__(self, row_count=4):
        self.row_count = row_count
        self.observation_space = spaces.Dict(
            items=spaces.Box(0, 2, (row_count, 3)),
            secret=spaces.Box(0, 2, (row_count, 2)),
            action_mask=spaces.MultiBinary(row_count + 1),
        )
        self.action_space = spaces.Dict(
            item=spaces.Discrete(row_count + 1), amount=spaces.Box(0, 1, (1,))
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_observation(), {}

    def step(self, action):
        reward = float(action["item"] and self.items[action["item"] - 1, 0] * action["amount"][0])
        self.step_count += 1
        return self._sample_observation(), reward, False, self.step_count == 3, {}

    def _sample_observation(self):
        presence = np.arange(self.row_count) < self.np_random.integers(1, self.row_count + 1)
        features = (1 + self.np_random.random((self.row_count, 5), np.float32)) * presence[:, None]
        self.items = features[:, :3]
        mask = np.int8([1, *presence])
        return {"items": self.items, "secret": features[:, 3:], "action_mask": mask}
