"""A batch of PettingZoo environments that step together, with one batch of turns per group."""

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from tfa_ppo._core import clipping, spec_checks
from tfa_ppo._core.nests import Layout, ValueNest
from tfa_ppo._core.step_types import LAST
from tfa_ppo._env_runtime import step_info
from tfa_ppo._env_runtime.adapters import env_adapter
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.episode_plan import EpisodePlan, order_by_episode_index
from tfa_ppo._env_runtime.multi_agent.agent_slots import AgentSlot
from tfa_ppo._env_runtime.multi_agent.multi_agent_env import EpisodeProgress, TurnState
from tfa_ppo._env_runtime.multi_agent.pettingzoo_adapters import AECEnvAdapter
from tfa_ppo._env_runtime.pools.pool import Pool
from tfa_ppo._env_runtime.pools.process_pool import ProcessPool
from tfa_ppo._env_runtime.state.episode_restore import BatchState
from tfa_ppo.errors import TrainingError
from tfa_ppo.trajectories.time_step import TimeStep

# Maps the agent slots to the indices of each group's agents.
AgentGroupingFn = Callable[[Sequence[AgentSlot]], Mapping[str, list[int]]]


class TurnBatch(NamedTuple):
    """A group's current turns, as `[S]` arrays. S is fixed, so that a policy is traced once.

    A *row* identifies one agent of the group in one environment: `env_index * agent_count +
    index_in_group`.
    """

    rows: np.ndarray
    present: np.ndarray  # False where the entry is a LAST step of padding.
    time_step: TimeStep


class FinishedEpisode(NamedTuple):
    """An episode that has ended, and the index of its environment."""

    environment: int
    episode: EpisodeProgress


class AgentGroup:
    """The agents that share a policy.

    Attributes:
        agent_indices: Their indices in `MultiAgentBatch.agent_slots`.
        agent_slot: The first agent's slot, whose specs all of them share.
        rows: The number of agents times the number of environments.
    """

    def __init__(self, agent_indices: list[int], agent_slot: AgentSlot, rows: int) -> None:
        self.agent_indices, self.agent_slot, self.rows = agent_indices, agent_slot, rows
        self.time_step_spec = env_adapter.make_time_step_spec(self.agent_slot.observation_spec)
        self.action_spec = self.agent_slot.action_spec
        self.observations = Layout(self.agent_slot.observation_spec)
        self.actions = Layout(self.action_spec)
        self.clip = clipping.make_array_clipper(self.action_spec)


class AgentLayout(NamedTuple):
    """The agents and groups, which are the same in every environment of a batch."""

    agent_slots: list[AgentSlot]
    indices_by_group: Mapping[str, list[int]]  # Indices into `agent_slots`.
    turn_based: bool


