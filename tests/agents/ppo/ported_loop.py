"""A complete TF-Agents-style script: custom environment and network, checkpoint and export.

As a program, it runs its checks in a new process and prints the package behind `tf.keras`.
"""

import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf
import tree

from tests.networks.mixed_network import Mixed
from tfa_ppo._core import model_variables
from tfa_ppo.agents.ppo import ppo_clip_agent
from tfa_ppo.drivers import dynamic_episode_driver
from tfa_ppo.environments import py_environment, tf_py_environment
from tfa_ppo.networks import value_network
from tfa_ppo.policies import policy_saver
from tfa_ppo.replay_buffers import tf_uniform_replay_buffer
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.utils import common


class SmallActionEnv(py_environment.PyEnvironment):
    """Episodes of 20 to 120 steps that reward small actions."""

    def __init__(self):
        super().__init__(handle_auto_reset=True)
        self._rng = np.random.default_rng(0)

    def observation_spec(self):
        return {"pos": array_spec.ArraySpec((4,), np.float32)}

    def action_spec(self):
        return array_spec.BoundedArraySpec((3,), np.float32, -9, 9)

    def _observe(self):
        return {"pos": self._rng.normal(size=4).astype(np.float32)}

    def _reset(self):
        self._remaining_steps = self._rng.integers(20, 121)
        return ts.restart(self._observe())

    def _step(self, action):
        self._remaining_steps -= 1
        make_time_step = ts.transition if self._remaining_steps else ts.termination
        return make_time_step(self._observe(), -np.abs(action).sum())


def build_pipeline(optimizer, jit_compile):
    env = tf_py_environment.TFPyEnvironment(SmallActionEnv())
    agent = ppo_clip_agent.PPOClipAgent(
        env.time_step_spec(),
        env.action_spec(),
        optimizer,
        Mixed(),
        value_network.ValueNetwork(
            env.observation_spec(),
            preprocessing_combiner=keras.layers.Concatenate(),
            fc_layer_params=(4,),
            activation_fn="tanh",
        ),
        importance_ratio_clipping=0.2,
        num_epochs=2,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
        jit_compile=jit_compile,
    )
    buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(agent.collect_data_spec, 1)
    driver = dynamic_episode_driver.DynamicEpisodeDriver(
        env, agent.collect_policy, [buffer.add_batch], num_episodes=4
    )

    def collect_episodes():
        buffer.clear()
        driver.run()
        return buffer.gather_all()

    return env, agent, collect_episodes


def check_pipeline(directory, make_optimizer, jit_compile):
    keras.utils.set_random_seed(0)
    env, agent, collect_episodes = build_pipeline(make_optimizer(), jit_compile)
    weights = model_variables.collect_variables(agent.actor_net, trainable_only=True)
    initial_values, rows = [weight.numpy() for weight in weights], collect_episodes()
    agent.train(rows)
    assert len(weights) == 7
    assert all(
        np.any(weight != initial) for weight, initial in zip(weights, initial_values, strict=True)
    )

    common.Checkpointer(f"{directory}/train", agent=agent).save(agent.train_step_counter)
    _, restored, _ = build_pipeline(make_optimizer(), jit_compile)
    common.Checkpointer(f"{directory}/train", agent=restored).initialize_or_restore()
    states = []
    for candidate in (agent, restored):
        candidate.train(rows)
        states.append(candidate.get_state()["policy"])
    tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *states)

    policy_saver.PolicySaver(agent.policy).save(f"{directory}/policy")
    loaded, time_step = tf.saved_model.load(f"{directory}/policy"), env.reset()
    expected = agent.policy.action(time_step).action
    np.testing.assert_allclose(loaded.action(time_step).action, expected, atol=1e-5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        check_pipeline(directory, tf.keras.optimizers.Adam, "off")
    sys.stdout.write(tf.keras.layers.Dense.__module__.split(".")[0])
