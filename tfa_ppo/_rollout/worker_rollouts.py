"""Runs the rollouts of one policy inside the worker processes. Imports no TensorFlow."""

import functools
from collections.abc import Mapping, Sequence

import tree

from tfa_ppo._core import memory_limit
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._multiprocessing import worker_process
from tfa_ppo._numpy_inference.input_checks import Arrays
from tfa_ppo._numpy_inference.protocols import Environment, Observer
from tfa_ppo._numpy_inference.serializable_policy import SerializablePolicy, ShardPolicy
from tfa_ppo._rollout import worker_dispatch
from tfa_ppo._rollout.host_loop import HostLoop
from tfa_ppo._rollout.observer_dispatch import BlockBuilder
from tfa_ppo._rollout.stop_conditions import RemainingLimits
from tfa_ppo._rollout.worker_dispatch import Job, SerializablePolicySource, ShardResult
from tfa_ppo.environments._pooled import PooledEnvironment
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory


def collect_in_workers(
    env: Environment | None,
    policy: SerializablePolicySource,
    time_step: TimeStep,
    state: ValueNest,
    remaining: RemainingLimits,
    observers: Sequence[Observer],
    phase: str = "rollout",
) -> tuple[TimeStep, Nest]:
    """Collects in the workers of `env` the steps that the run needs in any case.

    Does nothing if `env` has no workers or `policy` cannot run in them.

    Args:
        env: The environment.
        policy: Provides the NumPy program, and receives the workers' random state afterwards.
        time_step: The environment's current time step.
        state: The current policy state.
        remaining: Updated with the collected steps.
        observers: Each receives the collected rows as `[B, T]` blocks.
        phase: The name of this run in error messages.

    Returns:
        The time step and policy state from which the host loop continues.
    """
    if not isinstance(env, PooledEnvironment) or not env.can_collect_in_workers:
        return time_step, state
    batch_size = env.batch_size

    def get_remaining_steps() -> range:
        start_step = remaining.worker_step_count
        return range(start_step, start_step + remaining.get_min_remaining_steps(batch_size))

    def create_inputs(policies: Mapping[None, SerializablePolicy]) -> Arrays:
        return policies[None].validator.convert_inputs(tree.flatten((time_step, state)))

    for result in worker_dispatch.dispatch_jobs(
        env,
        {None: (policy, batch_size)},
        batch_size * memory_limit.get_spec_bytes(env.time_step_spec()),
        get_remaining_steps,
        create_inputs,
        functools.partial(_run_shard, phase),
    ):
        step, time_step = policy.get_step_layout(batch_size).structure, env.current_time_step()
        state = Layout(step.state).pack(result.states[None])
        leaves = worker_dispatch.concatenate_shards(result.outputs, 1)
        block = Layout(_create_row_structure(time_step, step)).pack(
            leaf.swapaxes(0, 1) for leaf in leaves
        )
        remaining.count_block(block)
        for observer in observers:
            observer(block)
    return time_step, state


def _create_row_structure(time_step: TimeStep, step: PolicyStep) -> Trajectory:
    """Returns a `Trajectory` with the nest structure of a row; its leaves are placeholders."""
    step_type, reward, discount, observation = time_step
    return Trajectory(step_type, observation, step.action, step.info, step_type, reward, discount)


def _run_shard(
    phase: str, job: Job[None, Arrays], env: PooledEnvironment, rows: slice
) -> ShardResult[None, Arrays]:
    """Runs `job` in a worker, and returns the leaves of a `[T, shard_size]` trajectory.

    Args:
        phase: The name of the run in error messages.
        job: Its inputs are the leaves of the whole batch's time step and policy state.
        env: The worker's shard.
        rows: The slice of the whole batch that `env` holds.
    """
    policy, batch_steps = job.policies[None], job.batch_steps
    inputs = [leaf.copy() for leaf in job.inputs]  # A state may hold one array twice.
    shard_inputs = [leaf[rows].copy() for leaf in inputs]
    time_step_layout = Layout(env.time_step_spec())
    start = time_step_layout.pack(shard_inputs), shard_inputs[len(time_step_layout.leaves) :]
    shard_policy = ShardPolicy(policy, inputs, rows, env.action_spec())
    blocks: list[Trajectory] = []
    listeners = [
        BlockBuilder([blocks.append], len(batch_steps)).add,
        lambda *_: worker_process.send_heartbeat(),
    ]
    _, state = HostLoop(env).run(
        shard_policy.action, *start, batch_steps.stop.__le__, listeners, phase, batch_steps.start
    )
    leaves = [leaf.swapaxes(0, 1) for leaf in tree.flatten(blocks)]
    return ShardResult({None: shard_policy}, {None: state}, leaves)
