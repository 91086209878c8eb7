"""A program configured with gin. Importing gin modifies classes, so it runs in a subprocess."""

import functools
import importlib
import sys

import numpy as np

from tfa_ppo.environments.suite_gym import load

# Nothing imports the modules that these lines name.
AGENT_CONFIG = """
ActorDistributionNetwork.fc_layer_params = (5,)
critic/ValueNetwork.fc_layer_params = (7,)
PPOClipAgent.actor_net = @ActorDistributionNetwork()
PPOClipAgent.value_net = @critic/ValueNetwork()
PPOClipAgent.importance_ratio_clipping = 0.2
tf_agents.AverageReturnMetric.name = 'Score'
TFUniformReplayBuffer.as_dataset.sample_batch_size = 4
run_experiment.make_agent = @tf_agents.agents.ppo.ppo_clip_agent.PPOClipAgent
run_experiment.metric = @tf_agents.AverageReturnMetric()
"""


def measure_episode_length(env):
    step, length = env.reset(), 0
    while not np.all(step.is_last()):
        step, length = env.step(np.zeros((*np.shape(step.reward), 1), np.float32)), length + 1
    return length


def check_environments(gin):
    gin.parse_config("suite_gym.load.max_episode_steps = 3")
    assert measure_episode_length(load("Pendulum-v1")) == 3  # Though it was imported before gin.
    assert measure_episode_length(load("Pendulum-v1", max_episode_steps=2)) == 2
    assert "tensorflow" not in sys.modules

    from tfa_ppo.environments import ParallelPyEnvironment

    user_module = importlib.import_module("tests.core.gin_environment")
    gin.bind_parameter("short_pendulum.steps", 3)
    with ParallelPyEnvironment(
        [functools.partial(load, "Pendulum-v1"), user_module.short_pendulum]
    ) as env:
        steps = [env.reset(), *(env.step(np.zeros((2, 1), np.float32)) for _ in range(3))]
        assert [step.is_last().sum() for step in steps] == [0, 0, 0, 2]


def run_experiment(make_agent, metric):
    import keras

    from tfa_ppo.replay_buffers import TFUniformReplayBuffer

    env = load("Pendulum-v1")
    agent = make_agent(env.time_step_spec(), env.action_spec(), keras.optimizers.SGD())
    assert {tuple(v.shape) for v in agent.collect_policy.variables()} >= {(3, 5), (3, 7)}
    assert metric.name == "Score"
    buffer = TFUniformReplayBuffer(env.observation_spec(), batch_size=1)
    assert buffer.as_dataset().element_spec[0].shape == (4, 3)


def check_agents(gin):
    configured = gin.configurable(run_experiment)
    gin.parse_config(AGENT_CONFIG)
    env = load("Pendulum-v1")
    for network in ("ActorDistributionNetwork", "ValueNetwork"):
        gin.bind_parameter(f"{network}.input_tensor_spec", env.observation_spec())
    gin.bind_parameter("ActorDistributionNetwork.output_tensor_spec", env.action_spec())
    gin.finalize()
    configured()
    importlib.import_module("tfa_ppo.agents.dqn.dqn_agent")  # It registers, though gin is locked.
    assert gin.get_configurable("DdqnAgent").__name__ == "DdqnAgent"
    assert gin.config_is_locked()


if __name__ == "__main__":
    assert "gin" not in sys.modules
    import gin

    check_environments(gin)
    check_agents(gin)
