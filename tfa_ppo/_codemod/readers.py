"""Parses Python files, notebooks and gin files into the same kind of tree. Nothing is run."""

import ast
import importlib.util
import io
import itertools
import json
import keyword
import re
import tokenize
import warnings
from collections.abc import Callable, Iterator
from typing import Literal

from tfa_ppo._codemod import ipython_syntax, offset_markers
from tfa_ppo._codemod.program import Finding, Program

# Python's parser raises one of the last two for nesting that is too deep.
_PARSE_ERRORS = (SyntaxError, tokenize.TokenError, ValueError, RecursionError, MemoryError)
_MIGRATED_IMPORT = re.compile(r"\btf_agents\b|\b(import|from) reverb\b")


def parse_file(suffix: str, data: bytes) -> Program:
    """Parses a file. Unparsable parts are left out of the tree and listed in `parse_errors`.

    Args:
        suffix: The lowercase file extension, a key of `READERS`.
        data: The content of the file.
    """
    program, encoding = Program(), json.detect_encoding(data)
    try:
        if suffix != ".txt" and not encoding.startswith("utf-8"):
            # Python, Jupyter and gin cannot read such a file either.
            raise ValueError(f"it is encoded in {encoding.upper()}; save it as UTF-8")
        READERS[suffix](offset_markers.add_markers(data), program)
    except _PARSE_ERRORS as error:
        text = _decode(data)
        program.parse_errors.append(_create_parse_finding(error, text.replace("\\n", "\n"), cell=0))
    _parse_quoted_annotations(program)
    program.offsets = offset_markers.extract_offsets(program.tree)
    return program


def _decode(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), "replace")


def _create_parse_finding(error: Exception, text: str, cell: int) -> Finding:
    """Returns the finding for a parse `error` in `text`: an error if it needs migration."""
    line, reason = 0, str(error)
    if isinstance(error, SyntaxError | json.JSONDecodeError):
        line, reason = error.lineno or 0, error.msg
    elif isinstance(error, tokenize.TokenError):
        reason, (line, _) = error.args
    severity: Literal["error", "warning"] = "warning"
    if _MIGRATED_IMPORT.search(offset_markers.strip_markers(text)):
        severity = "error"
    hint = f"This {'cell' if cell else 'file'} is left unchanged; fix it and run again."
    return Finding(
        cell, line, severity, f"cannot be parsed ({offset_markers.strip_markers(reason)}). {hint}"
    )


def _parse(source: str | bytes) -> list[ast.stmt]:
    with warnings.catch_warnings(action="ignore"):  # Such as those about escapes in strings.
        return ast.parse(source).body


def _set_line_number(statement: ast.stmt, line: int) -> ast.stmt:
    """Sets `lineno` of every node of `statement` to `line`, and returns `statement`."""
    for node in ast.walk(statement):
        node.lineno = line  # type: ignore[attr-defined]
    return statement


def _parse_quoted_annotations(program: Program) -> None:
    """Appends each annotation like `"tf_agents.a.B"` as a statement, so it counts as a use."""
    for owner in list(ast.walk(program.tree)):
        annotation = getattr(owner, "annotation", None) or getattr(owner, "returns", None)
        for node in ast.walk(annotation) if annotation else ():
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and "." in node.value:
                try:
                    statements = [
                        _set_line_number(statement, node.lineno) for statement in _parse(node.value)
                    ]
                except _PARSE_ERRORS:
                    continue
                node.value = ""
                _append_statements(program, statements, program.cells.get(node, 0))


def _append_statements(program: Program, statements: list[ast.stmt], cell: int = 0) -> None:
    """Appends `statements` to `program.tree`, and records a non-zero `cell` for their nodes."""
    program.tree.body += statements
    if cell:
        program.cells |= {node: cell for statement in statements for node in ast.walk(statement)}


def _read_python(data: bytes, program: Program) -> None:
    """Appends the statements of `data` to `program`, retrying with IPython's syntax."""
    try:
        _append_statements(program, _parse(data))
    except SyntaxError:  # A script exported from a notebook keeps its shell lines and magics.
        _append_statements(program, _parse_ipython(importlib.util.decode_source(data)))


