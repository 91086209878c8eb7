"""Starts test workers, in separate network namespaces where the system supports them."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tfa_ppo.training.distributed import cluster_spec

ROOT = Path(__file__).parents[3]
TIMEOUT_SECONDS = 400  # Only a deadlock reaches this timeout.

# Subnets that are reserved for documentation. The cluster's addresses are in the first.
CLUSTER_SUBNET, SAME_LINK_SUBNET, OTHER_LINK_SUBNET = "192.0.2", "198.51.100", "203.0.113"
LINKS = {"private": [CLUSTER_SUBNET, SAME_LINK_SUBNET], "public": [OTHER_LINK_SUBNET]}


@functools.cache
def can_isolate():
    command = ["unshare", "-rn", "ip", "link", "set", "lo", "up"]
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return has_tools and subprocess.run(command, capture_output=True).returncode == 0


@contextlib.contextmanager
def launcher(cwd=ROOT, host_count=1):
    """Yields `start(*python_arguments, host=0, **environment)`, and kills its processes on exit.

    A variable given as None is unset. Each host is a network namespace. One host has only loopback.
    Two are joined by the links of `LINKS`, on which host n has the address `SUBNET.{n + 1}`.
    """
    started, prefixes = [], []

    def start(*arguments, host=0, **environment):
        prefix = prefixes[host] if prefixes else []
        started.append(
            subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                cwd=cwd,
                env={k: v for k, v in {**os.environ, **environment}.items() if v is not None},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    try:
        for _ in range(host_count if can_isolate() else 0):
            # The second network namespace belongs to the first one's user namespace.
            unshare = [*prefixes[0], "unshare", "-n"] if prefixes else ["unshare", "-rn"]
            namespace_command = [*unshare, "sh", "-c", "ip link set lo up; echo; exec cat"]
            started.append(
                subprocess.Popen(namespace_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            started[-1].stdout.readline()
            target = f"--target={started[-1].pid}"
            prefixes.append(["nsenter", target, "--user", "--net", "--preserve-credentials"])
        if len(prefixes) == 2:
            _connect_hosts(prefixes, second_host_pid=started[1].pid)
        yield start
    finally:
        for process in started:
            with process:
                process.kill()


def _connect_hosts(prefixes, second_host_pid):
    for host, prefix in enumerate(prefixes):
        commands = []
        for link, subnets in LINKS.items():
            if host == 0:
                commands.append(f"link add {link} type veth peer {link} netns {second_host_pid}")
            commands += [f"address add {subnet}.{host + 1}/24 dev {link}" for subnet in subnets]
            commands.append(f"link set {link} up")
        script = "\n".join(commands)
        subprocess.run([*prefix, "ip", "-batch", "-"], input=script, text=True, check=True)


def finish(process):
    """Returns the exit status and the output, after every child process has closed the pipe."""
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    return process.returncode, output


def tf_configs(addresses=None):
    """Returns TF_CONFIG values for a chief and one worker at `addresses` (default: loopback)."""
    chief, worker = addresses or cluster_spec.find_free_addresses(2)
    cluster = {"chief": [chief], "worker": [worker]}
    return [json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}}) for job in cluster]
