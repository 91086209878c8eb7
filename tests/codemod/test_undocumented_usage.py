"""Tests undocumented TF-Agents behavior that public programs rely on."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo.agents.ppo import ppo_utils
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.environments import TFPyEnvironment, suite_gym
from tfa_ppo.networks import actor_distribution_network
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.encoding_network import EncodingNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import BoundedTensorSpec
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.trajectories import trajectory
from tfa_ppo.trajectories.policy_step import PolicyStep

OBSERVATION = tf.TensorSpec([3])
ACTION = BoundedTensorSpec((), tf.int32, 0, 1)
STEP = ts.time_step_spec(OBSERVATION)
START = ts.restart(tf.ones([2, 3]), batch_size=2)


def test_star_import_exports_modules_and_classes():
    variables = {}
    exec("from tfa_ppo.networks import *; from tfa_ppo.trajectories import *", variables)
    assert variables["value_network"].ValueNetwork is ValueNetwork
    assert variables["PolicyStep"] is PolicyStep and "_layers" not in variables


def test_env_step_accepts_policy_step_or_batch_of_one():
    first, second = (suite_gym.load("CartPole-v1") for _ in range(2))
    first.seed(0)
    second.seed(0)
    wrapped = TFPyEnvironment(first)
    wrapped.reset()
    second.reset()
    observation = wrapped.step(PolicyStep(tf.constant([1]), (), ())).observation[0]
    assert observation[1] > 0.1  # Action 1 pushes to the right.
    np.testing.assert_array_equal(second.step(np.array([1])).observation, observation)


def test_policy_exposes_specs_as_private_attributes():
    class MaxActionPolicy(TFPolicy):
        def __init__(self):
            self._action_spec = ACTION
            super().__init__(STEP, ACTION)
            self._time_step_spec = STEP

        def _action(self, time_step, policy_state, seed):
            assert self._policy_step_spec.action == self._trajectory_spec.action == ACTION
            return PolicyStep(tf.fill([2], self._action_spec.maximum), (), ())

    assert MaxActionPolicy().action(START).action.numpy().tolist() == [1, 1]


def test_builtin_network_components_are_replaceable_through_private_attributes():
    actor = ActorDistributionNetwork(OBSERVATION, {"move": ACTION})
    critic = ValueNetwork(OBSERVATION)
    for network in (actor, critic):
        network._encoder = EncodingNetwork(OBSERVATION, fc_layer_params=[5])
    critic._postprocessing_layers = keras.layers.Dense(1, use_bias=False)
    features, _ = actor._encoder(START.observation)
    expected, _ = actor._projection_networks["move"](features, 1)
    np.testing.assert_array_equal(actor(START.observation)[0]["move"].logits, expected.logits)
    critic.create_variables()
    assert sorted(tuple(variable.shape) for variable in critic.variables) == [(3, 5), (5,), (5, 1)]


def test_default_projection_factories_accept_arguments():
    spec = BoundedTensorSpec([2], tf.float32, -1, 1)
    normal = actor_distribution_network._normal_projection_net(spec, 0.5, 1e-12)
    gaussian, _ = normal(START.observation, 1)
    np.testing.assert_allclose([gaussian.mean() + 0.5, gaussian.stddev()], 0.5, atol=1e-4)
    categorical, _ = actor_distribution_network._categorical_projection_net(ACTION, 1e-12)(
        START.observation, 1
    )
    np.testing.assert_allclose(categorical.prob(0), 0.5, atol=1e-4)


@pytest.fixture(scope="module")
def agent():
    networks = ActorDistributionNetwork(OBSERVATION, ACTION), ValueNetwork(OBSERVATION)
    return PPOAgent(STEP, ACTION, None, *networks, lambda_value=0.5, entropy_regularization=0.1)


def test_agent_arguments_are_readable_and_assignable(agent):
    assert (agent._lambda, agent._discount_factor, agent._gradient_clipping) == (0.5, 0.99, 0)
    with warnings.catch_warnings(action="error"):
        agent._discount_factor = 0.99
        agent._entropy_regularization = 0.2
    assert agent._entropy_regularization == agent._settings.entropy_regularization == 0.2


def test_agent_exposes_private_helpers_for_custom_update(agent):
    step = agent.collect_policy.action(START)
    row = trajectory.from_transition(START, step, START)
    rows = agent._as_trajectory(tf.nest.map_structure(lambda leaf: leaf[:, None], row))
    assert rows.reward.shape == (2, 1)
    uniform_params = {"logits": tf.zeros([2, 2])}
    old = ppo_utils.distribution_from_spec(agent._action_distribution_spec, uniform_params, True)
    np.testing.assert_allclose(old.prob(0), 0.5)
    skewed_params = {"logits": tf.math.log([[1.0, 3.0]] * 2)}
    new = ppo_utils.distribution_from_spec(agent._action_distribution_spec, skewed_params, True)
    np.testing.assert_allclose(
        agent._kl_divergence(START, uniform_params, new), np.log(4 / 3) / 2, 1e-5
    )
