"""Rewrites a program's imports to this package, preserving line numbers."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path

from tfa_ppo._codemod.program import Program
from tfa_ppo._codemod.scopes import Scopes
from tfa_ppo._tf_agents_compat import out_of_scope

REPLACEMENTS = {"tf_agents": "tfa_ppo", "reverb": "tfa_ppo.reverb"}
_IMPORT_REVERB = "from tfa_ppo import reverb"

# Their first argument is a path that they import.
_IMPORT_FUNCTIONS = (
    "importlib.import_module",
    "importlib.util.find_spec",
    "mock.patch",
    "pytest.importorskip",
    "unittest.mock.patch",
)


def find_import_strings(program: Program, scopes: Scopes) -> Iterator[ast.Constant]:
    """Yields the string literals that name a module, as in importlib calls or `sys.modules[]`."""
    for node in ast.walk(program.tree):
        candidates: list[ast.expr] = []
        if isinstance(node, ast.Call) and scopes.resolve_name(node.func) in _IMPORT_FUNCTIONS:
            candidates = [*node.args[:2], *(keyword.value for keyword in node.keywords)]
            if (
                scopes.resolve_name(node.func) != "importlib.import_module"
            ):  # It also takes a package.
                candidates = candidates[:1]
        elif isinstance(node, ast.Subscript) and scopes.resolve_name(node.value) == "sys.modules":
            candidates = [node.slice] if isinstance(node.ctx, ast.Load) else []
        elif _is_builtin_import(node):
            candidates = node.args[:1]  # type: ignore[attr-defined]
        for text in candidates:
            while isinstance(text, ast.BinOp):  # Only the start matters.
                text = text.left
            if isinstance(text, ast.JoinedStr) and text.values:
                text = text.values[0]
            if not (isinstance(text, ast.Constant) and isinstance(text.value, str)):
                continue
            # `__import__("a.b")` returns `a`, so `reverb` cannot move into a package.
            if not (_is_builtin_import(node) and text.value.startswith("reverb")):
                yield text


def _is_builtin_import(node: ast.AST) -> bool:
    """Whether `node` is a call of `__import__`."""
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "__import__"


def rewrite_source(
    data: bytes, program: Program, scopes: Scopes, replacements: Mapping[str, str], directory: Path
) -> bytes:
    """Returns `data` with each use of a package in `replacements` renamed.

    Args:
        data: The content of the file.
        program: The parsed `data`.
        scopes: The scopes of `program.tree`.
        replacements: Maps an old top-level package to its new dotted path.
        directory: The file's directory, which is searched for copies of TF-Agents' examples.
    """
    edits = {}
    for node, package, replacement in _find_edits(program, scopes, replacements):
        if node not in program.offsets or find_retained_paths(node):
            continue
        start = program.offsets[node]
        end = start + len(package)
        for old_text, new_text in _find_relocations(node, directory):
            import_start = start - old_text.index(package)
            if data.startswith(old_text.encode(), import_start):
                start, end, replacement = import_start, import_start + len(old_text), new_text
        if replacement == _IMPORT_REVERB:
            # The usual spelling, if `import` directly precedes the package name.
            if data.endswith(b"import ", 0, start):
                start -= len("import ")
            else:
                replacement = f"{replacements[package]} as {package}"
        edits[start, end] = replacement.encode()
    chunks: list[bytes] = []
    offset = 0
    for (start, end), text in sorted(edits.items()):
        chunks += (data[offset:start], text)
        offset = end
    return b"".join((*chunks, data[offset:]))


def find_retained_paths(node: ast.AST) -> list[str]:
    """Returns the paths for which an import stays unchanged, because only TF-Agents has them."""
    match node:
        case ast.alias(name=str(path), asname=str()):
            paths = [path]
        case ast.ImportFrom(module=str(module), level=0):
            paths = [f"{module}.{alias.name}".removesuffix(".*") for alias in node.names]
        case _:
            return []
    return [path for path in paths if out_of_scope.requires_tf_agents(path)]


def _find_relocations(node: ast.AST, directory: Path) -> Iterator[tuple[str, str]]:
    """Yields `(old_text, new_text)` for the start of an import whose module has moved.

    Early TF-Agents releases had some modules under other paths. Also, a copy of a TF-Agents example
    imports its sibling files from the package, although they were copied to `directory` too.
    """
    match node:
        case ast.alias(name=str(module), asname=str()):
            names = []
        case ast.ImportFrom(module=str(module)):
            names = [alias.name for alias in node.names]
        case _:
            return
    root, _, path = module.partition(".")
    if root != "tf_agents":
        return
    new_path, module_name = f"tfa_ppo.{path}", module.rpartition(".")[2]
    new_modules = {
        out_of_scope.resolve_moved_path(f"{new_path}.{name}").rpartition(".")[0]
        for name in names or ["_"]
    }
    if path and len(new_modules) == 1 and new_modules != {new_path}:
        yield module, new_modules.pop()
    elif "examples" in path.split(".") and out_of_scope.get_absence_reason(new_path):
        if (directory / f"{module_name}.py").is_file():
            yield module, module_name
        elif names and all((directory / f"{name}.py").is_file() for name in names):
            yield f"from {module} import {names[0]}", f"import {names[0]}"


def _find_edits(
    program: Program, scopes: Scopes, replacements: Mapping[str, str]
) -> Iterator[tuple[ast.AST, str, str]]:
    """Yields `(node, package, replacement)` for each node that starts with a package to rename."""
    can_rename = _can_rename_variable(program, scopes)

    def find_replacement(node: ast.AST, path: str) -> Iterator[tuple[ast.AST, str, str]]:
        if (package := path.partition(".")[0]) in replacements:
            yield node, package, replacements[package]

    for text in find_import_strings(program, scopes):
        yield from find_replacement(text, str(text.value))
    for node in ast.walk(program.tree):
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from find_replacement(node, node.module)
        elif isinstance(node, ast.Name) and node.id == "tf_agents" and can_rename:
            if all(value == "tf_agents" for value in scopes.get_bindings(node)):
                yield from find_replacement(node, node.id)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                for _, package, replacement in find_replacement(alias, alias.name):
                    if alias.asname or (can_rename and package == "tf_agents"):
                        yield alias, package, replacement
                    elif alias.name != package:
                        yield alias, package, f"{replacement} as {package}, {replacement}"
                    elif package == "reverb" and len(node.names) == 1:
                        yield alias, package, _IMPORT_REVERB
                    else:
                        yield alias, package, f"{replacement} as {package}"


def _can_rename_variable(program: Program, scopes: Scopes) -> bool:
    """Returns whether the variable `tf_agents` can become `tfa_ppo` without a name conflict.

    If not, the import keeps the variable's name with `as`.
    """
    for node in ast.walk(program.tree):
        match node:
            case ast.alias(asname="tf_agents"):
                return False
            case ast.Assign(targets=[ast.Name("__all__")]) if "'tf_agents'" in ast.dump(node):
                return False
    for scope in scopes.all:
        if any(value != "tfa_ppo" for value in scope.values.get("tfa_ppo", ())):
            return False
        imported = {value == "tf_agents" for value in scope.values.get("tf_agents", ())}
        is_function = isinstance(scope.node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        is_unambiguous = len(imported) < 2 if is_function else False not in imported
        if not is_unambiguous or (imported and isinstance(scope.node, ast.ClassDef)):
            return False
    return "tf_agents" not in scopes.nonlocal_names
