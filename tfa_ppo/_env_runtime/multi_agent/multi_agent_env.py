"""The base adapter of a multi-agent environment: it emits turns, and takes actions for them.

Each agent has its own sequence of time steps, FIRST to LAST, as in a single-agent environment. A
turn's reward is the sum of the agent's rewards since its previous turn.
"""

import abc
import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.step_types import FIRST, LAST, MID
from tfa_ppo._env_runtime import env_state, env_wrappers, spec_validator, step_info
from tfa_ppo._env_runtime.adapter_options import DEFAULT_OPTIONS, AdapterOptions
from tfa_ppo._env_runtime.adapters.env_adapter import RawStep, derive_seed
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.episode_plan import EpisodePlanMixin
from tfa_ppo._env_runtime.multi_agent import agent_slots
from tfa_ppo._env_runtime.multi_agent.agent_slots import AgentSlot
from tfa_ppo._env_runtime.multi_agent.cycle_limits import NestedCycleLimits
from tfa_ppo._env_runtime.state import episode_restore
from tfa_ppo._env_runtime.state.attribute_snapshots import AttributeTracker
from tfa_ppo._env_runtime.state.episode_restore import AdapterState
from tfa_ppo._env_runtime.step_info import Info
from tfa_ppo.errors import UserError

_PYTHON_NUMBER_TYPES = (float, int)
# The observations and infos of a reset, by agent.
type ResetResult = tuple[Mapping[Hashable, ValueNest], Mapping[Hashable, Info]]


@dataclasses.dataclass
class EpisodeProgress:
    """The rewards and length of an episode. The field names are keys in checkpoints.

    Attributes:
        owed: For each active agent, by index in `possible_agents`, its reward since its last turn.
        returns: The sum of each agent's rewards, by index.
        length: The number of environment steps.
        over: Whether the episode has ended.
    """

    owed: dict[int, float] = dataclasses.field(default_factory=dict)
    returns: dict[int, float] = dataclasses.field(default_factory=dict)
    length: int = 0
    over: bool = False


class TurnState(NamedTuple):
    """The current turns of one environment. It is picklable, so that a worker can return it."""

    turns: dict[int, RawStep]  # By index of each agent that must act or has just finished.
    finished: EpisodeProgress | None = None  # The previous episode, if this step reset.


