"""Runs multi-agent rollouts inside the worker processes. Imports no TensorFlow.

This is the multi-agent counterpart of `_rollout.worker_rollouts`. Its results are likewise bitwise
identical to those of one process.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tree

from tfa_ppo._core import memory_limit
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import FinishedEpisode, MultiAgentBatch
from tfa_ppo._multiprocessing import worker_process
from tfa_ppo._numpy_inference.input_checks import Arrays, RowError
from tfa_ppo._numpy_inference.serializable_policy import SerializablePolicy, ShardPolicy
from tfa_ppo._rollout import worker_dispatch
from tfa_ppo._rollout.worker_dispatch import Job, ShardResult
from tfa_ppo.multi_agent._policy_mapping import EpisodeCallback, PolicyMapping, TurnRecorder
from tfa_ppo.multi_agent._turns import StatefulPlayer, Turns, index_nest
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep

_Role = tuple[str, bool]  # A group, and whether the player is its opponent.


class _PolicyPlayer(Protocol):
    """The interface of `_actors.PolicyPlayer`, whose module imports TensorFlow."""

    state: Nest

    @property
    def host_policy(self) -> worker_dispatch.SerializablePolicySource: ...

    def remember(self, rows: slice, state: ValueNest) -> None: ...


class _JobInputs(NamedTuple):
    states: dict[_Role, Arrays]  # For all environments.
    is_opponent: np.ndarray
    opponent_assignments: np.ndarray | None


class _ShardOutput(NamedTuple):
    turns: Mapping[str, Arrays]  # By group: the leaves of `(Turns, mask)`, as `[T, slots]`.
    finished: list[list[FinishedEpisode]]  # By batch step.


def collect_in_workers(
    policy_mapping: PolicyMapping,
    players: Mapping[str, _PolicyPlayer],
    opponents: Mapping[str, _PolicyPlayer],
    opponent_assignments: np.ndarray | None,
    batch_steps: range,
    record: TurnRecorder,
    on_finished: EpisodeCallback,
) -> range:
    """Runs the steps of `policy_mapping.collect` in the worker processes, where possible.

    Args:
        policy_mapping: The environments and their players.
        players: `policy_mapping.players`.
        opponents: `policy_mapping.opponents`.
        opponent_assignments: Entry `[step, env]` is the environment's row of
            `policy_mapping.is_opponent` if it starts an episode at that step. None keeps the
            rows unchanged.
        batch_steps: The indices of the batch steps to collect.
        record: Receives each group's turns.
        on_finished: Receives the episodes that ended at each step.

    Returns:
        The indices of the batch steps that remain for the caller.
    """
    env_batch = policy_mapping.env_batch
    if not (env_batch.shard_slices and policy_mapping.calls_idle_players):
        return batch_steps
    players_by_role = {(name, False): player for name, player in players.items()}
    players_by_role |= {(name, True): player for name, player in opponents.items()}
    slot_counts = {name: len(batch.rows) for name, batch in env_batch.batches.items()}
    step_bytes = sum(
        slot_counts[name] * memory_limit.get_spec_bytes(group.time_step_spec)
        for name, group in env_batch.groups.items()
    )
    sources = {
        role: (player.host_policy, slot_counts[role[0]]) for role, player in players_by_role.items()
    }

    def get_remaining_steps() -> range:
        return batch_steps

    def create_inputs(_: object) -> _JobInputs:
        states = {role: tree.flatten(player.state) for role, player in players_by_role.items()}
        return _JobInputs(states, policy_mapping.is_opponent, opponent_assignments)

    for job_steps, states, outputs in worker_dispatch.dispatch_jobs(
        env_batch, sources, step_bytes, get_remaining_steps, create_inputs, _run_shard
    ):
        for role, player in players_by_role.items():
            player.remember(slice(None), states[role])
        for name, player in players.items():
            step = player.host_policy.get_step_layout(slot_counts[name]).structure
            leaf, time_step = np.zeros(()), env_batch.groups[name].time_step_spec
            structure = Turns(leaf, time_step, step.action, step.info), leaf
            leaves = worker_dispatch.concatenate_shards(
                [output.turns[name] for output in outputs], 1
            )
            record(name, *Layout(structure).pack(x.reshape(-1, *x.shape[2:]) for x in leaves))
        for step_index, *ended in zip(
            job_steps, *(output.finished for output in outputs), strict=True
        ):
            on_finished(
                step_index, [episode for shard_episodes in ended for episode in shard_episodes]
            )
        batch_steps = batch_steps[len(job_steps) :]
    return batch_steps


class _ShardPlayer(StatefulPlayer):
    """Computes the actions of the group `name` in a worker's environments, `env_slice`."""

    def __init__(
        self,
        policy: SerializablePolicy,
        state: Arrays,
        env_batch: MultiAgentBatch,
        name: str,
        env_slice: slice,
    ) -> None:
        batch, group = env_batch.batches[name], env_batch.groups[name]
        shard_state = [
            leaf[_scale_slice(env_slice, len(group.agent_indices))].copy() for leaf in state
        ]
        super().__init__(self._compute_action, shard_state)
        self._slots = _scale_slice(env_slice, len(batch.rows) // env_batch.num_envs)
        # The slots of other workers hold copies of this one's first.
        leaves = tree.flatten((batch.time_step, index_nest(shard_state, batch.rows)))
        batch_size = policy.validator.shapes_and_dtypes[0][0][0]
        inputs = policy.validator.convert_inputs(
            [leaf[:1].repeat(batch_size, 0) for leaf in leaves]
        )
        self.policy = ShardPolicy(policy, inputs, self._slots, group.action_spec)

    def _compute_action(self, time_step: TimeStep, state: Nest) -> PolicyStep:
        """Returns the policy step, and makes the row of a `RowError` relative to this shard."""
        try:
            return self.policy.action(time_step, state)
        except RowError as error:
            start, stop = self._slots.start, self._slots.stop
            error.row = error.row - start if start <= error.row < stop else 0
            raise


def _scale_slice(env_slice: slice, rows_per_env: int) -> slice:
    """Returns the slice of the rows that belong to the environments in `env_slice`."""
    return slice(env_slice.start * rows_per_env, env_slice.stop * rows_per_env)


def _run_shard(
    job: Job[_Role, _JobInputs], env_batch: MultiAgentBatch, env_slice: slice
) -> ShardResult[_Role, _ShardOutput]:
    """Runs `job` in a worker, whose shard `env_batch` holds `env_slice` of the whole batch."""
    states, is_opponent, opponent_assignments = job.inputs
    players_by_role = {
        role: _ShardPlayer(policy, states[role], env_batch, role[0], env_slice)
        for role, policy in job.policies.items()
    }
    policy_mapping = PolicyMapping(
        env_batch,
        {name: players_by_role[name, False] for name in env_batch.groups},
        calls_idle_players=True,
    )
    policy_mapping.opponents = {
        role[0]: player for role, player in players_by_role.items() if role[1]
    }
    policy_mapping.is_opponent[:] = is_opponent[env_slice]
    turn_leaves: dict[str, list[Sequence[np.ndarray]]] = {name: [] for name in env_batch.groups}
    finished: list[list[FinishedEpisode]] = []

    def record(name: str, turns: Turns, learner_mask: np.ndarray) -> None:
        first_row = env_slice.start * len(env_batch.groups[name].agent_indices)
        turn_leaves[name].append([turns.row + first_row, *tree.flatten(turns[1:]), learner_mask])

    def on_finished(step_index: int, ended: list[FinishedEpisode]) -> None:
        finished.append(
            [FinishedEpisode(env_slice.start + env_index, episode) for env_index, episode in ended]
        )
        if opponent_assignments is not None:
            for env_index, _ in ended:
                policy_mapping.is_opponent[env_index] = opponent_assignments[
                    step_index, env_slice.start + env_index
                ]
        worker_process.send_heartbeat()

    policy_mapping.collect(job.batch_steps, record, on_finished)
    turns = {name: [*map(np.stack, zip(*rows, strict=True))] for name, rows in turn_leaves.items()}
    return ShardResult(
        {role: player.policy for role, player in players_by_role.items()},
        {role: player.state for role, player in players_by_role.items()},
        _ShardOutput(turns, finished),
    )
