"""Creates the `Dynamics` that the user named for the graph backend."""

import inspect

from tfa_ppo._core import importing
from tfa_ppo._env_runtime import watchdog
from tfa_ppo._env_runtime.env_factory import EnvFactory
from tfa_ppo.environments.graph import classic_control
from tfa_ppo.environments.graph.dynamics import Dynamics
from tfa_ppo.errors import UserError

_BUILTIN_DYNAMICS = {
    task.gymnasium_id: task
    for task in (classic_control.CartPole, classic_control.Pendulum, classic_control.Acrobot)
}


class DynamicsFactory(EnvFactory):
    """An `EnvFactory` whose ids are the built-in graph tasks. One `Dynamics` serves a batch."""

    def resolve_target(self) -> object:
        """Returns the built-in class or imported object that `env` names, or a non-string `env`."""
        if not isinstance(self.env, str):
            return self.env
        if self.env in _BUILTIN_DYNAMICS:
            return _BUILTIN_DYNAMICS[self.env]
        if ":" in self.env:
            return importing.load_object(self.env)
        builtin_ids = ", ".join(map(str, _BUILTIN_DYNAMICS))
        raise UserError(
            f"{self.env!r} has no graph version; choose from {builtin_ids}, "
            "name your own as path/file.py:Class, or use --env_backend=gymnasium."
        )

    def _create_unwrapped(self, index: int) -> Dynamics:
        """Returns the target, called with `env_kwargs` if callable; it must give a `Dynamics`."""
        target, kwargs = self.resolve_target(), self.env_kwargs
        if self.atari_preprocessing:
            raise UserError("atari_preprocessing does not work with the graph backend")
        if callable(target):
            try:
                inspect.signature(target).bind(**kwargs)
            except TypeError as error:
                raise UserError(f"env_kwargs {kwargs} do not fit {self.name!r}: {error}.") from None
            target = target(**kwargs)
        elif kwargs:
            raise UserError(
                f"env_kwargs cannot change {self.name!r}, which is an instance; pass its class."
            )
        if not isinstance(target, Dynamics):
            watchdog.close_envs([target])
            raise UserError(
                f"{self.name!r} gives a {type(target).__name__}, but the graph backend needs a "
                "subclass of tfa_ppo.environments.graph.Dynamics; use --env_backend=gymnasium for "
                "other environments."
            )
        return target
