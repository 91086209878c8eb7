"""The value types of settings, as converters.

A converter accepts a Python value or flag text. It returns the canonical value, or raises a
ValueError that states the expected form. Like argparse's types, converters and their factories are
named after the type.
"""

import contextlib
import decimal
import functools
import math
import numbers
import operator
import os
import pathlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping

from tfa_ppo._core import importing
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import literals
from tfa_ppo.training.config.literals import OBJECT_PLACEHOLDER

type Converter[Value = object] = Callable[[object], Value]

# Networks compute in float32, which must represent a setting and its reciprocal.
LARGEST_REAL = 1e37
_MAX_FILE_NAME_BYTES = 255
SCHEDULES = ("constant", "linear", "cosine")


def convert_argument[Value](name: str, value: object, convert: Converter[Value]) -> Value:
    """Returns `convert(value)`, or raises a `UserError` that names the parameter `name`."""
    try:
        return convert(value)
    except ValueError as error:
        raise UserError(f"Bad value {value!r} for {name}: {error}.") from None


def _parse_decimal(value: object) -> decimal.Decimal | None:
    """Returns `value` as a finite decimal, or None if it is not a finite number."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    try:
        number = decimal.Decimal(str(value).replace("\N{MINUS SIGN}", "-"))
    except decimal.InvalidOperation:
        return None
    return number if number.is_finite() else None


def integer(minimum: int, maximum: int = 2**63 - 1) -> Converter[int]:
    """Returns a converter for integers in `[minimum, maximum]`, such as `1e6` or `1_000_000`."""

    def convert(value: object) -> int:
        number = _parse_decimal(value)
        if number is None or number != number.to_integral_value():
            raise ValueError("expected a whole number, such as 8, 1e6 or 1_000_000")
        if isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d{0,2}\.000\s*", value):
            raise ValueError("the point may be a thousands separator; write plain digits")
        if number < minimum:
            raise ValueError(f"must be at least {minimum}")
        if number > maximum:
            raise ValueError(f"must be at most {maximum}")
        return int(number)

    return convert


def count_or_auto(value: object) -> int | str:
    """Converts `value` to a non-negative integer or "auto"."""
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        return integer(0)(value)
    except ValueError as error:
        raise ValueError(f"{error}, or auto") from None


def real(
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    no_limit_from: float = math.inf,
) -> Converter[float]:
    """Returns a converter for finite numbers within float32's range.

    Args:
        at_least: The inclusive lower bound.
        above: The exclusive lower bound.
        at_most: The inclusive upper bound.
        no_limit_from: Larger numbers are clamped to this, since users pass them to mean no limit.
    """
    bounds = [
        ("at least", operator.ge, at_least),
        ("above", operator.gt, above),
        ("at most", operator.le, at_most),
    ]

    def convert(value: object) -> float:
        number = _parse_decimal(value)
        if number is None or not math.isfinite(float(number)):
            raise ValueError("expected a finite number, such as 0.5 or 3e-4")
        for relation, compare, bound in bounds:
            if bound is not None and not compare(float(number), bound):
                raise ValueError(f"must be {relation} {bound}")
        result = min(float(number), no_limit_from)
        if abs(result) > LARGEST_REAL or (above == 0 and result < 1 / LARGEST_REAL):
            raise ValueError("too large or too small for float32; stay between 1e-37 and 1e37")
        return result

    return convert


def limit(value: object) -> float:
    """Converts `value` to a non-negative threshold, where 0 disables the threshold."""
    return real(at_least=0, no_limit_from=LARGEST_REAL)(value)


def boolean(value: object) -> bool:
    """Converts a bool, or text such as "true", "no" or "1"."""
    word = str(value).strip().lower()
    if word in ("true", "t", "yes", "on", "1"):
        return True
    if word in ("false", "f", "no", "off", "0"):
        return False
    raise ValueError("expected true or false")


def choice(*options: str) -> Converter[str]:
    """Returns a converter that accepts one of `options`, ignoring case."""
    return functools.partial(_convert_choice, options=options)


def _convert_choice(value: object, options: tuple[str, ...]) -> str:
    word = str(value).strip().lower()
    if word not in options:
        raise ValueError(f"expected one of {', '.join(options)}")
    return word


def path(value: object) -> str:
    """Converts `value` to a local path, with `~` expanded."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise ValueError("expected a path")
    if re.match(r"[A-Za-z][A-Za-z0-9+]+://", text):
        raise ValueError("expected a path on this machine, not a URL; mount remote storage first")
    try:
        components = [os.fsencode(component) for component in pathlib.PurePath(text).parts]
    except UnicodeEncodeError:
        raise ValueError("this locale cannot spell the path; set PYTHONUTF8=1") from None
    if os.name == "posix" and any(
        len(component) > _MAX_FILE_NAME_BYTES for component in components
    ):
        raise ValueError(f"a name in a path can have at most {_MAX_FILE_NAME_BYTES} bytes")
    return os.path.expanduser(text)


