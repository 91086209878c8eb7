"""Restricts a worker's unauthenticated port to the worker's own address.

TensorFlow's server binds the wildcard address whatever address it is given, and has no setting
for that. But on Linux, macOS and Windows, a connection goes to the listener with the most specific
address. So before the server starts, a placeholder that never accepts a connection takes the port
on each of the machine's other addresses.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import psutil

from tfa_ppo.errors import UserError
from tfa_ppo.training.distributed.cluster_spec import ClusterSpec

type IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_IS_LINUX = sys.platform == "linux"
_RESOLVE_INTERVAL_SECONDS = 0.5


class _LocalAddress(NamedTuple):
    interface: str
    family: socket.AddressFamily
    host: str  # With its zone, if it is link-local.

    @property
    def ip(self) -> IPAddress:
        return _parse_ip(self.host)


def bypass_proxy(addresses: Iterable[str]) -> None:
    """Keeps gRPC from sending the traffic for `addresses`, even loopback, to the `http_proxy`."""
    excluded_hosts = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
    hosts = [excluded_hosts, *map(_get_host, addresses)]
    os.environ["no_grpc_proxy"] = ",".join(filter(None, hosts))  # noqa: SIM112


@contextlib.contextmanager
def restrict_port(cluster_spec: ClusterSpec, timeout: float) -> Iterator[None]:
    """Restricts the server that the `with` body starts to this worker's address and to loopback.

    Args:
        cluster_spec: The cluster's addresses, and this worker's rank.
        timeout: Seconds to wait for the workers' host names to resolve.
    """
    local_addresses = _list_local_addresses()
    allowed_ips, peer_route_ips = _find_allowed_ips(cluster_spec, local_addresses, timeout)
    blocked_addresses = {  # By host, since two interfaces may have the same address.
        address.host: address
        for address in local_addresses
        if address.ip not in allowed_ips and not address.ip.is_loopback
    }
    with contextlib.ExitStack() as stack:
        placeholders = _open_placeholders(cluster_spec, blocked_addresses.values(), stack)
        yield
        # Binding to the interface also covers addresses that the machine gets later.
        used_ips = allowed_ips | peer_route_ips
        interfaces = {address.interface for address in local_addresses if address.ip in used_ips}
        is_bound = len(interfaces) == 1 and _bind_to_interface(
            cluster_spec.port, next(iter(interfaces)), placeholders.values()
        )
        for address, placeholder in placeholders.items():
            if not is_bound or address.interface in interfaces:
                placeholder.detach()  # It stays open until the process exits, as the server does.


def _list_local_addresses() -> list[_LocalAddress]:
    return [
        # Linux reports an interface's further addresses under labels such as "eth0:1".
        _LocalAddress(label.partition(":")[0], address.family, address.address)
        for label, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family in (socket.AF_INET, socket.AF_INET6)
    ]


def _find_allowed_ips(
    cluster_spec: ClusterSpec, local_addresses: list[_LocalAddress], timeout: float
) -> tuple[set[IPAddress], set[IPAddress]]:
    """Returns the local IPs to listen on, and those from which this machine reaches its peers.

    A worker's address may be none of its machine's, behind NAT. Or its host name may resolve to
    loopback on that machine alone, as on Debian. It then listens where it reaches its peers from.
    """
    local_ips = {
        local_address.ip for local_address in local_addresses if not local_address.ip.is_loopback
    }
    deadline = time.monotonic() + timeout
    while True:
        ips_by_rank = [_resolve_host(address) for address in cluster_spec.addresses]
        worker_ips = ips_by_rank.pop(cluster_spec.rank) & local_ips
        route_ips = {source for ips in ips_by_rank for source in _find_route_sources(ips)}
        if worker_ips or route_ips:
            return worker_ips or route_ips, route_ips
        if time.monotonic() > deadline:
            raise UserError(
                f"No address in TF_CONFIG ({', '.join(cluster_spec.addresses)}) is this machine's "
                f"or has a route from it after {timeout:g} s. Check them, or raise "
                "--worker_timeout."
            )
        time.sleep(_RESOLVE_INTERVAL_SECONDS)


def _get_host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _resolve_host(address: str) -> set[IPAddress]:
    """Returns the IPs of `host:port`; none if the name does not exist yet, as for a new pod."""
    try:
        return {_parse_ip(str(info[4][0])) for info in socket.getaddrinfo(_get_host(address), None)}
    except socket.gaierror:
        return set()


def _find_route_sources(destinations: set[IPAddress]) -> Iterator[IPAddress]:
    """Yields the local IP of the route to each destination. A UDP `connect` sends nothing."""
    for destination in destinations:
        family = socket.AF_INET if destination.version == 4 else socket.AF_INET6
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(destination), 1))
            yield _parse_ip(probe.getsockname()[0])


def _parse_ip(host: str) -> IPAddress:
    return ipaddress.ip_address(host.partition("%")[0])


def _open_placeholders(
    cluster_spec: ClusterSpec, addresses: Iterable[_LocalAddress], stack: contextlib.ExitStack
) -> dict[_LocalAddress, socket.socket]:
    """Listens on the worker's port at each of `addresses`, until `stack` closes."""
    placeholders = {}
    try:
        if _IS_LINUX:
            # Linux lets a wildcard share a port only if all its listeners ask for that. A second
            # worker could then share it too, so check first that it is free.
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(("", cluster_spec.port))
            os.environ["TF_GRPC_REUSE_PORT"] = "true"
        for address in addresses:
            if placeholder := _open_placeholder(address, cluster_spec.port):
                placeholders[address] = stack.enter_context(placeholder)
    except OSError as error:
        raise UserError(
            f"Cannot start {cluster_spec.name(cluster_spec.rank)}: "
            f"{os.strerror(error.errno or 0)}. Check that its port is free."
        ) from None
    return placeholders


def _open_placeholder(address: _LocalAddress, port: int) -> socket.socket | None:
    """Returns a socket that listens on `port` at `address`; None if `address` is unavailable."""
    socket_address = socket.getaddrinfo(address.host, port, address.family)[0][4]
    try:
        return socket.create_server(
            socket_address, family=address.family, backlog=0, reuse_port=_IS_LINUX
        )
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            return None
        raise


def _bind_to_interface(port: int, interface: str, placeholders: Iterable[socket.socket]) -> bool:
    """Binds the server to `interface`. That needs Linux, and before 5.7 also `CAP_NET_RAW`."""
    if not _IS_LINUX:
        return False
    placeholder_descriptors = {placeholder.fileno() for placeholder in placeholders}
    descriptors = [
        connection.fd
        for connection in psutil.Process().net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
        and connection.laddr[1:] == (port,)
        and connection.fd not in placeholder_descriptors
    ]
    for descriptor in descriptors:
        # Without SOCK_NONBLOCK, a default timeout would change the mode of gRPC's descriptor.
        socket_type = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        with socket.fromfd(descriptor, socket.AF_INET6, socket_type) as listener:
            try:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
            except PermissionError:
                return False
    return bool(descriptors)
