"""Tests which addresses a worker serves. `test_update.py` checks the real server."""

import ipaddress
import socket

import pytest

from tfa_ppo.errors import UserError
from tfa_ppo.training.distributed import network
from tfa_ppo.training.distributed.cluster_spec import ClusterSpec

LOOPBACK, PRIVATE, PUBLIC = "127.0.0.1", "192.0.2.1", "203.0.113.1"
LOCAL_ADDRESSES = [
    network._LocalAddress(interface, socket.AF_INET, host)
    for interface, host in {"lo": LOOPBACK, "private": PRIVATE, "public": PUBLIC}.items()
]
DNS = {"own": PUBLIC, "debian": "127.0.1.1", "nat": "198.51.100.1", "peer": "192.0.2.2"}


@pytest.fixture
def find_allowed_ips(monkeypatch):
    """Runs on a mock machine whose route to every other host is from `PRIVATE`."""

    def resolve_host(address):
        ip = (DNS | {"localhost": LOOPBACK}).get(address.partition(":")[0])
        return {ipaddress.ip_address(ip)} if ip else set()

    def find_route_sources(ips):
        return [ipaddress.ip_address(LOOPBACK if ip.is_loopback else PRIVATE) for ip in ips]

    def find_allowed_ips(*hosts):
        spec = ClusterSpec(tuple(f"{host}:{port}" for port, host in enumerate(hosts)), rank=0)
        return set(map(str, network._find_allowed_ips(spec, LOCAL_ADDRESSES, timeout=0)[0]))

    monkeypatch.setattr(network, "_resolve_host", resolve_host)
    monkeypatch.setattr(network, "_find_route_sources", find_route_sources)
    return find_allowed_ips


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        (("own", "peer"), PUBLIC),
        (("own", "pending"), PUBLIC),
        (("debian", "peer"), PRIVATE),
        (("nat", "peer"), PRIVATE),
        (("localhost", "localhost"), LOOPBACK),
    ],
)
def test_worker_serves_own_address_or_else_route_to_peers(find_allowed_ips, hosts, expected):
    assert find_allowed_ips(*hosts) == {expected}


def test_unresolved_cluster_raises(find_allowed_ips):
    with pytest.raises(UserError, match=r"pending:0, pending:1.*worker_timeout"):
        find_allowed_ips("pending", "pending")


@pytest.mark.skipif(not network._IS_LINUX, reason="Elsewhere the server itself reports it.")
def test_port_in_use_raises_although_its_listener_allows_reuse():
    with socket.create_server((LOOPBACK, 0), reuse_port=True) as listener:
        spec = ClusterSpec((f"{LOOPBACK}:{listener.getsockname()[1]}", f"{LOOPBACK}:1"), rank=0)
        with pytest.raises(UserError, match="port is free"), network.restrict_port(spec, 0):
            pytest.fail("The server was started.")
