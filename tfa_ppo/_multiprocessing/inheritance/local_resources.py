"""Recognizes from source code the module-level state that each process maintains for itself.

A connection that is opened on first use, and the flag that records this, differ between a parent
and a new worker although the user configured nothing. The worker must keep its own.
"""

import ast
import contextlib
import functools
import linecache
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tfa_ppo._multiprocessing.inheritance.module_state import Path

# The functions that the library calls. Factories are recognized by their prefix.
_ENTRY_POINTS = frozenset({"__init__", "__new__", "reset", "_reset", "step", "_step", "render"})
_FACTORY_PREFIXES = ("make", "create", "build")
_INSERTING_METHODS = ("add", "append", "appendleft", "extend", "insert", "setdefault", "update")


class Variable(NamedTuple):
    """A value in a module, and the classes whose methods reach its namespace as `self`."""

    path: Path
    class_names: frozenset[str]

    @classmethod
    def create(cls, path: Path, owner: object) -> Variable:
        """Returns the variable at `path`, with the class names in the MRO of `type(owner)`."""
        return cls(path, frozenset(base.__name__ for base in type(owner).__mro__))


class _Function(NamedTuple):
    name: str
    class_name: str | None
    is_environment_code: bool  # A method or factory of what appears to be an environment class.
    nodes: list[ast.AST]
    used_names: set[str]
    parameters: set[str]
    global_names: set[str]


class SourceIndex:
    """The functions of `files` that an environment can reach without the main script.

    With `is_strict`, a name alone does not make a function an entry point. That excludes what the
    main script calls, such as a curriculum's `step` or `make_harder`.
    """

    def __init__(self, files: Iterable[str], is_strict: bool) -> None:
        functions = [function for file in files for function in _parse_functions(file)]
        names: set[str] = set()

        def is_reached(function: _Function) -> bool:
            name = function.name
            if name in _ENTRY_POINTS:
                return not is_strict or function.is_environment_code or function.class_name in names
            is_factory = name.startswith(_FACTORY_PREFIXES)
            return name in names or (is_factory and (function.is_environment_code or not is_strict))

        self._functions: list[_Function] = []
        while reached := [function for function in functions if is_reached(function)]:
            self._functions += reached
            functions = [function for function in functions if not is_reached(function)]
            names.update(*(function.used_names for function in reached))

    def is_mentioned(self, name: object) -> bool:
        """Whether the environment's code has `name` as an identifier or a literal."""
        return any(
            name in (_get_name(node), getattr(node, "value", None))
            for function in self._functions
            for node in function.nodes
        )

    def is_written(self, variable: Variable) -> bool:
        """Whether the environment assigns to `variable`, or modifies it in place."""
        return any(any(_find_stored_values(function, variable)) for function in self._functions)

    def is_created(self, variable: Variable) -> bool:
        """Whether the environment stores an object in `variable` that it made itself."""
        return any(
            not isinstance(value, ast.Constant)
            and getattr(value, "id", "") not in function.parameters
            for function in self._functions
            for value in _find_stored_values(function, variable)
        )

    def is_instance_marker(self, variable: Variable) -> bool:
        """Whether a function both sets `variable` and raises on it, to allow one instance only."""
        return any(
            any(_raises_if_set(node, variable.path[-1]) for node in function.nodes)
            and any(_find_stored_values(function, variable))
            for function in self._functions
        )

    def find_guarded_names(self, flag: Variable) -> set[str] | None:
        """Returns the names used by the functions that test `flag` and set it, or None if none do.

        Such a function initializes something once, as in `if not flag: start(); flag = True`.
        """
        setters = {
            function.name
            for function in self._functions
            for value in _find_stored_values(function, flag)
            if _is_connect_call(value) or getattr(value, "value", None) is True
        }
        guards = [
            function
            for function in self._functions
            if any(_is_guard(node, flag.path[-1]) for node in function.nodes)
            and setters & {function.name, *function.used_names}
        ]
        if not guards:
            return None
        names = set().union(*(function.used_names for function in guards))
        return names.union(
            *(function.used_names for function in self._functions if function.name in names)
        )


@functools.lru_cache(maxsize=2)
def get_index(files: frozenset[str], is_strict: bool) -> SourceIndex:
    """Returns a cached `SourceIndex` of `files`."""
    return SourceIndex(files, is_strict)


def uses_name(file: str, *names: str) -> bool:
    """Whether the code in `file` refers to one of `names`."""
    return any(_get_name(node) in names for node in ast.walk(_parse_file(file)))


@functools.cache
def _parse_file(file: str) -> ast.Module:
    """Returns the cached syntax tree of `file`, which is empty if it cannot be parsed."""
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


