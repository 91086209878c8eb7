"""Converts IPython's syntax to Python in one pass. Every line keeps its line number."""

import contextlib
import re
import textwrap
import tokenize
import warnings
from collections.abc import Iterator

_PYTHON_CELL_MAGIC = re.compile(r"%%(capture|debug|file|prun|python|time|writefile .*\.py\b)")
_ASSIGNMENT = r"\s*+(?:[\w, ]++=\s*+)?"
# A magic that runs the rest of its line as Python.
_TIMING_MAGIC = re.compile(rf"({_ASSIGNMENT})%(?:time|timeit|prun)(?: +-[nrl] *\d+| +-[oq])* +")
_MAGIC = re.compile(
    rf"""
    {_ASSIGNMENT}[!%?]
    | [^\#'"(]*\?\s*$  # A help request.
    # A shell command without `!`, unless the next token makes it a variable, as in `env = f(`.
    | \s*+(pip|conda|cd|ls|mkdir|rm|cat|env)\ ++(?![=(\[,:]|[-+*/%@&|^<>]+[= ]|\.\w+\()
    """,
    re.VERBOSE,
)


def convert_to_python(source: str) -> str:
    """Returns `source` with each shell line, magic and help request as a string literal."""
    lines = textwrap.dedent(re.sub(r"\r\n?", "\n", source)).split("\n")
    stripped_source = source.lstrip()
    if stripped_source.startswith("%%") and not _PYTHON_CELL_MAGIC.match(stripped_source):
        return "\n".join(map(repr, lines))
    is_statement_start = True

    def generate_lines() -> Iterator[str]:
        nonlocal is_statement_start
        for index in range(len(lines)):
            if is_statement_start:
                _convert_statement(lines, index)
                is_statement_start = lines[index].lstrip()[:1] in ("", "#")
            yield f"{lines[index]}\n"

    # The tokenizer reads a line only after yielding the previous line's tokens. So a `!` or `%`
    # inside brackets or a string is never taken for a magic. The parser reports syntax errors.
    with (
        contextlib.suppress(tokenize.TokenError, SyntaxError),
        warnings.catch_warnings(action="ignore"),
    ):
        for token in tokenize.generate_tokens(generate_lines().__next__):
            is_statement_start |= token.type == tokenize.NEWLINE
    return "\n".join(lines)


def _convert_statement(lines: list[str], start: int) -> None:
    """Converts, in place, the statement that begins at `lines[start]` if it is IPython's."""
    line = lines[start]
    if match := _TIMING_MAGIC.match(line):
        line = lines[start] = match[1] + line[match.end() :]
    if not _MAGIC.match(line):
        return
    indent = line.removesuffix(line.lstrip())
    for index in range(start, len(lines)):
        is_continued = lines[index].endswith("\\")
        lines[index] = indent + repr(lines[index])
        if not is_continued:
            break
