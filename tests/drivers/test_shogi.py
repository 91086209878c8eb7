import numpy as np
import pytest

cshogi = pytest.importorskip("cshogi")

from drivers import shogi_self_play  # noqa: E402
from drivers.shogi_env import (  # noqa: E402
    Shogi,
    get_action_indices,
)


def play_moves(moves, sfen=None):
    env = Shogi()
    env.reset()
    if sfen:
        env.board.set_sfen(sfen)
        env._begin_turn()
    for move in moves.split():
        assert not any(env.terminations.values())
        env.step(int(get_action_indices(np.array(env.board.move_from_usi(move)), env.board.turn)))
    return env


def test_each_legal_move_has_unique_action():
    env, random = play_moves(""), np.random.default_rng(0)
    assert env.observe("black")["action_mask"].sum() == 30
    while not env.terminations["black"]:
        observation = env.observe(env.agent_selection)
        assert (observation["observation"].shape, observation["action_mask"].shape) == (
            (46, 9, 9),
            (13_527,),
        )
        assert env.observation_space("black").contains(observation)
        assert observation["action_mask"].sum() == len(env.board.legal_moves)
        assert (
            observation["observation"][:28].sum() + observation["observation"][28:42, 0, 0].sum()
            == 40
        )
        env.step(random.choice(np.flatnonzero(observation["action_mask"])))


def test_symmetric_position_gives_same_observation_to_both_players():
    black = play_moves("7g7f 3c3d").observe("black")
    white = play_moves("7g7f 3c3d")
    white.board.set_sfen(white.board.sfen().replace(" b ", " w "))
    white._begin_turn()
    white = white.observe("white")
    np.testing.assert_equal(black["observation"][:42], white["observation"][:42])
    np.testing.assert_equal(black["action_mask"], white["action_mask"])


@pytest.mark.parametrize(
    ("sfen", "moves", "black_reward"),
    [
        ("4k4/9/4P4/9/9/9/9/9/4K4 b G 1", "G*5b", 1),
        (None, "5i5h 5a5b 5h5i 5b5a " * 3, 0),
        ("4k4/9/9/9/3R5/9/9/9/K8 b - 1", "6e5e 5a6a 5e6e 6a5a " * 3, -1),
    ],
    ids=["mate", "fourfold repetition", "perpetual check"],
)
def test_game_end_sets_rewards(sfen, moves, black_reward):
    env = play_moves(moves, sfen)
    assert all(env.terminations.values())
    assert env.rewards == {"black": black_reward, "white": -black_reward}


def test_illegal_move_raises():
    with pytest.raises(ValueError, match="illegal"):
        play_moves("").step(0)


def test_self_play_storage_overhead_is_at_most_20_percent():
    report = shogi_self_play.main(moves=400, num_envs=4, max_moves=100, jit_compile="off")
    assert report["finite_losses"] == report["updates"] == 2
    assert report["games"] >= 4
    assert 1 < report["storage_over_raw_played"] <= 1.2
