"""Tensor specs from a Python environment."""

from tfa_ppo._core.nests import Nest
from tfa_ppo._numpy_inference.protocols import Environment
from tfa_ppo.policies.py_policy import PyPolicy
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.trajectories import trajectory

__all__ = ["get_collect_data_spec_from_policy_and_env", "get_tensor_specs"]


def get_tensor_specs(env: Environment) -> tuple[Nest, Nest, ts.TimeStep]:
    """Returns the tensor specs of the observation, the action and the time step."""
    time_step = ts.TimeStep(*tensor_spec.from_spec(env.time_step_spec()))
    return time_step.observation, tensor_spec.from_spec(env.action_spec()), time_step


def get_collect_data_spec_from_policy_and_env(
    env: Environment, policy: PyPolicy | TFPolicy
) -> trajectory.Trajectory:
    """Returns the spec of the trajectories that `policy` collects in `env`, without an agent."""
    _, _, time_step = get_tensor_specs(env)
    policy_step = tensor_spec.from_spec(policy.policy_step_spec)
    return trajectory.from_transition(time_step, policy_step, time_step)
