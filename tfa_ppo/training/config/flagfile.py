"""A tolerant flagfile parser, and a writer whose output parses back exactly."""

import codecs
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tfa_ppo._storage.migrations import settings as settings_migrations
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import stored_text

_MAX_BYTES = 1 << 20
# The flagfile of a run or a search -> the file that identifies such a directory.
_STORED_FLAGFILES = {"flags.txt": "run.json", "best.flags": "tuning.json"}
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Word processors turn "--" into a dash, and straight quotes into curly ones.
_DASHES = "(?:--?|[\u2013\u2014]-?)"
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_INVISIBLE_CHARACTERS = "\ufeff\u200b\x1a"
_NAME = re.compile(rf"{_DASHES}([A-Za-z][\w-]*)(?:(\s*=)|(?=\s|$))")
_LINE_END = re.compile(r"\s*(?:\\\s*)?(?:$|#|//)")
_VALUE_END = re.compile(r"\s+(?:#|//|\\\s*$|(?:--|[\u2013\u2014]-?)[A-Za-z])|\s*$")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_ESCAPED = re.compile(r"\$'((?:[^'\\]|\\U(?:000[0-9a-f]|0010)[0-9a-f]{4})*)'")


class Entry(NamedTuple):
    """One flag.

    Attributes:
        name: The flag's name, without dashes.
        value: Its text, or None for a bare `--name`.
        location: The file and line, as a prefix for error messages.
    """

    name: str
    value: str | None
    location: str = ""


def read(path: str | os.PathLike[str], _parents: tuple[Path, ...] = ()) -> list[Entry]:
    """Returns the migrated flags of a file in order, with each `--flagfile` expanded.

    Args:
        path: The flagfile. An included file is looked up in the working directory, as absl does,
            then in the directory of `path`.
        _parents: The files that are including this one, to detect a cycle.
    """
    file = Path(os.path.expanduser(path))
    text = _read_text(file)
    if file.resolve() in _parents:
        raise UserError(f"The flagfile {file} includes itself.")
    entries = []
    flags = settings_migrations.migrate_flagfile(file, parse(text, str(file)))
    for entry in map(Entry._make, flags):
        if entry.name != "flagfile":
            entries.append(entry)
        elif not entry.value:
            raise UserError(f"{entry.location}--flagfile needs a path.")
        else:
            sibling = file.parent / entry.value
            use_sibling = not os.path.exists(entry.value) and os.path.exists(sibling)
            try:
                entries += read(
                    sibling if use_sibling else entry.value, (*_parents, file.resolve())
                )
            except UserError as error:
                raise UserError(f"{entry.location}{error}") from None
    if not entries:
        logging.getLogger(__name__).warning("The flagfile %s holds no flags.", file)
    if file.name in _STORED_FLAGFILES and file.with_name(_STORED_FLAGFILES[file.name]).is_file():
        return [_mark_stored(entry, file.parent) for entry in entries]
    return entries


def _mark_stored(entry: Entry, directory: Path) -> Entry:
    """Marks the value of `entry` as read from a run or search in `directory`."""
    if entry.name in ("policy", "space"):  # They name code too, and training never stores them.
        raise UserError(
            f"{entry.location}pass --{entry.name} on the command line, not in this file."
        )
    return entry._replace(value=stored_text.mark_setting(entry.name, entry.value, directory))


def parse(text: str, source: str) -> list[Entry]:
    """Returns the flags in `text`. Error messages call the text `source`."""
    entries = []
    for line_number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        location = f"{source}, line {line_number}: "
        rest = line.strip().strip(_INVISIBLE_CHARACTERS)
        while not _LINE_END.match(rest):
            entry, rest = _parse_flag(rest.lstrip(), location)
            entries.append(entry)
    return entries


def render(flags: Mapping[str, str]) -> str:
    """Returns a flagfile that `parse` reads back as exactly `flags`."""
    return "".join(f"--{name}={_quote_value(value)}\n" for name, value in flags.items())


def _read_text(file: Path) -> str:
    """Decodes `file` as UTF-8, -16 or -32; raises a `UserError` if unreadable or too large."""
    try:
        with open(file, "rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UserError(f"Cannot read the flagfile {str(file)!r}: {reason}.") from None
    if len(data) > _MAX_BYTES:
        raise UserError(f"{file} is over 1 MB, too large to be a flagfile.")
    encoding = next(
        (name for byte_order_mark, name in _ENCODINGS if data.startswith(byte_order_mark)), "utf-8"
    )
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    # Bytes of a legacy code page are harmless in a comment; `_parse_flag` rejects them in a value.
    return data.decode(encoding, errors="replace")


def _parse_flag(text: str, location: str) -> tuple[Entry, str]:
    """Returns the flag at the start of `text`, and the remaining text."""
    match = _NAME.match(text)
    if not match:
        raise UserError(f"{location}expected --name=value or a # comment, but found {text[:60]!r}.")
    name, rest = match[1].replace("-", "_"), text[match.end() :]
    if _VALUE_END.match(rest):
        return Entry(name, "" if match[2] else None, location), rest
    value, remainder = _parse_value(rest.lstrip(), location)
    if "\ufffd" in rest[: len(rest) - len(remainder)]:
        raise UserError(
            f"{location}the value of --{name} is not UTF-8 text. Save the file as UTF-8."
        )
    return Entry(name, value, location), remainder


def _parse_value(text: str, location: str) -> tuple[str, str]:
    """Returns the unquoted value at the start of `text`, and the remaining text."""
    if escaped := _ESCAPED.match(text):
        value = re.sub(r"\\U(.{8})", lambda code: chr(int(code[1], 16)), escaped[1])
        return value, text[escaped.end() :]
    if text[0] in _QUOTES:
        # No escapes, so that "C:\new" is a path: the value ends at the first quote that can end it.
        for closing in re.finditer(_QUOTES[text[0]], text[1:]):
            if _VALUE_END.match(text, closing.end() + 1):
                return text[1 : closing.end()], text[closing.end() + 1 :]
        raise UserError(f"{location}the quote in {text[:60]!r} is not closed at the value's end.")
    index = 0
    while not _VALUE_END.match(text, index):
        string = _STRING.match(text, index) if text[0] == "{" else None
        index = string.end() if string else index + 1
    return text[:index], text[index:]


def _quote_value(value: str) -> str:
    """Returns `value` with the least quoting that parses back unchanged."""
    if value.isprintable():
        for candidate in (value, f"'{value}'"):
            try:
                if [entry.value for entry in parse(f"--x={candidate}", "")] == [value]:
                    return candidate
            except UserError:
                continue
    escaped = (c if c.isprintable() and c not in "'\\\ufffd" else f"\\U{ord(c):08x}" for c in value)
    return f"$'{''.join(escaped)}'"
