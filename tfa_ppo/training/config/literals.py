"""Type-preserving serialization of the dict settings.

A dict is written as JSON where JSON preserves its types, and otherwise as a Python literal. A
literal may also contain `inf`, `nan`, `Path('maps')`, `array([1, 2], 'int32')` and `scalar(0.5,
'float32')`. Parsing one runs no code.

NumPy is imported lazily, so that `tfa-ppo --help` does not load it.
"""

import ast
import json
import math
import os
import pathlib
from collections.abc import Callable
from typing import Any

from tfa_ppo.training.config import stored_text

# The placeholder in flag text for an unserializable Python object.
OBJECT_PLACEHOLDER = "<python object>"

_JSON_SCALARS = (str, int, float, bool, type(None))
_NAMES = {"inf": math.inf, "nan": math.nan}
_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "Path": pathlib.Path,
    "array": lambda items, dtype: _create_array(items, dtype),
    "scalar": lambda item, dtype: _create_array(item, dtype)[()],
    "set": set,
}


def write(value: object) -> str:
    """Serializes `value`, with the placeholder for each unserializable object in it."""
    value = stored_text.copy_unmarked(value)
    return json.dumps(value, ensure_ascii=False) if _is_json(value) else _format_literal(value)


def read(text: str) -> Any:
    """Parses JSON or a Python literal; raises a ValueError for other text."""
    try:
        try:
            return json.loads(text)
        except ValueError:
            return _evaluate_node(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


def canonicalize_text(text: str) -> str:
    """Returns the canonical form of `text`, which is equal for equal values in any key order."""
    return _format_literal(read(text), sort_keys=True)


def convert_to_plain_json(value: object) -> Any:
    """Returns what is left of `value` after a round trip through JSON."""

    def convert_unsupported(item: object) -> object:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        return item.tolist() if hasattr(item, "tolist") else OBJECT_PLACEHOLDER

    try:
        return json.loads(json.dumps(value, default=convert_unsupported, skipkeys=True))
    except TypeError, ValueError, RecursionError:  # Such as a NumPy class, or a long double.
        return OBJECT_PLACEHOLDER


def _is_json(value: object) -> bool:
    """Whether a round trip through JSON preserves `value` and all of its types."""
    # Exact types, because a subclass such as an enum would be parsed as its base class.
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return type(value) in _JSON_SCALARS


def _format_literal(value: Any, sort_keys: bool = False) -> str:
    """Returns `value` as a Python literal, with sorted dict items if `sort_keys`."""
    value_type = type(value)
    if value_type in (*_JSON_SCALARS, bytes):
        return repr(value)
    if value_type is dict:
        pairs = [
            f"{_format_literal(key)}: {_format_literal(item, sort_keys)}"
            for key, item in value.items()
        ]
        return "{" + ", ".join(sorted(pairs) if sort_keys else pairs) + "}"
    if value_type in (list, tuple, set):
        items = [_format_literal(item, sort_keys) for item in value]
        if value_type is tuple:
            return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
        return (
            f"[{', '.join(items)}]" if value_type is list else f"set([{', '.join(sorted(items))}])"
        )
    if isinstance(value, pathlib.Path):
        return f"Path({str(value)!r})"
    import numpy as np

    if (value_type is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufU":
        items = value.tolist()
        if np.shape(items) == value.shape:  # Nested lists lose a shape such as (0, 3).
            name = "array" if value_type is np.ndarray else "scalar"
            dtype = value.dtype.str if value.dtype.kind == "U" else value.dtype.name
            if value.dtype.kind != "f" or value.dtype.itemsize <= 8:
                return f"{name}({_format_literal(items)}, {dtype!r})"
    # The JSON form of an enum or a named tuple cannot restore it, but distinguishes its values.
    json_value = convert_to_plain_json(value)
    return repr(
        OBJECT_PLACEHOLDER
        if json_value == OBJECT_PLACEHOLDER
        else f"{OBJECT_PLACEHOLDER} {json.dumps(json_value)}"
    )


def _create_array(items: object, dtype: str) -> Any:
    import numpy as np

    return np.array(items, dtype)


def _evaluate_node(node: ast.expr | None) -> Any:
    """Evaluates a literal's `node`, which may also use `_NAMES` and call `_CONSTRUCTORS`."""
    match node:
        case ast.Dict(keys=keys, values=values):
            return {
                _evaluate_node(key): _evaluate_node(item)
                for key, item in zip(keys, values, strict=True)
            }
        case ast.List(elts=items):
            return list(map(_evaluate_node, items))
        case ast.Tuple(elts=items):
            return tuple(map(_evaluate_node, items))
        case ast.Name(id=name) if name in _NAMES:
            return _NAMES[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate_node(operand)
        case ast.Call(func=ast.Name(id=name), args=items, keywords=[]) if name in _CONSTRUCTORS:
            return _CONSTRUCTORS[name](*map(_evaluate_node, items))
        case None:
            raise ValueError("a literal cannot unpack another")
    return ast.literal_eval(node)
