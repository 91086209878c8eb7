"""Misconfigurations and loss functions that could otherwise train silently on wrong values."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.agents.off_policy import fakes
from tfa_ppo.agents.ddpg.critic_network import CriticNetwork
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories import time_step_spec


@pytest.mark.parametrize(
    "make_agent", [fakes.make_dqn_agent, fakes.make_sac_agent, fakes.make_reinforce_agent]
)
def test_loss_raises_on_non_scalar_reward(make_agent, monkeypatch):
    monkeypatch.setattr(fakes, "time_step_spec", lambda x: time_step_spec(x, tf.TensorSpec([1])))
    agent = make_agent()
    rows = fakes.make_rows_for(agent)
    with pytest.raises(UserError, match="reward of shape"):
        agent.loss(rows.replace(reward=rows.reward[..., None]))


@pytest.mark.parametrize("make_agent", [fakes.make_dqn_agent, fakes.make_sac_agent])
@pytest.mark.parametrize(
    ("loss_fn", "expected_scale"),
    [
        (keras.losses.MeanSquaredError(), 1),
        (keras.losses.MeanSquaredError(reduction="none"), 1),
        (lambda targets, values: tf.reduce_sum(tf.square(targets - values)), 4),
    ],
)
def test_reducing_loss_respects_weights_and_boundaries(make_agent, loss_fn, expected_scale):
    def compute_loss(loss_fn):
        keras.utils.set_random_seed(0)
        agent = make_agent(td_errors_loss_fn=loss_fn)
        info = agent.loss(fakes.make_rows_for(agent), weights=tf.constant([3.0, 0.0, 1.0, 0.5]))
        return getattr(info.extra, "critic_loss", info.loss)

    expected = expected_scale * compute_loss(tf.math.squared_difference)
    fakes.assert_close(compute_loss(loss_fn), expected)


@pytest.mark.parametrize("jit_compile", ["off", "auto"])
def test_root_mean_square_loss_respects_weights_and_boundaries(jit_compile):
    agent = fakes.make_dqn_agent(
        td_errors_loss_fn=lambda x, y: tf.sqrt(tf.reduce_mean(tf.square(x - y))),
        gamma=0.0,
        jit_compile=jit_compile,
    )
    rows, weights = fakes.make_rows_for(agent), np.float32([3, 0, 1, 0.5])
    kernel, observations = fakes.read_float64(agent._q_network.kernel), rows.observation[:, 0]
    actions = np.eye(3)[rows.action[:, 0]]
    errors = np.sum(observations @ kernel * actions, axis=1) - rows.reward[:, 0]
    errors *= rows.step_type[:, 0] != fakes.LAST
    slopes = weights * errors / (len(errors) * np.sqrt(np.mean(errors**2)))
    agent.train(rows, weights=tf.constant(weights))
    expected = kernel - fakes.LEARNING_RATE * observations.T @ (slopes[:, None] * actions)
    fakes.assert_close(agent._q_network.kernel, expected)


@pytest.mark.parametrize("seed", [None, 1])
def test_sac_warns_only_if_critics_have_equal_initial_weights(seed, recwarn):
    initializer = keras.initializers.GlorotUniform(seed)
    inputs = (fakes.VECTOR_SPEC, fakes.CONTINUOUS_ACTION_SPEC)
    fakes.make_sac_agent(critic_network=CriticNetwork(inputs, last_kernel_initializer=initializer))
    assert any("equal weights" in str(warning.message) for warning in recwarn) == (seed is not None)


def test_apply_gradients_steps_replaced_sac_optimizer():
    agent = fakes.make_sac_agent()
    kernel = agent._actor_network.kernel
    expected = kernel.numpy() - 0.5
    agent._actor_optimizer = keras.optimizers.SGD(0.5)
    agent._apply_gradients([tf.ones_like(kernel)], [kernel], agent._actor_optimizer)
    fakes.assert_close(kernel, expected)
