"""Rollouts of several groups of agents in a batch of PettingZoo environments."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tree

from tfa_ppo._env_runtime.adapters.env_adapter import derive_seed
from tfa_ppo._env_runtime.multi_agent import agent_slots
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import FinishedEpisode, MultiAgentBatch
from tfa_ppo._env_runtime.multi_agent.multi_agent_env import EpisodeProgress
from tfa_ppo._env_runtime.pools.pool import Pool
from tfa_ppo._storage.checkpoint_schema import Snapshot
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.multi_agent import _evaluation, _groups, _worker_rollouts
from tfa_ppo.multi_agent._actors import PolicyPlayer
from tfa_ppo.multi_agent._opponents import OpponentPool
from tfa_ppo.multi_agent._policy_mapping import PolicyMapping
from tfa_ppo.multi_agent._turn_log import TurnLog
from tfa_ppo.multi_agent._turns import Turns
from tfa_ppo.training.components import agent_factory, defaults
from tfa_ppo.training.config import SETTINGS, PPOConfig, ResolvedConfig
from tfa_ppo.training.config import groups as group_settings
from tfa_ppo.training.engine.rollouts.protocol import (
    SINGLE_WORKER,
    GroupSpec,
    Rollout,
    RolloutSummary,
    UpdateFn,
    WorkerGroup,
)

_AUTOMATIC_SETTINGS = [name for name, setting in SETTINGS.items() if setting.get("auto")]
# Settings whose default is the same for every group, whatever its spaces and other settings.
_CONSTANT_DEFAULTS = ("observation_clip", "reward_clip")


class MultiAgentRollouts:
    """Multi-agent rollouts in the environments of `env_batch`, for one worker of `worker_group`."""

    # The log, its sorted copy, that as tensors, and the update's working copies of observations.
    rollout_copy_count = 5
    in_graph = False

    def __init__(
        self,
        config: PPOConfig,
        env_batch: MultiAgentBatch,
        worker_group: WorkerGroup = SINGLE_WORKER,
    ) -> None:
        if not env_batch.has_opponents:
            group_settings.reject_self_play_settings(config)
        self.env_batch, self.worker_group, self.step = env_batch, worker_group, 0
        self.pool: Pool | None = env_batch._pool
        self.config, configs = _resolve_configs(config, env_batch)
        self._rollout_steps = cast(int, self.config.rollout_steps)
        self._opponent_count = config.opponent_pool_size if env_batch.has_opponents else 0
        self._opponent_pool: OpponentPool | None = None
        # By group, the turns whose reward was still unknown when the last rollout ended.
        self._pending_turns: dict[str, Turns] = {}
        self.groups = {
            name: GroupSpec(
                dataclasses.replace(configs[name], seed=derive_seed(config.seed, group_index)),
                group.time_step_spec,
                group.action_spec,
                # A turn for each slot at each step and at the end, and the pending turns.
                rows=len(env_batch.batches[name].rows) * (self._rollout_steps + 1) + group.rows,
                frozen_copies=self._opponent_count
                and self._opponent_count + 1,  # Plus the one that acts.
                critic_observation_key=agent_slots.GLOBAL_STATE
                if config.centralized_critic
                else None,
            )
            for group_index, (name, group) in enumerate(env_batch.groups.items())
        }

    @property
    def snapshots(self) -> Sequence[Snapshot]:
        return self._opponent_pool.snapshots if self._opponent_pool else ()

    @property
    def storage_bytes(self) -> int:
        return sum(log.nbytes for log in self._logs.values())

    def get_agent_ids(self, group: str) -> list[Any]:
        """Returns the PettingZoo ids of the agents in `group`."""
        return [
            self.env_batch.agent_slots[slot_index].agent
            for slot_index in self.env_batch.groups[group].agent_indices
        ]

    def start(self, agents: Mapping[str, PPOAgent], update: UpdateFn) -> dict[str, Any]:
        """Creates the players, turn logs and any opponent pool; returns the run's description."""
        self._agents, self._update = agents, update
        self._players: dict[str, PolicyPlayer] = {}
        self._logs: dict[str, TurnLog] = {}
        group_descriptions = {}
        for name, agent in agents.items():
            group, agent_group = self.groups[name], self.env_batch.groups[name]
            # Lengths vary, so the first is padded too: a resumed run must round as this one does.
            agent.always_pad = True
            self._players[name] = PolicyPlayer(agent.collect_policy, agent_group.rows)
            self._logs[name] = TurnLog(agent.collect_policy, agent_group.rows, group.rows)
            settings = _get_automatic_settings(group.config)
            group_descriptions[name] = {
                **agent_factory.describe_group(agent, settings, group.critic_observation_key),
                **_groups.describe_specs(agent_group.agent_slot),
                "agents": list(map(str, self.get_agent_ids(name))),
            }
        run_type = "turn_based" if self.env_batch.turn_based else "parallel"
        description = {"kind": run_type, "groups": group_descriptions}
        uses_numpy = (
            player.host_policy.uses_numpy(len(self.env_batch.batches[name].rows))
            for name, player in self._players.items()
        )
        self._policy_mapping = PolicyMapping(
            self.env_batch, self._players, calls_idle_players=all(uses_numpy)
        )
        if self._opponent_count:
            self._opponent_pool = OpponentPool(
                self._policy_mapping,
                functools.partial(
                    agent_factory.build_agents_from_description, self.config, description
                ),
                seed=self.config.seed,
                size=self._opponent_count,
                probability=self.config.pool_probability,
                snapshot_every=self.config.snapshot_every,
                batch_steps=self._rollout_steps,
                worker=self.worker_group.rank,
            )
        return description

    def collect_and_update(self, progress: np.float32) -> Collection[str]:
        """Collects a rollout, trains the groups that have complete turns, and returns their names.

        Turns whose reward is still unknown are kept for the next rollout.
        """
        if self._opponent_pool:
            self._opponent_pool.begin_iteration(self._agents, self.step)
        for name, player in self._players.items():
            player.refresh()
            if pending_turns := self._pending_turns.pop(name, None):
                self._logs[name].add(
                    player.recompute_policy_info(pending_turns),
                    np.ones(len(pending_turns.row), bool),
                )
        self._collect_rollout()
        rollouts, self._agent_steps = {}, {}
        for name, log in self._logs.items():
            batch, learner_mask = (
                self.env_batch.batches[name],
                self._policy_mapping.get_learner_mask(name),
            )
            # All workers take part in each update, and must trace it for the same length.
            block, pending_turns = log.close(
                batch.rows, batch.time_step, learner_mask, self.worker_group.reduce_max
            )
            if len(pending_turns.row):
                self._pending_turns[name] = pending_turns
            turns = int(np.count_nonzero(block.weights))
            self._agent_steps[name] = int(self.worker_group.sum([turns])[0])
            if self._agent_steps[name]:
                rollouts[name] = Rollout(block.experience, block.weights, block.final_time_step)
        self._update(progress, rollouts)
        return list(rollouts)

    def summarize(self) -> RolloutSummary:
        """Returns the iteration's episode statistics, summed over workers, and updates `step`."""
        episodes = self._episodes
        returns = [_evaluation.compute_mean_return(episode) for episode in episodes]
        steps, episode_count, return_sum, length_sum = self.worker_group.sum(
            [self.env_batch.steps, len(episodes), np.sum(returns), sum(e.length for e in episodes)]
        )
        self.step = int(steps)
        return RolloutSummary(
            episodes=int(episode_count),
            return_sum=return_sum,
            length_sum=length_sum,
            metrics=_evaluation.compute_group_returns(self.env_batch, episodes, "episode_return")
            | (self._opponent_pool.scores.pop("vs_snapshots") if self._opponent_pool else {}),
            info=self.env_batch.pop_info_scalars(),
            agent_steps=self._agent_steps,
        )

    def get_state(self) -> dict[str, object]:
        return {
            "step": self.step,
            "arena": self.env_batch.get_state(),
            "memory": [leaf.copy() for leaf in self._list_recurrent_states()],
            "waiting": {name: tree.flatten(turns) for name, turns in self._pending_turns.items()},
            "pool": self._opponent_pool.get_state() if self._opponent_pool else None,
            "snapshots": list(self.snapshots),
        }

    def set_state(self, state: Mapping[str, Any]) -> list[str]:
        """Restores `state`; returns a warning if the environments had to restart their episodes."""
        self.step = state["step"]
        for log in self._logs.values():
            log.buffer.clear()
        if self._opponent_pool:
            self._opponent_pool.set_state(state["pool"], state["snapshots"])
        self._pending_turns = {}
        if restart_warning := self.env_batch.set_state(state["arena"]):
            return [restart_warning]
        for leaf, stored in zip(self._list_recurrent_states(), state["memory"], strict=True):
            leaf[:] = stored
        for name, leaves in state["waiting"].items():
            self._pending_turns[name] = tree.unflatten_as(self._logs[name].spec, leaves)
        return []

    def close(self) -> None:
        self.env_batch.close()

    def _collect_rollout(self) -> None:
        """Takes `rollout_steps` batch steps, which fill the turn logs and replace `_episodes`."""
        pool, batch_steps = self._opponent_pool, range(self._rollout_steps)
        self._episodes: list[EpisodeProgress] = []

        def record_turns(name: str, turns: Turns, learner_mask: np.ndarray) -> None:
            self._logs[name].add(turns, learner_mask)

        def on_finished(step_index: int, finished: list[FinishedEpisode]) -> None:
            self._episodes.extend(episode for _, episode in finished)
            if pool:
                pool.reassign_opponents(step_index, finished)

        opponents, assignments = (pool.opponents, pool.opponent_assignments) if pool else ({}, None)
        batch_steps = _worker_rollouts.collect_in_workers(
            self._policy_mapping,
            self._players,
            opponents,
            assignments,
            batch_steps,
            record_turns,
            on_finished,
        )
        self._policy_mapping.collect(batch_steps, record_turns, on_finished)

    def _list_recurrent_states(self) -> list[np.ndarray]:
        """Returns the arrays that hold every group's recurrent state."""
        return tree.flatten([player.state for player in self._players.values()])


