"""Specs of control tasks, whose observations are vectors."""

import numpy as np

from tfa_ppo.specs import ArraySpec, BoundedArraySpec
from tfa_ppo.trajectories import PolicyStep, Trajectory, from_transition, time_step_spec


def data_spec(observation: ArraySpec, action: ArraySpec, policy_info: object = ()) -> Trajectory:
    """Returns the spec of the rows that a driver collects.

    To train PPO on them, pass `agent.collect_policy.info_spec` as `policy_info`.
    """
    step = time_step_spec(observation)
    return from_transition(step, PolicyStep(action, (), policy_info), step)


CARTPOLE_OBSERVATION = ArraySpec((4,), np.float32, "observation")
CARTPOLE_ACTION = BoundedArraySpec((), np.int64, 0, 1, "action")
CARTPOLE = data_spec(CARTPOLE_OBSERVATION, CARTPOLE_ACTION)

PENDULUM_OBSERVATION = BoundedArraySpec((3,), np.float32, [-1, -1, -8], [1, 1, 8], "observation")
PENDULUM_ACTION = BoundedArraySpec((1,), np.float32, -2, 2, "action")
PENDULUM = data_spec(PENDULUM_OBSERVATION, PENDULUM_ACTION)
