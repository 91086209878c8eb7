"""Pickles and digests of module-level values, for a worker process."""

import contextlib
import hashlib
import importlib
import io
import mmap
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any

import cloudpickle

from tfa_ppo._multiprocessing.inheritance import main_script, module_scope

_FUNCTION_ATTRIBUTES = ["__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__"]
_MAX_SEED = 2**64  # A generator without a seed takes 128 bits of entropy.


def dumps(
    value: object,
    worker_modules: frozenset[str] = frozenset(),
    references: Mapping[int, tuple[Callable[..., object], tuple[object, ...]]] | None = None,
) -> bytes:
    """Pickles `value` with cloudpickle, and raises if it owns a resource of this process.

    Args:
        value: The object to pickle.
        worker_modules: Modules that the worker has. Their functions keep those modules' globals.
        references: By `id`, the reduce value of each object that the worker has a counterpart of.
    """
    file = io.BytesIO()
    _StatePickler(file, value, worker_modules, references or {}).dump(value)
    return file.getvalue()


def dumps_definition(value: object) -> bytes:
    """Pickles a constructor or a registration with `DefinitionPickler`."""
    file = io.BytesIO()
    DefinitionPickler(file).dump(value)
    return file.getvalue()


def dumps_message(
    value: object,
    script_names: Container[str],
    buffer_callback: Callable[[pickle.PickleBuffer], object] | None = None,
) -> bytes:
    """Pickles a call or a result. Both processes have the main script's `script_names`."""
    file = io.BytesIO()
    pickler = _MessagePickler(file, 5, buffer_callback)
    pickler.script_names = script_names
    pickler.dump(value)
    return file.getvalue()


def compute_digest(value: object) -> bytes:
    """Hashes any value. An object that cannot be pickled contributes only its type."""
    if type(value) in (set, frozenset):  # Their order depends on the process's hash seed.
        value = sorted(map(compute_digest, value))  # type: ignore[call-overload]
    digest = hashlib.sha256()
    try:
        _DigestPickler(types.SimpleNamespace(write=digest.update)).dump(value)
    except Exception:
        return get_type_name(value).encode()
    return digest.digest()


def get_type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def get_cell_contents(function: types.FunctionType) -> dict[int, object]:
    """Returns the value of each closure cell that has one, by index."""
    contents = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            contents[index] = cell.cell_contents
    return contents


def describe_code(code: types.CodeType) -> str:
    """Returns what determines the code's behavior, without line numbers."""
    constants = [
        describe_code(item) if isinstance(item, types.CodeType) else item for item in code.co_consts
    ]
    constants = [sorted(map(repr, item)) if type(item) is frozenset else item for item in constants]
    return repr((code.co_code, code.co_names, constants))


class _MessagePickler(cloudpickle.Pickler):
    """As cloudpickle, but for shared classes, and for the gin configurables of the main script."""

    script_names: Container[str] = ()

    def reducer_override(self, obj: Any) -> Any:
        """Pickles classes in `script_names` by name, and gin wrappers with gin's own globals."""
        if issubclass(type(obj), type):
            if obj.__module__ == "numpy":  # cloudpickle's test is most of the cost of an array.
                return NotImplemented
            # Loading a class by value would replace the attributes of the receiver's class.
            if obj.__name__ in self.script_names and _is_script_class(obj):
                return main_script.get_global, (obj.__name__,)
        elif type(obj) is not types.FunctionType or obj.__module__ == "numpy._core.numeric":
            return NotImplemented
        reduced = super().reducer_override(obj)
        is_by_value = type(obj) is types.FunctionType and reduced is not NotImplemented
        if is_by_value and obj.__globals__.get("__name__") == "gin.config":
            return _reduce_with_module_globals(obj)  # A copy of gin's globals has no bindings.
        return reduced


class DefinitionPickler(_MessagePickler):
    """Puts the main script's classes, and its functions' globals, in the worker's `main_script`."""

    def reducer_override(self, obj: object) -> Any:
        """Pickles the main script's functions and classes to load into `main_script`."""
        reduced = super().reducer_override(obj)
        if _is_script_function(obj):
            _, (code, module_attributes, *_), state, *_ = self._dynamic_function_reduce(obj)
            arguments = (
                code,
                code.co_filename,
                module_attributes,
            )  # cloudpickle omits the file name.
            return _create_script_function, arguments, state, None, None, _set_script_function_state
        if reduced is not NotImplemented and _is_script_class(obj):
            return *reduced[:5], _set_script_class_state
        return reduced


