"""Resolves the names in a program by Python's scoping rules."""

import ast
import collections
import dataclasses
from collections.abc import Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAX_ALIAS_DEPTH = 40  # Stops at cycles such as `a = b; b = a`.

# What a name is bound to: an imported path, an assigned expression, or None if unknown.
Value = str | ast.expr | None


@dataclasses.dataclass
class Scope:
    node: ast.AST
    parent: "Scope | None"
    values: dict[str, set[Value]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(set)
    )


class Scopes:
    """The scopes of one syntax tree."""

    def __init__(self, tree: ast.Module) -> None:
        self.all = [Scope(tree, None)]
        self.nonlocal_names: set[str] = set()  # The names in `global` and `nonlocal` statements.
        self._scope_by_node: dict[ast.AST, Scope] = {}
        self._attributes: dict[str, set[Value]] = collections.defaultdict(set)
        self._assigned: dict[ast.AST, ast.expr] = {}
        pending: list[tuple[ast.AST, Scope]] = [(tree, self.all[0])]
        while pending:
            node, scope = pending.pop()
            self._scope_by_node[node] = scope
            self._record_bindings(node, scope)
            pending += self._iterate_children(node, scope)

    def get_bindings(self, name: ast.Name) -> set[Value]:
        """Returns every value that is bound to the variable `name` in its scope."""
        scope: Scope | None = self._scope_by_node[name]
        while scope:
            visible = scope is self._scope_by_node[name] or not isinstance(scope.node, ast.ClassDef)
            if visible and name.id in scope.values:
                return scope.values[name.id]
            scope = scope.parent
        return set()

    def resolve_name(self, node: ast.AST, depth: int = 0) -> str | None:
        """Returns the dotted import path of the expression `node`, or None if it is ambiguous.

        The path `a.B()` denotes an instance of `a.B`. `depth` is the recursion depth.
        """
        if depth > _MAX_ALIAS_DEPTH:
            return None
        if isinstance(node, ast.Call):
            callee = self.resolve_name(node.func, depth + 1)
            return callee and f"{callee}()"
        if isinstance(node, ast.Attribute):
            if owner := self.resolve_name(node.value, depth + 1):
                return f"{owner}.{node.attr}"
            values = self._attributes.get(_get_self_attribute(node), set())
        elif isinstance(node, ast.Name):
            values = {None} if node.id in self.nonlocal_names else self.get_bindings(node)
            if not values and node.id in ("tf_agents", "tfa_ppo"):
                return node.id  # It came with `import *`, or this is a gin file.
        else:
            return None
        if len(values) != 1:
            return None
        (value,) = values
        return self.resolve_name(value, depth + 1) if isinstance(value, ast.expr) else value

    def _record_bindings(self, node: ast.AST, scope: Scope) -> None:
        """Records the names that `node` binds in `scope`, and the `self` attributes it assigns."""
        match node:
            case ast.Import():
                for alias in node.names:
                    root = alias.name.partition(".")[0]
                    scope.values[alias.asname or root].add(alias.name if alias.asname else root)
            case ast.ImportFrom():
                for alias in node.names:
                    path = None if node.level else f"{node.module}.{alias.name}"
                    scope.values[alias.asname or alias.name].add(path)
            case ast.Assign():
                self._assigned |= dict.fromkeys(node.targets, node.value)
            case ast.Name(ctx=ast.Store()):
                scope.values[node.id].add(self._assigned.get(node))
            case ast.Attribute(ctx=ast.Store()) if name := _get_self_attribute(node):
                self._attributes[name].add(self._assigned.get(node))
            case ast.Global() | ast.Nonlocal():
                self.nonlocal_names.update(node.names)
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
                | ast.MatchMapping(rest=str(name))
            ):
                scope.values[name].add(None)

    def _iterate_children(self, node: ast.AST, outer: Scope) -> Iterator[tuple[ast.AST, Scope]]:
        """Yields each child of `node` with its scope, and creates the scope that `node` opens.

        Decorators, defaults, annotations and base classes belong to the `outer` scope.
        """
        children = list(ast.iter_child_nodes(node))
        inner_nodes: set[ast.AST] = set()
        inner = outer
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef, *_COMPREHENSIONS)):
            inner = Scope(node, outer)
            self.all.append(inner)
            if isinstance(node, _COMPREHENSIONS):
                inner_nodes = set(children)
            else:
                inner_nodes = {node.body} if isinstance(node, ast.Lambda) else {*node.body}
        if isinstance(node, _FUNCTIONS):
            for argument in ast.iter_child_nodes(node.args):
                if isinstance(argument, ast.arg):
                    inner.values[argument.arg].add(None)
        return ((child, inner if child in inner_nodes else outer) for child in children)


def _get_self_attribute(node: ast.Attribute) -> str:
    """Returns "x" for `self.x`, and "" for any other attribute."""
    return node.attr if isinstance(node.value, ast.Name) and node.value.id == "self" else ""
