"""Tells the user's code from that of the standard library and of installed packages."""

import enum
import functools
import importlib.metadata
import os
import sys
import sysconfig
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY_PREFIX = os.path.join(sysconfig.get_path("stdlib"), "")


class CodeSource(enum.StrEnum):
    """The values are phrases for error messages."""

    USER = "your own code"
    INSTALLED = "an installed package"
    STANDARD_LIBRARY = "the standard library"


def classify_path(location: str | Path) -> CodeSource:
    """Classifies a source file or a package directory. tfa_ppo always counts as installed."""
    path = Path(location).expanduser().resolve()
    if path.is_relative_to(_PACKAGE_DIRECTORY):
        return CodeSource.INSTALLED
    # Before resolving too, since some installers fill site-packages with symbolic links.
    for candidate in (Path(location).absolute(), path):
        for parent in candidate.parents:
            relative_path = candidate.relative_to(parent)
            if parent.name in ("site-packages", "dist-packages") or (
                # `pip install --target` writes to a directory of any name.
                str(parent) in sys.path and relative_path in _list_installed_paths(parent, False)
            ):
                is_local = relative_path in _list_installed_paths(parent, True)
                return CodeSource.USER if is_local else CodeSource.INSTALLED
    if any(_is_in_scheme_directory(path, name) for name in ("stdlib", "platstdlib")):
        return CodeSource.STANDARD_LIBRARY
    return CodeSource.INSTALLED if _is_in_scheme_directory(path, "scripts") else CodeSource.USER


def classify_module(name: object) -> CodeSource:
    """Classifies an imported module by name. Built-in functions may have None as `__module__`."""
    if name == "__main__":
        return CodeSource.USER
    module = sys.modules.get(name) if isinstance(name, str) else None
    location = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    if location:
        return classify_path(location)
    is_builtin = not name or str(name).partition(".")[0] in sys.stdlib_module_names
    return CodeSource.STANDARD_LIBRARY if is_builtin else CodeSource.INSTALLED


@functools.cache
def is_user_source_file(file: str) -> bool:
    """Returns whether `file` is Python source of the user's that is not installed.

    A worker's start calls this for every module, so string tests exclude most files first.
    """
    is_library = "site-packages" in file or file.startswith(_STANDARD_LIBRARY_PREFIX)
    return file.endswith(".py") and not is_library and classify_path(file) is CodeSource.USER


def _is_in_scheme_directory(path: Path, scheme_key: str) -> bool:
    """Whether `path` is under `sysconfig.get_path(scheme_key)`."""
    return path.is_relative_to(Path(sysconfig.get_path(scheme_key)).resolve())


@functools.cache
def _list_installed_paths(site_directory: Path, local_only: bool) -> frozenset[Path]:
    """Lists the relative files and directories of the distributions in `site_directory`.

    With `local_only`, it lists only those that were installed by `pip install DIRECTORY`.
    """
    paths: set[Path] = set()
    for metadata_directory in site_directory.glob("*.dist-info"):
        distribution = importlib.metadata.Distribution.at(metadata_directory)
        # Conda packages carry the directory of the machine that built them.
        is_conda = "conda" in (distribution.read_text("INSTALLER") or "")
        if not local_only or (hasattr(distribution.origin, "dir_info") and not is_conda):
            for file in map(Path, distribution.files or ()):
                paths.update((file, *file.parents))
    return frozenset(paths)
