"""Specs of a shogi position and a move, from the perspective of the player to move."""

import numpy as np

from tfa_ppo.specs.array_spec import BoundedArraySpec

SQUARES = 81
PIECE_TYPES = 14
HAND_TYPES = 7

# Each side's pieces and hand, then: in check, position seen before, moving second, game clock.
PLANES = 2 * PIECE_TYPES + 2 * HAND_TYPES + 4

# Origin x destination x promotion, then piece in hand x destination. The first part keeps
# no entry for a move from a square to itself.
BOARD_MOVES = SQUARES * (SQUARES - 1) * 2
ACTIONS = BOARD_MOVES + HAND_TYPES * SQUARES

OBSERVATION_SPEC = {
    "observation": BoundedArraySpec((PLANES, 9, 9), np.int8, 0, 18),
    "action_mask": BoundedArraySpec((ACTIONS,), np.int8, 0, 1),
}
ACTION_SPEC = BoundedArraySpec((), np.int64, 0, ACTIONS - 1)
