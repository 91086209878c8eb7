"""Confines a user's changes to process-wide settings to the calls into that user's code."""

import contextlib
import contextvars
import logging
import os
import warnings
from collections.abc import Iterator

_LIBRARY_LOGGER = logging.getLogger("tfa_ppo")
# Inside `capture_changes`, the working directory of its caller.
_caller_directory = contextvars.ContextVar[str | None]("caller_directory", default=None)

# The working directory, the warning filters and the level of `logging.disable`.
type _Settings = tuple[str | None, list[tuple[object, ...]], int]


class IsolatedSettings:
    """A context with its own working directory, warning filters and `logging.disable` level.

    What the `with` body changes is reverted on exit and applied again on the next entry. So an
    environment keeps the directory that it chose, and the caller's relative paths stay valid.
    """

    def __init__(self) -> None:
        self._directory: str | None = None
        self._filters: list[tuple[object, ...]] | None = None
        self._disable_level: int | None = None
        self._outer_settings: list[_Settings] = []

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles as a new, empty instance: the user's code repeats its changes in a worker."""
        return IsolatedSettings, ()

    def __enter__(self) -> None:
        self._outer_settings.append(_read_settings())
        self.apply()

    def __exit__(self, *_: object) -> None:
        """Reverts and records the body's changes, and re-enables this package's loggers."""
        outer = self._outer_settings.pop()
        if (inner := _read_settings()) != outer:
            self._revert_settings(inner, outer)
        else:
            self._directory = self._filters = self._disable_level = None
        if _LIBRARY_LOGGER.disabled:  # `logging.config.dictConfig` disables all existing loggers.
            for name, logger in logging.root.manager.loggerDict.copy().items():
                if name.partition(".")[0] == "tfa_ppo" and isinstance(logger, logging.Logger):
                    logger.disabled = False

    def apply(self) -> None:
        """Applies the recorded changes to the process, without reverting them later."""
        if self._directory is not None:
            _change_directory(self._directory)
        if self._filters is not None:
            _set_filters(self._filters)
        if self._disable_level is not None:
            logging.disable(self._disable_level)

    @contextlib.contextmanager
    def capture_changes(self) -> Iterator[None]:
        """As `with self`, but starts in the caller's directory, to which arguments are relative."""
        directory, self._directory = self._directory, None
        token = _caller_directory.set(get_caller_directory())
        try:
            with self:
                yield
        finally:
            _caller_directory.reset(token)
            self._directory = self._directory or directory

    def _revert_settings(self, inner: _Settings, outer: _Settings) -> None:
        """Restores the `outer` settings, and records how `inner` differs for the next entry."""
        directory, filters, disable_level = inner
        outer_directory, outer_filters, outer_disable_level = outer
        self._directory = self._filters = self._disable_level = None
        if outer_directory and directory != outer_directory:
            self._directory = directory
            _change_directory(outer_directory)
        # New "ignore" filters are kept, since libraries add them on import and they are harmless.
        ignored = [item for item in filters if item[0] == "ignore" and item not in outer_filters]
        if filters != ignored + outer_filters:
            self._filters = filters
            _set_filters(ignored + outer_filters)
        if disable_level != outer_disable_level:
            self._disable_level = disable_level
            logging.disable(outer_disable_level)


def is_constructing() -> bool:
    """Whether the caller runs inside `IsolatedSettings.capture_changes`."""
    return _caller_directory.get() is not None


def get_caller_directory() -> str:
    """Returns the working directory, disregarding a change by a constructor that is running."""
    return _caller_directory.get() or _read_settings()[0] or os.curdir


def _read_settings() -> _Settings:
    """Returns the working directory or None, the warning filters and the log disable level."""
    try:
        directory = os.getcwd()
    except OSError:  # It was removed.
        directory = None
    return directory, list(warnings.filters), logging.root.manager.disable


def _change_directory(directory: str) -> None:
    """Changes the working directory to `directory`, unless that no longer exists."""
    with contextlib.suppress(FileNotFoundError):
        os.chdir(directory)


def _set_filters(filters: list[tuple[object, ...]]) -> None:
    """Replaces the process's warning filters by `filters`."""
    warnings.resetwarnings()  # Also invalidates each module's cache of filtered warnings.
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
