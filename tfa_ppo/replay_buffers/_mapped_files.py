"""The memory-mapped files of a buffer that has a `directory`."""

import math
import mmap
import os
import shutil
import tempfile

import numpy as np

from tfa_ppo._core import memory_limit
from tfa_ppo.errors import UserError


class MappedFiles:
    """Allocates arrays in unnamed files, which are deleted with the array or the process.

    A forked child shares the files with the process that created them, their owner. The owner
    publishes its writes in shared memory, so that the child can detect rows that were overwritten.

    Args:
        directory: Where the files are created.
        nbytes: The total size of the arrays that will be allocated.
    """

    def __init__(self, directory: str | os.PathLike[str], nbytes: int) -> None:
        try:
            os.makedirs(directory, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            raise UserError(
                f"cannot create files in directory={directory}: {error.strerror}"
            ) from None
        free_bytes = shutil.disk_usage(directory).free
        if nbytes > free_bytes:
            raise UserError(
                f"the buffer needs {memory_limit.format_bytes(nbytes)}, but {directory} has "
                f"{memory_limit.format_bytes(free_bytes)} free; lower its capacity or batch_size"
            )
        self.directory, self.nbytes = os.path.abspath(directory), nbytes
        self._owner_pid = os.getpid()
        # The clear count and the end step index.
        self._last_write = memoryview(mmap.mmap(-1, 16)).cast("q")

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns a zeroed array in a new file."""
        if not math.prod(shape):  # An empty file cannot be mapped.
            return np.zeros(shape, dtype)
        try:
            with tempfile.TemporaryFile(dir=self.directory) as file:
                if hasattr(os, "posix_fallocate"):  # A write to a full disk would raise SIGBUS.
                    os.posix_fallocate(file.fileno(), 0, math.prod(shape) * dtype.itemsize)
                return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
        except OSError as error:
            raise UserError(
                f"cannot map {memory_limit.format_bytes(self.nbytes)} in "
                f"directory={self.directory}: {error.strerror}; lower capacity or batch_size"
            ) from None

    def is_inherited(self) -> bool:
        """Returns whether this process is a fork of the owner."""
        return os.getpid() != self._owner_pid

    def publish_write(self, clear_count: int, end_index: int) -> None:
        """Records that the owner is about to write the steps before `end_index`."""
        self._last_write[0], self._last_write[1] = clear_count, end_index

    def check_not_overwritten(self, clear_count: int, max_end_index: int) -> None:
        """Raises if the owner wrote after another clear, or wrote beyond `max_end_index`."""
        if self._last_write[0] != clear_count or self._last_write[1] > max_end_index:
            raise UserError(
                f"this process was forked from the owner of a buffer in directory={self.directory}"
                ", which has since overwritten its rows; pass the contents with save and load"
            )
