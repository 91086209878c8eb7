"""Dropout and batch normalization in PPO's update."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

from tests.agents.ppo import fakes
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.trajectories.time_step import TimeStep


class ShiftedLogits(fakes.ConstantActor):
    """Adds log(3) to the first logit when training, so that its probability is 3/4."""

    def call(self, observation, step_type=None, network_state=(), training=False):
        distribution, _ = super().call(observation)
        shift = [float(np.log(3)) * training, 0.0]
        return distribution.copy(logits=distribution.logits + shift), network_state


class LayerCritic(fakes.IdentityCritic):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        layer.build((None, 1))

    def call(self, observation, step_type=None, network_state=(), training=False):
        values = self.layer(tf.reshape(observation, [-1, 1]), training=training)
        return tf.reshape(values, tf.shape(observation)) + self.bias, ()


@pytest.mark.parametrize(
    ("training_mode", "ratio", "gradient"), [(None, 1, 1 / 4), (True, 1.5, 1.5 / 4)]
)
def test_default_ratio_is_one_and_gradient_uses_training_mode(training_mode, ratio, gradient):
    settings = {} if training_mode is None else {"training_mode": True, "kl_cutoff_coef": 0.0}
    agent = fakes.make_agent(
        PPOAgent,
        actor_net=ShiftedLogits(),
        importance_ratio_clipping=0.0,
        initial_adaptive_kl_beta=0.0,
        normalize_advantages=False,
        **settings,
    )
    rows, final = fakes.make_rollout([fakes.MID, fakes.LAST], [0, 0], [1], discounts=[0])
    terms = agent.train(rows, final_time_step=final).extra
    assert float(terms.policy_gradient_loss) == pytest.approx(-ratio)
    assert terms.kl_penalty_loss == 0
    assert agent.statistics()["approx_kl"] == pytest.approx(ratio - 1 - np.log(ratio), abs=1e-6)
    np.testing.assert_allclose(agent.actor_net.logits, [0.1 * gradient, -0.1 * gradient], 1e-5)


def test_actor_that_ignores_training_argument_runs_once():
    steps = TimeStep(tf.zeros([2], tf.int32), (), (), tf.zeros([2]))
    for actor, expected in ((fakes.ConstantActor(), False), (ShiftedLogits(), True)):
        networks = fakes.make_agent(actor_net=actor)._networks
        detect = tf.function(networks.actor_uses_training_argument, autograph=False)
        assert detect(steps) == expected


def test_critic_dropout_takes_effect_and_repeats_after_set_state():
    agent = fakes.make_agent(
        optimizer=keras.optimizers.SGD(0.0),
        value_net=LayerCritic(keras.layers.Dropout(0.75, seed=0)),
        discount_factor=0.0,
        value_pred_loss_coef=1.0,
    )
    rows, final = fakes.make_rollout([fakes.MID] * 2001, [1] * 2001, [0] * 2000)
    state = agent.get_state()
    first, second = (float(agent.train(rows, final_time_step=final).extra[1]) for _ in range(2))
    assert first == pytest.approx(0.25 * 4**2, rel=0.15)
    assert second != first
    agent.set_state(state)
    assert agent.train(rows, final_time_step=final).extra[1] == first


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_actor_batch_normalization_updates_statistics_after_the_epochs(library):
    class NormalizedLogits(fakes.ConstantActor):
        def __init__(self):
            super().__init__()
            self.layer = library.layers.BatchNormalization(momentum=0.5, epsilon=1e-9)

        def call(self, observation, step_type=None, network_state=(), training=False):
            logit = self.layer(tf.reshape(observation, [-1, 1]), training=training)
            logits = tf.reshape(logit, tf.shape(observation))[..., None] * [1, 0] + self.logits
            return tfp.distributions.Categorical(logits), network_state

    agent = fakes.make_agent(
        actor_net=NormalizedLogits(), optimizer=keras.optimizers.SGD(0.0), num_epochs=3
    )
    rows, final = fakes.make_rollout([fakes.MID] * 3, [2, 2, 0], [1, 0], logits=(2, 0))
    agent.train(rows, final_time_step=final)
    probabilities = np.exp([2, 0]) / np.exp([2, 0]).sum()
    assert agent.statistics()["entropy"] == pytest.approx(-probabilities @ np.log(probabilities))
    assert agent.statistics()["approx_kl"] == pytest.approx(0, abs=1e-6)
    assert agent.actor_net.layer.moving_mean.numpy() == pytest.approx([1])


def test_batch_normalization_statistics_are_not_skewed_by_padding():
    layer = keras.layers.BatchNormalization(momentum=0.0)
    agent = fakes.make_agent(value_net=LayerCritic(layer))
    agent.always_pad = True
    rows, final = fakes.make_rollout([fakes.MID] * 5, [0, 0, 0, 8, 0], [0] * 4)
    agent.train(rows, final_time_step=final)
    assert layer.moving_mean.numpy() == pytest.approx([2])
