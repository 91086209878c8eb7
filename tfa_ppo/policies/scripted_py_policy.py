"""A policy that executes a fixed list of actions."""

from collections.abc import Sequence

import numpy as np
import tree

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.policies.py_policy import PyPolicy
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed

__all__ = ["ScriptedPyPolicy"]


class ScriptedPyPolicy(PyPolicy):
    """Takes each action of `action_script`, a list of `(repeat count, action)`, in order.

    The state is `[index in the script, number of times that its action has been taken]`.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: SpecNest,
        action_script: Sequence[tuple[int, ValueNest]],
    ) -> None:
        super().__init__(time_step_spec, action_spec)
        self._action_script = action_script

    def _get_initial_state(self, batch_size: int | None) -> list[int]:
        return [0, 0]

    def _action(
        self, time_step: TimeStep, policy_state: Nest, seed: Seed | None = None
    ) -> PolicyStep:
        """Returns the next scripted action and advances the state; raises at the script's end."""
        if seed is not None:
            raise NotImplementedError("ScriptedPyPolicy is deterministic; omit seed.")
        script = self._action_script
        index, repeat_count = (
            policy_state if policy_state is not None and len(policy_state) else (0, 0)
        )
        while index < len(script) and repeat_count >= script[index][0]:
            index, repeat_count = index + 1, 0
        if index >= len(script):
            raise UserError("Episode is longer than the provided scripted policy; extend it.")
        action = tree.map_structure_up_to(
            self.action_spec,
            lambda spec, value: np.asarray(value, spec.dtype),
            self.action_spec,
            script[index][1],
        )
        if not array_spec.check_arrays_nest(action, self.action_spec):
            raise UserError(
                f"Action at index {index} does not match the environment's action_spec: it is "
                f"{action}, and must match {self.action_spec}."
            )
        return PolicyStep(action, [index, repeat_count + 1])
