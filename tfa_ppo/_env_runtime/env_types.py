"""Detects which API a user's environment implements."""

import enum

import gymnasium


class EnvType(enum.StrEnum):
    """An environment API. The values are those of the public `EnvironmentSource.kind`."""

    GYMNASIUM = "gymnasium"
    GYMNASIUM_VECTOR = "gymnasium_vector"
    PY_ENVIRONMENT = "py_environment"
    GRAPH = "graph"
    PETTINGZOO_PARALLEL = "pettingzoo_parallel"
    PETTINGZOO_AEC = "pettingzoo_aec"

    @property
    def is_multi_agent(self) -> bool:
        """Whether this is a multi-agent (PettingZoo) API."""
        return self in (EnvType.PETTINGZOO_PARALLEL, EnvType.PETTINGZOO_AEC)


def get_env_type(env: object) -> EnvType | None:
    """Returns the API that `env` implements, or None if it is not an environment.

    Detection uses duck typing, because environments often implement an API without its base class,
    and importing TensorFlow, TF-Agents or PettingZoo for `isinstance` would be slow.
    """
    base_names = {base.__name__ for base in type(env).__mro__}
    if getattr(env, "is_graph_dynamics", False) is True:
        return EnvType.GRAPH
    if isinstance(env, gymnasium.vector.VectorEnv):
        return EnvType.GYMNASIUM_VECTOR
    if "TFEnvironment" in base_names or not (hasattr(env, "step") and hasattr(env, "reset")):
        return None
    if hasattr(env, "time_step_spec"):
        return EnvType.PY_ENVIRONMENT
    is_gym = isinstance(env, gymnasium.Env) or get_legacy_gym_bases(type(env)) == {"Env"}
    if is_gym and not callable(getattr(env, "action_space", None)):
        return EnvType.GYMNASIUM
    if hasattr(env, "agent_iter"):
        return EnvType.PETTINGZOO_AEC
    if hasattr(env, "possible_agents") or "ParallelEnv" in base_names:
        return EnvType.PETTINGZOO_PARALLEL
    if hasattr(env, "observation_space") and hasattr(env, "action_space"):
        return EnvType.GYMNASIUM_VECTOR if hasattr(env, "num_envs") else EnvType.GYMNASIUM
    return None


def is_batched_env(env: object) -> bool:
    """Whether `env` is a Gymnasium vector environment or a batched PyEnvironment."""
    return get_env_type(env) is EnvType.GYMNASIUM_VECTOR or getattr(env, "batched", False) is True


def get_legacy_gym_bases(env_class: type) -> set[str]:
    """Returns the names of the classes of the legacy `gym` package in the MRO of `env_class`."""
    return {
        base.__name__ for base in env_class.__mro__ if base.__module__.partition(".")[0] == "gym"
    }
