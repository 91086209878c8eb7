"""Runs one of two workers with two logical devices each, and prints its results as JSON."""

import json
import os
import signal
import socket

import numpy as np
import tensorflow as tf

from tests.agents.ppo import fakes
from tests.training.distributed import processes
from tfa_ppo.errors import TrainingError
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.distributed import cluster_spec, devices
from tfa_ppo.training.distributed.cluster import CONNECTION_ERRORS, Cluster
from tfa_ppo.training.distributed.replicas import DistributedReplicas

SHARDS = (slice(0, 3), slice(3, 5))
FULL_BATCH_SETTINGS = {
    "num_epochs": 3,
    "normalize_rewards": True,
    "normalize_observations": True,
    "entropy_regularization": 0.1,
    "gradient_clipping": 0.5,
}


def make_batch(rows=slice(None), nan=False):
    """Returns `rows` of five sequences; the last two have few steps with nonzero weight."""
    experience, final_time_step = fakes.make_random_rollout(np.random.default_rng(0), 5, 9)
    weights = np.ones((5, 9), np.float32)
    weights[3:, 3:] = 0
    if nan:
        experience.reward[3, :] = np.nan
    return tf.nest.map_structure(lambda leaf: leaf[rows], (experience, weights, final_time_step))


def run_update(agent, experience, weights, final_time_step):
    result = {}
    try:
        agent.train(experience, weights, final_time_step=final_time_step)
        result["statistics"] = agent.statistics()
    except TrainingError as error:
        result["error"] = str(error)
    state = agent.get_state()
    normalizer_values = [value for name, value in state["training"].items() if "normalizer" in name]
    leaves = tf.nest.flatten([state["policy"], normalizer_values])
    return {**result, "values": np.concatenate([np.ravel(leaf) for leaf in leaves]).tolist()}


def probe_port(host, port):
    """A gRPC server sends its HTTP/2 settings as soon as it accepts a connection."""
    timeout = 60 if host.startswith(processes.CLUSTER_SUBNET) else 0.5
    try:
        with socket.create_connection((host, port), timeout) as connection:
            return "served" if connection.recv(1) else "closed"
    except ConnectionRefusedError:
        return "refused"
    except TimeoutError:
        return "timeout"


def main():
    spec = cluster_spec.resolve_cluster_spec(PPOConfig())
    devices.ensure_devices(2)
    cluster = Cluster(spec, timeout=120)
    cluster.join(300)
    local_shard, results = SHARDS[spec.rank], {}

    agent = fakes.make_agent(_replicas=DistributedReplicas(cluster), **FULL_BATCH_SETTINGS)
    results["workers"] = run_update(agent, *make_batch(local_shard))
    results["nan data"] = run_update(agent, *make_batch(local_shard, nan=True))
    if spec.rank:  # Finite data, but this worker's loss overflows.
        agent._value_net.bias.assign(1e30)
    results["nan loss"] = run_update(agent, *make_batch(local_shard))

    cluster_replicas = DistributedReplicas(cluster, devices=2)
    agent = fakes.make_agent(
        _replicas=cluster_replicas, num_epochs=50, minibatch_size=5, target_kl=0.0001
    )
    results["kl stop"] = run_update(agent, *make_batch(local_shard))

    if spec.rank:
        local_replicas = DistributedReplicas(devices=2)
        for boundary in ("gradient", "off"):
            agent = fakes.make_agent(
                _replicas=local_replicas, jit_compile=boundary, **FULL_BATCH_SETTINGS
            )
            results[f"devices, {boundary}"] = run_update(agent, *make_batch())
        mirrors = local_replicas._devices._mirrors.values()
        results["mirrored on"] = sorted({v.device[-5:] for m in mirrors for v in m.values})
    else:
        results["joined"] = run_update(fakes.make_agent(**FULL_BATCH_SETTINGS), *make_batch())

    sent = {"text": "x" * 3, "array": np.arange(5)} if spec.rank else None
    chief_payload, received = cluster.exchange(sent)
    results["exchange"] = [chief_payload, received["text"], received["array"].tolist()]
    if spec.addresses[0].startswith(processes.CLUSTER_SUBNET):
        peer_host = 2 - spec.rank
        results["peer responses"] = {
            subnet: probe_port(f"{subnet}.{peer_host}", spec.port)
            for subnets in processes.LINKS.values()
            for subnet in subnets
        }

    if spec.rank:
        print(json.dumps(results), flush=True)
        cluster.sum([os.getpid()])
        signal.pause()
    # Simulates a power failure: the other worker stops responding with its sockets open. The
    # chief sends SIGSTOP, because only the chief knows when it has received the last sum.
    os.kill(int(cluster.sum([0])[0]), signal.SIGSTOP)
    cluster._timeout = 2
    try:
        cluster.sum([0])
    except CONNECTION_ERRORS:
        results["silence"] = cluster.describe_peer_failure()
    print(json.dumps(results), flush=True)


if __name__ == "__main__":
    main()
