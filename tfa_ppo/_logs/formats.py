"""Tells the format of a log from its path, without importing the library that reads it."""

from pathlib import Path

METADATA_FILE_NAME = "collection.json"
SPEC_SUFFIX = ".spec"
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_PARQUET_SUFFIXES = (".parquet", ".pq")


def get_compression(path: Path) -> str | None:
    """Returns Arrow's name for the compression of the text file `path`, if it has any."""
    return _COMPRESSIONS.get(path.suffix.lower())


def get_text_suffix(path: Path) -> str:
    """Returns the lowercase suffix of `path` that precedes any suffix of a compression."""
    return (path.with_suffix("") if get_compression(path) else path).suffix.lower()


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _PARQUET_SUFFIXES


def has_table_suffix(path: Path) -> bool:
    """Whether `path` is named as a Parquet file, or as a possibly compressed CSV or TSV file."""
    return is_parquet(path) or get_text_suffix(path) in (".csv", ".tsv")


def is_tfrecord(path: Path) -> bool:
    """Whether `path` is a TFRecord log, which has a spec file beside it."""
    spec_path = Path(f"{path}{SPEC_SUFFIX}")
    return spec_path.is_file() or spec_path.is_symlink()


def is_minari_dataset(path: Path) -> bool:
    return (path / "data" / "metadata.json").is_file()


def get_log_name(path: Path) -> str:
    """Returns the name of the log `path` without its suffixes, which may name a group."""
    return (path.with_suffix("") if get_compression(path) else path).stem
