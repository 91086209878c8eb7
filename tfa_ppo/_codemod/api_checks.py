"""Finds the names and arguments that a program uses and the installed packages lack.

It inspects the installed packages, so there is no list of names to maintain. The program's own code
is never imported.
"""

import ast
import functools
import importlib
import inspect
import pkgutil
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from tfa_ppo._codemod import rewriting
from tfa_ppo._codemod.program import Finding, Program
from tfa_ppo._codemod.scopes import Scopes
from tfa_ppo._core import messages
from tfa_ppo._tf_agents_compat import out_of_scope
from tfa_ppo.errors import UserError

UNUSED_IMPORT_HINT = " This file never uses it, so deleting the import may be enough."
_MISSING_NAME_HINT = " Copy it from the original package; docs/migration.md lists what is covered."


class Resolution(NamedTuple):
    """The result of resolving a dotted path.

    Attributes:
        value: The resolved object, or None if it is unknown. If `missing_path` is set, the last
            object that exists on the path.
        missing_path: The shortest prefix of the path that does not exist, or "".
        import_error: Why a module on the path cannot be imported, or "".
    """

    value: object
    missing_path: str = ""
    import_error: str = ""


@functools.cache
def resolve_path(path: str) -> Resolution:
    """Resolves the dotted `path` through modules and classes, importing modules as needed."""
    owner_path, _, name = path.rpartition(".")
    if not owner_path:
        return Resolution(importlib.import_module(path))
    owner = resolve_path(owner_path)
    if owner.missing_path or owner.import_error:
        return owner
    if not isinstance(owner.value, ModuleType | type):
        return Resolution(None)
    try:
        with warnings.catch_warnings(action="ignore"):
            if hasattr(owner.value, name):
                return Resolution(getattr(owner.value, name))
            if isinstance(owner.value, ModuleType) and name in _list_submodules(owner.value):
                return Resolution(importlib.import_module(f"{owner.value.__name__}.{name}"))
    except (ImportError, UserError) as error:
        return Resolution(None, import_error=messages.format_error_message(error))
    return Resolution(owner.value, missing_path=path)


def _list_submodules(owner: object) -> list[str]:
    directories = getattr(owner, "__path__", [])
    return [
        module.name for module in pkgutil.iter_modules(directories) if module.name != "__main__"
    ]


