"""Runs random actions in an environment, and reports the problems that training would hit."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
import tree

from tfa_ppo._core import messages
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.step_types import LAST
from tfa_ppo._env_runtime import env_wrappers
from tfa_ppo._env_runtime.env_checker import (
    AgentTimeStep,
    CheckedEnv,
    EnvChecker,
    Finding,
    MaskSplitter,
)
from tfa_ppo._env_runtime.env_types import EnvType
from tfa_ppo._env_runtime.multi_agent.agent_slots import AgentSlot
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import MultiAgentBatch
from tfa_ppo._env_runtime.pool_factory import MultiAgentOptions
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.specs import array_spec

__all__ = ["Finding", "check"]


def check(
    source: EnvironmentSource,
    *,
    steps: int = 1000,
    timeout: float | None = 60,
    mask_splitter: MaskSplitter | None = None,
    replay: bool = True,
) -> list[Finding]:
    """Checks an environment with random actions, and returns the findings, errors first.

    It then repeats the actions in new instances, to check that the seed determines the run and that
    a run can resume exactly. One instance is open at a time.

    Args:
        source: The environment to check. It is closed afterwards.
        steps: The number of legal random actions to take.
        timeout: Seconds after which one reset or step counts as hung; None for no timeout.
        mask_splitter: Splits an observation into `(observation, mask)`, as the setting does.
        replay: Whether a resume may replay episodes; the setting `resume_replay`.
    """
    checker = _create_checker(source, timeout, mask_splitter, replay)
    with contextlib.closing(source):
        try:
            checker.check_rollout(steps)
            if source.factory.can_create_multiple:
                checker.check_reproducibility()
        except (UserError, TrainingError) as error:
            checker.add_finding("error", "raised", str(error))
        except Exception as error:  # For example, a required attribute is missing.
            checker.add_finding("error", "raised", messages.format_error_with_location(error))
    severity_order = ("error", "warning", "note")
    return sorted(
        checker.findings.values(), key=lambda finding: severity_order.index(finding.severity)
    )


def _create_checker(
    source: EnvironmentSource, timeout: float | None, splitter: MaskSplitter | None, replay: bool
) -> EnvChecker:
    def create_env() -> CheckedEnv:
        return (_MultiAgentCheckedEnv if source.kind.is_multi_agent else _SingleAgentCheckedEnv)(
            source, timeout, replay
        )

    return EnvChecker(create_env, splitter, source.factory.entities)


class _SingleAgentCheckedEnv:
    """A `CheckedEnv` over the batch that training uses, with one environment."""

    def __init__(self, source: EnvironmentSource, timeout: float | None, replay: bool) -> None:
        self._is_graph = source.kind is EnvType.GRAPH
        self._env = env = source.batched(1, timeout=timeout, replay=replay)
        self._specs = array_spec.as_array_spec((env.observation_spec(), env.action_spec()))
        self.get_state, self.set_state, self.close = env.get_state, env.set_state, env.close

    def get_time_steps(self) -> dict[str, AgentTimeStep]:
        """Returns the current time step and its specs under the key "", resetting if needed."""
        time_step = self._env.current_time_step() or self._env.reset()
        return {"": AgentTimeStep(tree.map_structure(np.asarray, time_step), *self._specs)}

    def step(self, actions: Mapping[str, ValueNest]) -> int:
        """Applies `actions[""]`, and returns the number of episodes that ended."""
        return int(np.sum(np.asarray(self._env.step(actions[""]).step_type) == LAST))

    def inspect_wrappers(self) -> list[env_wrappers.WrapperReport]:
        return [] if self._is_graph else self._env.map_envs(env_wrappers.inspect_wrappers)


class _MultiAgentCheckedEnv:
    """A `CheckedEnv` over a `MultiAgentBatch`, with one environment and one group per agent."""

    def __init__(self, source: EnvironmentSource, timeout: float | None, replay: bool) -> None:
        def group_individually(slots: Sequence[AgentSlot]) -> dict[str, list[int]]:
            return {
                f"agent {slot.name}'s ": [agent_index] for agent_index, slot in enumerate(slots)
            }

        pool = source._open_pool(1, 0, timeout, replay, MultiAgentOptions())
        self._batch = batch = MultiAgentBatch.open(pool, group_individually)
        self.get_state, self.set_state, self.close = batch.get_state, batch.set_state, batch.close

    def get_time_steps(self) -> dict[str, AgentTimeStep]:
        """Returns the time step and specs of each agent that has a turn, by group name."""
        agent_steps = {}
        for name, turns in self._batch.batches.items():
            if turns.present.any():
                group, is_padding = self._batch.groups[name], not turns.time_step.discount.any()
                specs = group.time_step_spec.observation, group.action_spec
                agent_steps[name] = AgentTimeStep(turns.time_step, *specs, is_padding)
        return agent_steps

    def step(self, actions: Mapping[str, ValueNest]) -> int:
        """Applies `actions`, by group name, and returns the number of episodes that ended."""
        return len(self._batch.step(actions))

    def inspect_wrappers(self) -> list[env_wrappers.WrapperReport]:
        return self._batch.map_envs(env_wrappers.inspect_wrappers)
