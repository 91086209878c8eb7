"""A rollout buffer that is written by agent id and read by group."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tree

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime import spec_validator
from tfa_ppo.errors import UserError
from tfa_ppo.multi_agent import _groups
from tfa_ppo.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer
from tfa_ppo.specs.array_spec import ArraySpec

_FIELDS = ("observation", "policy_action", "policy_probability", "vf_action", "reward")
_ALL_AGENTS_KEY = "__all__"


class MultiAgentMemory:
    """One buffer for each group, with a row for each of its agents.

    Shapes and dtypes are inferred from a group's first step, but an integer observation is
    promoted to float when a float is added. The storage doubles when it is full.

    Args:
        groups: The agent ids of each group, in the order that `get_memory` returns them.
        capacity: The initial capacity in steps.
    """

    def __init__(self, groups: Mapping[str, Sequence[Any]], capacity: int = 256) -> None:
        if not isinstance(capacity, int) or capacity < 1:
            raise UserError(f"capacity is {capacity!r}; pass an integer of at least 1.")
        self.groups = _groups.validate_groups(groups)
        self._capacity = capacity
        self._buffers: dict[str, PyUniformReplayBuffer] = {}

    def update_memory(
        self,
        observation: Mapping[Any, ValueNest],
        policy_action: Mapping[Any, ValueNest],
        policy_probability: Mapping[Any, ValueNest],
        vf_action: Mapping[Any, ValueNest],
        reward: Mapping[Any, ValueNest],
        done: Mapping[Any, ValueNest] | None = None,
    ) -> None:
        """Copies one step into the buffers, or raises and stores nothing.

        Each argument is a dict by agent id. If only some agents of a group acted, the others get a
        row of zeros, which `get_flags` marks.

        Args:
            observation: The observations.
            policy_action: The actions. Its keys are the agents that acted.
            policy_probability: The action probabilities.
            vf_action: The value estimates.
            reward: The rewards.
            done: Whether each episode ended. The key `"__all__"` applies to all agents.
        """
        arguments = (observation, policy_action, policy_probability, vf_action, reward)
        fields = dict(zip(_FIELDS, arguments, strict=True))
        self._check_agents({**fields, "done": done or {}})
        steps = {}
        for group, agents in self.groups.items():
            items = {
                agent: {name: values[agent] for name, values in fields.items()}
                | {
                    "acted": True,
                    "done": bool(done and (done.get(agent) or done.get(_ALL_AGENTS_KEY))),
                }
                for agent in agents
                if agent in policy_action
            }
            if items:
                steps[group] = self._stack_items(group, items)
        for group, (spec, step) in steps.items():
            self._ensure_capacity(group, spec).add_batch(step)

    def get_memory(self, group: str) -> tuple[Nest, Nest, Nest, Nest, Nest, int, int]:
        """Returns observations, actions, probabilities, values, rewards, agents and steps.

        The first five are `[agents * steps, ...]` copies: all of the first agent's steps, then
        all of the second's. `steps` is the number for each agent.
        """
        rows, steps = self._merge_rows(group)
        observations, actions, probabilities, values, rewards = (rows[name] for name in _FIELDS)
        return observations, actions, probabilities, values, rewards, len(self.groups[group]), steps

    def get_flags(self, group: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns two masks of `get_memory`'s rows: the agent acted, and its episode ended."""
        rows, _ = self._merge_rows(group)
        return rows["acted"].astype(bool), rows["done"].astype(bool)

    def reset_memory(self) -> None:
        """Removes every step, and keeps the allocated storage."""
        for buffer in self._buffers.values():
            buffer.clear()

    def _check_agents(self, fields: Mapping[str, Any]) -> None:
        """Raises unless `fields` are dicts of known agents, complete for each agent that acted."""
        known_agents = [agent for agents in self.groups.values() for agent in agents]
        for name, values in fields.items():
            if not isinstance(values, Mapping):
                raise UserError(f"{name} is a {type(values).__name__}; pass a dict by agent id.")
        for agent in [*fields["policy_action"], *(fields["done"].keys() - {_ALL_AGENTS_KEY})]:
            if agent not in known_agents:
                raise UserError(f"Agent {agent!r} is in no group; the agents are {known_agents}.")
        for agent in fields["policy_action"]:
            for name in _FIELDS:
                if agent not in fields[name]:
                    raise UserError(f"Agent {agent!r} has a policy_action but no {name}.")

    def _stack_items(self, group: str, items: Mapping[Any, Nest]) -> tuple[Nest, Nest]:
        """Returns the spec that `group` needs for `items`, and a batch with one row per agent."""
        if group in self._buffers:
            spec = self._buffers[group].data_spec
        else:
            first = next(iter(items.values()))
            spec = {
                name: _infer_spec(value, name, force_float=name in _FIELDS[2:])
                for name, value in first.items()
            }
        for agent, item in items.items():
            if spec_validator.find_spec_mismatch(spec, item, ""):
                spec = {
                    **spec,
                    "observation": _promote_to_float(spec["observation"], item["observation"]),
                }
                spec_validator.require_spec_match(spec, item, f"agent {agent}")
        zeros = tree.map_structure(lambda leaf: np.zeros(leaf.shape, leaf.dtype), spec)
        return spec, spec_validator.SpecValidator(spec).stack(
            [items.get(agent, zeros) for agent in self.groups[group]]
        )

    def _ensure_capacity(self, group: str, spec: SpecNest) -> PyUniformReplayBuffer:
        """Returns the buffer of `group`, reallocated if it is full or `spec` has changed."""
        old = self._buffers.get(group)
        if old is None or old.size == old.capacity or spec is not old.data_spec:
            capacity = self._capacity if old is None else max(old.capacity, 2 * old.size)
            new = PyUniformReplayBuffer(spec, capacity, batch_size=len(self.groups[group]))
            if old is not None and old.size:
                rows = old.gather_all()
                new.add_block(
                    tree.map_structure(
                        lambda leaf, leaf_spec: leaf.astype(leaf_spec.dtype), rows, spec
                    )
                )
            self._buffers[group] = new
        return self._buffers[group]

    def _merge_rows(self, group: str) -> tuple[Mapping[str, Any], int]:
        """Returns the `[agents * steps, ...]` fields of `group`, and the step count."""
        if group not in self.groups:
            raise UserError(f"Unknown group {group!r}; the groups are {list(self.groups)}.")
        if group not in self._buffers:
            return {name: np.zeros(0, np.float32) for name in (*_FIELDS, "acted", "done")}, 0
        buffer = self._buffers[group]
        count = buffer.batch_size * buffer.size
        rows = tree.map_structure(
            lambda leaf: leaf.reshape(count, *leaf.shape[2:]), buffer.gather_all()
        )
        return rows, buffer.size


