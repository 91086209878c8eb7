"""Describes the Python objects in settings, so that a resume can tell whether they are the same.

A fingerprint maps paths, such as `env.keywords['g']`, to short text. Two fingerprints are compared
on the paths that both have; a path for each type, key list and length covers the structure. Strings
are stored as digests, since a closure may hold a credential.
"""

import argparse
import collections
import contextlib
import datetime
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import operator
import os
import re
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfa_ppo._core import code_source
from tfa_ppo._core.code_source import CodeSource
from tfa_ppo.training.config import setting_types, timestamps
from tfa_ppo.training.config.settings import SETTINGS, PPOConfig

type Fingerprint = dict[str, str]
type Fingerprints = dict[str, Fingerprint]  # By setting name.
# The attribute (".") or constant key ("[]") that code reads of a variable; None for all of it.
type _Access = tuple[str, object] | None

_MAX_DEPTH, _MAX_VALUE_COUNT = 24, 50_000
_MAX_LISTED_ITEMS = 32  # A larger container gets one digest.
_MAX_SAMPLED_ITEMS, _MAX_SAMPLED_ELEMENTS = 10_000, 1 << 24
# An `argparse.Namespace` or a dict of options may hold these too, and a resume may change them.
_FREE_SETTINGS = frozenset(name for name, setting in SETTINGS.items() if setting.get("free"))
# Attributes that using an object changes, or that Keras generates.
_TRANSIENT_ATTRIBUTE = re.compile(
    r"^(__|_abc_|_cached_|checked_)|np_random|renderer|^_?(render_mode|screen|surf|clock|viewer)$"
)
_TRANSIENT_LAYER_ATTRIBUTE = re.compile(r"^_|^built$|^name$|_names$|^input_spec$|^seed$")
# Not every `Mapping`: reading the items of an archive or a shelf would load them.
_MAPPING_TYPES = dict | types.MappingProxyType | collections.UserDict | collections.ChainMap
_LAYER_PACKAGES = frozenset({"keras", "tf_keras", "tensorflow"})
_LAYOUT_OPERATIONS = frozenset({"RESUME", "NOP", "NOT_TAKEN", "PUSH_NULL", "EXTENDED_ARG"})


def compute_fingerprints(config: PPOConfig) -> Fingerprints:
    """Returns a fingerprint for each fixed setting whose flag text omits a Python object."""
    fingerprints = {}
    for name, text in config.to_flags().items():
        if setting_types.is_placeholder(text) and name not in (*_FREE_SETTINGS, "init_from"):
            value = getattr(config, name)
            if not _contains_placeholder(value):
                fingerprints[name] = dict(_Walker().describe_value(name, value, 0))
    return fingerprints


def find_differences(stored: Fingerprints, current: Fingerprints) -> list[tuple[str, str, str]]:
    """Returns each changed setting's name, and its stored and current values as message text.

    The text names the first path that differs. Only paths that are in both are compared.
    """
    differences = []
    for name, fingerprint in current.items():
        previous = stored.get(name, {})
        paths = [path for path, text in fingerprint.items() if previous.get(path, text) != text]
        if paths:
            old, new = (f"{paths[0]} = {entries[paths[0]]}" for entries in (previous, fingerprint))
            differences.append((name, f"an object with {old}", f"an object with {new}"))
    return differences


def remove_mutated_entries(initial: Fingerprints, config: PPOConfig) -> Fingerprints:
    """Drops the entries that have changed since `initial`: they are state, and not settings."""
    current = compute_fingerprints(config)
    return {
        name: {
            path: text
            for path, text in fingerprint.items()
            if current.get(name, {}).get(path, text) == text
        }
        for name, fingerprint in initial.items()
    }


