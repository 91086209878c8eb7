"""Maps nodes of a syntax tree to byte offsets in the source file.

Before a file is parsed, a marker with the byte offset is appended to each `tf_agents` and `reverb`.
Identifiers and strings stay valid, and the parser classifies each occurrence. Encodings, line
endings and JSON escapes therefore never need to be decoded and written back.
"""

import ast
import re

_PACKAGE_NAME = re.compile(rb"tf_agents|reverb")
_MARKER = re.compile(r"_tfaByte\d+_")
_LEADING_MARKER = re.compile(r"(?:tf_agents|reverb)_tfaByte(\d+)_(?:\.|$)")


def add_markers(data: bytes) -> bytes:
    """Returns `data` with an offset marker after each `tf_agents` and `reverb`."""
    return _PACKAGE_NAME.sub(lambda match: b"%s_tfaByte%d_" % (match[0], match.start()), data)


def strip_markers(text: str) -> str:
    return _MARKER.sub("", text)


def extract_offsets(tree: ast.AST) -> dict[ast.AST, int]:
    """Removes the markers from `tree` in place.

    Returns:
        The byte offset of each node whose name or string starts with `tf_agents` or `reverb`.
    """
    offsets = {}
    for node in ast.walk(tree):
        for field, value in ast.iter_fields(node):
            if isinstance(value, str):
                if field != "asname" and (match := _LEADING_MARKER.match(value)):
                    offsets[node] = int(match[1])
                setattr(node, field, strip_markers(value))
        if isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [strip_markers(name) for name in node.names]
    return offsets
