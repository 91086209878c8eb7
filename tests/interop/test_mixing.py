"""Tests programs that combine components of TF-Agents and tfa_ppo."""

import gin
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_agents.agents.dqn import dqn_agent
from tf_agents.environments import suite_gym, tf_py_environment
from tf_agents.networks import q_network

from tests.interop import packages
from tests.interop.packages import ACTUAL, REFERENCE, import_symbol
from tfa_ppo.utils import common


def make_cartpole(adapter=tf_py_environment.TFPyEnvironment):
    env = suite_gym.load("CartPole-v1")
    env.seed(0)
    return adapter(env)


def collect_steps(package, env, agent, buffer, steps=40):
    cls = import_symbol(package, "drivers.dynamic_step_driver.DynamicStepDriver")
    common.function(cls(env, agent.collect_policy, [buffer.add_batch], num_steps=steps).run)()


def make_buffer(package, agent):
    return import_symbol(package, "replay_buffers.TFUniformReplayBuffer")(
        agent.collect_data_spec, 1, 64
    )


def assert_trains(agent, weights, experience):
    before = [weight.numpy() for weight in weights]
    assert np.isfinite(agent.train(experience).loss)
    assert all(np.any(weight != old) for weight, old in zip(weights, before, strict=True))


@pytest.mark.parametrize(
    "swapped_components",
    [
        "buffer",
        "driver",
        "agent",
        "agent networks",
        "agent driver",
        "agent driver buffer adapter",
        "driver buffer adapter",
    ],
)
def test_ppo_script_trains_with_components_of_both_packages(swapped_components):
    def get_package(component):
        return ACTUAL if component in swapped_components.split() else REFERENCE

    tf_keras.utils.set_random_seed(0)
    env = make_cartpole(import_symbol(get_package("adapter"), "environments.TFPyEnvironment"))
    observation, action = env.observation_spec(), env.action_spec()
    actor = packages.make_actor(get_package("networks"), observation, action, activation_fn=tf.tanh)
    critic = packages.make_critic(get_package("networks"), observation, activation_fn=tf.tanh)
    agent = packages.make_agent(
        get_package("agent"),
        observation,
        action,
        actor_net=actor,
        value_net=critic,
        importance_ratio_clipping=1e-4,
    )
    buffer = make_buffer(get_package("buffer"), agent)
    collect_steps(get_package("driver"), env, agent, buffer)
    rows = buffer.gather_all()
    assert np.sum(~rows.is_boundary()) == 40
    steps = import_symbol(REFERENCE, "trajectories.TimeStep")(
        rows.step_type, rows.reward, rows.discount, rows.observation
    )
    logits = agent.collect_policy.distribution(steps).action.logits_parameter()
    packages.assert_close(rows.policy_info["dist_params"]["logits"], logits)
    assert_trains(agent, packages.list_trainable_variables(actor, critic), rows)


@pytest.mark.parametrize("driver", [REFERENCE, ACTUAL])
def test_reference_dqn_trains_from_buffer(driver):
    tf_keras.utils.set_random_seed(0)
    env = make_cartpole(import_symbol(driver, "environments.TFPyEnvironment"))
    network = q_network.QNetwork(env.observation_spec(), env.action_spec(), fc_layer_params=(8,))
    agent = dqn_agent.DqnAgent(
        env.time_step_spec(), env.action_spec(), network, tf_keras.optimizers.SGD(0.1)
    )
    agent.initialize()
    buffer = make_buffer(ACTUAL, agent)
    collect_steps(driver, env, agent, buffer)
    dataset = buffer.as_dataset(sample_batch_size=16, num_steps=2, num_parallel_calls=2).prefetch(2)
    for experience, _ in dataset.take(2):
        assert_trains(agent, network.trainable_variables, experience)


def test_agent_trains_reference_recurrent_networks():
    env = make_cartpole()
    observation, action = env.observation_spec(), env.action_spec()
    sizes = {"input_fc_layer_params": None, "lstm_size": (4,), "output_fc_layer_params": None}
    actor = import_symbol(
        REFERENCE, "networks.actor_distribution_rnn_network.ActorDistributionRnnNetwork"
    )
    critic = import_symbol(REFERENCE, "networks.value_rnn_network.ValueRnnNetwork")
    networks = {
        "actor_net": actor(observation, action, **sizes),
        "value_net": critic(observation, **sizes),
    }
    agent = packages.make_agent(
        ACTUAL, observation, action, importance_ratio_clipping=1e-4, **networks
    )
    buffer = make_buffer(ACTUAL, agent)
    collect_steps(ACTUAL, env, agent, buffer)
    assert_trains(agent, packages.list_trainable_variables(*networks.values()), buffer.gather_all())
    assert agent.statistics()["clip_fraction"] == 0


def test_gin_configures_registered_agent():
    cls = gin.external_configurable(import_symbol(ACTUAL, "agents.PPOClipAgent"), module="script")
    gin.parse_config("script.PPOClipAgent.debug_summaries = True")
    try:
        agent = cls(
            import_symbol(ACTUAL, "trajectories.time_step_spec")(packages.VECTOR_SPEC),
            packages.DISCRETE_SPEC,
            actor_net=packages.make_actor(ACTUAL, packages.VECTOR_SPEC, packages.DISCRETE_SPEC),
            value_net=packages.make_critic(ACTUAL, packages.VECTOR_SPEC),
            num_epochs=1,
        )
    finally:
        gin.clear_config()
    assert agent.debug_summaries
