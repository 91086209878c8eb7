"""Rollouts of one policy in a batch of environments: a driver that fills a replay buffer."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.private_api import call_flat
from tfa_ppo._core.tracing import make_tf_function
from tfa_ppo._rollout.episode_tracker import EpisodeTracker
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.drivers.rollout_driver import RolloutDriver
from tfa_ppo.environments.tf_environment import TFEnvironment
from tfa_ppo.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer
from tfa_ppo.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tfa_ppo.specs import array_spec
from tfa_ppo.training.components import agent_factory, defaults
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.engine.rollouts.protocol import (
    SINGLE_WORKER,
    GroupSpec,
    Rollout,
    RolloutSummary,
    UpdateFn,
    WorkerGroup,
)
from tfa_ppo.trajectories.time_step import StepType
from tfa_ppo.trajectories.trajectory import Trajectory

_GROUP = "policy"


class SingleAgentRollouts:
    """Single-agent rollouts in one worker's `env`, a result of `EnvironmentSource.batched`."""

    # The buffer's rows, their copy as tensors, and the update's working copies of observations.
    rollout_copy_count = 4
    snapshots = ()

    def __init__(
        self, config: PPOConfig, env: Any, worker_group: WorkerGroup = SINGLE_WORKER
    ) -> None:
        config = defaults.resolve(config, env.observation_spec(), env.action_spec())
        self.config: PPOConfig = config
        self.in_graph = isinstance(env, TFEnvironment)
        self.pool = None if self.in_graph else env._pool
        self.step = 0
        self._env, self.worker_group = env, worker_group
        self._rollout_steps = config.rollout_steps
        self._episode_tracker = EpisodeTracker()
        self.groups = {
            _GROUP: GroupSpec(
                config,
                env.time_step_spec(),
                env.action_spec(),
                rows=env.batch_size * self._rollout_steps,
                store_dist_params=defaults.should_store_dist_params(config, env.action_spec()),
            )
        }

    def start(self, agents: Mapping[str, PPOAgent], update: UpdateFn) -> dict[str, object]:
        """Creates the buffer and the driver of the one agent, and returns the run's description."""
        self._agent, self._update = agents[_GROUP], update
        policy, spec = self._agent.collect_policy, self._agent.collect_data_spec
        batch_size, length = self._env.batch_size, self._rollout_steps
        self._policy_state = policy.get_initial_state(batch_size)
        self._buffer = (
            TFUniformReplayBuffer(spec, batch_size, length, device="")
            if self.in_graph
            else PyUniformReplayBuffer(
                array_spec.as_array_spec(spec), length, batch_size=batch_size
            )
        )
        self._driver = RolloutDriver(self._env, policy, [self._buffer.add_batch], length)
        return {"kind": "single", "groups": {_GROUP: agent_factory.describe_group(self._agent)}}

    def collect_and_update(self, progress: np.float32) -> Collection[str]:
        """Collects a rollout, trains on it at `progress`, and returns the name of the one group."""
        if self.in_graph:
            state = tf.nest.flatten(self._policy_state)
            outcomes, *state = call_flat(self._program, [tf.constant(progress), *state])
            if state:
                self._policy_state = tf.nest.pack_sequence_as(self._policy_state, state)
            step_type, next_step_type, reward = outcomes.numpy()
        else:
            rows, self._policy_state = self._run_iteration(progress, self._policy_state)
            step_type, next_step_type, reward = rows.step_type, rows.next_step_type, rows.reward
        self._episode_tracker.add_block(
            Trajectory(step_type, (), (), (), next_step_type, reward, ())
        )
        self._new_step_count = int(np.count_nonzero(step_type != StepType.LAST))
        return self.groups

    def summarize(self) -> RolloutSummary:
        """Returns the iteration's episode statistics, summed over workers, and advances `step`."""
        returns, lengths = self._episode_tracker.pop()
        steps, episodes, return_sum, length_sum = self.worker_group.sum(
            [self._new_step_count, len(returns), np.sum(returns), np.sum(lengths)]
        )
        self.step += int(steps)
        return RolloutSummary(
            int(episodes), return_sum, length_sum, {}, self._env.pop_info_scalars(), {}
        )

    def get_state(self) -> dict[str, object]:
        return {
            "step": self.step,
            "environment": self._env.get_state(),
            "episodes": self._episode_tracker.get_state(),
            "policy_state": [np.array(leaf) for leaf in tf.nest.flatten(self._policy_state)],
        }

    def set_state(self, state: Mapping[str, Any]) -> list[str]:
        """Restores `state`; returns a warning if the environments had to restart their episodes."""
        self.step = state["step"]
        if restart_warning := self._env.set_state(state["environment"]):
            return [restart_warning]
        self._episode_tracker.set_state(state["episodes"])
        leaves = [tf.constant(leaf) for leaf in state["policy_state"]]
        self._policy_state = tf.nest.pack_sequence_as(self._policy_state, leaves)
        return []

    def close(self) -> None:
        self._env.close()

    def _run_iteration(
        self, progress: np.float32 | tf.Tensor, policy_state: ValueNest
    ) -> tuple[Trajectory, ValueNest]:
        """Collects one rollout and trains on it. Returns its rows and the next policy state."""
        time_step, policy_state = self._driver.run(None, policy_state)
        rows = self._buffer.gather_all(length=self._rollout_steps)
        self._update(progress, {_GROUP: Rollout(rows, None, time_step)})
        self._buffer.clear()
        return rows, policy_state

    @functools.cached_property
    def _program(self) -> tf.types.experimental.ConcreteFunction:
        """`_run_iteration` as a graph function with few, flat tensors, since each slows a call."""

        def iterate(progress: tf.Tensor, *leaves: tf.Tensor) -> list[tf.Tensor]:
            rows, state = self._run_iteration(
                progress, tf.nest.pack_sequence_as(self._policy_state, leaves)
            )
            outcomes = (rows.step_type, rows.next_step_type, rows.reward)
            return [tf.stack([tf.cast(x, tf.float32) for x in outcomes]), *tf.nest.flatten(state)]

        program = make_tf_function(iterate, self._agent.compile_boundary == "loop")
        return program.get_concrete_function(
            tf.TensorSpec([]), *tf.nest.flatten(self._policy_state)
        )
