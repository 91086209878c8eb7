"""Solves CartPole with ten-step DQN, from a uniform or a prioritized buffer.

python -m drivers.cartpole_dqn [--prioritized] [--seed=0]
"""

import keras
import tensorflow as tf

from drivers import solving
from tfa_ppo.agents.dqn.dqn_agent import DqnAgent
from tfa_ppo.drivers.dynamic_step_driver import DynamicStepDriver
from tfa_ppo.networks.q_network import QNetwork
from tfa_ppo.replay_buffers import TFPrioritizedReplayBuffer, TFUniformReplayBuffer
from tfa_ppo.utils import common

ENV_NAME = "CartPole-v1"
NUM_ENVS = 4
N_STEPS = 10
BATCH_SIZE = 128


def main(prioritized: bool = False, seed: int = 0, goal: float = 500) -> float:
    """Returns the greedy policy's mean return."""
    keras.utils.set_random_seed(seed)
    env = solving.make_env(ENV_NAME, NUM_ENVS, NUM_ENVS * seed)
    agent = DqnAgent(
        env.time_step_spec(),
        env.action_spec(),
        QNetwork(env.observation_spec(), env.action_spec(), fc_layer_params=(64, 64)),
        keras.optimizers.Adam(5e-3),
        epsilon_greedy=0.4,
        n_step_update=N_STEPS,
        target_update_tau=0.1,
        td_errors_loss_fn=common.element_wise_squared_loss,
        gamma=0.997,
        reward_scale_factor=0.1,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
    )
    agent.initialize()
    buffer_class = TFPrioritizedReplayBuffer if prioritized else TFUniformReplayBuffer
    buffer = buffer_class(agent.collect_data_spec, NUM_ENVS, max_length=10_000, seed=seed)
    DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=1000).run()
    driver = DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=NUM_ENVS)

    @common.function
    def train_step() -> None:
        driver.run(maximum_iterations=1)
        experience, info = buffer.get_next(BATCH_SIZE, N_STEPS + 1, pad_episodes=True)
        if prioritized:
            loss = agent.train(experience, weights=info.importance_weights(beta=0.5))
            buffer.update_priorities(info.ids, tf.abs(loss.extra.td_error) + 1e-3)
        else:
            agent.train(experience)

    return solving.train_until(
        goal, ENV_NAME, agent.policy, train_step, seed=seed, check_every=500, max_updates=20_000
    )


if __name__ == "__main__":
    parser = solving.create_parser(__doc__)
    parser.add_argument("--prioritized", action="store_true")
    main(**vars(parser.parse_args()))
