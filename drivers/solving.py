"""The environments and stop condition of the DQN, REINFORCE and SAC programs."""

import argparse
from collections.abc import Callable

from tfa_ppo.environments import BatchedPyEnvironment, TFPyEnvironment, suite_gym
from tfa_ppo.eval.episodes import evaluate_policy
from tfa_ppo.policies import TFPolicy

CHECK_EPISODES = 20
FINAL_EPISODES = 100


def make_env(name: str, env_count: int, first_seed: int) -> TFPyEnvironment:
    envs = [suite_gym.load(name) for _ in range(env_count)]
    for index, env in enumerate(envs):
        env.seed(first_seed + index)
    return TFPyEnvironment(BatchedPyEnvironment(envs, multithreading=False))


def train_until(
    goal: float,
    name: str,
    policy: TFPolicy,
    update: Callable[[], object],
    *,
    seed: int,
    check_every: int,
    max_updates: int,
) -> float:
    """Calls `update` until an evaluation reaches `goal`; returns the mean return on new episodes.

    The evaluation that stops training is the maximum so far, so its own mean is biased upward.
    """
    env = make_env(name, CHECK_EPISODES, 1000 * (seed + 1))
    for updates in range(check_every, max_updates + 1, check_every):
        for _ in range(check_every):
            update()
        mean_return = evaluate_policy(env, policy, CHECK_EPISODES).returns.mean()
        print(f"{updates} updates: mean return {mean_return:.1f} over {CHECK_EPISODES} episodes")
        if mean_return >= goal:
            break
    mean_return = evaluate_policy(env, policy, FINAL_EPISODES).returns.mean()
    print(f"Final mean return {mean_return:.1f} over {FINAL_EPISODES} new episodes")
    return float(mean_return)


def create_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    return parser
