"""Runs evaluation episodes in the host loop, with a fixed episode quota per environment."""

import functools
from collections.abc import Callable
from typing import cast

import numpy as np

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.step_types import LAST
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo._numpy_inference.protocols import (
    ActionFunction,
    Environment,
    Listener,
    Policy,
    TensorPolicy,
)
from tfa_ppo._rollout import episode_length_monitor, tensor_conversion, worker_rollouts
from tfa_ppo._rollout.host_loop import HostLoop, RestartingPolicy, copy_time_step
from tfa_ppo._rollout.stop_conditions import (
    EpisodeQuotas,
    Limits,
    RemainingLimits,
    check_episode_count,
)
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import StepType, TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory
from tfa_ppo.utils import nest_utils

_MIN_WORKER_STEPS = 16


def run_episodes(
    env: Environment,
    policy: Policy,
    episode_count: int,
    listener: Listener,
    *,
    on_step: Callable[[TimeStep], None] | None = None,
    eager: bool = False,
    rewards_only: bool = False,
) -> None:
    """Resets `env` and runs exactly `episode_count` episodes.

    Args:
        env: A Python environment, batched or not, or a TensorFlow environment.
        policy: A Python or TensorFlow policy.
        episode_count: The total number of episodes over the batch.
        listener: Receives each step as batched arrays. Once an environment has completed its quota,
            its steps are marked as boundary rows.
        on_step: Receives the unmodified batched time step after the reset and after every step.
        eager: Whether to run a TensorFlow policy without tracing it.
        rewards_only: Whether `listener` reads only step types and rewards. If so, the policy may
            run in the worker processes.
    """
    check_episode_count(episode_count)
    is_tensor_policy = isinstance(policy, TensorPolicy) and tensor_conversion.is_tensor_spec(
        policy.time_step_spec
    )
    host_policy = HostPolicy(cast(TensorPolicy, policy)) if is_tensor_policy else None
    action_fn, state = _create_action_fn(policy, host_policy, env, eager)
    has_time_limit = episode_length_monitor.has_time_limit(getattr(env, "pyenv", env))
    if not env.batched:
        env = BatchedPyEnvironment([cast(PyEnvironment, env)], multithreading=False)
    env = tensor_conversion.unwrap_python_environment(env) or env
    batch_size = env.batch_size or 1
    quotas = EpisodeQuotas(episode_count, batch_size, has_time_limit)

    def observe(time_step: TimeStep, action: PolicyStep, next_time_step: TimeStep) -> None:
        if on_step:
            on_step(next_time_step)
        if quotas.active_count < batch_size:
            time_step = _mask_step_type(time_step, quotas.is_active, StepType.LAST)
            next_time_step = _mask_step_type(next_time_step, quotas.is_active, StepType.FIRST)
        listener(time_step, action, next_time_step)
        quotas.record_step(next_time_step.step_type == LAST)

    time_step = copy_time_step(env.reset())
    if on_step:
        on_step(time_step)
    batch_steps = 0
    # Workers run past the last episode, which is harmless if each episode has its own seed.
    if (
        host_policy
        and rewards_only
        and not (eager or on_step)
        and getattr(env, "follows_plan", False)
    ):
        replay = functools.partial(_replay_rewards, observe)
        while quotas.active_count:
            remaining = RemainingLimits(
                Limits(batch_steps=batch_steps + max(_MIN_WORKER_STEPS, batch_steps // 4))
            )
            remaining.worker_step_count = batch_steps
            time_step, state = worker_rollouts.collect_in_workers(
                env, host_policy, time_step, state, remaining, [replay], "evaluation"
            )
            if remaining.worker_step_count == batch_steps:
                break
            batch_steps = remaining.worker_step_count
    HostLoop(env).run(
        action_fn, time_step, state, quotas.should_stop, [observe], "evaluation", batch_steps
    )


def _replay_rewards(listener: Listener, block: Trajectory) -> None:
    """Passes the step types and rewards of `block` to `listener`, one batch step at a time."""
    for step_type, next_step_type, reward in zip(
        block.step_type.T, block.next_step_type.T, block.reward.T, strict=True
    ):
        listener(
            TimeStep(step_type, (), (), ()), PolicyStep(), TimeStep(next_step_type, reward, (), ())
        )


def _create_action_fn(
    policy: Policy, host_policy: HostPolicy | None, env: Environment, eager: bool
) -> tuple[ActionFunction, ValueNest]:
    """Returns a function that runs `policy` on batched arrays, and the initial policy state."""
    batch_size = env.batch_size if env.batched else None
    if host_policy:
        action_fn = (
            tensor_conversion.wrap_for_arrays(policy.action) if eager else host_policy.action
        )
        return action_fn, host_policy.get_initial_state(batch_size or 1)
    if isinstance(policy, private_api.AutoTrackable):
        # The result of `tf.saved_model.load` is already compiled, and has no specs for tracing.
        return tensor_conversion.wrap_for_arrays(policy.action), policy.get_initial_state(
            batch_size or 1
        )
    python_policy = RestartingPolicy(policy, batch_size)

    def act_unbatched(time_step: TimeStep, state: ValueNest) -> PolicyStep:
        step = python_policy.action(nest_utils.unbatch_nested_array(time_step), state)
        action, info = nest_utils.batch_nested_array((step.action, step.info))
        return PolicyStep(action, step.state, info)

    return (python_policy.action if env.batched else act_unbatched), policy.get_initial_state(
        batch_size
    )


def _mask_step_type(time_step: TimeStep, keep_mask: np.ndarray, step_type: np.ndarray) -> TimeStep:
    """Returns `time_step` with `step_type` in the rows where `keep_mask` is False."""
    return time_step._replace(step_type=np.where(keep_mask, time_step.step_type, step_type))
