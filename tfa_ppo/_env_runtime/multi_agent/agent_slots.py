"""Each agent's specs, and the conversion of its observations and actions."""

from collections.abc import Hashable, Mapping

import numpy as np
import tree
from gymnasium import spaces

from tfa_ppo._core import action_masks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime import entity_spaces, gym_spaces, step_info
from tfa_ppo._env_runtime.adapter_options import AdapterOptions
from tfa_ppo._env_runtime.entity_padding import EntityPadder
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo._env_runtime.step_info import Info
from tfa_ppo.errors import UserError
from tfa_ppo.specs.array_spec import ArraySpec

GLOBAL_STATE = "global_state"


class AgentSlot:
    """The specs and converters of one of an environment's `possible_agents`.

    A mask in `info` makes the observation `{"observation": ..., "action_mask": ...}`. The global
    state for a centralized critic is one more key.

    Args:
        env: The PettingZoo environment.
        agent: The agent's id.
        info_masks: The action mask of each agent whose info had one at reset.
        state_spec: The spec of `env.state()`, or None to exclude it from observations.
        options: Its `keep_float64` and `entities` apply.

    Attributes:
        zero_observation: An observation of zeros, for padding.
    """

    def __init__(
        self,
        env: Env,
        agent: Hashable,
        info_masks: Mapping[Hashable, ValueNest],
        state_spec: SpecNest | None,
        options: AdapterOptions,
    ) -> None:
        self.agent, self.name = agent, str(agent)
        self.action_spec = gym_spaces.convert_space_to_spec(env.action_space(agent), "action")
        self.convert_action = gym_spaces.make_action_converter(env.action_space(agent))
        space = env.observation_space(agent)
        spec = entity_spaces.convert_observation_space(space, self.action_spec, options)
        self._supports_mask = step_info.supports_mask(spec, self.action_spec)
        self.mask_in_info = bool(info_masks) and self._supports_mask
        if self.mask_in_info:
            self._all_legal_mask = step_info.create_conditional_mask(
                _find_example_mask(env, agent, info_masks), self.action_spec
            ) or np.ones(
                sum(head.size for head in action_masks.list_heads(self.action_spec)), np.int8
            )
            spec = step_info.attach_mask_spec(spec, self._all_legal_mask)
        self.has_global_state, self._nests_observation = state_spec is not None, False
        if self.has_global_state:
            is_graph = isinstance(space, spaces.Graph) and not self.mask_in_info
            self._nests_observation = (
                is_graph or not isinstance(spec, Mapping) or GLOBAL_STATE in spec
            )
            spec = self._add_global_state(spec, state_spec)
        self.observation_spec = spec
        self.zero_observation = tree.map_structure(
            lambda leaf: np.zeros(leaf.shape, leaf.dtype), spec
        )
        label = f"agent {self.name}'s observation"
        self._pad = EntityPadder(spec, label).pad
        self._convert = SpecValidator(spec, label, bounds=True).convert

    def convert_observation(
        self, observation: ValueNest, info: Info | None, state: ValueNest = None
    ) -> ValueNest:
        """Returns a validated copy of `observation`, with the mask in `info` and `state` added."""
        if self.mask_in_info:
            mask = info.get(step_info.MASK_KEY) if info else None
            if type(mask) is dict:
                step_info.validate_mask_keys(mask, self.action_spec)
            observation = step_info.attach_mask(
                observation, self._all_legal_mask if mask is None else mask, self._all_legal_mask
            )
        elif info and step_info.MASK_KEY in info and self._supports_mask:
            raise UserError(
                f"agent {self.name}'s info has an 'action_mask' now, but no info had one at "
                "reset; include it in the infos of reset"
            )
        if self.has_global_state:
            observation = self._add_global_state(observation, state)
        return self._convert(self._pad(observation))

    def remove_global_state(self, observation: Nest) -> ValueNest:
        """Returns `observation` without the global state."""
        if self._nests_observation:
            return observation["observation"]
        if self.has_global_state:
            return {key: value for key, value in observation.items() if key != GLOBAL_STATE}
        return observation

    def _add_global_state(self, observation: Nest, state: ValueNest) -> dict[str, ValueNest]:
        if self._nests_observation:
            return {"observation": observation, GLOBAL_STATE: state}
        return {**observation, GLOBAL_STATE: state}


def _find_example_mask(
    env: Env, agent: Hashable, info_masks: Mapping[Hashable, ValueNest]
) -> ValueNest:
    """Returns the mask of `agent`, or else of an agent with its action space, or else None."""
    peers = (
        other
        for other in (agent, *env.possible_agents)
        if info_masks.get(other) is not None and env.action_space(other) == env.action_space(agent)
    )
    return next((info_masks[other] for other in peers), None)


def create_agent_slots(
    env: Env, infos: Mapping[Hashable, Info], centralized_critic: bool, options: AdapterOptions
) -> list[AgentSlot]:
    """Returns one `AgentSlot` for each of `env.possible_agents`.

    Args:
        env: A PettingZoo environment that has just been reset.
        infos: The infos of that reset, by agent.
        centralized_critic: Whether observations include `env.state()`.
        options: Its `keep_float64` and `entities` apply.
    """
    agents = list(getattr(env, "possible_agents", ()))
    if not agents:
        raise UserError("it has no possible_agents; set that to every agent that can appear")
    if len(set(map(str, agents))) < len(agents):
        raise UserError(f"its possible_agents {agents} need different names")
    # An agent that has not yet moved or joined may have no mask.
    info_masks = {
        agent: info[step_info.MASK_KEY]
        for agent, info in infos.items()
        if isinstance(info, Mapping) and step_info.MASK_KEY in info
    }
    state_spec = _get_global_state_spec(env, options) if centralized_critic else None
    return [AgentSlot(env, agent, info_masks, state_spec, options) for agent in agents]


def _get_global_state_spec(env: Env, options: AdapterOptions) -> Nest:
    """Returns the spec of `env.state_space`, or else one inferred from `env.state()`.

    Raises `UserError` if `env` does not implement `state`.
    """
    try:
        state = env.state()
    except NotImplementedError, AttributeError:
        raise UserError("centralized_critic needs a state() method, and it has none") from None
    if hasattr(env, "state_space"):
        return entity_spaces.convert_observation_space(env.state_space, (), options, GLOBAL_STATE)
    is_float64 = options.keep_float64 and np.asarray(state).dtype in (np.float64, np.int64)
    return ArraySpec(np.shape(state), np.float64 if is_float64 else np.float32, GLOBAL_STATE)
