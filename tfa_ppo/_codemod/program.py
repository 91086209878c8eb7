"""A parsed source file, and the findings reported about it."""

import ast
import dataclasses
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A diagnostic. `missing` and `error` prevent the program from running; `warning` may."""

    cell: int  # 1-based in a notebook, and 0 in other files.
    line: int  # 1-based, or 0 for the whole file.
    severity: Literal["missing", "error", "warning"]
    text: str

    def format_line(self, path: str) -> str:
        """Returns the report line for this finding in the file `path`."""
        cell = f":cell {self.cell}" if self.cell else ""
        line = f":{self.line}" if self.line else ""
        return f"{path}{cell}{line}: {self.severity}: {self.text}"


@dataclasses.dataclass
class Program:
    """The syntax tree of a whole file. Shell lines and gin strings appear as string literals.

    Attributes:
        tree: The statements of the file, or of all its cells.
        cells: The cell number of each node of a notebook.
        offsets: The byte offset of each node that starts with `tf_agents` or `reverb`.
        parse_errors: A finding for the file, or each cell, that could not be parsed.
    """

    tree: ast.Module = dataclasses.field(default_factory=lambda: ast.Module([], []))
    cells: dict[ast.AST, int] = dataclasses.field(default_factory=dict)
    offsets: dict[ast.AST, int] = dataclasses.field(default_factory=dict)
    parse_errors: list[Finding] = dataclasses.field(default_factory=list)

    def create_missing(self, node: ast.AST, text: str) -> Finding:
        """Returns a finding of severity "missing" with `text`, at the location of `node`."""
        return self.create_warning(node, text)._replace(severity="missing")

    def create_warning(self, node: ast.AST, text: str) -> Finding:
        """Returns a finding of severity "warning" with `text`, at the location of `node`."""
        return Finding(self.cells.get(node, 0), getattr(node, "lineno", 0), "warning", text)
