"""A driver for Python environments and Python policies."""

import functools
from collections.abc import Callable, Sequence

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._numpy_inference.protocols import Environment, Observer, Policy, TransitionObserver
from tfa_ppo._rollout import worker_rollouts
from tfa_ppo._rollout.host_loop import HostLoop, RestartingPolicy
from tfa_ppo._rollout.observer_dispatch import Observers
from tfa_ppo._rollout.stop_conditions import Limits
from tfa_ppo.drivers.driver import Driver
from tfa_ppo.policies.py_tf_eager_policy import PyTFEagerPolicy
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory

__all__ = ["PyDriver"]


class PyDriver(Driver):
    """Collects until `max_steps` steps or `max_episodes` episodes, summed over the batch.

    Args:
        env: A Python environment, batched or not.
        policy: A Python policy.
        observers: Each is called with every `Trajectory` row, boundary rows included.
        transition_observers: Each is called with `(time_step, policy_step, next_time_step)`, where
            `policy_step.state` is the state from before the action.
        info_observers: Each is called with `env.get_info()` after every step.
        max_steps: The step limit of a run; 0 or None for no limit.
        max_episodes: The episode limit of a run; 0 or None for no limit. One limit must be set.
        end_episode_on_boundary: Whether an episode counts at its boundary row rather than at its
            last step.
    """

    def __init__(
        self,
        env: Environment,
        policy: Policy,
        observers: Sequence[Observer],
        transition_observers: Sequence[TransitionObserver] | None = None,
        info_observers: Sequence[Callable[[Nest], object]] | None = None,
        max_steps: float | None = None,
        max_episodes: float | None = None,
        end_episode_on_boundary: bool = True,
    ) -> None:
        super().__init__(env, policy, observers, transition_observers, info_observers)
        limits = Limits.from_driver_arguments(max_steps, max_episodes)
        self._limits = limits._replace(count_at_boundary=end_episode_on_boundary)
        self._loop = HostLoop(env)

    def run(self, time_step: TimeStep, policy_state: ValueNest = ()) -> tuple[TimeStep, Nest]:
        """Collects from `time_step` and `policy_state`, and returns the last of each."""
        env, policy = self.env, self.policy
        # As in TF-Agents, a batched policy resets its own state.
        restarting_policy = RestartingPolicy(
            policy, env.batch_size or 1, resets_state=not env.batched
        )
        observers = [
            *self.observers,
            *([self._notify_info_observers] if self.info_observers else []),
        ]
        grouped_observers = Observers(rows=observers)
        if env.batched:
            grouped_observers = Observers.partition(observers, self.transition_observers)

        def notify_transition_observers(
            time_step: TimeStep, action: PolicyStep, next_time_step: TimeStep
        ) -> None:
            for observer in self.transition_observers:
                observer(
                    (
                        time_step,
                        action._replace(state=restarting_policy.previous_state),
                        next_time_step,
                    )
                )

        listeners = [notify_transition_observers] if self.transition_observers else []
        collect = functools.partial(
            self._loop.collect,
            restarting_policy.action,
            time_step,
            policy_state,
            self._limits,
            grouped_observers,
        )
        # A subclass may change the weights in its own methods, so it reads them for each action.
        if type(policy) is not PyTFEagerPolicy or policy._host_policy is None:
            return collect(listeners)
        collect_in_workers = functools.partial(
            worker_rollouts.collect_in_workers, env, policy._host_policy
        )
        with policy.weights_held():
            return collect(listeners, collect_in_workers, policy._host_policy.sync_weights)

    def _notify_info_observers(self, _: Trajectory) -> None:
        for observer in self.info_observers:
            observer(self.env.get_info())
