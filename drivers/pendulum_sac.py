"""Swings up Pendulum with SAC.

python -m drivers.pendulum_sac [--seed=0]
"""

import keras
import tensorflow as tf

from drivers import solving
from tfa_ppo.agents.ddpg.critic_network import CriticNetwork
from tfa_ppo.agents.sac.sac_agent import SacAgent
from tfa_ppo.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.policies import GreedyPolicy
from tfa_ppo.policies.random_tf_policy import RandomTFPolicy
from tfa_ppo.replay_buffers import TFUniformReplayBuffer
from tfa_ppo.utils import common

ENV_NAME = "Pendulum-v1"
NUM_ENVS = 4
BATCH_SIZE = 128
HIDDEN_SIZES = (64, 64)


def main(seed: int = 0, goal: float = -150) -> float:
    """Returns the greedy policy's mean return."""
    keras.utils.set_random_seed(seed)
    env = solving.make_env(ENV_NAME, NUM_ENVS, NUM_ENVS * seed)
    observation, action = env.observation_spec(), env.action_spec()
    agent = SacAgent(
        env.time_step_spec(),
        action,
        CriticNetwork((observation, action), joint_fc_layer_params=HIDDEN_SIZES),
        ActorDistributionNetwork(
            observation,
            action,
            fc_layer_params=HIDDEN_SIZES,
            continuous_projection_net=TanhNormalProjectionNetwork,
        ),
        actor_optimizer=keras.optimizers.Adam(3e-3),
        critic_optimizer=keras.optimizers.Adam(3e-3),
        alpha_optimizer=keras.optimizers.Adam(3e-3),
        target_update_tau=0.02,
        gamma=0.98,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
    )
    agent.initialize()
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, NUM_ENVS, 25_000, seed=seed)
    random_policy = RandomTFPolicy(env.time_step_spec(), action)
    DynamicStepDriver(env, random_policy, [buffer.add_batch], num_steps=2000).run()
    driver = DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=NUM_ENVS)

    @common.function
    def train_step() -> None:
        driver.run(maximum_iterations=1)
        agent.train(buffer.get_next(BATCH_SIZE, num_steps=2)[0])

    greedy_policy = GreedyPolicy(agent.policy)
    return solving.train_until(
        goal, ENV_NAME, greedy_policy, train_step, seed=seed, check_every=500, max_updates=20_000
    )


if __name__ == "__main__":
    main(**vars(solving.create_parser(__doc__).parse_args()))
