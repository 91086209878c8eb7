"""Saves and restores the attributes of a user's environment, in serializable form.

Replay reproduces one episode, but not state from earlier episodes, such as a counter or a
curriculum level. `AttributeTracker` covers that state.

The objects that an environment holds after its first reset form the *baseline*. A new instance has
the same ones, so a snapshot refers to them by path and holds only the entries that differ. They are
restored in place, which preserves aliasing. Restoring imports nothing, and instantiates only
classes that the baseline has.
"""

import collections
import copy
import enum
import itertools
import math
import types
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfa_ppo._env_runtime import env_state, env_wrappers
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.state.attribute_access import (
    BUILTIN_PACKAGES,
    CONTAINERS,
    GENERATORS,
    ITEM_OWNERS,
    MUTABLE_CONTAINERS,
    SharedVariables,
    get_package,
    get_shared_variables,
    is_unreadable,
    is_user_class,
    read_entries,
    write_field,
)

# A scalar, or a tuple that starts with a tag. Checkpoints store these, and `==` compares them.
type Encoded = Any
# By object path, then by attribute name. The items of a container or array have the name "".
type Snapshot = dict[str, dict[str, object]]
type ShallowCopies = dict[str, dict[str, object]]

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_COPYABLE = frozenset(
    {*MUTABLE_CONTAINERS, collections.OrderedDict, collections.defaultdict, collections.Counter}
)
# Sizes count a container's items, or an array's bytes divided by `_BYTES_PER_ITEM`.
_BYTES_PER_ITEM = 32
_MAX_VALUE_SIZE = 2**17  # Of a larger value, only a checksum is stored.
_MAX_BASELINE_SIZE = 2**19
_MAX_BASELINE_OBJECTS = 4096
# Bounds on the work before each reset.
_MAX_COPIED_SIZE = 2**12
_MAX_COPIED_OBJECTS = 64
_MISSING = ("missing",)

_trackers: weakref.WeakSet[AttributeTracker] = weakref.WeakSet()


class _OversizeError(Exception):
    pass


class _CopiedObject(NamedTuple):
    """A shallow copy that, unlike `copy.copy`, runs none of the class's code."""

    object_type: type
    fields: dict[str, object]


class Mismatches(NamedTuple):
    """The names of the entries that still differ from a snapshot."""

    unrestorable: list[str]
    recomputed: list[str]


