"""Replaces an exported model once the new one is complete, and preserves unrelated files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from tfa_ppo._storage import output_directories
from tfa_ppo._storage.storage_errors import StorageError, get_reason
from tfa_ppo.training.run_directory import model_files

# What TensorFlow's file system raises for ENOSPC, EFBIG, EACCES and EROFS, and EIO.
_WRITE_ERRORS = (
    tf.errors.ResourceExhaustedError,
    tf.errors.OutOfRangeError,
    tf.errors.PermissionDeniedError,
    tf.errors.UnknownError,
)


@contextlib.contextmanager
def replace_model(target: Path) -> Iterator[Path]:
    """Yields an empty directory, whose files replace the model in `target` if the body succeeds."""
    model_files.check_replaceable(target)
    try:
        with output_directories.fill_directory(target, model_files.remove_model) as staged:
            yield staged
    except (OSError, *_WRITE_ERRORS) as error:
        raise StorageError(f"Cannot write {target}: {get_reason(error)}.") from error
