"""Creates environments from the user's name or factory, with arguments, time limit and wrappers."""

import contextlib
import dataclasses
import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from tfa_ppo._core import messages
from tfa_ppo._core.process_settings import IsolatedSettings
from tfa_ppo._env_runtime import env_wrappers, registries, watchdog
from tfa_ppo._env_runtime.adapter_options import AdapterOptions, EntityOptions
from tfa_ppo._env_runtime.adapters.env_adapter import derive_seed
from tfa_ppo._env_runtime.env_types import EnvType, get_env_type, is_batched_env
from tfa_ppo._env_runtime.legacy_gym import api_conversion
from tfa_ppo.errors import UserError


@dataclasses.dataclass
class EnvFactory:
    """Creates environment instances. `EnvironmentSource` describes most of the fields.

    Attributes:
        keep_factory_time_limit: Whether a factory's time limit applies beside `max_episode_steps`.
        keep_nested_max_cycles: Whether `max_cycles` is replaced only in a multi-agent environment
            and its wrappers, and not in the objects that they hold.
        keep_float64: Whether float64 observations keep their dtype.
        entity_fields: The setting of this name, for all groups.
        entity_actions: The setting of this name, for all groups.
        evaluation_first_index: In an evaluation that seeds each episode, the `first_index` of its
            whole batch; otherwise None.
        close_timeout: Seconds that an unused instance may spend in `close`.
        settings: The process settings that the environments set, such as the working directory.
            Call the environments inside this context manager.
    """

    env: object
    env_kwargs: dict[str, object] = dataclasses.field(default_factory=dict)
    max_episode_steps: int | None = None
    wrappers: tuple[env_wrappers.Wrapper, ...] = ()
    atari_preprocessing: bool = False
    seed: int = 0
    first_index: int = 0
    keep_factory_time_limit: bool = False
    keep_nested_max_cycles: bool = False
    keep_float64: bool = True
    entity_fields: tuple[str, ...] = ()
    entity_actions: tuple[str, ...] = ()
    max_entities: int | None = None
    max_edges: int | None = None
    evaluation_first_index: int | None = None
    close_timeout: float = 300
    settings: IsolatedSettings = dataclasses.field(default_factory=IsolatedSettings, init=False)
    _cached_env: Any = dataclasses.field(default=None, init=False)
    _env_type: EnvType | None = dataclasses.field(default=None, init=False)

    @property
    def name(self) -> str:
        """The environment's name, for messages."""
        if isinstance(self.env, str):
            return self.env
        return getattr(self.env, "__name__", type(self.env).__name__)

    @property
    def env_type(self) -> EnvType:
        """The environments' API. Creates instance 0 if no instance was created before."""
        return self._env_type or self._require_env_type(self.get_first_env())

    def set_env_type(self, env_type: EnvType) -> None:
        """Sets the API that a worker detected, so that this process creates no instance."""
        self._env_type = env_type

    @property
    def can_create_multiple(self) -> bool:
        """False if `env` is one instance, rather than an id, a class or a factory."""
        if isinstance(self.env, str) and not registries.is_object_reference(self.env):
            return True
        target = self.resolve_target()
        return (
            _is_factory(target) or get_env_type(target) is EnvType.GRAPH
        )  # A `Dynamics` has no state.

    def resolve_target(self) -> object:
        """Returns the `EnvSpec`, class, factory or instance that `env` refers to."""
        return registries.resolve_env_name(self.env) if isinstance(self.env, str) else self.env

    @property
    def entities(self) -> EntityOptions:
        """The entity settings, as adapters take them."""
        return EntityOptions(
            self.entity_fields, self.entity_actions, self.max_entities, self.max_edges
        )

    def get_seed(self, index: int) -> int:
        """Returns the seed of instance `index`."""
        return derive_seed(self.seed, self.first_index + index)

    def get_options(self, index: int) -> AdapterOptions:
        """Returns the adapter options of instance `index`."""
        planned_seed = None
        if self.evaluation_first_index is not None:
            # A multi-agent evaluation has several matches. This is the seed of the first.
            seed = derive_seed(self.seed, 0) if self.env_type.is_multi_agent else self.seed
            episode_index = self.first_index + index - self.evaluation_first_index
            planned_seed = derive_seed(seed, episode_index, 0)
        # A PyEnvironment's wrapper may repeat actions, or be the user's own time limit.
        has_py_wrappers = bool(self.wrappers) and self.env_type is EnvType.PY_ENVIRONMENT
        has_other_limit = (
            has_py_wrappers or self.keep_factory_time_limit or "max_cycles" in self.env_kwargs
        )
        expected_limit = None if has_other_limit else self.max_episode_steps
        return AdapterOptions(
            self.keep_float64,
            planned_seed,
            expected_limit,
            not self.keep_nested_max_cycles,
            self.entities,
        )

    def get_first_env(self) -> Any:
        """Returns instance 0, and caches it for the next `create(0)`."""
        if self._cached_env is None:
            self._cached_env = self.create(0)
        return self._cached_env

    def create(self, index: int) -> Any:
        """Returns instance `index`, wrapped but not reset. The caller closes it."""
        if index == 0 and self._cached_env is not None:
            env, self._cached_env = self._cached_env, None
            return env
        env = None
        with (
            self.settings.capture_changes(),
            messages.wrap_user_errors(
                f"cannot create environment {self.first_index + index} of {self.name}"
            ),
        ):
            try:
                env = self._create_unwrapped(index)
                self._require_env_type(env)
                for wrapper in self._get_wrappers():
                    wrap_env = env_wrappers.resolve_wrapper(wrapper, self._require_env_type(env))
                    wrapped = api_conversion.apply_wrapper(wrap_env, env)
                    self._require_env_type(wrapped)
                    env = wrapped
                env = api_conversion.convert_to_gymnasium(env)
            except BaseException:
                watchdog.close_envs([env], self.close_timeout)
                raise
        self._env_type = get_env_type(env)
        return env

    def close(self) -> None:
        """Closes the instance that `get_first_env` cached, unless `create(0)` returned it."""
        cached_env, self._cached_env = self._cached_env, None
        with self.settings:
            watchdog.close_envs([cached_env], self.close_timeout)

    def request_rgb_rendering(self) -> None:
        """Defaults `render_mode` to "rgb_array", if the constructor accepts that keyword."""
        # If the constructor cannot be imported, `create` names the missing extra.
        with contextlib.suppress(ImportError, gymnasium.error.Error):
            if registries.accepts_keyword(self.resolve_target(), "render_mode"):
                self.env_kwargs.setdefault("render_mode", "rgb_array")

    def _create_unwrapped(self, index: int) -> Any:
        """Creates instance `index` without the wrappers."""
        target, kwargs = self.resolve_target(), dict(self.env_kwargs)
        if isinstance(target, EnvSpec):
            return self._create_from_spec(target, kwargs)
        if callable(target) and _is_factory(target):
            candidates = {"index": self.first_index + index, "seed": self.get_seed(index)}
            return target(**{**_select_declared_arguments(target, candidates), **kwargs})
        if get_env_type(target) and (index or kwargs):
            raise UserError(
                f"{self.name} is one instance; pass its class or a factory to use env_kwargs "
                "or more than one environment"
            )
        return target

    def _create_from_spec(self, spec: EnvSpec, kwargs: dict[str, object]) -> Any:
        """Creates the environment of a registry entry, with the constructor arguments `kwargs`."""
        limit = self.max_episode_steps
        if limit and not self.keep_factory_time_limit:
            kwargs.pop("max_episode_steps", None)
        if self.atari_preprocessing and registries.is_atari(spec):
            # The preprocessing skips frames itself, and `_apply_time_limit` counts its steps. It
            # also reads the screen directly, so the emulator returns the cheaper grayscale
            # observation.
            atari_kwargs = {"frameskip": 1, "obs_type": "grayscale"}
            return registries.make_env(spec, atari_kwargs | kwargs, limit and -1)
        return registries.make_env(spec, kwargs, limit)

    def _get_wrappers(self) -> list[env_wrappers.Wrapper]:
        """Returns the built-in wrappers and the user's, innermost first."""
        builtin_wrappers: list[env_wrappers.Wrapper] = []
        if self.atari_preprocessing:
            builtin_wrappers.append(env_wrappers.preprocess_atari)
        if self.max_episode_steps:
            builtin_wrappers.append(self._apply_time_limit)
        return [*builtin_wrappers, *self.wrappers]

    def _apply_time_limit(self, env: object) -> object:
        """Replaces the time limits in `env` by `max_episode_steps`."""
        env_type, steps = self._require_env_type(env), self.max_episode_steps
        assert steps is not None
        limits = list(env_wrappers.iterate_time_limits(env))
        # `gymnasium.make` has added the limit, outside any that the id's entry point has.
        is_limited = isinstance(self.resolve_target(), EnvSpec) and not self.atari_preprocessing
        if is_batched_env(env):
            raise UserError(
                "max_episode_steps cannot truncate an environment that is a batch already"
            )
        for layer, attribute in limits[is_limited:]:
            self._override_time_limit(layer, attribute, steps)
        if is_limited or env_type.is_multi_agent or env_type is EnvType.GRAPH:
            # `MultiAgentEnvAdapter` and `GraphEnvironment` count the steps themselves.
            return env
        return env_wrappers.resolve_wrapper(f"TimeLimit({steps})", env_type)(
            api_conversion.convert_to_gymnasium(env)
        )

    def _override_time_limit(self, layer: object, attribute: str, steps: int) -> None:
        """Extends or disables the time limit in `attribute` of `layer`, so that `steps` applies.

        A limit that must be kept is unchanged, with a warning if it is below `steps`.
        """
        layer_limit = getattr(layer, attribute)
        if self.keep_factory_time_limit or attribute in self.env_kwargs:
            if layer_limit < steps and self._env_type is None:
                logging.getLogger(__name__).warning(
                    "%s keeps its own time limit of %s beside max_episode_steps=%s.",
                    *(self.name, layer_limit, steps),
                )
        elif attribute == "max_cycles":  # Some environments scale rewards by it.
            setattr(layer, attribute, max(layer_limit, steps))
        else:  # It may count frames, of which a step takes several.
            setattr(layer, attribute, sys.maxsize)

    def _require_env_type(self, env: object) -> EnvType:
        """Returns the API of `env`, or raises `UserError` if it is not supported."""
        env_type = get_env_type(env)
        if env_type is None:
            raise UserError(
                f"{self.name} returned a {type(env).__name__}, which is not a Gymnasium, "
                "PettingZoo, graph or Python environment; name a class or a factory that makes one"
            )
        if env_type is EnvType.GRAPH and self.wrappers:
            raise UserError("wrappers does not work with the graph backend")
        return env_type


def _is_factory(target: object) -> bool:
    """Whether `target` is a class, or a callable that is not itself an environment."""
    return isinstance(target, type) or (callable(target) and not get_env_type(target))


def _select_declared_arguments(
    factory: Callable[..., object], candidates: dict[str, int]
) -> dict[str, int]:
    """Returns the items of `candidates` that `factory` declares as parameters."""
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError:  # Some extension types have no signature.
        return {}
    return {name: value for name, value in candidates.items() if name in parameters}
