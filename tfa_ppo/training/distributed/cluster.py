"""All-reduce operations between workers, and detection of a failed peer.

An all-reduce has no timeout, because a slow rollout, compilation or evaluation is not an error.
Instead, a thread polls the peers' servers, and aborts the collectives if one does not respond.
"""

import threading
import time
from concurrent import futures

import numpy as np
import tensorflow as tf

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.service_thread import ServiceThread
from tfa_ppo._core.tracing import make_tf_function
from tfa_ppo._storage import migrations, state_file
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training.distributed import network
from tfa_ppo.training.distributed.cluster_spec import ClusterSpec

# The errors of an all-reduce when a peer has exited, restarted or aborted.
CONNECTION_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,
    tf.errors.UnavailableError,
)


def require_fresh_tensorflow() -> None:
    """Raises a `UserError` if TensorFlow is initialized, since it then cannot join a cluster."""
    if private_api.is_runtime_initialized():
        raise UserError(
            "Several workers need a process in which TensorFlow has not run yet. Train once in a "
            "new process, and pass networks as classes or factories, not as built objects."
        )


class Cluster:
    """Starts this worker's server. Every worker must then make the same calls in the same order.

    Attributes:
        failure: The reason for aborting the collectives, or None.
    """

    def __init__(self, cluster_spec: ClusterSpec, timeout: float) -> None:
        self.rank, self.size = cluster_spec.rank, cluster_spec.size
        self.failure: str | None = None
        self._cluster_spec, self._timeout = cluster_spec, timeout
        self._closed = threading.Event()
        self._health_check_thread = ServiceThread(self._monitor_peers)
        network.bypass_proxy(cluster_spec.addresses)
        with network.restrict_port(cluster_spec, timeout):
            self._strategy = _create_strategy(cluster_spec)
        self._traced_sum = make_tf_function(self._sum)

    def join(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for every worker to start, then starts monitoring them."""
        with futures.ThreadPoolExecutor(1) as pool:  # This thread stays free for Ctrl-C.
            barrier = pool.submit(self.sum, np.zeros(1, np.int64))
            try:
                barrier.result(timeout)
            except TimeoutError:
                self.abort(f"Not all {self.size} workers started within {timeout:g} s")
                raise TrainingError(
                    f"{self.failure}. Check the addresses in TF_CONFIG, or raise --worker_timeout."
                ) from None
            except BaseException:
                self.abort("")
                raise
        self._health_check_thread.start()

    def sum(self, vector: np.ndarray | tf.Tensor) -> tf.Tensor:
        """Returns the sum of the workers' `vector`s, bit-identical on each. Works in a graph."""
        vector = tf.convert_to_tensor(vector)
        return self._traced_sum(vector) if tf.executing_eagerly() else self._sum(vector)

    def exchange(self, state: ValueNest) -> list[Nest]:
        """Returns every worker's `state` by rank. It may be None, or what a checkpoint can hold."""
        message = b"" if state is None else state_file.to_bytes(state, migrations.WORKER_MESSAGE)
        local_bytes = np.frombuffer(message, np.uint8)
        sizes = np.zeros(self.size, np.int64)
        sizes[self.rank] = len(local_bytes)
        end_offsets = np.cumsum(self.sum(sizes).numpy())
        # Each worker fills only its slice of a zero vector, so that the sum is a concatenation.
        concatenated = np.zeros(end_offsets[-1] // 8 + 1, np.int64)
        concatenated.view(np.uint8)[
            end_offsets[self.rank] - len(local_bytes) : end_offsets[self.rank]
        ] = local_bytes
        chunks = np.split(self._sum(tf.constant(concatenated)).numpy().view(np.uint8), end_offsets)[
            :-1
        ]
        return [
            state_file.from_bytes(x.tobytes(), migrations.WORKER_MESSAGE) if x.size else None
            for x in chunks
        ]

    def abort(self, reason: str) -> None:
        """Makes all pending and future collectives raise, and records `reason`. Thread-safe."""
        self.failure = self.failure or reason
        private_api.abort_collectives(f"Worker {self.rank} gave up.")

    def describe_peer_failure(self) -> str:
        """Waits briefly for the monitor, and describes the cause of one of `CONNECTION_ERRORS`."""
        if self._health_check_thread.is_alive():
            self._health_check_thread.join(min(2.0, self._timeout / 4))
        return self.failure or "Another worker stopped"

    def close(self) -> None:
        """Stops watching the peers."""
        self._closed.set()
        if self._health_check_thread.is_alive():
            self._health_check_thread.join()

    def _sum(self, vector: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU:0"):
            return self._strategy.reduce("SUM", vector, axis=None)

    def _monitor_peers(self) -> None:
        """Polls the peers until `close`, and aborts the collectives if one does not respond.

        The chief polls all workers and the others poll the chief, so failures propagate in two
        hops.
        """
        peers = range(1, self.size) if self.rank == 0 else [0]
        while not self._closed.wait(min(0.5 * len(peers), self._timeout / 8)):
            for peer in peers:
                if self.failure:
                    return
                if not self._is_peer_alive(peer) and not self._closed.is_set():
                    self.abort(f"Lost {self._cluster_spec.name(peer)}")
                    return

    def _is_peer_alive(self, peer: int) -> bool:
        """Whether the worker of rank `peer` passes a health check within half of the timeout."""
        deadline = time.monotonic() + self._timeout / 2
        while (remaining_seconds := deadline - time.monotonic()) > 0 and not self._closed.is_set():
            try:
                private_api.check_peer_health(
                    f"/job:worker/replica:0/task:{peer}", int(1000 * min(remaining_seconds, 5)) + 1
                )
                return True
            except tf.errors.DeadlineExceededError:
                continue
            except tf.errors.OpError:  # Refused, or answered by a new process.
                break
        return False


def _create_strategy(cluster_spec: ClusterSpec) -> tf.distribute.Strategy:
    """A strategy over each worker's first CPU, which returns without waiting for the others."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(cluster_spec.addresses)}),
        task_type="worker",
        task_id=cluster_spec.rank,
        num_accelerators={"GPU": 0},
        rpc_layer="grpc",
    )
    private_api.prepare_collectives()
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except tf.errors.OpError as error:
        raise UserError(
            f"Cannot start {cluster_spec.name(cluster_spec.rank)}: {error.message.rstrip('.')}. "
            "Check that its port is free."
        ) from None
