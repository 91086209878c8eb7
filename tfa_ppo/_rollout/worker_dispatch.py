"""Sends policies to the worker processes, and joins their results. Imports no TensorFlow.

A round trip to the workers costs more than a step of most environments. Each worker therefore
receives a job: it runs the policies on its shard of the batch for many steps, and returns all rows
at once. A `Key` identifies one of the policies.
"""

import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tfa_ppo._core.nests import Layout
from tfa_ppo._numpy_inference.input_checks import Arrays
from tfa_ppo._numpy_inference.program import Noise
from tfa_ppo._numpy_inference.serializable_policy import SerializablePolicy, ShardPolicy

_MIN_JOB_STEPS = 4  # For fewer steps, sending the policy costs more than their round trips.
# The maximum size of one job's time steps, so that a large rollout is not stored twice.
_MAX_JOB_BYTES = 64 << 20


class SerializablePolicySource(Protocol):
    """The interface of `host_policy.HostPolicy`, whose module imports TensorFlow."""

    def to_serializable(self, batch_size: int) -> SerializablePolicy | None: ...

    def set_noise(self, batch_size: int, noise: Noise) -> None: ...

    def get_step_layout(self, batch_size: int) -> Layout: ...


class ShardedBatch[Shard](Protocol):
    """A batch of environments whose workers each hold a `Shard`."""

    def run_in_workers[Result](
        self, function: Callable[[Shard, slice], Result]
    ) -> list[Result]: ...


class Job[Key, Inputs](NamedTuple):
    """What every worker receives."""

    policies: dict[Key, SerializablePolicy]
    inputs: Inputs
    batch_steps: range


class ShardResult[Key, Output](NamedTuple):
    """The policies of one worker after a job, the leaves of their states, and what it collected."""

    policies: Mapping[Key, ShardPolicy]
    states: Mapping[Key, Arrays]
    output: Output


class JobResult[Key, Output](NamedTuple):
    """The steps of a job, the state leaves of the whole batch, and each worker's output."""

    batch_steps: range
    states: dict[Key, list[np.ndarray]]
    outputs: list[Output]


def dispatch_jobs[Shard, Key, Inputs, Output](
    env_batch: ShardedBatch[Shard],
    sources: Mapping[Key, tuple[SerializablePolicySource, int]],
    step_bytes: int,
    get_remaining_steps: Callable[[], range],
    create_inputs: Callable[[Mapping[Key, SerializablePolicy]], Inputs],
    run_shard: Callable[[Job[Key, Inputs], Shard, slice], ShardResult[Key, Output]],
) -> Iterator[JobResult[Key, Output]]:
    """Yields the result of each job, until few steps remain or a policy cannot run in workers.

    Args:
        env_batch: The environments.
        sources: Each policy and its batch size. It receives the workers' random state after a job.
        step_bytes: The size of the time steps of one batch step.
        get_remaining_steps: Returns the indices of the batch steps to collect, before each job.
        create_inputs: Returns `Job.inputs` for the serialized policies, before each job.
        run_shard: A picklable function that runs a job on one shard, given its slice of the batch.
    """
    while True:
        remaining_steps = get_remaining_steps()
        batch_steps = remaining_steps[: get_job_step_count(len(remaining_steps), step_bytes)]
        if not batch_steps:
            return
        policies = {}
        for key, (source, batch_size) in sources.items():
            if (policy := source.to_serializable(batch_size)) is None:
                return
            policies[key] = policy
        # Pickled once, for all workers.
        job = pickle.dumps(Job(policies, create_inputs(policies), batch_steps))
        noises, states, outputs = zip(
            *env_batch.run_in_workers(functools.partial(_run_job, run_shard, job)), strict=True
        )
        for key, (source, batch_size) in sources.items():
            source.set_noise(batch_size, noises[0][key])
        joined_states = {
            key: concatenate_shards([shard_states[key] for shard_states in states], 0)
            for key in sources
        }
        yield JobResult(batch_steps, joined_states, list(outputs))


def get_job_step_count(requested_steps: int, step_bytes: int) -> int:
    """Returns the number of batch steps for the next job, or 0 if it would be too short.

    Args:
        requested_steps: The batch steps that remain to be collected.
        step_bytes: The size of one batched time step.
    """
    batch_steps = min(requested_steps, _MAX_JOB_BYTES // step_bytes)
    return batch_steps if batch_steps >= _MIN_JOB_STEPS else 0


def concatenate_shards(shards: Sequence[Arrays], axis: int) -> list[np.ndarray]:
    """Concatenates each leaf of the workers' `shards` along `axis`."""
    return [np.concatenate(leaves, axis) for leaves in zip(*shards, strict=True)]


def _run_job[Shard, Key, Inputs, Output](
    run_shard: Callable[[Job[Key, Inputs], Shard, slice], ShardResult[Key, Output]],
    pickled_job: bytes,
    shard: Shard,
    env_slice: slice,
) -> tuple[dict[Key, Noise], Mapping[Key, Arrays], Output]:
    """Calls `run_shard` in a worker, and returns the random states, policy states and output."""
    policies, states, output = run_shard(pickle.loads(pickled_job), shard, env_slice)
    if env_slice.start:  # The random state is the same in every worker, so only the first sends it.
        return {}, states, output
    return {key: policy.runner.get_noise() for key, policy in policies.items()}, states, output
