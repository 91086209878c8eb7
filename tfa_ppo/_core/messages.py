"""Formats one-line error messages, and escapes user text for display."""

import contextlib
import difflib
import os
import re
import traceback
from collections.abc import Iterable, Iterator

from tfa_ppo.errors import UserError

_ANSI_STYLE = re.compile(r"\x1b\[\d*m")  # Keras messages contain ANSI codes for bold text.
# C0 and C1 controls but tab and line feed; line separators and bidirectional overrides, which
# reorder text in a terminal; surrogates and the two noncharacters, which XML forbids.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_controls(text: str) -> str:
    """Returns `text` with Python's escape sequence for each control character but tab and newline.

    The result is safe on a terminal and in XML, and escaping it again changes nothing.
    """
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_line(text: str) -> str:
    """As `escape_controls`, but also escapes tabs and newlines."""
    return escape_controls(text).replace("\t", r"\t").replace("\n", r"\n")


def format_error_message(error: BaseException) -> str:
    """Returns the error's message on a single line, with control characters escaped."""
    lines = _ANSI_STYLE.sub("", str(error)).splitlines()
    return escape_controls(" ".join(filter(None, map(str.strip, lines))))


def format_error_with_type(error: BaseException) -> str:
    """Returns `Type: message`."""
    return ": ".join(filter(None, [type(error).__name__, format_error_message(error)]))


def format_error_with_location(error: BaseException) -> str:
    """Returns `Type: message (file:line)`, with the innermost line of the traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    location = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return format_error_with_type(error) + location


@contextlib.contextmanager
def wrap_user_errors(prefix: str) -> Iterator[None]:
    """Re-raises an exception from user code in the `with` body as a `UserError`.

    Args:
        prefix: The start of the message, before the exception's type, text and source location.
    """
    try:
        yield
    except UserError, MemoryError:
        raise
    except Exception as error:
        raise UserError(f"{prefix}: {format_error_with_location(error)}") from error


def format_suggestion(
    word: str, candidates: Iterable[str], prefix: str = "", count: int = 1
) -> str:
    """Returns " Did you mean X?" for the names closest to `word`, or "" if none is similar.

    Args:
        word: The unknown name.
        candidates: The valid names.
        prefix: Prepended to each suggested name, such as "--".
        count: The maximum number of suggestions.
    """
    names = {name.lower(): name for name in candidates}
    matches = difflib.get_close_matches(word.lower(), names, n=count, cutoff=0.65)
    matches = matches or [name for name in names if len(word) > 2 and word.lower() in name][:count]
    return (
        f" Did you mean {', '.join(prefix + names[name] for name in matches)}?" if matches else ""
    )
