"""Networks and saved policies work when their weights are not on the device that calls them."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys

import numpy as np
import tensorflow as tf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

from tfa_ppo import PPOConfig
from tfa_ppo.distributions import ops
from tfa_ppo.networks.actor_distribution_rnn_network import ActorDistributionRnnNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.policies import PolicySaver, policy_loader
from tfa_ppo.specs import ArraySpec, BoundedArraySpec
from tfa_ppo.training import export
from tfa_ppo.training.components import agent_factory
from tfa_ppo.trajectories import time_step as ts

output_directory = sys.argv[1]
vector, box = ArraySpec([2], np.float32), BoundedArraySpec([1], np.float32, -1, 1)
x = np.float32([[0.5, -1]])
with tf.device("CPU:1"):
    actor = ActorDistributionRnnNetwork(vector, box, lstm_size=(2,))
    critic = ValueNetwork(vector)
    config, schedules = PPOConfig(env="Toy-v0", hidden_sizes=(2,)), agent_factory.Schedules()
    agent = agent_factory.build_agent(config, ts.time_step_spec(vector), box, progress=schedules)
    actor.create_variables(), critic.create_variables()
    outputs = lambda: (ops.mode(actor(x, tf.zeros([1], tf.int32))[0]), critic(x)[0])
    expected, action = outputs(), agent.policy.action(ts.restart(x, 1)).action
weights = [*actor.variables, *critic.variables, *agent.policy.variables()]
assert all(weight.device.endswith("CPU:1") for weight in weights)
for run in (outputs, tf.function(outputs, autograph=False)):
    tf.nest.map_structure(lambda *a: np.testing.assert_allclose(*a, atol=1e-6), run(), expected)
schedules.set(0.5)
assert schedules.schedule(config, "learning_rate_schedule", 2.0)() == 1

saver = PolicySaver(agent.policy)
saver.save(f"{output_directory}/policy")
saver.save_checkpoint(f"{output_directory}/checkpoint")
for device in ("CPU:0", "CPU:1"):
    with tf.device(device):
        loaded = policy_loader.load(f"{output_directory}/policy", f"{output_directory}/checkpoint")
    np.testing.assert_allclose(loaded.action(ts.restart(x, 1)).action, action, atol=1e-6)


class Run:
    config, agents, step = config, {"policy": agent}, 0
    description = {"groups": {"policy": agent_factory.describe_group(agent)}}


export.export_run(Run, formats=export.FORMATS, directory=output_directory)
"""


@pytest.mark.slow
def test_weights_on_a_second_device_are_called_saved_and_exported(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
