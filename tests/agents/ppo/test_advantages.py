"""The targets that `train` computes, observed through the arguments of `get_loss`."""

import numpy as np
import pytest
import tensorflow as tf

from tests.agents.ppo.fakes import FIRST, LAST, MID, make_agent, make_random_rollout, make_rollout
from tfa_ppo.agents.ppo.ppo_clip_agent import PPOClipAgent


class RecordingAgent(PPOClipAgent):
    def get_loss(self, time_steps, actions, log_probs, returns, advantages, params, weights, *rest):
        def record(*arrays):
            self.recorded.append([np.array(array) for array in arrays])

        tf.numpy_function(record, [time_steps.observation, returns, advantages, weights], [])
        return super().get_loss(
            time_steps, actions, log_probs, returns, advantages, params, weights, *rest
        )


def record_loss_inputs(rows, final, weights=None, **settings):
    """Returns the observations, returns and advantages of each minibatch's valid rows."""
    agent = make_agent(RecordingAgent, **{"normalize_advantages": False, **settings})
    object.__setattr__(agent, "recorded", [])
    agent.train(rows, weights, final_time_step=final)
    return [[field[batch[-1] != 0] for field in batch[:-1]] for batch in agent.recorded]


def record_advantages(rows, final, **settings):
    return record_loss_inputs(rows, final, **settings)[0][2]


def test_rollout_bootstraps_from_final_value():
    rows, final = make_rollout([MID] * 3, [0, 0, 10], [0, 0])
    np.testing.assert_allclose(
        record_advantages(rows, final, discount_factor=0.5, lambda_value=1), [2.5, 5]
    )


def test_advantage_decay_changes_advantages_but_not_returns():
    rows, final = make_rollout([MID] * 4, [0] * 4, [1, 10, 100])
    settings = {"discount_factor": 1, "lambda_value": 0.5, "advantage_decay": 0.2}
    _, returns, actual = record_loss_inputs(rows, final, **settings)[0]
    np.testing.assert_allclose(actual, [3, 20, 100])
    np.testing.assert_allclose(returns, [31, 60, 100])
    with pytest.raises(ValueError, match="advantage_decay applies to GAE"):
        make_agent(use_gae=False, advantage_decay=0.2)


@pytest.mark.parametrize(("discount", "expected"), [(1, 8), (0, -1)])
def test_time_limit_bootstraps_and_gae_stops_at_episode_end(discount, expected):
    rows, final = make_rollout(
        [[MID, LAST, FIRST, MID]] * 2,
        [[2, 10, 100, 0]] * 2,
        [[1, 0, 5], [1, 0, -70]],
        [[discount, 1, 1]] * 2,
    )
    actual = record_advantages(rows, final, discount_factor=0.9)
    np.testing.assert_allclose(actual, [expected, -95, expected, -170], rtol=1e-6)


def test_boundary_rows_are_excluded():
    rows, final = make_rollout([FIRST, MID, MID, LAST] * 2 + [FIRST], range(1, 10), [1] * 8)
    np.testing.assert_array_equal(record_loss_inputs(rows, final)[0][0], [1, 2, 3, 5, 6, 7])


def test_last_column_without_final_time_step_is_valid_only_if_terminal():
    rows, _ = make_rollout(
        [[MID, MID, MID], [MID, MID, LAST]],
        [[1, 2, 0], [3, 4, 0]],
        [[0, 0], [0, 9]],
        [[1, 1], [1, 0]],
    )
    observations, returns, _ = record_loss_inputs(rows, None, discount_factor=0.5, lambda_value=1)[
        0
    ]
    np.testing.assert_array_equal(observations, [1, 3, 4])
    np.testing.assert_allclose(returns, [1, 4.5, 9])


def test_row_before_manual_reset_does_not_bootstrap_from_next_episode():
    rows, final = make_rollout([MID, MID, FIRST, MID], [1, 2, 100, 0], [0, 0, 0])
    rows = rows._replace(next_step_type=np.full((1, 3), MID, np.int32))
    observations, returns, _ = record_loss_inputs(rows, final, discount_factor=0.5)[0]
    np.testing.assert_array_equal([observations, returns], [[1, 100], [1, 0]])


