"""A module that is imported when it is first used."""

import importlib
import types
from typing import Any

from absl import logging

__all__ = ["LazyLoader"]


class LazyLoader(types.ModuleType):
    """A proxy that imports a module on first attribute access, and replaces itself with it.

    Args:
      local_name: The name that the proxy is bound to in `parent_module_globals`.
      parent_module_globals: The `globals()` of the importing module.
      name: The full name of the module to import.
      warning: A message to log when the module is imported.
    """

    def __init__(
        self,
        local_name: str,
        parent_module_globals: dict[str, Any],
        name: str,
        warning: str | None = None,
    ) -> None:
        super().__init__(name)
        self._binding, self._warning = (parent_module_globals, local_name), warning

    def __getattr__(self, name: str) -> Any:
        return getattr(self._import_module(), name)

    def __dir__(self) -> list[str]:
        return dir(self._import_module())

    def _import_module(self) -> types.ModuleType:
        """Imports and returns the module, binds it in the parent's globals, and warns once."""
        parent_globals, local_name = self._binding
        parent_globals[local_name] = importlib.import_module(self.__name__)
        if self._warning:
            logging.warning("%s", self._warning)
            self._warning = None
        return parent_globals[local_name]