class MultiAgentBatch:
    """Steps the multi-agent environments of `pool`. A finished episode resets at the next step.

    It accesses the environments only through the pool, which returns only picklable data.

    Attributes:
        batches: The turns that need actions, by group name.
        steps: The number of environment steps that applied an action.
    """

    def __init__(self, pool: Pool, agent_layout: AgentLayout) -> None:
        self._pool, self._agent_layout = pool, agent_layout
        self.agent_slots, self.turn_based = agent_layout.agent_slots, agent_layout.turn_based
        self.num_envs, self.steps = pool.size, 0
        self.groups = {
            name: AgentGroup(
                agent_indices,
                self.agent_slots[agent_indices[0]],
                self.num_envs * len(agent_indices),
            )
            for name, agent_indices in agent_layout.indices_by_group.items()
        }

    @classmethod
    def open(cls, pool: Pool, form_groups: AgentGroupingFn) -> "MultiAgentBatch":
        """Starts the environments of a new pool and groups their agents. Closes `pool` on error."""
        with pool.close_on_error():
            start_calls = [methodcaller("start", create_slots=not i) for i in range(pool.size)]
            slots = pool.run("reset", start_calls)[0]
            pool.call("set_agent_slots", slots)
            turn_based = pool.call_one(0, lambda adapter: isinstance(adapter, AECEnvAdapter))
            multi_agent_batch = cls(pool, AgentLayout(slots, form_groups(slots), turn_based))
            multi_agent_batch.reset()
        return multi_agent_batch

    @property
    def shard_slices(self) -> list[slice]:
        """The indices of the environments in each worker process; empty without workers."""
        return self._pool.shard_slices if isinstance(self._pool, ProcessPool) else []

    def run_in_workers[Result](
        self, function: Callable[["MultiAgentBatch", slice], Result]
    ) -> list[Result]:
        """Runs a multi-step function in every worker, and returns the results in worker order.

        Args:
            function: Receives the worker's environments as a batch, and their slice of this one.
        """
        assert isinstance(self._pool, ProcessPool)
        task = functools.partial(
            _run_on_shard, self._agent_layout._replace(agent_slots=[]), function
        )
        step_counts, turn_states, results = zip(*self._pool.run_in_workers(task), strict=True)
        self.steps += sum(step_counts)
        self._update_batches(
            [turn_state for shard_states in turn_states for turn_state in shard_states]
        )
        return list(results)

    @property
    def has_opponents(self) -> bool:
        """Whether this is self-play: turn-based, with more than one agent."""
        return self.turn_based and len(self.agent_slots) > 1

    def reset(self) -> None:
        """Starts a new episode in every environment."""
        self._update_batches(self._pool.run("reset", [methodcaller("reset")] * self.num_envs))

    def step(self, actions: Mapping[str, ValueNest]) -> list[FinishedEpisode]:
        """Applies `[S, ...]` actions by group name, and returns the episodes that were reset.

        A group whose turns are all LAST may be omitted.
        """
        actions_by_env: list[dict[int, ValueNest]] = [{} for _ in range(self.num_envs)]
        for name, action in actions.items():
            group, batch = self.groups[name], self.batches[name]
            split_actions, rows = group.actions.split(group.clip(action)), batch.rows.tolist()
            for batch_index, step_type in enumerate(batch.time_step.step_type.tolist()):
                if step_type != LAST:
                    index, index_in_group = divmod(rows[batch_index], len(group.agent_indices))
                    actions_by_env[index][group.agent_indices[index_in_group]] = split_actions[
                        batch_index
                    ]
        turn_states = self._pool.run(
            "step", [methodcaller("step", env_actions) for env_actions in actions_by_env]
        )
        finished = []
        for index, turn_state in enumerate(turn_states):
            if turn_state.finished:
                finished.append(FinishedEpisode(index, turn_state.finished))
            elif actions_by_env[index] or not self.turn_based:
                self.steps += 1
        self._update_batches(turn_states)
        return finished

    def describe_turn(self, name: str, batch_index: int) -> str:
        """Names the agent and environment at `batch_index` of `batches[name]`, for messages."""
        agent_indices = self.groups[name].agent_indices
        index, index_in_group = divmod(
            int(self.batches[name].rows[batch_index]), len(agent_indices)
        )
        agent_slot, env_index = (
            self.agent_slots[agent_indices[index_in_group]],
            self._pool.first_index + index,
        )
        return f"agent {agent_slot.name} in environment {env_index}"

    def map_envs[Result](self, function: Callable[[Env], Result]) -> list[Result]:
        """Applies `function` to each of the user's environments."""
        return self._pool.map_envs(function)

    def call_envs(self, method: str, *args: object, **kwargs: object) -> list[object]:
        """Calls `method` of each of the user's environments."""
        return self._pool.call_envs(method, *args, **kwargs)

    def plan_episodes(self, plans: Sequence[EpisodePlan]) -> None:
        """Sets each environment's episodes from the next reset on. Only their info is totaled."""
        self._pool.call_each("plan_episodes", plans)

    def pop_info_scalars(self) -> dict[str, float]:
        """Returns the mean of each scalar in `info` since the last call."""
        return step_info.compute_means(self._pool.call("pop_totals"))

    def pop_episode_totals(self) -> list[step_info.ScalarTotals]:
        """Returns the sums of the scalars in `info` by planned episode, and ends the plan."""
        return order_by_episode_index(self._pool.call("pop_episode_totals"))

    def get_state(self) -> BatchState:
        return {"steps": self.steps, "games": self._pool.call("get_state")}

    def set_state(self, state: BatchState) -> str | None:
        """Restores a result of `get_state`. Returns a warning if the episodes had to restart."""
        self.steps = state["steps"]
        if restart_message := self._pool.restore(state["games"]):
            self.reset()
        else:
            self._update_batches(self._pool.call("current"))
        return restart_message

    def close(self) -> None:
        self._pool.close()

    def _update_batches(self, turn_states: list[TurnState]) -> None:
        """Sets `batches` from each environment's turns. Raises on a non-finite observation."""
        self.batches = {
            name: self._stack_turns(group, turn_states) for name, group in self.groups.items()
        }
        for name, batch in self.batches.items():
            layout = self.groups[name].observations
            leaves = layout.flatten(batch.time_step.observation)
            for path, leaf in zip(layout.paths, leaves, strict=True):
                if leaf.dtype.kind == "f" and np.count_nonzero(np.isfinite(leaf)) < leaf.size:
                    element_index = tuple(np.argwhere(~np.isfinite(leaf))[0])
                    field = spec_checks.join_path(("observation", *path))
                    agent_name = self.describe_turn(name, element_index[0])
                    raise TrainingError(f"The {field} of {agent_name} holds {leaf[element_index]}")

    def _stack_turns(self, group: AgentGroup, turn_states: list[TurnState]) -> TurnBatch:
        """Stacks the turns of `group`: one entry per row, or per environment if turn-based."""
        size = self.num_envs if self.turn_based else group.rows
        turns: list[env_adapter.RawStep] = [(LAST, 0, 0, group.agent_slot.zero_observation)] * size
        rows, present = [0] * size, [False] * size
        row = 0
        for index, turn_state in enumerate(turn_states):
            for agent_index in group.agent_indices:
                if agent_index in turn_state.turns:
                    batch_index = index if self.turn_based else row
                    turns[batch_index], rows[batch_index], present[batch_index] = (
                        turn_state.turns[agent_index],
                        row,
                        True,
                    )
                row += 1
        # `AgentSlot` has validated the observations.
        time_step = env_adapter.stack_steps(turns, group.observations.stack)
        return TurnBatch(np.array(rows, np.int32), np.array(present), time_step)


def _run_on_shard[Result](
    agent_layout: AgentLayout,
    function: Callable[[MultiAgentBatch, slice], Result],
    pool: Pool,
    env_indices: slice,
) -> tuple[int, list[TurnState], Result]:
    """Runs `function` in a worker. Returns the step count, the final turns and its result."""
    multi_agent_batch = MultiAgentBatch(
        pool,
        agent_layout._replace(agent_slots=pool.call_one(0, lambda adapter: adapter.agent_slots)),
    )
    multi_agent_batch._update_batches(pool.call("current"))
    result = function(multi_agent_batch, env_indices)
    return multi_agent_batch.steps, pool.call("current"), result