def _resolve_configs(
    config: PPOConfig, env_batch: MultiAgentBatch
) -> tuple[PPOConfig, dict[str, ResolvedConfig]]:
    """Returns the run's config with the defaults that all groups share, and each group's config."""
    if config.centralized_critic and config.shared_trunk is None:
        config = dataclasses.replace(config, shared_trunk=False)
    specs = {
        name: (g.agent_slot.observation_spec, g.action_spec) for name, g in env_batch.groups.items()
    }
    group_defaults = [
        _get_automatic_settings(defaults.resolve(config, *pair)) for pair in specs.values()
    ]
    shared = {
        key: value
        for key, value in group_defaults[0].items()
        if all(other[key] == value for other in group_defaults)
    }
    if config.group_settings:
        # A group's settings, such as its networks, can change its other defaults.
        shared = {key: shared[key] for key in _CONSTANT_DEFAULTS}
    length = min(settings["rollout_steps"] for settings in group_defaults)
    config = dataclasses.replace(config, rollout_steps=length)
    configs = {
        name: defaults.resolve(group_config, *specs[name])
        for name, group_config in group_settings.create_group_configs(config, list(specs)).items()
    }
    return dataclasses.replace(config, **shared), configs


def _get_automatic_settings(config: PPOConfig) -> dict[str, Any]:
    """Returns the settings of `config` whose defaults depend on the spaces, as JSON."""
    values = {name: getattr(config, name) for name in _AUTOMATIC_SETTINGS}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}
