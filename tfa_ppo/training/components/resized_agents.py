"""Copies a trained agent's policy into an agent that takes other numbers of entities."""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import tree

from tfa_ppo._core import model_variables
from tfa_ppo._core.critic_fields import CriticKeys
from tfa_ppo._env_runtime.multi_agent.agent_slots import AgentSlot
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.errors import UserError
from tfa_ppo.multi_agent import _groups
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.components.entity_resizing import PolicySpecs, SpecResizer
from tfa_ppo.training.config import SETTINGS, PPOConfig, stored_text
from tfa_ppo.trajectories import time_step as ts

# Each agent's resized copies, by their specs. Periodic evaluation would otherwise trace new ones.
_COPIES: weakref.WeakKeyDictionary[PPOAgent, dict[str, PPOAgent]] = weakref.WeakKeyDictionary()


def create_resizer(agent: PPOAgent) -> SpecResizer:
    """Returns the resizer of the specs of `agent`."""
    specs = PolicySpecs(agent.time_step_spec.observation, agent.action_spec)
    return SpecResizer(agent._built_from or PPOConfig(), specs)


def resize_agent(agent: PPOAgent, specs: PolicySpecs, critic_keys: CriticKeys) -> PPOAgent:
    """Returns an agent for `specs` with the current policy of `agent`. It is not for training.

    Args:
        agent: A result of `build_agent`.
        specs: A result of its `SpecResizer`.
        critic_keys: Its `critic_observation_key`.

    Raises:
        UserError: If the shape of a weight depends on the specs.
    """
    copies, key = _COPIES.setdefault(agent, {}), repr(specs.to_json())
    try:
        if key not in copies:
            defaults = {name: SETTINGS[name]["default"] for name in stored_text.UPDATE_REFERENCES}
            copies[key] = agent_factory.build_agent(
                dataclasses.replace(agent._built_from, **defaults),
                ts.time_step_spec(specs.observation),
                specs.action,
                critic_observation_key=critic_keys,
            )
        state = model_variables.get_state(agent._get_policy_variables())
        model_variables.set_state(copies[key]._get_policy_variables(), state)
    except ValueError as error:
        raise UserError(
            f"This policy cannot take another number of entities: {str(error).rstrip('.')}. No "
            "weight of an actor_network or critic_network may depend on that number."
        ) from None
    return copies[key]


class EvaluationAgents:
    """The agents of a run, resized for the entity counts of an evaluation's environment.

    Args:
        agents: The run's agents, by group.
        description: The run's description.

    Attributes:
        agents: The agents, of which `match_specs` and `assign_groups` replace those that differ.
        description: `description` with the specs of `agents`.
    """

    def __init__(self, agents: Mapping[str, PPOAgent], description: Mapping[str, Any]) -> None:
        self.agents = dict(agents)
        self.description = {**description, "groups": dict(description["groups"])}

    def match_specs(self, name: str, env_specs: PolicySpecs) -> bool:
        """Resizes the agent of group `name`, if that makes it fit `env_specs`.

        Returns:
            Whether it was resized.
        """
        agent, group = self.agents[name], self.description["groups"][name]
        resizer = create_resizer(agent)
        specs = resizer.match_environment(env_specs)
        if specs == resizer.specs or _list_shapes(specs) != _list_shapes(env_specs):
            return False
        self.agents[name] = resize_agent(agent, specs, group.get("critic_observation_key"))
        self.description["groups"][name] = group | specs.to_json()
        return True

    def assign_groups(self, agent_slots: Sequence[AgentSlot]) -> dict[str, list[int]]:
        """Resizes each group's agent, and returns the indices of its slots in `agent_slots`."""
        stored = dict(self.description["groups"])
        for name, group in stored.items():
            listed_slots = [slot for slot in agent_slots if slot.name in group["agents"]]
            for slot in listed_slots[:1] or agent_slots:
                if self.match_specs(name, PolicySpecs(slot.observation_spec, slot.action_spec)):
                    stored[name] = group | _groups.describe_specs(slot)
                    break
        return _groups.assign_stored_groups(agent_slots, stored)


def _list_shapes(specs: PolicySpecs) -> list[tuple[int, ...]]:
    return [tuple(spec.shape) for spec in tree.flatten(specs)]