class AttributeTracker:
    """Tracks `env`, its wrappers, and the containers and user-defined objects that they hold.

    Create it after the first reset. It tracks nothing if every layer is from `BUILTIN_PACKAGES`.
    """

    def __init__(self, env: Env) -> None:
        layers = list(env_wrappers.iterate_layers(env))
        self._layer_ids = set(map(id, layers))
        self._packages = {get_package(type(layer)) for layer in layers} - BUILTIN_PACKAGES
        self._objects: dict[str, object] = {}
        self._paths: dict[int, str] = {}
        self._types: dict[str, type] = {}
        self._baseline: Snapshot = {}
        if self._packages:
            self._record_baseline(layers)
        nonempty_paths = [path for path, entries in self._baseline.items() if entries]
        self._copied_paths = nonempty_paths[:_MAX_COPIED_OBJECTS]
        _trackers.add(self)

    def has_baseline_iterator(self) -> bool:
        """Whether an iterator of the baseline, whose position cannot be read, is still held."""
        attribute_ids = {
            id(value)
            for path in self._baseline
            for value in read_entries(self._objects[path]).values()
        }
        return any(
            path.endswith("]") or id(value) in attribute_ids
            for path, value in self._objects.items()
            if isinstance(value, Iterator) and not hasattr(value, "write")  # Not a log file.
        )

    def copy_entries(self) -> ShallowCopies:
        """Returns cheap copies of the current values, which `get_snapshot` can encode later."""
        copies = {}
        for path in self._copied_paths:
            copies[path] = entries = read_entries(self._objects[path])
            for name, value in entries.items():
                if type(value) not in _SCALARS and not (name and id(value) in self._paths):
                    entries[name] = self._copy_value(value)
        return copies

    def get_snapshot(self, copies: ShallowCopies | None = None) -> Snapshot:
        """Returns the entries that differ from the baseline, from `copies` where it has them."""
        snapshot = {}
        for path, baseline in self._baseline.items():
            entries = (copies or {}).get(path) or read_entries(self._objects[path])
            encoded = {name: self._encode_entry(name, value) for name, value in entries.items()}
            changed = {
                k: value for k, value in encoded.items() if value != baseline.get(k, _MISSING)
            }
            if changed:
                snapshot[path] = changed
        return snapshot

    def get_initial_checksums(self, snapshot: Snapshot) -> Snapshot:
        """Returns a checksum of the baseline value of each entry in `snapshot`, if not None."""
        return {
            path: {
                name: zlib.crc32(ascii(value).encode())
                for name, value in self._baseline.get(path, {}).items()
                if name in entries and value is not None
            }
            for path, entries in snapshot.items()
        }

    def restore_omitted(self, snapshot: Snapshot, checksums: Snapshot, previous: Snapshot) -> None:
        """Restores the entries that the environment's `set_state` left unchanged.

        An entry whose baseline value is None, or differs from the saved instance's (`checksums`),
        is taken to be specific to the process and omitted on purpose.
        """
        target = self.get_snapshot()
        for path, local_checksums in self.get_initial_checksums(snapshot).items():
            for name, checksum in local_checksums.items():
                if checksums.get(path, {}).get(name) == checksum:
                    target.setdefault(path, {})[name] = snapshot[path][name]
        self.restore(target, previous)

    def restore(self, snapshot: Snapshot, previous: Snapshot | None = None) -> Mismatches:
        """Assigns each entry that differs from `snapshot`, or else from the baseline.

        Args:
            snapshot: A result of `get_snapshot`, possibly of another instance.
            previous: The snapshot before a replay or `set_state`. An entry that has changed since
                then is kept, because it may be a handle that is valid only in this process.
        """
        mismatches = Mismatches([], [])
        mismatches.unrestorable.extend(snapshot.keys() - self._baseline.keys())
        for path, baseline in self._baseline.items():
            owner = self._objects[path]
            entries = read_entries(owner)
            for name, expected in (baseline | snapshot.get(path, {})).items():
                value = entries.get(name)
                actual = self._encode_entry(name, value) if name in entries else _MISSING
                if actual == expected:
                    continue
                full_name = f"{path}.{name}" if name else path
                if previous is not None:
                    initial = previous.get(path, {}).get(name, baseline.get(name, _MISSING))
                    if actual != initial and self._is_reproducible(path, value):
                        mismatches.recomputed.append(full_name)
                        continue
                try:
                    self._assign_entry(owner, name, expected, value)
                except Exception:  # The container may be of a class that forbids changes.
                    mismatches.unrestorable.append(full_name)
        return mismatches

    def _is_reproducible(self, path: str, value: object) -> bool:
        """Whether a replay starts from this entry's exact value, and is its only writer."""
        owner = self._objects[path]
        is_shared = sum(id(owner) in tracker._paths for tracker in _trackers) > 1
        return (
            path in self._copied_paths and _count_items(value) <= _MAX_COPIED_SIZE and not is_shared
        )

    def _record_baseline(self, layers: list[Env]) -> None:
        """Indexes the objects reachable from `layers` by path, and encodes their entries.

        The search is breadth first, and bounded by the `_MAX_BASELINE_*` limits.
        """
        queue = collections.deque([("env", layers[0])])
        queue += [
            (f"shared[{index}]", get_shared_variables(type(layer)))
            for index, layer in enumerate(layers)
            if get_package(type(layer)) in self._packages
        ]
        tracked_paths, total_size = [], 0
        while queue and len(self._objects) < _MAX_BASELINE_OBJECTS:
            path, value = queue.popleft()
            if id(value) in self._paths or is_unreadable(value):
                continue
            self._objects[path], self._paths[id(value)] = value, path
            self._types[type(value).__qualname__] = type(value)
            children: Any = ()
            has_fields = self._has_fields(value) or isinstance(value, SharedVariables)
            if has_fields:
                children = ((f"{path}.{k}", child) for k, child in read_entries(value).items())
            elif isinstance(value, dict):
                children = (
                    (f"{path}[{key!r}]", child)
                    for key, child in list(value.items())
                    if isinstance(key, str | int | enum.Enum)
                )
            elif isinstance(value, list | tuple | collections.deque):
                children = ((f"{path}[{index}]", child) for index, child in enumerate([*value]))
            if len(queue) < _MAX_BASELINE_OBJECTS:
                queue += [
                    (child_path, child)
                    for child_path, child in itertools.islice(children, _MAX_BASELINE_OBJECTS)
                    if type(child) not in _SCALARS and not issubclass(type(child), np.generic)
                ]
            if has_fields or isinstance(value, ITEM_OWNERS):
                size = _count_items(value)
                size = size if size <= _MAX_VALUE_SIZE else 2**10  # The cost of a checksum.
                if total_size + size <= _MAX_BASELINE_SIZE:
                    total_size += size
                    tracked_paths.append(path)
        for path in tracked_paths:
            entries = read_entries(self._objects[path]).items()
            self._baseline[path] = {name: self._encode_entry(name, x) for name, x in entries}

    def _has_fields(self, value: object) -> bool:
        """Whether `value` is a layer, or an instance of a class that the user defined."""
        if id(value) in self._layer_ids or type(value) is types.SimpleNamespace:
            return True
        value_type: type = type(value)
        return is_user_class(value_type, frozenset(self._packages))

    def _copy_value(self, value: Any) -> object:
        """Returns a shallow copy of a small container or array, a generator or a user's object.

        The last two become a `_CopiedObject`. Any other `value` is returned itself.
        """
        if is_unreadable(value):
            return value
        if isinstance(value, np.ndarray) or type(value) in _COPYABLE:
            return value.copy() if _count_items(value) <= _MAX_COPIED_SIZE else value
        if isinstance(value, GENERATORS):
            return _CopiedObject(np.random.Generator, {"": env_state.get_generator_state(value)})
        if self._has_fields(value):
            return _CopiedObject(type(value), read_entries(value))
        return value

    def _encode_entry(self, name: str, value: object) -> object:
        """Encodes attribute `name`, or a container's items if `name` is empty."""
        try:
            if name:
                return self._encode_value(value, _MAX_VALUE_SIZE)
            return self._encode_contents(value, _MAX_VALUE_SIZE)
        except _OversizeError:
            return "oversize", _count_items(value), _compute_checksum(value)

    def _encode_value(self, value: object, max_size: int) -> object:
        """Encodes a scalar as itself, a baseline object by path, and other values by content."""
        if type(value) in _SCALARS:
            return ("nan",) if type(value) is float and math.isnan(value) else value
        if id(value) in self._paths:
            return "reference", self._paths[id(value)]
        return self._encode_contents(value, max_size)

    def _encode_contents(self, value: object, max_size: int) -> object:
        """Encodes `value` by content, or raises `_OversizeError` if it exceeds `max_size`.

        Each level divides `max_size` among its items, so a cycle raises too.
        """
        type_name = type(value).__qualname__
        if is_unreadable(value):
            return "opaque", type_name
        size = _count_items(value)
        if size > max_size or not max_size:
            raise _OversizeError
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            shape = value.shape if isinstance(value, np.ndarray) else None
            return "array", value.dtype.str, shape, value.tobytes()
        if isinstance(value, enum.Enum):
            return "enum", type_name, value.name
        if isinstance(value, GENERATORS) or self._has_fields(value):
            value = self._copy_value(value)
        if isinstance(value, _CopiedObject):
            if value.object_type is np.random.Generator:
                return "generator", self._encode_contents(value.fields[""], _MAX_VALUE_SIZE)
            fields = self._encode_contents(value.fields, max_size)
            return "object", value.object_type.__qualname__, fields
        if not isinstance(value, CONTAINERS):
            return "opaque", type_name
        item_size = max(max_size // (size + 1), size > 1)
        if isinstance(value, dict):
            pairs = [[self._encode_value(x, item_size) for x in pair] for pair in [*value.items()]]
            return "dict", type_name, pairs
        items = [self._encode_value(item, item_size) for item in list(value)]
        if isinstance(value, collections.deque):
            return "deque", value.maxlen, items
        if isinstance(value, set | frozenset):
            items.sort(key=repr)
        return "sequence", type_name, items

    def _assign_entry(self, owner: object, name: str, encoded: Encoded, current: object) -> None:
        """Sets attribute `name` of `owner` to `encoded`, or its items if `name` is empty."""
        if name:
            if isinstance(current, GENERATORS) and id(current) in self._paths:
                current = copy.deepcopy(current)  # The baseline's generator has its own entry.
            write_field(owner, name, self._decode_value(encoded, current))
            return
        match encoded:
            case ("dict", _, pairs):
                items: Any = self._decode_value(("dict", "dict", pairs))
            case ("sequence" | "deque", _, items):
                items = [self._decode_value(item) for item in items]
            case _:
                items = self._decode_value(encoded, owner)
        if isinstance(owner, np.ndarray):
            np.copyto(owner, items)
        elif isinstance(owner, dict | set):
            owner.clear()
            owner.update(items)
        elif isinstance(owner, list | collections.deque):
            owner.clear()
            owner.extend(items)

    def _decode_value(self, encoded: Encoded, current: object = None) -> Any:
        """Decodes `encoded`. A generator's state is restored in place, into `current`.

        Raises `LookupError` or `TypeError` for a value that cannot be rebuilt.
        """
        match encoded:
            case _ if type(encoded) in _SCALARS:
                return encoded
            case ("nan",):
                return math.nan
            case ("reference", path):
                return self._objects[path]
            case ("array", dtype, shape, data):
                array = np.frombuffer(data, dtype)
                return array[0] if shape is None else array.reshape(shape).copy()
            case ("enum", type_name, name):
                return self._get_type(type_name)[name]
            case ("generator", state) if isinstance(current, GENERATORS):
                env_state.set_generator_state(current, self._decode_value(state))
                return current
            case ("object", type_name, fields):
                values = self._decode_value(fields)
                instance = self._get_type(type_name).__new__(self._get_type(type_name))
                for name, value in values.items():
                    write_field(instance, name, value)
                return instance
            case ("dict", "dict" | "OrderedDict" | "Counter" as type_name, pairs):
                items = {self._decode_value(key): self._decode_value(x) for key, x in pairs}
                return items if type_name == "dict" else getattr(collections, type_name)(items)
            case ("deque", max_length, items):
                return collections.deque(map(self._decode_value, items), max_length)
            case ("sequence", type_name, items) if type_name in _SEQUENCES:
                return _SEQUENCES[type_name](map(self._decode_value, items))
            case ("sequence", type_name, items):
                return tuple.__new__(self._get_type(type_name), map(self._decode_value, items))
        raise TypeError(f"cannot rebuild a value with the tag {encoded[0]!r}")

    def _get_type(self, name: str) -> Any:
        """Returns the baseline's class with the qualified name `name`, or raises `KeyError`."""
        return self._types[name]


def _count_items(value: object) -> int:
    """Returns a container's length, an array's size in units of `_BYTES_PER_ITEM`, or else 1."""
    if isinstance(value, np.ndarray):
        return value.nbytes // _BYTES_PER_ITEM
    return len(value) if isinstance(value, CONTAINERS) else 1


def _compute_checksum(value: object) -> int:
    """Returns the CRC-32 of about 16,000 evenly spaced elements of an array, or 0 otherwise."""
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return 0
    return zlib.crc32(value.flat[:: max(value.size // 2**14, 1)].tobytes())
