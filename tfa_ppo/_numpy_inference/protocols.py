"""The interfaces that collection requires of policies, environments and observers.

TF-Agents' classes satisfy them too.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import LAST
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory

if TYPE_CHECKING:
    import tensorflow as tf

Transition = tuple[TimeStep, PolicyStep, TimeStep]
Observer = Callable[[Trajectory], object]
TransitionObserver = Callable[[Transition], object]
# Called at each step with the time step, the policy step and the next time step.
Listener = Callable[[TimeStep, PolicyStep, TimeStep], None]
# A policy's `action`.
ActionFunction = Callable[[TimeStep, ValueNest], PolicyStep]


class Policy(Protocol):
    """Any policy, on arrays or on tensors."""

    def get_initial_state(self, batch_size: int | None, /) -> ValueNest: ...
    def action(self, time_step: TimeStep, policy_state: ValueNest = (), /) -> PolicyStep: ...


@runtime_checkable
class TensorPolicy(Policy, Protocol):
    """A policy on tensors that declares its specs, and so can be traced."""

    @property
    def time_step_spec(self) -> TimeStep: ...
    @property
    def action_spec(self) -> SpecNest: ...
    @property
    def policy_state_spec(self) -> SpecNest: ...
    @property
    def info_spec(self) -> SpecNest: ...
    def distribution(self, time_step: TimeStep, policy_state: ValueNest = (), /) -> PolicyStep: ...
    def variables(self) -> Sequence["tf.Variable"]: ...


@runtime_checkable
class MaskedPolicy(Protocol):
    """A policy that may read a mask of legal actions out of its observation."""

    @property
    def action_spec(self) -> SpecNest: ...
    @property
    def observation_and_action_constraint_splitter(self) -> Callable[[Nest], Nest] | None: ...


class Environment(Protocol):
    """Any environment, on arrays or on tensors."""

    @property
    def batched(self) -> bool: ...
    @property
    def batch_size(self) -> int | None: ...
    def time_step_spec(self) -> TimeStep: ...
    def action_spec(self) -> SpecNest: ...
    def current_time_step(self) -> TimeStep | None: ...
    def reset(self) -> TimeStep: ...
    def step(self, action: ValueNest, /) -> TimeStep: ...


@runtime_checkable
class BlockObserver(Protocol):
    """A buffer or a metric that can take `[B, T]` rows at once."""

    def add_block(self, rows: Trajectory, /) -> object: ...


def has_capability(
    env: Environment, capability: Literal["clips_actions", "returns_new_arrays"]
) -> bool:
    """Returns whether `env` sets the attribute `capability`, so the loop can skip that work.

    A wrapper that forwards unknown attributes does not inherit it, since it may change the actions
    or the time steps.
    """
    return inspect.getattr_static(env, capability, False) is True


def find_rows_without_legal_action(policy: Policy, time_step: TimeStep) -> "tf.Tensor | None":
    """Returns a mask of the non-final steps with no legal action, or None without action masks."""
    from tfa_ppo.distributions import masks  # Imports TensorFlow, which the host loop must not.

    if not isinstance(policy, MaskedPolicy):
        return None
    split = policy.observation_and_action_constraint_splitter
    if split is None:
        return None
    mask, rank = split(time_step.observation)[1], len(time_step.step_type.shape)
    return masks.has_no_legal_action(mask, policy.action_spec, rank) & (time_step.step_type != LAST)
