import numpy as np
import pytest
import tensorflow as tf

from tests.agents.off_policy import fakes
from tests.agents.off_policy.fakes import LAST, apply_numeric_gradient, assert_close, read_float64
from tfa_ppo.agents.sac import _losses
from tfa_ppo.agents.sac.sac_agent import SacAgent

GAMMA, SCALE, TAU, TARGET_ENTROPY = 0.9, 2.0, 0.25, -1.0


def compute_actions(kernel, observations, noise):
    """Returns actions from -1 to 3, and their log-density by the change of variables."""
    mean, log_deviation = np.split(observations @ kernel, 2, -1)
    squashed = np.tanh(mean + np.exp(log_deviation) * noise)
    log_density = -(noise**2) / 2 - log_deviation - np.log(2 * np.pi) / 2
    return 1 + 2 * squashed, (log_density - np.log(2 * (1 - squashed**2))).sum(-1)


def compute_q_values(critics, observations, actions):
    """Returns `[2, B]` Q-values from the `[2, 4, 1]` kernels of two critics."""
    return (np.concatenate([observations, actions], -1) @ critics)[..., 0]


@pytest.mark.parametrize(("linear_in_log", "jit_compile"), [(False, "off"), (True, "auto")])
def test_losses_td_errors_and_steps_match_numpy_reference(linear_in_log, jit_compile, monkeypatch):
    noise = np.random.normal(size=(8, 2)).astype(np.float32)
    agent = fakes.make_sac_agent(
        gamma=GAMMA,
        reward_scale_factor=SCALE,
        target_update_tau=TAU,
        initial_log_alpha=-0.5,
        actor_loss_weight=2.0,
        alpha_loss_weight=3.0,
        use_log_alpha_in_alpha_loss=linear_in_log,
        jit_compile=jit_compile,
    )
    monkeypatch.setattr(tf.random, "stateless_normal", lambda shape, *_, **__: noise[: shape[0]])
    monkeypatch.setattr(tf, "shape", lambda x, *_, **__: list(x.shape))
    rows, weights = fakes.make_rows_for(agent, 8), np.random.random(8)
    observations, next_observations = rows.observation[:, 0], rows.observation[:, 1]

    def read_kernels():
        return [
            np.stack([read_float64(n.kernel) for n in pair])
            for pair in agent._get_critics_and_targets()
        ]

    (critics, targets), actor, alpha = (
        read_kernels(),
        read_float64(agent._actor_network.kernel),
        np.exp(-0.5),
    )
    next_actions, log_probs = compute_actions(actor, next_observations, noise)
    soft_values = (
        compute_q_values(targets, next_observations, next_actions).min(0) - alpha * log_probs
    )
    td_targets = SCALE * rows.reward[:, 0] + GAMMA * rows.discount[:, 0] * soft_values

    def compute_errors(critics):
        return (td_targets - compute_q_values(critics, observations, rows.action[:, 0])) * (
            rows.step_type[:, 0] != LAST
        )

    def compute_critic_loss(critics):
        return 0.5 * np.mean(weights * (compute_errors(critics) ** 2).sum(0))

    new_critics = apply_numeric_gradient(compute_critic_loss, critics)

    def compute_actor_loss(actor):
        actions, log_probs = compute_actions(actor, observations, noise)
        return 2 * np.mean(
            weights
            * (alpha * log_probs - compute_q_values(new_critics, observations, actions).min(0))
        )

    new_actor = apply_numeric_gradient(compute_actor_loss, actor)

    def compute_alpha_loss(log_alpha):
        surplus = -compute_actions(new_actor, observations, noise)[1] - TARGET_ENTROPY
        return 3 * np.mean(weights * (log_alpha if linear_in_log else np.exp(log_alpha)) * surplus)

    info = agent.train(rows, weights)
    losses = [compute_critic_loss(critics), compute_actor_loss(actor), compute_alpha_loss(-0.5)]
    assert_close([info.loss, *info.extra[:3]], [sum(losses), *losses])
    assert_close(info.extra.td_error, [max(pair, key=abs) for pair in compute_errors(critics).T])
    assert_close(read_kernels(), [new_critics, targets + TAU * (new_critics - targets)])
    assert_close(agent._actor_network.kernel, new_actor)
    assert_close(agent._log_alpha, apply_numeric_gradient(compute_alpha_loss, np.array(-0.5)))
    assert agent._training.compiled.boundary == ("loop" if jit_compile == "auto" else "off")


def test_each_step_samples_new_noise_and_overrides_are_called():
    applied = []

    class CustomSacAgent(SacAgent):
        def critic_loss(self, *args, **kwargs):
            return 0 * super().critic_loss(*args, **kwargs) + 2

        def alpha_loss(self, time_steps, weights=None, training=False):
            return 0 * super().alpha_loss(time_steps, weights, training) + 3

        def _apply_gradients(self, gradients, variables, optimizer):
            applied.append(len(variables))

    agent = fakes.make_sac_agent(CustomSacAgent)
    initial_kernel, rows = read_float64(agent._actor_network.kernel), fakes.make_rows_for(agent)
    first, second = agent.train(rows).extra, agent.train(rows).extra
    assert (first.critic_loss, first.alpha_loss, applied) == (1, 3, [2, 1, 1])
    np.testing.assert_array_equal(agent._actor_network.kernel, initial_kernel)
    assert first.actor_loss != second.actor_loss
    assert first.td_error.shape == (4,)


def test_saturated_sample_has_exact_log_probability():
    outputs = tf.constant([[30.0, -30.0, -20.0, -20.0]])
    actions, log_prob = _losses.sample_actions(
        fakes.make_squashed_gaussian(outputs), tf.constant([0, 0]), 1
    )
    assert_close(actions, [[3, -1]])
    # The deviation is below float32's resolution, and tanh's slope is 4 * exp(-60).
    assert_close(log_prob, [2 * (20 - np.log(2 * np.pi) / 2 - np.log(2 * 4) + 60)])


def test_constructor_rejects_discrete_actions_and_non_scalar_critic():
    agent = fakes.make_sac_agent()
    with pytest.raises(NotImplementedError, match="discrete"):
        SacAgent(
            agent.time_step_spec,
            fakes.DISCRETE_ACTION_SPEC,
            fakes.Linear(3, 1),
            None,
            None,
            None,
            None,
        )
    with pytest.raises(ValueError, match="one value a row"):
        fakes.make_sac_agent(critic_network=fakes.Linear(4, 2))
