"""`run.json`, which marks a directory as a run and holds its settings and specs."""

import json
import os
import re
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from tfa_ppo._storage import atomic_files, migrations, versioned_json
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import stored_text
from tfa_ppo.training.config.run_options import RunOptions

FLAGFILE_NAME = "flags.txt"  # A copy of the flags in `run.json`, as a flagfile.
# Marks a seed whose run `--seeds --overwrite` has yet to replace.
OVERWRITE_MARKER = ".overwrite_pending"
_FILE_NAME = "run.json"


class RunMetadata(TypedDict):
    """The content of `run.json`, as `read` returns it."""

    flags: dict[str, str]  # The text of each setting. Names of code are `StoredText`.
    options: RunOptions
    untyped_settings: list[str]  # Dict settings whose text is JSON without Python types.
    fingerprints: dict[str, dict[str, str]]  # Of the Python objects among the settings.
    changes: list[dict[str, Any]]  # The `step`, `setting`, `old` and `new` text of each.
    description: dict[str, object]  # The type of run, and each group's specs.
    exported_step: NotRequired[int | None]


def is_run(directory: str | os.PathLike[str]) -> bool:
    """Returns whether `directory` has a `run.json`."""
    return os.path.isfile(Path(directory, _FILE_NAME))


def is_overwrite_pending(directory: Path) -> bool:
    """Returns whether `--seeds --overwrite` has yet to replace the run in `directory`."""
    return (directory / OVERWRITE_MARKER).exists()


def list_seed_directories(directory: str | os.PathLike[str]) -> list[Path]:
    """Returns the runs `seed_N` in `directory` by seed, except those pending an overwrite."""
    runs = [
        path
        for path in Path(directory).glob("seed_*")
        if re.fullmatch(r"seed_\d+", path.name) and is_run(path) and not is_overwrite_pending(path)
    ]
    runs.sort(key=lambda path: (path.is_symlink(), path.name))
    by_target = {path.resolve(): path for path in reversed(runs)}  # A link is not another seed.
    return sorted(by_target.values(), key=lambda path: int(path.name.removeprefix("seed_")))


def read(directory: str | os.PathLike[str]) -> RunMetadata:
    """Returns the validated and migrated `run.json` of `directory`, or raises a `UserError`."""
    path = Path(directory, _FILE_NAME)
    if not is_run(directory):
        reason = f"it has no {_FILE_NAME}" if os.path.exists(directory) else "it does not exist"
        raise UserError(f"{directory} is not a run directory: {reason}. `tfa-ppo train` makes one.")
    if (document := versioned_json.read(path, migrations.RUN_METADATA)) is None:
        raise UserError(f"{path} was not written by tfa_ppo. Choose another --root_dir.")
    if not all(isinstance(document.get(key), dict) for key in ("flags", "description")):
        raise UserError(f"{path} is damaged: it lacks the run's flags or description.")
    document.setdefault("changes", [])
    document.setdefault("untyped_settings", [])
    fingerprints = document.setdefault("fingerprints", {})
    if type(fingerprints) is not dict or any(type(x) is not dict for x in fingerprints.values()):
        raise UserError(f"{path} is damaged: fingerprints must map settings to JSON objects.")
    try:
        document["options"] = RunOptions.from_json(document.get("options", {}))
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from None
    if isinstance(origin := document.get("origin"), str):
        origin = os.path.normpath(Path(directory).resolve() / origin)
        for name in document["flags"].keys() & stored_text.REFERENCES:
            document["flags"][name] = _rebase_file_references(str(document["flags"][name]), origin)
    document["flags"] = stored_text.mark_settings(document["flags"], _find_output_root(directory))
    return cast(RunMetadata, document)


def _find_output_root(run_directory: str | os.PathLike[str]) -> Path:
    """Returns the directory of the search or the seeds that a run is part of, or else its own."""
    path = Path(os.path.abspath(run_directory))
    for parent in path.parents[:3]:
        if (parent / "tuning.json").is_file():
            return parent
    # A project directory may hold a run that its user named `seed_0`.
    is_project = Path.cwd().is_relative_to(path.parent)
    return path.parent if re.fullmatch(r"seed_\d+", path.name) and not is_project else path


def _rebase_file_references(text: str, origin: str) -> str:
    """Rewrites each `file.py:` in `text` that exists under `origin` but not under the cwd."""

    def rebase_match(match: re.Match[str]) -> str:
        original_path = os.path.join(origin, match[0])
        return (
            _get_relative_path(original_path)
            if os.path.isfile(original_path) and not os.path.isfile(match[0])
            else match[0]
        )

    return re.sub(r'[^,"]+?\.py(?=:)', rebase_match, text)


def _get_relative_path(target: str | Path, start: str | Path = os.curdir) -> str:
    try:
        return os.path.relpath(target, start)
    except ValueError:  # On another drive.
        return os.path.abspath(target)


def write(
    directory: Path,
    flags: dict[str, str],
    description: dict[str, object],
    exported_step: int | None,
    changes: list[dict[str, object]],
    fingerprints: dict[str, dict[str, str]] | None = None,
    options: RunOptions | None = None,
) -> None:
    """Replaces the `run.json` of `directory`. `RunMetadata` describes the other arguments."""
    document = {
        **versioned_json.create_header(migrations.RUN_METADATA),
        "exported_step": exported_step,
        "origin": _get_relative_path(
            os.getcwd(), directory.resolve()
        ),  # Relative, so both may move together.
        "flags": flags,
        "options": (options or RunOptions()).to_json(),
        "fingerprints": fingerprints or {},
        "changes": changes,
        "description": description,
    }
    with atomic_files.write_atomically(directory / _FILE_NAME) as file:
        file.write(json.dumps(document, indent=1).encode())