def find_uses(program: Program, scopes: Scopes) -> Iterator[tuple[ast.AST, str]]:
    """Yields each import and attribute read in `program`, with its dotted path."""
    for node in ast.walk(program.tree):
        if isinstance(node, ast.Import):
            yield from ((alias, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                yield alias, f"{node.module}.{alias.name}".removesuffix(".*")
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            path = scopes.resolve_name(node)
            if path and "()" not in path:
                yield node, path
    for text in rewriting.find_import_strings(program, scopes):
        yield text, str(text.value).rstrip(".")


def _is_package_path(path: str | None) -> bool:
    """Whether the dotted `path` is `tfa_ppo` or a name under it."""
    return f"{path}.".startswith("tfa_ppo.")


def collect_findings(program: Program, scopes: Scopes) -> Iterator[Finding]:
    """Yields a finding for each unavailable part of this package that `program` uses.

    Args:
        program: The parsed file, after rewriting.
        scopes: The scopes of `program.tree`.
    """
    reported = set()
    used_names = {node.id for node in ast.walk(program.tree) if isinstance(node, ast.Name)}
    sorted_uses = sorted(
        find_uses(program, scopes), key=lambda use: program.create_warning(use[0], "")
    )
    for node, path in sorted_uses:
        if not _is_package_path(path):
            continue
        result = resolve_path(path)
        if result.import_error and result.import_error not in reported:
            reported.add(result.import_error)
            yield program.create_warning(node, f"{path} cannot be checked: {result.import_error}")
        # The members of a missing module are reported once, at its import.
        if result.missing_path and (
            path == result.missing_path or not isinstance(node, ast.Attribute)
        ):
            is_repeat = isinstance(node, ast.Attribute) and path in reported
            if not (is_repeat and out_of_scope.get_absence_reason(path)):
                text = _describe_missing(result, path)
                if is_unused_import(node, used_names):
                    text += UNUSED_IMPORT_HINT
                yield program.create_missing(node, text)
            reported.add(result.missing_path)
    yield from _check_imports(program)
    yield from _check_calls(program, scopes)
    yield from _check_members(program, scopes)


def is_unused_import(node: ast.AST, used_names: set[str]) -> bool:
    """Returns whether `node` is an import alias whose variable is not in `used_names`."""
    if not isinstance(node, ast.alias) or node.name == "*":
        return False
    variable = node.asname or node.name
    return variable.isidentifier() and variable not in used_names


def _describe_missing(result: Resolution, path: str) -> str:
    """Returns the message for the missing `path`: why it is omitted, or a similar name."""
    is_moved = out_of_scope.resolve_moved_path(path) != path
    if reason := out_of_scope.get_absence_reason(path if is_moved else result.missing_path):
        return f"{result.missing_path}: {reason}"
    public_names = [
        name for name in (*dir(result.value), *_list_submodules(result.value)) if name[0] != "_"
    ]
    hint = messages.format_suggestion(result.missing_path.rpartition(".")[2], public_names)
    return f"{result.missing_path} does not exist.{hint}{_MISSING_NAME_HINT}"


def _resolve_package_object(path: str | None) -> object:
    """Returns the object of this package at the dotted `path`, or None."""
    if (
        path is None
        or not _is_package_path(path)
        or "()" in path
        or resolve_path(path).missing_path
    ):
        return None
    return resolve_path(path).value


def _check_imports(program: Program) -> Iterator[Finding]:
    """Yields a finding where `import a.b` or `from a.b import c` names a non-module `b`."""
    for node in ast.walk(program.tree):
        paths = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and not node.level:
            paths = [str(node.module)]
        for path in filter(_resolve_package_object, paths):
            try:
                importlib.import_module(path)
            except ModuleNotFoundError:
                owner, _, name = path.rpartition(".")
                hint = f"Write `from {owner} import {name}`."
                yield program.create_missing(node, f"{path} is not a module of its own. {hint}")


def _check_calls(program: Program, scopes: Scopes) -> Iterator[Finding]:
    """Yields a finding for each keyword argument that this package's callee does not accept."""
    for node in ast.walk(program.tree):
        if isinstance(node, ast.Call) and node.keywords:
            path = scopes.resolve_name(node.func)
            callee = _resolve_package_object(path)
            if not callable(callee) or not _is_package_path(getattr(callee, "__module__", None)):
                continue
            try:
                parameters = inspect.signature(callee).parameters
            except ValueError:  # It inherits the constructor of a built-in class.
                continue
            if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                continue
            for keyword in node.keywords:
                if keyword.arg and keyword.arg not in parameters:
                    hint = messages.format_suggestion(keyword.arg, parameters) or " Remove it."
                    yield program.create_missing(
                        keyword, f"{path} has no argument {keyword.arg}.{hint}"
                    )


def _check_members(program: Program, scopes: Scopes) -> Iterator[Finding]:
    """Yields warnings for unknown attributes of this package's classes and their subclasses."""
    nodes = list(ast.walk(program.tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    classes = [scope for scope in scopes.all if isinstance(scope.node, ast.ClassDef)]
    defined.update(*(scope.values for scope in classes))

    owners = {}
    for node in attributes:
        if (path := scopes.resolve_name(node.value)) and path.endswith("()"):
            owners[node] = _resolve_package_object(path.removesuffix("()"))
    for subclass in nodes:  # Outer classes come first, so an inner class overrides them.
        if isinstance(subclass, ast.ClassDef):
            base = (
                _resolve_package_object(scopes.resolve_name(subclass.bases[0]))
                if len(subclass.bases) == 1
                else None
            )
            for child in ast.walk(subclass):
                match child:
                    case ast.Attribute(ast.Name("self") | ast.Call(ast.Name("super"))):
                        if isinstance(child.ctx, ast.Load):
                            owners[child] = base

    for node, owner in owners.items():
        if not isinstance(owner, type) or _may_have_attribute(owner, node.attr):
            continue
        name = f"{owner.__name__}.{node.attr}"
        if isinstance(node.ctx, ast.Store) and node.attr.startswith("_"):
            hint = "Pass the value to the constructor, as a tf.Variable if it has to change."
            yield program.create_warning(
                node, f"{name} is not read here, so this does nothing. {hint}"
            )
        elif node.attr not in defined:
            hint = "Keep your own copy of the value, or use a public member."
            yield program.create_warning(node, f"{name} does not exist, unless you set it. {hint}")


def _may_have_attribute(cls: type, name: str) -> bool:
    """Returns whether `cls` has the attribute `name`, or a method that may set it."""
    if hasattr(cls, name) or hasattr(cls, "__getattr__"):
        return True
    members = (member for base in cls.__mro__ for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    # The keywords of `vars(self).update(...)` are a tuple among the constants.
    keywords = [
        constant for code in codes for constant in code.co_consts if isinstance(constant, tuple)
    ]
    return any(name in names for names in (*(code.co_names for code in codes), *keywords))
