"""Shogi as a turn-based PettingZoo environment, with the rules from `cshogi`."""

import collections
from typing import Any, ClassVar

import cshogi
import gymnasium
import numpy as np
from pettingzoo import AECEnv

from specs import shogi

_WHITE_OFFSET = cshogi.WPAWN - cshogi.BPAWN
_PIECE_TYPES = np.arange(1, shogi.PIECE_TYPES + 1)
_REPETITION_RESULT = {cshogi.REPETITION_WIN: 1, cshogi.REPETITION_LOSE: -1}


def get_action_indices(moves: np.ndarray, turn: int) -> np.ndarray:
    """Returns the action index of each cshogi move. For White, the board is rotated 180 degrees."""
    target, origin, promotes = moves & 127, (moves >> 7) & 127, (moves >> 14) & 1
    is_drop, dropped = origin >= shogi.SQUARES, origin - shogi.SQUARES
    if turn == cshogi.WHITE:
        target, origin = shogi.SQUARES - 1 - target, shogi.SQUARES - 1 - origin
    on_board = (origin * (shogi.SQUARES - 1) + target - (target > origin)) * 2 + promotes
    return np.where(is_drop, shogi.BOARD_MOVES + dropped * shogi.SQUARES + target, on_board)


class Shogi(AECEnv):
    """Rewards the winner with +1 and the loser with -1. An illegal move raises `ValueError`.

    A game ends by mate, by fourfold repetition (perpetual check loses), by an entering-king
    declaration, which is made as soon as it wins, or in a draw after `max_moves`.
    """

    metadata: ClassVar = {"name": "shogi", "render_modes": [], "is_parallelizable": False}

    def __init__(self, max_moves: int = 320) -> None:
        super().__init__()
        self.possible_agents = ["black", "white"]
        self.board = cshogi.Board()
        self._max_moves = max_moves
        self._action_space = gymnasium.spaces.Discrete(shogi.ACTION_SPEC.num_values.item())
        self._observation_space = gymnasium.spaces.Dict(
            {
                key: gymnasium.spaces.Box(int(spec.minimum), int(spec.maximum), spec.shape, np.int8)
                for key, spec in shogi.OBSERVATION_SPEC.items()
            }
        )

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._observation_space

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._action_space

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.board.reset()
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self._position_counts: collections.Counter[int] = collections.Counter()
        self._move_count = 0
        self._begin_turn()

    def step(self, action: int | None) -> None:
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        (matches,) = np.nonzero(self._actions == action)
        if not matches.size:
            raise ValueError(f"action {action} is illegal in {self.board.sfen()}")
        self.board.push(int(self._moves[matches[0]]))
        self._move_count += 1
        self._begin_turn()
        result = self._get_result()
        if result is not None:
            self.rewards = {self.agent_selection: result, mover: -result}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        side = self.possible_agents.index(agent)
        order = -1 if side == cshogi.WHITE else 1
        pieces = np.array(self.board.pieces)[::order]
        codes = np.concatenate([_PIECE_TYPES, _PIECE_TYPES + _WHITE_OFFSET][::order])
        own_hand, other_hand = self.board.pieces_in_hand[::order]
        to_move = agent == self.agent_selection
        scalar_features = [
            to_move and self.board.is_check(),
            self._position_counts[self.board.zobrist_hash()] - 1,
            side,
            16 * self._move_count // self._max_moves,
        ]
        planes = np.empty((shogi.PLANES, shogi.SQUARES), np.int8)
        planes[: len(codes)] = pieces == codes[:, None]
        planes[len(codes) :] = np.array([*own_hand, *other_hand, *scalar_features])[:, None]
        mask = np.zeros(shogi.ACTIONS, np.int8)
        mask[self._actions] = to_move
        return {"observation": planes.reshape(-1, 9, 9), "action_mask": mask}

    def _begin_turn(self) -> None:
        self.agent_selection = self.possible_agents[self.board.turn]
        self._position_counts[self.board.zobrist_hash()] += 1
        self._moves = np.fromiter(self.board.legal_moves, np.int64)
        self._actions = get_action_indices(self._moves, self.board.turn)

    def _get_result(self) -> int | None:
        """Returns the reward of the player to move, or None if the game has not ended."""
        if not self._moves.size:
            return -1
        if self._position_counts[self.board.zobrist_hash()] == 4:
            return _REPETITION_RESULT.get(self.board.is_draw(), 0)
        if self.board.is_nyugyoku():
            return 1
        return 0 if self._move_count == self._max_moves else None
