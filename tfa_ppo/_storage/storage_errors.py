"""Distinguishes failures of the storage, such as a full disk, from failures of a computation."""

import errno
import os

from tfa_ppo._core import messages
from tfa_ppo.errors import TrainingError

_ERRNOS = frozenset(
    {
        *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE),
        *(errno.EROFS, errno.EACCES, errno.EMFILE, errno.ENFILE),
    }
)


class StorageError(TrainingError):
    """A write to a file or database failed. The same work can succeed once that is repaired."""

    is_storage_error = True


def get_reason(error: Exception) -> str:
    """Returns the system's description of a failed write, such as "No space left on device".

    TensorFlow's errors have no `errno`, and bury that description among op names and paths.
    """
    reasons = (os.strerror(number) for number in _ERRNOS)
    default = getattr(error, "strerror", None) or messages.format_error_message(error).rstrip(".")
    return next((reason for reason in reasons if reason in default), default)


def is_storage_error(error: BaseException | None) -> bool:
    """Returns whether `error` or an exception in its chain is a failure of the storage.

    Pickling drops the chain, so a copy for another process must carry the result in its attribute
    `is_storage_error`.
    """
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        if getattr(error, "is_storage_error", False):
            return True
        if isinstance(error, OSError) and error.errno in _ERRNOS:
            return True
        visited_ids.add(id(error))
        error = error.__cause__ or error.__context__
    return False
