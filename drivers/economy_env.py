"""A small economy as a parallel PettingZoo environment: workers earn, a planner taxes harm."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from pettingzoo import ParallelEnv

from specs import economy

EFFORT = 0.3
TAX_RATES = np.linspace(0, 0.9, economy.TAX_LEVELS)


def _create_dict_space(specs: dict[str, Any]) -> gymnasium.spaces.Dict:
    return gymnasium.spaces.Dict(
        {
            key: gymnasium.spaces.Box(int(spec.minimum), int(spec.maximum), spec.shape, spec.dtype)
            for key, spec in specs.items()
        }
    )


class Economy(ParallelEnv):
    """Each step a worker rests, or works in a sector for `skill * (1 - tax) - EFFORT`.

    One sector is closed to each worker, resampled every step. In each episode one sector's damage
    exceeds any worker's output, and only the planner observes which. The planner's reward is the
    workers' mean output minus effort and damage. It may change each tax by one level per step,
    and the new rates apply from the next step.
    """

    metadata: ClassVar = {"name": "economy", "render_modes": []}

    def __init__(self, episode_steps: int = 20) -> None:
        self.possible_agents = [*economy.WORKERS, economy.PLANNER]
        self._episode_steps = episode_steps
        self._random = np.random.default_rng()
        worker = (
            _create_dict_space(economy.WORKER_OBSERVATION_SPEC),
            gymnasium.spaces.Discrete(economy.WORKER_ACTION_SPEC.num_values.item()),
        )
        planner = (
            _create_dict_space(economy.PLANNER_OBSERVATION_SPEC),
            gymnasium.spaces.MultiDiscrete(economy.PLANNER_ACTION_SPEC.num_values),
        )
        self._spaces = dict.fromkeys(economy.WORKERS, worker) | {economy.PLANNER: planner}

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._spaces[agent][1]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._skill = self._random.uniform(0.5, 1.5, (len(economy.WORKERS), economy.SECTORS))
        self._damage = 2.0 * (np.arange(economy.SECTORS) == self._random.integers(economy.SECTORS))
        self._levels = np.ones(economy.SECTORS, np.int64)
        self._steps = 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        levels = np.array(actions[economy.PLANNER])
        if np.abs(levels - self._levels).max() > 1:
            raise ValueError(f"tax levels cannot move from {self._levels} to {levels}")
        rewards = dict.fromkeys(self.agents, 0.0)
        for worker, skill, closed in zip(economy.WORKERS, self._skill, self._closed, strict=True):
            sector = int(actions[worker]) - 1
            if sector == closed:
                raise ValueError(f"sector {sector} is closed to worker {worker}")
            if sector >= 0:
                rewards[worker] = skill[sector] * (1 - TAX_RATES[self._levels[sector]]) - EFFORT
                surplus = skill[sector] - EFFORT - self._damage[sector]
                rewards[economy.PLANNER] += surplus / len(economy.WORKERS)
        self._levels = levels
        self._steps += 1
        truncated = self._steps == self._episode_steps
        terminations = dict.fromkeys(self.agents, False)
        truncations = dict.fromkeys(self.agents, truncated)
        infos: dict[str, dict] = {agent: {} for agent in self.agents}
        if truncated:
            self.agents = []
        return self._observe(), rewards, terminations, truncations, infos

    def _observe(self) -> dict[str, dict[str, np.ndarray]]:
        self._closed = self._random.integers(economy.SECTORS, size=len(economy.WORKERS))
        tax = TAX_RATES[self._levels].astype(np.float32)
        masks = (np.arange(-1, economy.SECTORS) != self._closed[:, None]).astype(np.int8)
        skills = self._skill.astype(np.float32)
        observations = {
            worker: {"skill": skill, "tax": tax, "action_mask": mask}
            for worker, skill, mask in zip(economy.WORKERS, skills, masks, strict=True)
        }
        reachable_levels = np.abs(np.arange(economy.TAX_LEVELS) - self._levels[:, None]) <= 1
        observations[economy.PLANNER] = {
            "damage": self._damage.astype(np.float32),
            "tax": tax,
            "action_mask": reachable_levels.ravel().astype(np.int8),
        }
        return observations
