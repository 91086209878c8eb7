"""The cluster's worker addresses and this process's rank. Imports no TensorFlow or NumPy."""

import contextlib
import dataclasses
import json
import os
import re
import socket
from typing import Any

from tfa_ppo.errors import UserError
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.runtime import process

_JOBS = ("chief", "worker")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class ClusterSpec:
    """The workers' addresses by rank. Rank 0 is the chief."""

    addresses: tuple[str, ...]
    rank: int
    launched: bool = False  # Whether the chief starts the other workers on its machine.

    @property
    def size(self) -> int:
        return len(self.addresses)

    @property
    def port(self) -> int:
        return int(self.addresses[self.rank].rpartition(":")[2])

    def name(self, rank: int) -> str:
        """Returns the label of worker `rank` in messages: `worker RANK (HOST:PORT)`."""
        return f"worker {rank} ({self.addresses[rank]})"


def resolve_cluster_spec(config: PPOConfig) -> ClusterSpec | None:
    """Returns the cluster that TF_CONFIG or `config.workers` specifies; None for one worker."""
    cluster_spec = read_tf_config()
    if cluster_spec and config.workers not in (1, cluster_spec.size):
        raise UserError(
            f"--workers={config.workers} contradicts TF_CONFIG, which lists {cluster_spec.size}; "
            "leave the flag out, or unset TF_CONFIG."
        )
    worker_count = cluster_spec.size if cluster_spec else config.workers
    for flag, count in (("workers", worker_count), ("devices", config.devices)):
        if count > 1 and config.jit_compile == "loop":
            raise UserError(
                f"jit_compile=loop does not work with {flag}={count}, since XLA cannot hold the "
                "exchange of gradients; use auto or gradient."
            )
    return (
        None
        if worker_count == 1
        else cluster_spec or ClusterSpec(find_free_addresses(worker_count), 0, launched=True)
    )


def get_thread_count(config: PPOConfig) -> int:
    """Returns `config.threads`, or by default an equal share of the cores per local worker."""
    if config.threads or config.workers == 1 or read_tf_config():
        return config.threads
    return max(1, process.get_core_count() // config.workers)


def find_free_addresses(count: int) -> tuple[str, ...]:
    """Returns `count` loopback addresses with unused ports."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for bound_socket in sockets:
            bound_socket.bind(("127.0.0.1", 0))
        return tuple(f"127.0.0.1:{bound_socket.getsockname()[1]}" for bound_socket in sockets)


def read_tf_config() -> ClusterSpec | None:
    """Parses TF_CONFIG; None if it has no cluster. A `chief` job, if any, has rank 0."""
    text = os.environ.get("TF_CONFIG", "").strip() or "{}"
    try:
        tf_config = json.loads(text)
        return (
            _parse_tf_config(tf_config["cluster"], tf_config["task"])
            if tf_config.get("cluster")
            else None
        )
    except UserError:
        raise
    except ValueError, LookupError, TypeError, AttributeError:
        raise UserError(f"Cannot read TF_CONFIG={text[:200]!r}; its form is {_EXAMPLE}.") from None


def _parse_tf_config(cluster: dict[str, Any], task: dict[str, Any]) -> ClusterSpec:
    """Validates TF_CONFIG's `cluster` and `task`, and returns the spec with any chief at rank 0."""
    job, index = task["type"], int(task["index"])
    for name in (*cluster, job):
        if name not in _JOBS:
            raise UserError(f"TF_CONFIG has the job {name!r}; use only chief and worker.")
    chiefs, workers = (cluster.get(name, []) for name in _JOBS)
    addresses = tuple(chiefs + workers)
    if len(chiefs) > 1:
        raise UserError(f"TF_CONFIG has {len(chiefs)} chiefs; list all but one as workers.")
    for address in addresses:
        match = re.fullmatch(r"[^/\s]+:(\d{1,5})", address)
        if not match or not 0 < int(match[1]) < 2**16:
            raise UserError(f"TF_CONFIG has the address {address!r}; write it as host:port.")
        if addresses.count(address) > 1:
            raise UserError(f"TF_CONFIG lists {address} twice; give each worker its own port.")
    if not 0 <= index < (count := len(cluster.get(job, []))):
        raise UserError(f"TF_CONFIG makes this {job} {index}, but lists {count}; count from 0.")
    return ClusterSpec(addresses, index + (len(chiefs) if job == "worker" else 0))