class _StatePickler(DefinitionPickler):
    def __init__(
        self,
        file: io.BytesIO,
        root: object,
        worker_modules: frozenset[str],
        references: Mapping[int, object],
    ) -> None:
        super().__init__(file)
        self._root, self._worker_modules, self._references = root, worker_modules, references

    def reducer_override(self, obj: object) -> Any:
        """Pickles shared objects and memory maps by reference, and unseeded generators as new.

        Raises `TypeError` if `obj` owns a resource of this process.
        """
        if obj is not self._root and id(obj) in self._references:
            return self._references[id(obj)]
        if type(obj) is types.FunctionType and not _is_script_function(obj):
            return self._reduce_function(obj)
        if _owns_resource(obj):
            raise TypeError(f"a {get_type_name(obj)} owns a resource of its process")
        if _is_unseeded_generator(obj):  # Copies would draw the same numbers in every worker.
            return _create_generator, (type(obj),)
        return _reduce_memory_map(obj) or super().reducer_override(obj)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        """Pickles `function` by value if a reference would be wrong or block in the worker.

        If the worker has the function's module, the copy uses that module's globals.
        """
        home = function.__globals__.get("__name__")
        reduced = super().reducer_override(function)
        # By reference, the worker would find the function that this one replaces.
        is_patch = home != function.__module__ and module_scope.is_user_module(home)
        is_requested = function is self._root and home in self._worker_modules
        spec = function.__globals__.get("__spec__")
        is_importing = getattr(spec, "_initializing", False)  # A reference would wait for it.
        if reduced is NotImplemented and not (is_patch or is_requested or is_importing):
            return reduced
        module = sys.modules.get(str(home))
        if home in self._worker_modules and module and vars(module) is function.__globals__:
            return _reduce_with_module_globals(function)
        return self._dynamic_function_reduce(function) if reduced is NotImplemented else reduced


class _DigestPickler(cloudpickle.Pickler):
    """Its output is only hashed, so it writes descriptions in place of some objects."""

    def __init__(self, file: object) -> None:
        super().__init__(file)
        self._functions: set[int] = set()

    def reducer_override(self, obj: Any) -> Any:
        """Reduces `obj` to a description that is equal across processes and is never loaded."""
        if obj is tuple:
            return NotImplemented
        if type(obj) is types.FunctionType:
            return tuple, self._describe_function(obj)
        if issubclass(type(obj), type):
            return tuple, (f"{obj.__module__}.{obj.__qualname__}",)
        if issubclass(type(obj), types.ModuleType):
            return tuple, (obj.__name__,)
        if type(obj) is types.CodeType:
            return tuple, (describe_code(obj),)
        if not (_owns_resource(obj) or _is_unseeded_generator(obj)):
            with contextlib.suppress(Exception):
                reduce = self.dispatch_table.get(type(obj))
                reduced = _reduce_memory_map(obj) or (
                    reduce(obj) if reduce else obj.__reduce_ex__(self.proto)
                )
                # The constructor becomes an argument, since pickle checks it against the type.
                return tuple, (reduced if isinstance(reduced, str) else _list_parts(reduced),)
        return tuple, (get_type_name(obj),)

    def _describe_function(self, function: types.FunctionType) -> tuple[object, ...]:
        """Returns the qualified name of `function`, and its content where that can vary.

        That is the code, defaults and closure of a local function, a lambda or one with defaults.
        """
        code, home = function.__code__, function.__globals__.get("__name__")
        name = f"{home}.{code.co_qualname}"
        if id(function) in self._functions or ("<" not in name and function.__defaults__ is None):
            return (name,)
        self._functions.add(id(function))
        return name, code, function.__defaults__, get_cell_contents(function)


def _is_script_function(value: object) -> bool:
    """Whether `value` is a function whose globals are those of the main script."""
    return type(value) is types.FunctionType and value.__globals__ is main_script.get_globals()


