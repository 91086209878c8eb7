"""A module's state as a tree, which a parent and its worker build in the same way and compare.

The inner nodes are namespaces: modules, their classes and functions, dicts, plain instances,
and lists of objects.
Every other value is a leaf, and is represented by a digest.
"""

import argparse
import dataclasses
import enum
import os
import types
from collections.abc import Hashable, Mapping
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

from tfa_ppo._multiprocessing.inheritance import main_script, module_scope, state_pickling
from tfa_ppo._multiprocessing.inheritance.module_scope import Scope

type Key = tuple[int, int]  # Identifies an object: the process id and the object's `id`.
type Path = tuple[Hashable, ...]  # From a module to a value. The first item is the module's name.

MAX_ITEM_COUNT = 256  # A larger dict is a leaf.
SCALAR_TYPES = (types.NoneType, bool, int, float, complex, str, bytes)
_MAX_DEPTH, _MAX_NODE_COUNT = 6, 20_000
_FUNCTION_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__code__")


class Node(NamedTuple):
    """One of the parent's values."""

    key: Key
    signature: object  # Equal for equal leaves, and for namespaces that can be merged.
    children: dict[Hashable, Node] | None
    type_name: str


class Namespaces:
    """Reads the namespaces of one module, as far as its scope reaches."""

    def __init__(self, module: types.ModuleType, scope: Scope) -> None:
        self.module, self.scope = module, scope
        self._name = module.__name__
        # Another loader may rewrite the code, as pytest's does.
        has_source = type(module.__loader__) is SourceFileLoader and self._name != main_script.NAME
        self._has_code = scope is Scope.USER and has_source

    def describe(self, objects: dict[Key, object], names: frozenset[Hashable] | None) -> Node:
        """Returns the tree of the attributes `names`, or of all. Adds its values to `objects`."""
        nodes: dict[int, Node] = {}

        def visit(value: object, depth: int) -> Node:
            if id(value) in nodes:
                return nodes[id(value)]
            key = os.getpid(), id(value)
            objects[key] = value
            is_expanded = depth < _MAX_DEPTH and len(nodes) < _MAX_NODE_COUNT
            is_namespace = depth == 0 or (is_expanded and self._is_namespace(value))
            signature = get_signature(value, is_namespace)
            children: dict[Hashable, Node] | None = {} if is_namespace else None
            node = Node(key, signature, children, state_pickling.get_type_name(value))
            if depth:
                nodes[id(value)] = node
            if children is not None:
                for name, child in self._select_children(value).items():
                    if depth or names is None or name in names:
                        children[name] = visit(child, depth + 1)
            return node

        return visit(self.module, 0)

    def list_children(self, value: Any) -> dict[Hashable, object]:
        """Returns the values in a namespace by name, or by index for a function's closure."""
        if type(value) is dict:
            return value.copy()
        if type(value) is list:
            return dict(enumerate(value))
        attributes = dict(vars(value))
        if type(value) is types.FunctionType:
            attributes |= {name: getattr(value, name) for name in _FUNCTION_ATTRIBUTES}
            if not self._has_code and "<" not in value.__code__.co_qualname:
                del attributes["__code__"]
            return attributes | state_pickling.get_cell_contents(value)
        if value is self.module or issubclass(type(value), type):
            return {
                name: item for name, item in attributes.items() if self._is_state(value, name, item)
            }
        return attributes

    def _is_state(self, owner: object, name: object, value: object) -> bool:
        """Whether attribute `name` of `owner` is state, and not maintained by Python or a tool."""
        if not isinstance(name, str) or not name.isidentifier():
            return False
        if name.startswith("__") and name.endswith("__"):
            is_method = owner is not self.module and type(value) is types.FunctionType
            return is_method and not name.startswith("__annotate")
        if type(value) is types.ModuleType:
            return value.__name__ != f"{self._name}.{name}"
        return name != "_abc_impl"

    def _select_children(self, value: object) -> dict[Hashable, object]:
        """Returns all children of `value`, or below `Scope.DATA` only patches and constants."""
        if self.scope >= Scope.DATA:
            return self.list_children(value)
        is_module = value is self.module
        return {
            name: child
            for name, child in vars(value).copy().items()
            if self._is_patch(child)
            or (is_module and self._is_constant(name, child))
            or (is_module and self._has_patched_method(child))
        }

    def _is_constant(self, name: str, value: object) -> bool:
        """Whether `value` is a public upper-case scalar in `Scope.CONSTANTS`, or a NumPy alias."""
        if self._name == "numpy":  # Programs restore aliases that NumPy removed, as `np.bool8`.
            is_alias = type(value) is type and name != value.__name__
            return is_alias and value.__module__ in ("builtins", "numpy")
        is_public = self.scope is Scope.CONSTANTS and name.isupper() and name[0] != "_"
        return is_public and type(value) in SCALAR_TYPES

    def _has_patched_method(self, value: object) -> bool:
        return self._is_own_class(value) and any(map(self._is_patch, vars(value).copy().values()))

    def _is_patch(self, value: Any) -> bool:
        """Whether `value` is a function, method or property defined in another, user's module."""
        if type(value) in (staticmethod, classmethod, property):
            value = value.fget if type(value) is property else value.__func__
        if type(value) is not types.FunctionType:
            return False
        home = value.__globals__.get("__name__")
        return home != self._name and module_scope.is_user_module(home)

    def _is_own_class(self, value: object) -> bool:
        """Whether `value` is a class that this module defines, other than an enum."""
        is_class = issubclass(type(value), type) and not issubclass(type(value), enum.EnumType)
        return is_class and vars(value).get("__module__") == self._name

    def _is_namespace(self, value: Any) -> bool:
        """Whether `value` is compared child by child, and not as a leaf with one digest."""
        cls = type(value)
        if issubclass(cls, type) or self.scope < Scope.DATA:
            return self._is_own_class(value)
        if cls is dict:
            has_simple_keys = (type(key) in (str, int) for key in value.copy())
            return len(value) <= MAX_ITEM_COUNT and all(has_simple_keys)
        if cls is list:
            return len(value) <= MAX_ITEM_COUNT and any(type(x) not in SCALAR_TYPES for x in value)
        if cls is types.FunctionType:
            home = value.__globals__.get("__name__")
            is_local = "<locals>" in value.__code__.co_qualname
            is_own = home == self._name or (is_local and module_scope.is_user_module(home))
            return is_own and (self.scope is Scope.USER or bool(value.__defaults__))
        if cls in (types.SimpleNamespace, argparse.Namespace):
            return True
        is_own = cls.__module__ == self._name or module_scope.is_user_module(cls.__module__)
        return (is_own or dataclasses.is_dataclass(cls)) and _has_only_dict_state(cls)


