"""Interoperability with the `tf_agents` package, which this library never imports itself.

TF-Agents checks some arguments with `isinstance`. Its base classes are abstract, so this library's
classes are registered as their virtual subclasses when the user imports that package.
"""

import functools
import importlib.util
from collections.abc import Callable
from types import ModuleType

from tfa_ppo._core import import_hooks

_MODULES = {
    "PyEnvironment": "tf_agents.environments.py_environment",
    "PyPolicy": "tf_agents.policies.py_policy",
    "TFEnvironment": "tf_agents.environments.tf_environment",
    "TFPolicy": "tf_agents.policies.tf_policy",
}
_PROJECTION_MODULE = "tf_agents.networks.categorical_projection_network"


def register_virtual_subclass[Class: type](name: str) -> Callable[[Class], Class]:
    """Returns a class decorator: instances pass `isinstance` checks for TF-Agents' class `name`."""

    def decorate_class(cls: Class) -> Class:
        def register_class(module: ModuleType) -> None:
            base = getattr(module, name, None)
            # A user may have aliased the TF-Agents module to this library's.
            if base is not None and base is not cls:
                base.register(cls)

        import_hooks.register_post_import_hook(_MODULES[name], register_class)
        return cls

    return decorate_class


def install_numpy_patch() -> None:
    """Lets TF-Agents build its networks for discrete actions on NumPy 2.4 and later.

    Its `CategoricalProjectionNetwork` calls `int` on an array of shape `(1,)`, which those releases
    reject. That is the module's only use of `int`, so the name is shadowed there.
    """

    def patch_module(module: ModuleType) -> None:
        if module.__name__ == _PROJECTION_MODULE:  # It may be an alias of this library's module.
            patch_int(module)

    import_hooks.register_post_import_hook(_PROJECTION_MODULE, patch_module)


def patch_int(module: ModuleType) -> None:
    """Makes `int` in `module` also accept an array of any rank that has one element."""
    import numpy as np  # `import tfa_ppo` must not load it before the thread limit is set.

    vars(module)["int"] = lambda value: int(np.asarray(value).item())


@functools.cache
def register_greedy_distribution(deterministic: type) -> None:
    """Lets a greedy policy that TF-Agents saved load where that package is not installed.

    The model names a subclass of TFP's `Deterministic`, and defining one registers its name.
    """
    if importlib.util.find_spec("tf_agents") is None:
        members = {"__module__": "tf_agents.policies.greedy_policy"}
        type(deterministic)("DeterministicWithLogProb", (deterministic,), members)


def is_bandit(env: object) -> bool:
    """Whether `env` is a TF-Agents bandit environment, whose LAST steps are not boundaries."""
    names = {cls.__name__ for cls in type(getattr(env, "pyenv", env)).__mro__}
    return not names.isdisjoint(("BanditPyEnvironment", "BanditTFEnvironment"))