def test_step_with_zero_return_and_advantage_is_valid():
    assert len(record_advantages(*make_rollout([MID] * 3, [0, 0, 0], [0, 0]))) == 2


def test_advantage_normalization_excludes_boundary_row():
    rows, final = make_rollout([FIRST, MID, MID, LAST, FIRST], [0] * 5, [1, 2, 3, 50])
    actual = record_advantages(rows, final, discount_factor=0, normalize_advantages=True)
    np.testing.assert_allclose(actual, [-1.2247, 0, 1.2247], atol=1e-4)


def test_weights_of_shape_b_apply_to_sequences_even_when_b_equals_t():
    rows, final = make_rollout([[MID] * 3] * 2, [[1, 2, 0], [3, 4, 0]], [[0, 0]] * 2)
    np.testing.assert_array_equal(record_loss_inputs(rows, final, weights=[0, 1])[0][0], [3, 4])


def compute_reference_advantages(rows, final, gamma, td_lambda):
    """Yields each valid row's advantage, as a forward sum that stops at the episode's end."""
    values = np.column_stack([rows.observation, final.observation])
    for b, t in np.argwhere(rows.step_type != LAST):
        total = 0
        for k in range(t, rows.reward.shape[1]):
            delta = (
                rows.reward[b, k] + gamma * rows.discount[b, k] * values[b, k + 1] - values[b, k]
            )
            total += (gamma * td_lambda) ** (k - t) * delta
            if rows.next_step_type[b, k] == LAST:
                break
        yield total


@pytest.mark.parametrize(("use_gae", "td_return"), [(True, True), (True, False), (False, False)])
def test_targets_match_numpy_reference_on_random_episodes(use_gae, td_return):
    rows, final = make_random_rollout(np.random.default_rng(1), 5, 23)
    values, returns, actual = record_loss_inputs(
        rows,
        final,
        discount_factor=0.9,
        lambda_value=0.7,
        use_gae=use_gae,
        use_td_lambda_return=td_return,
    )[0]
    gae, monte_carlo = (
        list(compute_reference_advantages(rows, final, 0.9, lam)) for lam in (0.7, 1)
    )
    np.testing.assert_allclose(actual, gae if use_gae else monte_carlo, atol=1e-5)
    np.testing.assert_allclose(returns - values, gae if td_return else monte_carlo, atol=1e-5)


def test_each_step_is_used_once_per_epoch_with_partial_minibatch():
    rows, final = make_random_rollout(np.random.default_rng(2), 4, 19)
    valid_observations = np.sort(rows.observation[rows.step_type != LAST])
    count = -(-len(valid_observations) // 13)
    assert len(valid_observations) % 13
    batches = [
        batch[0] for batch in record_loss_inputs(rows, final, minibatch_size=13, num_epochs=3)
    ]
    assert len(batches) == 3 * count
    epochs = [np.concatenate(batches[e * count : (e + 1) * count]) for e in range(3)]
    for epoch in epochs:
        np.testing.assert_array_equal(np.sort(epoch), valid_observations)
    assert not np.array_equal(epochs[0], epochs[1])


def test_preprocess_sequence_adds_targets_and_valid_mask():
    agent = make_agent(compute_value_and_advantage_in_train=False, discount_factor=0.5)
    rows, _ = make_rollout([MID, LAST, FIRST, MID, MID], [2, 10, 0, 4, 0], [1, 0, 0, 0])
    rows.policy_info["value_prediction"] = rows.observation
    info = agent.preprocess_sequence(tf.nest.map_structure(lambda x: x[0], rows)).policy_info
    np.testing.assert_array_equal(info["valid"], [True, False, True, False])
    np.testing.assert_allclose(info["return"], [6, 0, 2, 0])
    loss = agent.train(agent.preprocess_sequence(rows)).extra.value_estimation_loss
    assert float(loss) == pytest.approx(0.5 * (16 + 4) / 2)
