"""Partitions the agents of an environment into groups that share a policy."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfa_ppo._env_runtime.multi_agent.agent_slots import AgentSlot
from tfa_ppo.errors import UserError
from tfa_ppo.specs import _serialization


def validate_groups(groups: object) -> dict[str, list[Any]]:
    """Returns a copy of `groups`, or raises unless it maps names to disjoint lists of agents."""
    example = '{"workers": ["0", "1"], "planner": ["p"]}'
    if not isinstance(groups, Mapping) or not groups:
        raise UserError(f"groups is {groups!r}; it must map names to lists of agents: {example}.")
    group_by_agent: dict[str, str] = {}
    for name, agents in groups.items():
        if not isinstance(agents, list | tuple) or not agents:
            raise UserError(f"Group {name!r} is {agents!r}; list its agents, as in {example}.")
        for agent in map(str, agents):
            if agent in group_by_agent:
                raise UserError(
                    f"Agent {agent!r} is in groups {group_by_agent[agent]!r} and {name!r}."
                )
            group_by_agent[agent] = name
    return {name: list(agents) for name, agents in groups.items()}


def form_groups(
    agent_slots: Sequence[AgentSlot], requested_groups: Mapping[str, Sequence[object]] | None
) -> dict[str, list[int]]:
    """Returns the indices in `agent_slots` of each group's agents, by group name.

    Args:
        agent_slots: The environment's agents.
        requested_groups: The agent names of each group. None groups agents with equal specs.

    Raises:
        UserError: Unless each agent is in exactly one group, whose agents have equal specs.
    """
    if requested_groups is None:
        return _group_by_specs(agent_slots)
    index_by_name = {agent_slot.name: index for index, agent_slot in enumerate(agent_slots)}
    groups = {}
    for name, agents in validate_groups(requested_groups).items():
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise UserError(
                f"Group {name!r} is not a valid directory name: use letters, digits, '_' and '-'."
            )
        for agent in map(str, agents):
            if agent not in index_by_name:
                raise UserError(
                    f"Group {name!r} lists {agent!r}; the agents are {list(index_by_name)}."
                )
        groups[name] = [index_by_name[str(agent)] for agent in agents]
        first, *others = (agent_slots[index] for index in groups[name])
        for other in others:
            if describe_specs(other) != describe_specs(first):
                raise UserError(
                    f"Agents {first.name!r} and {other.name!r} of group {name!r} have different "
                    "spaces; put them in different groups."
                )
    grouped = {index for indices in groups.values() for index in indices}
    if missing := [name for name, index in index_by_name.items() if index not in grouped]:
        raise UserError(f"Agents {missing} are in no group; add them to groups.")
    return groups


def assign_stored_groups(
    agent_slots: Sequence[AgentSlot], stored: Mapping[str, Any]
) -> dict[str, list[int]]:
    """Returns the indices in `agent_slots` of the agents of each group of a stored run.

    Args:
        agent_slots: The environment's agents. One that the run does not list joins the group with
            equal specs.
        stored: The agent names and specs of each group, from the run's metadata.
    """
    groups: dict[str, list[int]] = {}
    for index, agent_slot in enumerate(agent_slots):
        specs = describe_specs(agent_slot)
        compatible = [name for name, group in stored.items() if specs.items() <= group.items()]
        listed = [name for name, group in stored.items() if agent_slot.name in group["agents"]]
        names = [name for name in listed or compatible if name in compatible]
        if len(names) != 1:
            raise UserError(
                f"The spaces of agent {agent_slot.name!r} match {len(names)} of this run's "
                "policies; evaluate in an environment like the one it was trained in."
            )
        groups.setdefault(names[0], []).append(index)
    return groups


def describe_specs(agent_slot: AgentSlot) -> dict[str, object]:
    """Returns the observation and action specs of `agent_slot` in JSON form."""
    return {
        "observation_spec": _serialization.to_json(agent_slot.observation_spec),
        "action_spec": _serialization.to_json(agent_slot.action_spec),
    }


def _group_by_specs(agent_slots: Sequence[AgentSlot]) -> dict[str, list[int]]:
    """Groups agents with equal specs. Each of several groups is named after its first agent."""
    indices_by_specs: dict[str, list[int]] = {}
    for index, agent_slot in enumerate(agent_slots):
        indices_by_specs.setdefault(repr(describe_specs(agent_slot)), []).append(index)
    if len(indices_by_specs) == 1:
        return {"policy": list(range(len(agent_slots)))}
    groups: dict[str, list[int]] = {}
    for indices in indices_by_specs.values():
        first_name = re.sub(r"\W", "_", agent_slots[indices[0]].name) or "_"
        name = re.sub(r"(?<=.)_\d+$", "", first_name)
        while name in groups:
            name = first_name if first_name not in groups else f"{name}_"
        groups[name] = indices
    return groups
