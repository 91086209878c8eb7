"""The base class of drivers."""

from collections.abc import Callable, Sequence
from typing import Any

from tfa_ppo._core.nests import Nest
from tfa_ppo._numpy_inference.protocols import Environment, Observer, Policy, TransitionObserver

__all__ = ["Driver"]


class Driver:
    """Runs `policy` in `env`.

    Args:
        env: The environment.
        policy: The policy.
        observers: Each is called with every `Trajectory` row, boundary rows included.
        transition_observers: Each is called with `(time_step, policy_step, next_time_step)`.
        info_observers: Each is called with the environment's info after every step.
    """

    def __init__(
        self,
        env: Environment,
        policy: Policy,
        observers: Sequence[Observer] | None = None,
        transition_observers: Sequence[TransitionObserver] | None = None,
        info_observers: Sequence[Callable[[Nest], object]] | None = None,
    ) -> None:
        self._env = env
        self._policy = policy
        self._observers = observers or []
        self._transition_observers = transition_observers or []
        self._info_observers = info_observers or []

    @property
    def env(self) -> Any:
        return self._env

    @property
    def policy(self) -> Any:
        return self._policy

    @property
    def observers(self) -> Sequence[Observer]:
        return self._observers

    @property
    def transition_observers(self) -> Sequence[TransitionObserver]:
        return self._transition_observers

    @property
    def info_observers(self) -> Sequence[Callable[[Nest], object]]:
        return self._info_observers

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Passes collected rows to the observers; returns the last time step and policy state."""
        raise NotImplementedError