def _contains_placeholder(value: object) -> bool:
    """Whether `value` was loaded from flag text, which has a placeholder for each object."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_contains_placeholder, value))
    return setting_types.is_placeholder(value)


class _Walker:
    """Yields the entries of up to `_MAX_VALUE_COUNT` values.

    A large container gets a nested walker, so that it does not exhaust the count of its siblings.
    """

    def __init__(self, is_nested: bool = False) -> None:
        self._is_nested = is_nested
        self._visited: dict[int, object] = {}  # Holds each object, so that no id is reused.
        self._value_count = 0

    def describe_value(self, path: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
        """Yields `(path, text)` for `value` and its members, up to the depth and count limits."""
        self._value_count += 1
        if depth > _MAX_DEPTH or self._value_count > _MAX_VALUE_COUNT:
            return
        # A proxy or a closed resource may raise on any access. Its remaining entries are omitted.
        with contextlib.suppress(Exception):
            yield from self._describe_by_type(path, value, depth)

    def _describe_by_type(self, path: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
        """Yields the entries of a path, leaf, container or object; none for a recent timestamp."""
        # Omitting an item of a large container would make its digest depend on the time.
        if not self._is_nested and timestamps.is_recent_timestamp(value):
            return
        if not self._is_nested and isinstance(value, str | os.PathLike) and os.path.isabs(value):
            yield from _describe_absolute_path(path, Path(value))
        elif (text := _describe_leaf(value)) is not None:
            yield path, text
        elif isinstance(value, _MAPPING_TYPES | list | tuple | set | frozenset | collections.deque):
            yield from self._describe_container(path, value, depth)
        else:
            yield path, _describe_type(value)
            if id(value) not in self._visited:
                self._visited[id(value)] = value
                if isinstance(value, types.FunctionType) and _is_user_code(value):
                    # Another Python version has other bytecode, so it gets another path.
                    code_path = f"{path}.__code__[{sys.implementation.cache_tag}]"
                    yield code_path, _compute_digest(list(_list_instructions(value.__code__)))
                for suffix, member in _list_members(value):
                    yield from self.describe_value(path + suffix, member, depth + 1)

    def _describe_container(self, path: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
        """Yields a summary and each item's entries, or for a large container one digest."""
        items: list[tuple[str, object]]
        if isinstance(value, _MAPPING_TYPES):
            pairs = [(key, item) for key, item in value.items() if key not in _FREE_SETTINGS]
            items = sorted(((_format_key(key), item) for key, item in pairs), key=lambda x: x[0])
            summary = f"keys {', '.join(key for key, _ in items[:_MAX_LISTED_ITEMS]) or 'none'}"
        elif isinstance(value, set | frozenset):
            items = [(str(i), key) for i, key in enumerate(sorted(map(_format_key, value)))]
            summary = f"{len(items)} items"
        else:
            items = [(str(index), item) for index, item in enumerate(value)]
            summary = f"{len(items)} items"
        is_large = len(items) > _MAX_LISTED_ITEMS
        walker = _Walker(is_nested=True) if is_large and not self._is_nested else self
        entries = [
            entry
            for key, item in items[:: len(items) // _MAX_SAMPLED_ITEMS + 1]
            for entry in walker.describe_value(f"{path}[{key}]", item, depth + 1)
        ]
        if is_large:
            data_entries = [entry for entry in entries if ".__code__[" not in entry[0]]
            yield path, f"{len(items)} items {_compute_digest(data_entries)}"
        else:
            yield path, summary
            yield from entries


def _describe_leaf(value: Any) -> str | None:
    """Returns the text of a value that has no members to compare, or else None."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool | np.bool_):
        return str(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | np.datetime64):
        return str(value)
    if isinstance(value, numbers.Number):
        return str(value).removesuffix(".0")
    if isinstance(value, str | bytes | os.PathLike):
        return f"text {_compute_digest(os.fspath(value))}"
    if isinstance(value, range | slice | np.dtype | operator.itemgetter | operator.attrgetter):
        return re.sub(r" at 0x\w+", "", repr(value))
    if hasattr(type(value), "to_numpy"):  # A pandas table.
        return _describe_array(value.to_numpy())
    if isinstance(value, np.ndarray):
        return _describe_array(value)
    if inspect.ismodule(value):
        return f"module {value.__name__}"
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return None
    if setting_types.is_placeholder(name := setting_types.to_text(value)):
        return None
    # A library's internal module paths vary by release.
    return name if _is_user_code(value) else re.sub(r"\..*:", ":", name)


def _describe_absolute_path(path: str, file: Path) -> Iterator[tuple[str, str]]:
    """Yields digests of the name and the parent directory of `file`, as entries under `path`.

    A parent under the working directory is compared only while that is unchanged, so that a project
    can move.
    """
    working_directory, parent = Path.cwd(), f"text {_compute_digest(str(file.parent))}"
    yield path, f"path {_compute_digest(file.name)}"
    yield f"{path}.parent[cwd {_compute_digest(str(working_directory))}]", parent
    if not file.is_relative_to(working_directory):
        yield f"{path}.parent", parent


def _describe_array(array: np.ndarray) -> str:
    """Returns the shape of `array` and a digest of its elements, subsampled if it is large."""
    step = array.size // (_MAX_SAMPLED_ITEMS if array.dtype.hasobject else _MAX_SAMPLED_ELEMENTS)
    sample = array.flat[:: step + 1]
    data = list(map(_describe_leaf, sample)) if array.dtype.hasobject else sample.tobytes()
    return f"array {list(array.shape)} {_compute_digest(data)}"


def _describe_type(value: object) -> str:
    if inspect.isclass(value):
        return f"class {value.__name__}"
    if inspect.isroutine(value) and not _is_user_code(value):
        return f"function {getattr(value, '__name__', '')}"
    return type(value).__name__


def _list_members(value: object) -> Iterable[tuple[str, object]]:
    """Returns the path suffix and the value of each member that decides what `value` does."""
    names: Collection[str] = ()
    if isinstance(value, types.FunctionType):
        return _list_function_members(value)
    if inspect.isclass(value):
        attributes = {
            name: member
            for name, member in vars(value).items()
            if inspect.isfunction(member) or not _TRANSIENT_ATTRIBUTE.search(name)
            if not name.startswith("__annotate")
        }
        members = {".__bases__": value.__bases__, ".__dict__": attributes}
        return members.items() if _is_user_code(value) else ()
    if isinstance(value, functools.partial):
        names = ("func", "args", "keywords")
    elif isinstance(value, types.MethodType):
        names = ("__func__", "__self__")
    elif isinstance(value, staticmethod | classmethod):
        names = ("__func__",)
    elif isinstance(value, property):
        names = ("fget",)
    elif "__wrapped__" in getattr(value, "__dict__", ()):  # As `tf.function` and caches have.
        names = ("__wrapped__",)
    else:
        return _list_instance_members(value)
    return [(f".{name}", getattr(value, name)) for name in names]


def _list_instance_members(value: Any) -> Iterator[tuple[str, object]]:
    """Yields the path suffix and value of the class and each non-transient attribute of `value`.

    Tensors, variables and standard library objects other than namespaces yield nothing.
    """
    value_type = type(value)
    is_namespace = isinstance(value, argparse.Namespace | types.SimpleNamespace)
    source = code_source.classify_module(value_type.__module__)
    if source is CodeSource.STANDARD_LIBRARY and not is_namespace:
        return  # A logger, a file or a lock.
    packages = {base.__module__.partition(".")[0] for base in value_type.__mro__}
    is_layer = not packages.isdisjoint(_LAYER_PACKAGES)
    if is_layer and not any(hasattr(value_type, x) for x in ("trainable_variables", "get_config")):
        return  # A variable or a tensor.
    yield ".__class__", value_type
    attributes = dict(getattr(value, "__dict__", {}))
    for name, slot in inspect.getmembers_static(value_type, inspect.ismemberdescriptor):
        if hasattr(value, slot.__name__):
            attributes[name] = getattr(value, name)
    if is_layer and hasattr(value_type, "layers"):
        attributes["layers"] = list(value.layers)
    excluded = _TRANSIENT_LAYER_ATTRIBUTE if is_layer else _TRANSIENT_ATTRIBUTE
    for name, member in sorted(attributes.items()):
        if not excluded.search(name) and name not in _FREE_SETTINGS:
            yield f".{name}", member


def _list_function_members(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """Yields the closure values that `function` reads; for user code, also defaults and globals."""
    code, variables = function.__code__, {}
    if _is_user_code(function):
        yield ".__defaults__", function.__defaults__
        yield ".__kwdefaults__", function.__kwdefaults__
        variables = dict(function.__globals__)
    closure = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            closure[name] = cell.cell_contents
        except ValueError:  # The enclosing function has not assigned it.
            continue
    for is_global, name, access in dict.fromkeys(_list_variable_reads(code)):
        scope = variables if is_global else closure
        if name in scope:
            yield from _select_member(f":{name}", scope[name], access)


def _select_member(path: str, value: object, access: _Access) -> Iterator[tuple[str, object]]:
    """Narrows `options.gravity` or `options["gravity"]` to that member of `options`."""
    operation, key = access or ("", None)
    if operation == "[]" and isinstance(value, Mapping) and key in value:
        yield f"{path}[{key!r}]", value[key]
        return
    if operation == "." and (not inspect.ismodule(value) or _is_user_code(value)):
        # A method or a property may read any attribute, so the whole object is compared.
        class_member = inspect.getattr_static(type(value), str(key), None)
        is_method = inspect.isroutine(class_member) or isinstance(class_member, property)
        if not is_method and not inspect.isclass(value):
            yield f"{path}.{key}", getattr(value, str(key), None)
            return
    yield path, value


def _list_variable_reads(code: types.CodeType) -> Iterator[tuple[bool, str, _Access]]:
    """Yields whether each read is of a global, its name and its access, in nested code too."""
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if isinstance(instruction.argval, types.CodeType):
            yield from _list_variable_reads(instruction.argval)
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            access: _Access = None
            match instructions[index + 1 : index + 3]:
                case [first, *_] if first.opname == "LOAD_ATTR":
                    access = (".", first.argval)
                case [first, second] if first.opname == "LOAD_CONST" and second.argrepr == "[]":
                    access = ("[]", first.argval) if isinstance(first.argval, str) else None
            yield instruction.opname != "LOAD_DEREF", instruction.argval, access


def _list_instructions(code: types.CodeType) -> Iterator[object]:
    """Yields the bytecode without what depends on line numbers, comments or the enclosing cell."""
    instructions = list(dis.get_instructions(code))
    for instruction, next_instruction in zip(instructions, [*instructions[1:], None], strict=True):
        operation, argument = instruction.opname, instruction.argval
        if operation in _LAYOUT_OPERATIONS or (
            next_instruction and next_instruction.argval == "__firstlineno__"
        ):
            continue
        if isinstance(argument, types.CodeType):
            yield from _list_instructions(argument)
        elif instruction.opcode in dis.haslocal:  # Two accesses on one line are one instruction.
            yield from argument if isinstance(argument, tuple) else [argument]
        elif instruction.opcode in dis.hasjump:
            yield operation
        else:
            yield (
                operation,
                sorted(map(repr, argument)) if type(argument) is frozenset else argument,
            )


def _format_key(key: object) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(map(_format_key, key))})"
    if isinstance(key, str) and key.isidentifier():
        return f"'{key}'"
    return _describe_leaf(key) or type(key).__name__


def _is_user_code(value: object) -> bool:
    """Whether `value` was defined in a user's module, or dynamically as by `exec`."""
    if isinstance(value, types.FunctionType):  # `functools.wraps` replaces `__module__`.
        module = value.__globals__.get("__name__")
    else:
        module = getattr(value, "__name__" if inspect.ismodule(value) else "__module__", None)
    is_dynamic = module not in sys.modules and not inspect.isbuiltin(value)  # From `exec`.
    return is_dynamic or code_source.classify_module(module) is CodeSource.USER


def _compute_digest(data: object) -> str:
    """Returns `#` and 12 hex digits of the SHA-256 of `data`, or of `ascii(data)` if not bytes."""
    encoded = data if isinstance(data, bytes) else ascii(data).encode()
    return f"#{hashlib.sha256(encoded).hexdigest()[:12]}"
