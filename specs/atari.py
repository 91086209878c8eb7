"""Specs of Atari games after standard preprocessing: four grayscale 84 x 84 frames."""

import numpy as np

from specs import control
from tfa_ppo.specs import BoundedArraySpec
from tfa_ppo.trajectories import Trajectory

OBSERVATION = BoundedArraySpec((84, 84, 4), np.uint8, 0, 255, "observation")


def action_spec(num_actions: int = 18) -> BoundedArraySpec:
    """Returns the spec of a joystick action: 18 in the full set, 6 in Pong, 4 in Breakout."""
    return BoundedArraySpec((), np.int64, 0, num_actions - 1, "action")


def data_spec(num_actions: int = 18, policy_info: object = ()) -> Trajectory:
    """Returns the spec of the rows that a driver collects. Frames are uint8."""
    return control.data_spec(OBSERVATION, action_spec(num_actions), policy_info)