@functools.cache
def _parse_functions(file: str) -> list[_Function]:
    """Returns each function and method in `file`, with the names that it uses and declares."""
    functions = []
    for parent in ast.walk(_parse_file(file)):
        for definition in ast.iter_child_nodes(parent):
            if isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
                nodes = list(ast.walk(definition))
                declarations = (n for n in nodes if isinstance(n, ast.Global | ast.Nonlocal))
                function = _Function(
                    definition.name,
                    parent.name if isinstance(parent, ast.ClassDef) else None,
                    _is_environment_class(parent) or ("env" in definition.name.split("_")),
                    nodes,
                    used_names={name for node in nodes if (name := _get_name(node))},
                    parameters={n.arg for n in nodes if isinstance(n, ast.arg)} - {"self"},
                    global_names={name for node in declarations for name in node.names},
                )
                functions.append(function)
    return functions


def _is_environment_class(node: ast.AST) -> bool:
    """Whether `node` is a class with `reset` and `step`, or with `Env` or `Wrapper` in a name.

    Both its own name and the names of its bases count.
    """
    if not isinstance(node, ast.ClassDef):
        return False
    methods = {getattr(statement, "name", "").lstrip("_") for statement in node.body}
    names = [node.name, *(_get_name(base) or "" for base in node.bases)]
    return {"reset", "step"} <= methods or any("Env" in name or "Wrapper" in name for name in names)


def _get_name(node: ast.AST) -> str | None:
    """Returns the identifier of `name` or `owner.name`."""
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", None)


def _is_connect_call(node: ast.AST) -> bool:
    """Whether `node` calls a function with "connect", "open" or "launch" in its name.

    A number that such a call returns is a handle, as with `pybullet.connect()` or `os.open()`.
    """
    name = (_get_name(node.func) or "") if isinstance(node, ast.Call) else ""
    return any(verb in name.lower() for verb in ("connect", "open", "launch"))


def _is_guard(node: ast.AST, flag: object) -> bool:
    """Whether `node` is just `if not flag`, `if flag is None` or `if flag: return`."""
    match node:
        case (
            ast.If(test=ast.UnaryOp(op=ast.Not(), operand=tested))
            | ast.If(test=ast.Compare(left=tested, comparators=[ast.Constant()]))
            | ast.If(test=tested, body=[ast.Return()])
        ):
            return _get_name(tested) == flag
    return False


def _raises_if_set(node: ast.AST, name: object) -> bool:
    """Whether `node` is `if name: raise`, `assert name is None` or the like."""
    match node:
        case ast.If(
            test=ast.Compare(
                left=tested,
                ops=[ast.IsNot() | ast.Gt() | ast.GtE()],
                comparators=[ast.Constant(value=None | 0 | 1)],
            ),
            body=[*_, ast.Raise()],
        ):
            pass
        case ast.If(test=tested, body=[*_, ast.Raise()]):
            pass
        case ast.Assert(
            test=ast.Compare(
                left=tested, ops=[ast.Is() | ast.Eq()], comparators=[ast.Constant(value=None | 0)]
            )
        ):
            pass
        case ast.Assert(test=ast.UnaryOp(op=ast.Not(), operand=tested)):
            pass
        case _:
            return False
    return _get_name(tested) == name


def _find_stored_values(function: _Function, variable: Variable) -> Iterator[ast.AST]:
    """Yields each expression that `function` assigns to `variable`, or inserts in it."""
    module_name, *names = variable.path
    owner_names = {*names, str(module_name).rpartition(".")[2], "cls", "__class__", None}

    def refers_to(node: ast.AST, candidates: list[object], *, is_read: bool) -> bool:
        match node:
            case ast.Name(id=name):
                return name in candidates and (is_read or name in function.global_names)
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                return name in candidates and (
                    is_read or function.class_name in variable.class_names
                )
            case ast.Attribute(value=owner, attr=name):
                return name in candidates and _get_name(owner) in owner_names
            case ast.Subscript(value=owner, slice=key):
                is_key = not isinstance(key, ast.Constant) or key.value in candidates
                return is_key and refers_to(owner, list(names[:-1]), is_read=True)
        return False

    def is_inside(node: ast.AST) -> bool:
        """Whether it is the variable itself, or an item or attribute of it."""
        is_part = isinstance(node, ast.Attribute | ast.Subscript) and is_inside(node.value)
        return is_part or refers_to(node, [names[-1]], is_read=True)

    def is_target(node: ast.AST) -> bool:
        if isinstance(node, ast.Tuple):
            return any(map(is_target, node.elts))
        is_part = isinstance(node, ast.Attribute | ast.Subscript) and is_inside(node.value)
        return is_part or refers_to(node, list(names), is_read=False)

    for node in function.nodes:
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                yield from (v for t, v in zip(targets, values, strict=False) if is_target(t))
            case ast.Assign(targets=targets, value=value) if any(map(is_target, targets)):
                yield value
            case (
                ast.AnnAssign(target=target, value=value)
                | ast.AugAssign(target=target, value=value)
            ):
                if value and is_target(target):
                    yield value
            case ast.Call(func=ast.Attribute(value=owner, attr=method), args=[*_, value]):
                is_container = is_inside(owner) or refers_to(owner, list(names), is_read=True)
                if method in _INSERTING_METHODS and is_container:
                    yield value
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                imported = {alias.asname or alias.name for alias in aliases}
                if imported & function.global_names & set(names):
                    yield node
