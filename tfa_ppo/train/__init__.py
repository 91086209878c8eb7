"""`train(config, callback=None, *, verbose=True)`, and TF-Agents' Actor and Learner API.

This package is callable, because the function and TF-Agents' package have the same name. Its
modules, such as `actor`, `learner` and `ppo_learner`, load on first use.
"""

import importlib as _importlib
import inspect as _inspect
import sys as _sys
import types as _types

from tfa_ppo import _lazy
from tfa_ppo.training.engine import loop as _loop


class _CallablePackage(_types.ModuleType):
    __call__ = staticmethod(_loop.train)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles by name, as a function does, so that a process pool can run it."""
        return _importlib.import_module, (self.__name__,)


_sys.modules[__name__].__class__ = _CallablePackage
__getattr__ = _lazy.exports(__name__, {"Actor": "actor", "Learner": "learner"})

# The function attributes that `inspect`, `help` and `functools.wraps` read.
__wrapped__ = _loop.train
__qualname__ = "train"
__module__ = _loop.__name__
__doc__ = f"{__doc__}\n{_inspect.getdoc(_loop.train)}"
