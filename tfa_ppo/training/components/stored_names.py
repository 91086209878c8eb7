"""Checks a `module:name` that was read from a run directory, before anything calls it.

A stored name may refer to the user's own code outside the run directory, or to an object of an
installed package that has the type which its setting expects. Values that the caller passed carry
no `StoredText` mark, and are not checked.
"""

import annotationlib
import functools
import importlib.util
import inspect
import operator
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from tfa_ppo._core import code_source, importing
from tfa_ppo._core.code_source import CodeSource
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import stored_text
from tfa_ppo.training.config.stored_text import StoredText

TRUST_VARIABLE = "TFA_PPO_TRUSTED_MODULES"

# Classes are written `package.Class`, so that comparing them imports no package.
_GAME_BASES = {"pettingzoo.AECEnv", "pettingzoo.ParallelEnv"}
_ENVIRONMENT_BASES = _GAME_BASES | {
    *("gymnasium.Env", "gymnasium.VectorEnv", "gym.Env", "gym.VectorEnv"),
    *("tfa_ppo.PyEnvironment", "tf_agents.PyEnvironment", "tfa_ppo.Dynamics"),
}
_NETWORK_BASES = {"keras.Layer", "tf_keras.Layer", "tensorflow.Module", "tfa_ppo.Network"}
_SCHEDULE_BASES = {"keras.LearningRateSchedule", "tf_keras.LearningRateSchedule"}
# A setting -> the description of its expected type, and the base classes that have that type.
_EXPECTED_TYPES: dict[str, tuple[str, set[str]]] = {
    "env": ("an environment", _ENVIRONMENT_BASES),
    "wrappers": ("a wrapper", _ENVIRONMENT_BASES),
    "callbacks": ("a tfa_ppo.Callback", {"tfa_ppo.Callback"}),
    "agent": ("a PPOAgent", {"tfa_ppo.PPOAgent"}),
    "actor_network": ("a model", _NETWORK_BASES),
    "critic_network": ("a model", _NETWORK_BASES),
    "mask_splitter": ("a mask splitter", set()),
    **dict.fromkeys(stored_text.UPDATE_REFERENCES, ("a schedule", _SCHEDULE_BASES)),
    "optimizer": ("an optimizer", {"keras.BaseOptimizer", "tf_keras._BaseOptimizer"}),
}
# These layers load a SavedModel, which is a program, from the path that they are given.
_MODEL_LOADERS = {"keras.TFSMLayer", "tensorflow_hub.KerasLayer"}
# A setting -> the pattern of the library functions that suit it, whatever their annotations say.
_KNOWN_FUNCTIONS = {
    "env": r"(tfa_ppo|tf_agents)\.environments\.suite_\w+:load",
    "wrappers": r"supersuit(\.\w+)*:\w+_v\d+",
    "mask_splitter": r"tfa_ppo\.distributions\.masks:split_action_mask",
}
_FRAMEWORK_IMPORT = re.compile(
    rb"^\s*(?:from|import)\s[^\n]*\b"
    rb"(?:gym|gymnasium|pettingzoo|keras|tf_keras|tensorflow|tf_agents|tfa_ppo)\b",
    re.MULTILINE,
)


class _UntrustedNameError(Exception):
    """`module` is the entry of `TRUST_VARIABLE` that would allow the name, if there is one."""

    def __init__(self, reason: str, module: str | None = None) -> None:
        super().__init__(reason)
        self.module = module


def check_setting(setting: str, value: object) -> None:
    """Raises a `UserError` unless each stored name in `value` may be imported and called.

    For a setting in `ENVIRONMENT_ARGUMENTS`, it checks the text that the environment could import.
    """
    for text in stored_text.find_marked(value):
        try:
            if setting in stored_text.ENVIRONMENT_ARGUMENTS:
                _check_argument(text, text.directory)
            else:
                _check_reference(setting, text)
        except _UntrustedNameError as error:
            source = f"stored in {text.directory}" if text.directory else "of another worker"
            alternative = f", or set {TRUST_VARIABLE}={error.module}" if error.module else ""
            raise UserError(
                f"The {setting} {str(text)!r} {source} was not loaded: {error}. If you trust it, "
                f"pass it explicitly, as --{setting}=... or load_run(root_dir, {setting}=...)"
                f"{alternative}."
            ) from None


def check_environment(env: object, wrappers: object, env_kwargs: Mapping[str, object]) -> None:
    """Checks the stored names that creating an environment would use."""
    check_setting("env", env)
    check_setting("wrappers", wrappers)
    if stored_text.find_marked(env_kwargs) and not _is_user_environment(env):
        check_setting("env_kwargs", env_kwargs)


def _is_user_environment(env: object) -> bool:
    """Whether `env` is user code or from a trusted module. An import name is imported to decide."""
    from tfa_ppo._env_runtime import registries

    if isinstance(env, str):
        if not registries.is_object_reference(env):
            return False
        env = importing.load_object(env)
    return _is_trusted_object(_unwrap_partial(env))


