"""Several Python policies that act as one batch."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tree

from tfa_ppo._core.nests import ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.policies.py_policy import PyPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed
from tfa_ppo.utils import nest_utils

__all__ = ["BatchedPyPolicy"]


class BatchedPyPolicy(PyPolicy):
    """Runs each row of a batch through its own unbatched policy.

    Args:
        policies: One policy for each row. All must have the same specs.
        multithreading: Whether to run each policy in its own thread.
    """

    def __init__(self, policies: Sequence[PyPolicy], multithreading: bool = True) -> None:
        if not isinstance(policies, list | tuple) or not policies:
            raise UserError(f"policies is {policies!r}; pass a list of at least one.")
        specs = [
            (policy.time_step_spec, policy.action_spec, policy.policy_state_spec, policy.info_spec)
            for policy in policies
        ]
        for index, policy_specs in enumerate(specs):
            if policy_specs != specs[0]:
                raise UserError(
                    f"Policy {index} has the specs {policy_specs}; all must have {specs[0]}."
                )
        super().__init__(*specs[0])
        self._policies = list(policies)
        self._map: Callable[..., Iterable[Any]] = map
        if multithreading and len(policies) > 1:
            self._map = ThreadPoolExecutor(len(policies)).map

    def _get_initial_state(self, batch_size: int | None) -> ValueNest:
        """Stacks the policies' unbatched initial states; `batch_size` is ignored."""
        return nest_utils.stack_nested_arrays(
            [policy.get_initial_state() for policy in self._policies]
        )

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        if seed is not None:
            raise NotImplementedError("BatchedPyPolicy takes no seed; seed each policy.")
        rows = nest_utils.unstack_nested_arrays(time_step)
        if len(rows) != len(self._policies):
            raise UserError(
                f"time_step has {len(rows)} rows, but there are {len(self._policies)} policies."
            )
        states = [()] * len(rows)
        if policy_state is not None and tree.flatten(policy_state):
            states = nest_utils.unstack_nested_arrays(policy_state)
        steps = self._map(lambda policy, *args: policy.action(*args), self._policies, rows, states)
        return nest_utils.stack_nested_arrays(list(steps))