def warm_start_source(value: object) -> object:
    """Converts `init_from`: a path, a run, an agent, or a warm-start source."""
    if isinstance(value, str | os.PathLike):
        return path(value)
    if not any(
        hasattr(type(value), name) for name in ("agents", "collect_policy", "assign_weights")
    ):
        raise ValueError("expected a path, a run or a PPO agent")
    return value


def reference(value: object) -> object:
    """Returns `value` unchanged: an object's import name, or the object itself."""
    return value


def choice_or_function(*options: str) -> Converter:
    """Returns a converter that accepts one of `options`, a function, or its import name."""
    return functools.partial(_convert_choice_or_function, options=options)


def _convert_choice_or_function(value: object, options: tuple[str, ...]) -> object:
    if callable(value) or is_placeholder(value) or (isinstance(value, str) and ":" in value):
        return value
    return _convert_choice(value, (*options, "file.py:name"))


def is_placeholder(value: object) -> bool:
    """Returns whether `value` is the stored placeholder of an unserializable Python object."""
    return isinstance(value, str) and OBJECT_PLACEHOLDER in value


def sequence[Item](convert_item: Converter[Item]) -> Converter[tuple[Item, ...]]:
    """Returns a converter that applies `convert_item` to a list: `1,2`, `[1, 2]` or `(1, 2)`."""

    def convert(value: object) -> tuple[Item, ...]:
        if isinstance(value, str):
            text = value.strip()
            if text[:1] + text[-1:] in ("[]", "()"):
                text = text[1:-1]
            items = _split_list(text)
            value = items if items[-1] else items[:-1]
            if not all(value):
                raise ValueError("the list has an empty item")
        elif not isinstance(value, Iterable):
            value = [value]
        try:
            return tuple(convert_item(element) for element in value)
        except ValueError as error:
            raise ValueError(f"in this comma-separated list, {error}") from None

    return convert


def _split_list(text: str) -> list[str]:
    """Splits at the commas outside brackets, so that `ClipReward(-1, 1)` stays whole."""
    items, start, depth = [], 0, 0
    for index, character in enumerate(text):
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            items.append(text[start:index].strip())
            start = index + 1
    if depth:
        raise ValueError("the brackets do not match")
    return [*items, text[start:].strip()]


def mapping(value: object) -> dict[str, object]:
    """Converts a mapping, a JSON object or a Python literal to a dict with string keys."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = literals.read(value)
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError("""expected a JSON object, such as '{"name": 1}'""")
    return dict(value)


def to_text(value: object) -> str:
    """Returns the flag text that converts back to the canonical `value`."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, tuple):
        return ",".join(map(to_text, value)) or "[]"
    if isinstance(value, dict):
        return literals.write(value)
    return _get_import_name(value)


def _get_import_name(value: object) -> str:
    """Returns `module:name` for a module-level class or function, or else the placeholder.

    An object of the running script has no import name, since importing it would run the script
    again. Nor does one from a file that was loaded by path, which no import finds.
    """
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    defining_module = sys.modules.get(module)
    is_importable = (
        module != "__main__" and defining_module not in importing.get_modules_imported_by_path()
    )
    return (
        f"{module}:{name}"
        if is_importable and getattr(defining_module, name, None) is value
        else OBJECT_PLACEHOLDER
    )
