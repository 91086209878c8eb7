"""The values of `env_backend`. `PPOConfig` reads them, so this module has no slow imports.

To add a backend, write a module that implements `BatchedBackend`, and list it in
`BATCHED_BACKEND_MODULES`.
"""

import importlib
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv

    from tfa_ppo._env_runtime.env_factory import EnvFactory

# The module of each backend that runs a whole batch itself, by backend name.
BATCHED_BACKEND_MODULES = {"envpool": "tfa_ppo._env_runtime.envpool_backend"}
BACKEND_NAMES = ("gymnasium", *BATCHED_BACKEND_MODULES, "graph")


class BatchedBackend(Protocol):
    """The interface of a batched backend's module."""

    UNLOGGED_INFO_KEYS: tuple[str, ...]  # The keys of `info` that the metrics exclude.

    def create_vector_env(self, factory: "EnvFactory", num_envs: int) -> "VectorEnv":
        """Creates a vector environment with the factory's time limit and wrappers.

        Args:
            factory: Holds the environment's name and settings.
            num_envs: The batch size.

        Raises:
            UserError: If the backend does not support one of the settings.
        """

    def preprocessing(self, factory: "EnvFactory") -> list[dict[str, object]]:
        """Returns the backend's built-in preprocessing, as steps of an export's manifest."""


def load_backend(name: str) -> BatchedBackend:
    """Imports the module of the batched backend `name`."""
    return cast(BatchedBackend, importlib.import_module(BATCHED_BACKEND_MODULES[name]))
