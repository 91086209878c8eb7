"""Runs the step loop on NumPy arrays, for every driver and evaluation. Imports no TensorFlow."""

from collections.abc import Callable, Sequence

import numpy as np
import tree

from tfa_ppo._core import clipping
from tfa_ppo._core.nests import Nest, ValueNest, map_leaves
from tfa_ppo._core.step_types import FIRST
from tfa_ppo._env_runtime.step_loop import run_loop
from tfa_ppo._numpy_inference.protocols import (
    ActionFunction,
    Environment,
    Listener,
    Observer,
    Policy,
    has_capability,
)
from tfa_ppo._rollout.observer_dispatch import BlockBuilder, Observers, runs_user_code
from tfa_ppo._rollout.stop_conditions import Limits, RemainingLimits
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep

WorkerCollector = Callable[
    [TimeStep, Nest, RemainingLimits, Sequence[Observer]], tuple[TimeStep, Nest]
]


class HostLoop:
    """Steps `env` with the actions of a policy.

    The environment receives actions clipped to their bounds. Observers receive the unclipped
    actions, since the policy's log probabilities refer to those.
    """

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._copies_time_steps = not has_capability(env, "returns_new_arrays")
        self._clip = None
        spec = env.action_spec()
        if not has_capability(env, "clips_actions") and any(
            map(clipping.is_bounded_continuous, tree.flatten(spec))
        ):
            self._clip = clipping.make_array_clipper(spec)

    def collect(
        self,
        action_fn: ActionFunction,
        time_step: TimeStep,
        state: ValueNest,
        limits: Limits,
        observers: Observers,
        listeners: Sequence[Listener] = (),
        collect_in_workers: WorkerCollector | None = None,
        sync_weights: Listener | None = None,
    ) -> tuple[TimeStep, ValueNest]:
        """Steps the environment until one of `limits` is reached, and calls `observers`.

        Args:
            action_fn: Maps a time step and a policy state to a `PolicyStep`.
            time_step: The environment's current time step.
            state: The first policy state.
            limits: When to stop.
            observers: Receive the trajectory rows.
            listeners: Called at each step, before `observers`.
            collect_in_workers: Takes the first steps in worker processes. Used only if there are no
                listeners and no row observers.
            sync_weights: Called after each step in which user code may have changed the weights.

        Returns:
            The last time step and policy state.
        """
        remaining, block_builder = RemainingLimits(limits), BlockBuilder(observers.blocks)
        if collect_in_workers and not listeners and not observers.rows:
            time_step, state = collect_in_workers(time_step, state, remaining, observers.blocks)
        may_train = bool(listeners) or any(map(runs_user_code, observers.rows))
        listeners = [*listeners]
        if observers.rows:
            listeners.append(observers.notify_row_observers)
        if sync_weights and may_train:
            listeners.append(sync_weights)
        if observers.blocks:
            listeners.append(block_builder.add)
        if not limits.has_fixed_length:
            listeners.append(remaining.count_step)
        try:
            return self.run(
                action_fn,
                time_step,
                state,
                remaining.should_stop,
                listeners,
                start_step=remaining.worker_step_count,
            )
        finally:
            block_builder.flush()

    def run(
        self,
        action_fn: Callable[[TimeStep, Nest], PolicyStep],
        time_step: TimeStep,
        state: ValueNest,
        should_stop: Callable[[int], bool],
        listeners: Sequence[Listener],
        phase: str = "rollout",
        start_step: int = 0,
    ) -> tuple[TimeStep, Nest]:
        """Runs `run_loop` on the environment, from its current `time_step`."""
        step_fn = self._step if self._copies_time_steps or self._clip else self._env.step
        return run_loop(
            action_fn,
            step_fn,
            (copy_time_step(time_step), state),
            should_stop,
            listeners,
            phase,
            start_step,
        )

    def _step(self, action: ValueNest) -> TimeStep:
        """Steps the environment, clipping `action` and copying the result where required."""
        next_time_step = self._env.step(self._clip(action) if self._clip else action)
        return copy_time_step(next_time_step) if self._copies_time_steps else next_time_step


class RestartingPolicy:
    """Wraps a Python policy for one run, and resets its state at the start of each episode.

    Args:
        policy: A Python policy. TensorFlow policies reset their own state.
        batch_size: The argument of `policy.get_initial_state`.
        resets_state: If False, the state is passed to `policy` unchanged.

    Attributes:
        previous_state: The policy state that was the input of the latest action.
    """

    def __init__(self, policy: Policy, batch_size: int | None, resets_state: bool = True) -> None:
        self._policy, self._batch_size, self._resets_state = policy, batch_size, resets_state
        self._has_acted = False
        self.previous_state: ValueNest = ()

    def action(self, time_step: TimeStep, state: ValueNest) -> PolicyStep:
        if self._resets_state and self._has_acted:  # The first step keeps the caller's state.
            is_first = time_step.step_type == FIRST
            state = self._reset_state_rows(state, is_first) if np.count_nonzero(is_first) else state
        self._has_acted, self.previous_state = True, state
        step = self._policy.action(time_step, state)
        # Steps are buffered for block observers, and a policy may reuse its output arrays.
        info = map_leaves(_copy_if_array, step.info)
        return type(step)(map_leaves(np.array, step.action), step.state, info)

    def _reset_state_rows(self, state: ValueNest, is_first: np.ndarray) -> ValueNest:
        """Returns `state` with the initial state in the rows where `is_first` is True."""

        def reset_leaf(leaf: Nest, initial: Nest) -> Nest:
            if np.shape(leaf)[:1] != is_first.shape:  # The whole batch shares this leaf.
                return leaf
            return np.where(is_first.reshape(-1, *[1] * (np.ndim(leaf) - 1)), initial, leaf)

        initial = self._policy.get_initial_state(self._batch_size)
        if np.all(is_first):
            return initial
        return tree.map_structure(reset_leaf, state, initial, check_types=False)


def copy_time_step(time_step: TimeStep) -> TimeStep:
    """Returns a deep copy of `time_step`, since an environment may reuse its arrays."""
    try:
        step_type, reward, discount, observation = time_step
        if type(observation) is np.ndarray:
            return type(time_step)(
                step_type.copy(), reward.copy(), discount.copy(), observation.copy()
            )
    except AttributeError:
        pass
    return map_leaves(np.array, time_step)


def _copy_if_array(leaf: object) -> object:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
