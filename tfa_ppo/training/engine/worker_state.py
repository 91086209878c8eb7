"""One worker's state in a distributed run: its environments, random streams and agent copies."""

import itertools
import signal
from typing import Any

import numpy as np

from tfa_ppo._core import messages
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._env_runtime.state.episode_restore import EnvCall
from tfa_ppo._storage import state_file
from tfa_ppo._storage.checkpoint_schema import AgentState, TrainerState
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training import restore
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.distributed.cluster import Cluster
from tfa_ppo.training.distributed.replicas import DistributedReplicas
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.engine.rollouts.protocol import WorkerGroup
from tfa_ppo.training.runtime import global_random
from tfa_ppo.training.runtime.stop_signals import StopSignals

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RANDOM_PREFIX = "random/"  # Of the keys of agent variables that differ between workers.


class WorkerState:
    """Holds this worker's `Trainer`.

    All workers must call `trainer.train_one_step`, `call_envs`, `gather` and `scatter` together.
    """

    def __init__(self, config: PPOConfig, cluster: Cluster, signals: StopSignals) -> None:
        self._cluster, self._signals = cluster, signals
        self.rank = cluster.rank
        worker_group = WorkerGroup(
            self.rank, DistributedReplicas(cluster, config.devices), self._sum_over_workers
        )
        self.trainer = trainer_factory.create_trainer(config, worker_group=worker_group)
        for name, agent in self.trainer.agents.items() if self.rank else ():
            state = agent.get_state()
            owner = f"worker {self.rank}" + ("" if name == "policy" else f" in group {name}")
            # These labels are hashed into seeds, so they must not change.
            for purpose in ("minibatches", "actions"):
                stream = RandomStream(config.seed, f"{purpose} of {owner}")
                state["training"][_RANDOM_PREFIX + purpose] = stream.state.numpy()
            agent.set_state(state)

    def call_envs(self, request: tuple[EnvCall, bool] | None) -> tuple[list[Any], list[str]]:
        """Applies the chief's call to all workers' environments. Returns results and errors.

        Args:
            request: On the chief, the arguments of `Trainer.call_envs`; on other workers, None.
        """
        call, remember = self._cluster.exchange(request)[0]
        results, errors = [], []
        try:
            results = self.trainer.call_envs(call, remember)
            state_file.check_serializable(results)
        except (TrainingError, UserError) as error:
            errors = [f"Worker {self.rank}: {messages.format_error_message(error)}"]
        except TypeError as error:
            results, errors = [], [f"Workers cannot send what {call[0]} returned: {error}"]
        all_results, all_errors = zip(*self._cluster.exchange((results, errors)), strict=True)
        return list(itertools.chain(*all_results)), list(itertools.chain(*all_errors))

    def gather(self) -> TrainerState:
        """Returns this worker's state, with the other workers' local states under "workers"."""
        state = self.trainer.get_state()
        local_state = None
        if self.rank:
            local_state = state.copy()
            local_state.pop("snapshots", None)
            local_state["agents"] = {
                name: _select_local_variables(entry) for name, entry in state["agents"].items()
            }
            local_state["global_random"] = global_random.get_state()
        return {**state, "workers": self._cluster.exchange(local_state)[1:]}

    def scatter(self, state: TrainerState | None) -> list[str]:
        """Restores the other workers from the chief's `state`, and returns their warnings.

        Those workers pass None. A state without "workers" updates only their agents.
        """
        chief_state = self._cluster.exchange(state)[0]
        warnings = self._restore_from_chief(chief_state) if self.rank else []
        return [warning for entry in self._cluster.exchange(warnings) for warning in entry]

    def _restore_from_chief(self, state: TrainerState) -> list[str]:
        """Restores this worker from the chief's `state`, and returns its warnings.

        If `state` has no "workers", it restores only the agents, and keeps their random streams.
        """

        def merge_local_variables(states: dict[str, AgentState]) -> dict[str, AgentState]:
            return {
                name: shared | {key: shared[key] | local for key, local in states[name].items()}
                for name, shared in state["agents"].items()
            }

        agents = self.trainer.agents
        if "workers" not in state:
            streams = {
                name: {"training": _select_local_variables(agent.get_state())["training"]}
                for name, agent in agents.items()
            }
            for name, agent_state in merge_local_variables(streams).items():
                agents[name].set_state(agent_state)
            return []
        local_state = state["workers"][self.rank - 1]
        local_state["agents"] = merge_local_variables(local_state["agents"])
        local_state["snapshots"] = state.get("snapshots", ())
        local_state["changed"] = state.get("changed", ())
        warnings = self.trainer.set_state(local_state)
        global_random.set_state(local_state["global_random"])
        return [f"Worker {self.rank}: {warning}" for warning in warnings]

    def _sum_over_workers(self, counts: list[float]) -> list[float]:
        """Sums each count over the workers, and propagates stop signals so that all stop."""
        received = [self._signals.received == signal_number for signal_number in _STOP_SIGNALS]
        sums = self._cluster.sum(np.array([*counts, *received], np.float64)).numpy().tolist()
        for signal_number, signal_count in zip(_STOP_SIGNALS, sums[len(counts) :], strict=True):
            if signal_count and not self._signals.received:
                self._signals.received = signal_number
        return sums[: len(counts)]


def _select_local_variables(state: AgentState) -> AgentState:
    """Returns the random streams, and a subclass's variables, which its loss may assign."""
    return {
        section: {name: value for name, value in state[section].items() if name.startswith(prefix)}
        for section, prefix in (
            ("training", _RANDOM_PREFIX),
            ("policy", restore.SUBCLASS_VARIABLE_PREFIX),
        )
    }
