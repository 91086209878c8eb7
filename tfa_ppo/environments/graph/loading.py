"""Creates graph environments by name."""

from collections.abc import Mapping

from tfa_ppo.environments.graph._factory import DynamicsFactory
from tfa_ppo.environments.graph.dynamics import Dynamics
from tfa_ppo.environments.graph.environment import GraphEnvironment


def load(env: object, env_kwargs: Mapping[str, object] | None = None) -> Dynamics:
    """Returns the `Dynamics` that `env` refers to.

    Args:
        env: A built-in id, `package.module:name`, `path/file.py:name`, or a `Dynamics` class,
            factory or instance.
        env_kwargs: Arguments for the class or factory.
    """
    return DynamicsFactory(env, dict(env_kwargs or {})).create(0)


def make(
    env: object,
    num_envs: int = 1,
    seed: int = 0,
    *,
    env_kwargs: Mapping[str, object] | None = None,
    max_episode_steps: int | None = None,
    first_index: int = 0,
) -> GraphEnvironment:
    """Creates a `GraphEnvironment` with `num_envs` instances of `env`.

    Args:
        env: As in `load`.
        num_envs: The batch size.
        seed: Together with an environment's index, determines all of its random numbers.
        env_kwargs: Arguments for the class or factory.
        max_episode_steps: Replaces the time limit of the dynamics.
        first_index: The index of the first environment, for a batch split among processes.
    """
    return GraphEnvironment(
        load(env, env_kwargs),
        num_envs,
        seed,
        max_episode_steps=max_episode_steps,
        first_index=first_index,
    )
