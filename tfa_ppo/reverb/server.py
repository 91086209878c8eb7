"""Tables, and the server that makes them reachable at `localhost:{port}` in this process."""

import collections
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tree

from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.reverb import _arguments, _service, client, rate_limiters, reverb_types
from tfa_ppo.reverb._table_state import TableSettings, TableState
from tfa_ppo.reverb.item_selectors import Fifo, Lifo, Selector
from tfa_ppo.reverb.platform import checkpointers_lib


class Table:
    """A collection of items in a `Server`, with rules for sampling and eviction.

    Args:
        name: The name by which clients refer to the table.
        sampler: Selects the item that a sample returns.
        remover: Selects the item to evict above `max_size`, which may be the new item.
        max_size: The maximum number of items. An item may span any number of steps.
        rate_limiter: Determines when inserts and samples block.
        max_times_sampled: An item is removed after this many samples. Below 1 there is no limit.
        extensions: Must be empty.
        signature: A nest of `tf.TensorSpec` that writers validate items against.
        seed: Seeds the random selectors. If None, the seed of `tf.random.set_seed` is used, if any.
    """

    def __init__(
        self,
        name: str,
        sampler: Selector,
        remover: Selector,
        max_size: int,
        rate_limiter: rate_limiters.RateLimiter,
        max_times_sampled: int = 0,
        extensions: Sequence[object] = (),
        signature: SpecNest | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        if not name or not isinstance(name, str):
            raise UserError(f"name must be a non-empty string, got {name!r}")
        for parameter_name, selector in (("sampler", sampler), ("remover", remover)):
            if not isinstance(selector, Selector):
                raise UserError(
                    f"{parameter_name} must be a selector such as Fifo(), got {selector!r}"
                )
        if not isinstance(rate_limiter, rate_limiters.RateLimiter):
            raise UserError(
                f"rate_limiter must be a RateLimiter such as MinSize(1), got {rate_limiter!r}"
            )
        if extensions:
            raise UserError(
                "extensions must be empty, since they are C++ plug-ins of dm-reverb; got "
                f"{extensions!r}"
            )
        for spec in tree.flatten(signature or ()):
            if not isinstance(spec, tf.TensorSpec):
                raise UserError(f"signature must be a nest of tf.TensorSpec, but holds {spec!r}")
        self._settings = TableSettings(
            name,
            sampler,
            remover,
            _arguments.require_at_least(1, "max_size", max_size),
            rate_limiter,
            _arguments.require_at_least(-1, "max_times_sampled", max_times_sampled),
            signature or None,
            seed,
        )
        self.internal_table = TableState(self._settings)

    @classmethod
    def queue(
        cls,
        name: str,
        max_size: int,
        extensions: Sequence[object] = (),
        signature: SpecNest | None = None,
    ) -> Table:
        """Returns a table that samples each item once, oldest first. Inserts block when full."""
        limiter = rate_limiters.Queue(max_size)
        return cls(name, Fifo(), Fifo(), max_size, limiter, 1, extensions, signature)

    @classmethod
    def stack(
        cls,
        name: str,
        max_size: int,
        extensions: Sequence[object] = (),
        signature: SpecNest | None = None,
    ) -> Table:
        """Returns a table that samples each item once, newest first. Inserts block when full."""
        limiter = rate_limiters.Stack(max_size)
        return cls(name, Lifo(), Lifo(), max_size, limiter, 1, extensions, signature)

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def info(self) -> reverb_types.TableInfo:
        return self.internal_table.get_info()

    def can_sample(self, num_samples: int) -> bool:
        """Returns whether the rate limiter allows `num_samples` samples without blocking."""
        self.internal_table.repair()
        return self.internal_table.get_allowed_sample_count() >= num_samples

    def can_insert(self, num_inserts: int) -> bool:
        """Returns whether the rate limiter allows `num_inserts` inserts without blocking."""
        self.internal_table.repair()
        return self.internal_table.can_insert(num_inserts)

    def replace(
        self,
        name: str | None = None,
        sampler: Selector | None = None,
        remover: Selector | None = None,
        max_size: int | None = None,
        rate_limiter: rate_limiters.RateLimiter | None = None,
        max_times_sampled: int | None = None,
        extensions: Sequence[object] | None = None,
        signature: SpecNest | None = None,
    ) -> Table:
        """Returns an empty table with the same settings, except for the arguments that are set."""
        overrides = (
            name,
            sampler,
            remover,
            max_size,
            rate_limiter,
            max_times_sampled,
            signature,
            None,
        )
        settings: dict[str, Any] = {
            key: current_value if new_value is None else new_value
            for (key, current_value), new_value in zip(
                self._settings._asdict().items(), overrides, strict=True
            )
        }
        return Table(**settings, extensions=extensions or ())

    def __repr__(self) -> str:
        return f"Table({self.info})"


class Server:
    """Serves tables to clients in this process, until it is stopped or garbage-collected.

    Args:
        tables: Tables with distinct names.
        port: The port in the server's address. Defaults to an unused one. No socket is opened.
        checkpointer: Determines where `Client.checkpoint` writes; by default, a private temporary
            directory. The tables are restored from its newest checkpoint.
    """

    def __init__(
        self,
        tables: Sequence[Table] | None = None,
        port: int | None = None,
        checkpointer: checkpointers_lib.CheckpointerBase | None = None,
    ) -> None:
        if not tables or not all(isinstance(table, Table) for table in tables):
            raise UserError(f"tables must be a list of at least one reverb.Table, got {tables!r}")
        ((name, count),) = collections.Counter(table.name for table in tables).most_common(1)
        if count > 1:
            raise UserError(f"{count} tables are named {name!r}; give each its own name")
        self._service = _service.Service(
            {table.name: table.internal_table for table in tables},
            None if port is None else _arguments.require_at_least(0, "port", port),
            checkpointer or checkpointers_lib.TempDirCheckpointer(),
        )
        # At exit, stopping would make every blocked daemon thread print an error.
        weakref.finalize(self, self._service.stop).atexit = False

    @property
    def port(self) -> int:
        return self._service.port

    def stop(self) -> None:
        """Releases the address. Blocked calls, and all later ones, raise."""
        self._service.stop()

    def wait(self) -> None:
        """Blocks until another thread stops the server."""
        self._service.wait_until_stopped()

    def localhost_client(self) -> client.Client:
        """Returns a new client of this server."""
        return client.Client(f"localhost:{self.port}")

    def __repr__(self) -> str:
        return f"Server(port={self.port}, tables={list(self._service.tables)})"
