"""A stored format: its name, its version check, and the chain of its migrations."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tfa_ppo.errors import UserError

type State = Any  # Stored data of any version, which no one schema describes.
type Migration = Callable[[State], State]


@dataclasses.dataclass(frozen=True)
class FileFormat:
    """One entry of the registry.

    Attributes:
        name: The format name that files store. It must never change.
        migrations: Pure functions. The one at index `i` converts version `i + 1` to `i + 2`.
    """

    name: str
    migrations: tuple[Migration, ...] = ()

    @property
    def version(self) -> int:
        """The current version, which new files have."""
        return len(self.migrations) + 1

    def check_version(self, version: object, source: str, release: str | None = None) -> None:
        """Raises a `UserError` unless `version` is the current version or an earlier one.

        Args:
            version: The version that the file states.
            source: The file's path or description, for the message.
            release: The tfa_ppo release that wrote the file, if the file states it.
        """
        if type(version) is not int or not 1 <= version <= self.version:
            writer = f"tfa_ppo {release}, which" if release else "the release that"
            raise UserError(
                f"{source} has {self.name} format {version!r}, but this tfa_ppo reads up to "
                f"{self.version}. Use {writer} wrote it."
            )

    def migrate(self, state: State, version: int) -> State:
        """Returns `state`, which has `version`, converted to the current version."""
        for source_version, migration in enumerate(self.migrations[version - 1 :], version):
            try:
                state = migration(state)
            except Exception as error:
                error.add_note(f"Raised while migrating {self.name} format {source_version}.")
                raise
        return state
