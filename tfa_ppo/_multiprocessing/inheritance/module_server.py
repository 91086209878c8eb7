"""The parent's side of module inheritance: describes and pickles values for one worker."""

import contextlib
import linecache
import multiprocessing
import multiprocessing.context
import os
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from tfa_ppo._core import importing, messages
from tfa_ppo._core.service_thread import ServiceThread
from tfa_ppo._multiprocessing.inheritance import (
    change_detection,
    gin_state,
    main_script,
    module_client,
    module_scope,
    module_state,
    registrations,
    state_pickling,
)
from tfa_ppo._multiprocessing.inheritance.change_detection import ContentWatch, NamespaceWatch
from tfa_ppo._multiprocessing.inheritance.module_scope import Scope
from tfa_ppo._multiprocessing.inheritance.module_state import Key, Node, Path
from tfa_ppo.errors import TrainingError


class ModuleServer:
    """Answers a worker's `ModuleClient` in a thread, until the worker ends.

    A worker asks only about the modules that it imports, so other modules cost nothing.

    Attributes:
        script_names: The globals of the main script that the worker has.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection, self._module_files = connection, importing.list_module_files()
        self._hooks = _capture_registries()
        self._environment, self._bound_values = _copy_environment(), gin_state.list_bound_values()
        self._objects: dict[Key, object] = {}  # Keeps them alive, so that no `id` is reused.
        self._watches: dict[Path, NamespaceWatch | ContentWatch] = {}
        self._script = main_script.get_module()  # `sys.modules` lacks it while a worker starts.
        self.script_names: frozenset[Any] = frozenset()
        ServiceThread(self._serve).start()

    def find_changes(self, *, is_step: bool) -> module_client.Changes | None:
        """Returns what this process has changed since the worker last read it, if anything."""
        paths: list[Path] = []
        delayed_paths: list[Path] = []
        for path, watch in self._watches.copy().items():
            for suffix in watch.take_changes(is_step):
                (delayed_paths if watch.is_delayed else paths).append((*path, *suffix))
        variables, hooks = {}, None
        if _get_encoded_environment() != self._environment[0]:
            old, self._environment = self._environment[1], _copy_environment()
            new = self._environment[1]
            variables = {
                name: new.get(name) for name in old | new if old.get(name) != new.get(name)
            }
        bound_values = gin_state.list_bound_values()
        if not change_detection.has_same_items(bound_values, self._bound_values):
            self._bound_values, hooks = bound_values, _capture_registries()
        if paths or delayed_paths or variables or hooks:
            return module_client.Changes(paths, delayed_paths, variables, hooks)
        return None

    def start(self) -> tuple[Mapping[str, str], set[str], Sequence[Callable[[], None]]]:
        """Returns the module files, the names imported by path, and the registry hooks.

        This is the worker's first request. As arguments of `Process`, they would block its start.
        """
        return self._module_files, importing.names_imported_by_path.copy(), self._hooks

    def read_source(self, file: str) -> list[str]:
        """Returns the lines of `file`, which for a notebook's cell exist only in this process."""
        return linecache.getlines(file)

    def describe(
        self, requests: Mapping[str, frozenset[Hashable] | None], environment_packages: set[str]
    ) -> dict[str, tuple[Scope, Node]]:
        """Returns the scope and tree of each module in `requests`, or of its listed attributes.

        It also starts watching the user's modules, for `find_changes`.
        """
        environment_packages |= module_scope.find_environment_packages()
        trees, missing = {}, {}
        for name, attributes in requests.items():
            module = self._script if name == main_script.NAME else main_script.get_module(name)
            if type(module) is not types.ModuleType:
                missing[name] = attributes
                continue
            scope = module_scope.get_scope(
                name, self._module_files.get(name, ""), environment_packages
            )
            tree = module_state.Namespaces(module, scope).describe(self._objects, attributes)
            if tree.children or scope >= Scope.DATA:
                trees[name] = scope, tree
            if module is self._script and attributes and not attributes <= self.script_names:
                self.script_names |= attributes
                self._watches[name,] = NamespaceWatch(module, vars(module), self.script_names)
            if scope is Scope.USER:
                self._add_watches((name,), tree, set())
        if missing and module_client.client:  # This is a worker that has not imported them.
            inherited = {k: v for k, v in missing.items() if k in module_client.client.module_files}
            trees |= module_client.client.request("describe", inherited, environment_packages)
        return trees

    def fetch(self, key: Key, modules: frozenset[str], shared_keys: list[Key]) -> bytes | str:
        """Returns the pickle of a described value, or the reason that there is none."""
        if key[0] != os.getpid():
            assert module_client.client is not None
            return module_client.client.request("fetch", key, modules, shared_keys)
        references = {
            shared[1]: (module_client.get_counterpart, (shared,))
            for shared in shared_keys
            if shared in self._objects
        }
        try:
            return state_pickling.dumps(self._objects[key], modules, references)
        except Exception as error:
            return messages.format_error_with_type(error)

    def _add_watches(self, path: Path, node: Node, visited: set[Key]) -> None:
        """Adds or replaces the watch of each mutable value at or under `node`, by its `path`."""
        value = self._objects[node.key]
        if node.children is None:
            if path not in self._watches or self._watches[path].value is not value:
                self._watches.pop(path, None)
                if change_detection.is_mutable_container(value):
                    self._watches[path] = ContentWatch(value)
        elif node.key not in visited and type(value) is not types.FunctionType:
            visited.add(node.key)
            if path not in self._watches or self._watches[path].value is not value:
                self._watches[path] = (
                    ContentWatch(value)
                    if type(value) is list
                    else NamespaceWatch(value, module_state.get_mapping(value))
                )
            for name, child in node.children.items():
                self._add_watches((*path, name), child, visited)

    def _serve(self) -> None:
        """Executes each requested method and sends `(error, result)`, until the pipe closes."""
        with contextlib.closing(self._connection), contextlib.suppress(EOFError, OSError):
            while True:
                method, arguments = self._connection.recv()
                try:
                    response: tuple[str | None, object] = None, getattr(self, method)(*arguments)
                except Exception as error:
                    response = messages.format_error_with_location(error), None
                self._connection.send(response)


