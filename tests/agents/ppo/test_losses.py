import numpy as np
import pytest
import tensorflow as tf

from tests.agents.ppo.fakes import FIRST, LAST, MID, ConstantActor, make_agent, make_rollout
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.agents.ppo.ppo_kl_penalty_agent import PPOKLPenaltyAgent
from tfa_ppo.trajectories import time_step as ts


def make_time_steps(*observations):
    return ts.restart(tf.constant(observations, tf.float32), len(observations))


def test_value_clipping_uses_larger_error():
    agent = make_agent(value_clipping=0.2, value_pred_loss_coef=1.0)
    loss = agent.value_estimation_loss(
        make_time_steps(1), tf.ones([1]), tf.ones([1]), tf.zeros([1])
    )
    assert float(loss) == pytest.approx(0.64)


def test_loss_terms_match_numpy_and_exclude_zero_weight_rows():
    rng = np.random.default_rng(0)
    old, new = rng.normal(size=(12, 2)).astype(np.float32), np.float32([0.3, -0.4])
    values, returns, advantages = rng.normal(size=(3, 12)).astype(np.float32)
    actions, weights = rng.integers(2, size=12), rng.choice(np.float32([0, 1, 2]), 12)
    log_old, log_new = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (old, new))
    old_log_probs = log_old[np.arange(12), actions]
    agent = make_agent(PPOAgent, actor_net=ConstantActor(new), entropy_regularization=0.1)
    loss, terms = agent.get_loss(
        make_time_steps(*values),
        actions,
        old_log_probs,
        returns,
        advantages,
        {"logits": old},
        weights,
        0,
        False,
    )

    def compute_masked_mean(x):
        return (x * weights).sum() / np.count_nonzero(weights)

    ratio = np.exp(log_new[actions] - old_log_probs)
    kl = compute_masked_mean((np.exp(log_old) * (log_old - log_new)).sum(-1))
    expected = [
        -compute_masked_mean(np.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)),
        0.5 * compute_masked_mean((values - returns) ** 2),
        0,
        0.1 * compute_masked_mean((np.exp(log_new) * log_new).sum()),
        kl + 1000 * max(kl - 0.02, 0) ** 2,
    ]
    np.testing.assert_allclose(terms[:5], expected, rtol=1e-4)
    assert float(loss) == pytest.approx(sum(expected), rel=1e-4)
    assert float(terms.clip_fraction) == pytest.approx((abs(ratio - 1) > 0.2)[weights > 0].mean())


@pytest.mark.parametrize(("old", "new"), [(-80.0, -120.0), (-120.0, -10.0)])
def test_probability_underflow_leaves_loss_and_weights_finite(old, new):
    agent = make_agent(PPOAgent, actor_net=ConstantActor([0.0, new]))
    rows, final = make_rollout(
        [FIRST, MID, LAST, FIRST], [0] * 4, [0, 5, 0], actions=[0, 1, 0], logits=[0, old]
    )
    loss, terms = agent.train(rows, final_time_step=final)
    assert np.isfinite([loss, *agent.actor_net.logits.numpy()]).all()
    assert float(terms.kl_penalty_loss) == pytest.approx(0, abs=1e-3)


def test_log_prob_clipping_bounds_old_and_new_log_probs():
    agent = make_agent(actor_net=ConstantActor([0.0, -30.0]), log_prob_clipping=5.0)
    agent.train(make_rollout([MID] * 3, [0] * 3, [0, 1], actions=[1, 1], logits=[0, -30])[0])
    assert agent.statistics()["approx_kl"] == pytest.approx(0, abs=1e-6)


def test_kl_penalty_agent_trains_with_defaults_and_adapts_beta():
    agent = make_agent()
    agent = PPOKLPenaltyAgent(
        agent.time_step_spec,
        agent.action_spec,
        ConstantActor(),
        agent._value_net,
        1,
        1.0,
        1e-6,
        0.3,
        agent._optimizer.__class__(0.5),
    )
    agent.train(make_rollout([MID] * 4, [0] * 4, [0, 5, 0], actions=[0, 1, 0])[0])
    assert float(agent.adaptive_kl_loss(tf.ones([1]))) == pytest.approx(1.5)
