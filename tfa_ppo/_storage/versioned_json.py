"""JSON files that state their format, its version, and the release that wrote them."""

import json
from pathlib import Path

import tfa_ppo
from tfa_ppo._storage.migrations import FileFormat
from tfa_ppo._storage.migrations.file_format import State
from tfa_ppo.errors import UserError


def create_header(file_format: FileFormat) -> dict[str, object]:
    """Returns the keys that a JSON file of `file_format` begins with."""
    name = f"tfa_ppo {file_format.name}"
    return {"format": name, "version": file_format.version, "tfa_ppo": tfa_ppo.__version__}


def read(path: Path, file_format: FileFormat) -> dict[str, State] | None:
    """Returns the object in `path`, migrated to the current version, or None for another format.

    Raises:
        UserError: The file is unreadable, is not JSON, or has a newer version.
    """
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore it from a backup.") from None
    if (
        not isinstance(document, dict)
        or document.get("format") != create_header(file_format)["format"]
    ):
        return None
    file_format.check_version(document.get("version"), str(path), document.get("tfa_ppo"))
    return file_format.migrate(document, document["version"]) | {"version": file_format.version}
