import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfa_ppo.errors import UserError
from tfa_ppo.trajectories import Trajectory, policy_step, time_step, trajectory

parametrize_convert = pytest.mark.parametrize("convert", [np.asarray, tf.constant])


def create_window(next_step_types, rewards, discounts):
    """One `[1, T]` window whose observations count from 0."""
    steps = np.arange(len(rewards))[None]
    step_types = np.int32([[0, *next_step_types[:-1]]])
    batched_next_step_types = np.int32([next_step_types])
    return Trajectory(
        step_types,
        steps,
        steps,
        (),
        batched_next_step_types,
        np.float32([rewards]),
        np.float32([discounts]),
    )


@parametrize_convert
def test_termination_zeroes_discount_and_truncation_keeps_it(convert):
    observation, reward = convert(np.zeros((2, 3))), convert(np.float32([1, 2]))
    terminated, truncated = (
        end(observation, reward) for end in (time_step.termination, time_step.truncation)
    )
    assert np.array_equal(terminated.discount, [0, 0])
    assert np.array_equal(truncated.discount, [1, 1])
    assert np.array_equal(terminated.is_last() & truncated.is_last(), [True, True])
    assert np.array_equal(time_step.restart(observation, 2).is_first(), [True, True])


def test_nan_reward_raises():
    with pytest.raises(UserError, match="nan"):
        time_step.transition(0, np.nan)


@pytest.mark.parametrize("compiled", [False, True])
def test_n_step_transition_stops_at_truncation(compiled):
    rows = create_window([1, 2, 0, 1, 1], [1, 1, 0, 100, 100], [1] * 5)
    to_n_step = trajectory.to_n_step_transition
    step = (tf.function(to_n_step, jit_compile=True) if compiled else to_n_step)(
        rows, 0.5
    ).next_time_step
    assert (step.reward[0], 0.5 * step.discount[0], step.observation[0]) == (1.5, 0.25, 2)


@given(
    st.lists(
        st.tuples(st.sampled_from([1, 1, 2]), st.integers(-4, 4), st.sampled_from([0, 0.5, 1])),
        min_size=2,
        max_size=6,
    )
)
def test_n_step_transition_matches_reference_loop(rows):
    total, factor, steps = 0.0, 1.0, 0
    for next_step_type, reward, discount in rows[:-1]:
        total, factor, steps = total + factor * reward, factor * 0.5 * discount, steps + 1
        if next_step_type == 2:
            break
    step = trajectory.to_n_step_transition(
        create_window(*zip(*rows, strict=True)), 0.5
    ).next_time_step
    assert (step.reward[0], 0.5 * step.discount[0], step.observation[0]) == (total, factor, steps)


def test_to_transition_pairs_row_with_next_observation():
    step, _, next_time_step = trajectory.to_transition(
        create_window([1, 2, 0], [5, 6, 0], [1, 0, 1])
    )
    assert step.observation.tolist() == [[0, 1]]
    assert next_time_step.observation.tolist() == [[1, 2]]
    assert next_time_step.reward.tolist() == [[5, 6]]


@parametrize_convert
def test_from_episode_sets_step_types(convert):
    rows = trajectory.from_episode(convert([7, 8, 9]), (), (), convert([1.0, 1.0, 1.0]))
    assert np.array_equal(rows.is_first(), [True, False, False])
    assert np.array_equal(rows.is_mid(), [False, True, False])
    assert np.array_equal(rows.is_last(), [False, False, True])
    with pytest.raises(UserError, match=r"one length, got \[2, 3\]"):
        trajectory.from_episode(convert([7, 8, 9]), (), (), convert([1.0, 1.0]))


@pytest.mark.parametrize("info", [(), {"other": 1}, policy_step.PolicyInfo(0.0)])
def test_log_probability_round_trips_for_any_info_type(info):
    assert policy_step.get_log_probability(policy_step.set_log_probability(info, -1.0)) == -1.0
