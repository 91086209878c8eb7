"""Optuna's journal storage, tolerant of a writer that is killed or runs out of disk space."""

import os
from pathlib import Path

import optuna
from optuna.storages import journal

_BLOCK_SIZE = 1 << 16


class _TruncatingLock(journal.JournalFileOpenLock):
    """Removes a partial last line once the lock is acquired, which precedes every append.

    Optuna ignores such a line only while it is the last one.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._journal_path = path

    def acquire(self) -> bool:
        super().acquire()
        try:
            _truncate_partial_line(self._journal_path)
        except BaseException:
            self.release()
            raise
        return True


def open_journal(path: Path) -> optuna.storages.BaseStorage:
    """Opens or creates a journal. All paths that resolve to one file share one lock."""
    resolved_path = os.path.realpath(path)
    return optuna.storages.JournalStorage(
        journal.JournalFileBackend(resolved_path, _TruncatingLock(resolved_path))
    )


def _truncate_partial_line(path: str) -> None:
    with open(path, "rb+") as file:
        size = end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(end - _BLOCK_SIZE, 0))
            end = start + file.read(end - start).rfind(b"\n") + 1
            if end > start:
                break
        if end < size:
            file.truncate(end)
