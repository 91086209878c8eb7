"""The observations and actions of a small economy: four workers and a planner."""

import numpy as np

from tfa_ppo.specs.array_spec import BoundedArraySpec

WORKERS = ["0", "1", "2", "3"]
PLANNER = "p"
GROUPS = {"a": WORKERS, "p": [PLANNER]}

SECTORS = 3
TAX_LEVELS = 4

# A worker rests (action 0) or works in one of the sectors that are open to it.
WORKER_OBSERVATION_SPEC = {
    "skill": BoundedArraySpec((SECTORS,), np.float32, 0, 2),
    "tax": BoundedArraySpec((SECTORS,), np.float32, 0, 1),
    "action_mask": BoundedArraySpec((1 + SECTORS,), np.int8, 0, 1),
}
WORKER_ACTION_SPEC = BoundedArraySpec((), np.int64, 0, SECTORS)

# The planner sets every sector's tax level at once. Its mask is flat, sector after sector.
PLANNER_OBSERVATION_SPEC = {
    "damage": BoundedArraySpec((SECTORS,), np.float32, 0, 2),
    "tax": BoundedArraySpec((SECTORS,), np.float32, 0, 1),
    "action_mask": BoundedArraySpec((SECTORS * TAX_LEVELS,), np.int8, 0, 1),
}
PLANNER_ACTION_SPEC = BoundedArraySpec((SECTORS,), np.int64, 0, TAX_LEVELS - 1)
