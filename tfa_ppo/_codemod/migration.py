"""The migration of one file: its new bytes, its findings and its diff."""

import ast
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from tfa_ppo._codemod import api_checks, dependency_checks, diffs, readers, rewriting
from tfa_ppo._codemod.program import Finding, Program
from tfa_ppo._codemod.scopes import Scopes
from tfa_ppo._tf_agents_compat import out_of_scope


@dataclasses.dataclass(frozen=True)
class Migration:
    """The planned change to the file `path`, from the content `old` to `new`."""

    path: Path
    old: bytes
    new: bytes
    findings: list[Finding]

    def format_diff(self) -> str:
        """Returns a unified diff. For a notebook it covers each code cell, without outputs."""
        if self.path.suffix.lower() != ".ipynb":
            return diffs.format_diff(str(self.path), self.old, self.new)
        old, new = readers.read_code_cells(self.old), readers.read_code_cells(self.new)
        return "".join(
            diffs.format_diff(
                f"{self.path}:cell {cell_number}",
                _encode_cell(old[cell_number]),
                _encode_cell(new[cell_number]),
            )
            for cell_number in old
        )


def plan_migration(path: Path) -> Migration:
    """Reads the file `path` and computes its migration, without writing anything."""
    old, suffix = path.read_bytes(), path.suffix.lower()
    replacements = dict(rewriting.REPLACEMENTS)
    has_local_reverb = any(
        os.path.isfile(directory / module_path)
        for directory in path.resolve().parents
        for module_path in ("reverb.py", "reverb/__init__.py")
    )
    if has_local_reverb:
        del replacements["reverb"]
    program = readers.parse_file(suffix, old)
    scopes = Scopes(program.tree)
    new = rewriting.rewrite_source(old, program, scopes, replacements, path.parent)
    if new != old:
        # The findings are about the result, so they are the same before and after `--write`.
        program = readers.parse_file(suffix, new)
        scopes = Scopes(program.tree)
    findings = {
        *program.parse_errors,
        *_report_unchanged_uses(program, scopes, has_local_reverb),
        *api_checks.collect_findings(program, scopes),
        *dependency_checks.collect_findings(program, scopes),
    }
    return Migration(path, old, new, sorted(findings))


def _report_unchanged_uses(
    program: Program, scopes: Scopes, has_local_reverb: bool
) -> Iterator[Finding]:
    """Yields a finding for each use of `tf_agents` or `reverb` that was not rewritten."""
    retained_aliases: set[ast.AST] = set()
    used_names = {node.id for node in ast.walk(program.tree) if isinstance(node, ast.Name)}
    for node in ast.walk(program.tree):
        if paths := rewriting.find_retained_paths(node):
            aliases = node.names if isinstance(node, ast.ImportFrom) else [node]
            retained_aliases.update(aliases)
            reason = out_of_scope.get_absence_reason(paths[0].replace("tf_agents", "tfa_ppo", 1))
            text = f"this import is left unchanged. {reason}"
            if len(paths) < len(aliases):
                text += " To migrate its other names, import them in a separate statement."
            elif all(api_checks.is_unused_import(alias, used_names) for alias in aliases):
                text += api_checks.UNUSED_IMPORT_HINT
            yield program.create_missing(node, text)
    for node, path in api_checks.find_uses(program, scopes):
        if node in retained_aliases:
            continue
        root = path.partition(".")[0]
        if isinstance(node, ast.alias) and node.name == "tf_agents" != path:
            text = "this imports tf_agents from another module, which renames it. Import tfa_ppo."
            yield program.create_warning(node, text)
        if isinstance(node, ast.Attribute) or root not in rewriting.REPLACEMENTS:
            continue
        if root == "reverb" and has_local_reverb:
            yield program.create_warning(
                node, "left unchanged: the project has its own reverb module."
            )
        else:
            text = f"{root} contains escape sequences. Rename it manually."
            yield program.create_warning(node, text)._replace(severity="error")


def _encode_cell(cell: str) -> bytes:
    """Returns the source `cell` as UTF-8, with one newline in place of trailing whitespace."""
    return f"{cell.rstrip()}\n".encode(errors="backslashreplace")
