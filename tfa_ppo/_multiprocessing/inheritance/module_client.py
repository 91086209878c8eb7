"""The worker's side of module inheritance.

After the worker imports a module that its parent has too, it compares the two and fetches each
value that differs. The main script's changes thus take effect without running that script.
"""

import contextlib
import linecache
import os
import pickle
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tfa_ppo._core import code_source, import_hooks, importing, messages
from tfa_ppo._multiprocessing.inheritance import (
    change_detection,
    local_resources,
    main_script,
    module_scope,
    module_state,
    state_pickling,
)
from tfa_ppo._multiprocessing.inheritance.local_resources import SourceIndex, Variable
from tfa_ppo._multiprocessing.inheritance.module_scope import Scope
from tfa_ppo._multiprocessing.inheritance.module_state import Key, Namespaces, Node, Path
from tfa_ppo.errors import TrainingError, UserError

client: ModuleClient | None = None  # Set in a worker.

_MISSING = object()
_IMMUTABLE_TYPES = (*module_state.SCALAR_TYPES, tuple, frozenset, types.CodeType)


class Changes(NamedTuple):
    """What the parent changed while the worker was running."""

    paths: list[Path]
    delayed_paths: list[Path]  # The worker may have taken steps since these changed.
    environment_variables: Mapping[str, str | None]  # None for a removed variable.
    hooks: Sequence[Callable[[], None]] | None  # Set if a gin binding has changed.


class _Difference(NamedTuple):
    path: Path
    owner: object  # The worker's namespace that holds the value.
    local: object
    remote: Node

    @property
    def variable(self) -> Variable:
        return Variable.create(self.path, self.owner)


