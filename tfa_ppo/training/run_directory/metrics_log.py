"""Writes `metrics.jsonl` and a run's TensorBoard events, and truncates both on a resume."""

import json
import logging
import math
import numbers
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsFloat

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from tfa_ppo.errors import UserError
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.run_directory import tensorboard_tags

# The metrics of one iteration, by name. Each is a finite number or None.
MetricsRow = dict[str, float | None]

METRICS_FILE_NAME = "metrics.jsonl"
_EVENTS_TEMPLATE = "events.out.tfevents.*.tfa_ppo"
_EVENTS_NAME = re.compile(r"events\.out\.tfevents\.\d+\.\d{12,}\.tfa_ppo")
_FLOAT32_MAX = 3.4028234e38
# Events are encoded in batches, which is faster than encoding one after each short iteration.
_FLUSH_INTERVAL_SECONDS = 1.0
_LOG = logging.getLogger(__name__)


def to_json_number(value: SupportsFloat | None) -> float | None:
    """Returns `value` as an int or a float, or None for NaN and infinity, which JSON lacks."""
    if type(value) is not float:
        if value is None:
            return None
        if isinstance(value, numbers.Integral):
            return int(value)
        value = float(value)
    return value if math.isfinite(value) else None


class MetricsLog:
    """Appends one row per iteration to `metrics.jsonl` and to an event file."""

    def __init__(
        self, directory: Path, step: int, file_sizes: Mapping[str, int], config: PPOConfig
    ) -> None:
        """Truncates the logs to their sizes at a checkpoint, and opens them.

        Args:
            directory: The run directory.
            step: The step of the checkpoint, or 0 for a new run.
            file_sizes: What `sync` returned at `step`. Log files that it omits are deleted.
            config: The settings, for the HParams dashboard.
        """
        self._directory = directory
        if METRICS_FILE_NAME in file_sizes and not _has_line_end(
            directory / METRICS_FILE_NAME, file_sizes[METRICS_FILE_NAME]
        ):
            _LOG.warning(
                "%s was changed after it was written; records may be missing.",
                directory / METRICS_FILE_NAME,
            )
        for path in self._list_log_files():
            if path.name not in file_sizes:
                path.unlink()
            elif path.name == METRICS_FILE_NAME and not _has_line_end(
                path, file_sizes[METRICS_FILE_NAME]
            ):
                _truncate_after_step(path, step)
            elif path.stat().st_size > file_sizes[path.name]:
                os.truncate(path, file_sizes[path.name])
        # Each start opens a new event file, because a running TensorBoard never rereads an old one.
        now = time.time()
        events_name = _EVENTS_TEMPLATE.replace("*", f"{now:.0f}.{step:012d}")
        self._events_file = open(directory / events_name, "ab")  # noqa: SIM115
        self._metrics_file = open(directory / METRICS_FILE_NAME, "ab")  # noqa: SIM115
        self._event_writer = RecordWriter(self._events_file)
        # A session start makes TensorBoard discard the points that it read after `step`.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write_event(event_pb2.Event(wall_time=now, file_version="brain.Event:2"))
        self._write_event(event_pb2.Event(wall_time=now, step=step + 1, session_log=start))
        settings = tensorboard_tags.create_hparams_summary(config)
        self._write_event(event_pb2.Event(wall_time=now, step=step, summary=settings))
        self._pending: list[
            tuple[float, Mapping[str, float | None]]
        ] = []  # Each with its wall time.
        self._last_flush_time = -math.inf

    def append(self, row: Mapping[str, float | None]) -> None:
        """Writes `row`, whose values are finite numbers or None."""
        self._metrics_file.write(json.dumps(row).encode() + b"\n")
        self._metrics_file.flush()
        self._pending.append((time.time(), row))
        if time.monotonic() - self._last_flush_time >= _FLUSH_INTERVAL_SECONDS:
            self._flush_events()

    def sync(self) -> dict[str, int]:
        """Flushes the logs to disk and returns their sizes in bytes, by file name."""
        self._flush_events()
        for file in (self._metrics_file, self._events_file):
            os.fsync(file.fileno())
        return {path.name: path.stat().st_size for path in self._list_log_files()}

    def close(self) -> None:
        with self._metrics_file, self._events_file:
            self._flush_events()

    def _flush_events(self) -> None:
        """Writes the pending rows as TensorBoard scalars, clamped to float32's range."""
        pending, self._pending = self._pending, []
        for wall_time, row in pending:
            event = event_pb2.Event(wall_time=wall_time, step=row["step"])
            add = event.summary.value.add
            for name, value in row.items():
                if name != "step" and value is not None:
                    if abs(value) > _FLOAT32_MAX:
                        value = math.copysign(_FLOAT32_MAX, value)
                    add(tag=tensorboard_tags.get_tag(name), simple_value=value)
            self._write_event(event)
        self._events_file.flush()
        self._last_flush_time = time.monotonic()

    def _write_event(self, event: event_pb2.Event) -> None:
        self._event_writer.write(event.SerializeToString())

    def _list_log_files(self) -> list[Path]:
        paths = self._directory.iterdir()
        return [
            path
            for path in paths
            if path.name == METRICS_FILE_NAME or _EVENTS_NAME.fullmatch(path.name)
        ]


def _has_line_end(path: Path, size: int) -> bool:
    """Returns whether the first `size` bytes are complete lines, as in an unedited file."""
    if not path.exists():
        return False
    with open(path, "rb") as file:
        file.seek(max(size - 1, 0))
        return not size or file.read(1) == b"\n"


def _truncate_after_step(path: Path, step: int) -> None:
    """Removes trailing lines until the last one is a valid row of `step` or earlier."""
    lines = path.read_bytes().split(b"\n")[:-1]
    while lines and ((row := _parse_row(lines[-1])) is None or row["step"] > step):
        lines.pop()
    os.truncate(path, sum(len(line) + 1 for line in lines))


def _parse_row(line: bytes) -> dict[str, Any] | None:
    """Returns the JSON object in `line`, or None unless it has a numeric `step`."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int | float) else None


def read(directory: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Returns the rows of `metrics.jsonl` in `directory`, except an incomplete last line."""
    path = Path(directory, METRICS_FILE_NAME)
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    rows = []
    for line_number, line in enumerate(lines, start=1):
        if row := _parse_row(line):
            rows.append(row)
        elif line.strip():
            raise UserError(
                f"{path}, line {line_number} is not a record of metrics. Remove that line."
            )
    return rows
