"""A driver that collects a number of steps."""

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

__all__ = ["DynamicStepDriver"]


class DynamicStepDriver(Driver):
    """Collects at least `num_steps` steps in total over the batch of a TensorFlow environment.

    All environments step together and boundary rows do not count. With 4 environments and
    `num_steps=6`, a run calls `env.step` twice and collects 8 steps; the number of calls varies
    with the number of boundary rows.

    Args:
        env: A TensorFlow environment.
        policy: A TensorFlow policy.
        observers: Each is called with every `Trajectory` row, boundary rows included.
        transition_observers: Each is called with `(time_step, policy_step, next_time_step)`.
        num_steps: The minimum number of steps in a run, summed over the batch.
    """

    def __init__(
        self,
        env: Environment,
        policy: TensorPolicy,
        observers: Sequence[Observer] | None = None,
        transition_observers: Sequence[TransitionObserver] | None = None,
        num_steps: int = 1,
    ) -> None:
        super().__init__(env, policy, observers, transition_observers)
        self._num_steps = num_steps
        self._collector = Collector(self, trace_user_code=False)

    def run(
        self,
        time_step: TimeStep | None = None,
        policy_state: ValueNest = None,
        maximum_iterations: int | None = None,
    ) -> tuple[TimeStep, Nest]:
        """Collects steps, and returns the last time step and policy state.

        Args:
            time_step: The first time step. If None, the environment's current one is used.
            policy_state: The first policy state. If None, the policy's initial state is used.
            maximum_iterations: An optional limit on the number of `env.step` calls.
        """
        limits = Limits(steps=self._num_steps, batch_steps=maximum_iterations)
        return self._collector.run(time_step, policy_state, limits)
