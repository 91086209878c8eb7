"""A driver that collects a number of episodes."""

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

__all__ = ["DynamicEpisodeDriver"]


class DynamicEpisodeDriver(Driver):
    """Collects until `num_episodes` have ended, in total over a TensorFlow environment's batch.

    The first episodes to end are the short ones, so use `eval.episodes` to measure a policy.

    Args:
        env: A TensorFlow environment.
        policy: A TensorFlow policy.
        observers: Each is called with every `Trajectory` row, boundary rows included.
        transition_observers: Each is called with `(time_step, policy_step, next_time_step)`.
        num_episodes: The default number of episodes in a run.
    """

    def __init__(
        self,
        env: Environment,
        policy: TensorPolicy,
        observers: Sequence[Observer] | None = None,
        transition_observers: Sequence[TransitionObserver] | None = None,
        num_episodes: int = 1,
    ) -> None:
        super().__init__(env, policy, observers, transition_observers)
        self._num_episodes = num_episodes
        self._collector = Collector(self, trace_user_code=False)

    def run(
        self,
        time_step: TimeStep | None = None,
        policy_state: ValueNest = None,
        num_episodes: int | None = None,
        maximum_iterations: int | None = None,
    ) -> tuple[TimeStep, Nest]:
        """Collects episodes, and returns the last time step and policy state.

        Args:
            time_step: The first time step. If None, the environment is reset.
            policy_state: The first policy state. If None, the policy's initial state is used.
            num_episodes: Overrides the constructor's `num_episodes` for this call.
            maximum_iterations: An optional limit on the number of `env.step` calls.
        """
        time_step = self.env.reset() if time_step is None else time_step
        episodes = self._num_episodes if num_episodes is None else num_episodes
        limits = Limits(episodes=episodes, batch_steps=maximum_iterations)
        return self._collector.run(time_step, policy_state, limits)
