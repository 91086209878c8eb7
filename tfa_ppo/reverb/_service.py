"""The registry of this process's running servers. Addresses are parsed, never resolved."""

import os
import random
import threading

from tfa_ppo._core import messages
from tfa_ppo.errors import UserError
from tfa_ppo.reverb import _storage, _waiting
from tfa_ppo.reverb._table_state import TableState
from tfa_ppo.reverb.errors import ReverbError
from tfa_ppo.reverb.platform.checkpointers_lib import CheckpointerBase

_LOCAL_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_EPHEMERAL_PORTS = range(49152, 65536)
_SINGLE_PROCESS_HINT = (
    "tfa_ppo.reverb works inside one process and opens no socket; to train on several processes "
    "or machines, see docs/distributed.md"
)

_running_services: dict[int, "Service"] = {}
_registry_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A forked child would otherwise write to its private copy of the tables, which is never read.
    os.register_at_fork(after_in_child=_running_services.clear)


class Service:
    """The state that a `Server` shares with its clients. The constructor registers it.

    Args:
        tables: The tables by name.
        port: The registry key, or None or 0 to choose an unused one.
        checkpointer: Restores the tables at construction, and saves them on request.
    """

    def __init__(
        self, tables: dict[str, TableState], port: int | None, checkpointer: CheckpointerBase
    ) -> None:
        self.tables, self.checkpointer, self.stores = tables, checkpointer, _storage.StoreRegistry()
        with _registry_lock:
            if port in _running_services:
                raise UserError(f"port={port} is taken by another reverb.Server; stop that first")
            # Independent of the global seed, so that another process does not get the same address.
            while not port or port in _running_services:
                port = random.SystemRandom().choice(_EPHEMERAL_PORTS)
            checkpointer.restore(tables, self.stores)
            self.port, _running_services[port] = port, self

    @property
    def is_running(self) -> bool:
        return _running_services.get(self.port) is self

    def stop(self) -> None:
        """Unregisters the server, and wakes the blocked calls so that they raise."""
        if self.is_running:
            _running_services.pop(self.port, None)
            _waiting.wake_all()

    def wait_until_stopped(self) -> None:
        reason = f"only another thread can use or stop this server. {_SINGLE_PROCESS_HINT}"
        _waiting.Waiter(lambda: reason, None).wait_until(lambda: not self.is_running)

    def require_running(self) -> None:
        if not self.is_running:
            raise _create_stopped_error(self.port)

    def get_table(self, name: str) -> TableState:
        """Returns the table `name`. Raises if the server has stopped or has no such table."""
        self.require_running()
        if name not in self.tables:
            hint = messages.format_suggestion(str(name), self.tables)
            raise UserError(f"There is no table {name!r} among {list(self.tables)}.{hint}")
        return self.tables[name]


def parse_port(address: str) -> int:
    """Returns the port of `address`. Raises unless a server of this process is running there."""
    host, _, port = str(address).rpartition(":")
    if (
        host.lower() not in _LOCAL_HOSTS
        or not port.isdecimal()
        or int(port) not in _running_services
    ):
        raise UserError(
            f"{address!r} is not the localhost:{{port}} of a running reverb.Server of this "
            f"process. {_SINGLE_PROCESS_HINT}"
        )
    return int(port)


def get_service(port: int) -> Service:
    """Returns the service at `port`, a result of `parse_port`. Raises if it has stopped."""
    if service := _running_services.get(port):
        return service
    raise _create_stopped_error(port)


def _create_stopped_error(port: int) -> ReverbError:
    return ReverbError(
        f"The reverb.Server at localhost:{port} was stopped, is no longer referred to by any "
        "variable, or belongs to a parent process"
    )
