"""The base class of policies that take and return NumPy arrays."""

import abc
from typing import Any

import numpy as np
import tree

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._tf_agents_compat import tf_agents_bridge
from tfa_ppo.trajectories import policy_step, trajectory
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed, Splitter

__all__ = ["Base", "PyPolicy"]


@tf_agents_bridge.register_virtual_subclass("PyPolicy")
class PyPolicy(abc.ABC):
    """A policy on NumPy time steps. Subclasses implement `_action`.

    Args:
        time_step_spec: a `TimeStep` of ArraySpecs, without a batch dimension.
        action_spec: the nest of ArraySpecs of one action.
        policy_state_spec: the nest of ArraySpecs carried from one call to the next.
        info_spec: the nest of ArraySpecs of `PolicyStep.info`.
        observation_and_action_constraint_splitter: maps an observation to
            `(network input, action mask)`. It is stored for subclasses to apply.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: SpecNest,
        policy_state_spec: SpecNest = (),
        info_spec: SpecNest = (),
        observation_and_action_constraint_splitter: Splitter | None = None,
    ) -> None:
        self._time_step_spec = time_step_spec
        self._action_spec = action_spec
        self._policy_state_spec = policy_state_spec
        self._info_spec = info_spec
        self._observation_and_action_constraint_splitter = (
            observation_and_action_constraint_splitter
        )

    @property
    def time_step_spec(self) -> TimeStep:
        return self._time_step_spec

    @property
    def action_spec(self) -> Nest:
        return self._action_spec

    @property
    def policy_state_spec(self) -> Nest:
        return self._policy_state_spec

    @property
    def info_spec(self) -> Nest:
        return self._info_spec

    @property
    def observation_and_action_constraint_splitter(self) -> Splitter | None:
        return self._observation_and_action_constraint_splitter

    @property
    def policy_step_spec(self) -> policy_step.PolicyStep:
        return policy_step.PolicyStep(self.action_spec, self.policy_state_spec, self.info_spec)

    @property
    def trajectory_spec(self) -> trajectory.Trajectory:
        """The spec of the trajectories that a driver collects with this policy."""
        spec = self.time_step_spec
        return trajectory.from_transition(spec, self.policy_step_spec, spec)

    @property
    def collect_data_spec(self) -> trajectory.Trajectory:
        return self.trajectory_spec

    def get_initial_state(self, batch_size: int | None = None) -> Nest:
        """Returns the state for an episode's first step."""
        return self._get_initial_state(batch_size)

    def action(
        self, time_step: TimeStep, policy_state: ValueNest = (), seed: Seed | None = None
    ) -> Any:
        """Returns the `PolicyStep` for `time_step`."""
        # Subclasses need not take a seed unless their callers pass one.
        if seed is None:
            return self._action(time_step, policy_state)
        return self._action(time_step, policy_state, seed=seed)

    @abc.abstractmethod
    def _action(self, time_step: TimeStep, policy_state: Nest, seed: Seed | None = None) -> Any:
        """Returns a `PolicyStep`."""

    def _get_initial_state(self, batch_size: int | None) -> Nest:
        outer_shape = () if batch_size is None else (batch_size,)
        return tree.map_structure(
            lambda spec: np.zeros((*outer_shape, *spec.shape), spec.dtype), self.policy_state_spec
        )


Base = PyPolicy  # Its name in TF-Agents' early releases.
