"""Solves CartPole with REINFORCE and a learned baseline.

python -m drivers.cartpole_reinforce [--seed=0]
"""

import keras
import tensorflow as tf

from drivers import solving
from tfa_ppo.agents.reinforce.reinforce_agent import ReinforceAgent
from tfa_ppo.drivers.dynamic_episode_driver import DynamicEpisodeDriver
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.replay_buffers import TFUniformReplayBuffer

ENV_NAME = "CartPole-v1"
EPISODES = 4
MAX_EPISODE_ROWS = 501  # Rows: 500 steps and the boundary.


def main(seed: int = 0, goal: float = 500) -> float:
    """Returns the greedy policy's mean return."""
    keras.utils.set_random_seed(seed)
    env = solving.make_env(ENV_NAME, 1, seed)
    observation, action = env.observation_spec(), env.action_spec()
    agent = ReinforceAgent(
        env.time_step_spec(),
        action,
        ActorDistributionNetwork(observation, action, fc_layer_params=(64,)),
        keras.optimizers.Adam(5e-3),
        ValueNetwork(observation, fc_layer_params=(64,)),
        gamma=0.99,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
    )
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, 1, EPISODES * MAX_EPISODE_ROWS)
    driver = DynamicEpisodeDriver(
        env, agent.collect_policy, [buffer.add_batch], num_episodes=EPISODES
    )

    def train_step() -> None:
        driver.run()
        agent.train(buffer.gather_all())
        buffer.clear()

    return solving.train_until(
        goal, ENV_NAME, agent.policy, train_step, seed=seed, check_every=10, max_updates=1000
    )


if __name__ == "__main__":
    main(**vars(solving.create_parser(__doc__).parse_args()))
