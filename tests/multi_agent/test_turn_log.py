import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.multi_agent.fake_envs import FIRST, LAST, MID
from tfa_ppo.multi_agent._turn_log import TurnLog
from tfa_ppo.multi_agent._turns import Turns
from tfa_ppo.specs.array_spec import ArraySpec
from tfa_ppo.trajectories import time_step as ts

SCALAR_SPEC = ArraySpec((), np.int32)
POLICY = types.SimpleNamespace(
    time_step_spec=ts.time_step_spec(SCALAR_SPEC), action_spec=SCALAR_SPEC, info_spec=()
)
TRUE_MASK = np.ones(1, bool)


def make_turn(row, step_type, number):
    reward, number = np.float32([number]), np.int32([number])
    step = ts.TimeStep(np.int32([step_type]), reward, np.float32([step_type != LAST]), number)
    return Turns(np.int32([row]), step, -number, ())


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.booleans()), max_size=30))
def test_each_transition_is_trained_once_for_any_order_and_rollout_boundary(events):
    log, last_turn_by_row, expected, trained = TurnLog(POLICY, 3, 40), {}, [], []

    def close_rollout(current, mask):
        (rows, weights, final), pending = log.close(current.row, current.time_step, mask)
        next_observation = np.concatenate([rows.observation[:, 1:], final.observation[:, None]], 1)
        fields = (rows.observation, rows.action, rows.reward, rows.next_step_type, next_observation)
        trained.extend(zip(*(field[weights > 0] for field in fields), strict=True))
        log.add(pending, np.ones(len(pending.row), bool))

    for number, (row, ends_episode, ends_rollout) in enumerate(events, 1):
        step_type = FIRST if row not in last_turn_by_row else LAST if ends_episode else MID
        if previous := last_turn_by_row.pop(row, None):
            expected.append((previous, -previous, number, step_type, number))
        if step_type != LAST:
            last_turn_by_row[row] = number
        if ends_rollout:
            close_rollout(make_turn(row, step_type, number), TRUE_MASK)
        log.add(make_turn(row, step_type, number), TRUE_MASK)
    close_rollout(make_turn(0, LAST, 0), ~TRUE_MASK)
    assert sorted(trained) == sorted(expected)


def test_add_raises_when_log_is_full():
    log = TurnLog(POLICY, 1, 1)
    log.add(make_turn(0, FIRST, 1), TRUE_MASK)
    with pytest.raises(OverflowError):
        log.add(make_turn(0, MID, 2), TRUE_MASK)
