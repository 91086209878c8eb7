"""One PPO iteration, for one agent or several: collect, update each group, compute metrics."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from tfa_ppo._env_runtime.state.episode_restore import EnvCall
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo._storage.checkpoint_schema import AgentState, TrainerState
from tfa_ppo.agents.ppo import _metrics as update_metrics
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.components.schedules import Schedules
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.engine import memory_estimate
from tfa_ppo.training.engine.constraints.lagrangian import Lagrangian
from tfa_ppo.training.engine.rollouts.protocol import Rollout, Rollouts
from tfa_ppo.training.warm_start import fine_tuning


class Trainer:
    """A `PPOAgent` for each group of `rollouts`, which it closes.

    Args:
        replicas: The devices and workers that share each update.
        reward_wrappers: The names of the wrappers that change the environment's rewards.

    Attributes:
        config: The settings, with the defaults that all groups share filled in.
        agents: The `PPOAgent` of each group.
    """

    def __init__(
        self,
        rollouts: Rollouts,
        replicas: Replicas | None = None,
        reward_wrappers: Sequence[str] = (),
    ) -> None:
        memory_estimate.check_memory(rollouts)
        self.config: PPOConfig = rollouts.config
        self._rollouts = rollouts
        self._schedules = Schedules()
        self.agents: dict[str, PPOAgent] = {
            name: agent_factory.build_agent(
                group.config,
                group.time_step_spec,
                group.action_spec,
                progress=self._schedules,
                critic_observation_key=group.critic_observation_key,
                replicas=replicas,
                store_dist_params=group.store_dist_params,
            )
            for name, group in rollouts.groups.items()
        }
        self._lagrangian = None
        if self.config.constraints:
            assert rollouts.pool is not None
            (agent,) = self.agents.values()
            self._lagrangian = Lagrangian(self.config, agent, rollouts.pool, rollouts.worker_group)
        self._warmup_steps = fine_tuning.get_warmup_steps(self.config)
        self._description = rollouts.start(self.agents, self._update_agents)
        if reward_wrappers:
            self._description["reward_wrappers"] = list(reward_wrappers)

    @property
    def step(self) -> int:
        """Environment steps so far: joint steps if agents act together, else moves."""
        return self._rollouts.step

    @property
    def snapshots(self) -> Sequence[Mapping[str, Any]]:
        """The opponent pool, oldest first: each has a `step`, and `policies` by group."""
        return self._rollouts.snapshots

    def train_one_step(self) -> dict[str, Any]:
        """Collects one rollout, updates each group on its own rows, and returns metrics."""
        start_time, step = time.perf_counter(), self.step
        progress = np.float32(min(step / self.config.total_steps, 1))
        self._schedules.set_custom_progress(float(progress))
        self._set_actors_frozen(step < self._warmup_steps)
        if self._lagrangian:
            self._lagrangian.start_rollout()
        try:
            trained_groups = self._rollouts.collect_and_update(progress)
            updates = {name: self._get_update_metrics(name) for name in trained_groups}
        except TrainingError as error:
            raise TrainingError(
                f"{str(error).rstrip('.')} (in the iteration after step {step})."
            ) from error
        finally:  # A `Run` shares the agents, and may be created during the warm-up.
            self._set_actors_frozen(False)
        end_time = time.perf_counter()
        summary = self._rollouts.summarize()
        episode_count = summary.episodes
        metrics = {
            "episode_return": float(summary.return_sum / episode_count) if episode_count else None,
            "episode_length": float(summary.length_sum / episode_count) if episode_count else None,
            "episodes": episode_count,
            **summary.metrics,
        }
        for name in self.agents:
            prefix = f"{name}/" if len(self.agents) > 1 else ""
            if name in summary.agent_steps:
                metrics[f"{prefix}agent_steps"] = summary.agent_steps[name]
            metrics |= {prefix + key: value for key, value in updates.get(name, {}).items()}
        metrics |= {f"info/{key}": value for key, value in summary.info.items()}
        if self._lagrangian:
            metrics |= self._lagrangian.get_metrics()
        if not self._rollouts.in_graph:
            metrics["collect_s"] = self._collect_end_time - start_time
            metrics["update_s"] = end_time - self._collect_end_time
        return metrics

    def call_envs(self, call: EnvCall, remember: bool) -> list[Any]:
        """Applies `call` to each environment. With `remember`, `set_state` repeats the call."""
        pool, (method, args, kwargs) = self._rollouts.pool, call
        if pool is None:
            raise UserError(
                f"call_envs({method!r}) cannot reach an in-graph environment, which is compiled; "
                "use a Gymnasium one, or change env_kwargs on a resume."
            )
        return pool.change_envs(call) if remember else pool.call_envs(method, *args, **kwargs)

    def describe(self) -> dict[str, Any]:
        """Returns each group's specs and settings, as JSON for `build_agents_from_description`."""
        return self._description

    def get_state(self) -> TrainerState:
        """Returns all the state that an exact resume needs."""
        agents = {name: agent.get_state() for name, agent in self.agents.items()}
        calls = self._rollouts.pool.changes if self._rollouts.pool else ()
        state = {"agents": agents, "env_calls": calls, **self._rollouts.get_state()}
        if self._lagrangian:
            state["constraints"] = self._lagrangian.get_state()
        return cast(TrainerState, state)

    def set_state(self, state: TrainerState) -> list[str]:
        """Restores `state`, and returns a warning for each component that could not be restored.

        `state["changed"]`, if present, names the settings that have changed since it was saved.
        """
        changed = set(state.get("changed", ()))
        is_rate_changed = changed & {"learning_rate", "learning_rate_schedule", "group_settings"}
        for name, agent in self.agents.items():
            agent_state = state["agents"][name]
            if is_rate_changed:
                agent_state = _replace_learning_rate(agent, agent_state)
            agent.set_state(agent_state)
        if self._lagrangian:
            self._lagrangian.set_state(state["constraints"])
        if pool := self._rollouts.pool:
            pool.changes = state["env_calls"]
            pool.restart_reason = "env_kwargs changed" if "env_kwargs" in changed else None
        return self._rollouts.set_state(state)

    def close(self) -> None:
        """Closes the environments."""
        self._rollouts.close()

    def _set_actors_frozen(self, is_frozen: bool) -> None:
        """Freezes or unfreezes every actor, if the run has a critic warm-up."""
        if self._warmup_steps:
            for agent in self.agents.values():
                agent._set_actor_frozen(is_frozen)

    def _update_agents(
        self, progress: np.float32 | tf.Tensor, rollouts: Mapping[str, Rollout]
    ) -> None:
        """Trains each group at `progress`. With a graph environment, this is traced only once."""
        self._collect_end_time = time.perf_counter()
        self._schedules.set(progress)
        for name, rollout in rollouts.items():
            arguments: dict[str, object] = {"final_time_step": rollout.final_time_step}
            if self._lagrangian:
                is_frozen = self.step < self._warmup_steps
                arguments["_costs"] = self._lagrangian.train(rollout, self.step, is_frozen)
            try:
                self.agents[name].train(rollout.experience, rollout.weights, **arguments)
            except TrainingError as error:
                raise self._wrap_group_error(name, error) from error

    def _get_update_metrics(self, name: str) -> dict[str, float]:
        """Returns the last update's metrics of the group `name`, or raises that update's error."""
        try:
            return update_metrics.convert_to_run_metrics(self.agents[name].statistics())
        except TrainingError as error:  # An in-graph update reports its error only here.
            raise self._wrap_group_error(name, error) from error

    def _wrap_group_error(self, name: str, error: TrainingError) -> TrainingError:
        """Returns a copy of `error` that names the group `name`, if there are several groups."""
        return TrainingError(f"Group {name}: {error}" if len(self.agents) > 1 else str(error))


def _replace_learning_rate(agent: PPOAgent, state: AgentState) -> AgentState:
    """Returns the stored `state` with its learning rate replaced by the current one of `agent`.

    Keras stores a constant rate among the optimizer's variables, but not a scheduled one.
    """
    optimizer = agent._optimizer
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        return state
    other_variables = {k: v for k, v in state["training"].items() if not k.startswith("optimizer/")}
    stored_variables = [
        state["training"][f"optimizer/{i}"]
        for i in range(len(state["training"]) - len(other_variables))
    ]
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    rate_index = len(optimizer.variables) - len(inner.variables) + 1  # After the step count.
    current_rate = [
        variable.numpy() for variable in inner.variables[1:2] if variable is inner.learning_rate
    ]
    has_stored_rate = len(stored_variables) > len(optimizer.variables) - len(current_rate)
    stored_variables[rate_index : rate_index + has_stored_rate] = current_rate
    return {
        **state,
        "training": other_variables | {f"optimizer/{i}": v for i, v in enumerate(stored_variables)},
    }
