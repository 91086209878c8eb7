"""Finds the logs at a path, and reads each with the reader of its format."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from tfa_ppo._core import entities
from tfa_ppo._logs import formats, frame_stacking, minari_reader
from tfa_ppo._logs.batches import LogBatch
from tfa_ppo._logs.formats import SPEC_SUFFIX
from tfa_ppo._storage import directory_search, migrations, versioned_json
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories.trajectory import Trajectory

_LOG = logging.getLogger(__name__)
_MINARI_ID = re.compile(r"\w[-\w/]*-v\d+")
_WORKBOOK_SUFFIXES = (".xls", ".xlsx", ".xlsm", ".ods", ".numbers")


def find_logs(source: Path, groups: Collection[str] = ()) -> list[Path]:
    """Returns the log `source`, all logs in that directory tree, or the Minari dataset of that id.

    Symbolic links are followed. A log with several paths is returned once, or once for each of
    `groups` that its paths name.
    """
    if not source.exists():
        if _MINARI_ID.fullmatch(source.as_posix()):
            return [minari_reader.find_dataset(source.as_posix())]
        raise UserError(f"There are no logs at {source}; `tfa-ppo collect` writes them.")
    if source.suffix.lower() in _WORKBOOK_SUFFIXES and source.is_file():
        raise UserError(f"{source} is a workbook; save its sheet as CSV UTF-8.")
    if source.is_dir():
        candidates = _search_directory(source)
    else:
        is_table = formats.has_table_suffix(source) or formats.get_text_suffix(source) == ".txt"
        candidates = [source] if is_table or formats.is_tfrecord(source) else []
    unique_files: dict[tuple[Path, str | None], Path] = {}
    for file in candidates:
        group = find_group(file, groups) if len(groups) > 1 else None
        unique_files.setdefault((file.resolve(), group), file)
    files = list(unique_files.values())
    if not files:
        raise UserError(
            f"{source} has no logs, which are pairs of files, NAME and NAME{SPEC_SUFFIX}; tables "
            "named *.csv, *.tsv or *.parquet; or Minari datasets. `tfa-ppo collect` writes logs."
        )
    for file in filter(formats.is_tfrecord, files):
        if not Path(f"{file}{SPEC_SUFFIX}").is_file():
            raise UserError(f"{file}{SPEC_SUFFIX} is a broken symbolic link; restore its target.")
        if not file.is_file():
            raise UserError(f"{file}{SPEC_SUFFIX} has no log beside it; restore {file.name}.")
    for directory in sorted({source, *(file.parent for file in files)}):
        metadata_path = directory / formats.METADATA_FILE_NAME
        # Only `collect` writes this file, and only beside TFRecords.
        if any(map(formats.is_tfrecord, files[:1])) and metadata_path.is_file():
            versioned_json.read(metadata_path, migrations.COLLECTION)
    return files


def find_group(file: Path, groups: Collection[str]) -> str | None:
    """Returns the one of `groups` that the log `file`, or else its directory, is named after."""
    names = (formats.get_log_name(file), file.parent.name)
    return next((name for name in names if name in groups), None)


def read_batches(
    file: Path,
    spec: Trajectory,
    *,
    columns: Mapping[str, object] | None = None,
    entity_layout: entities.EntityLayout | None = None,
    frame_stack: int = 1,
    setting: str = "--pretrain_columns",
) -> Iterator[LogBatch]:
    """Yields the rows of one log, in batches of a few MB.

    Args:
        file: A result of `find_logs`.
        spec: The array specs of a row, without `policy_info`.
        columns: The columns of a table that hold each field, where their names do not say it.
        entity_layout: The entity fields and actions; by default, each `Sequence` and `Graph`.
        frame_stack: The number of frames in the observation of `spec`. A table or a Minari dataset
            may have only the newest.
        setting: The name of `columns` in messages.
    """
    # TensorFlow and PyArrow are imported only for the format that needs them.
    if columns and any(columns.values()) and (formats.is_tfrecord(file) or file.is_dir()):
        _LOG.warning("%s is not a table, so %s does not apply to it.", file, setting)
    if formats.is_tfrecord(file):
        from tfa_ppo._logs import tfrecord_reader

        return tfrecord_reader.read_batches(file, spec)
    if not array_spec.is_array_spec(spec.reward) or spec.reward.shape:
        raise UserError(f"{file} has one reward for each step, but the spec is {spec.reward}.")

    def read(row_spec: Trajectory) -> Iterator[LogBatch]:
        if file.is_dir():
            return minari_reader.read_batches(file, row_spec)
        from tfa_ppo._logs.table_reader import TableReader

        layout = entity_layout or entities.resolve_layout(row_spec.observation, row_spec.action)
        return TableReader(file, row_spec, layout, columns or {}, setting).read_batches()

    return frame_stacking.read_stacked(read, spec, frame_stack) if frame_stack > 1 else read(spec)


def _search_directory(root: Path) -> Sequence[Path]:
    """Returns the TFRecord logs under `root` or, if there are none, its tables and datasets."""
    tfrecords, others = [], []
    # The search skips hidden directories, where collections are staged.
    for directory in directory_search.find_directories(root, is_leaf=formats.is_minari_dataset):
        if formats.is_minari_dataset(directory):
            others.append(directory)
            continue
        # Office's lock files start with `~`.
        for path in directory.glob("[!.]*"):
            if path.suffix == SPEC_SUFFIX and formats.is_tfrecord(path.with_suffix("")):
                tfrecords.append(path)
            elif formats.has_table_suffix(path) and not path.is_dir() and path.name[0] != "~":
                others.append(path)
    if tfrecords and others:
        _LOG.warning(
            "%s has TFRecord logs, so other files such as %s are skipped.", root, others[0]
        )
    return [path.with_suffix("") for path in sorted(tfrecords)] or sorted(others)
