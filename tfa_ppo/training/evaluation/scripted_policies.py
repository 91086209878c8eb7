"""Adapts scripted policies to the evaluation loops that trained policies use."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tree

from tfa_ppo._core import action_masks, clipping, messages, spec_checks
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo._env_runtime import spec_validator, step_info
from tfa_ppo._env_runtime.entity_padding import EntityPadder
from tfa_ppo._env_runtime.multi_agent.agent_slots import AgentSlot
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep

_Splitter = Callable[[Nest], tuple[Nest, Nest]]


@dataclasses.dataclass(frozen=True)
class ScriptedPolicy:
    """A scripted policy.

    Attributes:
        name: The name in results and error messages.
        function: Maps one observation to an action; None selects random actions. A class is a
            stateful policy: each episode of each agent calls a new instance.
    """

    name: str
    function: Callable[..., ValueNest] | None


class ScriptedPlayer:
    """Calls a scripted policy for each row of a batch, and validates its actions.

    Args:
        policy: The scripted policy. Its `function` must not be None.
        observation_spec: The array specs of one observation.
        action_spec: The array specs of one action.
        splitter: Extracts the action mask from an observation, if there is one.
        agent_slots: The group's agents, in a multi-agent environment.
    """

    def __init__(
        self,
        policy: ScriptedPolicy,
        observation_spec: SpecNest,
        action_spec: SpecNest,
        splitter: _Splitter | None,
        agent_slots: Sequence[AgentSlot] = (),
    ) -> None:
        assert policy.function is not None
        self._name, self._function = policy.name, policy.function
        self._spec, self._splitter, self._agent_slots = action_spec, splitter, agent_slots
        self._unpad = EntityPadder(observation_spec).unpad
        self._convert = spec_validator.SpecValidator(action_spec, "action").convert
        self._stack, self._clip = (
            Layout(action_spec).stack,
            clipping.make_array_clipper(action_spec),
        )
        self._placeholder_action = step_info.sample_legal_action(
            action_spec, None, np.random.default_rng(0)
        )
        self._instances: dict[int, Callable[..., ValueNest]] = {}  # By row.
        self._accepts_agent = bool(agent_slots) and _has_agent_parameter(policy.function)

    def act(self, time_step: TimeStep, rows: np.ndarray, assigned_mask: np.ndarray) -> PolicyStep:
        """Returns the clipped actions for a batch; inactive rows get a placeholder action.

        Args:
            time_step: A batch of `[N]` time steps.
            rows: `[N]` row indices, which identify each element's environment and agent.
            assigned_mask: `[N]` booleans, true where this policy controls the agent.
        """
        active_mask = assigned_mask & (time_step.step_type != LAST)
        observation_copy = tree.map_structure(
            np.array, time_step.observation
        )  # The policy may mutate its input.
        observations = Layout(observation_copy).split(observation_copy)
        row_actions = [self._placeholder_action] * len(active_mask)
        for index in np.flatnonzero(active_mask):
            is_first_step = time_step.step_type[index] == FIRST
            row_actions[index] = self._compute_action(
                observations[index], int(rows[index]), is_first_step
            )
        actions = self._stack(row_actions)
        masks = self._splitter(time_step.observation)[1] if self._splitter else None
        if invalid_action := find_invalid_action(actions, self._spec, masks, active_mask):
            raise UserError(
                f"The scripted policy {self._name} returned an invalid action: {invalid_action[1]}."
            )
        return PolicyStep(self._clip(actions), (), ())

    def _compute_action(self, observation: ValueNest, row: int, is_first_step: bool) -> ValueNest:
        """Calls the policy on one unpadded `observation`, and converts its result to the spec.

        If the policy is a class, `is_first_step` creates a new instance for `row`.
        """
        function, observation = self._function, self._unpad(observation)
        kwargs: dict[str, Hashable] = {}
        if self._agent_slots:
            agent_slot = self._agent_slots[row % len(self._agent_slots)]
            observation = agent_slot.remove_global_state(observation)
            kwargs = {"agent": agent_slot.agent} if self._accepts_agent else {}
        try:
            if isinstance(function, type):
                if is_first_step:
                    self._instances[row] = function()
                function = self._instances[row]
            action = function(observation, **kwargs)
        except Exception as error:
            raise UserError(
                f"The scripted policy {self._name} failed on the observation "
                f"{spec_validator.format_value(observation)}: "
                f"{messages.format_error_with_location(error)}"
            ) from error
        try:
            return self._convert(action)
        except UserError as error:
            action_text = spec_validator.format_value(action)
            raise UserError(
                f"The scripted policy {self._name} returned {action_text}: {error}."
            ) from None


class PlayerPolicy:
    """Adapts a player's `act` to the Python policy interface, for all rows of a batch."""

    def __init__(self, act: Callable[[TimeStep, np.ndarray, np.ndarray], PolicyStep]) -> None:
        self._act = act

    def get_initial_state(self, batch_size: int | None) -> ValueNest:
        return ()

    def action(self, time_step: TimeStep, policy_state: ValueNest = ()) -> PolicyStep:
        batch_size = len(time_step.step_type)
        return self._act(time_step, np.arange(batch_size), np.ones(batch_size, bool))


def find_invalid_action(
    actions: ValueNest, spec: SpecNest, masks: ValueNest, active_mask: np.ndarray
) -> tuple[int, str] | None:
    """Finds an action that is not finite, is out of bounds or is masked out.

    Args:
        actions: A batch of `[N]` actions.
        spec: The array specs of one action.
        masks: The action masks of the batch, or None.
        active_mask: `[N]` booleans that select the rows to check.

    Returns:
        The row index and a description of the violation, or None if all actions are valid.
    """
    batch_size, mask_offset = len(active_mask), 0
    if masks is not None and action_masks.list_heads(spec):
        masks = action_masks.flatten_given_actions(masks, spec, actions)
    for (path, leaf), leaf_actions in zip(
        tree.flatten_with_path(spec), tree.flatten(actions), strict=True
    ):
        values = leaf_actions.reshape(batch_size, -1)
        violations = {"is not finite": ~np.isfinite(values)}
        if leaf.dtype.kind != "f":
            low, high = (
                np.broadcast_to(bound, leaf.shape).ravel().astype(np.int64)
                for bound in (leaf.minimum, leaf.maximum)
            )
            violations = {
                f"lies outside [{leaf.minimum}, {leaf.maximum}]": (values < low) | (values > high)
            }
            if masks is not None:
                action_counts = high - low + 1
                mask_indices = (
                    mask_offset
                    + np.cumsum(action_counts)
                    - action_counts
                    + np.clip(values, low, high)
                    - low
                )
                violations["its mask forbids"] = np.take_along_axis(masks, mask_indices, 1) == 0
                mask_offset += int(action_counts.sum())
        for reason, violation_mask in violations.items():
            for row, column in np.argwhere(violation_mask & active_mask[:, None])[:1]:
                field = spec_checks.format_field_name("action", path)
                return int(row), f"{field} holds {values[row, column]}, which {reason}"
    return None


def _has_agent_parameter(function: Callable[..., ValueNest]) -> bool:
    callee = function.__call__ if isinstance(function, type) else function
    try:
        return "agent" in inspect.signature(callee).parameters
    except ValueError:  # Some extension types have no signature.
        return False
