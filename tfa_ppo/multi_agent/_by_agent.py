"""Actions, distributions and values by agent id, for callers that step an environment directly."""

import functools
from collections.abc import Hashable, Mapping

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._core.step_types import FIRST, MID
from tfa_ppo._env_runtime.multi_agent import agent_slots
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import MultiAgentBatch
from tfa_ppo._numpy_inference.protocols import find_rows_without_legal_action
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.agents.ppo.ppo_policy import PPOPolicy
from tfa_ppo.distributions import ops
from tfa_ppo.errors import UserError
from tfa_ppo.multi_agent._actors import make_batched_function
from tfa_ppo.multi_agent._turns import index_nest
from tfa_ppo.trajectories.time_step import TimeStep


class ActionsByAgent:
    """Runs the current policies with a separate random stream and separate recurrent states.

    Args:
        env_batch: Provides the groups and agent slots.
        agents: The agent of each group.
        seed: Seeds the action sampling.
    """

    def __init__(
        self, env_batch: MultiAgentBatch, agents: Mapping[str, PPOAgent], seed: int
    ) -> None:
        self._env_batch = env_batch
        self._agent_slots = {
            env_batch.agent_slots[index].agent: (name, env_batch.agent_slots[index])
            for name, group in env_batch.groups.items()
            for index in group.agent_indices
        }
        self._stream = RandomStream(seed, "get_actions")
        self._policy_states: dict[Hashable, ValueNest] = {}
        self._policies = {name: agent.collect_policy for name, agent in agents.items()}
        self._functions = {
            (name, greedy): make_batched_function(
                functools.partial(self._evaluate_policy, policy, greedy),
                (policy.time_step_spec, policy.policy_state_spec),
            )
            for name, policy in self._policies.items()
            for greedy in (False, True)
        }

    def get(
        self,
        observations: Mapping[Hashable, ValueNest],
        infos: Mapping[Hashable, Nest],
        state: ValueNest,
        first: bool,
        greedy: bool,
    ) -> tuple[dict[Hashable, ValueNest], dict[Hashable, ValueNest], dict[Hashable, float]]:
        """Returns the actions, the distributions and the values, each by agent id.

        Args:
            observations: The observation of each agent that acts.
            infos: The info of each agent, which may contain its action mask.
            state: The environment's global state, for a centralized critic; otherwise None.
            first: Whether an episode starts, which resets the recurrent states.
            greedy: Whether to return the mode of each distribution instead of a sample.
        """
        if first:
            self._policy_states = {}
        actions, distributions, values, next_states = {}, {}, {}, {}
        for name, turns in self._make_time_steps(observations, infos, state).items():
            group, policy = self._env_batch.groups[name], self._policies[name]
            initial = policy.get_initial_state(None)
            policy_state = [self._policy_states.get(agent, initial) for agent in turns]
            outputs = self._functions[name, greedy](
                Layout(group.time_step_spec).stack(turns.values()),
                Layout(initial).stack(policy_state),
            )
            action, *rest = tree.map_structure(np.asarray, outputs)
            for slot, agent in enumerate(turns):
                distributions[agent], value, next_states[agent], has_empty_mask = index_nest(
                    rest, slot
                )
                if has_empty_mask:
                    raise UserError(f"The action mask of agent {agent} allows no action.")
                actions[agent] = group.agent_slot.convert_action(
                    index_nest(group.clip(action), slot)
                )
                values[agent] = float(value)
        self._policy_states |= next_states
        return actions, distributions, values

    def _make_time_steps(
        self,
        observations: Mapping[Hashable, ValueNest],
        infos: Mapping[Hashable, Nest],
        state: ValueNest,
    ) -> dict[str, dict[Hashable, ValueNest]]:
        """Validates the arguments of `get`, and returns the time steps by group and agent id."""
        if not isinstance(observations, Mapping):
            type_name = type(observations).__name__
            raise UserError(f"observations is a {type_name}; pass a dict by agent id.")
        turns: dict[str, dict[Hashable, Nest]] = {}
        for agent, observation in observations.items():
            if agent not in self._agent_slots:
                raise UserError(
                    f"Unknown agent {agent!r}; the agents are {list(self._agent_slots)}."
                )
            name, agent_slot = self._agent_slots[agent]
            _validate_inputs(agent_slot, agent in infos, state)
            observation = agent_slot.convert_observation(observation, infos.get(agent), state)
            if not all(np.isfinite(leaf).all() for leaf in tree.flatten(observation)):
                raise UserError(f"The observation of agent {agent} holds NaN or infinity.")
            step_type = np.int32(MID if agent in self._policy_states else FIRST)
            turns.setdefault(name, {})[agent] = TimeStep(
                step_type, np.float32(0), np.float32(1), observation
            )
        return turns

    def _evaluate_policy(
        self, policy: PPOPolicy, greedy: bool, time_step: TimeStep, policy_state: ValueNest
    ) -> ValueNest:
        """Returns the action, distribution, value, next state and empty-mask flag of each row."""
        heads, next_state, _ = policy.distribution(time_step, policy_state)
        action = ops.mode(heads) if greedy else ops.sample(heads, self._stream.next())
        descriptions = map(ops.describe, tf.nest.flatten(heads))
        distribution = tree.unflatten_as(
            policy.action_spec,
            [description.get("probabilities", description) for description in descriptions],
        )
        has_empty_mask = find_rows_without_legal_action(policy, time_step)
        if has_empty_mask is None:
            has_empty_mask = tf.zeros_like(time_step.step_type)
        return (
            action,
            distribution,
            policy.value(time_step, policy_state),
            next_state,
            has_empty_mask,
        )


def _validate_inputs(agent_slot: agent_slots.AgentSlot, has_info: bool, state: ValueNest) -> None:
    """Raises if `agent_slot` needs the global `state` or an info that the caller omitted."""
    if agent_slot.has_global_state and state is None:
        raise UserError("The critics are centralized; pass state=env.state() to get_actions.")
    if agent_slot.mask_in_info and not has_info:
        raise UserError(
            f"The mask of agent {agent_slot.name} is in its info; pass infos to get_actions."
        )
