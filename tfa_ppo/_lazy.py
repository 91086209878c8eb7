"""Lazy package attributes, so that importing one module never pays for TensorFlow."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any


def exports(package: str, names: Mapping[str, str] | None = None) -> Callable[[str], Any]:
    """Returns a `__getattr__` for `package` that loads submodules and `names` on first use.

    `names` maps each re-exported name to the module that defines it, relative to `package`.
    """

    def load(name: str) -> Any:
        if name == "__all__":  # `from package import *` asks for it.
            return [*_public_modules(package), *(names or ())]
        if names and name in names:
            return getattr(importlib.import_module(f".{names[name]}", package), name)
        try:
            exists = name.isidentifier() and importlib.util.find_spec(f"{package}.{name}")
        except ModuleNotFoundError as error:  # It is out of scope, and the message says so.
            raise AttributeError(str(error)) from None
        if exists:
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load


def _public_modules(package: str) -> list[str]:
    """Returns the names of the submodules of `package` that have no leading underscore."""
    import pkgutil  # Not at the top, where every start would pay for it.

    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [module.name for module in modules if not module.name.startswith("_")]