class _ImportState(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.pending: list[str] = []


class ModuleClient:
    """Gives the modules of this worker the state that they have in the parent.

    Attributes:
        module_files: The source file of each module that the parent has imported.
        signatures: The parent's signature of each leaf, as of its last comparison.
        error: The first failure to transfer a value, which the user's code may have caught.
    """

    def __init__(self, connection: Connection) -> None:
        self.error: UserError | None = None
        self._connection, self._lock = connection, threading.Lock()
        self._pid = os.getpid()
        self._imports = _ImportState()
        self._scopes: dict[str, Scope] = {}  # Of the modules that were compared in full.
        self._counterparts: dict[Key, object] = {}
        self._keys_by_id: dict[int, Key] = {}
        self._changed_variables: set[Variable] = set()
        self._own_paths: set[Path] = set()
        self.signatures: dict[Path, object] = {}
        self._script_names: set[str] = set()  # Those that the parent watches.
        self.module_files: Mapping[str, str]
        self._hooks: Sequence[Callable[[], None]]
        self.module_files, names, self._hooks = self.request("start")
        importing.names_imported_by_path.update(names)

    def install(self) -> None:
        """Applies the state of the modules imported so far, and of all later ones."""
        global client
        client = self
        scopes = {name: module_scope.get_scope(name, f) for name, f in self.module_files.items()}
        names = [name for name, scope in scopes.items() if scope is not Scope.NOTHING]
        importing.inherited_module_files.update(self.module_files)
        import_hooks.pin_files({n: self.module_files[n] for n in names if scopes[n] is Scope.USER})
        import_hooks.wrap_imports(
            [name for name in names if self.module_files[name].endswith(".py")], self._importing
        )
        self.update([(name,) for name in names if name in sys.modules])
        for hook in self._hooks:
            hook()

    def request(self, method: str, *arguments: object) -> Any:
        """Calls a method of the parent's `ModuleServer`."""
        with self._lock:
            self._connection.send((method, arguments))
            error, result = self._connection.recv()
        if error:
            raise TrainingError(f"cannot read the modules of the parent process: {error}")
        return result

    def apply_changes(self, changes: Changes) -> None:
        """Applies the parent's `changes` to environment variables, registries and modules.

        Raises `UserError` if a value that the environment may use is in `changes.delayed_paths`.
        """
        for name, value in changes.environment_variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._hooks = changes.hooks or self._hooks
        for hook in changes.hooks or ():
            hook()
        self.update(changes.paths, is_running=True)
        for path in self.update(changes.delayed_paths, is_running=True):
            if path[0] == main_script.NAME or any(map(self._get_index().is_mentioned, path[1:])):
                raise UserError(
                    f"{self._format_path(path)} was modified in place, and is too large to be "
                    "compared before each step of a worker process; assign a modified copy"
                )
        self.watch_script_globals()

    def watch_script_globals(self) -> None:
        """Has the parent report later changes to the globals that came with pickles."""
        for file in main_script.source_files - linecache.cache.keys():
            linecache.cache[file] = 0, None, self.request("read_source", file), file
        received = {name for name in main_script.get_globals() if not name.startswith("__")}
        if names := received - self._script_names:
            self._script_names |= names
            self._compare([(main_script.NAME, name) for name in names], is_running=False)

    def update(self, paths: Sequence[Path], *, is_running: bool = False) -> list[Path]:
        """Makes the values at and under `paths` equal to the parent's. Returns those changed.

        With `is_running`, variables that this worker's environments write are left as they are:
        the parent may be stepping an environment of its own.
        """
        paths = [path for path in paths if not (is_running and path in self._own_paths)]
        if not paths:
            return []
        comparison = self._compare(paths, is_running)
        self._apply(comparison.differences, is_running)
        comparison.restore_key_order()
        self._changed_variables |= comparison.deleted_variables
        return [difference.path for difference in comparison.differences]

    def _compare(self, paths: Sequence[Path], is_running: bool) -> _Comparison:
        """Requests the parent's trees for `paths`, and compares this worker's modules with them.

        Aliases and deletions are applied immediately; the result holds the other differences.
        """
        requests: dict[Any, frozenset[Hashable] | None] = {}
        for name, *attributes in paths:
            if type(main_script.get_module(str(name))) is types.ModuleType:
                earlier = requests.get(name, frozenset())
                is_whole = earlier is None or not attributes
                requests[name] = None if is_whole else frozenset({*(earlier or ()), attributes[0]})
        trees = self.request("describe", requests, module_scope.find_environment_packages())
        comparison = _Comparison(self, set(paths), is_running)
        for name, (scope, tree) in trees.items():
            if scope >= Scope.DATA:
                self._scopes[name] = scope
            module = main_script.get_module(name)
            assert module is not None
            comparison.compare(Namespaces(module, scope), module, tree, (name,))
        return comparison

    def is_own_variable(self, path: Path, owner: object, local: object) -> bool:
        """Whether this worker changed the value at `path`, or has code that does.

        A true result is recorded, so later updates of the running worker skip `path`.
        """
        if local is _MISSING or path not in self.signatures:
            is_changed = False
        else:
            is_changed = module_state.get_signature(local, False) != self.signatures[path]
        if is_changed or self._get_index(is_strict=True).is_written(Variable.create(path, owner)):
            self._own_paths.add(path)
        return path in self._own_paths

    def find_counterpart(self, key: Key) -> object:
        """Returns the local object that is paired with the parent's `key`, or `_MISSING`."""
        return self._counterparts.get(key, _MISSING)

    def pair(self, local: object, key: Key) -> bool:
        """Pairs `local` with the parent's object `key`; returns False if it has another key."""
        if type(local) in _IMMUTABLE_TYPES:
            return True
        if self._keys_by_id.setdefault(id(local), key) != key:
            return False
        if self._counterparts.setdefault(key, local) is not local:
            del self._keys_by_id[id(self._counterparts[key])]
            self._counterparts[key] = local
        return True

    @contextlib.contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        """Wraps the import of `name`, and applies the parent's state after the outermost import.

        The update is deferred because the parent's state includes the side effects of that import.
        """
        imports = self._imports
        imports.depth += 1
        try:
            yield
            imports.pending.append(name)
        finally:
            imports.depth -= 1
        if imports.depth == 0 and os.getpid() == self._pid:  # A fork must not use the pipe.
            names, imports.pending = imports.pending, []
            paths: list[Path] = [(name,) for name in names]
            if any(code_source.is_user_source_file(self.module_files[name]) for name in names):
                # The import may have assigned again to what the main script changed.
                changed = self._changed_variables
                paths += [
                    difference.path
                    for difference in changed
                    if not self._get_index().is_written(difference)
                ]
            with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
                self.update(paths)  # An orphaned worker still imports modules to save its run.
                self.watch_script_globals()
            for hook in self._hooks if self._scopes.keys() & names else ():
                hook()

    def _format_path(self, path: Path) -> str:
        """Returns `path` as a dotted name; a module imported by path is named by its file."""
        name = str(path[0])
        name = self.module_files[name] if name.startswith("_tfa_ppo_files.") else name
        return ".".join([name, *map(str, path[1:])])

    def _get_index(self, *, is_strict: bool = False) -> SourceIndex:
        """Returns the `SourceIndex` of the fully compared modules and the main script."""
        files = {self.module_files[name] for name in self._scopes if name != main_script.NAME}
        return local_resources.get_index(frozenset(files | main_script.source_files), is_strict)

    def _apply(self, differences: list[_Difference], is_running: bool) -> None:
        """Fetches the parent's value for each of `differences`, and assigns it in this worker.

        It skips process-specific values, and initialization flags whose resource is not
        transferred. `_validate_failure` decides whether a failed transfer raises.
        """
        values: dict[Key, object] = {}
        loaded: list[_Difference] = []
        failed: list[_Difference] = []
        for difference in differences:
            key = difference.remote.key
            if self._is_specific_to_process(difference):
                continue
            try:
                if key not in values:
                    values[key] = self._fetch(key)
                loaded.append(difference)
            except UserError as error:
                is_added = is_running and difference.local is _MISSING
                if not is_added or self._get_index().is_mentioned(difference.path[-1]):
                    self._validate_failure(difference, str(error))
                failed.append(difference)
        flags = {
            difference.path
            for difference in loaded
            if _may_be_initialization_flag(difference, values)
        }
        failed_names = {name for difference in failed for name in difference.path[1:]}
        loaded_names = {
            name
            for difference in loaded
            if difference.path not in flags
            for name in difference.path[1:]
        }
        for difference in loaded:
            path, owner, local, remote = difference
            if path in flags:
                # Such a flag is transferred only together with the result of the initialization.
                names = self._get_index().find_guarded_names(difference.variable)
                if names is not None and (names & failed_names or not names & loaded_names):
                    continue
            value = values[remote.key]
            is_counterpart = self.find_counterpart(remote.key) is local and local is not value
            if is_counterpart and change_detection.copy_content(value, local):
                value = values[remote.key] = local  # An environment may hold a reference to it.
            module_state.set_child(owner, path[-1], value)
            self.pair(value, remote.key)
            self._changed_variables.add(difference.variable)
            self.signatures.pop(path, None)
            if remote.children is None:
                self.signatures[path] = module_state.get_signature(value, False)

    def _fetch(self, key: Key) -> object:
        """Returns a copy of the parent's object `key`, or raises `UserError` if pickling fails."""
        shared_keys = list(self._counterparts)
        pickled = self.request("fetch", key, frozenset(self._scopes), shared_keys)
        if isinstance(pickled, str):
            raise UserError(pickled)
        try:
            return pickle.loads(pickled)
        except Exception as error:
            raise UserError(messages.format_error_with_type(error)) from error

    def _is_specific_to_process(self, difference: _Difference) -> bool:
        """Whether the value holds the process id, a new temporary path, or the only instance."""
        path, _, local, remote = difference
        if isinstance(local, int | str | os.PathLike) and type(local) is not bool:
            text, file = str(local), self.module_files.get(str(path[0]), "")
            if str(self._pid) in text and local_resources.uses_name(file, "getpid"):
                return text.replace(str(self._pid), str(remote.key[0])) == str(
                    self._fetch(remote.key)
                )
            is_temporary = os.path.isabs(text) and os.path.dirname(text) == tempfile.gettempdir()
            if is_temporary and local_resources.uses_name(file, "mkdtemp", "mkstemp"):
                return str(self._fetch(remote.key))[:-8] == text[:-8]  # 8 characters are random.
        is_unset = type(local) in (types.NoneType, bool, int, list, set) and not local
        return is_unset and self._get_index().is_instance_marker(difference.variable)

    def _validate_failure(self, difference: _Difference, reason: str) -> None:
        """Raises unless this process has its own version of the value, or will create one."""
        path, _, local, remote = difference
        is_container = isinstance(local, dict | list | set | tuple) or callable(local)
        if state_pickling.get_type_name(local) == remote.type_name and (
            not is_container or not remote.type_name.startswith(("builtins.", "functools."))
        ):
            return  # Such as a session or a thread pool that the import created.
        if self._get_index().is_created(difference.variable):
            return
        name = self._format_path(path)
        error = UserError(
            f"{name} was changed after its module was imported, and cannot be sent to a worker "
            f"process ({reason}); set it in that module or in the environment's constructor"
        )
        self.error = self.error or error
        raise error


class _Comparison:
    """Collects the differences at and under `paths`. Aliases and deletions are applied at once."""

    def __init__(self, client: ModuleClient, paths: set[Path], is_running: bool) -> None:
        self.differences: list[_Difference] = []
        self.deleted_variables: set[Variable] = set()
        self._client, self._paths, self._is_running = client, paths, is_running
        self._prefixes = {path[:length] for path in paths for length in range(1, len(path))}
        self._visited: set[Key] = set()  # Namespaces.
        self._dicts: list[tuple[dict[Hashable, object], list[Hashable]]] = []

    def compare(self, namespaces: Namespaces, owner: object, node: Node, path: Path) -> None:
        """Compares the children of the local namespace `owner` with those of the parent's `node`.

        It appends to `differences`, and deletes the selected children that the parent lacks.
        """
        assert node.children is not None
        is_selected = any(path[:length] in self._paths for length in range(1, len(path) + 1))
        local_children = namespaces.list_children(owner)
        if is_selected:
            self._visited.add(node.key)
        if type(owner) is dict and is_selected:
            self._dicts.append((owner, list(node.children)))
        for name in {**node.children, **local_children}:
            child_path = (*path, name)
            is_child_selected = is_selected or child_path in self._paths
            if name in node.children and (is_child_selected or child_path in self._prefixes):
                local = local_children.get(name, _MISSING)
                self._compare_child(
                    namespaces, _Difference(child_path, owner, local, node.children[name])
                )
            elif (
                is_child_selected
                and namespaces.scope >= Scope.DATA
                and not self._is_kept(child_path, owner, local_children[name])
            ):
                module_state.delete_child(owner, name)
                self.deleted_variables.add(Variable.create(child_path, owner))

    def restore_key_order(self) -> None:
        """Reorders the keys of each compared dict in place, to match the parent's order."""
        for mapping, keys in self._dicts:
            if list(mapping) != keys:
                mapping.update([(key, mapping.pop(key)) for key in keys if key in mapping])

    def _is_kept(self, path: Path, owner: object, local: object) -> bool:
        """Whether the worker is running and modifies the variable at `path` itself."""
        return self._is_running and self._client.is_own_variable(path, owner, local)

    def _compare_child(self, namespaces: Namespaces, candidate: _Difference) -> None:
        """Appends `candidate` to `differences` if its signatures differ, or else recurses.

        If the parent's object already has a local counterpart, that is assigned first.
        """
        path, owner, local, remote = candidate
        is_namespace = remote.children is not None
        is_ancestor = path in self._prefixes and path not in self._paths
        if not is_ancestor and self._is_kept(path, owner, local):
            return
        counterpart = self._client.find_counterpart(remote.key)
        if counterpart is not _MISSING and counterpart is not local:
            local = counterpart  # The parent has one object under several names.
            module_state.set_child(owner, path[-1], local)
        if is_namespace and remote.key in self._visited:
            return
        is_match = (
            local is not _MISSING
            and module_state.get_signature(local, is_namespace) == remote.signature
            and self._client.pair(local, remote.key)
        )
        if not is_match:
            self.differences.append(candidate._replace(local=local))
        elif is_namespace:
            self.compare(namespaces, local, remote, path)
        else:
            self._client.signatures[path] = remote.signature


def get_counterpart(key: Key) -> object:
    """Returns the worker's object for one of the parent's. Pickles refer to this function."""
    assert client is not None
    return client.find_counterpart(key)


def _may_be_initialization_flag(difference: _Difference, values: Mapping[Key, object]) -> bool:
    """Whether the local value is None or False, and the parent's in `values` is a bool or int."""
    was_unset = difference.local is None or difference.local is False
    return was_unset and isinstance(values[difference.remote.key], int)
