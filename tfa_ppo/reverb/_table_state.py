"""The state of a table: its items, its selectors' states and its rate limiter's counters.

Ctrl-C may interrupt any method. Python runs signal handlers only at calls and loop iterations, so
`items` and the counters that the rate limiter reads change together in one assignment. The selector
states and the episode counts are derived state, which `repair` rebuilds after an interrupted
change.
"""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core import memory_limit
from tfa_ppo._core.interrupts import InterruptSafeLock
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.reverb import _waiting, rate_limiters, reverb_types
from tfa_ppo.reverb._storage import Item, Signature
from tfa_ppo.reverb.item_selectors import Selector

# The lock timeout of a sample, in seconds. The lock's holder may be collecting garbage, and so
# waiting for the iterator of this same sample to stop.
_LOCK_TIMEOUT = 0.5
# An `Item`, and its entries in the table and in two selector states.
_ITEM_OVERHEAD_BYTES = 400


class TableSettings(NamedTuple):
    """The validated constructor arguments of a `Table`."""

    name: str
    sampler: Selector
    remover: Selector
    max_size: int
    rate_limiter: rate_limiters.RateLimiter
    max_times_sampled: int
    signature: SpecNest | None
    seed: int | None


@dataclasses.dataclass
class TableCounters:
    """A table's counters since its last reset. The field names are checkpoint keys."""

    inserts: int = 0
    samples: int = 0
    unique_samples: int = 0
    deleted_episodes: int = 0


