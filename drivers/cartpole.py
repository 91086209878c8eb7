"""The environments, agent and stop condition of the two CartPole buffer programs."""

import argparse
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from specs import control
from tfa_ppo.agents import PPOClipAgent
from tfa_ppo.environments import BatchedPyEnvironment, suite_gym
from tfa_ppo.eval.episodes import evaluate_policy
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.trajectories import time_step_spec

NUM_ENVS = 8
ROLLOUT_STEPS = 64
TARGET_RETURN = 475
READERS = ("gather_all", "as_dataset")


def make_env(env_count: int, seed: int) -> BatchedPyEnvironment:
    envs = [suite_gym.load("CartPole-v1") for _ in range(env_count)]
    for index, env in enumerate(envs):
        env.seed(seed + index)
    return BatchedPyEnvironment(envs, multithreading=False)


def make_agent(seed: int) -> PPOClipAgent:
    keras.utils.set_random_seed(seed)
    observation, action = control.CARTPOLE_OBSERVATION, control.CARTPOLE_ACTION
    return PPOClipAgent(
        time_step_spec(observation),
        action,
        keras.optimizers.Adam(1e-3),
        ActorDistributionNetwork(observation, action, fc_layer_params=(64, 64)),
        ValueNetwork(observation, fc_layer_params=(64, 64)),
        importance_ratio_clipping=0.2,
        use_gae=True,
        use_td_lambda_return=True,
        num_epochs=10,
        gradient_clipping=0.5,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
        minibatch_size=128,
        seed=seed,
    )


def get_data_spec(agent: PPOClipAgent) -> Any:
    """Returns the spec of the rows that `agent` collects."""
    info = agent.collect_policy.info_spec
    return control.data_spec(control.CARTPOLE_OBSERVATION, control.CARTPOLE_ACTION, info)


def train_until_solved(agent: PPOClipAgent, run_iteration: Callable[[], Any], seed: int) -> float:
    """Returns the first greedy mean return of at least 475, or the last one after 200 rollouts."""
    with make_env(20, seed + NUM_ENVS) as env:
        for rollouts in range(10, 201, 10):
            for _ in range(10):
                run_iteration()
            mean_return = float(evaluate_policy(env, agent.policy, episodes=20).returns.mean())
            print(f"{rollouts} rollouts: greedy mean return {mean_return:.1f} over 20 episodes")
            if mean_return >= TARGET_RETURN:
                break
    return mean_return


def parse_arguments(description: str) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--reader", choices=READERS, default=READERS[0])
    parser.add_argument("--seed", type=int, default=0)
    return vars(parser.parse_args())
