import numpy as np
import pytest
import tensorflow as tf

from tests.agents.off_policy import fakes
from tests.agents.off_policy.fakes import (
    LAST,
    MID,
    apply_numeric_gradient,
    assert_close,
    read_float64,
)
from tfa_ppo.agents.reinforce.reinforce_agent import ReinforceAgent

GAMMA, ENTROPY, VALUE = 0.9, 0.3, 0.2


def compute_reference_returns(rows):
    """Returns the discounted returns, and whether each row's episode is complete."""
    returns, is_complete = np.zeros(rows.reward.shape), np.zeros(rows.reward.shape)
    for row, start in np.ndindex(returns.shape):
        factor = 1.0
        for time in range(start, returns.shape[1]):
            returns[row, start] += factor * rows.reward[row, time]
            factor *= GAMMA * rows.discount[row, time]
            if rows.next_step_type[row, time] == LAST:
                is_complete[row, start] = 1
                break
    return returns, is_complete


@pytest.mark.parametrize(("baseline", "normalize"), [(False, True), (True, False), (True, True)])
def test_loss_and_step_match_numpy_reference(baseline, normalize):
    critic = fakes.Linear(2, 1, fakes.squeeze_last_axis)
    agent = fakes.make_reinforce_agent(
        value_network=critic if baseline else None,
        gamma=GAMMA,
        normalize_returns=normalize,
        entropy_regularization=ENTROPY,
        jit_compile="auto",
    )
    rows, weights = fakes.make_random_rows(4, 9), np.random.random((4, 9))
    returns, is_complete = compute_reference_returns(rows)
    episode_count, row_weights = np.sum(rows.next_step_type == LAST), weights * is_complete
    step_weights = row_weights * (rows.step_type != LAST)
    actor, values = read_float64(agent._actor_network.kernel), read_float64(critic.kernel)
    advantages = returns - baseline * (rows.observation @ values)[..., 0]
    if normalize:
        advantages = (advantages - advantages.mean()) / advantages.std()

    def compute_actor_loss(kernel):
        logits = rows.observation @ kernel
        log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        action_log_probs = np.take_along_axis(log_probs, rows.action[..., None], 2)[..., 0]
        bonus = ENTROPY * np.mean(row_weights * -(np.exp(log_probs) * log_probs).sum(-1))
        return -np.sum(step_weights * action_log_probs * advantages) / episode_count - bonus

    def compute_value_loss(kernel):
        errors = returns - (rows.observation @ kernel)[..., 0]
        return VALUE * np.sum(step_weights * errors**2) / episode_count

    info = agent.train(rows, weights)
    assert_close(info.loss, compute_actor_loss(actor) + baseline * compute_value_loss(values))
    assert_close(agent._actor_network.kernel, apply_numeric_gradient(compute_actor_loss, actor))
    assert_close(
        critic.kernel, apply_numeric_gradient(compute_value_loss, values) if baseline else values
    )


def test_all_lengths_share_one_trace_and_incomplete_episode_raises():
    agent = fakes.make_reinforce_agent(jit_compile="auto")
    for length in (3, 4, 7):
        agent.train(fakes.make_random_rows(2, length))
    assert len(agent._training.compiled.trace_cache.traces) == 1
    mid_step_types = np.full((2, 3), MID)
    with pytest.raises(tf.errors.InvalidArgumentError, match="No complete episode"):
        agent.train(
            fakes.make_random_rows(2, 3)._replace(
                step_type=mid_step_types, next_step_type=mid_step_types
            )
        )
    assert agent.train_step_counter == 3


def test_overrides_and_advantage_fn_are_called():
    class CustomReinforceAgent(ReinforceAgent):
        def policy_gradient_loss(self, distribution, actions, is_boundary, returns, *rest):
            base_loss = super().policy_gradient_loss(
                distribution, actions, is_boundary, returns, *rest
            )
            return 0 * base_loss + tf.reduce_mean(returns)

        def entropy_regularization_loss(self, distribution, weights=None):
            return tf.constant(20.0)

    agent = fakes.make_reinforce_agent(
        CustomReinforceAgent,
        advantage_fn=lambda returns, _: 0 * returns + 3,
        normalize_returns=False,
    )
    assert agent.train(fakes.make_rows_for(agent)).loss == 23
