"""Converts and validates PyEnvironments."""

import numpy as np

from tfa_ppo._core.nests import Layout
from tfa_ppo._core.step_types import LAST
from tfa_ppo._env_runtime import env_checker, spec_validator
from tfa_ppo._env_runtime.env_state import PyEnvironmentLike
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.typing import types

__all__ = ["get_tf_env", "validate_py_environment"]


def get_tf_env(environment: types.PyEnv) -> types.PyEnv:
    """Wraps a PyEnvironment in a `TFPyEnvironment`. Returns a TFEnvironment unchanged."""
    if not hasattr(environment, "time_step_spec"):
        raise UserError(f"a {type(environment).__name__} is not a PyEnvironment or TFEnvironment")
    if not array_spec.is_array_spec(environment.time_step_spec().step_type):
        return environment
    from tfa_ppo.environments.tf_py_environment import TFPyEnvironment

    return TFPyEnvironment(environment)


def validate_py_environment(
    environment: PyEnvironmentLike,
    episodes: int = 5,
    observation_and_action_constraint_splitter: types.Splitter | None = None,
) -> None:
    """Runs random episodes, and raises a ValueError if a time step does not match its spec.

    Shapes, dtypes and bounds are checked, and the message names the field.

    Args:
        environment: The PyEnvironment to validate.
        episodes: The number of episodes to run.
        observation_and_action_constraint_splitter: Maps an observation to `(observation, mask)`.
            With it, only legal actions are sampled.
    """
    splitter = observation_and_action_constraint_splitter
    spec = array_spec.as_array_spec(environment.time_step_spec())
    layout = Layout(array_spec.as_array_spec(environment.action_spec()))
    outer_shape = (environment.batch_size,) if environment.batch_size else ()
    time_step, episode_count, rng = environment.reset(), 0, np.random.default_rng(0)
    while True:
        try:
            spec_validator.require_spec_match(
                spec, time_step, "time_step", outer=outer_shape, exact_dtype=True, bounds=True
            )
        except UserError as error:
            raise UserError(f"{error}, so it does not match expected time_step_spec") from None
        last_mask = np.asarray(time_step.step_type) == LAST
        episode_count += int(last_mask.sum())
        if episode_count >= episodes:
            return
        if last_mask.all():
            time_step = environment.reset()
            continue
        mask = splitter(time_step.observation)[1] if splitter else None
        actions = env_checker.sample_legal_actions(layout, time_step.step_type, mask, rng)
        time_step = environment.step(layout.stack(actions) if outer_shape else actions[0])
