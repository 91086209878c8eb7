"""A driver that collects fixed-length rollouts, the preferred input of PPO."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo._numpy_inference.protocols import Environment, Observer, TensorPolicy
from tfa_ppo._rollout import tensor_conversion, worker_rollouts
from tfa_ppo._rollout.collector import Collector
from tfa_ppo._rollout.host_loop import HostLoop
from tfa_ppo._rollout.observer_dispatch import Observers
from tfa_ppo._rollout.stop_conditions import Limits
from tfa_ppo.drivers.driver import Driver
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.time_step import TimeStep

__all__ = ["RolloutDriver"]


class RolloutDriver(Driver):
    """Steps every environment of a batch `num_steps` times, boundary rows included.

    Each run gives exactly `[B, num_steps]` rows, so the update compiles once. With a Python
    environment all data stays in NumPy. With a graph environment, `run` can be compiled by XLA.

    Args:
        env: A batched Python environment, or a TensorFlow environment.
        policy: A TensorFlow policy.
        observers: Buffers' `add_batch`, metrics, or any function of a `Trajectory` row.
        num_steps: The steps of each environment in a run.
    """

    def __init__(
        self,
        env: Environment,
        policy: TensorPolicy,
        observers: Sequence[Observer] | None,
        num_steps: int,
    ) -> None:
        super().__init__(env, policy, observers)
        if num_steps < 1:
            raise UserError(f"num_steps is {num_steps}; pass at least 1.")
        self._limits = Limits(batch_steps=num_steps)
        if not env.batched:
            raise UserError(
                "RolloutDriver requires env.batched=True; wrap env in BatchedPyEnvironment."
            )
        self._collector = (
            Collector(self) if tensor_conversion.is_tensor_spec(env.time_step_spec()) else None
        )
        self._host_policy, self._loop = HostPolicy(policy), HostLoop(env)

    def run(
        self, time_step: TimeStep | None = None, policy_state: ValueNest = None
    ) -> tuple[TimeStep, Nest]:
        """Collects one rollout, and returns the last time step and policy state.

        Args:
            time_step: The first time step. If None, the environment's current one is used.
            policy_state: The first policy state. If None, the policy's initial state is used.
        """
        if self._collector is not None:
            return self._collector.run(time_step, policy_state, self._limits)
        if not tf.executing_eagerly():
            raise UserError("To collect inside a tf.function, wrap the env in TFPyEnvironment.")
        time_step = time_step or self.env.current_time_step() or self.env.reset()
        if policy_state is None:
            policy_state = self._host_policy.get_initial_state(self.env.batch_size)
        self._host_policy.refresh()
        action_fn, observers = self._host_policy.action, Observers.partition(self.observers)
        collect_in_workers = functools.partial(
            worker_rollouts.collect_in_workers, self.env, self._host_policy
        )
        sync_weights = self._host_policy.sync_weights
        return self._loop.collect(
            action_fn,
            time_step,
            policy_state,
            self._limits,
            observers,
            (),
            collect_in_workers,
            sync_weights,
        )
