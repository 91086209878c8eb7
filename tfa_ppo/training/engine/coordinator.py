"""Synchronizes the workers of a distributed run.

The chief runs the ordinary training loop, so only it logs, evaluates, saves and decides when to
stop. Before each trainer call that involves the followers, it broadcasts the matching command.
"""

import contextlib
import dataclasses
import enum
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tree

from tfa_ppo._core.service_thread import ServiceThread
from tfa_ppo._multiprocessing.worker_process import Worker
from tfa_ppo._storage.checkpoint_schema import Snapshot, TrainerState
from tfa_ppo.errors import TrainingError
from tfa_ppo.training import restore
from tfa_ppo.training.config import PPOConfig, compatibility
from tfa_ppo.training.distributed.cluster_spec import ClusterSpec
from tfa_ppo.training.runtime import process
from tfa_ppo.training.runtime.stop_signals import StopSignals

if TYPE_CHECKING:
    from tfa_ppo._env_runtime.state.episode_restore import EnvCall

_LAUNCH_TIMEOUT = 600.0  # Seconds. A child that fails to start reports that immediately.
_CLOSE_TIMEOUT, _ERROR_REPORT_TIMEOUT = 30.0, 2.0


class _Command(enum.IntEnum):
    CREATE, TRAIN, GATHER, SCATTER, CALL_ENVS, FINISH, FAIL = range(7)


class _ClusterMember:
    """The base of the chief and the followers. TensorFlow is loaded only in `_connect`."""

    def __init__(self, config: PPOConfig, spec: ClusterSpec, signals: StopSignals) -> None:
        self._local_config, self._spec, self._signals = config, spec, signals
        self._cluster: Any = None
        self._worker_state: Any = None

    def _connect(self) -> None:
        """Loads TensorFlow and starts this worker's server, without waiting for its peers."""
        process.load_tensorflow()
        from tfa_ppo.training.distributed import cluster, devices

        cluster.require_fresh_tensorflow()
        devices.ensure_devices(self._local_config.devices)
        self._cluster = cluster.Cluster(self._spec, self._local_config.worker_timeout)

    def _join_cluster(self) -> None:
        """Blocks until every worker has started; aborts the cluster and raises on a timeout."""
        with self._abort_on_error():
            launched = self._spec.launched
            self._cluster.join(_LAUNCH_TIMEOUT if launched else self._local_config.worker_timeout)

    def _create_worker_state(self, config: PPOConfig) -> None:
        """Creates this worker's environments and trainer from `config`, as `_worker_state`."""
        from tfa_ppo.training.engine.worker_state import WorkerState

        self._worker_state = WorkerState(config, self._cluster, self._signals)

    def _broadcast_command(self, command: int = 0) -> _Command:
        """Returns the command that the chief passed. Followers pass none."""
        return _Command(self._cluster.sum(np.array([command], np.int64)).numpy()[0])

    def _wait_for_peers(self) -> None:
        """Acts as a barrier, so that no worker exits while the last message is in transit."""
        from tfa_ppo.training.distributed.cluster import CONNECTION_ERRORS

        with contextlib.suppress(*CONNECTION_ERRORS):
            self._broadcast_command()

    @contextlib.contextmanager
    def _abort_on_error(self) -> Iterator[None]:
        """Aborts the cluster if the `with` body raises, which unblocks the other workers."""
        from tfa_ppo.training.distributed.cluster import CONNECTION_ERRORS

        try:
            yield
        except CONNECTION_ERRORS as error:
            reason = self._cluster.describe_peer_failure()
            self._cluster.abort(reason)
            raise _PeerLostError(
                f"{reason}. Run the same command again to continue from the last checkpoint."
            ) from error
        except BaseException:
            self._cluster.abort("This worker failed")
            raise


class _PeerLostError(TrainingError):
    """Another worker has disconnected or aborted."""


def _is_peer_error(error: BaseException | None) -> bool:
    """Returns whether `error`, or one of its causes, reports another worker's failure."""
    from tfa_ppo._optimization.replicas import PeerError

    if error is None:
        return False
    return isinstance(error, _PeerLostError | PeerError) or _is_peer_error(error.__cause__)


