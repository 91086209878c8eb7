"""Imports objects from user-supplied references, and optional packages."""

import ast
import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from tfa_ppo._core import messages, process_settings
from tfa_ppo.errors import UserError

inherited_module_files: dict[str, str] = {}  # In a worker, its parent's `list_module_files()`.
environment_packages: set[str] = set()  # The top-level packages of named environments.
names_imported_by_path: set[str] = set()  # A worker also has its parent's.
_module_names: dict[Path, str] = {}
_import_settings: dict[str, process_settings.IsolatedSettings] = {}


def make_missing_extra_error(subject: str, extra: str) -> UserError:
    """Returns the error that tells the user to install an optional dependency.

    Args:
        subject: The feature that needs it, which starts the message.
        extra: The name of the package extra that provides it.
    """
    return UserError(f"{subject} needs the '{extra}' extra: pip install 'tfa-ppo[{extra}]'")


def import_optional_module(module: str, extra: str) -> ModuleType:
    """Imports and returns an optional module.

    Args:
        module: The dotted name of the module.
        extra: The package extra that provides it.

    Raises:
        UserError: If the module is not installed. The message names `extra`.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise make_missing_extra_error(f"{module} is not installed; it", extra) from error


def load_object(reference: str) -> Any:
    """Returns the object named by `package.module:name` or `path/file.py:name`.

    The working directory is also searched for modules, and a file may import its sibling files. A
    file is executed once per process, however often it is referenced.
    """
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise UserError(f"{reference!r} is neither package.module:name nor path/file.py:name")
    try:
        value: Any = _load_file(location) if location.endswith(".py") else _load_module(location)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"cannot import {location!r}: {messages.format_error_with_type(error)}"
        ) from error
    for attribute_name in name.split("."):
        if not hasattr(value, attribute_name):
            hint = messages.format_suggestion(attribute_name, dir(value), count=3)
            raise UserError(f"{location!r} defines no {name!r}.{hint}")
        value = getattr(value, attribute_name)
    return value


def split_arguments(text: str) -> tuple[str, list[Any], dict[str, object]]:
    """Splits `name(1, key=2)` into the name and the arguments, which must be literals."""
    name = text.strip()
    if not name.endswith(")"):
        return name, [], {}
    start = name.find("(", name.find(".py:") + 1)
    try:
        call: Any = ast.parse(f"f{name[start:]}", mode="eval").body
        args = [ast.literal_eval(node) for node in call.args]
        kwargs = {node.arg: ast.literal_eval(node.value) for node in call.keywords}
    except SyntaxError, ValueError, AttributeError:
        raise UserError(f"the arguments of {text!r} must be literals") from None
    return name[:start], args, kwargs


def load_with_arguments(reference: str) -> Any:
    """As `load_object`; a `reference` that ends in `(arguments)` returns a `functools.partial`."""
    name, args, kwargs = split_arguments(reference)
    value = load_object(name)
    if (args or kwargs) and not callable(value):
        raise UserError(f"{name} is no class or function, so it takes no arguments")
    return functools.partial(value, *args, **kwargs) if args or kwargs else value


def import_module(name: str) -> ModuleType:
    """Imports a user's module, and reverts its changes to `IsolatedSettings`' process settings.

    Those changes apply again whenever an environment of that module is constructed.
    """
    if process_settings.is_constructing():
        environment_packages.add(name.partition(".")[0])
    if name not in sys.modules:
        _import_settings[name] = process_settings.IsolatedSettings()
        with _import_settings[name]:
            importlib.import_module(name)
    if name in _import_settings and process_settings.is_constructing():
        _import_settings[name].apply()
    return importlib.import_module(name)


def get_modules_imported_by_path() -> list[ModuleType]:
    """Returns the modules that `load_object` imported by path, which have no importable name."""
    return [sys.modules[name] for name in names_imported_by_path if name in sys.modules]


def list_module_files() -> dict[str, str]:
    """Returns the source file of each module that this process or its parent has imported."""
    files = dict(inherited_module_files)
    for name, module in sys.modules.copy().items():
        spec = vars(module).get("__spec__") if type(module) is ModuleType else None
        if spec and spec.name == name and not getattr(spec, "_initializing", False):
            files[name] = spec.origin or ""
    return files


def _append_to_sys_path(directory: str) -> None:
    if directory not in sys.path:
        sys.path.append(directory)


def _load_module(name: str) -> ModuleType:
    """Appends the caller's directory to `sys.path`, and imports the module `name`."""
    # Console scripts do not search the working directory, unlike `python -m`.
    _append_to_sys_path(process_settings.get_caller_directory())
    return import_module(name)


def _load_file(location: str) -> ModuleType:
    """Imports the Python file at `location`, which is relative to the caller's directory."""
    path = Path(process_settings.get_caller_directory(), os.path.expanduser(location)).resolve()
    if not path.is_file():
        raise UserError(f"there is no file {location!r} (looked for {path})")
    if _module_names.get(path) not in sys.modules:
        _module_names[path] = _find_imported_name(path) or _choose_module_name(path)
    return import_module(_module_names[path])


def _find_imported_name(path: Path) -> str | None:
    """Finds the module that the program imported from `path` itself, and may have configured."""
    files = list_module_files().items()
    return next((name for name, file in files if _is_same_file(file, path)), None)


def _choose_module_name(path: Path) -> str:
    """Returns a name under which this process and its children can import `path`.

    Extends `sys.path` as needed, and adds the name to `names_imported_by_path`.
    """
    _append_to_sys_path(str(path.parent))
    importlib.invalidate_caches()
    name = path.stem
    is_name_available = name.isidentifier() and name not in sys.modules
    spec = importlib.util.find_spec(name) if is_name_available else None
    if not (spec and _is_same_file(spec.origin, path)):  # A `random.py` must not shadow a module.
        _append_to_sys_path(os.path.join(os.path.dirname(__file__), "search_path"))
        name = f"_tfa_ppo_files.{os.fsencode(path).hex()}"
    names_imported_by_path.add(name)
    return name


def _is_same_file(file: str | None, path: Path) -> bool:
    return file is not None and file.endswith(path.name) and Path(file).resolve() == path
