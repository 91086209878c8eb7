"""The namespace of the main script or notebook.

A worker does not run the script. It has a substitute module, which holds the globals that the
received functions use, and the received classes.
"""

import sys
import types

NAME = "__main__"

source_files: set[str] = set()  # Of the received functions. A notebook has one for each cell.
_substitute: types.ModuleType | None = None


def create_substitute() -> None:
    """Creates the empty module that `get_module` returns in place of `__main__`.

    It is not put in `sys.modules`, where `multiprocessing` would treat it as a real script.
    """
    global _substitute
    _substitute = types.ModuleType(NAME)


def get_module(name: str = NAME) -> types.ModuleType | None:
    """As `sys.modules.get(name)`, but returns the substitute for the main script if it exists."""
    return _substitute if name == NAME and _substitute else sys.modules.get(name)


def get_globals() -> dict[str, object]:
    """Returns the live namespace of the main script, or of its substitute in a worker."""
    return vars(get_module())


def get_global(name: str) -> object:
    """Returns the main script's global `name`. Pickles refer to this function."""
    return get_globals()[name]