class Chief(_ClusterMember):
    """A trainer for the whole cluster, and a context manager that stops the followers on exit."""

    def __init__(self, config: PPOConfig, spec: ClusterSpec, signals: StopSignals) -> None:
        super().__init__(config, spec, signals)
        self._children: list[_FollowerProcess] = []
        self._weights_synced = False  # Whether the followers have the chief's weights.
        self._agent_state: object = None  # After the last update; detects callbacks' changes.

    def __enter__(self) -> "Chief":
        if not self._spec.launched:  # The followers are waiting, even for a finished run.
            self._connect()
            self._join_cluster()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """Stops the followers; if `error` reports a peer's failure, raises that peer's error."""
        is_clean_shutdown = False
        try:
            if self._cluster is not None and self._cluster.failure is None:
                with contextlib.suppress(_PeerLostError), self._abort_on_error():
                    self._broadcast_command(_Command.FAIL if error else _Command.FINISH)
                    self._cluster.exchange(str(error) if error else self._signals.received)
                    self._wait_for_peers()
                    is_clean_shutdown = True
        finally:
            if self._cluster is not None:
                self._cluster.close()
            failed = isinstance(error, TrainingError)
            timeout = (
                _CLOSE_TIMEOUT if is_clean_shutdown else _ERROR_REPORT_TIMEOUT if failed else 0
            )
            errors = [
                child_error for child in self._children if (child_error := child.terminate(timeout))
            ]
        # A child's own error is more specific than a report of a lost peer or a peer's NaN.
        if errors and _is_peer_error(error):
            is_peer_lost = isinstance(error, _PeerLostError)
            raise TrainingError(f"{errors[0]} {error}" if is_peer_lost else errors[0]) from error

    def create_trainer(self, config: PPOConfig) -> "Chief":
        """Makes every worker create its environments and agents from `config`. Returns `self`."""
        if self._spec.launched:
            self._launch_followers(config)
        with self._abort_on_error():
            self._broadcast_command(_Command.CREATE)
            self._cluster.exchange(config._to_json())
            self._create_worker_state(config)
        self.config, self.agents = (
            self._worker_state.trainer.config,
            self._worker_state.trainer.agents,
        )
        return self

    @property
    def step(self) -> int:
        return self._worker_state.trainer.step

    @property
    def snapshots(self) -> Sequence[Snapshot]:
        return self._worker_state.trainer.snapshots

    def train_one_step(self) -> dict[str, object]:
        """Sends new or changed weights to the followers, then runs one iteration on all workers."""
        # A user's network may be unseeded, `init_from` applies later, and callbacks run only here.
        if not self._weights_synced or self._agent_state != self._serialize_agents_if_callbacks():
            self._scatter({"agents": self._get_agent_states()})
        with self._abort_on_error():
            self._broadcast_command(_Command.TRAIN)
            metrics = self._worker_state.trainer.train_one_step()
        self._agent_state = self._serialize_agents_if_callbacks()
        return metrics

    def call_envs(self, call: "EnvCall", remember: bool) -> list[object]:
        """Applies `call` to all workers' environments; returns the results, or raises an error."""
        with self._abort_on_error():
            self._broadcast_command(_Command.CALL_ENVS)
            results, errors = self._worker_state.call_envs((call, remember))
        if errors:
            raise TrainingError(errors[0])
        return results

    def get_state(self) -> TrainerState:
        """Returns the chief's state, with the followers' local states gathered under "workers"."""
        with self._abort_on_error():
            self._broadcast_command(_Command.GATHER)
            return self._worker_state.gather()

    def set_state(self, state: TrainerState) -> list[str]:
        """Restores every worker from `state`, and returns all of their warnings."""
        return self._worker_state.trainer.set_state(state) + self._scatter(state)

    def describe(self) -> dict[str, object]:
        return self._worker_state.trainer.describe()

    def close(self) -> None:
        self._worker_state.trainer.close()

    def _serialize_agents_if_callbacks(self) -> list[bytes] | None:
        """Returns the agents' variables as bytes, to detect changes; None without callbacks."""
        if not self.config.callbacks:
            return None
        return [leaf.tobytes() for leaf in tree.flatten(self._get_agent_states())]

    def _get_agent_states(self) -> dict[str, Any]:
        return {name: agent.get_state() for name, agent in self.agents.items()}

    def _scatter(self, state: TrainerState) -> list[str]:
        """Restores the followers from `state`, and returns their warnings."""
        self._weights_synced = True
        with self._abort_on_error():
            self._broadcast_command(_Command.SCATTER)
            return self._worker_state.scatter(state)

    def _launch_followers(self, config: PPOConfig) -> None:
        """Spawns a process for each other rank, without callbacks, and joins the cluster."""
        if "tensorflow" in sys.modules:  # Otherwise the children import it while this one does.
            from tfa_ppo.training.distributed import cluster

            cluster.require_fresh_tensorflow()
        config = dataclasses.replace(config, callbacks=())  # They may not be picklable.
        for rank in range(1, self._spec.size):
            self._children.append(
                _FollowerProcess(config, dataclasses.replace(self._spec, rank=rank))
            )
        self._connect()
        for child in self._children:
            child.start_monitoring(self._cluster.abort)
        self._join_cluster()


