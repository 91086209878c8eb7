"""Reads and writes an object's attributes without running any of its code."""

import collections
import contextlib
import dis
import functools
import random
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

MUTABLE_CONTAINERS = (list, dict, set, collections.deque)
CONTAINERS = (*MUTABLE_CONTAINERS, tuple, frozenset)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# The environments and wrappers of these packages are determined by their seed and actions.
BUILTIN_PACKAGES = frozenset(
    {"gym", "gymnasium", "pettingzoo", "mpe2", "ale_py", "envpool", "tfa_ppo", "tf_agents"}
)
ITEM_OWNERS = (*MUTABLE_CONTAINERS, *GENERATORS, np.ndarray)


class SharedVariables:
    """The numbers that all instances of a class share.

    These are class attributes, and the `global` and `nonlocal` variables that methods assign.
    """

    def __init__(self, owner_type: type) -> None:
        classes = [base for base in owner_type.__mro__ if get_package(base) not in BUILTIN_PACKAGES]
        self._namespaces: dict[str, dict[str, object]] = {}
        self._cells: dict[str, types.CellType] = {}
        self._declaring_classes: dict[str, type] = {}
        for base in reversed(classes):
            for name, member in vars(base).items():
                if type(member) in (int, float) and not name.startswith("__"):
                    self._declaring_classes[name] = base
                elif isinstance(member, types.FunctionType):
                    self._find_assigned_variables(member)

    def read_values(self) -> dict[str, object]:
        """Returns the current value of each shared variable that is an int or a float."""
        values = {name: vars(base).get(name) for name, base in self._declaring_classes.items()}
        for name, namespace in self._namespaces.items():
            values[name] = namespace.get(name)
        for name, cell in self._cells.items():
            with contextlib.suppress(ValueError):  # The cell is empty.
                values[name] = cell.cell_contents
        return {name: value for name, value in values.items() if type(value) in (int, float)}

    def write_value(self, name: str, value: object) -> None:
        """Assigns `value` to the closure cell, global or class attribute `name`."""
        if name in self._cells:
            self._cells[name].cell_contents = value
        elif name in self._namespaces:
            self._namespaces[name][name] = value
        else:
            setattr(self._declaring_classes[name], name, value)

    def _find_assigned_variables(self, method: types.FunctionType) -> None:
        """Records each `global` and `nonlocal` variable that the bytecode of `method` assigns."""
        cells = dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))
        for instruction in dis.get_instructions(method):
            if instruction.opname == "STORE_GLOBAL":
                self._namespaces[instruction.argval] = method.__globals__
            elif instruction.opname == "STORE_DEREF" and instruction.argval in cells:
                self._cells[instruction.argval] = cells[instruction.argval]


# One object per class, so that `AttributeTracker` can tell by identity that it is shared.
get_shared_variables: Callable[[type], SharedVariables] = functools.cache(SharedVariables)


def get_package(value_type: type) -> str:
    """Returns the name of the top-level package that defines `value_type`."""
    return str(value_type.__module__).partition(".")[0]


def is_unreadable(value: object) -> bool:
    """Whether `value` is a subclass or proxy of a savable type that cannot be saved as such."""
    value_type = type(value)
    is_array_subclass = value_type is not np.ndarray and issubclass(value_type, np.ndarray)
    return is_array_subclass or value_type in (random.SystemRandom, *weakref.ProxyTypes)


@functools.cache
def is_user_class(value_type: type, env_packages: frozenset[str]) -> bool:
    """Whether the class is the user's, and inherits from no class with unknown internal state."""

    def is_user_defined(base: type) -> bool:
        package = get_package(base)
        if package in sys.stdlib_module_names or package in BUILTIN_PACKAGES:
            return False
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        return package in env_packages or not ("site-packages" in file or "dist-packages" in file)

    return is_user_defined(value_type) and all(
        base is object
        or is_user_defined(base)
        or get_package(base) in BUILTIN_PACKAGES | {"abc", "typing"}
        for base in value_type.__mro__
    )


@functools.cache
def _get_slots(value_type: type) -> dict[str, types.MemberDescriptorType]:
    """Returns the descriptor of each `__slots__` attribute of `value_type` and its bases."""
    return {
        name: member
        for base in value_type.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def read_entries(owner: object) -> dict[str, object]:
    """Returns the attributes of `owner`, or `{"": owner}` for a container, array or generator."""
    if isinstance(owner, ITEM_OWNERS):
        return {"": owner}
    if type(owner) is SharedVariables:
        return owner.read_values()
    entries = dict(getattr(owner, "__dict__", {}))
    entries.pop("_np_random", None)  # `env_state.RandomGenerators` saves it.
    owner_type: type = type(owner)
    for name, slot in _get_slots(owner_type).items():
        with contextlib.suppress(AttributeError):  # The slot is unset.
            entries[name] = slot.__get__(owner)
    return entries


def write_field(owner: Any, name: str, value: object) -> None:
    """Sets attribute `name` of `owner`, bypassing properties and `__setattr__`."""
    owner_type: type = type(owner)
    if owner_type is SharedVariables:
        owner.write_value(name, value)
    elif slot := _get_slots(owner_type).get(name):
        slot.__set__(owner, value)
    else:
        vars(owner)[name] = value