def _check_reference(setting: str, text: StoredText) -> None:
    """Raises `_UntrustedNameError` unless the name in `text` and its arguments suit `setting`.

    A name that passes the location check is imported, to check the object that it refers to.
    """
    # It must parse `text` as the code that loads it does, or the two could find different files.
    has_arguments = setting not in ("env", "mask_splitter")
    name, args, kwargs = importing.split_arguments(text) if has_arguments else (text, [], {})
    if ":" in name:
        targets = [_resolve_name(setting, name, text.directory)]
    elif setting == "wrappers":
        targets = [_resolve_name(setting, full, text.directory) for full in _qualify_wrapper(name)]
    else:  # A registered id, a Keras optimizer or a built-in schedule.
        targets = [None]
    if not all(map(_is_trusted_object, targets)):
        _check_argument([args, kwargs], text.directory)


def _qualify_wrapper(name: str) -> Iterator[str]:
    """Yields `module:name` for each module in which `find_wrapper` could find the bare `name`."""
    from tfa_ppo._env_runtime import env_wrappers

    for module in sorted({*env_wrappers._DEFAULT_WRAPPER_MODULES.values(), "pettingzoo.utils"}):
        is_installed = importlib.util.find_spec(module.partition(".")[0])
        if is_installed and hasattr(importlib.import_module(module), name.partition(".")[0]):
            yield f"{module}:{name}"


def _resolve_name(setting: str, name: str, directory: str | None) -> object:
    """Returns the checked object that `name` refers to; None for Gymnasium's `module:Id-v0`."""
    location, _, attribute_path = name.rpartition(":")
    _check_location(location, directory)
    attributes = attribute_path.split(".")
    if setting == "env" and not all(map(str.isidentifier, attributes)):
        return None
    target: object = None
    for count, attribute in enumerate(attributes, start=1):
        if attribute.startswith("__"):
            raise _UntrustedNameError(f"it accesses the special attribute {attribute}")
        # Reading an attribute of a library's module or instance can import or run code.
        if count > 1 and not (inspect.isclass(target) or _is_trusted_object(target)):
            is_submodule = getattr(target, "__name__", "").startswith(f"{location}.")
            if not (inspect.ismodule(target) and is_submodule):
                raise _UntrustedNameError(f"it accesses {attribute} through another library")
        target = importing.load_object(f"{location}:{'.'.join(attributes[:count])}")
    target = _unwrap_partial(target)
    if callable(target) and not _is_trusted_object(target):
        _check_library_object(setting, location, attribute_path, target)
    return target


def _check_location(location: str, directory: str | None) -> None:
    """Checks a file or a module before its import, which runs its top-level code."""
    if _is_trusted_module(location):
        return
    if location.endswith(".py"):
        source = _classify_location(location, location, directory)
        if source is not CodeSource.USER:
            raise _UntrustedNameError(f"it runs a file of {source}")
        return
    components = location.split(".")
    # Through `_tfa_ppo_files`, which `importing` provides, a module name could run any file.
    if {"__main__", "_tfa_ppo_files"}.intersection(components) or not all(components):
        raise _UntrustedNameError(f"{location!r} is not a library module")
    for count in range(1, len(components) + 1):
        module = ".".join(components[:count])
        paths = _find_module_paths(module)
        sources = {_classify_location(path, location, directory) for path in paths}
        is_builtin = not paths and module in sys.stdlib_module_names
        if is_builtin or CodeSource.STANDARD_LIBRARY in sources:
            raise _UntrustedNameError(f"{module} is a module of the standard library")
        if count == 1 and CodeSource.INSTALLED in sources and not _uses_framework(paths):
            raise _UntrustedNameError(
                f"the installed package {module} imports no environment or model library", module
            )


def _find_module_paths(module: str) -> list[str]:
    """Returns a module's file or a package's directories. Imports only its parent packages."""
    package, _, _ = module.rpartition(".")
    if package:
        importing.load_object(f"{package}:__name__")
    elif os.getcwd() not in sys.path:
        importing.load_object("sys:__name__")  # Extends `sys.path` as the actual import will.
    try:
        spec = importlib.util.find_spec(module)
    except ImportError, ValueError:  # The import reports the error.
        return []
    if spec and spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [spec.origin] if spec and spec.origin and spec.has_location else []


def _classify_location(path: str, location: str, directory: str | None) -> CodeSource:
    """Classifies `path`, and raises if it is in `directory`, where training writes no code."""
    absolute = Path(os.path.abspath(os.path.expanduser(path)))
    if directory and (
        absolute.is_relative_to(directory)
        or absolute.resolve().is_relative_to(Path(directory).resolve())
    ):
        raise _UntrustedNameError(f"{path} is inside the run directory", location)
    return code_source.classify_path(path)


