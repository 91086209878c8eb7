"""Sends a worker the gin bindings of its parent.

gin looks a binding up by selector at each call, so the worker need not import the configurables
that it does not use. gin has no public way to read or write bindings other than as literals.
"""

import copy
import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from tfa_ppo._core import messages
from tfa_ppo._multiprocessing.inheritance import state_pickling
from tfa_ppo.errors import UserError

type _Bindings = dict[tuple[str, str], dict[str, _PickledValue]]


def capture_bindings() -> Callable[[], None] | None:
    """Returns a function that applies this process's bindings and scope in a worker."""
    config: Any = sys.modules.get("gin.config")
    if not getattr(config, "_CONFIG", None):
        return None
    bindings = {
        key: {name: _pickle_value(f"{key[1]}.{name}", value) for name, value in values.items()}
        for key, values in config._CONFIG.items()
    }
    return functools.partial(_apply_bindings, bindings, config.current_scope())


def list_bound_values() -> list[object]:
    """Returns the bound objects, whose identities change with any new binding."""
    bindings = getattr(sys.modules.get("gin.config"), "_CONFIG", {})
    return [value for values in bindings.values() for value in values.values()]


class _PickledValue:
    """A bound value that is loaded on use, since loading may import TensorFlow."""

    def __init__(self, name: str, pickled: bytes, error: str | None = None) -> None:
        self._name, self._pickled, self._error = name, pickled, error

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        """Returns the unpickled value, which gin requests by copying each binding on use.

        Raises `UserError` if the value could not be pickled.
        """
        if self._error:
            raise UserError(
                f"the gin binding {self._name} cannot be sent to a worker process ({self._error})"
            )
        return copy.deepcopy(pickle.loads(self._pickled))

    def load_if_imported(self) -> object:
        """Returns the value if that takes no import, and otherwise this object."""
        try:
            return _NoImportUnpickler(io.BytesIO(self._pickled)).load()
        except Exception:
            return self


class _NoImportUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str) -> Any:
        """As the base method, but raises `ModuleNotFoundError` instead of importing a module."""
        if module_name not in sys.modules or name == "subimport":  # cloudpickle's, for a module.
            raise ModuleNotFoundError(module_name)
        return super().find_class(module_name, name)


class _BindingPickler(state_pickling.DefinitionPickler):
    def reducer_override(self, obj: Any) -> object:
        """Pickles a gin constant as its value, and a gin reference by target and selector."""
        config = sys.modules["gin.config"]
        if type(obj) is not config.ConfigurableReference:
            return super().reducer_override(obj)
        configurable = obj.configurable
        if configurable.selector == "gin.constant":
            return _return_argument, (config._CONSTANTS["/".join(obj.scopes)],)
        target = configurable.wrapped
        if (
            getattr(sys.modules.get(target.__module__), target.__name__, None)
            is configurable.wrapper
        ):
            target = configurable.wrapper  # This one pickles by reference.
        return _create_reference, (target, obj.scopes, configurable.selector, obj.evaluate)


def _pickle_value(name: str, value: object) -> _PickledValue:
    """Pickles the `value` of binding `name`. A failure is stored, and raised on use."""
    if isinstance(value, _PickledValue):
        return value
    file = io.BytesIO()
    try:
        _BindingPickler(file).dump(value)
    except Exception as error:
        return _PickledValue(name, b"", messages.format_error_with_type(error))
    return _PickledValue(name, file.getvalue())


def _return_argument(value: object) -> object:
    return value


def _create_reference(target: object, scopes: list[str], selector: str, evaluate: bool) -> object:
    """Returns a gin reference to `selector`, first registering `target` if it is unknown."""
    config = sys.modules["gin.config"]
    if selector not in config._REGISTRY:  # The main script registered it.
        module, _, name = selector.rpartition(".")
        with config.unlock_config():
            config.external_configurable(target, name, module)
    return config.ConfigurableReference("/".join([*scopes, selector]), evaluate)


def _apply_bindings(bindings: _Bindings, scope: list[str]) -> None:
    """Adds `bindings` to gin's config, and enters `scope` unless a scope is active."""
    config = importlib.import_module("gin.config")
    for key, values in bindings.items():
        loaded = {name: value.load_if_imported() for name, value in values.items()}
        config._CONFIG.setdefault(key, {}).update(loaded)
    if scope and not config.current_scope():
        config._SCOPE_MANAGER.enter_scope(scope)
