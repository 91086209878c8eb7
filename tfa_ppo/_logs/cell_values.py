"""Converts a column of cells to numbers, lists of numbers, or the times of dates."""

import datetime
import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tree

from tfa_ppo._core.nests import Path

_MISSING_TEXTS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none")
_BOOLEANS = {
    "true": 1.0,
    "yes": 1.0,
    "y": 1.0,
    "t": 1.0,
    "false": 0.0,
    "no": 0.0,
    "n": 0.0,
    "f": 0.0,
}
# By decimal mark. The other mark, a space or an apostrophe may separate thousands.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?P<whole>\d*|[1-9]\d{{0,2}}([{other} '\u2019]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_NUMERIC_DATE = re.compile(r"(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d{2})\b(.*)")
_CURRENCY_SYMBOL = re.compile(r"\s*[$€£¥₹₩]\s*")
_DEFAULT_DATE = datetime.datetime(1604, 1, 1)  # A leap year that no log has.


class CellError(Exception):
    """The cell at `index` of a column is invalid. `problem` completes a sentence about it."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = int(index), problem


class NumberParser:
    """Parses the numbers of one file, all of which have the same decimal mark.

    Args:
        delimiter: The file's delimiter. With a semicolon, `1.234` is as ambiguous as `1,234`.

    Attributes:
        context: The numeric columns of the current batch, which may show the decimal mark.
    """

    def __init__(self, delimiter: str | None) -> None:
        self._decimal_mark: str | None = None
        self._is_point_ambiguous = delimiter == ";"
        self._has_assumed_point = False  # Whether `1.234` was read before any mark was known.
        self.context: Sequence[pa.Array] = ()

    def parse_column(self, array: pa.Array) -> np.ndarray:
        """Returns `array` as float64, with NaN for a missing value, or raises a `CellError`."""
        if not pa.types.is_string(array.type):
            try:
                return _cast_to_float(array)
            except pa.ArrowNotImplementedError, pa.ArrowInvalid:
                raise CellError(0, f"has the type {array.type}, which is not a number") from None
        may_detect_mark = self.context and not (self._decimal_mark or self._has_assumed_point)
        if may_detect_mark and pc.any(pc.match_substring(array, ".")).as_py():
            self._detect_decimal_mark(array)
            self._has_assumed_point = not self._is_point_ambiguous
        if (numbers := self._cast_text(array)) is not None:
            return numbers
        array = pc.utf8_trim_whitespace(array)
        array = pc.if_else(pc.is_in(pc.ascii_lower(array), pa.array(_MISSING_TEXTS)), None, array)
        if (numbers := self._cast_text(array)) is not None:
            return numbers
        self._detect_decimal_mark(array)
        return _map_distinct_texts(array, self._parse_text)

    def parse_labeled_column(
        self, array: pa.Array, numbers_by_label: Mapping[str, float | None]
    ) -> np.ndarray:
        """Like `parse_column`, but a cell that is a label has that label's number."""
        labels = {label.strip().lower(): number for label, number in numbers_by_label.items()}
        # A column with an empty cell is often saved as floats, so `1.0` is the label `1`.
        labels_by_value = {_parse_number(label, "."): label for label in labels}

        def parse_text(text: str) -> float:
            if text and text not in labels:
                if all(_parse_number(text, mark) is None for mark in ".,"):
                    names = ", ".join(map(repr, labels))
                    raise ValueError(f"is neither a number nor one of the labels {names}")
                value = self._parse_text(text)
                if value not in labels_by_value:
                    return value
                text = labels_by_value[value]
            return math.nan if (number := labels.get(text)) is None else number

        if pa.types.is_nested(array.type):
            raise CellError(0, f"has the type {array.type}; a label is text or a number")
        texts = pc.utf8_trim_whitespace(array.cast(pa.string()).fill_null(""))
        if pc.any(pc.match_substring_regex(texts, r"\d[.,]\d")).as_py():
            self._detect_decimal_mark(texts)
        return _map_distinct_texts(pc.utf8_lower(texts), parse_text)

    def _detect_decimal_mark(self, array: pa.Array) -> None:
        """Sets the decimal mark, unless it is known or neither `array` nor `context` shows it."""
        if not self._decimal_mark and (mark := _find_decimal_mark([array, *self.context])):
            self._decimal_mark = "." if self._has_assumed_point else mark

    def _cast_text(self, array: pa.Array) -> np.ndarray | None:
        """Casts `array` to float64, or returns None unless all cells are plain numbers."""
        if self._decimal_mark == "," or (self._is_point_ambiguous and not self._decimal_mark):
            if pc.any(pc.match_substring(array, ".")).as_py():
                return None
            if self._decimal_mark:
                array = pc.replace_substring(array, ",", ".")
        try:
            return _cast_to_float(array)
        except pa.ArrowInvalid:
            return None

    def _parse_text(self, text: str) -> float:
        """Returns the number or boolean in `text`. Raises `ValueError` if invalid or ambiguous."""
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        point, comma = _parse_number(text, "."), _parse_number(text, ",")
        if point is None and comma is None:
            raise ValueError("is not a number")
        is_ambiguous = None not in (point, comma) and point != comma
        if not self._decimal_mark and is_ambiguous and ("," in text or self._is_point_ambiguous):
            raise ValueError(
                f"may be {min(point or 0, comma or 0, key=abs):g} or "
                f"{max(point or 0, comma or 0, key=abs):.0f}; save numbers without thousands "
                "separators, and with a comma as the delimiter"
            )
        number = comma if self._decimal_mark == "," else point
        if number is None:
            raise ValueError(f"lacks the decimal mark {self._decimal_mark!r} of the other numbers")
        return number