class Follower(_ClusterMember):
    """A worker other than the chief. It needs no run directory."""

    def run(self) -> restore.Run:
        """Executes the chief's commands until it stops. Returns this worker's copy of the run."""
        self._connect()
        self._join_cluster()
        with (
            contextlib.closing(self._cluster),
            contextlib.ExitStack() as cleanup,
            self._abort_on_error(),
        ):
            self._signals.defer()
            while (command := self._broadcast_command()) < _Command.FINISH:
                if command == _Command.CREATE:
                    self._create_worker_state(
                        compatibility.reconcile_with_chief(
                            self._local_config, self._cluster.exchange(None)[0]
                        )
                    )
                    cleanup.callback(self._worker_state.trainer.close)
                elif command == _Command.TRAIN:
                    self._worker_state.trainer.train_one_step()
                elif command == _Command.GATHER:
                    self._worker_state.gather()
                elif command == _Command.CALL_ENVS:
                    self._worker_state.call_envs(None)
                else:
                    self._worker_state.scatter(None)
            outcome = self._cluster.exchange(None)[0]
            self._wait_for_peers()
        if command == _Command.FAIL:
            raise _PeerLostError(f"The chief stopped: {outcome or 'it was interrupted.'}")
        self._signals.received = outcome
        if self._worker_state is None:  # The run was already finished.
            return restore.Run(
                config=self._local_config, step=0, metrics={}, description={}, _agents={}
            )
        trainer = self._worker_state.trainer
        return restore.Run(
            config=trainer.config,
            step=trainer.step,
            metrics={},
            description=trainer.describe(),
            _agents=trainer.agents,
        )


def _run_follower(config: PPOConfig, spec: ClusterSpec) -> None:
    """Runs a follower in a process that the chief spawned."""
    try:
        Follower(config, spec, StopSignals()).run()
    except TrainingError as error:
        if not _is_peer_error(error):  # The worker that failed reports it.
            raise


class _FollowerProcess:
    """The chief's handle to a spawned follower, which cannot outlive the chief."""

    def __init__(self, config: PPOConfig, spec: ClusterSpec) -> None:
        self._rank, self._name = spec.rank, spec.name(spec.rank)
        self._worker = Worker(functools.partial(_run_follower, config, spec), f"rank {spec.rank}")
        self._listener: threading.Thread | None = None
        self._error: str | None = None

    def start_monitoring(self, abort: Callable[[str], None]) -> None:
        """Calls `abort` if the child fails, which may be before it has joined."""

        def listen() -> None:
            try:
                self._worker.receive()
            except Exception as error:
                self._error = str(error)
                abort(f"Lost {self._name}")

        self._listener = ServiceThread(listen)
        self._listener.start()

    def terminate(self, timeout: float) -> str | None:
        """Waits up to `timeout` seconds, closes the process, and returns its error, if any."""
        if self._listener:
            self._listener.join(timeout)
        child_error = self._error
        self._worker.close()
        return f"Worker {self._rank}: {child_error.rstrip('.')}." if child_error else None
