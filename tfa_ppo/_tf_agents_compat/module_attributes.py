"""Exposes modules as attributes of other modules, as in TF-Agents' `ppo_agent.ppo_utils`.

In TF-Agents that is a side effect of its imports, which differ by release, and programs rely on it.
Here each of those modules resolves any other by name, and imports it on first access.
"""

import functools
import importlib
import os
from types import ModuleType

from tfa_ppo._core import import_hooks
from tfa_ppo._tf_agents_compat import out_of_scope

_PACKAGES = """
    agents agents.ddpg agents.dqn agents.ppo agents.reinforce agents.sac distributions drivers
    environments eval keras_layers metrics networks policies replay_buffers specs system
    system.default train train.utils trajectories typing utils
"""
# The import aliases of TF-Agents that differ from the module's name, or are ambiguous.
_ALIASES = {
    "distribution_utils": "distributions.utils",
    "multiprocessing": "system.system_multiprocessing",
    "network_utils": "networks.utils",
    "policy_saver_module": "policies.policy_saver",
    "policy_utilities": "policies.utils",
    "ps": "trajectories.policy_step",
    "replay_buffer_base": "replay_buffers.replay_buffer",
    "reverb": "reverb",
    "specs": "specs",
    "tensor_spec_lib": "specs.tensor_spec",
    "traj": "trajectories.trajectory",
    "trajectory_lib": "trajectories.trajectory",
    "ts": "trajectories.time_step",
    "utils": "networks.utils",
}


def install_hook() -> None:
    """Installs the import hook that gives each public module a `__getattr__`."""
    import_hooks.register_post_import_hook("tfa_ppo.*", _add_module_getattr)


def _add_module_getattr(module: ModuleType) -> None:
    """Gives a public `module` a `__getattr__` that imports other modules by name."""
    package, _, name = module.__name__.removeprefix("tfa_ppo.").rpartition(".")
    if package in _PACKAGES.split() and not name.startswith("_"):
        vars(module).setdefault(
            "__getattr__", functools.partial(_import_sibling_module, module.__name__)
        )


def _import_sibling_module(owner: str, name: str) -> ModuleType:
    """Imports the module that `name` denotes, as an attribute of the module `owner`."""
    if not name.startswith("_") and name in _get_module_paths():
        return importlib.import_module(f"tfa_ppo.{_get_module_paths()[name]}")
    reason = out_of_scope.get_absence_reason(f"{owner}.{name}")
    raise AttributeError(reason or f"module {owner!r} has no attribute {name!r}")


@functools.cache
def _get_module_paths() -> dict[str, str]:
    """Returns the path under `tfa_ppo` of each public module, by its name or alias."""
    import pkgutil  # A local import, to keep startup fast.

    root = os.path.dirname(os.path.dirname(__file__))
    return {
        module.name: f"{package}.{module.name}"
        for package in _PACKAGES.split()
        for module in pkgutil.iter_modules([os.path.join(root, *package.split("."))])
        if not module.ispkg
    } | _ALIASES
