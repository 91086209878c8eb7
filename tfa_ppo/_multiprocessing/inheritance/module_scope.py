"""Decides how much of a module's state a worker process inherits."""

import enum
import sys
from collections.abc import Collection

from tfa_ppo._core import code_source, importing

# Libraries that the user builds on. Their module-level data is never part of a task.
_FRAMEWORKS = (
    *("absl", "gin", "gym", "gymnasium", "keras", "numpy", "tensorflow"),
    *("tensorflow_probability", "tf_agents", "tf_keras", "tfa_ppo"),
)
_BUNDLED_ENVIRONMENTS = ("gymnasium.envs.", "gym.envs.")
_PATCHABLE_STANDARD_MODULES = ("math", "random", "time")
_ENVIRONMENT_BASES = (
    ("gymnasium", "Env"),
    ("gym", "Env"),
    ("pettingzoo", "AECEnv"),
    ("pettingzoo", "ParallelEnv"),
    ("tf_agents.environments.py_environment", "PyEnvironment"),
    ("tfa_ppo.environments.py_environment", "PyEnvironment"),
)


class Scope(enum.IntEnum):
    """What is compared with the parent. Each level includes those before it."""

    NOTHING = enum.auto()
    PATCHES = enum.auto()  # Functions and methods that the user's code replaced.
    CONSTANTS = enum.auto()  # Upper-case scalars.
    DATA = enum.auto()  # All attributes of a package that defines environments.
    USER = enum.auto()  # Also code, and changes after the worker has started.


def get_scope(name: str, file: str, environment_packages: Collection[str] = ()) -> Scope:
    """Returns the scope of the module `name`, which was imported from `file`."""
    if name == "__main__":
        return Scope.USER
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names and not code_source.is_user_source_file(file):
        return Scope.PATCHES if name in _PATCHABLE_STANDARD_MODULES else Scope.NOTHING
    if name.startswith(_BUNDLED_ENVIRONMENTS) and not name.endswith(".registration"):
        return Scope.DATA
    if package in _FRAMEWORKS:
        is_implementation = "._" in name or name.split(".")[1:2] == ["python"]
        is_internal = is_implementation or name.startswith(("tfa_ppo.training", "tfa_ppo.cli"))
        return Scope.NOTHING if is_internal else Scope.PATCHES
    if not file.endswith(".py"):
        return Scope.NOTHING
    if code_source.is_user_source_file(file):
        return Scope.USER
    return Scope.DATA if package in environment_packages else Scope.CONSTANTS


def is_user_module(name: object) -> bool:
    """Whether `name` is the main script, a notebook, or an imported module of the user's."""
    file = getattr(sys.modules.get(str(name)), "__dict__", {}).get("__file__") or ""
    return get_scope(str(name), file) is Scope.USER


def find_environment_packages() -> set[str]:
    """Returns the top-level packages that define an environment, or that were named as one."""
    bases = (getattr(sys.modules.get(module), name, None) for module, name in _ENVIRONMENT_BASES)
    classes = [base for base in bases if isinstance(base, type)]
    for cls in classes:  # The list grows.
        classes.extend(type.__subclasses__(cls))
    packages = {str(cls.__module__).partition(".")[0] for cls in classes}
    return packages | importing.environment_packages
