"""Shared memory that transfers large arrays from a worker to its parent."""

import mmap
import multiprocessing.reduction
import os
import pickle
from collections.abc import Sequence
from typing import Protocol, Self

from tfa_ppo._multiprocessing.inheritance import main_script, state_pickling

_MIN_SHARED_BYTES = 16 << 10  # Smaller arrays are faster through the pipe.
_ALIGNMENT = 64

ByteRanges = Sequence[tuple[int, int]]  # The start and end offset of each array.


class SharedMemoryBuffer:
    """Anonymous shared memory for one value, freed when the last process closes it.

    It is not under /dev/shm, whose size containers limit.

    Args:
        descriptor: The file descriptor from `create`. It is None outside Linux and in conda-forge's
            Python, which lack `os.memfd_create`. Arrays then stay in the pickle.
    """

    def __init__(self, descriptor: int | None) -> None:
        self.descriptor = descriptor
        self._memory = memoryview(b"")

    @classmethod
    def create(cls) -> Self:
        """Returns a new, empty buffer."""
        return cls(os.memfd_create("tfa_ppo") if hasattr(os, "memfd_create") else None)

    def __reduce__(self) -> tuple[object, ...]:
        """Gives a process that is being spawned its own descriptor of the same memory."""
        if self.descriptor is None:
            return SharedMemoryBuffer, (None,)
        return _open_inherited_buffer, (multiprocessing.reduction.DupFd(self.descriptor),)

    def put(self, value: object) -> tuple[bytes, ByteRanges]:
        """Copies the large arrays of `value` into the buffer. Returns the arguments of `take`."""
        arrays: list[memoryview] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if self.descriptor is None or buffer.raw().nbytes < _MIN_SHARED_BYTES:
                return True
            arrays.append(buffer.raw())
            return False

        pickled = state_pickling.dumps_message(value, main_script.get_globals(), is_in_band)
        byte_ranges, end = [], 0
        for array in arrays:
            start = end + -end % _ALIGNMENT
            end = start + array.nbytes
            byte_ranges.append((start, end))
        memory = self._map_memory(end)
        for array, (start, end) in zip(arrays, byte_ranges, strict=True):
            memory[start:end] = array
        return pickled, byte_ranges

    def take(self, pickled: bytes, byte_ranges: ByteRanges) -> object:
        """Returns the stored value. Its arrays are copies, which the next `put` does not overwrite.

        Args:
            pickled: The value without its large arrays, from `put`.
            byte_ranges: The offsets of those arrays in the buffer, from `put`.
        """
        memory = self._map_memory(byte_ranges[-1][1] if byte_ranges else 0)
        return pickle.loads(
            pickled, buffers=[bytearray(memory[start:end]) for start, end in byte_ranges]
        )

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor, self._memory = None, memoryview(b"")

    def _map_memory(self, size: int) -> memoryview:
        """Returns a view of at least `size` bytes, growing the memory file if necessary."""
        if size > len(self._memory):
            assert self.descriptor is not None
            if size > os.fstat(self.descriptor).st_size:
                os.ftruncate(self.descriptor, size)
            self._memory = memoryview(mmap.mmap(self.descriptor, size))
        return self._memory


class _DuplicatedDescriptor(Protocol):
    def detach(self) -> int: ...


def _open_inherited_buffer(duplicate: _DuplicatedDescriptor) -> SharedMemoryBuffer:
    descriptor = duplicate.detach()
    os.set_inheritable(descriptor, False)  # An environment's subprocesses must not retain it.
    return SharedMemoryBuffer(descriptor)