class TableState:
    """The mutable state of a table. No method blocks on the rate limiter.

    Attributes:
        items: The items by key, oldest first.
        lock: Hold it to make several calls atomic.
        step_spec: The specs of one step, if a `ReverbReplayBuffer` reads this table.
    """

    def __init__(self, settings: TableSettings) -> None:
        self.settings, self.lock = settings, InterruptSafeLock()
        owner = f"the signature of table {settings.name!r}"
        self.signature = Signature(settings.signature, owner) if settings.signature else None
        seed = tf.compat.v1.random.get_seed(None) if settings.seed is None else (settings.seed,)
        self.random = np.random.default_rng(None if None in seed else seed)
        # A random first key makes it unlikely that a key of one table is valid in another.
        self.next_key = int(self.random.integers(2**62))
        self.step_spec: SpecNest | None = None
        self.items: dict[int, Item] = {}
        self.counts = TableCounters()
        self._item_count_by_episode: dict[int, int] = {}
        self._pending_items: collections.deque[Item] = collections.deque()
        self._needs_repair = self._has_warned_of_memory = False
        self._next_memory_check_size = 0
        self._rebuild_derived_state((), ())
        # Items may overlap in all but one step, and a leaf's first dimension may be time.
        specs = self.signature.layout.leaves if self.signature else []
        step_specs = [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in specs]
        self._check_memory(0, memory_limit.get_spec_bytes(step_specs))

    def reset(self) -> None:
        """Deletes all items and resets the counters. Pending inserts then proceed."""
        self.replace_items([], [], [], TableCounters())

    def replace_items(
        self,
        items: list[Item],
        sampler_order: list[Item],
        remover_order: list[Item],
        counts: TableCounters,
    ) -> None:
        """Replaces the items and the counters, bypassing the rate limiter.

        Args:
            items: The new items, oldest first, with their keys assigned.
            sampler_order: The order in which to add the items to the sampler's state.
            remover_order: The order in which to add the items to the remover's state.
            counts: The new counters.
        """
        items_by_key = {item.key: item for item in items if item.key is not None}

        def replace() -> None:
            self.items, self.counts, self._item_count_by_episode = items_by_key, counts, {}
            self._rebuild_derived_state(sampler_order, remover_order)
            self._insert_pending_items()

        with self.lock:
            self._apply_change(replace)

    def get_selector_orders(self) -> tuple[list[Item], list[Item]]:
        """Returns `sampler_order` and `remover_order` for `replace_items`. Hold the lock."""
        return self._sampler.list_items(), self._remover.list_items()

    def repair(self) -> None:
        """Completes a change that an exception interrupted, if there was one."""
        if self._needs_repair:
            with self.lock:
                self._apply_change(self._insert_pending_items)

    def validate_priority(self, priority: float) -> float:
        """Returns `priority` as a float. Raises `UserError` if either selector rejects it."""
        priority = float(priority)
        self.settings.sampler.check_priority(priority)
        self.settings.remover.check_priority(priority)
        return priority

    def can_insert(self, insert_count: int) -> bool:
        """Returns whether the rate limiter allows `insert_count` more inserts."""
        limiter, counts = self.settings.rate_limiter, self.counts
        sample_deficit = (
            counts.inserts + insert_count
        ) * limiter.samples_per_insert - counts.samples
        return (
            len(self.items) + insert_count <= limiter.min_size_to_sample
            or sample_deficit <= limiter.max_diff
        )

    def get_allowed_sample_count(self) -> float:
        """Returns how many samples the rate limiter allows. It may be fractional or negative."""
        limiter, counts = self.settings.rate_limiter, self.counts
        if len(self.items) < limiter.min_size_to_sample:
            return 0
        return counts.inserts * limiter.samples_per_insert - counts.samples - limiter.min_diff

    def insert(self, item: Item) -> None:
        """Inserts `item`, or queues it until the rate limiter allows the insert."""
        with self.lock:
            if (size := len(self.items) + len(self._pending_items)) >= self._next_memory_check_size:
                self._check_memory(size, item.steps[0].store.get_row_bytes())
                self._next_memory_check_size = 2 * size + 1
            self._apply_change(self._insert_pending_items, item)

    def sample(self, max_count: int) -> tuple[list[Item], list[tuple]] | None:
        """Samples up to `max_count` items without blocking on the rate limiter.

        Returns:
            The items and the values of each one's `SampleInfo`, or None if the rate limiter allows
            no sample or the lock timed out.
        """
        try:  # Includes `acquire`, since a signal handler may raise just after it has succeeded.
            if not self.lock.acquire(timeout=_LOCK_TIMEOUT):
                return None
            return self._apply_change(self._sample_items, max_count)
        finally:
            try:  # noqa: SIM105 - `contextlib.suppress` could be interrupted before the release.
                self.lock.release()
            except RuntimeError:  # It was not acquired.
                pass

    def mutate_priorities(
        self, updates: Iterable[tuple[int, float]], deletes: Iterable[int] = ()
    ) -> None:
        """Applies `(key, priority)` updates and deletes keys, ignoring those of removed items."""
        updates = [(int(key), self.validate_priority(priority)) for key, priority in updates]
        deletes = [int(key) for key in deletes]

        def update_items() -> None:
            for key in deletes:
                if key in self.items:
                    self._remove_item(self.items[key])
            updated = []
            for key, priority in updates:
                if item := self.items.get(key):
                    item.priority = priority
                    updated.append(item)
            self._sampler.update(updated)
            self._remover.update(updated)
            self._insert_pending_items()

        with self.lock:
            self._apply_change(update_items)

    def get_info(self) -> reverb_types.TableInfo:
        """Returns the table's settings and counters."""
        settings, stats = self.settings, reverb_types.RateLimiterCallStats
        with self.lock:
            self.repair()
            return reverb_types.TableInfo(
                name=settings.name,
                sampler_options=settings.sampler,
                remover_options=settings.remover,
                max_size=settings.max_size,
                max_times_sampled=settings.max_times_sampled,
                rate_limiter_info=reverb_types.RateLimiterInfo(
                    **dataclasses.asdict(settings.rate_limiter),
                    insert_stats=stats(self.counts.inserts),
                    sample_stats=stats(self.counts.samples),
                ),
                signature=settings.signature,
                current_size=len(self.items),
                num_episodes=len(self._item_count_by_episode),
                num_deleted_episodes=self.counts.deleted_episodes,
                num_unique_samples=self.counts.unique_samples,
            )

    def describe_blocked_sample(self) -> str:
        """Returns the reason why a sample is blocked, for error messages."""
        return f"a sample needs more items to be inserted first; {self._describe_state()}"

    def describe_blocked_insert(self) -> str:
        """Returns the reason why an insert is blocked, for error messages."""
        return f"an insert needs more samples to be taken first; {self._describe_state()}"

    def _describe_state(self) -> str:
        return (
            f"table {self.settings.name!r} holds {len(self.items)} items after "
            f"{self.counts.inserts} inserts and {self.counts.samples} samples, "
            f"under {self.settings.rate_limiter}"
        )

    def _check_memory(self, size: int, step_bytes: int) -> None:
        """Raises a `UserError` if the table cannot double its `size`, or cannot become sampleable.

        A `max_size` that exceeds the memory only warns, since many tables are never filled.
        """
        settings, item_bytes = self.settings, step_bytes + _ITEM_OVERHEAD_BYTES
        min_size = settings.rate_limiter.min_size_to_sample
        item_count = min(max(2 * size, min_size), max(settings.max_size, size))
        memory_limit.check_memory(
            item_count * item_bytes,
            f"Table {settings.name!r} with {item_count:,} items",
            f"lower min_size_to_sample={min_size}"
            if min_size > 2 * size
            else f"lower max_size={settings.max_size}",
            allocated_bytes=size * item_bytes,
        )
        if settings.max_times_sampled > 0 or self._has_warned_of_memory:
            return
        full_bytes, limit_bytes = settings.max_size * item_bytes, memory_limit.get_memory_limit()
        if full_bytes > limit_bytes:
            self._has_warned_of_memory = True
            warnings.warn(
                f"Table {settings.name!r} needs at least {memory_limit.format_bytes(full_bytes)} "
                f"of memory at max_size={settings.max_size}, but this machine has "
                f"{memory_limit.format_bytes(limit_bytes)}. Inserts will raise before it is full.",
                stacklevel=2,
            )

    def _apply_change[Result](self, change: Callable[..., Result], *arguments: object) -> Result:
        """Calls `change`, first completing any interrupted change. The caller holds the lock."""
        try:
            if self._needs_repair:
                self._complete_interrupted_change()
                self._needs_repair = False
            return change(*arguments)
        except BaseException:
            self._needs_repair = True  # Deferred, since a repair takes time linear in the size.
            raise

    def _complete_interrupted_change(self) -> None:
        """Rebuilds the derived state, and finishes any removal or insert that was in progress."""
        episode_count = len(self._item_count_by_episode)
        self._rebuild_derived_state(*self.get_selector_orders())
        self.counts.deleted_episodes += max(0, episode_count - len(self._item_count_by_episode))
        for item in list(self.items.values()):
            if 0 < self.settings.max_times_sampled <= item.times_sampled:
                self._remove_item(item)
        if self._pending_items and self._pending_items[0].key is not None:
            self._pending_items.popleft()
        self._remove_excess_item()
        self._insert_pending_items()
        _waiting.wake_all()

    def _rebuild_derived_state(
        self, sampler_order: Iterable[Item], remover_order: Iterable[Item]
    ) -> None:
        """Builds the selector states from `items`. An order may omit items or list removed ones."""
        sampler = self.settings.sampler.create_state(self.random)
        remover = self.settings.remover.create_state(self.random)
        for selector_state, order in ((sampler, sampler_order), (remover, remover_order)):
            for item in dict.fromkeys([*order, *self.items.values()]):
                if item.key in self.items:
                    selector_state.add(item)
        self._sampler, self._remover = sampler, remover
        self._item_count_by_episode = dict(
            collections.Counter(item.episode for item in self.items.values())
        )

    def _sample_items(self, max_count: int) -> tuple[list[Item], list[tuple]] | None:
        """Samples as `sample` does, under the caller's lock.

        Removes the items that reach `max_times_sampled`, and inserts the queued ones it unblocks.
        """
        sampled: list[Item] = []
        infos: list[tuple] = []
        max_times_sampled, counts = self.settings.max_times_sampled, self.counts
        while (count := int(min(max_count - len(sampled), self.get_allowed_sample_count()))) > 0:
            # A sample that may remove its item changes the probabilities of the next.
            items, probabilities = self._sampler.select_items(1 if max_times_sampled > 0 else count)
            size = len(self.items)
            for item, probability in zip(items, probabilities, strict=True):
                times_sampled = item.times_sampled + 1
                item.times_sampled, counts.samples = times_sampled, counts.samples + 1
                counts.unique_samples += times_sampled == 1
                infos.append((item.key, probability, size, item.priority, times_sampled))
                if 0 < max_times_sampled <= times_sampled:
                    self._remove_item(item)
            sampled += items
            self._insert_pending_items()
        return (sampled, infos) if sampled else None

    def _insert_pending_items(self, new_item: Item | None = None) -> None:
        """Queues `new_item`, and inserts as many queued items as the rate limiter allows."""
        if new_item is not None:
            self._pending_items.append(new_item)
        while self._pending_items and self.can_insert(1):
            item, key, counts = self._pending_items[0], self.next_key, self.counts
            self.next_key += 1
            self.items[key], item.key, counts.inserts = item, key, counts.inserts + 1
            self._pending_items.popleft()
            self._item_count_by_episode[item.episode] = (
                self._item_count_by_episode.get(item.episode, 0) + 1
            )
            self._sampler.add(item)
            self._remover.add(item)
            self._remove_excess_item()
            _waiting.wake_all()

    def _remove_excess_item(self) -> None:
        """Evicts the item that the remover selects, if the table exceeds `max_size`."""
        if len(self.items) > self.settings.max_size:
            (item,), _ = self._remover.select_items(1)
            self._remove_item(item)

    def _remove_item(self, item: Item) -> None:
        """Removes `item` from the table and both selectors, and updates the episode counts."""
        assert item.key is not None
        del self.items[item.key]
        self._sampler.remove(item)
        self._remover.remove(item)
        self._item_count_by_episode[item.episode] -= 1
        if not self._item_count_by_episode[item.episode]:
            del self._item_count_by_episode[item.episode]
            self.counts.deleted_episodes += 1
