"""The base class of environments written in Python."""

import abc
from typing import Any, Self

import numpy as np

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._tf_agents_compat import tf_agents_bridge
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.trajectories.time_step import TimeStep

__all__ = ["PyEnvironment"]


@tf_agents_bridge.register_virtual_subclass("PyEnvironment")
class PyEnvironment(abc.ABC):
    """An environment that takes and returns nests of NumPy arrays.

    Subclasses define `observation_spec`, `action_spec`, `_reset` and `_step`. A step taken after
    a LAST time step must ignore its action and start a new episode; `handle_auto_reset=True`
    does that for the subclass. Specs never include the batch dimension.
    """

    # Class-level defaults serve subclasses that never call `super().__init__()`.
    _handle_auto_reset = False
    _current_time_step: Any = None

    def __init__(self, handle_auto_reset: bool = False) -> None:
        self._handle_auto_reset = handle_auto_reset
        self._current_time_step = None

    @property
    def batched(self) -> bool:
        """Whether actions and time steps have a leading batch dimension."""
        return False

    @property
    def batch_size(self) -> int | None:
        """The size of the batch dimension, or None if there is none."""
        if self.batched:
            raise RuntimeError(f"{type(self).__name__} is batched, so it must define batch_size")
        return None

    @abc.abstractmethod
    def observation_spec(self) -> Nest:
        """Returns the nest of ArraySpecs of one observation."""

    @abc.abstractmethod
    def action_spec(self) -> Nest:
        """Returns the nest of ArraySpecs of one action."""

    def reward_spec(self) -> Nest:
        """Returns the spec of a reward: a float32 scalar unless overridden."""
        return ArraySpec((), np.float32, "reward")

    def discount_spec(self) -> Nest:
        """Returns the spec of a discount: a float32 scalar in [0, 1] unless overridden."""
        return BoundedArraySpec((), np.float32, 0.0, 1.0, "discount")

    def time_step_spec(self) -> TimeStep:
        """Returns the specs of what `reset` and `step` return."""
        step_type = ArraySpec((), np.int32, "step_type")
        return TimeStep(
            step_type, self.reward_spec(), self.discount_spec(), self.observation_spec()
        )

    def current_time_step(self) -> TimeStep:
        """Returns the latest time step, or None before the first `reset`."""
        return self._current_time_step

    def should_reset(self, current_time_step: TimeStep) -> bool:
        """Whether `step` resets instead of stepping from `current_time_step`."""
        return bool(self._handle_auto_reset and np.all(current_time_step.is_last()))

    def reset(self) -> TimeStep:
        """Starts an episode and returns its FIRST time step."""
        self._current_time_step = self._reset()
        return self._current_time_step

    def step(self, action: ValueNest) -> TimeStep:
        """Applies `action`. An environment that was never reset is reset instead."""
        if self._current_time_step is None or self.should_reset(self._current_time_step):
            return self.reset()
        self._current_time_step = self._step(action)
        return self._current_time_step

    def close(self) -> None:  # noqa: B027 (optional hook)
        """Releases the environment's resources."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def render(self, mode: str = "rgb_array") -> Any:
        """Renders the environment in `mode`. For "rgb_array", it returns an image."""
        raise NotImplementedError(f"{type(self).__name__} does not define render")

    def seed(self, seed: Any) -> Any:
        """Seeds the environment's random numbers."""
        raise NotImplementedError(f"{type(self).__name__} does not define seed")

    def get_info(self) -> Any:
        """Returns extra information about the latest step."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_info")

    def get_state(self) -> Any:
        """Returns the state that `set_state` restores."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_state")

    def set_state(self, state: Nest) -> Any:
        """Restores `state`, a result of `get_state`."""
        raise NotImplementedError(f"{type(self).__name__} does not define set_state")

    @abc.abstractmethod
    def _reset(self) -> TimeStep:
        """Starts an episode."""

    @abc.abstractmethod
    def _step(self, action: Nest) -> TimeStep:
        """Applies an action."""
