"""Self-play: frozen snapshots of earlier policies, and the episodes played against them."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tree

from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import FinishedEpisode, MultiAgentBatch
from tfa_ppo._storage.checkpoint_schema import Snapshot
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.multi_agent._actors import PolicyPlayer
from tfa_ppo.multi_agent._policy_mapping import PolicyMapping

AgentsByGroup = Mapping[str, PPOAgent]  # By group.


class OutcomeCounter:
    """Counts wins, draws and losses by agent slot. A win is a return above every other agent's."""

    def __init__(self, env_batch: MultiAgentBatch) -> None:
        self._agent_slots = env_batch.agent_slots
        self._counts: dict[int, collections.Counter[str]] = {}

    def add(self, slot_index: int, returns: Mapping[int, float]) -> None:
        """Counts an episode for the agent at `slot_index`, given the `returns` by slot index."""
        agent_return = returns.get(slot_index, 0.0)
        best_other_return = max(
            returns.get(other, 0.0)
            for other in range(len(self._agent_slots))
            if other != slot_index
        )
        outcome = (
            "win"
            if agent_return > best_other_return
            else "draw"
            if agent_return == best_other_return
            else "loss"
        )
        self._counts.setdefault(slot_index, collections.Counter())[outcome] += 1

    def pop(self, prefix: str) -> dict[str, float]:
        """Returns the outcome rates since the last call, as `prefix/AGENT/win` etc., and resets."""
        rates: dict[str, float] = {}
        for slot_index, counts in sorted(self._counts.items()):
            key = f"{prefix}/{self._agent_slots[slot_index].name}"
            for outcome in ("win", "draw", "loss"):
                rates[f"{key}/{outcome}"] = counts[outcome] / counts.total()
            rates[f"{key}/games"] = counts.total()
        self._counts = {}
        return rates


class OpponentNetworks:
    """An extra network for each group, into which an opponent's snapshot is loaded."""

    def __init__(self, agents: AgentsByGroup, env_batch: MultiAgentBatch) -> None:
        self._agents = agents
        self.players = {
            name: PolicyPlayer(self._agents[name].sampling_policy, group.rows)
            for name, group in env_batch.groups.items()
        }

    def load(self, snapshot: Snapshot, seed: int) -> None:
        """Loads the weights of `snapshot`, and seeds the opponents' sampling with `seed`."""
        for name, player in self.players.items():
            self._agents[name].collect_policy.set_state(snapshot["policies"][name])
            player.policy.random_stream.reseed(seed, f"rival {name}")
            player.refresh()


class OpponentPool:
    """Assigns a snapshot to all agent slots but one, in a fraction of the training episodes.

    Each iteration samples one snapshot for all such episodes, so that a step needs only two policy
    calls for each group. An episode that spans iterations can therefore change its opponent.

    Args:
        policy_mapping: Maps the training environments' agent slots to policies.
        build_agents: Builds an extra agent for each group, to load snapshots into.
        seed: Seeds the choice of opponents and slots.
        size: The maximum number of snapshots.
        probability: The fraction of episodes that are played against a snapshot.
        snapshot_every: The iterations between snapshots.
        batch_steps: The rollout length, for which `opponent_assignments` are sampled in advance.
        worker: The rank of this process in distributed training.

    Attributes:
        opponent_assignments: `[step, environment]` is the row of `is_opponent` for an
            episode that starts then.
    """

    def __init__(
        self,
        policy_mapping: PolicyMapping,
        build_agents: Callable[[], AgentsByGroup],
        *,
        seed: int,
        size: int,
        probability: float,
        snapshot_every: int,
        batch_steps: int,
        worker: int = 0,
    ) -> None:
        self.snapshots: list[Snapshot] = []
        self.scores = OutcomeCounter(policy_mapping.env_batch)
        self._policy_mapping = policy_mapping
        self._size, self._probability, self._snapshot_every = size, probability, snapshot_every
        seed_label = f"opponent pool of worker {worker}" if worker else "opponent pool"
        self._random = np.random.default_rng([seed, *seed_label.encode()])
        self.opponent_assignments = np.zeros((batch_steps, *policy_mapping.is_opponent.shape), bool)
        self._iteration_count = 0
        self._opponent_networks = None
        if probability:
            self._opponent_networks = OpponentNetworks(build_agents(), policy_mapping.env_batch)
            policy_mapping.opponents = self._opponent_networks.players

    @property
    def opponents(self) -> Mapping[str, PolicyPlayer]:
        return self._opponent_networks.players if self._opponent_networks else {}

    def begin_iteration(self, agents: AgentsByGroup, step: int) -> None:
        """Takes a snapshot if one is due, evicting the oldest, and samples the next opponent.

        Args:
            agents: The agents being trained, by group.
            step: The training step, which is stored in the snapshot.
        """
        if self._iteration_count % self._snapshot_every == 0:
            policies = {name: agent.collect_policy.get_state() for name, agent in agents.items()}
            snapshot: Snapshot = {"step": step, "policies": policies}
            self.snapshots = [*self.snapshots, snapshot][-self._size :]
        self._iteration_count += 1
        if self._opponent_networks:
            snapshot_index, seed = self._random.integers([len(self.snapshots), 2**31]).tolist()
            self._opponent_networks.load(self.snapshots[snapshot_index], seed)
        self.opponent_assignments = self._sample_assignments()

    def reassign_opponents(self, step_index: int, finished: Sequence[FinishedEpisode]) -> None:
        """Scores the episodes `finished` at `step_index`, and assigns the next ones' opponents."""
        for index, episode in finished:
            is_opponent = self._policy_mapping.is_opponent[index]
            if is_opponent.any():
                self.scores.add(int(is_opponent.argmin()), episode.returns)
            is_opponent[:] = self.opponent_assignments[step_index, index]

    def get_state(self) -> dict[str, object]:
        """Returns the state to checkpoint, without the snapshots."""
        return {
            "iterations": self._iteration_count,
            "random": self._random.bit_generator.state,
            "is_rival": self._policy_mapping.is_opponent.copy(),
            "memory": [leaf.copy() for leaf in self._get_recurrent_states()],
        }

    def set_state(self, state: Mapping[str, Any], snapshots: Sequence[Snapshot]) -> None:
        """Restores the result of `get_state`, and the separately stored `snapshots`."""
        self.snapshots, self._iteration_count = list(snapshots), state["iterations"]
        self._random.bit_generator.state = state["random"]
        self._policy_mapping.is_opponent[:] = state["is_rival"]
        for leaf, stored in zip(self._get_recurrent_states(), state["memory"], strict=True):
            leaf[:] = stored

    def _sample_assignments(self) -> np.ndarray:
        """Samples rows of `is_opponent`. In each, either no slot or all but one has an opponent."""
        *shape, slot_count = self.opponent_assignments.shape
        has_opponents = self._random.random((*shape, 1)) < self._probability
        return has_opponents & (
            np.arange(slot_count) != self._random.integers(slot_count, size=(*shape, 1))
        )

    def _get_recurrent_states(self) -> list[np.ndarray]:
        return tree.flatten([player.state for player in self.opponents.values()])
