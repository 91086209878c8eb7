"""Keras layers with adapted state or losses in DQN, SAC and REINFORCE, and SAC's action bounds."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from tests.agents.off_policy import fakes
from tfa_ppo.agents.sac.sac_agent import SacAgent
from tfa_ppo.distributions.utils import scale_distribution_to_spec
from tfa_ppo.networks.sequential import Sequential
from tfa_ppo.specs import BoundedTensorSpec
from tfa_ppo.trajectories import time_step, time_step_spec

PENALTY = 1000.0


class ConstantLoss(keras.layers.Layer):
    def call(self, inputs):
        self.add_loss(tf.constant(PENALTY))
        return inputs


class NormalizedCritic(fakes.Linear):
    def __init__(self, name=None):
        super().__init__(4, 1, fakes.squeeze_last_axis, name)
        self.normalization = keras.layers.Normalization()

    def call(self, inputs):
        return super().call((self.normalization(inputs[0]), inputs[1]))


@pytest.mark.parametrize(
    ("create_agent", "argument", "network_arguments", "expected_weight"),
    [
        (fakes.make_dqn_agent, "q_network", (2, 3), 1),
        (fakes.make_sac_agent, "critic_network", (4, 1, fakes.squeeze_last_axis), 2 * 0.5),
        (fakes.make_sac_agent, "actor_network", (2, 4, fakes.make_squashed_gaussian), 1),
        (fakes.make_reinforce_agent, "actor_network", (2, 3, tfp.distributions.Categorical), 1),
        (fakes.make_reinforce_agent, "value_network", (2, 1, fakes.squeeze_last_axis), 1),
    ],
)
def test_loss_includes_layer_losses(create_agent, argument, network_arguments, expected_weight):
    def compute_loss(first_layer):
        keras.utils.set_random_seed(0)
        agent = create_agent(
            **{argument: Sequential([first_layer, fakes.Linear(*network_arguments)])}
        )
        return agent.loss(fakes.make_rows_for(agent)).loss

    difference = compute_loss(ConstantLoss()) - compute_loss(lambda inputs: inputs)
    fakes.assert_close(difference, expected_weight * PENALTY)


def test_compiled_dqn_update_minimizes_activity_regularizer():
    regularizer = keras.regularizers.L2(1.0)
    layer = keras.layers.Dense(3, kernel_initializer="ones", activity_regularizer=regularizer)
    agent = fakes.make_dqn_agent(q_network=Sequential([layer]), jit_compile="auto")
    rows = fakes.make_rows_for(agent)
    agent.train(rows, weights=tf.zeros([4]))
    expected_gradient = 2 * rows.observation[:, 0].sum(-1).mean()
    fakes.assert_close(layer.bias, np.full(3, -fakes.LEARNING_RATE * expected_gradient))


def test_sac_copies_adapted_statistics_to_all_critics():
    critic, observations = NormalizedCritic(), np.float32([[90, 0], [110, 4]])
    critic.normalization.adapt(observations)
    agent = fakes.make_sac_agent(critic_network=critic)
    agent.initialize()
    critics, targets = agent._get_critics_and_targets()
    for network in (*critics, *targets):
        fakes.assert_close(network.normalization(observations), [[-1, -1], [1, 1]])


def compute_entropy_surplus(minimum, maximum):
    """Returns the entropy minus its default target, for one Gaussian squashed into the bounds."""
    keras.utils.set_random_seed(0)
    spec = BoundedTensorSpec([2], tf.float32, minimum, maximum)

    def create_distribution(outputs):
        return scale_distribution_to_spec(tfp.distributions.MultivariateNormalDiag(outputs), spec)

    networks = fakes.Linear(4, 1, fakes.squeeze_last_axis), fakes.Linear(2, 2, create_distribution)
    agent = SacAgent(
        time_step_spec(fakes.VECTOR_SPEC), spec, *networks, None, None, None, initial_log_alpha=1.0
    )
    return agent.alpha_loss(time_step.restart(tf.ones([4, 2]), 4))


@pytest.mark.parametrize("bounds", [(-0.1, 0.1), ([-1, 0], [1, 1e-3]), ([-1, 2], [1, 2])])
def test_sac_entropy_surplus_is_independent_of_narrow_bounds(bounds):
    fakes.assert_close(compute_entropy_surplus(*bounds), compute_entropy_surplus(-1, 1))