def _uses_framework(paths: list[str]) -> bool:
    """Whether a source file in `paths` imports a package that defines an expected base class."""
    return any(
        _FRAMEWORK_IMPORT.search(file.read_bytes())
        for path in map(Path, paths)
        for file in (path.rglob("*.py") if path.is_dir() else [path])
        if file.is_file()
    )


def _check_library_object(setting: str, location: str, attribute: str, target: object) -> None:
    """Raises unless `target` has, or is declared to return, the type that `setting` expects."""
    module = _get_module_name(target)
    source = code_source.classify_module(module)
    description, bases = _EXPECTED_TYPES[setting]
    if source is CodeSource.STANDARD_LIBRARY:
        if setting == "mask_splitter" and isinstance(target, operator.itemgetter):
            return
        raise _UntrustedNameError(f"it refers to an object of {source}")
    if inspect.isfunction(target):
        full_names = (f"{location}:{attribute}", f"{module}:{target.__name__}")
        if any(re.fullmatch(_KNOWN_FUNCTIONS.get(setting, ""), name) for name in full_names):
            return
        if setting == "env" and _is_game_factory(location, attribute, module):
            return
        # Internal functions of tfa_ppo load the names that they are given.
        is_internal = module.partition(".")[0] == "tfa_ppo" or target.__name__.startswith("_")
        target_type = None if is_internal else _get_return_type(target)
    else:
        target_type = target if inspect.isclass(target) else type(target)
    actual_bases = _get_base_names(target_type)
    if actual_bases.isdisjoint(bases) or actual_bases & _MODEL_LOADERS:
        raise _UntrustedNameError(
            f"it is defined in the installed module {module}, and is not known to be or to "
            f"return {description}",
            module.partition(".")[0],
        )


def _is_game_factory(location: str, attribute: str, defining_module: str) -> bool:
    """Whether it is one of the three factories that a PettingZoo environment module exports."""
    if attribute.rpartition(".")[2] not in ("env", "parallel_env", "raw_env"):
        return False
    if defining_module.partition(".")[0] in ("pettingzoo", "mpe2"):
        return True
    return any(
        _get_base_names(member) & _GAME_BASES
        for name in (location, defining_module)
        for member in list(getattr(sys.modules.get(name), "__dict__", {}).values())
    )


def _get_return_type(function: object) -> object:
    """Looks the return annotation up in the function's globals, without its type arguments."""
    function = inspect.unwrap(function)  # type: ignore[arg-type]
    annotations = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
    name, *attributes = annotations.get("return", "").strip("'\"").partition("[")[0].split(".")
    result = getattr(function, "__globals__", {}).get(name)
    for attribute in attributes:
        result = getattr(result, attribute, None)
    return result


def _check_argument(value: object, directory: str | None) -> None:
    """Rejects a literal argument that would make library code import or call another name."""
    if isinstance(value, dict):
        if "class_name" in value:
            raise _UntrustedNameError("an argument is a serialized Keras object")
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        for item in value:
            _check_argument(item, directory)
    elif isinstance(value, str) and (match := re.match(r"\s*(.+\.py|\w[\w.]*):(\S+)", value)):
        location, name = match.groups()
        is_file = location.endswith(".py")
        package = location.partition(".")[0]
        # Gymnasium imports the module of any `module:text`, which is harmless for these.
        if (location in sys.modules or location == "http") and not name[0].isidentifier():
            return  # As "random:3" or a URL.
        if not (is_file or package in sys.stdlib_module_names or _find_module_paths(package)):
            return  # Other text that contains a colon.
        _check_location(location, directory)
        if re.fullmatch(r"[\w.]+(\(.*)?", name) and not _is_trusted_module(location):
            raise _UntrustedNameError(f"it passes the name {str(value)!r} to a library", location)


def _is_trusted_object(target: object) -> bool:
    """Whether `target` is defined in user code, or in a module that `TRUST_VARIABLE` lists."""
    module = _get_module_name(target)
    return code_source.classify_module(module) is CodeSource.USER or _is_trusted_module(module)


def _is_trusted_module(module: str) -> bool:
    """Whether `TRUST_VARIABLE` lists this module or file, or a package that contains it."""
    entries = filter(None, map(str.strip, os.environ.get(TRUST_VARIABLE, "").split(",")))
    return any(module == entry or module.startswith(f"{entry}.") for entry in entries)


def _get_module_name(target: object) -> str:
    """Returns the name of the module that defines `target`, or "" if it declares none."""
    name = getattr(target, "__name__" if inspect.ismodule(target) else "__module__", None)
    return name if isinstance(name, str) else ""


def _get_base_names(value: object) -> set[str]:
    """Returns `package.Class` for each class in the MRO of `value`; empty if it is not a class."""
    bases = value.__mro__ if inspect.isclass(value) else ()
    return {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in bases}


def _unwrap_partial(target: object) -> object:
    return _unwrap_partial(target.func) if isinstance(target, functools.partial) else target