class TimeParser:
    """Parses step numbers, dates and times into numbers of the same order.

    Args:
        numbers: Parses the columns that hold numbers.
        is_day_first: Whether `01/02/2024` is in February.

    Attributes:
        numeric_date: A date that was read according to `is_day_first`, if there was any.
        yearless_text: A date without a year, or a time of day, if the last column had any.
    """

    def __init__(self, numbers: NumberParser, is_day_first: bool) -> None:
        self._numbers, self._is_day_first = numbers, is_day_first
        self.numeric_date: str | None = None
        self.yearless_text: str | None = None

    def parse_column(self, array: pa.Array) -> np.ndarray:
        """Returns `array` as float64, with NaN for a missing value, or raises a `CellError`."""
        self.yearless_text = None
        if pa.types.is_temporal(array.type):
            return _cast_to_float(array.cast(pa.int32() if array.type.bit_width == 32 else "int64"))
        try:
            return self._numbers.parse_column(array)
        except CellError as error:
            # In a column of numbers, a later cell must not be read as a date.
            if not pa.types.is_string(array.type) or array[: error.index].drop_null():
                raise
        try:
            return _cast_to_float(array.cast(pa.timestamp("us")).cast(pa.int64())) / 1e6
        except pa.ArrowInvalid:
            return _map_distinct_texts(pc.utf8_trim_whitespace(array), self._parse_text)

    def _parse_text(self, text: str) -> float:
        """Returns the POSIX timestamp of the date `text`, or NaN if it marks a missing value.

        Updates `numeric_date` and `yearless_text`, and raises `ValueError` for any other text.
        """
        if text.lower() in _MISSING_TEXTS:
            return math.nan
        if match := _NUMERIC_DATE.fullmatch(text):
            self.numeric_date = text
            day, month = match.group(1, 2) if self._is_day_first else match.group(2, 1)
            if int(month) > 12:
                raise ValueError(
                    "orders day and month unlike other rows; write dates as 2024-12-31"
                )
            text = f"{month}/{day}/{match[3]}{match[4]}"
        try:
            time = dateutil.parser.parse(text, default=_DEFAULT_DATE)
        except ValueError, OverflowError:
            raise ValueError("is neither a number nor a date") from None
        if time.year <= _DEFAULT_DATE.year:
            self.yearless_text = text
        return (time if time.tzinfo else time.replace(tzinfo=datetime.UTC)).timestamp()


def has_lists(array: pa.Array) -> bool:
    """Whether any cell of `array` is a list, or text in square brackets."""
    if pa.types.is_string(array.type):
        return bool(pc.any(pc.match_substring(array, "[")).as_py())
    return _is_list(array.type)


