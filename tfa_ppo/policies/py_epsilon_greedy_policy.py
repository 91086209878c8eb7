"""Epsilon-greedy exploration, in NumPy."""

import numpy as np

from tfa_ppo._core.nests import ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.policies.py_policy import PyPolicy
from tfa_ppo.policies.random_py_policy import RandomPyPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed

__all__ = ["EpsilonGreedyPolicy"]


class EpsilonGreedyPolicy(PyPolicy):
    """Calls `random_policy` with probability `epsilon`, and otherwise `greedy_policy`.

    Args:
        greedy_policy: The policy to exploit. It provides the specs and the state.
        epsilon: The initial probability of a random action, from 0 to 1.
        random_policy: The policy to explore with; a `RandomPyPolicy` by default.
        epsilon_decay_end_count: If set, epsilon decays linearly over this many calls.
        epsilon_decay_end_value: The final epsilon, from 0 to `epsilon`.
        random_seed: Seeds the choice of policy, and the default `random_policy`.
    """

    def __init__(
        self,
        greedy_policy: PyPolicy,
        epsilon: float,
        random_policy: PyPolicy | None = None,
        epsilon_decay_end_count: int | None = None,
        epsilon_decay_end_value: float | None = None,
        random_seed: int | None = None,
    ) -> None:
        if not 0 <= epsilon <= 1:
            raise UserError(f"epsilon is {epsilon}; it must be between 0 and 1.")
        final_epsilon = epsilon if epsilon_decay_end_count is None else epsilon_decay_end_value
        if final_epsilon is None or not 0 <= final_epsilon <= epsilon:
            raise UserError(
                f"epsilon_decay_end_value is {final_epsilon}; it must be between 0 and epsilon."
            )
        super().__init__(
            greedy_policy.time_step_spec,
            greedy_policy.action_spec,
            greedy_policy.policy_state_spec,
            greedy_policy.info_spec,
        )
        self._greedy_policy = greedy_policy
        self._random_policy = random_policy or RandomPyPolicy(
            self.time_step_spec,
            self.action_spec,
            info_spec=self.info_spec,
            seed=random_seed,
            observation_and_action_constraint_splitter=getattr(
                greedy_policy, "observation_and_action_constraint_splitter", None
            ),
        )
        self._initial_epsilon, self._final_epsilon, self._decay_call_count = (
            epsilon,
            final_epsilon,
            epsilon_decay_end_count or 1,
        )
        self._count = 0
        self._rng = np.random.RandomState(random_seed)

    def _get_initial_state(self, batch_size: int | None) -> ValueNest:
        """Calls `get_initial_state` of both policies, and returns the greedy policy's state."""
        self._random_policy.get_initial_state(batch_size=batch_size)
        return self._greedy_policy.get_initial_state(batch_size=batch_size)

    def _get_epsilon(self) -> float:
        """Returns epsilon after its linear decay over the `action` calls so far."""
        progress = min(max(self._count - 1, 0) / self._decay_call_count, 1)
        return self._initial_epsilon + progress * (self._final_epsilon - self._initial_epsilon)

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest = (), seed: Seed | None = None
    ) -> PolicyStep:
        """Counts the call, and selects the random or the greedy policy for the whole batch."""
        if seed is not None:
            raise NotImplementedError("EpsilonGreedyPolicy takes no seed here; use random_seed.")
        self._count += 1
        if self._rng.rand() >= self._get_epsilon():
            return self._greedy_policy.action(time_step, policy_state=policy_state)
        step = self._random_policy.action(time_step)
        return PolicyStep(step.action, policy_state, step.info)
