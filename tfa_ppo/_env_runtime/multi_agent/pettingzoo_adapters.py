"""The `MultiAgentEnvAdapter` of each PettingZoo API: parallel and AEC (turn-based)."""

import functools
import logging
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._env_runtime import spec_validator
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.multi_agent.multi_agent_env import (
    MultiAgentEnvAdapter,
    ResetResult,
    validate_agent_reward,
)
from tfa_ppo._env_runtime.state.episode_restore import AdapterState
from tfa_ppo._env_runtime.step_info import Info
from tfa_ppo.errors import UserError

# The modules of PettingZoo's default wrappers, which store no rewards or flags.
_FORWARDING_WRAPPERS = {
    f"pettingzoo.utils.wrappers.{name}"
    for name in (
        "order_enforcing",
        "assert_out_of_bounds",
        "clip_out_of_bounds",
        "terminate_illegal",
    )
}
_RESET_FIELDS = ("observations", "infos")
_STEP_FIELDS = ("observations", "rewards", "terminations", "truncations", "infos")


class ParallelEnvAdapter(MultiAgentEnvAdapter):
    """Adapts a `ParallelEnv`: every agent in `env.agents` has a turn at each step."""

    def _reset_env(self, seed: int) -> ResetResult:
        observations, infos = _require_agent_dicts(
            self.env.reset(seed=seed), "reset", _RESET_FIELDS
        )
        return observations, infos

    def _emit_first_turns(self, result: ResetResult) -> None:
        observations, infos = result
        state = self._get_global_state()
        for agent in self.env.agents:
            if agent in observations:
                self._emit_turn(
                    self._get_agent_index(agent), observations[agent], infos.get(agent), state
                )

    def _step(self, actions: dict[Hashable, ValueNest]) -> None:
        """Applies `actions`, and emits a LAST turn or a next turn for each active agent."""
        result = _require_agent_dicts(self.env.step(actions), "step", _STEP_FIELDS)
        observations, rewards, terminations, truncations, infos = result
        episode, state = self._episode, self._get_global_state()
        episode.length += 1
        self._add_rewards(rewards)
        has_reached_limit = episode.length >= self._max_steps
        terminated = _get_flagged_agents(terminations, "termination")
        truncated = _get_flagged_agents(truncations, "truncation")
        remaining_agents = [
            agent for agent in self.env.agents if agent not in terminated and agent not in truncated
        ]
        for agent_index in list(episode.owed):
            agent = self.agent_slots[agent_index].agent
            if has_reached_limit or agent not in remaining_agents:
                is_truncated = agent in remaining_agents or (
                    agent in truncated and agent not in terminated
                )
                self._emit_last_turn(
                    agent_index, observations.get(agent), infos.get(agent), state, is_truncated
                )
        episode.over = has_reached_limit or not remaining_agents
        for agent in () if episode.over else remaining_agents:
            if agent in observations:
                self._emit_turn(
                    self._get_agent_index(agent), observations[agent], infos.get(agent), state
                )