class MultiAgentEnvAdapter(episode_restore.RestorableAdapter, EpisodePlanMixin):
    """Wraps one PettingZoo environment for use in a pool. It seeds each episode separately.

    Call `start` and then `set_agent_slots` first, so that all adapters of a pool have the same
    agent slots.

    Args:
        env: The user's environment.
        seed: The seed from which each episode's seed is derived.
        max_steps: The step count at which episodes are truncated, if any.
        replay: Whether to record actions, so that `restore` can replay the episode.
        with_state: Whether observations include `env.state()`.
        options: The remaining settings.
    """

    def __init__(
        self,
        env: Env,
        seed: int,
        *,
        max_steps: int | None,
        replay: bool,
        with_state: bool,
        options: AdapterOptions = DEFAULT_OPTIONS,
    ) -> None:
        super().__init__(replay)
        self.env = env
        self._seed, self._with_state = seed, with_state
        self._max_steps, self._options = max_steps or math.inf, options
        limit = options.expected_limit if options.extend_nested_limits else None
        self._nested_limits = NestedCycleLimits(env, limit) if limit else None
        planned_seed = options.planned_seed
        self._initial_seed = derive_seed(seed, 1) if planned_seed is None else planned_seed
        # The result of the reset in `start`, until the environment is stepped or reset.
        self._initial_reset: ResetResult | None = None
        self._turns: dict[int, RawStep] = {}
        self._episode = EpisodeProgress()
        self._step_call_count = 0  # In this episode.
        self._totals: step_info.ScalarTotals = {}

    @abc.abstractmethod
    def _reset_env(self, seed: int) -> ResetResult:
        """Resets the environment."""

    @abc.abstractmethod
    def _emit_first_turns(self, result: ResetResult) -> None:
        """Emits the turns that follow `result` of `_reset_env`."""

    @abc.abstractmethod
    def _step(self, actions: dict[Hashable, ValueNest]) -> None:
        """Applies the active agents' `actions`, and emits the next turns."""

    def start(self, create_slots: bool) -> list[AgentSlot]:
        """Starts the first episode, whose infos show whether the agents have masks.

        Returns:
            The agent slots if `create_slots` is set, and otherwise an empty list.
        """
        with self._seed_initial_reset(self._options.planned_seed):
            self._initial_reset = _, infos = self._start_episode(self._initial_seed)
        if not create_slots:
            return []
        return agent_slots.create_agent_slots(self.env, infos, self._with_state, self._options)

    def set_agent_slots(self, slots: Sequence[AgentSlot]) -> None:
        """Sets the agent slots, and detects the environment's generators and attributes."""
        self.agent_slots = slots
        self._agent_indices = {slot.agent: agent_index for agent_index, slot in enumerate(slots)}
        self._generators = env_state.RandomGenerators(env_state.get_unwrapped(self.env))
        self._attributes = AttributeTracker(self.env)

    def current(self) -> TurnState:
        """Returns the latest turns."""
        return TurnState(self._turns)

    def reset(self) -> TurnState:
        """Starts an episode, or returns the one that `start` began if it has the required seed."""
        seed = self._pop_planned_seed()
        if seed is None:
            seed = (
                derive_seed(self._seed, self._episode_count + 1)
                if self._episode_count
                else self._initial_seed
            )
        self._episode, self._turns, self._step_call_count = EpisodeProgress(), {}, 0
        if self._initial_reset and seed == self._initial_seed:
            self._begin_episode(None, len(self.agent_slots))
            self._restore_initial_random_states()
            self._emit_first_turns(self._initial_reset)
        else:
            self._initial_reset = None
            generators = self._generators.get_state() if self._replay else []
            self._begin_episode(generators, len(self.agent_slots))
            self._emit_first_turns(self._start_episode(seed))
        if not self._turns:
            raise UserError("no agent has an observation after reset")
        return self.current()

    def step(self, actions: Mapping[int, ValueNest]) -> TurnState:
        """Applies an action, by agent index, for each turn that is not LAST.

        If the episode has ended, it ignores `actions` and resets.
        """
        episode, slots = self._episode, self.agent_slots
        if episode.over:
            return self.reset()._replace(finished=episode)
        actions_by_agent = {}
        for agent_index, action in actions.items():
            self._record_action(agent_index, action)
            actions_by_agent[slots[agent_index].agent] = slots[agent_index].convert_action(action)
        self._turns, self._step_call_count, self._initial_reset = (
            {},
            self._step_call_count + 1,
            None,
        )
        self._step(actions_by_agent)
        if episode.over:
            self._check_truncation()
        return TurnState(self._turns)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _start_episode(self, seed: int) -> ResetResult:
        """Resets the environment with `seed`, and extends its nested `max_cycles` limits."""
        result = self._reset_env(seed)
        if self._nested_limits:
            self._nested_limits.extend_limits()
        return result

    def _check_truncation(self) -> None:
        """Warns if the environment truncated the episode before `expected_limit` steps."""
        limit = self._options.expected_limit
        is_truncated = any(discount for _, _, discount, _ in self._turns.values())
        if limit and is_truncated and self._episode.length < limit:
            base_env = env_state.get_unwrapped(self.env)
            env_wrappers.warn_of_shorter_limit(
                getattr(base_env, "metadata", {}).get("name") or type(base_env).__name__, limit
            )

    def _get_agent_index(self, agent: Hashable) -> int:
        """Returns the index of `agent` in `possible_agents`, or raises `UserError`."""
        if agent not in self._agent_indices:
            raise UserError(f"agent {agent!r} is not among its possible_agents")
        return self._agent_indices[agent]

    def _add_rewards(self, rewards: Mapping[Hashable, object]) -> None:
        """Adds `rewards`, by agent id, to the episode's returns and pending rewards."""
        pending_rewards, returns = self._episode.owed, self._episode.returns
        for agent, value in rewards.items():
            if reward := validate_agent_reward(value, agent):
                agent_index = self._get_agent_index(agent)
                returns[agent_index] = returns.get(agent_index, 0.0) + reward
                if agent_index in pending_rewards:
                    pending_rewards[agent_index] += reward

    def _emit_turn(
        self, agent_index: int, observation: ValueNest, info: Info | None, state: ValueNest
    ) -> None:
        """Emits a FIRST or MID turn with the agent's pending reward and the global `state`."""
        pending_rewards = self._episode.owed
        observation = self.agent_slots[agent_index].convert_observation(observation, info, state)
        self._turns[agent_index] = (
            MID if agent_index in pending_rewards else FIRST,
            pending_rewards.get(agent_index, 0),
            1,
            observation,
        )
        pending_rewards[agent_index] = 0.0
        self._episode.returns.setdefault(agent_index, 0.0)
        if info:
            step_info.add_scalars(self._totals, info, False)

    def _emit_last_turn(
        self,
        agent_index: int,
        observation: ValueNest,
        info: Info | None,
        state: ValueNest,
        is_truncated: bool,
    ) -> None:
        """Emits the agent's LAST turn. It bootstraps from `observation` if `is_truncated`."""
        slot = self.agent_slots[agent_index]
        is_truncated = is_truncated and observation is not None
        observation = (
            slot.convert_observation(observation, info, state)
            if is_truncated
            else slot.zero_observation
        )
        self._turns[agent_index] = (
            LAST,
            self._episode.owed.pop(agent_index),
            float(is_truncated),
            observation,
        )
        if info:
            step_info.add_scalars(self._totals, info, True)

    def _get_global_state(self) -> ValueNest:
        """Returns `env.state()` if observations include it, or else None."""
        return self.env.state() if self._with_state else None

    def restore(self, stored: AdapterState) -> str | None:
        """As `RestorableAdapter.restore`, and then clears the sums of info scalars."""
        restore_error = super().restore(stored)
        self._totals = {}
        return restore_error

    def _get_step_state(self) -> AdapterState:
        episode = dataclasses.asdict(self._episode)
        return {"now": [self._turns, episode, self._generators.get_state()]}

    def _set_step_state(self, state: AdapterState) -> None:
        self._turns, episode, generators = state["now"]
        self._episode, self._step_call_count = EpisodeProgress(**episode), state.get("calls", 0)
        self._generators.set_state(generators)
        self._initial_reset = None

    def _get_env_state(self) -> object:
        return self._require_stateful_env().get_state()

    def _set_env_state(self, state: ValueNest) -> None:
        self._require_stateful_env().set_state(state)

    def _require_stateful_env(self) -> Env:
        """Returns `env` if it defines the state methods, or raises NotImplementedError."""
        # Looked up on the class: a wrapper forwards attributes, but has state of its own.
        env_class = type(self.env)
        if not (hasattr(env_class, "get_state") and hasattr(env_class, "set_state")):
            raise NotImplementedError
        env_state.require_state_methods(self.env)
        return self.env

    def _serialize_actions(self, actions: list[list[ValueNest]]) -> AdapterState:
        specs = [slot.action_spec for slot in self.agent_slots]
        return {
            "calls": self._step_call_count,
            "actions": list(map(episode_restore.stack_actions, specs, actions)),
        }

    def _deserialize_actions(self, state: AdapterState) -> tuple[list[list[ValueNest]], int]:
        specs = [slot.action_spec for slot in self.agent_slots]
        return list(map(episode_restore.split_actions, specs, state["actions"])), state["calls"]

    def _skip_episode(self) -> None:
        self.reset()

    def _replay_reset(self, state: AdapterState) -> None:
        self._episode_count = state["episodes"] - 1
        if state["origin"] is not None:  # None stands for the initial reset.
            self._generators.set_state(state["origin"])
            self._initial_reset = None
        self.reset()

    def _replay_step(self, actions: Sequence[Iterator[ValueNest]]) -> None:
        active_indices = [
            agent_index for agent_index, turn in self._turns.items() if turn[0] != LAST
        ]
        self.step({agent_index: next(actions[agent_index]) for agent_index in active_indices})


def validate_agent_reward(value: object, agent: Hashable) -> float:
    """Converts the reward of `agent` to a finite float, or raises an error that names the agent."""
    if isinstance(value, _PYTHON_NUMBER_TYPES) and abs(value) <= spec_validator.MAX_FLOAT32:
        return float(value)
    if not math.isfinite(
        reward := spec_validator.validate_reward(value, f"agent {agent}'s reward")
    ):
        raise ValueError(f"agent {agent}'s reward is {reward}")
    return reward
