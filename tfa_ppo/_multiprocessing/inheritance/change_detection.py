"""Detects changes to a container, cheaply enough to run before each call to a worker."""

import collections
import operator
import sys
import time
import zlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from tfa_ppo._multiprocessing.inheritance.module_state import Path

_MAX_SMALL_BYTES, _MAX_SMALL_ITEM_COUNT = 2**16, 2**10
_INTERVAL_FACTOR = 100  # Comparing a large value before steps takes at most 1% of the time.
_MAX_FORCED_SECONDS = 0.02


class NamespaceWatch:
    """Watches the entries of `mapping`, which belongs to `value`: all, or only `names`."""

    is_delayed = False

    def __init__(
        self, value: object, mapping: Mapping[Any, object], names: Collection[str] | None = None
    ) -> None:
        self.value, self._mapping, self._names = value, mapping, names
        self._entries = self._copy_entries()

    def take_changes(self, is_step: bool) -> Sequence[Path]:
        """Returns the paths, relative to the container, that changed since the previous call."""
        old = self._entries
        new = self._mapping if self._names is None else self._copy_entries()
        if len(old) == len(new) and all(map(operator.is_, old.values(), new.values())):
            return ()
        self._entries = new = self._copy_entries()
        return [(name,) for name in old | new if old.get(name, old) is not new.get(name, new)]

    def _copy_entries(self) -> dict[Hashable, object]:
        if self._names is None:
            return dict(self._mapping)
        return {name: self._mapping[name] for name in self._names if name in self._mapping}


class ContentWatch:
    """Watches the bytes of an array, or the identity of a container's items.

    Attributes:
        is_delayed: Whether the latest comparison came after calls that skipped it.
    """

    def __init__(self, value: Any) -> None:
        self.value, self.is_delayed = value, False
        self._is_array = _is_array(value)
        self._has_skipped = False
        self._duration = self._due_time = 0.0
        self._content = self._read_content()

    def take_changes(self, is_step: bool) -> Sequence[Path]:
        """Returns `[()]` if the content has changed since the previous comparison, else `()`.

        A large value is compared only at intervals. Unless `is_step`, a fast comparison always
        runs.
        """
        start_time = time.perf_counter()
        is_forced = self._is_small() or (not is_step and self._duration < _MAX_FORCED_SECONDS)
        if not is_forced and start_time < self._due_time:
            self._has_skipped = True
            return ()
        self.is_delayed, self._has_skipped = self._has_skipped, False
        old, self._content = self._content, self._read_content()
        is_same = old == self._content if self._is_array else has_same_items(old, self._content)
        self._duration = time.perf_counter() - start_time
        self._due_time = start_time + _INTERVAL_FACTOR * self._duration
        return () if is_same else [()]

    def _is_small(self) -> bool:
        if self._is_array:
            return bool(self.value.nbytes <= _MAX_SMALL_BYTES)
        return len(self.value) <= _MAX_SMALL_ITEM_COUNT

    def _read_content(self) -> Any:
        """Returns a container's items as a tuple, or an array's bytes, or their CRC if large."""
        value = self.value
        if not self._is_array:
            return (*value, *value.values()) if isinstance(value, dict) else tuple(value)
        if self._is_small() or value.dtype.hasobject:
            return value.tobytes()
        return zlib.crc32(value.ravel("K").view("uint8"))


def is_mutable_container(value: Any) -> bool:
    """Whether `value` is a writable array, or a dict, list, set or deque."""
    if _is_array(value):
        return bool(value.flags.writeable)
    return issubclass(type(value), dict | list | set | collections.deque)


def copy_content(source: Any, target: Any) -> bool:
    """Modifies `target` in place to equal `source`. Returns False if that is not possible."""
    if type(source) is not type(target) or not is_mutable_container(target):
        return False
    if _is_array(target):
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            return False
        target[...] = source
    else:
        target.clear()
        (target.update if isinstance(target, dict | set) else target.extend)(source)
    return True


def has_same_items(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether `first` and `second` hold identical objects (`is`) in the same order."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
