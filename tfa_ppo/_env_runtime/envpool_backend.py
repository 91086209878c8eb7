"""The EnvPool backend: batches of environments written in C++."""

import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from tfa_ppo._core import importing, messages
from tfa_ppo._env_runtime import env_wrappers
from tfa_ppo._env_runtime.env_factory import EnvFactory
from tfa_ppo._env_runtime.env_types import EnvType
from tfa_ppo.errors import UserError

# These keys of `info` are EnvPool's bookkeeping, not metrics of the task.
UNLOGGED_INFO_KEYS = ("env_id", "elapsed_step", "players", "reward", "terminated")
# These options match Gymnasium's ALE/...-v5 ids with the standard preprocessing.
_ATARI_OPTIONS = {"stack_num": 1, "repeat_action_probability": 0.25, "use_fire_reset": False}
# The options that determine the observations of an Atari game.
_FRAME_OPTIONS = (
    "frame_skip",
    "noop_max",
    "img_height",
    "img_width",
    "gray_scale",
    "use_inter_area_resize",
    "stack_num",
)


def create_vector_env(factory: EnvFactory, num_envs: int) -> gymnasium.vector.VectorEnv:
    """Creates a seeded and wrapped vector environment of `num_envs` instances."""
    envpool, task_id = (
        importing.import_optional_module("envpool", "envpool"),
        _resolve_task_id(factory),
    )
    is_atari = _is_atari(task_id)
    if factory.atari_preprocessing and not is_atari:
        raise UserError("atari_preprocessing needs an Atari game, such as ALE/Pong-v5")
    options = {
        "env_seed": [factory.get_seed(index) for index in range(num_envs)],
        **(_ATARI_OPTIONS if is_atari else {}),
        **factory.env_kwargs,
    }
    if factory.max_episode_steps and not (
        factory.keep_factory_time_limit and "max_episode_steps" in options
    ):
        options["max_episode_steps"] = factory.max_episode_steps
    with (
        messages.wrap_user_errors(f"cannot create {task_id} in EnvPool"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*precision lowered")
        pool = envpool.make(task_id, env_type="gymnasium", num_envs=num_envs, **options)
        env: gymnasium.vector.VectorEnv = _EnvPoolVectorEnv(pool, num_envs)
        env = _ChannelsLastWrapper(env) if is_atari else env
        for wrapper in factory.wrappers:
            env = env_wrappers.resolve_wrapper(wrapper, EnvType.GYMNASIUM_VECTOR)(env)
    return env


def preprocessing(factory: EnvFactory) -> list[dict[str, object]]:
    """Returns the manifest steps of EnvPool's preprocessing, which every Atari game gets."""
    task_id = _resolve_task_id(factory)
    if not _is_atari(task_id):
        return []
    defaults = (
        importing.import_optional_module("envpool", "envpool").make_spec(task_id).config._asdict()
    )
    options = {**defaults, **_ATARI_OPTIONS, **factory.env_kwargs}
    return [{"step": "atari_preprocessing", **{name: options[name] for name in _FRAME_OPTIONS}}]


def _resolve_task_id(factory: EnvFactory) -> str:
    """Returns EnvPool's id of the factory's environment, or raises `UserError`."""
    known_ids = importing.import_optional_module("envpool", "envpool").list_all_envs()
    task_id = factory.name.removeprefix("ALE/")
    if not isinstance(factory.env, str) or task_id not in known_ids:
        hint = messages.format_suggestion(task_id, known_ids, count=3)
        raise UserError(f"EnvPool has no environment {factory.name!r}.{hint}")
    return task_id


def _is_atari(task_id: str) -> bool:
    return (
        "noop_max"
        in importing.import_optional_module("envpool", "envpool").make_spec(task_id).config._fields
    )


class _EnvPoolVectorEnv(gymnasium.vector.VectorEnv):
    """Adapts an EnvPool, which is seeded at construction, to a next-step autoreset `VectorEnv`."""

    def __init__(self, pool: Any, num_envs: int) -> None:
        self._pool, self.num_envs = pool, num_envs
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: object = None, options: object = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        """Resets every environment. `seed` and `options` are ignored."""
        return self._pool.reset()

    def step(self, actions: np.ndarray) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **_: object) -> None:
        self._pool.close()


class _ChannelsLastWrapper(gymnasium.vector.VectorObservationWrapper):
    """Transposes Atari frames to `[height, width, channels]`, as in the Gymnasium backend."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        channels, height, width = env.single_observation_space.shape
        space = gymnasium.spaces.Box(0, 255, (height, width, channels), np.uint8)
        self.single_observation_space = space
        self.observation_space = batch_space(space, env.num_envs)

    def observations(self, observations: np.ndarray) -> np.ndarray:
        return observations.transpose(0, 2, 3, 1)
