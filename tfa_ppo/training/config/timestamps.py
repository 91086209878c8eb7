"""Recognizes a recent clock reading, which differs whenever a program runs and is no setting."""

import datetime
import os
import re
import time

_MAX_AGE_SECONDS = 24 * 3600
_MAX_MONOTONIC_AGE_SECONDS = 600
_EPOCH_SECONDS = re.compile(r"(?<!\d)\d{10}")
_DATE_AND_MINUTE = re.compile(r"(?<!\d)(\d{4})" + r"\D?(\d\d)" * 4)


def is_recent_timestamp(value: object) -> bool:
    """Whether `value` is a clock reading, or is text that contains one, as a run's name may."""
    if isinstance(value, float) and _is_monotonic_reading(value):
        return True
    if isinstance(value, int | float):
        return any(_is_recent_epoch_time(value, scale) for scale in (1, 10**3, 10**6, 10**9))
    if not isinstance(value, str | os.PathLike | datetime.datetime):
        return False
    text = str(value)
    if any(_is_recent_epoch_time(int(digits), 1) for digits in _EPOCH_SECONDS.findall(text)):
        return True
    # In both directions, because the text may be in another time zone.
    now, max_age = datetime.datetime.now(), datetime.timedelta(seconds=_MAX_AGE_SECONDS)
    earliest, latest = (f"{moment:%Y%m%d%H%M}" for moment in (now - max_age, now + max_age))
    return any(earliest <= "".join(fields) <= latest for fields in _DATE_AND_MINUTE.findall(text))


def _is_recent_epoch_time(value: float, units_per_second: int) -> bool:
    now = time.time()
    return (now - _MAX_AGE_SECONDS) * units_per_second <= value <= (now + 1) * units_per_second


def _is_monotonic_reading(value: float) -> bool:
    """Whether `value` is a recent result of `time.monotonic` or `time.perf_counter`.

    These clocks count from boot, so over four decimals are required to exclude a parameter.
    """
    return round(value, 4) != value and any(
        max(0.9 * now, now - _MAX_MONOTONIC_AGE_SECONDS) <= value <= now
        for now in (time.monotonic(), time.perf_counter())
    )