def read_code_cells(data: bytes) -> dict[int, str]:
    """Returns the source of a notebook's code cells, by 1-based position among all cells."""
    notebook = json.loads(data)
    try:
        # Format 3 has its cells in worksheets, and calls their source `input`.
        cells = [
            cell
            for worksheet in notebook.get("worksheets", [notebook])
            for cell in worksheet["cells"]
        ]
        return {
            cell_number: "".join(cell.get("source") or cell.get("input") or "")
            for cell_number, cell in enumerate(cells, 1)
            if cell["cell_type"] == "code"
        }
    except AttributeError, KeyError, TypeError:
        raise ValueError("it is not a Jupyter notebook") from None


def _read_notebook(data: bytes, program: Program) -> None:
    """Appends each code cell in `data` to `program`, or records the cell's parse error."""
    for cell_number, source in read_code_cells(data).items():
        try:
            _append_statements(program, _parse_ipython(source), cell_number)
        except _PARSE_ERRORS as error:
            program.parse_errors.append(_create_parse_finding(error, source, cell_number))


def _parse_ipython(source: str) -> list[ast.stmt]:
    return _parse(ipython_syntax.convert_to_python(source))


def _read_gin(data: bytes, program: Program) -> None:
    """Appends, for each gin statement, Python code that imports or uses the same names."""
    text = io.StringIO(_decode(data), newline=None)
    ignored_types = (
        tokenize.COMMENT,
        tokenize.NL,
        tokenize.INDENT,
        tokenize.DEDENT,
        tokenize.ENDMARKER,
    )
    tokens = [
        token
        for token in tokenize.generate_tokens(text.readline)
        if token.type not in ignored_types
    ]
    statements = []
    for is_end, group in itertools.groupby(tokens, lambda token: token.type == tokenize.NEWLINE):
        for line, code in () if is_end else _translate_gin_statement(list(group)):
            try:
                statements += [_set_line_number(statement, line) for statement in _parse(code)]
            except SyntaxError as error:
                error.lineno = line
                raise
    _append_statements(program, statements)


def _translate_gin_statement(tokens: list[tokenize.TokenInfo]) -> Iterator[tuple[int, str]]:
    """Yields `(line_number, python_code)` for each name or string in a gin statement."""
    if tokens[0].string in ("import", "from"):
        yield tokens[0].start[0], " ".join(token.string for token in tokens)
        return
    token_groups = [
        list(token_group)
        for _, token_group in itertools.groupby(
            tokens, lambda token: token.type == tokenize.NAME or token.string == "." or token.start
        )
    ]
    for index, token_group in enumerate(token_groups):
        line, code = token_group[0].start[0], "".join(token.string for token in token_group)
        previous_token = token_groups[index - 1][0].string if index else ""
        next_token = token_groups[index + 1][0].string if index + 1 < len(token_groups) else ""
        if token_group[0].type == tokenize.STRING:
            yield line, code
        elif token_group[0].type == tokenize.NAME and previous_token != "%" and next_token != "/":
            selector, _, parameter = code.rpartition(".") if next_token == "=" else (code, "", "")
            # A few classes are registered as `tf_agents.Name`, which is no path and stays.
            components = selector.split(".")
            is_path = len(components) > (
                2 if offset_markers.strip_markers(components[0]) == "tf_agents" else 1
            )
            if is_path and not any(map(keyword.iskeyword, components)):
                is_checked = parameter and not keyword.iskeyword(parameter)
                yield line, f"{selector}({parameter}=0)" if is_checked else selector


def _read_requirements(data: bytes, program: Program) -> None:
    """Appends each line of a requirements file as the string of a `pip install` command."""
    lines = enumerate(_decode(data).splitlines(), 1)
    commands = {line_number: f"pip install {line.partition('#')[0]}" for line_number, line in lines}
    _append_statements(
        program, [_set_line_number(ast.Expr(ast.Constant(text)), n) for n, text in commands.items()]
    )


READERS: dict[str, Callable[[bytes, Program], None]] = {
    ".py": _read_python,
    ".ipynb": _read_notebook,
    ".gin": _read_gin,
    ".txt": _read_requirements,
}