class ChildInheritance:
    """In a worker, gives the processes that an environment spawns the main script's state.

    Outside a worker, `multiprocessing` runs the main script again for them. It copies a process's
    `_config` to each child and unpickles that before the target, which is the only hook it has.
    """

    _KEY = "tfa_ppo_inheritance"

    def enable(self) -> None:
        """Makes each process that this one spawns inherit module state through this object."""
        multiprocessing.current_process()._config[self._KEY] = self  # type: ignore[attr-defined]

    @classmethod
    def disable_for(cls, process: BaseProcess) -> None:
        """Removes the hook of `enable` from `process`, which has not started yet."""
        process._config.pop(cls._KEY, None)  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[object, ...]:
        """During a spawn, starts a relay thread and makes the child install a `ModuleClient`."""
        if multiprocessing.context.get_spawning_popen() is None:
            return ChildInheritance, ()
        relay_end, child_end = multiprocessing.Pipe()
        ServiceThread(_relay_requests, relay_end, child_end).start()
        return _inherit_in_child, (child_end,)


def _inherit_in_child(connection: Connection) -> ChildInheritance:
    """Installs a `ModuleClient` on `connection`, and returns the hook for further children."""
    module_client.ModuleClient(connection).install()
    return ChildInheritance()


def _relay_requests(connection: Connection, child_end: Connection) -> None:
    """Passes a child's requests on to this worker's parent."""
    assert module_client.client is not None
    with connection, child_end, contextlib.suppress(EOFError, OSError, TrainingError):
        while True:
            method, arguments = connection.recv()
            child_end.close()  # The child has its own copy by now.
            connection.send((None, module_client.client.request(method, *arguments)))


def _capture_registries() -> list[Callable[[], None]]:
    """Returns the functions that reproduce this process's registries in a worker."""
    captured = (
        gin_state.capture_bindings(),
        registrations.capture_gymnasium_ids(),
        registrations.capture_gym_ids(),
        registrations.capture_flags(),
    )
    return [hook for hook in captured if hook]


def _get_encoded_environment() -> dict[object, object]:
    """Returns the live, undecoded mapping behind `os.environ`, which is faster to compare."""
    return getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]


def _copy_environment() -> tuple[dict[object, object], dict[str, str]]:
    """Returns copies of the environment variables, undecoded and decoded."""
    return dict(_get_encoded_environment()), dict(os.environ)