def parse_lists(array: pa.Array, inner_size: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Flattens cells that hold lists: Arrow's, or text as JSON, Python or NumPy prints them.

    Args:
        array: The cells. A number is a list of one.
        inner_size: The length that the innermost lists of a nested list must have, if any.

    Returns:
        The float64 elements of all cells, and their `[N]` counts, with -1 for an empty cell.
    """
    cell_count = len(array)
    if pa.types.is_string(array.type):
        array = pc.utf8_trim_whitespace(array)
        is_missing = pc.is_in(pc.ascii_lower(array.fill_null("")), pa.array(_MISSING_TEXTS))
        array = pc.if_else(is_missing, None, array)
        for old, new in ((",", " "), ("[", " "), ("(", " "), (")", "]")):
            array = pc.replace_substring(array, old, new)
        pieces = pc.split_pattern(array, "]")
        texts = pc.ascii_trim_whitespace(pieces.flatten())
        is_filled = _to_numpy(pc.not_equal(texts, ""))
        lists = pc.ascii_split_whitespace(texts.filter(is_filled))
        owners = _list_owners(pieces)[is_filled]
    else:
        is_missing, lists, owners = array.is_null(), array, np.arange(cell_count)
        if not _is_list(array.type):
            numbers = NumberParser(None).parse_column(array)
            return numbers[~np.isnan(numbers)], np.where(np.isnan(numbers), -1, 1)
        while _is_list(lists.type.value_type):
            lists, owners = lists.flatten(), owners[_list_owners(lists)]
    lengths = _to_numpy(pc.list_value_length(lists).fill_null(0))
    is_nested = np.bincount(owners, minlength=cell_count)[owners] > 1
    for index in np.flatnonzero(is_nested & (lengths != inner_size))[: inner_size is not None]:
        raise CellError(
            owners[index], f"has an inner list of {lengths[index]} values; expected {inner_size}"
        )
    owners = np.repeat(owners, lengths)
    try:
        elements = NumberParser(None).parse_column(lists.flatten())
    except CellError as error:
        raise CellError(owners[error.index] if len(owners) else 0, error.problem) from None
    return elements, np.where(_to_numpy(is_missing), -1, np.bincount(owners, minlength=cell_count))


def parse_json_objects(array: pa.Array) -> list[object]:
    """Returns the value of each cell of JSON text, and None for an empty cell."""
    values = []
    for index, text in enumerate(array.to_pylist()):
        try:
            values.append(json.loads(text) if text and text.strip() else None)
        except ValueError, AttributeError, RecursionError:
            raise CellError(index, f"has {reprlib.repr(text)}, which is not JSON") from None
    return values


def extract_member(values: Sequence[object], path: Path) -> pa.Array:
    """Returns the member at `path` of each of the parsed JSON `values`, as JSON text."""
    members = (_get_member(value, path, index) for index, value in enumerate(values))
    texts = [x if x is None or isinstance(x, str) else json.dumps(x) for x in members]
    return pa.array(texts, pa.string())


def flatten_records(array: pa.Array, paths: Sequence[Path]) -> pa.Array:
    """Converts cells with lists of structs or JSON objects to lists of their members at `paths`.

    An array of other cells is returned unchanged.
    """
    if _is_list(array.type) and pa.types.is_struct(array.type.value_type):
        cells = array.to_pylist()
    elif pa.types.is_string(array.type) and pc.any(pc.match_substring(array, "{")).as_py():
        cells = parse_json_objects(array)
    else:
        return array
    texts = []
    for index, records in enumerate(cells):
        if not isinstance(records, list | None):
            raise CellError(index, f"has {reprlib.repr(records)}; expected a list of entities")
        rows = [[_get_member(record, path, index) for path in paths] for record in records or ()]
        texts.append(json.dumps(list(map(tree.flatten, rows)), default=float))
    return pa.array(texts, pa.string())


def _get_member(value: object, path: Path, cell_index: int) -> object:
    """Returns the member at `path` of `value`, or None under a null, or raises `CellError`."""
    for key in path:
        try:
            value = None if value is None else value[key]  # type: ignore[index]
        except LookupError, TypeError:
            raise CellError(cell_index, f"has no member {key!r} in {reprlib.repr(value)}") from None
    return value


def _parse_number(text: str, decimal_mark: str) -> float | None:
    """Returns the number that `text` is with `decimal_mark`, or None if it is none."""
    text = unicodedata.normalize("NFKC", text).lower().replace("\N{MINUS SIGN}", "-")
    text = _CURRENCY_SYMBOL.sub("", text, count=1)
    if text.startswith("(") and text.endswith(")"):  # The two notations of accountants.
        text = f"-{text[1:-1]}"
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    if match := _NUMBER_PATTERNS[decimal_mark].fullmatch(text):
        start, end = match.span("whole")
        text = text[:start] + re.sub(r"\D", "", match["whole"]) + text[end:].replace(",", ".")
    elif text.lstrip("+-") not in ("inf", "infinity"):
        return None
    try:
        return float(text)
    except ValueError:
        return None


def _find_decimal_mark(arrays: Iterable[pa.Array]) -> str | None:
    """Returns the decimal mark of the first cell that is a number with only one of the marks."""
    for array in arrays:
        if pa.types.is_string(array.type):
            for text in array.filter(pc.match_substring_regex(array, "[.,]")).unique():
                marks = [m for m in ".," if _parse_number(text.as_py().strip(), m) is not None]
                if len(marks) == 1:
                    return marks[0]
    return None


def _map_distinct_texts(array: pa.Array, parse_text: Callable[[str], float]) -> np.ndarray:
    """Applies `parse_text`, whose `ValueError` says what is wrong, once to each distinct text."""
    encoded = array.dictionary_encode()
    indices = _to_numpy(encoded.indices.fill_null(-1))
    numbers = []
    for text in encoded.dictionary.to_pylist():
        try:
            numbers.append(parse_text(text))
        except ValueError as error:
            index = np.argmax(indices == len(numbers))
            raise CellError(int(index), f"has {reprlib.repr(text)}, which {error}") from None
    return np.array([*numbers, math.nan])[indices]


def _list_owners(lists: pa.Array) -> np.ndarray:
    """Returns the index of the list that holds each element of `lists.flatten()`."""
    return np.repeat(np.arange(len(lists)), _to_numpy(pc.list_value_length(lists).fill_null(0)))


def _is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _cast_to_float(array: pa.Array) -> np.ndarray:
    return _to_numpy(array.cast(pa.float64(), safe=False))


def _to_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)
