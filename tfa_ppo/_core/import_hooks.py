"""Calls a hook on a module immediately after it is imported."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]

ImportContext = Callable[[str], AbstractContextManager[object]]

_hooks: dict[str, list[Hook]] = {}
_contexts: dict[str, list[ImportContext]] = {}
_pinned_files: dict[str, str] = {}


def register_post_import_hook(name: str, hook: Hook) -> None:
    """Registers `hook` to be called with a module after its import, or calls it if imported.

    Args:
        name: The module's dotted name. `package.*` matches each module under a top-level package
            that is imported later.
        hook: Takes the module.
    """
    if not _hooks:
        sys.meta_path.insert(0, _Finder())
    _hooks.setdefault(name, []).append(hook)
    if sys.modules.get(name) is not None:
        hook(sys.modules[name])


def wrap_imports(names: Sequence[str], context: ImportContext) -> None:
    """Executes each of the modules `names` inside `with context(name)`, once it is imported."""
    for name in names:
        if context not in _contexts.setdefault(name, []):
            _contexts[name].append(context)


def pin_files(files: Mapping[str, str]) -> None:
    """Makes each module in `files` load from its mapped file, regardless of `sys.path`."""
    _pinned_files.update(files)


class _Finder:
    """Delegates to the other finders, and wraps the loader of a hooked module in `_Loader`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Returns the spec of a hooked module `name` with its loader wrapped, or else None."""
        hooks = _hooks.get(name) or _hooks.get(f"{name.partition('.')[0]}.*")
        if hooks is None and name not in _contexts:
            return None
        other_finders = (
            finder
            for finder in sys.meta_path
            if hasattr(finder, "find_spec") and type(finder) is not _Finder
        )
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in other_finders)), None
        )
        if (file := _pinned_files.get(name)) and (spec is None or spec.origin != file):
            spec = importlib.util.spec_from_file_location(name, file)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, hooks or [])  # type: ignore[assignment]
        return spec


class _Loader:
    """Wraps a loader, to enter the import contexts and call the hooks around `exec_module`."""

    def __init__(self, loader: Any, hooks: list[Hook]) -> None:
        self._loader, self._hooks = loader, hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        """Executes `module` and then its hooks, both inside its import contexts."""
        module.__loader__ = module.__spec__.loader = self._loader
        name = module.__spec__.name
        with contextlib.ExitStack() as stack:
            for context in _contexts.get(name, ()):
                stack.enter_context(context(name))
            self._loader.exec_module(module)
            for hook in self._hooks:
                hook(module)
