"""A driver for TensorFlow environments with a limit on steps, episodes or both."""

from collections.abc import Sequence

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._numpy_inference.protocols import (
    Environment,
    Observer,
    TensorPolicy,
    TransitionObserver,
)
from tfa_ppo._rollout.collector import Collector
from tfa_ppo._rollout.stop_conditions import Limits
from tfa_ppo.drivers.driver import Driver
from tfa_ppo.trajectories.time_step import TimeStep

__all__ = ["TFDriver"]


class TFDriver(Driver):
    """Collects until `max_steps` steps or `max_episodes` episodes, summed over the batch.

    Args:
        env: A TensorFlow environment.
        policy: A TensorFlow policy.
        observers: Each is called with every `Trajectory` row, boundary rows included.
        transition_observers: Each is called with `(time_step, policy_step, next_time_step)`.
        max_steps: The step limit of a run; 0 or None for no limit.
        max_episodes: The episode limit of a run; 0 or None for no limit. One limit must be set.
        disable_tf_function: Whether to run the policy and the environment eagerly, for debugging.
    """

    def __init__(
        self,
        env: Environment,
        policy: TensorPolicy,
        observers: Sequence[Observer],
        transition_observers: Sequence[TransitionObserver] | None = None,
        max_steps: float | None = None,
        max_episodes: float | None = None,
        disable_tf_function: bool = False,
    ) -> None:
        super().__init__(env, policy, observers, transition_observers)
        self._limits = Limits.from_driver_arguments(max_steps, max_episodes)
        self._collector = Collector(self, compile_graph=not disable_tf_function)

    def run(self, time_step: TimeStep, policy_state: ValueNest = ()) -> tuple[TimeStep, Nest]:
        """Collects from `time_step` and `policy_state`, and returns the last of each."""
        return self._collector.run(time_step, policy_state, self._limits)
