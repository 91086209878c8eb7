"""Identifies the files of exported models, so that no other file is removed or replaced."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfa_ppo._storage import output_directories
from tfa_ppo.errors import UserError

MANIFEST = "manifest.json"
MANIFEST_KIND = "tfa_ppo export"
_GRAPH = "saved_model.pb"
# By format. A loader needs the first file, so it is removed first.
_FILE_NAMES = {
    "saved_model": (_GRAPH, "fingerprint.pb", "policy_specs.pbtxt"),
    "litert": ("policy.tflite",),
    "onnx": ("policy.onnx",),
}
_VARIABLES_NAME = re.compile(r"variables\.(index|data-\d{5}-of-\d{5})")


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Returns the manifest of the model that tfa_ppo exported to `directory`, if there is one."""
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
        manifest = json.loads((directory / MANIFEST).read_bytes())
        if manifest.get("kind") == MANIFEST_KIND and manifest.get("format") in _FILE_NAMES:
            return manifest
    return None


def has_foreign_model(directory: Path) -> bool:
    """Returns whether `directory` has a file that an export writes, but no manifest of ours."""
    names = [MANIFEST, "variables/variables.index"]
    names += [name for format_names in _FILE_NAMES.values() for name in format_names]
    return not read_manifest(directory) and any(os.path.lexists(directory / name) for name in names)


def check_replaceable(directory: Path, *, include_nested: bool = True) -> None:
    """Raises a `UserError` if an export to `directory` would damage or hide another model.

    With `include_nested`, that includes our own models of several groups or versions.
    """
    output_directories.recover_directory(directory)
    is_file = directory.exists() and not directory.is_dir()
    has_nested_models = include_nested and not read_manifest(directory) and find_models(directory)
    if is_file or has_foreign_model(directory) or has_nested_models:
        raise UserError(
            f"{directory} holds something other than one exported model; move it, or export "
            "elsewhere."
        )


def find_models(base: Path) -> list[Path]:
    """Returns the models in `base/[GROUP/][STEP/]`. No link below `base` is followed.

    A model in a subdirectory of another name is the user's copy, and is left out.
    """
    models = []
    for directory in _walk(base, max_depth=2):
        if manifest := read_manifest(directory):
            group, step = str(manifest.get("group")), str(manifest.get("step"))
            if directory.relative_to(base).parts in ((), (group,), (step,), (group, step)):
                models.append(directory)
    return models


def remove_models(base: Path) -> None:
    """Unless `base` is a link, removes its models and the directories that become empty."""
    if base.is_symlink():
        return
    for directory in list(_walk(base, max_depth=2)):
        output_directories.recover_directory(directory)
    for directory in reversed(find_models(base)):
        remove_model(directory)
        ancestors = (parent for parent in directory.parents if parent.is_relative_to(base))
        output_directories.remove_empty_directories([directory, *ancestors])


def remove_exports(export_directory: Path) -> None:
    """As `remove_models`, for the subdirectory of each format."""
    if not export_directory.is_symlink():
        bases = [export_directory / format_name for format_name in _FILE_NAMES]
        for base in bases:
            remove_models(base)
        output_directories.remove_empty_directories([*bases, export_directory])


def remove_model(directory: Path) -> None:
    """Removes the files of the one model in `directory`, if tfa_ppo exported it."""
    if not (manifest := read_manifest(directory)):
        return
    paths = [directory / name for name in _FILE_NAMES[manifest["format"]]]
    subdirectories = []
    if manifest["format"] == "saved_model":
        subdirectories = [directory / name for name in ("variables", "assets", "assets.extra")]
        variables, assets, extra_assets = subdirectories
        paths += [path for path in _list_entries(variables) if _VARIABLES_NAME.fullmatch(path.name)]
        paths += _list_assets(assets, directory / _GRAPH)
        paths += [path for path in _list_entries(extra_assets) if path.name == "checksums.json"]
    for path in (*paths, directory / MANIFEST):
        path.unlink(missing_ok=True)
    output_directories.remove_empty_directories(subdirectories)


def _list_assets(assets: Path, graph_path: Path) -> list[Path]:
    """Returns the files in `assets` that the serialized SavedModel refers to."""
    paths = [path for path in _list_entries(assets) if path.is_file()]
    if not paths or not graph_path.is_file():
        return []
    graph = graph_path.read_bytes()

    def encode_filename_field(name: bytes) -> bytes:
        """Encodes `AssetFileDef.filename`: the tag of field 2, the length as a varint, the name."""
        length = [len(name)] if len(name) < 128 else [len(name) % 128 + 128, len(name) // 128]
        return bytes([0x12, *length]) + name

    return [path for path in paths if encode_filename_field(os.fsencode(path.name)) in graph]


def _list_entries(directory: Path) -> list[Path]:
    """Returns the sorted entries of `directory`; none if it is a link or cannot be listed."""
    with contextlib.suppress(OSError):
        if not directory.is_symlink():
            return sorted(directory.iterdir())
    return []


def _walk(directory: Path, max_depth: int) -> Iterator[Path]:
    """Yields `directory`, which may be a link, and its visible subdirectories that are not."""
    yield directory
    for entry in _list_entries(Path(os.path.realpath(directory))) if max_depth else ():
        if entry.is_dir() and not entry.is_symlink() and not entry.name.startswith("."):
            yield from _walk(directory / entry.name, max_depth - 1)