def _is_script_class(value: Any) -> bool:
    """Whether `value` is a class of the main script that its globals hold under its name."""
    if not issubclass(type(value), type) or value.__module__ != main_script.NAME:
        return False
    return main_script.get_globals().get(value.__name__) is value


def _create_script_function(
    code: types.CodeType, file: str, module_attributes: dict[str, object]
) -> types.FunctionType:
    """Rebuilds a function from `code` in the main script's namespace, and records `file`."""
    main_script.get_globals().update(module_attributes)  # Relative imports read `__package__`.
    main_script.source_files.add(file)
    return _create_function(code.replace(co_filename=file), main_script.NAME)


def _set_script_function_state(function: types.FunctionType, state: Any) -> None:
    """Applies cloudpickle's `state` to `function`, without overwriting existing globals.

    `ModuleClient` updates those.
    """
    received = state[1]["__globals__"]
    state[1]["__globals__"] = {k: v for k, v in received.items() if k not in function.__globals__}
    cloudpickle.cloudpickle._function_setstate(function, state)


def _set_script_class_state(cls: type, state: object) -> None:
    """Applies cloudpickle's `state` to `cls`, and adds it to the script's globals if absent."""
    cloudpickle.cloudpickle._class_setstate(cls, state)
    main_script.get_globals().setdefault(cls.__name__, cls)


def _list_parts(reduced: tuple[object, ...]) -> list[object]:
    """Expands the iterators over list and dict items that a reduce value may end in."""
    iterators: Any = reduced[3:5]
    return [*reduced[:3], *(list(items or ()) for items in iterators)]


def _owns_resource(value: object) -> bool:
    """Whether a copy would close a file descriptor or remove a directory that is not its own."""
    cls = type(value)
    if cls in (io.BytesIO, io.StringIO) or value is sys.stdout or value is sys.stderr:
        return False
    is_tensorflow = str(cls.__module__).startswith("tensorflow.")  # Those pickle their value.
    return cls is weakref.finalize or (hasattr(cls, "__del__") and not is_tensorflow)


def _is_unseeded_generator(value: Any) -> bool:
    """Whether `value` is a NumPy generator seeded from OS entropy, or any `random.Random`.

    A `random.Random` does not record its seed.
    """
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is None or type(value) not in (
        getattr(numpy_random, "Generator", None),
        getattr(numpy_random, "RandomState", None),
    ):
        return type(value) is random.Random
    entropy = getattr(value._bit_generator.seed_seq, "entropy", 0)
    return isinstance(entropy, int) and entropy >= _MAX_SEED


def _create_generator(cls: type) -> object:
    """Returns a new random generator of type `cls`, seeded from OS entropy."""
    if cls.__name__ == "Generator":
        return importlib.import_module("numpy.random").default_rng()
    return cls()


def _reduce_memory_map(value: Any) -> tuple[object, ...] | None:
    """Returns a reduce value that reopens the file of an `np.memmap`, or else None."""
    is_memory_map = type(value) is getattr(sys.modules.get("numpy"), "memmap", None)
    if not (is_memory_map and type(value.base) is mmap.mmap and value.filename):
        return None
    mode, order = value.mode.replace("w+", "r+"), "C" if value.flags.c_contiguous else "F"
    return type(value), (str(value.filename), value.dtype, mode, value.offset, value.shape, order)


def _reduce_with_module_globals(function: types.FunctionType) -> tuple[object, ...]:
    """Returns a reduce value that copies `function` but uses the receiver's module globals."""
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    state = attributes | vars(function), get_cell_contents(function)
    arguments = function.__code__, function.__globals__["__name__"]
    return _create_function, arguments, state, None, None, _set_function_state


def _create_function(code: types.CodeType, module_name: str) -> types.FunctionType:
    """Returns a function of `code`, with empty closure cells and the globals of `module_name`."""
    closure = tuple(types.CellType() for _ in code.co_freevars)
    is_script = module_name == main_script.NAME
    module = main_script.get_module() if is_script else importlib.import_module(module_name)
    return types.FunctionType(code, vars(module), closure=closure)


def _set_function_state(
    function: types.FunctionType, state: tuple[dict[str, object], dict[int, object]]
) -> None:
    """Sets the attributes and closure cells of `function` from `state`."""
    attributes, cell_contents = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in cell_contents.items():
        (function.__closure__ or ())[index].cell_contents = value