class AECEnvAdapter(MultiAgentEnvAdapter):
    """Adapts an `AECEnv`: one turn at a time. An agent's LAST turn takes no action.

    Rewards are read from `env.rewards` after each action, because `last()` repeats a reward if the
    environment never clears `_cumulative_rewards`. A reward that only `last()` reports is added at
    the agent's turn.
    """

    _has_warned = False

    @functools.cached_property
    def _inner_env(self) -> Env:
        """The layer from which to read agents, rewards and flags.

        Reading them through the default wrappers costs as much as a step of a board game.
        """
        env = self.env
        while type(env).__module__ in _FORWARDING_WRAPPERS:
            env = env.env
        return env

    def _reset_env(self, seed: int) -> ResetResult:
        self.env.reset(seed=seed)
        return {}, self.env.infos

    def _emit_first_turns(self, result: ResetResult) -> None:
        self._rewards_from_last: dict[int, float] = {}  # In this episode, by agent.
        self._emit_next_turn()

    def _step(self, actions: dict[Hashable, ValueNest]) -> None:
        """Applies the action in `actions`, if any, adds its rewards, and emits the next turn."""
        for action in actions.values():
            self.env.step(action)
            self._episode.length += 1
            self._add_rewards(self._inner_env.rewards)
        self._emit_next_turn()

    def _emit_next_turn(self) -> None:
        """Emits the next turn, stepping past the agents whose episode has ended."""
        env, episode = self._inner_env, self._episode
        while not self._turns and env.agents:
            agent = env.agent_selection
            agent_index = self._get_agent_index(agent)
            reported_reward, terminated, truncated, info = self._read_last(agent)
            if terminated or truncated:
                self._reconcile_reward(agent_index, reported_reward)
                self._finish_agent(agent_index, is_truncated=not terminated)
                self.env.step(None)
                if agent in env.agents and (env.terminations[agent] or env.truncations[agent]):
                    raise UserError(
                        f"{agent} is still in env.agents after its episode ended; "
                        "step must call _was_dead_step"
                    )
            elif episode.length < self._max_steps:
                self._reconcile_reward(agent_index, reported_reward)
                self._emit_turn(
                    agent_index, self.env.observe(agent), info, self._get_global_state()
                )
            else:
                break
        if not self._turns and episode.owed:  # Truncated, or removed without a last turn.
            agent_index = next(iter(episode.owed))
            agent = self.agent_slots[agent_index].agent
            is_active = agent in env.agents and not _validate_agent_flag(
                env.terminations[agent], agent, "termination"
            )
            if agent in env.agents:
                cumulative_rewards = getattr(
                    env, "_cumulative_rewards", {}
                )  # What `last()` would return.
                self._reconcile_reward(
                    agent_index, validate_agent_reward(cumulative_rewards.get(agent, 0), agent)
                )
            self._finish_agent(agent_index, is_truncated=is_active)
        episode.over = not episode.owed and (not self._turns or not env.agents)

    def _read_last(self, agent: Hashable) -> tuple[float, bool, bool, Info | None]:
        """Returns the reward, the two flags and the info of the agent whose turn it is."""
        env = self._inner_env
        try:
            _, reward, terminated, truncated, info = env.last(observe=False)
        except AttributeError, KeyError, TypeError:  # `_cumulative_rewards` may be missing.
            reward, info = 0.0, env.infos.get(agent)
            terminated, truncated = env.terminations[agent], env.truncations[agent]
        terminated = _validate_agent_flag(terminated, agent, "termination")
        return (
            validate_agent_reward(reward, agent),
            terminated,
            _validate_agent_flag(truncated, agent, "truncation"),
            info,
        )

    def _reconcile_reward(self, agent_index: int, reported_reward: float) -> None:
        """Adds `reported_reward`, from `last()`, if `env.rewards` did not already report it.

        A non-zero pending reward takes precedence. A conflict between the two logs one warning.
        """
        if not reported_reward:
            return
        agent, episode = self.agent_slots[agent_index].agent, self._episode
        episode_reward = episode.returns.get(agent_index, 0.0) - self._rewards_from_last.get(
            agent_index, 0.0
        )
        pending_reward = episode.owed.get(agent_index, episode_reward)
        if _is_close(reported_reward, pending_reward) or _is_close(reported_reward, episode_reward):
            return
        if not pending_reward:
            self._add_rewards({agent: reported_reward})
            self._rewards_from_last[agent_index] = (
                self._rewards_from_last.get(agent_index, 0.0) + reported_reward
            )
        if (pending_reward or not _is_close(episode_reward, 0)) and not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning(
                "last() gives agent %s a reward of %g, but its env.rewards sum to %g since its "
                "previous turn; training counts %g. Put every reward in env.rewards, and call "
                "_accumulate_rewards at each step",
                *(agent, reported_reward, pending_reward, pending_reward or reported_reward),
            )

    def _finish_agent(self, agent_index: int, is_truncated: bool) -> None:
        """Emits the agent's LAST turn, if the agent has had a turn in this episode."""
        if agent_index in self._episode.owed:
            agent, env = self.agent_slots[agent_index].agent, self.env
            observation, state = (
                (env.observe(agent), self._get_global_state()) if is_truncated else (None, None)
            )
            self._emit_last_turn(
                agent_index, observation, env.infos.get(agent), state, is_truncated
            )

    def get_state(self) -> AdapterState:
        return {**super().get_state(), "paid_by_last": dict(self._rewards_from_last)}

    def _set_step_state(self, state: AdapterState) -> None:
        super()._set_step_state(state)
        self._rewards_from_last = state["paid_by_last"]


def _is_close(left: float, right: float) -> bool:
    """Whether two rewards are equal, within the error of a float32 sum."""
    return math.isclose(left, right, rel_tol=1e-3, abs_tol=1e-5)


def _validate_agent_flag(value: object, agent: Hashable, name: str) -> bool:
    """Converts `value` to a bool with `validate_flag`. Errors name `agent` and `name`."""
    return value is not False and spec_validator.validate_flag(value, f"agent {agent}'s {name}")


def _get_flagged_agents(flags: Mapping[Hashable, object], name: str) -> set[Hashable]:
    """Returns the agents whose flag is set. Errors refer to the flags as `name`."""
    return {
        agent
        for agent, flag in flags.items()
        if flag is not False and _validate_agent_flag(flag, agent, name)
    }


def _require_agent_dicts(
    result: Nest, method: str, fields: tuple[str, ...]
) -> Sequence[Mapping[Any, Any]]:
    """Returns `result` of `method`, which must hold one dict by agent for each of `fields`."""
    if isinstance(result, (tuple, list)) and len(result) == len(fields):
        for field in result:
            if type(field) is not dict and not isinstance(field, Mapping):
                break
        else:
            return result
    raise UserError(f"{method} must return ({', '.join(fields)}), each a dict by agent")