def _promote_to_float(spec: SpecNest, observation: ValueNest) -> ValueNest:
    """Returns `spec` with a float dtype wherever `observation` has one."""
    try:
        return tree.map_structure(
            lambda old, new: ArraySpec(old.shape, new.dtype) if new.dtype.kind == "f" else old,
            spec,
            _infer_spec(observation, "observation", force_float=False),
        )
    except TypeError, ValueError:  # A structure mismatch, which the caller reports.
        return spec


def _infer_spec(value: object, name: str, force_float: bool) -> Nest:
    """Infers the spec of `value`. A list of elements with equal shapes is one array.

    Args:
        value: A number, an array or a nest of them.
        name: The field's name in error messages.
        force_float: Whether to use float32 even if `value` is an integer, such as a reward of 0.
    """
    if isinstance(value, Mapping):
        return {
            key: _infer_spec(child, f"{name}/{key}", force_float) for key, child in value.items()
        }
    if isinstance(value, tuple | list):
        child_specs = tuple(_infer_spec(child, name, force_float) for child in value)
        shapes = {getattr(child, "shape", None) for child in child_specs}
        if isinstance(value, tuple) or len(shapes) > 1 or None in shapes:
            return child_specs
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise UserError(
            f"{name} is a {type(value).__name__}; pass numbers, arrays or dicts of them."
        )
    return ArraySpec(
        array.shape, np.float32 if force_float or array.dtype.kind == "f" else array.dtype
    )
