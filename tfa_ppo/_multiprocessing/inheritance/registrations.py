"""Sends a worker the ids registered with Gymnasium or the old gym, and absl's flag values.

Each `capture_` function runs in the parent. What it returns runs in the worker, after each import
of a module that may register an id or define a flag.
"""

import contextlib
import copy
import functools
import importlib
import io
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from tfa_ppo._core import messages
from tfa_ppo._multiprocessing.inheritance import state_pickling
from tfa_ppo.errors import UserError


def capture_gymnasium_ids() -> Callable[[], None] | None:
    """Returns a hook that copies Gymnasium's registry to a worker, or None if not imported."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", None)
    if registry is None:
        return None
    return _GymnasiumIds({name: _pickle_spec(spec) for name, spec in registry.copy().items()})


def capture_gym_ids() -> Callable[[], None] | None:
    """Returns a hook that copies the legacy gym's registry to a worker, or None if empty."""
    entries = list_gym_entries()
    if not entries:
        return None
    has_own_id = any(not str(entry.entry_point).startswith("gym.") for entry in entries.values())
    return _GymIds({name: _pickle_spec(spec) for name, spec in entries.items()}, has_own_id)


def capture_flags() -> Callable[[], None] | None:
    """Returns a hook that sets the user's parsed absl flags in a worker, or None if none exist."""
    flag_values: Any = getattr(sys.modules.get("absl.flags"), "FLAGS", None)
    if flag_values is None or not flag_values.is_parsed():
        return None
    values = {}
    for module, flags in flag_values.flags_by_module_dict().items():
        for flag in flags if not module.startswith(("absl.", "tensorflow.")) else ():
            with contextlib.suppress(Exception):  # The worker then fails where it reads the flag.
                # absl names the main script by its path.
                values[flag.name] = state_pickling.dumps(flag.value), module == sys.argv[0]
    return _FlagValues(values) if values else None


def list_gym_entries() -> dict[str, Any]:
    """Returns the old gym's registry by id. It is empty unless `gym` is imported."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    entries = registry.values() if isinstance(registry, dict) else registry.all()  # Before 0.24.
    return {entry.id: entry for entry in entries}


class _Ids:
    def __init__(self, pickled_specs: dict[str, bytes]) -> None:
        self._pickled_specs = pickled_specs
        self._specs: dict[str, object] = {}

    def _load_specs(self) -> dict[str, object]:
        """Unpickles the pending specs, skipping failures, and returns all loaded specs by id."""
        if self._pickled_specs:
            # A package that registers its ids on import finds them registered already.
            warnings.filterwarnings("ignore", ".*Overriding environment")
        while self._pickled_specs:  # Loading one may import a module, and so call this again.
            name = next(iter(self._pickled_specs))
            with contextlib.suppress(Exception):  # Only matters if the worker asks for this id.
                self._specs[name] = pickle.loads(self._pickled_specs.pop(name))
        return self._specs


class _GymnasiumIds(_Ids):
    def __call__(self) -> None:
        """Imports Gymnasium, and adds the parent's specs to its registry."""
        registry = importlib.import_module("gymnasium").registry
        registry.update(self._load_specs())


class _GymIds(_Ids):
    def __init__(self, pickled_specs: dict[str, bytes], has_own_id: bool) -> None:
        super().__init__(pickled_specs)
        self._has_own_id = has_own_id

    def __call__(self) -> None:
        """Adds the parent's specs to gym's registry, importing `gym` only for a user's id."""
        if self._has_own_id and "gym" not in sys.modules:
            with contextlib.redirect_stderr(io.StringIO()):  # It prints that it is unmaintained.
                importlib.import_module("gym")
        registry = getattr(sys.modules.get("gym.envs.registration"), "registry", None)
        if registry is not None:
            specs = getattr(registry, "env_specs", registry)
            for name, spec in self._load_specs().copy().items():
                specs[name] = spec


class _FlagValues:
    def __init__(self, values: dict[str, tuple[bytes, bool]]) -> None:
        self._values = values

    def __call__(self) -> None:
        """Sets each defined flag to the parent's value once, and marks the flags as parsed.

        A flag of the main script is defined first, since the worker does not run that script.
        """
        flags = importlib.import_module("absl.flags")
        for name, (pickled, is_defined_by_main) in self._values.copy().items():
            if is_defined_by_main and name not in flags.FLAGS:
                flags.DEFINE_string(name, None, name, allow_override=True, module_name=sys.argv[0])
            if name in flags.FLAGS and name in self._values:
                del self._values[name]
                flags.FLAGS[name].value = pickle.loads(pickled)
        flags.FLAGS.mark_as_parsed()


def _pickle_spec(spec: Any) -> bytes:
    """Pickles the registry entry `spec`, with an importable entry point as `module:name`.

    If that fails, the pickled entry point raises a `UserError` with the reason when it is called.
    """
    spec = copy.copy(spec)
    module, name = (getattr(spec.entry_point, key, "") for key in ("__module__", "__qualname__"))
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is spec.entry_point:
        spec.entry_point = f"{module}:{name}"  # The worker imports it only if it is used.
    try:
        return state_pickling.dumps_definition(spec)
    except Exception as error:
        message = (
            f"the registration of {spec.id!r} cannot be sent to a worker process "
            f"({messages.format_error_with_type(error)}); "
            "register it in a module that the worker imports"
        )
        spec.entry_point, spec.kwargs = functools.partial(_raise_error, message), {}
        return state_pickling.dumps_definition(spec)


def _raise_error(message: str, **_: object) -> NoReturn:
    raise UserError(message)