def get_signature(value: Any, is_namespace: bool) -> object:
    """Returns a value that is equal across processes if `value` needs no replacement.

    That is a leaf's scalar value or digest. With `is_namespace`, it is only a name or list length.
    """
    if type(value) in SCALAR_TYPES and type(value) not in (float, complex):
        return type(value).__name__, value
    if not is_namespace:
        return state_pickling.compute_digest(value)
    if type(value) is types.FunctionType:
        return (
            value.__globals__.get("__name__"),
            value.__code__.co_qualname,
            value.__code__.co_freevars,
        )
    if type(value) is list:
        return len(value)
    if issubclass(type(value), type):
        return value.__module__, value.__qualname__
    return state_pickling.get_type_name(value)


def set_child(owner: Any, name: Any, value: object) -> None:
    """Sets the item, closure cell or attribute `name` of `owner`, bypassing `__setattr__`."""
    if type(owner) in (dict, list):
        owner[name] = value
    elif type(owner) is types.FunctionType and isinstance(name, int):
        (owner.__closure__ or ())[name].cell_contents = value
    elif isinstance(owner, type):
        type.__setattr__(owner, name, value)
    else:
        object.__setattr__(owner, name, value)  # It may be a frozen dataclass.


def delete_child(owner: object, name: Any) -> None:
    """Removes the item or attribute `name` of `owner`, bypassing `__delattr__`."""
    if isinstance(owner, type):
        type.__delattr__(owner, name)
    else:
        get_mapping(owner).pop(name, None)  # type: ignore[attr-defined]


def get_mapping(namespace: Any) -> Mapping[Hashable, object]:
    """Returns `namespace` itself if it is a dict, or else its `__dict__`."""
    return namespace if type(namespace) is dict else vars(namespace)


def _has_only_dict_state(cls: type) -> bool:
    """Whether the `__dict__` of an instance holds all of its state."""
    is_python_class = (
        base.__flags__ & 1 << 9 and not vars(base).get("__slots__") for base in cls.__mro__[:-1]
    )  # Bit 9 is Py_TPFLAGS_HEAPTYPE.
    has_default_pickling = all(
        getattr(cls, name) is getattr(object, name)
        for name in ("__reduce__", "__reduce_ex__", "__getstate__")
    )
    return bool(cls.__dictoffset__) and has_default_pickling and all(is_python_class)
