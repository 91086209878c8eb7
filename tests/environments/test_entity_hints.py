"""Tests the entity flags that `check` suggests and accepts."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from drivers import job_shop_env, replenishment_env, routing_env
from tests.environments import entity_envs
from tfa_ppo.environments.check import check
from tfa_ppo.environments.loading import EnvironmentSource


class Columns(gymnasium.Env):
    """Drops pieces into 7 columns of 6 rows: its action has one more choice than it has rows."""

    action_space = spaces.Discrete(7)

    def __init__(self, piece_count=2, dtype=np.int8):
        self.piece_count, self.dtype = piece_count, dtype
        self.observation_space = spaces.Box(0, piece_count, (6, 7), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros((6, 7), self.dtype)
        return self.board.copy(), {}

    def step(self, action):
        row = np.count_nonzero(self.board[:, action])
        self.board[row, action] = self.np_random.integers(1, self.piece_count + 1)
        return self.board.copy(), 1.0, bool(row == 5), False, {}


class Horizon(gymnasium.Env):
    """Shows a grayscale image whose lower rows, a random number of them, are black."""

    action_space = spaces.Discrete(2)

    def __init__(self, dtype=np.uint8, maximum=255):
        self.observation_space = spaces.Box(0, maximum, (36, 36), dtype, seed=0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        image = np.maximum(self.observation_space.sample(), self.observation_space.high // 2)
        image[self.np_random.integers(1, 36) :] = 0
        return image, 1.0, False, False, {}


class WaitingLine(gymnasium.Env):
    """Serves one of up to 4 customers, or waits, which is the choice `wait_index`."""

    observation_space = spaces.Box(0, 1, (4, 2))
    action_space = spaces.Discrete(5)

    def __init__(self, wait_index):
        self.wait_index = wait_index

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        observation, *_, info = self.step(0)
        return observation, info

    def step(self, action):
        presence = np.arange(4) < self.np_random.integers(5)
        rows = self.np_random.random((4, 2), np.float32) * presence[:, None]
        return rows, 1.0, False, False, {"action_mask": np.insert(presence, self.wait_index, True)}


def run_check(env, env_kwargs=None, entity_fields=(), entity_actions=()):
    """Returns the suggested flags and the errors."""
    source = EnvironmentSource(env, env_kwargs=env_kwargs)
    source.factory.entity_fields, source.factory.entity_actions = entity_fields, entity_actions
    findings = check(source, steps=130)
    flags = [f.message.partition(", try ")[2] for f in findings if "--entity_" in f.message]
    return flags, [finding.message for finding in findings if finding.severity == "error"]


@pytest.mark.parametrize(
    ("env", "options", "expected"),
    [
        (
            replenishment_env.Replenishment,
            {},
            "--entity_fields=products --entity_actions=product:products",
        ),
        (
            replenishment_env.Replenishment,
            {"entity_fields": ("products",)},
            "--entity_actions=product:products",
        ),
        (
            entity_envs.Shelf,
            {"entity_fields": ("secret",), "entity_actions": ("item:secret",)},
            "--entity_fields=secret,items",
        ),
        (job_shop_env.JobShop, {}, "--entity_actions=action:jobs"),
        (entity_envs.NetworkPair, {}, "--entity_actions=action:observation"),
    ],
)
def test_check_suggests_entity_flags(env, options, expected):
    assert run_check(env, **options) == ([expected], [])


def test_check_masks_absent_entities_only_with_entity_actions():
    flags, [error] = run_check(routing_env.Routing)
    assert flags == ["--entity_actions=action:observation"]
    assert "IndexError" in error
    assert run_check(routing_env.Routing, entity_actions=("action:observation",)) == ([], [])


@pytest.mark.parametrize(("wait_index", "expected_count"), [(0, 0), (4, 1)])
def test_check_warns_if_option_follows_entity_choices(wait_index, expected_count):
    source = EnvironmentSource(WaitingLine, env_kwargs={"wait_index": wait_index})
    source.factory.entity_actions = ("action:observation",)
    messages = [finding.message for finding in check(source, steps=40)]
    assert sum("allows choice 4 while row 3" in message for message in messages) == expected_count
    assert sum("is absent" in message for message in messages) == expected_count


def test_check_reports_unknown_entity_field():
    _, [error] = run_check(entity_envs.Shelf, entity_fields=("item",))
    assert "entity_fields names 'item'" in error


@pytest.mark.parametrize(
    ("env", "env_kwargs"),
    [
        (Columns, {}),
        (Columns, {"piece_count": 12, "dtype": np.float32}),
        (Horizon, {}),
        (Horizon, {"dtype": np.float32, "maximum": 1}),
        ("CartPole-v1", {}),
    ],
)
def test_check_suggests_nothing_for_boards_and_images(env, env_kwargs):
    assert run_check(env, env_kwargs) == ([], [])
