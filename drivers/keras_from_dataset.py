"""Fits a Keras model of CartPole's dynamics on windows sampled from a replay buffer.

python -m drivers.keras_from_dataset
"""

import keras
import numpy as np
import tensorflow as tf

from specs import control
from tfa_ppo.drivers.py_driver import PyDriver
from tfa_ppo.environments import suite_gym
from tfa_ppo.environments.batched_py_environment import BatchedPyEnvironment
from tfa_ppo.policies.random_py_policy import RandomPyPolicy
from tfa_ppo.replay_buffers.tf_uniform_replay_buffer import BufferInfo, TFUniformReplayBuffer
from tfa_ppo.trajectories import Trajectory

NUM_ENVS = 4


def collect_random_steps(steps: int, seed: int) -> TFUniformReplayBuffer:
    """Returns a buffer of about `steps` steps with random actions."""
    envs = [suite_gym.load("CartPole-v1") for _ in range(NUM_ENVS)]
    for index, py_env in enumerate(envs):
        py_env.seed(seed + index)
    env = BatchedPyEnvironment(envs)
    policy = RandomPyPolicy(env.time_step_spec(), env.action_spec(), seed=seed)
    buffer = TFUniformReplayBuffer(control.CARTPOLE, NUM_ENVS, max_length=steps // NUM_ENVS)
    PyDriver(env, policy, [buffer.add_batch], max_steps=steps).run(env.reset())
    env.close()
    return buffer


def to_example(window: Trajectory, _: BufferInfo) -> tuple[tf.Tensor, tf.Tensor]:
    """Turns `[S, 2]` rows into (observation and action, change of observation)."""
    before, after = window.observation[:, 0], window.observation[:, 1]
    return tf.concat([before, tf.one_hot(window.action[:, 0], 2)], 1), after - before


def create_dataset(buffer: TFUniformReplayBuffer, batch_size: int, seed: int) -> tf.data.Dataset:
    # Without within_episodes, some windows would join an episode's end to the next one's start.
    dataset = buffer.as_dataset(batch_size, num_steps=2, within_episodes=True, seed=seed)
    return dataset.map(to_example).prefetch(2)


def main(steps: int = 2000, updates: int = 500, seed: int = 0) -> float:
    """Returns the model's fraction of unexplained variance on held-out transitions."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.layers.Dense(32, "tanh"), keras.layers.Dense(4)])
    model.compile(keras.optimizers.Adam(1e-2), "mse")
    dataset = create_dataset(collect_random_steps(steps, seed), 64, seed)
    model.fit(dataset, steps_per_epoch=updates, shuffle=False, verbose=0)

    inputs, changes = next(
        iter(create_dataset(collect_random_steps(steps // 4, seed + NUM_ENVS), 256, seed))
    )
    unexplained_variance = float(np.mean(np.square(model(inputs) - changes)) / np.var(changes))
    print(f"unexplained variance on fresh episodes: {unexplained_variance:.2%}")
    return unexplained_variance


if __name__ == "__main__":
    main()
