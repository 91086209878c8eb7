"""The base class of environments that take and return tensors."""

import abc
from typing import Any

from tfa_ppo._core import tracing
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._tf_agents_compat import tf_agents_bridge

__all__ = ["TFEnvironment"]


@tf_agents_bridge.register_virtual_subclass("TFEnvironment")
class TFEnvironment(abc.ABC):
    """A batch of environments. Specs describe one; tensors have a leading `[batch_size]` axis.

    A subclass implements `_current_time_step`, `_reset` and `_step`, and restarts each environment
    on the step after its LAST one.
    """

    def __init__(
        self, time_step_spec: Nest = None, action_spec: Nest = None, batch_size: int = 1
    ) -> None:
        self._time_step_spec = time_step_spec
        self._action_spec = action_spec
        self._batch_size = batch_size

    def time_step_spec(self) -> Nest:
        return self._time_step_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def observation_spec(self) -> Nest:
        return self.time_step_spec().observation

    def reward_spec(self) -> Nest:
        return self.time_step_spec().reward

    @property
    def batched(self) -> bool:
        return True

    @property
    def batch_size(self) -> int:
        return self._batch_size

    def current_time_step(self) -> Any:
        """Returns the latest time step. Starts the first episodes if there is none yet."""
        return self._current_time_step()

    def reset(self) -> Any:
        """Starts a new episode in every environment and returns the FIRST time step."""
        return self._reset()

    def step(self, action: ValueNest) -> Any:
        """Applies `[batch_size, ...]` actions. An environment at LAST ignores its action."""
        return tracing.convert_user_function(self._step)(action)

    def render(self) -> Any:
        """Returns one frame per environment, if the subclass implements it."""
        raise NotImplementedError(f"{type(self).__name__} does not render.")

    @abc.abstractmethod
    def _current_time_step(self) -> Any: ...

    @abc.abstractmethod
    def _reset(self) -> Any: ...

    @abc.abstractmethod
    def _step(self, action: Nest) -> Any: ...
